"""What the GPU offers to the kernels. Two options make a card take the paths of lesser ones, to test those."""

from dataclasses import dataclass
from functools import cache

import torch

# The shared memory that a program may have on Hopper, for which the large tiles are tuned.
_ROOMY_BYTES = 227 * 1024


@dataclass(frozen=True)
class Forced:
    small_tiles: bool = False
    triton_gemm: bool = False


# A worker sets these once, before it loads a model.
forced = Forced()


@cache
def shared_memory(device: torch.device) -> int:
    """The bytes that one program may have. Without a GPU, an H100's."""
    if device.type != "cuda":
        return _ROOMY_BYTES
    return torch.cuda.get_device_properties(device).shared_memory_per_block_optin


@cache
def count_sms(device: torch.device) -> int:
    """Without a GPU, an H100's."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 132


def is_roomy(device: torch.device) -> bool:
    """Whether the card takes the large tiles. The small ones fit in 99 KiB."""
    return shared_memory(device) >= _ROOMY_BYTES and not forced.small_tiles


def is_hopper(device: torch.device) -> bool:
    """Without a GPU, as for an H100."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device)[0] == 9


def runs_gluon(device: torch.device) -> bool:
    """Whether the kernels that are written for Hopper alone run here. Triton's interpreter cannot run them."""
    return device.type != "cpu" and is_hopper(device) and is_roomy(device)


def has_block_gemm(device: torch.device) -> bool:
    """cuBLAS takes FP8 with blocks of 128 on Hopper alone."""
    return device.type == "cuda" and is_hopper(device) and not forced.triton_gemm
