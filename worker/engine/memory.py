"""The worker's memory: its limit, and the route by which a batch fits in it."""

import ctypes
import math
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from ...protocol.errors import OutOfMemory, StartupError
from ...protocol.replies import MemoryStats
from ...protocol.settings import Settings
from ..cache.host_tier import HostTier
from ..cache.policy import Admission
from ..cache.prefix_cache import PrefixCache
from ..models.passes import CHUNK_ROWS
from .model_batch import ModelBatch
from .runner import Runner
from .work import Work

_GIB = 2**30
# For what CUDA itself takes after the limit is set: kernels, graphs and library handles.
DRIVER_BYTES = 3 * _GIB // 2
# The fewest rows in a chunk, with which a pass takes the least memory.
LEAST_CHUNK = 64
# A stream's pool has gaps, which add about this share to a pass's tensors. If two pools lack that room, they take
# memory from each other every few layers, and each time the allocator waits for the device.
SLACK = 1 / 4
# Only glibc has it.
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


class _Attempt(NamedTuple):
    """A way to run a batch: the rows of a chunk, its use of the cache, and whether it may evict reused prefixes."""

    chunk: int
    fills: bool = False
    reads: bool = True
    evicts_reused: bool = True


# From the best. Chunks of 512 rows cost little time, and smaller ones much, so a batch is halved before it takes those.
_LEAN = [_Attempt(chunk, reads=reads) for reads in (True, False) for chunk in (512, LEAST_CHUNK)]
_FOR_BATCHES = [
    *(_Attempt(chunk, fills, evicts_reused=False) for fills in (True, False) for chunk in (CHUNK_ROWS, 512)),
    _Attempt(CHUNK_ROWS),
    _LEAN[0],
]
_FOR_ONE_JOB = [*_FOR_BATCHES, _Attempt(LEAST_CHUNK, fills=True, evicts_reused=False), *_LEAN[1:]]


class DoesNotFit(OutOfMemory):
    """The pass is too large even with the device to itself."""


class Crowded(OutOfMemory):
    """The pass would fit, were it not for what other jobs hold."""


def _bytes_alone(parts: Sequence[ModelBatch], passes: Sequence[int]) -> int:
    """What a batch needs with the models in turn, and nothing else on the device."""
    return max(passes) + sum(block.nbytes for each in parts for block in each.blocks)


def size_text(size: float) -> str:
    return f"{size / _GIB:,.1f} GiB" if size >= _GIB else f"{size / 2**20:,.0f} MiB"


def set_limit(asked: int | None, device: torch.device) -> int:
    """Call before loading. On a GPU the allocator then enforces the limit too, whatever was predicted."""
    if device.type != "cuda":
        return asked or _host_bytes()
    free, total = torch.cuda.mem_get_info(device)
    limit = min(asked or total, free + torch.cuda.memory_reserved(device) - DRIVER_BYTES)
    torch.cuda.set_per_process_memory_fraction(max(limit, 0) / total, device)
    return limit


def pin_host_tier(settings: Settings, device: torch.device) -> Future[HostTier]:
    """Pinning takes seconds, so it runs on another thread while the models load."""
    gpu, budget = device.type == "cuda", settings.host_cache_bytes
    if budget is None:
        budget = min(8 * _GIB, _host_bytes() // 8) if gpu else 0
    thread = ThreadPoolExecutor(1, initializer=lambda: gpu and torch.cuda.set_device(device))
    tier = thread.submit(HostTier, 0 if settings.cache_bytes == 0 else budget, device)
    thread.shutdown(wait=False)
    return tier


def _host_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _process_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * int(Path("/proc/self/statm").read_bytes().split()[1])


@dataclass(frozen=True)
class MemoryPlan:
    """How a batch will run. Its parts, one for each model, are reserved."""

    parts: list[ModelBatch]
    serialized: bool
    split: bool
    # The most that its passes take at once, beside their blocks.
    scratch_bytes: int
    # What is kept free beside that, if they run on two streams.
    slack_bytes: int
    # About how much it will add to the cache.
    stored_bytes: int


class Memory:
    def __init__(self, limit: int, runners: Sequence[Runner], host: HostTier, settings: Settings) -> None:
        """Call once the models are warm."""
        self._limit, self._device, self._runners = limit, runners[0].device, runners
        # The scratch memory of the passes that are paused between two layers.
        self.paused_bytes = 0
        self._has_streams = gpu = self._device.type == "cuda"
        self._without_towers = sum(runner.parameter_bytes for runner in runners)
        self._process_at_start = _process_bytes() if _malloc_trim and not gpu else None
        if gpu:
            pools = sum(runner.graphs.scratch_bytes for runner in runners if runner.graphs)
            self._without_towers = torch.cuda.memory_allocated() + pools - self._tower_bytes
        if (spare := limit - self._fixed) <= 0:
            raise StartupError(f"the models take {size_text(self._fixed)}, over --memory-limit of {size_text(limit)}")
        budget = min(spare // 2, (16 if gpu else 2) * _GIB) if settings.cache_bytes is None else settings.cache_bytes
        if budget > spare:
            raise StartupError(f"--cache-bytes: the models leave only {size_text(spare)} of {size_text(limit)}")
        self.cache = PrefixCache(budget, host, settings.page_size, self._device)
        for runner in runners if gpu else ():
            # Mapping memory takes longer than a short pass, so each stream's pool gets its share now.
            with runner.on():
                torch.empty(int(0.9 * budget) // len(runners), dtype=torch.uint8, device=self._device)

    @property
    def _tower_bytes(self) -> int:
        return sum(runner.tower.resident_bytes for runner in self._runners if runner.tower)

    @property
    def _fixed(self) -> int:
        """What the models take. The first pass that needs a vision tower counts it as its own, and leaves it here."""
        return self._without_towers + self._tower_bytes

    @property
    def held_bytes(self) -> int:
        """What no eviction can free: leases, and the passes that have not finished."""
        return self.cache.in_use.bytes + self.paused_bytes

    @property
    def _free(self) -> int:
        return self._limit - self._fixed - self.cache.live.bytes - self.paused_bytes

    def fit(self, works: Sequence[Sequence[Work]], in_turn: bool, lean: bool) -> MemoryPlan:
        """`works` has each model's. Evicts prefixes if need be, and raises if nothing helps.

        The models run together if they fit; else in turn, in one stream's memory; else in smaller chunks of rows.
        """
        cache, room, least = self.cache, self._limit - self._fixed, math.inf
        attempts = _LEAN if lean else _FOR_ONE_JOB if len(works[0]) == 1 else _FOR_BATCHES
        for attempt, admission, parts, passes in self._tried(works, attempts):
            if sum(each.new_bytes for each in parts) + max(passes) > self._free:
                least = min(least, _bytes_alone(parts, passes))
                evicts_reused = attempt.evicts_reused or bool(admission and admission.adds_reused)
                if self._bytes_after_evicting(parts, evicts_reused) + max(passes) > room:
                    continue
            for part in parts:
                part.reserve()
            while max(passes) > self._free and cache.evict():
                pass
            pair, slack = len(parts) > 1, int(SLACK * sum(passes)) if self._has_streams else 0
            together = pair and not (lean or in_turn) and self._make_room_for_both(parts, sum(passes) + slack)
            return MemoryPlan(
                parts,
                serialized=pair and (lean or not (together or in_turn)),
                split=attempt.chunk < CHUNK_ROWS,
                scratch_bytes=sum(passes) if together else max(passes),
                slack_bytes=slack if together else 0,
                stored_bytes=admission.bytes if admission else 0,
            )
        sizes = f"{size_text(least)} even in its smallest pieces, and the models leave {size_text(room)}"
        sizes += f" of the {size_text(self._limit)} limit (--memory-limit)"
        if least <= room:
            raise Crowded(f"the request needs {sizes}, but other requests hold too much of that; try again")
        raise DoesNotFit(f"the request needs {sizes}; send a shorter state")

    def _tried(
        self, works: Sequence[Sequence[Work]], attempts: Sequence[_Attempt]
    ) -> Iterator[tuple[_Attempt, Admission | None, list[ModelBatch], list[int]]]:
        """Each attempt with what it would store, its part for each model, and the memory of each part's pass.

        Only the use of the cache changes a plan, so the attempts that use the cache alike share one.
        """
        plans: dict[tuple[bool, bool], tuple[Admission | None, list[ModelBatch]]] = {}
        for attempt in attempts:
            if (use := (attempt.fills, attempt.reads)) not in plans:
                admission = self.cache.admission() if attempt.fills else None
                plans[use] = admission, [ModelBatch(own, self.cache, admission, attempt.reads) for own in works]
            admission, parts = plans[use]
            yield attempt, admission, parts, [part.prepare(attempt.chunk) for part in parts]

    def _make_room_for_both(self, parts: Sequence[ModelBatch], need: int) -> bool:
        """Whether `need` bytes are free. To use both streams, it evicts prefixes that were never reused."""
        if self._has_streams and need > self._free:
            could_free = self._limit - self._fixed - self._bytes_after_evicting(parts, False)
            self.cache.evict_never_reused(lambda: self._free < need <= could_free)
        return need <= self._free

    def trim(self, scratch_bytes: int) -> None:
        """On the CPU, gives freed memory back to the system if the next slice could take the process over the limit.

        glibc keeps what was freed, and small blocks in between stop a large tensor from reusing it.
        """
        start = self._process_at_start
        if _malloc_trim and start and _process_bytes() - start + scratch_bytes > self._limit - self._without_towers:
            _malloc_trim(0)

    def evict_ahead(self, plan: MemoryPlan) -> None:
        """Call after the first of a batch's slices. Makes room for what it stores, and for a next batch of its size.

        The copies to the host then overlap its layers. If they began when it ends, the next pass would wait for them.
        """
        cache, stored = self.cache, plan.stored_bytes
        if stored and cache.host.budget:
            cache.evict_never_reused(
                lambda: cache.cached.bytes + stored > cache.budget or stored + plan.slack_bytes > self._free
            )

    def exceeds(self, works: Sequence[Work]) -> bool:
        """Whether a job's step is too large even with the device to itself."""
        tried = self._tried([[work] for work in works], _LEAN)
        return all(_bytes_alone(parts, passes) > self._limit - self._fixed for *_, parts, passes in tried)

    def _bytes_after_evicting(self, parts: Sequence[ModelBatch], evicts_reused: bool) -> int:
        """At most this much stays: what other jobs hold, the parts' own blocks, and perhaps the reused prefixes."""
        cache = self.cache
        own = [block for each in parts for block in each.blocks if block not in cache.in_use]
        if evicts_reused:
            return self.held_bytes + sum(block.nbytes for block in own)
        return self.held_bytes + cache.reused.bytes + sum(block.nbytes for block in own if block not in cache.reused)

    def release(self) -> None:
        """Gives up the cached prefixes on the device, and what each stream's pool has set aside."""
        while self.cache.evict():
            pass
        if self._device.type == "cuda":
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()

    def stats(self) -> MemoryStats:
        gpu = self._device.type == "cuda"
        return MemoryStats(
            limit_bytes=self._limit,
            resident_bytes=self._fixed,
            allocated=torch.cuda.memory_allocated(self._device) if gpu else None,
            reserved=torch.cuda.memory_reserved(self._device) if gpu else None,
        )
