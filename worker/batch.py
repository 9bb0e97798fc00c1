"""Jobs that run together: one forest for each model, each on its own stream."""

import time
from collections.abc import Sequence

import torch

from ..protocol.replies import Scored
from .jobs import Job, Outcome
from .plan import forest
from .runner import Launched, Runner


class Batch:
    def __init__(self, jobs: Sequence[Job]) -> None:
        self.jobs = jobs
        # When it last moved on, for whoever watches for a hung device.
        self.progressed = time.perf_counter()
        self._launched: dict[str, Launched] = {}
        self._peaks: tuple[int | None, int | None] = (None, None)

    def launch(self, runners: Sequence[Runner]) -> None:
        for job in self.jobs:
            job.revise()
        first, gpu = self.jobs[0], runners[0].stream is not None
        if gpu:
            torch.cuda.reset_peak_memory_stats()
        previous = None
        for runner in runners:
            passes = [tree for job in self.jobs if runner.role in job.work for tree in job.work[runner.role].passes]
            if passes:
                passes = passes if len(self.jobs) == 1 else [forest(passes)]
                launched = runner.launch(passes, first.patches, previous if first.in_turn else None, self._between)
                self._launched[runner.role], previous = launched, launched.end
        if gpu:
            # Memory is taken as kernels are launched, so the peak is known before they have run.
            stats = torch.cuda.memory_stats_as_nested_dict()
            self._peaks = stats["allocated_bytes"]["all"]["peak"], stats["reserved_bytes"]["all"]["peak"]

    def _between(self) -> None:
        self.progressed = time.perf_counter()
        self.jobs[0].check()

    def wait(self) -> None:
        """Blocks until the device is done, and hands each job its part of the reads."""
        self._outcomes: dict[Job, dict[str, Outcome]] = {job: {} for job in self.jobs}
        for role, launched in self._launched.items():
            reads, ms = launched.reads(), launched.end.ms_since(launched.start)
            for job in self.jobs:
                if role in job.work and (count := job.work[role].reads):
                    self._outcomes[job][role], reads = Outcome(reads[:count], ms, launched.replayed), reads[count:]

    def scored(self, job: Job) -> Scored:
        return job.scored(self._outcomes[job], len(self.jobs), self._peaks)
