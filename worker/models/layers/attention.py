"""Attention, as a layer's mixer."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ....patches.attention import KeysValues, seen_by
from ....patches.kv_cache import KeysKind, Kind, Place
from ....patches.linear import Linear
from ....patches.long_attention import HEAD_SIZES, long_segments
from ....patches.ops import Ops
from ....patches.quantized import Feed, Rows
from ....patches.rowwise import HeadNorms
from ..passes import Pass, Rotary, Widths

# A shorter state has no block that `sparse` could drop.
SPARSE_TOKENS = 384


@dataclass(frozen=True)
class Attention:
    # Gives q, k and v, or only q and k where the values come from the keys' projection.
    qkv: Linear
    out: Linear
    dim: int
    rotary: Rotary
    scale: float
    norms: HeadNorms = field(default_factory=HeadNorms)
    window: int | None = None
    # Each query head is followed by a gate for its output.
    gated: bool = False
    # The last dimensions of each head, which are zeros that fill `dim` up to a size that the kernels take.
    padding: int = 0

    @property
    def feed(self) -> Feed:
        return self.qkv.feed

    @property
    def operations(self) -> set[str]:
        if self.window:
            return {"rope", "attention"}
        return {"rope", "attention", "sparse"} | ({"long_attention"} if self.dim in HEAD_SIZES else set())

    @property
    def heads(self) -> int:
        return self.qkv.parts[0].stop // (self.dim - self.padding) // (1 + self.gated)

    @property
    def kv_heads(self) -> int:
        return (self.qkv.parts[1].stop - self.qkv.parts[1].start) // (self.dim - self.padding)

    @property
    def widths(self) -> Widths:
        q, kv = self.heads * self.dim, self.kv_heads * self.dim
        projecting = self.qkv.rows + q + kv * (2 if self.norms.v else 1)
        projecting += 2 * (q + 2 * kv) if self.padding else 0
        inputs, mixed = q * (1 + self.gated) + 2 * kv, q * (1 + self.gated)
        held_inputs = inputs if self.norms.v and not self.gated else projecting
        return Widths(projecting, inputs, held_inputs, q, mixed, q + self.gated * self.qkv.rows)

    def stores(self, dtype: torch.dtype) -> Kind:
        return KeysKind(self.kv_heads, self.dim, self.window, dtype)

    def project(self, x: Rows, run: Pass, rows: slice) -> Sequence[Tensor]:
        q, *kv = (part.unflatten(1, (-1, self.dim - self.padding)) for part in self.qkv(x))
        if self.padding:
            q, *kv = F.pad(torch.cat([q, *kv], 1), (0, self.padding)).split([self.heads, *[self.kv_heads] * 2], 1)
        q, gates = (q[:, 0::2], [q[:, 1::2]]) if self.gated else (q, [])
        return *run.ops.rope(q, kv[0], kv[-1], self.norms, *run.rotation(self.rotary, rows)), *gates

    def mix(self, inputs: Sequence[Tensor], run: Pass, place: Place, last: bool) -> Sequence[Tensor]:
        q, k, v, *gates = inputs
        return self._attend(q, KeysValues(k, v), run, place, last), *(run.narrow(gate, last) for gate in gates)

    def _attend(self, q: Tensor, own: KeysValues, run: Pass, place: Place, last: bool) -> Tensor:
        """Tree attention, which leaves the first rows to `sparse` or `long_attention` if those can take them."""
        layout = run.window_layout if self.window and run.window_layout else run.layout
        ops, shape, state = run.ops, layout.shape, layout.shape.segments[0]
        tree = partial(ops.attention, q, own, place, layout, self.scale, self.window, last)
        if self.window or last:
            return tree(0)
        if ops.sparse and state.state and (rows := state.rows) > SPARSE_TOKENS:
            y, seen = tree(rows), seen_by(own, place, shape, 0)
            run.sparse_shares.append(ops.sparse(q[:rows], seen, y[:rows], self.scale, not state.bidirectional))
            return y
        if not (ops.long_attention and self.dim in HEAD_SIZES and (segments := long_segments(shape))):
            return tree(0)
        # The result replaces `q`, so the memory of tree attention's result is free again for the workspace.
        rows = shape.bounds[segments[-1] + 1]
        q[rows:] = tree(rows)[rows:]
        for index in segments:
            causal = not shape.segments[index].bidirectional
            ops.long_attention(q[shape.rows(index)], seen_by(own, place, shape, index), self.scale, causal)
        return q

    def output(self, mixed: Sequence[Tensor], ops: Ops) -> Tensor:
        y = mixed[0][..., : self.dim - self.padding]
        y = ops.gate(y, mixed[1], "sigmoid", None, self.out.feed) if self.gated else y.flatten(1)
        return self.out(y)[0]
