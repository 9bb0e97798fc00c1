"""Gated DeltaNet: a causal convolution, then a recurrence by the delta rule."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ....patches.delta import Gates, Projections
from ....patches.kv_cache import Kind, Place, RecurrentKind
from ....patches.layout import CHUNK
from ....patches.linear import Linear
from ....patches.ops import Ops
from ....patches.quantized import Feed, Rows
from ....patches.rowwise import Norm
from ..passes import Pass, Widths


@dataclass(frozen=True)
class DeltaNet:
    inputs: Projections
    conv_weight: Tensor
    a_log: Tensor
    dt_bias: Tensor
    norm: Norm
    out: Linear
    key_heads: int
    key_dim: int
    value_dim: int

    @property
    def feed(self) -> Feed:
        return replace(self.inputs.qkv_z.feed, exact=True)

    @property
    def operations(self) -> set[str]:
        return {"project", "conv", "delta"}

    @property
    def widths(self) -> Widths:
        heads, channels = len(self.a_log), self.conv_weight.shape[1]
        inputs = self.inputs.qkv_z.rows + 2 * heads
        # The convolution's result and the output; a chunk's two squares, and four factors in fp32.
        mixing = channels + heads * (self.value_dim + 2 * CHUNK + 8)
        return Widths(inputs, inputs, inputs, mixing, 2 * heads * self.value_dim, inputs + heads * self.value_dim)

    def stores(self, dtype: torch.dtype) -> Kind:
        return RecurrentKind(len(self.a_log) * self.value_dim * self.key_dim, self.conv_weight.shape[1])

    def project(self, x: Rows, run: Pass, rows: slice) -> Sequence[Tensor]:
        qkv, z, b, a = run.ops.project(x, self.inputs)
        return qkv, z.unflatten(1, (-1, self.value_dim)), b, a

    def mix(self, inputs: Sequence[Tensor], run: Pass, place: Place, last: bool) -> Sequence[Tensor]:
        (qkv, z, b, a), keys = inputs, self.key_heads * self.key_dim
        q, k, v = run.ops.conv(qkv, self.conv_weight, place, run.layout).tensor_split([keys, 2 * keys], 1)
        q, k, v = q.unflatten(1, (-1, self.key_dim)), k.unflatten(1, (-1, self.key_dim)), v.unflatten(1, z.shape[1:])
        y = run.ops.delta(q, k, v, Gates(b, a, self.a_log, self.dt_bias), place, run.layout)
        return run.narrow(y, last), run.narrow(z, last)

    def output(self, mixed: Sequence[Tensor], ops: Ops) -> Tensor:
        return self.out(ops.gate(mixed[0], mixed[1], "silu", self.norm, self.out.feed))[0]
