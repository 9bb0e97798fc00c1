"""Writes a shape's tables into one array, for one copy to the device. `Layout` says what each table means."""

from itertools import accumulate, pairwise

import numpy as np
import torch

from .kv_cache import FIELDS, KINDS, TAPS
from .layout import BY_ROW, BY_SEGMENT, CHUNK, ROOT, Capacity, Layout, Shape, Tokens, upload


class Packer:
    """Holds one capacity's array. A CUDA graph keeps its packer, and the array in pinned memory.

    Packing runs between a request's arrival and its launch, where a numpy call costs more than a short loop.
    """

    def __init__(self, capacity: Capacity, pinned: bool = False) -> None:
        self.capacity, places = capacity, capacity.places
        self.array = torch.empty(places["readouts"].stop, dtype=torch.int32, pin_memory=pinned)
        packed = self.array.numpy()
        packed.fill(0)
        self._tables = {name: packed[place] for name, place in places.items()}

        def matrix(names: tuple[str, ...]) -> Tokens:
            first, stride = places[names[0]], places[names[1]].start - places[names[0]].start
            return packed[first.start :][: len(names) * stride].reshape(-1, stride)[:, : first.stop - first.start]

        self._by_row, self._by_segment = matrix(BY_ROW), matrix(BY_SEGMENT).T
        self._blocks = self._tables["blocks"].view(np.int64)
        self._rows = np.arange(capacity.rows, dtype=np.int32)
        self._taps = np.add.outer(self._rows, np.arange(-TAPS, 0, dtype=np.int32)).ravel()

    def pack(self, shape: Shape) -> None:
        """Spare rows become a prompt of their own. Entries past the last segment are never read."""
        capacity, tables, rows, used = self.capacity, self._tables, self.capacity.rows, shape.bounds[-1]
        parents, bounds = [*(segment.parent for segment in shape.segments), ROOT], [*shape.bounds, rows]
        subtree_ends = bounds[1:]
        for index in reversed(range(len(parents))):
            if (parent := parents[index]) != ROOT and subtree_ends[index] > subtree_ends[parent]:
                subtree_ends[parent] = subtree_ends[index]

        by_row, by_segment, blocks = [], [], [0] * (len(parents) * KINDS * FIELDS)
        for index, (segment, start, end) in enumerate(zip(shape.segments, bounds, subtree_ends, strict=False)):
            to_position = segment.position + segment.shift - start
            by_row.append((index, to_position, start if segment.bidirectional else rows, end))
            by_segment.append(
                (start, segment.parent, segment.position, end, shape.slots.get(index, -1), segment.cached)
            )
            for kind, block in enumerate(segment.blocks, index * KINDS):
                if block:
                    blocks[kind * FIELDS : (kind + 1) * FIELDS] = block.row
        by_row.append((len(by_row), -used, rows, rows))
        by_segment += (used, ROOT, 0, rows, -1, 0), (rows, 0, 0, 0, 0, 0)
        self._by_segment[: len(by_segment)], self._blocks[: len(blocks)] = by_segment, blocks
        self._by_row[:] = np.array(by_row, np.int32).T.repeat([end - start for start, end in pairwise(bounds)], 1)
        tables["positions"] += self._rows
        np.minimum(tables["seen_from"], self._rows, out=tables["seen_from"])
        np.concatenate([*(segment.tokens for segment in shape.segments), self._rows[used:] * 0], out=tables["tokens"])

        readouts = shape.readouts.tolist()
        gaps = [row - last for last, row in pairwise([-1, *readouts, rows - 1])]
        tables["next_readout"][:] = np.repeat([*readouts, rows], gaps)
        tables["readouts"][:] = readouts + readouts[:1] * (capacity.readouts - len(readouts))
        self._pack_recurrence(shape, parents, bounds)

    def _pack_recurrence(self, shape: Shape, parents: list[int], bounds: list[int]) -> None:
        tables, levels = self._tables, [*shape.levels, 0]
        # For each segment, the taps of the token that would follow it.
        tails = {ROOT: [-1] * TAPS}
        places, taps, chunks, by_level = [], [], [], [list[int]() for _ in range(self.capacity.levels)]
        for index, (parent, start, end, level) in enumerate(zip(parents, bounds, bounds[1:], levels, strict=False)):
            if level < 0:
                tails[index] = [-2 - (index * TAPS + tap) for tap in range(TAPS)]
            elif end > start:
                early = min(TAPS, end - start)
                before = [*tails[parent], *range(start, start + early)]
                places += range(TAPS * start, TAPS * (start + early))
                for row in range(early):
                    taps += before[row : row + TAPS]
                tails[index] = before[-TAPS:] if early < TAPS else [*range(end - TAPS, end)]
                for chunk in range(-(-(end - start) // CHUNK)):
                    chunks += index, chunk
                by_level[level].append(index)
        tables["taps"][:] = self._taps
        tables["taps"][places] = taps
        # An idle chunk lies past the end of segment 0, so its program returns at once.
        tables["chunks"][:] = chunks + [0, self.capacity.rows] * ((len(tables["chunks"]) - len(chunks)) // 2)
        ordered = [index for level in by_level for index in level]
        tables["by_level"][:] = ordered + [-1] * (self.capacity.segments - len(ordered))
        tables["level_bounds"][:] = list(accumulate(map(len, by_level), initial=0))


def lay_out(shape: Shape, device: torch.device, capacity: Capacity | None = None) -> Layout:
    """For an eager pass. With a `capacity`, it has room to spare, as in a graph."""
    packer = Packer(capacity or shape.capacity)
    packer.pack(shape)
    return Layout.view(upload(packer.array.numpy(), device), shape, packer.capacity, in_graph=capacity is not None)
