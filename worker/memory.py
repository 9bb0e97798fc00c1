"""The worker's memory: its limit, and the route by which a batch fits in it."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from ..protocol.errors import OutOfMemory, StartupError
from ..protocol.replies import MemoryStats
from ..protocol.settings import Settings
from .binding import Binding, CacheUse
from .cache import Cache
from .models.passes import CHUNK_ROWS
from .runner import Runner
from .work import Work

_GIB = 2**30
# For what CUDA itself takes after the limit is set: kernels, graphs and library handles.
_DRIVER_BYTES = 3 * _GIB // 2
# Ever smaller pieces: the rows of a chunk, and the tokens of a pass beside its state. More passes must keep their
# state's keys for every layer, so smaller chunks come first.
_PIECES = [(CHUNK_ROWS, None), (512, None), (64, None), (512, 2048), (64, 256), (16, 16)]


def size_text(size: float) -> str:
    return f"{size / _GIB:,.1f} GiB" if size >= _GIB else f"{size / 2**20:,.0f} MiB"


def set_limit(asked: int | None, device: torch.device) -> int:
    """Call before loading. On a GPU the allocator then holds to the limit too, whatever was predicted."""
    if device.type != "cuda":
        return asked or _host_bytes()
    free, total = torch.cuda.mem_get_info(device)
    limit = min(asked or total, free + torch.cuda.memory_reserved(device) - _DRIVER_BYTES)
    torch.cuda.set_per_process_memory_fraction(max(limit, 0) / total, device)
    return limit


def _host_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


@dataclass(frozen=True)
class Course:
    """How a batch will run."""

    bindings: list[Binding]
    serialized: bool
    split: bool


class Memory:
    def __init__(self, limit: int, runners: Sequence[Runner], settings: Settings) -> None:
        """Call once the models are warm."""
        self._limit, self._runners, self._device = limit, runners, runners[0].device
        gpu = self._device.type == "cuda"
        self._fixed = sum(runner.parameter_bytes for runner in runners)
        if gpu:
            self._fixed = torch.cuda.memory_allocated() + sum(r.graphs.scratch_bytes for r in runners if r.graphs)
        if (spare := limit - self._fixed) <= 0:
            raise StartupError(f"the models take {size_text(self._fixed)}, over --memory-limit of {size_text(limit)}")
        budget = min(spare // 2, (16 if gpu else 2) * _GIB) if settings.cache_bytes is None else settings.cache_bytes
        if budget > spare:
            raise StartupError(f"--cache-bytes: the models leave only {size_text(spare)} of {size_text(limit)}")
        host_budget = settings.host_cache_bytes
        if host_budget is None:
            host_budget = min(8 * _GIB, _host_bytes() // 8) if gpu else 0
        self.cache = Cache(budget, host_budget if budget else 0, settings.page_size, self._device)
        for runner in runners if gpu else ():
            # Mapping memory takes longer than a short pass, so each stream's pool gets its share now.
            with runner.on():
                torch.empty(int(0.9 * budget) // len(runners), dtype=torch.uint8, device=self._device)

    @property
    def _free(self) -> int:
        return self._limit - self._fixed - sum(runner.resident_bytes for runner in self._runners)

    def fit(self, works: Sequence[Sequence[Work]], in_turn: bool, lean: bool) -> Course:
        """`works` has each model's. Evicts states if need be, and raises if nothing helps.

        The models run together if they fit; else in turn, in one stream's memory; else in smaller pieces.
        """
        free, least = self._free, None
        for chunk, budget, use in self._attempts(lean, alone=len(works[0]) == 1):
            pieces = [[work.within(budget) for work in own] for own in works] if budget else works
            bindings = [Binding(own, self.cache, use, chunk) for own in pieces]
            kept, passes = sum(each.resident_bytes for each in bindings), [each.pass_bytes for each in bindings]
            if not (in_turn or lean) and kept + sum(passes) <= free:
                return Course(bindings, False, chunk < CHUNK_ROWS)
            need, used = kept + max(passes), {entry for each in bindings for entry in each.entries}
            if need <= free + self.cache.bytes - sum(entry.bytes for entry in used if not entry.on_host):
                while need > self._free and self.cache.evict(sparing=used):
                    pass
                if need <= (free := self._free):
                    serialized = len(bindings) > 1 and (lean or kept + sum(passes) > free)
                    return Course(bindings, serialized, chunk < CHUNK_ROWS)
            least = min(need, least or need)
        raise OutOfMemory(
            f"the request needs {size_text(least or 0)} even in its smallest pieces, and "
            f"{size_text(free + self.cache.bytes)} of the {size_text(self._limit)} limit is free (--memory-limit); "
            "send a shorter state"
        )

    @staticmethod
    def _attempts(lean: bool, alone: bool) -> Iterator[tuple[int, int | None, CacheUse]]:
        """Keeping a state takes far more memory than computing it, so that is the first thing to be given up."""
        if not lean:
            yield *_PIECES[0], "fill"
        # A batch that does not fit is better split into its jobs.
        for use in ("read", "none") if alone else ():
            yield from ((*pieces, use) for pieces in _PIECES[lean:])

    def release(self) -> None:
        """After an out-of-memory error: gives up the cache, and what each stream's pool has set aside."""
        while self.cache.evict():
            pass
        if self._device.type == "cuda":
            torch.cuda.synchronize()
            torch.cuda.empty_cache()

    def stats(self) -> MemoryStats:
        gpu = self._device.type == "cuda"
        return MemoryStats(
            limit_bytes=self._limit,
            resident_bytes=self._fixed,
            allocated=torch.cuda.memory_allocated(self._device) if gpu else None,
            reserved=torch.cuda.memory_reserved(self._device) if gpu else None,
        )
