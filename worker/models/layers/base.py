"""A decoder layer: a mixer, through which tokens see each other, and a block that takes each token alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from ....patches.kv_cache import Kind, Place
from ....patches.ops import Ops
from ....patches.quantized import Feed, Rows
from ....patches.rowwise import Norm
from ..passes import Pass


@dataclass(frozen=True)
class Widths:
    """The elements that a mixer holds for each row, from which a pass's memory is predicted."""

    # The peak of `project`; its result; and that with all that it is a view of.
    projecting: int
    inputs: int
    held_inputs: int
    # What `mix` adds at its peak; its result; and that with all that it is a view of.
    mixing: int
    mixed: int
    held: int


class Mixer(Protocol):
    """The block of a layer through which tokens see each other. Only `mix` needs all rows at once."""

    @property
    def feed(self) -> Feed: ...

    @property
    def operations(self) -> set[str]: ...

    @property
    def widths(self) -> Widths: ...

    def stores(self, dtype: torch.dtype) -> Kind: ...

    def project(self, x: Rows, run: Pass, rows: slice) -> Sequence[Tensor]:
        """From `[tokens, hidden]`, which are those `rows` of the pass, to the inputs of `mix`."""
        ...

    def mix(self, inputs: Sequence[Tensor], run: Pass, place: Place, last: bool) -> Sequence[Tensor]:
        """In the `last` layer, its results have the readout rows alone."""
        ...

    def output(self, mixed: Sequence[Tensor], ops: Ops) -> Tensor:
        """Back to `[tokens, hidden]`."""
        ...


class FeedForward(Protocol):
    """The block of a layer that takes each token alone: an MLP, or a mixture of experts."""

    @property
    def feed(self) -> Feed: ...

    @property
    def operations(self) -> set[str]: ...

    def width(self, fused: bool) -> float:
        """The elements that it holds for each row at its peak, its input included. `fused` is for `fused_mlp`."""
        ...

    def __call__(self, x: Rows, residual: Tensor, ops: Ops) -> Tensor:
        """`x` is the residual stream `[tokens, hidden]` after the layer's norm."""
        ...


@dataclass(frozen=True)
class Layer:
    kind: str
    mixer_norm: Norm
    mixer: Mixer
    mlp_norm: Norm
    mlp: FeedForward
    after_mixer: Norm | None = None
    after_mlp: Norm | None = None
    scale: float = 1.0
