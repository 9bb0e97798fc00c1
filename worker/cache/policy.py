"""Which prefixes the cache stores, and which it evicts first."""

import heapq
import itertools
from dataclasses import dataclass

import torch

from ...patches.kv_cache import Block, KeysKind
from .prefix_tree import TreeNode
from .spans import Kinds, Prefix, new_blocks

# A prefix is worth storing or resuming from if it is at least this many tokens longer than the one before it...
_MIN_GAIN = 16
# ...and at least this share of the state, since attention over a long state is faster with no cached segment.
_MIN_SHARE = 1 / 64
# A state that has been seen only once is stored if it adds this many tokens. A snapshot is large, and must save more.
_LONG, _LONG_WITH_SNAPSHOT = 64, 256
# The most prefixes that one state adds.
_MOST_CUTS = 3


def gains(length: int, before: int, state: int) -> bool:
    """Whether a prefix of `length` tokens is worth more than one of `before`, to a state of `state` tokens."""
    return length - before >= _MIN_GAIN and length >= _MIN_SHARE * state


class Admission:
    """Chooses the prefixes that one batch stores. Those that do not fit are left out, so the batch keeps its size."""

    def __init__(self, budget: int, reused_bytes: int, page: int) -> None:
        self._budget, self._reused_bytes, self._page = budget, reused_bytes, page
        # What the admitted prefixes take.
        self.bytes = 0
        self._admitted: set[TreeNode] = set()
        # Whether it admitted a prefix that has been seen before. Such a prefix may evict reused ones.
        self.adds_reused = False

    def cuts(self, state: TreeNode, start: int, kinds: Kinds, closing: int) -> list[int]:
        """The lengths of the prefixes to store, for a state whose first `start` tokens are cached.

        They are where states have been seen to branch or repeat, and the end of a long state. A model that can
        resume only at a snapshot gets one more, `closing` tokens before the end of a long stretch: a chat with one
        more turn lacks the tokens that closed its state, and two rows under a rubric may start alike by chance.
        """
        if state.end - start < _MIN_GAIN:
            return []
        snapshots = any(not isinstance(kind, KeysKind) or kind.window for kind in kinds)
        long, cuts = _LONG_WITH_SNAPSHOT if snapshots else _LONG, [start]
        for node in state.path():
            last, reused = cuts[-1], node.visits > 1
            if not (gains(node.end, last, state.end) if reused else node is state and node.end - last >= long):
                continue
            own = [node.end]
            if snapshots and closing and node.end - last >= long:
                own.insert(0, max(last + _MIN_GAIN, node.end - max(closing, 2 * _MIN_GAIN)))
            if node not in self._admitted:
                spans = itertools.pairwise([last, *own])
                size = sum(block.nbytes for a, b in spans for block in new_blocks(kinds, a, b, b, self._page))
                if self.bytes + size > self._budget - (0 if reused else self._reused_bytes):
                    break
                self.bytes += size
                self._admitted.add(node)
                self.adds_reused |= reused
            cuts += own
        return cuts[1:][-_MOST_CUTS:]


@dataclass(eq=False)
class Entry:
    """A cached prefix. In each tier that has it, it holds a reference to every block that resuming from it reads."""

    node: TreeNode
    prefix: Prefix
    blocks: list[Block]
    # The compute that a hit saves for each byte of those blocks.
    flops_per_byte: float
    # The CUDA stream that fills the blocks.
    stream: torch.cuda.Stream | None
    uses: int = 1
    priority: float = 0.0

    @property
    def rank(self) -> tuple[bool, float]:
        """The lowest is evicted first, so a prefix that has been seen only once never evicts one that was reused."""
        return self.uses > 1, self.priority


class EvictionQueue:
    """The entries of one tier, as a heap. A rank only rises, so an entry is re-ranked when it reaches the top."""

    def __init__(self) -> None:
        self._heap: list[tuple[tuple[bool, float], int, Entry]] = []
        self._tickets: dict[Entry, int] = {}
        self._counter = itertools.count()

    def __contains__(self, entry: Entry) -> bool:
        return entry in self._tickets

    def __len__(self) -> int:
        return len(self._tickets)

    def add(self, entry: Entry) -> None:
        self._tickets[entry] = ticket = next(self._counter)
        heapq.heappush(self._heap, (entry.rank, ticket, entry))

    def remove(self, entry: Entry) -> None:
        del self._tickets[entry]

    def lowest(self) -> Entry | None:
        while self._heap:
            rank, ticket, entry = self._heap[0]
            if self._tickets.get(entry) != ticket:
                heapq.heappop(self._heap)
            elif rank != entry.rank:
                heapq.heapreplace(self._heap, (entry.rank, ticket, entry))
            else:
                return entry
        return None
