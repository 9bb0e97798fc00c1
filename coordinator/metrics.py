"""What Prometheus reads."""

import asyncio
import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from ..protocol.link import error_of
from .supervisor import Supervisor

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics(Collector):
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        self.responses = Counter("duoscore_http_responses", "HTTP responses.", ["route", "status"], registry=registry)
        self._requests = Counter(
            "duoscore_requests", "Requests offered to the queue.", ["front", "outcome"], registry=registry
        )
        self._seconds = Histogram(
            "duoscore_request_seconds", "From the queue to the answer.", ["front"], buckets=_SECONDS, registry=registry
        )

    def track(self, front: str, reply: asyncio.Future[bytes]) -> asyncio.Future[bytes]:
        since = time.perf_counter()

        def record() -> None:
            outcome = "cancelled" if reply.cancelled() else error.code if (error := error_of(reply.result())) else "ok"
            self._requests.labels(front, outcome).inc()
            if outcome == "ok":
                self._seconds.labels(front).observe(time.perf_counter() - since)

        # One turn later, so that the caller is answered first.
        reply.add_done_callback(lambda _: reply.get_loop().call_soon(record))
        return reply

    def collect(self) -> Iterator[Metric]:
        supervisor = self._supervisor
        yield GaugeMetricFamily("duoscore_worker_ready", "1 while a worker answers.", supervisor.worker is not None)
        yield CounterMetricFamily("duoscore_worker_restarts", "Workers started after the first.", supervisor.restarts)
        yield GaugeMetricFamily("duoscore_queue_requests", "Accepted and unanswered.", len(supervisor.backlog))
        yield GaugeMetricFamily("duoscore_queue_bytes", "The size of those requests.", supervisor.backlog.size)
