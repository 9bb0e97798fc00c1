"""Jobs that run together: one pass for each model, each on its own CUDA stream, launched a slice at a time."""

import time
from dataclasses import dataclass

import numpy as np
import torch

from ..models.base import Layers
from .clock import Clock
from .job import Job, Step
from .memory import Memory
from .model_batch import ModelBatch
from .report import Counters, outcomes_of

# A slice is as many layers of an eager pass as make this much arithmetic, about 50 ms of an H100, and at least one.
# On the CPU, where launching is computing, it ends after this much time.
_SLICE_FLOPS, _SLICE_S = 4e13, 0.05


@dataclass(frozen=True)
class Slice:
    """Some layers of a batch that are queued on the device, between two clocks for each model that takes part."""

    batch: "Batch"
    clocks: dict[ModelBatch, tuple[Clock, Clock]]
    is_last: bool

    def is_done(self) -> bool:
        return all(end.reached() for _, end in self.clocks.values())


class Batch:
    def __init__(self, jobs: list[Job], memory: Memory) -> None:
        """Plans the jobs and reserves their memory, or raises. A batch that was made must be released."""
        first = jobs[0]
        self.jobs, self._memory = jobs, memory
        plan = memory.fit(list(zip(*(job.work for job in jobs), strict=True)), first.in_turn, first.lean)
        self._plan, self._begun = plan, False
        self._parts, self._scratch_bytes = plan.parts, plan.scratch_bytes
        memory.paused_bytes += plan.scratch_bytes
        self._in_turn = first.in_turn or plan.serialized
        self._flags = {
            "serialized_for_memory": plan.serialized,
            "split_for_memory": plan.split,
            "oom_fallback": first.lean,
        }
        self._passes: dict[ModelBatch, Layers[None]] = {part: part.launch() for part in plan.parts}
        self._ms = dict.fromkeys(plan.parts, 0.0)
        self._peaks = 0, 0

    def launch(self) -> Slice:
        """Queues the next slice of each model's pass or, if the models take turns, of the first that is not done."""
        clocks, first_stream = {}, self._parts[0].runner.stream
        self._memory.trim(self._scratch_bytes)
        for part, layers in list(self._passes.items()):
            runner, prepared = part.runner, part.prepared
            # torch pools memory by stream, so models that take turns use the first one's.
            with runner.on(first_stream if self._in_turn else None):
                start, flops = Clock(runner.current_stream), 0.0
                layer_flops = prepared.layer_flops if prepared else 0.0
                for own in layers:
                    flops += (last := own or layer_flops)
                    if flops + last > _SLICE_FLOPS or time.perf_counter() - start.time > _SLICE_S:
                        break
                else:
                    del self._passes[part]
                clocks[part] = start, Clock(runner.current_stream)
            if self._in_turn and part in self._passes:
                break
        if not self._passes:
            self._unpause()
            self._memory.cache.trim()
        elif not self._begun:
            self._memory.evict_ahead(self._plan)
        self._begun = True
        if first_stream:
            # Memory is taken as kernels are launched, so the peak is known before they have run.
            stats = torch.cuda.memory_stats_as_nested_dict()
            allocated, reserved = (stats[name]["all"]["peak"] for name in ("allocated_bytes", "reserved_bytes"))
            self._peaks = max(allocated, self._peaks[0]), max(reserved, self._peaks[1])
            torch.cuda.reset_peak_memory_stats()
        return Slice(self, clocks, not self._passes)

    def count(self, done: Slice) -> float:
        """Adds a finished slice to each model's time. Returns the milliseconds for which it had the device."""
        times = [end.ms_since(start) for start, end in done.clocks.values()]
        for part, ms in zip(done.clocks, times, strict=True):
            self._ms[part] += ms
        return sum(times) if self._in_turn or not self._parts[0].runner.stream else max(times)

    def discard_if_not_finite(self) -> str | None:
        """The name of a model whose results hold a NaN or an infinity. Nothing that the batch stored is then kept."""
        name = next((each.runner.name for each in self._parts if not np.isfinite(each.values()).all()), None)
        for part in self._parts if name else ():
            part.discard()
        return name

    def steps(self, counters: Counters) -> list[Step]:
        """What each job's step gave. Call once the last slice is done. If it raises, the jobs can be run again."""
        by_role = {part.runner.role: outcomes_of(part, self._ms[part], **self._flags) for part in self._parts}
        counters.add(len(self.jobs), by_role)
        for part in self._parts:
            part.move_leases()
        return [Step(own, len(self.jobs), self._peaks) for own in zip(*by_role.values(), strict=True)]

    def release(self) -> None:
        """Frees what it holds, whether it has run or not."""
        self._passes.clear()
        self._unpause()
        for part in self._parts:
            part.release()

    def _unpause(self) -> None:
        self._memory.paused_bytes -= self._scratch_bytes
        self._scratch_bytes = 0
