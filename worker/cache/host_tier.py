"""The cache's host tier: one pinned arena, and a CUDA stream for each direction, so that no copy holds up a pass."""

import mmap
import weakref
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...patches.kv_cache import Block, Place
from ...protocol.errors import StartupError
from .ledger import Ledger

# For each layer, the CUDA event at which its part of the blocks has arrived on the device.
Arrivals = dict[Place, Any]


@dataclass
class _Copy:
    start: int
    data: Tensor
    # The CUDA event at which it is complete.
    written: Any = None


class HostTier:
    """Holds copies of blocks. A block that several prefixes share is copied once."""

    def __init__(self, budget: int, device: torch.device) -> None:
        self.budget, self.blocks = budget, Ledger()
        gpu = device.type == "cuda"
        try:
            pages = np.empty(budget, np.uint8)  # numpy asks for huge pages, which are quicker to pin.
            self._arena = torch.from_numpy(pages)
            if gpu and budget:  # Not `pin_memory`, which rounds up to a power of two.
                # While the driver faults pages in, it holds a lock that stalls every other thread's allocations.
                pages[:: mmap.PAGESIZE] = 0
                runtime: Any = torch.cuda.cudart()
                torch.cuda.check_error(runtime.cudaHostRegister(self._arena.data_ptr(), budget, 0))
                # CUDA would go on treating the freed addresses as pinned, whatever the process put there next.
                unpin = weakref.finalize(self, lambda arena: runtime.cudaHostUnregister(arena.data_ptr()), self._arena)
                unpin.atexit = False
        except (RuntimeError, MemoryError, ValueError):
            raise StartupError(f"--host-cache-bytes: cannot pin {budget:,} bytes of memory; ask for less") from None
        self._out, self._in = (torch.cuda.Stream(device) if gpu else None for _ in range(2))
        self._copies: dict[Block, _Copy] = {}
        # The edges of the arena's free gaps, in rising order: start, end, start, end.
        self._edges = [0, budget]

    def put(self, blocks: Sequence[Block], writer: torch.cuda.Stream | None) -> bool:
        """Takes a reference to each block, and copies the new ones after the work queued on `writer`.

        Returns False, having taken none, if they do not fit.
        """
        starts: dict[Block, int] = {}
        for block in (block for block in blocks if block not in self._copies):
            if (start := self._take(block.nbytes)) is None:
                for taken, start in starts.items():
                    self._give_back(start, taken.nbytes)
                return False
            starts[block] = start
        self.blocks.add(blocks)
        if self._out and self._in and writer:
            self._out.wait_stream(writer)
            self._out.wait_stream(self._in)  # The gap's last owner may still be on its way back.
        with torch.cuda.stream(self._out):
            for block, start in starts.items():
                assert block.data is not None
                copy = _Copy(start, self._arena[start : start + block.nbytes].view(block.dtype).view(block.shape))
                # Layer by layer, so that a pass's own small copies never wait behind gigabytes.
                for layer, into in zip(block.data, copy.data, strict=True):
                    into.copy_(layer, non_blocking=True)
                if self._out:
                    block.data.record_stream(self._out)
                    copy.written = self._out.record_event()
                self._copies[block] = copy
        return True

    def fetch(self, blocks: Sequence[Block], layers: Iterable[Place]) -> Arrivals:
        """Starts to copy blocks back in the order of `layers`, so that each arrives while those before it compute."""
        arrivals: Arrivals = {}
        if self._in:
            self._in.wait_stream(torch.cuda.current_stream())  # Work queued there may still use this memory.
            for block in blocks:
                self._in.wait_event(self._copies[block].written)
                block.layer(slice(None)).record_stream(self._in)
        with torch.cuda.stream(self._in):
            for place in layers:
                for block in (block for block in blocks if block.kind == place.kind):
                    block.layer(place.layer).copy_(self._copies[block].data[place.layer], non_blocking=True)
                if self._in:
                    arrivals[place] = self._in.record_event()
        return arrivals

    def wait(self) -> None:
        """Makes the current stream wait for all that is being fetched."""
        if self._in:
            torch.cuda.current_stream().wait_stream(self._in)

    def release(self, blocks: Iterable[Block]) -> None:
        for block in self.blocks.remove(blocks):
            self._give_back(self._copies.pop(block).start, block.nbytes)

    def _take(self, size: int) -> int | None:
        """The start of the first gap that is large enough."""
        for index in range(0, len(self._edges), 2):
            start, end = self._edges[index : index + 2]
            if end - start >= size:
                self._edges[index : index + 2] = [start + size, end] if end - start > size else []
                return start
        return None

    def _give_back(self, start: int, size: int) -> None:
        # An edge that is there already belongs to a neighbouring gap, which this one joins.
        for edge in (start, start + size):
            index = bisect_left(self._edges, edge)
            if self._edges[index : index + 1] == [edge]:
                del self._edges[index]
            else:
                self._edges.insert(index, edge)
