"""duoscore's own figures: whole requests, from the line going in to the line coming out."""

import json
import logging
import math
import random
import re
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import median

import numpy as np
import torch

from ..protocol import presets
from ..protocol.errors import StartupError, TooLarge
from ..protocol.settings import Settings
from ..worker.engine.runner import Runner
from .floor import Necessary, gemms_ms
from .report import Row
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


def measure(settings: Settings, workloads: Sequence[Workload], loaded: Workload | None, steady: int) -> Row:
    """Throughput and the patches are measured on `loaded`, and steadiness over `steady` requests."""
    bench = _Bench(settings)
    workloads = [workload for workload in workloads if bench.fits(workload)]
    loaded = loaded if loaded and bench.fits(loaded) else None
    if not workloads:
        raise StartupError("none of the workloads fits in the models' context")
    steadiness = bench.steadiness(steady) if steady else None
    sent = [bench.one_at_a_time(workload) for workload in workloads]
    rate = bench.rate(loaded) if loaded else None
    contributions = bench.contributions(loaded) if loaded else []
    # The floor and the profiler come last: one needs the memory that requests hold, and the other slows launches.
    throughput = bench.throughput(loaded, rate) if loaded and rate else None
    rows = [bench.latency(*each) for each in zip(workloads, sent, strict=True)]
    for row, workload in zip(rows, workloads, strict=True):
        row["profile_ms"] = bench.profile(workload) if bench.gpu else {}
    return {
        "device": bench.service.ready.gpu or f"CPU, {torch.get_num_threads()} threads",
        "torch": str(torch.__version__),
        "ready": bench.service.ready.model_dump(mode="json"),
        "latencies": rows,
        "throughput": throughput,
        "contributions": contributions,
        "steadiness": steadiness,
    }


class _Bench(Session):
    def fits(self, workload: Workload) -> bool:
        try:
            # Not one of the timed requests, which must be new to the tokenizer too, and a little longer than any.
            for runner in self.runners:
                self.prompts.of(replace(workload, state=round(1.25 * workload.state)), -1, runner.role)
        except TooLarge as error:
            logging.warning("leaving out %s: %s", workload.name, error)
            return False
        return True

    def one_at_a_time(self, workload: Workload) -> list[tuple[float, Row]]:
        return [self.send(line) for line in [workload.line(self.prose, seed) for seed in range(workload.requests)]]

    def needs(self, workload: Workload, seeds: range) -> Iterator[tuple[Runner, list[Necessary]]]:
        """What each model must compute for each request. The device's spare memory is free for timing that."""
        for runner in self.runners:
            self.service.memory.release()
            opening = self.prompts.opening(workload, runner.role)
            yield runner, [Necessary.of(self.prompts.of(workload, seed, runner.role), opening) for seed in seeds]
        self.service.memory.release()

    def latency(self, workload: Workload, sent: Sequence[tuple[float, Row]]) -> Row:
        """All but `p95_ms` and the peak are medians over the requests, each of which has its own floor."""
        times, floors, tokens, reached = np.array([ms for ms, _ in sent]), np.zeros(len(sent)), {}, {}
        idle_ms = median(ms - max(reply["timings_ms"][role] or 0 for role in "KU") for ms, reply in sent)
        for runner, needs in self.needs(workload, range(len(sent))):
            sizes = [(len(need.keys), len(need.read)) for need in needs]
            floors += gemms_ms(runner.model, sizes, idle_ms / 1e3 / len(self.runners))
            floors += [need.attention_ms(runner.model) for need in needs]
            tokens[runner.role] = round(median(rows for rows, _ in sizes))
            if "experts" in runner.model.operations:
                reached[runner.role] = experts_reached(runner, self.prompts.of(workload, 0, runner.role))
        return {
            "workload": workload.name,
            "requests": len(times),
            "median_ms": float(np.median(times)),
            "p95_ms": float(np.percentile(times, 95)),
            "floor_ms": float(np.median(floors)),
            "times_floor": float(np.median(times / floors)),
            "peak_reserved_bytes": max(reply["peak_reserved_bytes"] or 0 for _, reply in sent) or None,
            # The baselines are timed on this request.
            "median_seed": int(times.argsort()[len(times) // 2]),
            "distinct_tokens": tokens,
            "experts_reached": reached or None,
        }

    def profile(self, workload: Workload) -> dict[str, float]:
        """Device time by kind of kernel, with the models in turn."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profiler:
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

    def throughput(self, workload: Workload, rate: float) -> Row:
        """The floor's rate is that of large passes."""
        floor_ms = 0.0
        for runner, needs in self.needs(workload, range(workload.requests, workload.requests + _IN_FLIGHT)):
            tokens, reads = sum(len(need.keys) for need in needs), sum(len(need.read) for need in needs)
            passes = [(_LARGE_PASS, math.ceil(_LARGE_PASS * reads / tokens))] * (3 if self.gpu else 1)
            floor_ms += median(gemms_ms(runner.model, passes)) * tokens / _LARGE_PASS
            floor_ms += sum(need.attention_ms(runner.model) for need in needs)
        rates = {"requests_per_s": rate, "floor_requests_per_s": 1e3 * _IN_FLIGHT / floor_ms}
        return {"workload": workload.name, "in_flight": _IN_FLIGHT} | rates

    def contributions(self, workload: Workload) -> list[Row]:
        """Only `best` has graphs, so each other patch is taken away from `best` without them."""

        def ms(opt: str | frozenset[str]) -> float:
            line = workload.line(self.prose, 0, _opt=opt if isinstance(opt, str) else sorted(opt), _cache=False)
            return median(self.send(line)[0] for _ in range(3))

        eager = presets.EXACT - {"graph", "longcache"}
        usable, eager_ms = set(self.service.ready.patches), ms(eager)
        rows = [{"patch": "graph", "with_ms": ms("best"), "without_ms": eager_ms}] if "graph" in usable else []
        for patch in sorted(usable & eager - presets.BASE):
            rows.append({"patch": patch, "with_ms": eager_ms, "without_ms": ms(eager - {patch})})
        return rows

    def steadiness(self, requests: int) -> Row:
        """Each request is sent twice. States are log-uniform from 8 to 7,000 tokens, with 1 to 12 questions."""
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
        return {"requests": requests, "compilations": len(compiled), "worst_first_to_repeat": worst}
