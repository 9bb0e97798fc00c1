"""What Prometheus reads."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

from prometheus_client import CollectorRegistry, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily as Total
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector

from ...protocol.link.frames import error_of
from ..supervision.supervisor import Supervisor

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics(Collector):
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor, self.registry = supervisor, CollectorRegistry()
        # By front and outcome, and by route and status.
        self.requests, self.responses = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
        seconds = Histogram(
            "duoscore_request_seconds", "From the queue to the answer.", ["front"], buckets=_SECONDS, registry=None
        )
        self._seconds_of = cache(seconds.labels)
        for collector in (self, seconds, ProcessCollector(registry=None)):
            self.registry.register(collector)

    def track(self, front: str, reply: asyncio.Future[bytes]) -> asyncio.Future[bytes]:
        since = time.perf_counter()

        def record(_: object) -> None:
            outcome = "cancelled" if reply.cancelled() else error.code if (error := error_of(reply.result())) else "ok"
            self.requests[front, outcome] += 1
            if outcome == "ok":
                self._seconds_of(front).observe(time.perf_counter() - since)

        reply.add_done_callback(record)
        return reply

    def collect(self) -> Iterator[Metric]:
        supervisor, backlog = self._supervisor, self._supervisor.backlog
        yield _labelled(Total, "requests", "Requests offered to the queue.", ["front", "outcome"], self.requests)
        yield _labelled(Total, "http_responses", "HTTP responses.", ["route", "status"], self.responses)
        yield Gauge("duoscore_worker_ready", "1 while a worker answers.", supervisor.worker is not None)
        yield Total("duoscore_worker_restarts", "Workers started after the first.", supervisor.restarts)
        yield Gauge("duoscore_queue_requests", "Accepted and unanswered.", backlog.requests.used)
        yield Gauge("duoscore_queue_bytes", "The size of those requests.", backlog.bytes.used)
        if not (stats := supervisor.stats):
            return
        memory, tiers = stats.memory, {"device": stats.cache.device.bytes, "host": stats.cache.host.bytes}
        sizes = {"limit": memory.limit_bytes, "models": memory.resident_bytes}
        sizes |= memory.model_dump(include={"allocated", "reserved"}, exclude_none=True)
        yield _labelled(Gauge, "memory_bytes", "Device memory.", ["kind"], sizes)
        yield _labelled(Gauge, "cache_bytes", "The prefix cache's size.", ["tier"], tiers)
        # A new worker counts from 0 again, which Prometheus takes as a counter's reset.
        if work := stats.work:
            yield _labelled(Total, "computed_tokens", "Tokens that a model computed.", ["model"], work.computed_tokens)
            yield _labelled(Total, "cached_tokens", "Tokens that a model reused.", ["model"], work.cached_tokens)
            counts = [*((f"{most:.1f}", count) for most, count in work.batches_up_to.items()), ("+Inf", work.batches)]
            yield HistogramMetricFamily(
                "duoscore_batch_requests", "Requests in a batch.", counts, work.batched_requests
            )


def _labelled(
    kind: type[Gauge | Total], name: str, help: str, labels: Sequence[str], values: Mapping[Any, int]
) -> Metric:
    family = kind(f"duoscore_{name}", help, labels=labels)
    for key, value in values.items():
        family.add_metric(key if len(labels) > 1 else [key], value)
    return family
