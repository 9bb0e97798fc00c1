"""How one kind of traffic fares beside another."""

import json
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from itertools import count
from typing import Any

import numpy as np

from .session import Session
from .workloads import WORKLOADS, Workload, state_of

_QUEUED, _STREAM_S = 200, 3.0


def measure(session: Session, long: Workload) -> Iterator[dict[str, Any]]:
    shorts = [WORKLOADS["short"].line(session.prose, seed) for seed in range(1000, 1000 + 5 * _QUEUED)]
    longs = [long.line(session.prose, seed) for seed in (1000, 1001)]

    ended, start, times = Future[bytes](), time.perf_counter(), []
    session.service.submit(longs[0], ended.set_result)
    while not (ended.done() and times):
        times.append(session.send(shorts[len(times) % len(shorts)])[0])
    yield {"measure": f"short during {long.name}: requests", "value": len(times)}
    yield {"measure": "their median, ms", "value": float(np.median(times))}
    yield {"measure": "their p95, ms", "value": float(np.percentile(times, 95))}
    yield {"measure": f"{long.name} beside them, ms", "value": json.loads(ended.result())["timings_ms"]["Duo"]}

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
