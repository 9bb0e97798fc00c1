"""The packed weights of GPTQ checkpoints, as AutoGPTQ, GPTQModel and Optimum write them."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...patches import int4
from ...patches.int4 import BLOCK as GROUP
from ...patches.int4 import Packed
from ...protocol.checkpoints.quantization import GPTQ_READ, Gptq


def repack(module: str, shape: tuple[int, ...], stored: Gptq, read: Callable[[str], Tensor], indexed: bool) -> Packed:
    """A module's weight in the kernels' layout. `indexed` says whether the checkpoint has the module's `g_idx`."""
    outputs, inputs = shape
    groups = -(-inputs // GROUP)

    def part(name: str, *size: int) -> Tensor:
        tensor = read(f"{module}.{name}")
        # A checkpoint may give some modules other bits or groups than the rest.
        if tensor.shape != size:
            found = f"{module}.{name} has the shape {tuple(tensor.shape)}"
            raise ValueError(f"{found}, where config.json means {size}; {GPTQ_READ}")
        if name.startswith("q") and tensor.dtype != torch.int32:
            raise ValueError(f"{module}.{name} is packed in {tensor.dtype}; only int32 is read")
        return tensor

    codes = _nibbles(part("qweight", -(-inputs // 8), outputs).T)[:, :inputs]
    scales, zeros = part("scales", groups, outputs), part("qzeros", groups, -(-outputs // 8))
    # GPTQModel subtracts the offsets from a whole word at once, so a zero point of 0 borrows from its neighbour.
    zeros = _nibbles(zeros + 0x11111111 if stored.offset_zeros else zeros)[:, :outputs]
    order = _order(module, part("g_idx", inputs)) if indexed or stored.ordered else None
    return int4.pack(codes if order is None else codes[:, order], scales.T, zeros.T, order)


def _nibbles(words: Tensor) -> Tensor:
    """From `[rows, n]` words to `[rows, 8 * n]` bytes, lowest bits first."""
    pairs = words.flatten().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], 1).view(len(words), -1)


def _order(module: str, groups: Tensor) -> Tensor | None:
    """The permutation that sorts the inputs by their group, or None if they are sorted already."""
    ranked, order = groups.long().sort(stable=True)
    if not torch.equal(ranked, torch.arange(len(groups), device=groups.device) // GROUP):
        raise ValueError(f"{module}.g_idx does not put {GROUP} inputs in each group; {GPTQ_READ}")
    return None if torch.equal(ranked, groups.long()) else order
