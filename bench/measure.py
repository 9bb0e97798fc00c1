"""duoscore's own figures: whole requests, from the line going in to the line coming out."""

import json
import logging
import math
import random
import re
import threading
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from statistics import median
from typing import NamedTuple

import numpy as np
import torch

from ..protocol import presets
from ..protocol.errors import StartupError, TooLarge
from ..protocol.requests import QuestionRequest
from ..protocol.settings import Settings
from ..worker.engine.prompt import Prompt
from ..worker.requests.scoring import prompts_of
from .floor import Necessary, gemms_ms
from .results import Contribution, Latency, Results, Sample, Steadiness, Throughput, opening_of
from .routing import experts_reached
from .session import Session
from .workloads import Workload

_IN_FLIGHT, _THROUGHPUT_SECONDS, _LARGE_PASS = 64, 3.0, 8192
_KERNEL_KINDS = {
    "attention": "^_attention|^_keep$|^_split|^_merge",
    "delta rule": "^_prepare|^_scan",
    "convolution": "^_conv",
    "norms": "^_norm",
    "gates and quantization": "^_gate|^_quantize",
    "rotary": "^_rope",
    "GEMMs": "gemm|nvjet|cutlass|cublas|^_matmul|^_expand|^_contract",
    "copies": "Memcpy|direct_copy",
    "other": "",
}

# For each model, then each workload, the whole prompts of one request.
Samples = dict[str, dict[str, Sample]]


class _Timed(NamedTuple):
    ms: float
    # For how much of that the device had nothing to do.
    idle_ms: float
    peak_reserved_bytes: int | None


def _whole(prompt: Prompt) -> list[int]:
    return [*prompt.state.tolist(), *prompt.rest.tolist()]


def measure(
    settings: Settings, workloads: Sequence[Workload], loaded: Workload | None, steady: int
) -> tuple[Results, Samples]:
    """Throughput and the patches are measured on `loaded`, and steadiness over `steady` requests."""
    bench = _Bench(settings)
    workloads = [workload for workload in workloads if bench.fits(workload)]
    loaded = loaded if loaded and bench.fits(loaded) else None
    if not workloads:
        raise StartupError("none of the workloads fits in the models' context")
    steadiness = bench.steadiness(steady) if steady else None
    times = [bench.times(workload) for workload in workloads]
    rate = bench.rate(loaded) if loaded else None
    contributions = bench.contributions(loaded) if loaded else []
    # The floor and the profiler come last: one needs the memory that requests hold, and the other slows launches.
    throughput = bench.throughput(loaded, rate) if loaded and rate else None
    floors = [bench.floors(*each) for each in zip(workloads, times, strict=True)]
    results = Results(
        device=bench.service.ready.gpu or f"CPU, {torch.get_num_threads()} threads",
        torch=str(torch.__version__),
        ready=bench.service.ready,
        latencies=[bench.latency(*each) for each in zip(workloads, times, floors, strict=True)],
        throughput=throughput,
        contributions=contributions,
        steadiness=steadiness,
    )
    samples: Samples = {runner.role: {} for runner in bench.runners}
    for workload, timed in zip(workloads, times, strict=True):
        middle = sorted(range(len(timed)), key=lambda seed: timed[seed].ms)[len(timed) // 2]
        for role, opening in bench.openings(workload).items():
            whole = [_whole(prompt) for prompt in bench.prompts(workload, middle)[role]]
            samples[role][workload.name] = Sample(whole, opening)
    return results, samples


class _Bench(Session):
    def prompts(self, workload: Workload, seed: int) -> dict[str, list[Prompt]]:
        """Without `cloze`'s prompts with an empty state, which a scorer would keep."""
        requests = [QuestionRequest.model_validate(workload.request(self.prose, seed))]
        asked = {runner.role: prompts_of(runner.format.ask_all(requests)[0]) for runner in self.runners}
        return {role: [each.prompt for each in own if not each.prompt.constant] for role, own in asked.items()}

    def openings(self, workload: Workload) -> dict[str, int]:
        """For each model, the first tokens that all requests have."""
        requests = [self.prompts(replace(workload, state=50), seed) for seed in range(3)]
        return {role: opening_of([_whole(each[role][0]) for each in requests]) for role in requests[0]}

    def fits(self, workload: Workload) -> bool:
        try:
            # Not one of the timed requests, which must be new to the tokenizer too, and a little longer than any.
            self.prompts(replace(workload, state=round(1.25 * workload.state)), seed=-1)
        except TooLarge as error:
            logging.warning("leaving out %s: %s", workload.name, error)
            return False
        return True

    def times(self, workload: Workload) -> list[_Timed]:
        sent = [self.send(line) for line in [workload.line(self.prose, seed) for seed in range(workload.requests)]]
        busy = [max(reply["timings_ms"][role] or 0 for role in "KU") for _, reply in sent]
        return [_Timed(ms, ms - on, reply["peak_reserved_bytes"]) for (ms, reply), on in zip(sent, busy, strict=True)]

    def needs(self, workload: Workload, seeds: range) -> dict[str, list[Necessary]]:
        requests, openings = [self.prompts(workload, seed) for seed in seeds], self.openings(workload)
        return {role: [Necessary.of(each[role], opening) for each in requests] for role, opening in openings.items()}

    def floors(self, workload: Workload, timed: Sequence[_Timed]) -> list[tuple[float, dict[str, int]]]:
        """Each request's own floor and distinct tokens."""
        needs, totals = self.needs(workload, range(workload.requests)), np.zeros(workload.requests)
        idle_s = median(each.idle_ms for each in timed) / 1e3 / len(self.runners)
        for runner in self.runners:
            self.service.memory.release()
            own = needs[runner.role]
            totals += gemms_ms(runner.model, [(len(need.keys), len(need.read)) for need in own], idle_s)
            totals += [need.attention_ms(runner.model) for need in own]
        self.service.memory.release()
        return [(ms, {role: len(own[n].keys) for role, own in needs.items()}) for n, ms in enumerate(totals.tolist())]

    def latency(
        self,
        workload: Workload,
        timed: Sequence[_Timed],
        floors: Sequence[tuple[float, dict[str, int]]],
    ) -> Latency:
        times = [each.ms for each in timed]
        mixtures = [runner for runner in self.runners if "experts" in runner.model.operations]
        reached = {runner.role: experts_reached(runner, self.prompts(workload, 0)[runner.role]) for runner in mixtures}
        return Latency(
            workload=workload.name,
            requests=len(times),
            distinct_tokens={role: median(tokens[role] for _, tokens in floors) for role in floors[0][1]},
            median_ms=median(times),
            p95_ms=float(np.percentile(times, 95)),
            floor_ms=median(floor for floor, _ in floors),
            times_floor=median(ms / floor for ms, (floor, _) in zip(times, floors, strict=True)),
            peak_reserved_bytes=max(each.peak_reserved_bytes or 0 for each in timed) or None,
            profile_ms=self.profile(workload) if self.gpu else {},
            experts_reached=reached or None,
        )

    def profile(self, workload: Workload) -> dict[str, float]:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            self.send(workload.line(self.prose, -2, _kind="serial"))
        kinds = dict.fromkeys(_KERNEL_KINDS, 0.0)
        for kernel in profiler.key_averages():
            kind = next(kind for kind, names in _KERNEL_KINDS.items() if re.search(names, kernel.key))
            kinds[kind] += kernel.self_device_time_total / 1e3
        return kinds

    def rate(self, workload: Workload) -> float:
        """Requests a second with `_IN_FLIGHT` always under way, from an idle start until all are answered."""
        lines = [workload.line(self.prose, workload.requests + seed) for seed in range(32 * _IN_FLIGHT)]
        room, answers = threading.Semaphore(_IN_FLIGHT), list[bytes]()
        start, sent = time.perf_counter(), 0
        while sent < len(lines) and time.perf_counter() - start < _THROUGHPUT_SECONDS:
            room.acquire()
            self.service.submit(lines[sent], lambda answer: (answers.append(answer), room.release())[1])
            sent += 1
        for _ in range(_IN_FLIGHT):
            room.acquire()
        seconds = time.perf_counter() - start
        return Counter(json.loads(answer)["status"] for answer in answers)["ok"] / seconds

    def throughput(self, workload: Workload, rate: float) -> Throughput:
        needs, floor_ms = self.needs(workload, range(workload.requests, workload.requests + _IN_FLIGHT)), 0.0
        for runner in self.runners:
            self.service.memory.release()
            own = needs[runner.role]
            tokens, reads = sum(len(need.keys) for need in own), sum(len(need.read) for need in own)
            passes = [(_LARGE_PASS, math.ceil(_LARGE_PASS * reads / tokens))] * (3 if self.gpu else 1)
            floor_ms += median(gemms_ms(runner.model, passes)) * tokens / _LARGE_PASS
            floor_ms += sum(need.attention_ms(runner.model) for need in own)
        floor_rate = 1e3 * _IN_FLIGHT / floor_ms
        return Throughput(
            workload=workload.name, in_flight=_IN_FLIGHT, requests_per_s=rate, floor_requests_per_s=floor_rate
        )

    def contributions(self, workload: Workload) -> list[Contribution]:
        """Only `best` has graphs, so each other patch is taken away from `best` without them."""

        def ms(opt: str | frozenset[str]) -> float:
            line = workload.line(self.prose, 0, _opt=opt if isinstance(opt, str) else sorted(opt), _cache=False)
            return median(self.send(line)[0] for _ in range(3))

        eager = presets.EXACT - {"graph", "longcache"}
        usable, eager_ms = set(self.service.ready.patches), ms(eager)
        rows = [Contribution(patch="graph", with_ms=ms("best"), without_ms=eager_ms)] if "graph" in usable else []
        for patch in sorted(usable & eager - presets.BASE):
            rows.append(Contribution(patch=patch, with_ms=eager_ms, without_ms=ms(eager - {patch})))
        return rows

    def steadiness(self, requests: int) -> Steadiness:
        """States are log-uniform from 8 to 7,000 tokens, with 1 to 12 questions."""
        compiled: list[object] = []
        if self.gpu:
            from triton import knobs

            knobs.runtime.jit_post_compile_hook = lambda **kernel: compiled.append(kernel)  # pyright: ignore[reportAttributeAccessIssue]
        rng, worst = random.Random(0), 0.0
        for seed in range(requests):
            state = round(math.exp(rng.uniform(math.log(8), math.log(7000))))
            workload = Workload("steady", state, rng.randint(1, 12), rng.randint(5, 60))
            line = workload.line(self.prose, seed, _cache=False)
            worst = max(worst, self.send(line)[0] / self.send(line)[0])
        return Steadiness(requests=requests, compilations=len(compiled), worst_first_to_repeat=worst)
