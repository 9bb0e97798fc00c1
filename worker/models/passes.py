"""What a model is handed for one pass."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ...patches.kv_cache import Place
from ...patches.layout import Layout
from ...patches.ops import Ops

# The rows of a long pass that norms and GEMMs take at a time. This is as fast as all rows at once.
CHUNK_ROWS = 4096
# The residual stream, and then a mixer's inputs or results. A step empties this list, so that each tensor is freed as
# soon as the step has used it.
Flow = list[Tensor]


def chunk_of(rows: int, chunk: int) -> int:
    """How many rows are taken at a time. A pass of few chunks would save less memory than it is worth copying."""
    return rows if rows <= 3 * chunk else chunk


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


@dataclass(frozen=True, eq=False)
class Rotary:
    frequencies: Tensor
    scaling: float


@dataclass(frozen=True)
class Pass:
    layout: Layout
    ops: Ops
    chunk: int = CHUNK_ROWS
    # Where blocks are on their way from the host, the CUDA event of each layer's arrival.
    arrivals: Mapping[Place, Any] = field(default_factory=dict)
    # Of a pass that computes images' tokens: their rows with their embeddings; each row's position for each rotary
    # frequency, if those differ; and the layout of the sliding layers, if an image is bidirectional in them.
    images: Sequence[tuple[slice, Tensor]] = ()
    positions: Tensor | None = None
    window_layout: Layout | None = None
    # Filled by each layer that attends sparsely, with the share of blocks that it kept.
    sparse_shares: list[Tensor] = field(default_factory=list)
    _rotations: dict[Rotary, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def by_rows(self, step: Callable[[slice, Flow], Flow], flow: Flow) -> Flow:
        """`step(rows, flow)`, in chunks of rows. It empties `flow`, and its first result replaces the first input."""
        rows = len(flow[0])
        if (chunk := chunk_of(rows, self.chunk)) == rows:
            return step(slice(0, rows), flow)
        results: Flow = []
        for start in range(0, rows, chunk):
            span = slice(start, start + chunk)
            parts = step(span, [x[span] for x in flow])
            results = results or [flow[0], *(part.new_empty((rows, *part.shape[1:])) for part in parts[1:])]
            for index, result in enumerate(results):
                result[span] = parts[index]
            del parts
        flow.clear()
        return results

    def narrow(self, x: Tensor, last: bool) -> Tensor:
        """Past the `last` layer's mixing of tokens, only the rows that are read out continue."""
        return x[self.layout.readouts] if last else x

    def rotation(self, rotary: Rotary, rows: slice) -> tuple[Tensor, Tensor]:
        """Cosines and sines, `[tokens, pairs]`, worked out once for all layers."""
        if rotary not in self._rotations:
            positions = self.layout.positions[:, None] if self.positions is None else self.positions
            angles = positions * rotary.frequencies
            self._rotations[rotary] = angles.cos().mul_(rotary.scaling), angles.sin_().mul_(rotary.scaling)
        cos, sin = self._rotations[rotary]
        return cos[rows], sin[rows]
