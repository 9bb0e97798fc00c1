"""Where the tokens of a pass lie, and what each of them sees.

Segments are listed depth first, so a segment and all its descendants fill one run of rows. A key is
therefore visible to one interval of rows, and the only earlier rows that a run of queries can see belong
to the ancestors of its first row.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .kv_cache import FIELDS, KINDS, TAPS, Block, Blocks

Tokens = NDArray[np.int32]

ROOT = -1
NO_TOKENS = np.zeros(0, np.int32)
# The delta rule works on chunks of this many tokens.
CHUNK = 64
# Level 0 of the delta rule's scan is tuned for a few long segments. Leaves up to this length go to level 1.
_SHORT_LEAF = 4 * CHUNK
# The cached segments that a narrow CUDA graph holds, and a wide one.
FEW_CACHED, MANY_CACHED = 16, 512
# Tables of equal length that lie one after another, so that they can be written as the rows of one matrix.
BY_ROW = ("segment_of", "positions", "seen_from", "seen_until")
BY_SEGMENT = ("bounds", "parents", "first_positions", "subtree_ends", "slots", "cached")


@dataclass(slots=True)
class Segment:
    """A run of tokens that sees its ancestors and itself.

    A cached segment has no rows: an earlier pass computed its `cached` tokens, and this pass reads them from `blocks`.
    Its ancestors are cached too. If any other segment has `blocks`, this pass fills them.
    """

    tokens: Tokens
    parent: int = ROOT
    position: int = 0
    bidirectional: bool = False
    # Whether it is a request's whole state, within which `sparse` may drop attention blocks.
    state: bool = False
    cached: int = 0
    blocks: Blocks = ()
    # What earlier images add to its rotary positions. No model with a sliding window has such images.
    shift: int = 0

    @property
    def rows(self) -> int:
        return len(self.tokens)

    @property
    def end(self) -> int:
        return self.position + self.cached + len(self.tokens)

    def block(self, kind: int) -> Block:
        block = self.blocks[kind]
        assert block
        return block


class Sizes(NamedTuple):
    rows: int
    # Segments with rows, and cached segments.
    segments: int
    cached: int
    # Recurrent states held at once: one for each segment that has children and no snapshot.
    slots: int
    levels: int
    readouts: int


class Capacity(Sizes):
    """The sizes of a layout's tables. One CUDA graph serves every pass that fits its capacity."""

    def holds(self, other: "Capacity") -> bool:
        return all(map(int.__le__, other, self))

    @cached_property
    def places(self) -> dict[str, slice]:
        """Each table's place in the packed array, on 16 bytes, since Triton compiles anew for other alignments."""
        segments = self.segments + self.cached
        sizes = {
            **dict.fromkeys(("tokens", *BY_ROW, "next_readout"), self.rows),
            **dict.fromkeys(BY_SEGMENT, segments + 1),
            "blocks": 2 * segments * KINDS * FIELDS,
            "taps": self.rows * TAPS,
            "chunks": 2 * (self.rows // CHUNK + self.segments),
            "by_level": self.segments,
            "level_bounds": self.levels + 1,
            "readouts": self.readouts,
        }
        starts = accumulate((-(-size // 4) * 4 for size in sizes.values()), initial=0)
        return {name: slice(start, start + size) for (name, size), start in zip(sizes.items(), starts, strict=False)}


class Shape:
    """A forest's structure on the host: what the plain-torch operations walk, and what `packing.py` flattens."""

    def __init__(self, segments: Sequence[Segment], readouts: Tokens, align: int = 1) -> None:
        """`readouts` are rows, in rising order. The capacity's rows and readouts are multiples of `align`."""
        self.segments = segments
        self.readouts = readouts
        self.bounds = list(accumulate([len(segment.tokens) for segment in segments], initial=0))
        self.cached = [index for index, segment in enumerate(segments) if segment.cached]
        self.kept = [index for index, segment in enumerate(segments) if segment.blocks and not segment.cached]
        parents = {segment.parent for segment in segments}
        # The scan's launch that takes each segment, which is after its parent's. A cached segment needs none.
        self.levels: list[int] = []
        for index, segment in enumerate(segments):
            level = 0 if segment.parent == ROOT else self.levels[segment.parent] + 1
            short_leaf = index not in parents and len(segment.tokens) <= _SHORT_LEAF
            self.levels.append(-1 if segment.cached else level or int(short_leaf))
        inner = parents.difference(self.cached, self.kept, [ROOT])
        self.slots = {index: slot for slot, index in enumerate(sorted(inner))}
        self.capacity = Capacity(
            rows=-(-self.bounds[-1] // align) * align,
            segments=len(segments) - len(self.cached) + 1,  # The last one takes the padding.
            cached=len(self.cached),
            slots=len(self.slots),
            levels=max(self.levels) + 1,
            readouts=-(-len(readouts) // align) * align,
        )

    def rows(self, index: int) -> slice:
        return slice(self.bounds[index], self.bounds[index + 1])

    def path(self, index: int) -> list[int]:
        """A segment's ancestors from the root down, then itself."""
        path = [index]
        while (parent := self.segments[path[-1]].parent) != ROOT:
            path.append(parent)
        return path[::-1]


@dataclass(frozen=True)
class Layout:
    """A shape's tables on the device, as int32 views of one buffer."""

    # In a graph this is the shape that was captured, so an operation that reads it cannot be replayed.
    shape: Shape
    capacity: Capacity
    in_graph: bool

    # By row. `positions` include the segment's shift. A row's key is visible from `seen_from` up to `seen_until`.
    tokens: Tensor
    positions: Tensor
    segment_of: Tensor
    seen_from: Tensor
    seen_until: Tensor
    # The convolution's three earlier inputs for each row, oldest first. A tap is a row of the pass, -1 before the
    # start of a prompt, or `-2 - (3 * segment + n)` for input n in the snapshot of a cached segment.
    taps: Tensor
    # By segment. `blocks` is in int64, with a `Block.row` for each kind of layer, or zeros where there is no block.
    parents: Tensor
    first_positions: Tensor
    subtree_ends: Tensor
    slots: Tensor
    bounds: Tensor
    cached: Tensor
    blocks: Tensor
    # The segments that have rows, level by level and padded with -1, and where each level starts among them.
    by_level: Tensor
    level_bounds: Tensor
    # Pairs of a segment and the number of a chunk in it.
    chunks: Tensor
    # The rows that are read out, padded with the first; and for each row, the first of them from it on.
    readouts: Tensor
    next_readout: Tensor

    @classmethod
    def view(cls, packed: Tensor, shape: Shape, capacity: Capacity, in_graph: bool = False) -> "Layout":
        tables = {name: packed[place] for name, place in capacity.places.items()}
        return cls(shape, capacity, in_graph, **tables | {"blocks": tables["blocks"].view(torch.int64)})

    @property
    def reads_cache(self) -> bool:
        """Whether it has a cached segment or, as a graph, may have one."""
        return self.in_graph or bool(self.shape.cached)

    @property
    def is_wide(self) -> bool:
        """Whether it has many requests' states or, as a graph, is meant for many."""
        return self.capacity.cached > FEW_CACHED if self.in_graph else self.shape.levels.count(0) > 2

    @property
    def keeps(self) -> bool:
        return self.in_graph or bool(self.shape.kept)


def upload(array: NDArray[np.integer], device: torch.device) -> Tensor:
    """Copies to the device on the current stream, without making the host wait for the work queued there."""
    host = torch.from_numpy(array)
    if device.type == "cuda":
        host = torch.empty(array.shape, dtype=host.dtype, pin_memory=True)
        host.numpy()[...] = array  # torch's own copy would first wake a thread on each core.
    return host.to(device, non_blocking=True)
