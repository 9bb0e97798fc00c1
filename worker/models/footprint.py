"""How much memory a pass takes above the weights and the KV cache, from its sizes alone."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ...patches import attention, long_attention, sparse
from ...patches.kv_cache import RecurrentKind
from ...patches.layout import Shape
from ...patches.linear import Linear
from ...patches.ops import Ops, runs_kernels
from .base import Reads
from .layers.attention import Attention
from .passes import CHUNK_ROWS, chunk_of

if TYPE_CHECKING:
    from .decoder import Decoder, Layer

# For the allocator's rounding and tensors too small to count.
_MARGIN, _SLACK = 1.04, 32 * 2**20
# The references work in fp32, with temporaries of their own.
_PLAIN_BYTES = 12
# A longer pass spends its time in attention, and its memory matters more than the copies.
_MOST_WHOLE_ROWS, _WHOLE_MARGIN = 2**16, 1.15


@dataclass(frozen=True)
class _Widths:
    """Elements for each row that are alive at a layer's peaks."""

    # While it mixes tokens, which takes all rows at once; and the same in a pass without chunks.
    mixing: int
    whole_mixing: int
    # While the row-wise work after it runs, for all rows and for the chunk at hand; and in a pass without chunks.
    waiting: int
    scratch: int
    whole_scratch: int


class Footprint:
    def __init__(self, model: "Decoder") -> None:
        self._model = model
        self._hidden = model.embedding.shape[1]
        kinds = {layer.kind: layer for layer in model.layers}
        pairs = {(before.kind, after.kind) for before, after in zip(model.layers, model.layers[1:], strict=False)}
        pairs = pairs or {(model.layers[0].kind,) * 2}
        self._widths = {
            fused: [self._between(kinds[before], kinds[after], fused) for before, after in pairs]
            for fused in (False, True)
        }
        self._attentions = [layer.mixer for layer in kinds.values() if isinstance(layer.mixer, Attention)]
        # A row's tables in the layout, and its cosines and sines.
        self._row_bytes = 48 + sum(8 * len(mixer.rotary.frequencies) for mixer in self._attentions)
        self._state_bytes = sum(4 * kind.state for kind in model.kinds if isinstance(kind, RecurrentKind))
        linears = [part for part in model.parts() if isinstance(part, Linear)]
        self._workspace = max(layer.workspace_bytes for layer in linears)
        if model.device.type == "cpu" and model.dtype.itemsize < 4:  # There weights are multiplied in fp32.
            widest = max(round(layer.rows * layer.share) for layer in linears) * self._hidden
            self._workspace += 4 * max(3 * widest, model.embedding.numel())
        self._token_flops = 2 * self._hidden * sum(layer.rows * layer.share for layer in linears)

    def _between(self, before: "Layer", after: "Layer", fused: bool) -> _Widths:
        """`fused` says whether the MLP has the gate in its first GEMM."""
        hidden, old, new = self._hidden, before.mixer.widths, after.mixer.widths
        # The new residual stream, beside the MLP or the next projection. The norm between the two holds four streams.
        mlp, project = before.mlp.width(fused), after.mixer.feed.size * hidden + new.projecting
        scratch = hidden + round(max(mlp, project, 2 * hidden + after.mixer.feed.size * hidden))
        return _Widths(
            mixing=hidden + max(each.inputs + each.mixing for each in (old, new)),
            whole_mixing=hidden + max(each.held_inputs + each.mixing for each in (old, new)),
            waiting=hidden + old.mixed + new.inputs,
            scratch=scratch,
            whole_scratch=max(scratch, 2 * hidden + old.held + old.mixed),
        )

    def flops(self, tokens: int) -> float:
        """Roughly what computing a state takes."""
        mixers = [layer.mixer for layer in self._model.layers if isinstance(layer.mixer, Attention)]
        return tokens * (
            self._token_flops + sum(4 * m.heads * m.dim * min(tokens / 2, m.window or tokens) for m in mixers)
        )

    def scratch_bytes(self, rows: int) -> int:
        """The memory that norms and GEMMs take on a chunk of `rows` rows."""
        return rows * self._model.dtype.itemsize * max(widths.scratch for widths in self._widths[False])

    def chunk_for(self, shape: Shape, ops: Ops, chunk: int) -> int:
        """All rows if that takes little more memory than full chunks do, since chunks' results must be copied."""
        rows = shape.capacity.rows
        if chunk_of(rows, chunk) != CHUNK_ROWS or rows > _MOST_WHOLE_ROWS:
            return chunk
        whole, chunked = (self._eager_bytes(shape, ops, each, 0) for each in (rows, chunk))
        return rows if whole <= _WHOLE_MARGIN * chunked else chunk

    def pass_bytes(self, shape: Shape, reads: Reads, ops: Ops, chunk: int, replayed: bool) -> int:
        """Never less than its peak."""
        return round(_MARGIN * self.peak_bytes(shape, reads, ops, chunk, replayed)) + _SLACK

    def peak_bytes(self, shape: Shape, reads: Reads, ops: Ops, chunk: int, replayed: bool) -> int:
        """The expected peak, without a margin. A replayed pass runs in the graphs' own pool, up to its readout."""
        readout, chunk = self._model.head.read_bytes(shape, reads), self.chunk_for(shape, ops, chunk)
        if not self._model.has_mtp:
            chains = self._eager_bytes(reads.chains.shape, ops, chunk, readout) if reads.chains else 0
            return max(chains, readout if replayed else self._eager_bytes(shape, ops, chunk, readout))
        # The MTP layer runs eagerly, like any other, while the final hidden states and the branches' own are held.
        shapes, held = [shape], shape.capacity.rows
        if branches := reads.branches:
            shapes += filter(None, [branches.shape])
            held += (branches.length + 3) * len(branches.reads) + shapes[-1].capacity.rows
        layer = max(self._eager_bytes(each, ops, chunk, readout) for each in shapes)
        return layer + held * self._hidden * self._model.dtype.itemsize

    def _eager_bytes(self, shape: Shape, ops: Ops, chunk: int, readout: int) -> int:
        model, rows, plain = self._model, shape.capacity.rows, Ops()
        kernels = runs_kernels(model.device, model.dtype)
        fast = kernels and all(
            getattr(ops, name) is not getattr(plain, name)
            for name in model.operations - {"project", "expand", "long_attention", "sparse"}
        )
        size, chunk = model.dtype.itemsize if fast else _PLAIN_BYTES, chunk_of(rows, chunk)
        fused = ops.expand is not plain.expand and chunk >= 1024
        mixing = max(1, shape.capacity.slots) * self._state_bytes
        if ops.sparse:
            mixing = max(mixing, *(sparse.workspace_bytes(rows, mixer.heads) for mixer in self._attentions), 0)
        for mixer in self._attentions if ops.long_attention else ():
            if "long_attention" in mixer.operations:  # It works in place, so its workspace replaces a result.
                workspace = long_attention.workspace_bytes(shape, mixer.kv_heads, mixer.dim)
                mixing = max(mixing, workspace - model.dtype.itemsize * rows * mixer.widths.mixing)
        if not fast:
            mixing += self._plain_attention_bytes(shape)
        peak = max(
            max(size * rows * each.whole_mixing + mixing, size * rows * each.whole_scratch)
            if chunk == rows
            else max(size * rows * each.mixing + mixing, size * (rows * each.waiting + chunk * each.scratch))
            for each in self._widths[fused]
        )
        readout += 2 * size * shape.capacity.readouts * self._hidden
        return max(peak + rows * self._row_bytes, readout) + self._workspace

    def _plain_attention_bytes(self, shape: Shape) -> int:
        """A path's keys and values gathered and in fp32, a mask over them, and one chunk of scores."""
        path = max(segment.end for segment in shape.segments)
        queries = min(attention.QUERIES, max(segment.rows for segment in shape.segments))
        return max(
            (
                path * (16 * mixer.heads * mixer.dim + 8 * queries)
                + 16 * mixer.heads * queries * min(path, attention.KEYS)
                for mixer in self._attentions
            ),
            default=0,
        )
