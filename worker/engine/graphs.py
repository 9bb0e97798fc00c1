"""A model's passes as CUDA graphs, one for each capacity."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...patches.layout import FEW_CACHED, MANY_CACHED, Capacity, Layout, Segment, Shape
from ...patches.ops import Ops
from ...patches.packing import Packer
from ..models.base import complete
from ..models.decoder import Decoder
from ..models.passes import Pass
from .clock import Clock

# Above this, one request's pass keeps the device busy for longer than the host takes to launch it.
GRAPH_TOKENS = 3072
# For some row counts under this, cuBLAS picks a kernel twice as slow as for a few rows more.
_ERRATIC_ROWS = 1024


def capacities(most: int, most_batched: int, recurrent: bool) -> list[Capacity]:
    """In the order in which they are tried: by rows, and narrow before wide.

    Spare segments and levels cost idle programs and kernel launches in every `recurrent` layer. So a few requests get
    a narrow graph, of sizes so close that padding costs a few percent and never crosses a GEMM's tile of 128 rows.
    Many generations or short rows get a wide one, of fewer sizes, up to `most_batched` rows.
    """

    def sized(rows: int, segments: int, cached: int, slots: int, levels: int, readouts: int) -> Capacity:
        # Without a recurrence, slots and levels cost nothing.
        slots, levels = (slots, levels) if recurrent else (segments, 16)
        return Capacity(rows, min(segments, rows + 1), cached, slots, levels, min(readouts, rows))

    narrow = [
        sized(rows, max(32, rows // 16), FEW_CACHED, max(16, rows // 64), levels, 128)
        for rows in (*range(16, 512, 16), *range(512, most + 1, 64))
        # A state and its questions; or also the state's closing tokens and a prefix of the questions.
        for levels in ((2, 4) if recurrent and rows < 512 else (4,))
        if rows <= most
    ]
    wide = [
        sized(rows, max(260, rows // 16), MANY_CACHED, max(32, rows // 48), 6, max(512, rows // 8))
        for rows in (32, 64, 128, 192, 256, 384, *range(512, most_batched + 1, 256))
        if rows <= most_batched
    ]
    return sorted(narrow + wide, key=lambda capacity: (capacity.rows, capacity.cached))


def batch_room(largest: Capacity, most: int, state: int, prompt_tokens: float) -> int | None:
    """The tokens that the `largest` graph holds beside a state, if a pass filled with prompts of this size replays.

    Only a small model's largest graph is above `most`, the largest narrow one. Half of its segments are left for the
    prompts' common prefixes.
    """
    room = largest.rows - state
    suits = largest.rows > max(most, 4 * state) and FEW_CACHED < room / prompt_tokens <= largest.segments / 2
    return room if suits else None


@dataclass(frozen=True)
class Graph:
    capacity: Capacity
    graph: torch.cuda.CUDAGraph
    hidden: Tensor
    # The layout on the device; the pinned memory from which the graph itself copies it; and the end of that copy.
    tables: Tensor
    packer: Packer
    copied: torch.cuda.Event

    def replay(self, shape: Shape) -> Tensor:
        """What `Decoder.forward` returns, valid until the model's next replay."""
        self.load(shape)
        self.graph.replay()
        return self.hidden

    def load(self, shape: Shape) -> None:
        self.copied.synchronize()
        self.packer.pack(shape)

    def replay_with(self, tokens: Tensor) -> Tensor:
        """Replays the loaded shape with these tokens from the device. The stream orders the copy, so nothing waits."""
        self.packer.array[self.capacity.places["tokens"]][: len(tokens)].copy_(tokens, non_blocking=True)
        self.graph.replay()
        return self.hidden


def _slower_than_larger(times: Mapping[Capacity, float]) -> set[Capacity]:
    """The graphs that take longer than a larger one of their kind. `times` starts with the largest."""
    slow, best_ms = set[Capacity](), dict[tuple[int, int], float]()
    for capacity, ms in times.items():
        kind = capacity.cached, capacity.levels
        best_ms[kind] = min(best_ms.get(kind, ms), ms)
        if ms > 1.05 * best_ms[kind]:
            slow.add(capacity)
    return slow


class Graphs:
    """All capacities share one pool of scratch memory, so they must replay one after another."""

    def __init__(self, model: Decoder, ops: Ops, most: int, most_batched: int) -> None:
        """Call on the model's stream, once every kernel of `ops` has been compiled."""
        self.ops = ops
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.current_stream()
        torch.cuda.synchronize(model.device)
        reserved = torch.cuda.memory_reserved(model.device)
        shape = Shape([Segment(np.zeros(1, np.int32))], np.zeros(1, np.int32))
        self._graphs: list[Graph] = []
        clocks = dict[Capacity, tuple[Clock, Clock]]()
        sizes = capacities(most, most_batched, "delta" in model.operations)
        # Where a pass returns all its rows, the graphs share one result.
        result = model.embedding.new_empty(sizes[-1].rows, model.embedding.shape[1]) if model.also_stores else None
        # Largest first, so that the others fit in the memory that it has freed.
        for capacity in reversed(sizes):
            packer, copied = Packer(capacity, pinned=True), torch.cuda.Event(external=True)
            packer.pack(shape)
            tables, graph = torch.empty_like(packer.array, device=model.device), torch.cuda.CUDAGraph()
            # Not `torch.cuda.graph`, which collects garbage and empties the cache each time.
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                tables.copy_(packer.array, non_blocking=True)
                copied.record()
                hidden = complete(model.forward(Pass(Layout.view(tables, shape, capacity, in_graph=True), ops)))
                hidden = hidden if result is None else result[: len(hidden)].copy_(hidden)
            finally:
                graph.capture_end()
            graph.replay()  # The first replay uploads it.
            if capacity.rows <= _ERRATIC_ROWS:
                start = Clock(stream)
                graph.replay()
                clocks[capacity] = start, Clock(stream)
            self._graphs.insert(0, Graph(capacity, graph, hidden, tables, packer, copied))
        slow = _slower_than_larger({capacity: end.ms_since(start) for capacity, (start, end) in clocks.items()})
        self._graphs = [graph for graph in self._graphs if graph.capacity not in slow]
        self.scratch_bytes = torch.cuda.memory_reserved(model.device) - reserved
        self.most = max(graph.capacity.rows for graph in self._graphs if graph.capacity.cached == FEW_CACHED)
        self.largest = self._graphs[-1].capacity

    def find(self, shape: Shape) -> Graph | None:
        """The smallest that holds a pass, unless it would be mostly padding."""
        needed = shape.capacity
        if needed.rows > self.most and needed.segments <= FEW_CACHED:
            return None  # The host has few replies to write meanwhile, so launching eagerly costs less than padding.
        first = bisect_left(self._graphs, needed.rows, key=lambda graph: graph.capacity.rows)
        graph = next((graph for graph in self._graphs[first:] if graph.capacity.holds(needed)), None)
        return graph if graph and graph.capacity.rows <= max(2 * needed.rows, _ERRATIC_ROWS) else None
