"""The prefix cache: KV pages and snapshots that outlive their request, within a budget of bytes.

A state is the start of a prompt, up to its question. A snapshot holds the recurrent layers' values at one token.
States share a prefix only within one scope: the same model, the same salt, and patches that round alike.
`engine/work.py` takes step 1, `engine/model_batch.py` steps 2 to 5, and `engine/memory.py` and `trim` step 6.

The life of a cached prefix:

1. `match` adds a state's token ids to the prefix tree, and finds the longest prefix from which its model can resume.
   Any blocks that are still alive will do, whoever holds them, so nothing may be freed between this and step 3.
2. `admission` says which of the state's other prefixes are worth storing: those seen before, and a long new state
   (`policy.py`). The planner ends a segment at each, and gives that segment a span of new blocks (`spans.py`).
3. `reserve` takes a reference to each block that the pass reads or fills. At launch, `allocate` gives them memory.
4. `commit` makes an entry of each span once its pass is queued, and `hit` raises the entry that the pass resumed from.
5. `release` drops the pass's references when it has finished. A `Lease` keeps a job's between its passes.
6. `evict` moves the lowest entry to the host tier, or drops it. A block is freed with its last reference, so entries
   can be evicted in any order, although they share pages. This happens before a pass that lacks memory, and after one
   that leaves the cache over its budget. With a host tier, a pass of several slices evicts early, so that the copies
   overlap it.

Entries that were never reused are evicted first. Beyond that, an entry's priority is the compute that it has saved for
each byte, on top of a floor that rises with each eviction, so that old hits fade. The tree forgets the ids of old
states that were never stored, and `discard` takes back the entries of a pass that gave a NaN. Only the engine's thread
may change the cache.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ...patches.kv_cache import Block
from ...protocol.replies import CacheStats, Tier
from .host_tier import HostTier
from .ledger import Ledger
from .policy import Admission, Entry, EvictionQueue, gains
from .prefix_tree import Key, PrefixTree, TreeNode
from .spans import Prefix, Span

# On a GPU, a shorter prefix that has been seen only once is not worth the copy to the host.
_WORTH_SPILLING = 1024


class Match(NamedTuple):
    # Where the state ends in the tree.
    node: TreeNode
    prefix: Prefix | None
    on_host: bool


@dataclass(eq=False)
class Lease:
    """A prefix that one job keeps on the device between its passes. A generation's lease grows with each step."""

    prefix: Prefix | None = None
    blocks: Sequence[Block] = ()


class PrefixCache:
    def __init__(self, budget: int, host: HostTier, page: int, device: torch.device) -> None:
        self.budget, self.page, self._device = budget, page, device
        self.tree, self.host = PrefixTree(), host
        # The device's blocks by who refers to them: passes and leases; entries; entries that were reused; anyone.
        self.in_use, self.cached, self.reused, self.live = Ledger(), Ledger(), Ledger(), Ledger()
        self._on_device, self._on_host = EvictionQueue(), EvictionQueue()
        self._entries: dict[Span, Entry] = {}
        self._arriving: set[Block] = set()
        self._floor = 0.0
        self._counts = Counter[str]()

    def match(self, key: Key, is_new: bool) -> Match:
        """A state that waits is matched again before it runs, and counts as a visit only when it `is_new`."""
        state = self.tree.insert(key)
        best, best_on_host = None, False
        for node in state.path():
            node.visits += is_new
            span = node.entry.prefix.span if node.entry else node.span
            if span and (node is state or gains(node.end, best.length if best else 0, state.end)):
                prefix = Prefix(span, node.end)
                blocks = node.entry.blocks if node.entry else prefix.blocks()
                absent = [block for block in blocks if block.data is None]
                restorable = prefix.uses_most_of_span and all(block in self.host.blocks for block in absent)
                if blocks and (restorable or not absent):
                    best, best_on_host = prefix, bool(absent)
        return Match(state, best, best_on_host)

    def admission(self) -> Admission:
        return Admission(self.budget, self.reused.bytes, self.page)

    def reserve(self, blocks: Collection[Block]) -> list[Block]:
        """Keeps blocks from being freed on either tier. Returns those on the host, for `allocate` and `release`."""
        self._hold(self.in_use, blocks)
        on_host = [block for block in blocks if block.data is None and block in self.host.blocks]
        self.host.blocks.add(on_host)
        return on_host

    def allocate(self, blocks: Collection[Block], on_host: Iterable[Block], stream: torch.cuda.Stream | None) -> None:
        """Readies reserved blocks for a pass on `stream`, which is current. The caller fetches those `on_host`."""
        if not self._arriving.isdisjoint(blocks):
            self.host.wait()
        self._arriving.update(on_host)
        for block in blocks:
            if block.data is None:
                block.allocate(self._device)
            elif stream:  # It may be from another stream's pool, and must outlast this stream's work.
                block.data.record_stream(stream)

    def release(self, blocks: Collection[Block], on_host: Collection[Block] = ()) -> None:
        self._drop(self.in_use, blocks)
        self.host.release(on_host)
        self._arriving.difference_update(on_host)

    def lease(self, lease: Lease, prefix: Prefix | None) -> None:
        """Moves a lease to a prefix whose blocks are reserved, or ends it."""
        before, lease.prefix, lease.blocks = lease.blocks, prefix, prefix.blocks() if prefix else ()
        self._hold(self.in_use, lease.blocks)
        self._drop(self.in_use, before)

    def commit(self, key: Key, span: Span, flops: float, stream: torch.cuda.Stream | None) -> Entry | None:
        """Stores the prefix `key`, whose last span is being filled. The cache may be over its budget until `trim`."""
        node, prefix = self.tree.insert(key), Prefix(span, span.end)
        if node.entry:
            return None
        for each in node.path():
            each.span = span if each.end > span.first else each.span
        blocks = prefix.blocks()
        entry = Entry(
            node, prefix, blocks, flops / sum(block.nbytes for block in blocks), stream, 1 + (node.visits > 1)
        )
        node.entry = self._entries[span] = entry
        self._place(entry)
        return entry

    def hit(self, prefix: Prefix | None, on_host: bool, requests: int) -> None:
        """Counts a match that `requests` requests of a batch had. Its blocks are on the device, or on their way."""
        if not prefix:
            self._counts["misses"] += requests
            return
        self._counts["host hits" if on_host else "device hits"] += requests
        self._counts["tokens"] += requests * prefix.length
        entry = self._entries.get(prefix.span)
        if entry and prefix.uses_most_of_span and all(block.data is not None for block in entry.blocks):
            if entry in self._on_device and entry.uses == 1:
                self._hold(self.reused, entry.blocks)
            entry.uses += requests
            self._place(entry)

    def trim(self) -> None:
        """Call after a batch's last launch, when the device has work and the host has time."""
        while self.cached.bytes > self.budget:
            self.evict()

    def evict(self) -> bool:
        """Moves the lowest entry on the device to the host, or drops it. False if there is none."""
        if not (entry := self._on_device.lowest()):
            return False
        self._floor = max(self._floor, entry.priority)
        self._counts["device evictions"] += 1
        worth_it = entry.uses > 1 or self._device.type != "cuda" or entry.prefix.length >= _WORTH_SPILLING
        if worth_it and entry not in self._on_host:
            self._spill(entry)
        self._remove(entry, self._on_device)
        return True

    def evict_never_reused(self, is_needed: Callable[[], bool]) -> None:
        """Evicts such entries, from the lowest, for as long as that `is_needed`. Those that are being read stay."""
        being_read = []
        while is_needed() and (entry := self._on_device.lowest()) and entry.uses == 1:
            if any(block in self.in_use for block in entry.prefix.span.blocks):
                self._on_device.remove(entry)
                being_read.append(entry)
            else:
                self.evict()
        for entry in being_read:
            self._on_device.add(entry)

    def discard(self, entries: Iterable[Entry] | None = None) -> None:
        """Drops these entries from both tiers; by default all entries."""
        for entry in list(self._entries.values() if entries is None else entries):
            for tier in (self._on_device, self._on_host):
                if entry in tier:
                    self._remove(entry, tier)

    def _place(self, entry: Entry) -> None:
        entry.priority = self._floor + entry.uses * entry.flops_per_byte
        if entry not in self._on_device:
            self._on_device.add(entry)
            for ledger in self._ledgers(entry):
                self._hold(ledger, entry.blocks)

    def _spill(self, entry: Entry) -> None:
        if sum(block.nbytes for block in entry.blocks) > self.host.budget:
            return
        while not self.host.put(entry.blocks, entry.stream):
            lowest = self._on_host.lowest()
            if not lowest or lowest.rank > entry.rank:
                return
            self._counts["host evictions"] += 1
            self._remove(lowest, self._on_host)
        self._on_host.add(entry)

    def _remove(self, entry: Entry, tier: EvictionQueue) -> None:
        tier.remove(entry)
        if tier is self._on_host:
            self.host.release(entry.blocks)
        for ledger in self._ledgers(entry) if tier is self._on_device else ():
            self._drop(ledger, entry.blocks)
        if entry not in self._on_device and entry not in self._on_host:
            del self._entries[entry.prefix.span]
            entry.node.entry = None
            self.tree.prune(entry.node)

    def _ledgers(self, entry: Entry) -> list[Ledger]:
        return [self.cached, self.reused] if entry.uses > 1 else [self.cached]

    def _hold(self, ledger: Ledger, blocks: Collection[Block]) -> None:
        ledger.add(blocks)
        self.live.add(blocks)

    def _drop(self, ledger: Ledger, blocks: Collection[Block]) -> None:
        ledger.remove(blocks)
        for block in self.live.remove(blocks):
            block.free()

    def stats(self) -> CacheStats:
        def tier(name: str, states: int, used: int, budget: int) -> Tier:
            hits, evictions = self._counts[f"{name} hits"], self._counts[f"{name} evictions"]
            return Tier(states=states, bytes=used, budget_bytes=budget, hits=hits, evictions=evictions)

        return CacheStats(
            device=tier("device", len(self._on_device), self.cached.bytes, self.budget),
            host=tier("host", len(self._on_host), self.host.blocks.bytes, self.host.budget),
            misses=self._counts["misses"],
            cached_tokens=self._counts["tokens"],
        )
