"""The table of operations that a pass is handed. Patches are values in it; nothing is ever swapped in place."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from . import attention, card, delta, rowwise
from .attention import KeysValues
from .delta import Gates, Projections
from .experts import Experts, Shared, experts_reference
from .kv_cache import Place
from .layout import Layout
from .linear import Linear
from .quantized import Feed, Rows
from .rowwise import Activation, Branch, Gate, HeadNorms, Norm
from .sparse import sparse_reference


@dataclass(frozen=True)
class Ops:
    """Each default is the reference, whose docstring gives the shapes."""

    norm: Callable[[Tensor, Branch | None, Norm, Feed], tuple[Tensor, Rows]] = rowwise.norm_reference
    gate: Gate = rowwise.gate_reference
    expand: Callable[[Rows, Linear, Activation, Feed, Gate], Rows] = rowwise.expand_reference
    experts: Callable[[Rows, Tensor, Experts, Shared | None], Tensor] = experts_reference
    rope: Callable[[Tensor, Tensor, Tensor, HeadNorms, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]] = (
        rowwise.rope_reference
    )
    attention: Callable[[Tensor, KeysValues, Place, Layout, float, int | None, bool, int], Tensor] = (
        attention.attention_reference
    )
    project: Callable[[Rows, Projections], tuple[Tensor, ...]] = delta.project_reference
    conv: Callable[[Tensor, Tensor, Place, Layout], Tensor] = delta.conv_reference
    delta: Callable[[Tensor, Tensor, Tensor, Gates, Place, Layout], Tensor] = delta.delta_reference
    # If set, it takes a long segment from `attention`. Its arguments are `long_attention_reference`'s.
    long_attention: Callable[[Tensor, KeysValues, float, bool], Tensor] | None = None
    # If set, it takes a long state's own rows from `attention`. Its arguments are `sparse_reference`'s but the last.
    sparse: Callable[..., Tensor] | None = None


@dataclass(frozen=True)
class Patch:
    """Fast versions of the operation `op`: the function of that name in a module of `kernels`, and one in torch."""

    op: str
    kernel: str | None = None
    portable: Callable[..., Any] | None = None
    needs_hopper: bool = False

    def version(self, device: torch.device, dtype: torch.dtype) -> Callable[..., Any] | None:
        """The fastest version for this device and type, if it has one."""
        suits_card = not self.needs_hopper or card.runs_gluon(device)
        if self.kernel and runs_kernels(device, dtype) and suits_card:
            return getattr(import_module(f".kernels.{self.kernel}", __package__), self.op)
        return self.portable


PATCHES = {
    "fast_attention": Patch("attention", "attention", attention.attention_sdpa),
    "fast_delta": Patch("delta", "delta"),
    "fast_experts": Patch("experts", "experts"),
    "fastconv": Patch("conv", "conv"),
    "compile_norm": Patch("norm", "rowwise"),
    "fused_gate": Patch("gate", "rowwise"),
    "fused_mlp": Patch("expand", "expand"),
    "fused_rope": Patch("rope", "rowwise"),
    "long_attention": Patch("long_attention", "long_attention", needs_hopper=True),
    "sparse": Patch("sparse", "sparse", sparse_reference),
    "miner_ba": Patch("project", portable=delta.project_merged),
}


def runs_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    """`duoscore fit` plans for a GPU on the `meta` device."""
    return device.type in ("cuda", "meta") and dtype == torch.bfloat16


def row_alignment(device: torch.device) -> int:
    """What a pass's rows must be a multiple of: FP8 GEMMs and the kernels' tiles need 16."""
    return 16 if device.type in ("cuda", "meta") else 1
