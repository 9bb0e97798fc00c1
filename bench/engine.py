"""Studies of the engine: its memory, its cache, its decode steps and its scheduler."""

import json
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import replace
from itertools import count, product
from statistics import median

import numpy as np
import torch

from .report import Row
from .session import Session, parsed
from .studies import Study
from .workloads import WORKLOADS, state_of

_MIB, _NEW_TOKENS = 2**20, 33
_ROUTES = ("serialized_for_memory", "split_for_memory", "oom_fallback")
_GENERATIONS, _QUEUED, _STREAM_S = 64, 200, 3.0
_SAMPLERS = {
    "greedy": {"temperature": 0},
    "temperature": {"temperature": 1.0},
    "with top_p and top_k": {"temperature": 0.7, "top_p": 0.9, "top_k": 20},
}


def memory(study: Study) -> Iterator[Row]:
    """With the cache off: each model's predicted and measured peak above what is resident, then both together."""
    send, kinds = study.session.send, {"single_k": "k_route", "single_u": "u_route", "concurrent": "k_route"}
    for length in study.lengths:
        state = state_of(prose := study.session.prose, length, 0)
        for kind in kinds if len(study.session.runners) == 2 else ["single_k"]:
            study.session.service.memory.release()
            resident = send({"_kind": "stats"})[1]["memory"]["allocated"]
            ms, reply = send(study.workload.line(prose, 0, state=state, _cache=False, _kind=kind))
            route, alone = reply["optimization"][kinds[kind]], kind != "concurrent"
            yield {
                "state": length,
                "kind": kind,
                "ms": ms,
                "predicted MiB": route["predicted_bytes"] / _MIB if alone and route["predicted_bytes"] else None,
                "measured MiB": (reply["peak_bytes"] - resident) / _MIB if alone and resident else None,
                "reserved GiB": reply["peak_reserved_bytes"] and reply["peak_reserved_bytes"] / 2**30,
                "route": " ".join(name for name in _ROUTES if route[name]),
            }


def cache(study: Study) -> Iterator[Row]:
    """New questions about a state of each length: cold, on the device, and on the host."""
    session, seeds = study.session, iter(range(10**6))

    def ask(state: str, tier: str | None) -> tuple[float, int] | None:
        while tier == "host" and session.service.memory.cache.evict():
            pass
        if session.gpu:
            torch.cuda.synchronize()
        ms, reply = session.send(study.workload.line(session.prose, next(seeds), state=state, _kind="concurrent"))
        routes = list(filter(None, (reply["optimization"][name] for name in ("k_route", "u_route"))))
        found = all(route["cache_tier"] == tier for route in routes)
        return (ms, sum(route["computed_tokens"] for route in routes)) if found else None

    for length, tier in product(study.lengths, (None, "device", "host")):
        state, repeats = state_of(session.prose, length, 1), study.workload.requests if tier else 1
        if not (timed := list(filter(None, (ask(state, tier) for _ in range(repeats))))):
            continue
        times, tokens = zip(*timed, strict=True)
        yield {"state": length, "from": tier or "cold", "ms": median(times), "computed tokens": median(tokens)}


def decode(study: Study) -> Iterator[Row]:
    """A step of the target, plain and checking drafts. The prompt's own time is taken off."""
    for length in study.lengths:
        for speculate in [False, True][: 1 + bool(study.settings.drafter)]:
            request = {
                "_kind": "generate",
                "prompt": state_of(study.session.prose, length, 1),
                "_speculate": speculate,
            }
            # The first run loads the kernels of a whole round.
            counts = study.settings.draft_tokens + 4, 1, _NEW_TOKENS
            _, (first_ms, first), (ms, reply) = (study.session.send(request | {"max_tokens": most}) for most in counts)
            steps = max(1, reply["optimization"]["k_route"]["passes"] - 1)
            yield {
                "prompt": length,
                "drafts": study.settings.draft_tokens * speculate,
                "target's step": (reply["timings_ms"]["K"] - first["timings_ms"]["K"]) / steps,
                "whole step": (ms - first_ms) / steps,
                "accepted": reply["accepted"],
                "graph": reply["optimization"]["k_route"]["graph"],
                "reserved GiB": torch.cuda.max_memory_reserved() / 2**30 if study.session.gpu else None,
            }


def sampling(study: Study) -> Iterator[Row]:
    """A whole step of many generations at once, greedy and sampled. The prompts' own time is taken off."""
    prompts = [state_of(study.session.prose, 20, seed) for seed in range(study.requests or _GENERATIONS)]

    def ms(options: Row, tokens: int) -> float:
        shared = options | {"_kind": "generate", "max_tokens": tokens, "ignore_eos": True, "_speculate": False}
        return study.session.send_together([shared | {"prompt": text, "_cache": False} for text in prompts])[0]

    steps = {}
    for name, options in _SAMPLERS.items():
        ms(options, 3)
        step = steps[name] = median(ms(options, _NEW_TOKENS) - ms(options, 1) for _ in range(3)) / (_NEW_TOKENS - 1)
        yield {"sampler": name, "generations": len(prompts), "step ms": step, "times greedy": step / steps["greedy"]}


def mixed(study: Study) -> Iterator[Row]:
    """How one kind of traffic fares beside another. The long request's state has the greatest of the lengths."""
    session, long = study.session, replace(study.workload, state=max(study.lengths))
    shorts = [WORKLOADS["short"].line(session.prose, seed) for seed in range(1000, 1000 + 5 * _QUEUED)]
    longs = [long.line(session.prose, seed) for seed in (1000, 1001)]

    ended, start, times = Future[bytes](), time.perf_counter(), []
    session.service.submit(longs[0], ended.set_result)
    while not (ended.done() and times):
        times.append(session.send(shorts[len(times) % len(shorts)])[0])
    long_ms = parsed(ended.result())["timings_ms"]["Duo"]
    yield {"measure": f"short during {long.name}: requests", "value": len(times)}
    yield {"measure": "their median, ms", "value": float(np.median(times))}
    yield {"measure": "their p95, ms", "value": float(np.percentile(times, 95))}
    yield {"measure": f"{long.name} beside them, ms", "value": long_ms}

    job = session.service.submit(longs[1], lambda _: None)
    time.sleep((time.perf_counter() - start) / 5)
    job.cancel()
    start = time.perf_counter()
    _drain(session)
    yield {
        "measure": f"from cancelling {long.name} to an idle device, ms",
        "value": 1e3 * (time.perf_counter() - start),
    }

    if not session.runners[0].format.readout:
        yield {"measure": "a stream alone, tokens/s", "value": _stream_rate(session, [])}
        yield {"measure": f"beside {_QUEUED} queued short", "value": _stream_rate(session, shorts)}


def _drain(session: Session) -> None:
    while any(session.send({"_kind": "stats"})[1]["queue"].values()):
        time.sleep(0.002)


def _stream_rate(session: Session, queued: list[bytes]) -> float:
    """From the stream's first token on, while another client keeps these requests queued."""
    service, numbers, begun, jobs, steps = session.service, count(), threading.Event(), [], []
    stopped = threading.Event()

    def refill(_: bytes = b"") -> None:
        if not stopped.is_set():
            jobs.append(service.submit(queued[next(numbers) % len(queued)], refill, client=("queue",)))

    request = {"_kind": "generate", "prompt": state_of(session.prose, 20, 0), "_stream": True, "_speculate": False}
    session.send(request | {"_stream": False, "max_tokens": 1})  # A stream that is refused would never begin.
    for _ in range(_QUEUED if queued else 0):
        refill()
    line = json.dumps(request | {"temperature": 1.0, "seed": 0}).encode()
    jobs.append(service.submit(line, lambda _: stopped.set(), lambda _: (steps.append(1), begun.set())[1], ("stream",)))
    begun.wait()
    start = time.perf_counter()
    stopped.wait(_STREAM_S * (3 if queued else 1))
    rate = len(steps) / (time.perf_counter() - start)
    stopped.set()
    for job in jobs:
        job.cancel()
    _drain(session)
    return rate
