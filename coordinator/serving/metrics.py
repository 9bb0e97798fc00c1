"""What Prometheus reads."""

import asyncio
import time
from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from ...protocol.link.frames import error_of
from ...protocol.replies import Stats
from ..supervision.supervisor import Supervisor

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

    def outcomes(self, front: str) -> dict[str, int]:
        """How many of a front's requests have had each outcome."""
        samples = (sample for family in self._requests.collect() for sample in family.samples)
        totals = (each for each in samples if each.name.endswith("_total") and each.labels["front"] == front)
        return {each.labels["outcome"]: int(each.value) for each in totals}

    def collect(self) -> Iterator[Metric]:
        supervisor = self._supervisor
        yield GaugeMetricFamily("duoscore_worker_ready", "1 while a worker answers.", supervisor.worker is not None)
        yield CounterMetricFamily("duoscore_worker_restarts", "Workers started after the first.", supervisor.restarts)
        yield GaugeMetricFamily("duoscore_queue_requests", "Accepted and unanswered.", len(supervisor.backlog))
        yield GaugeMetricFamily("duoscore_queue_bytes", "The size of those requests.", supervisor.backlog.size)
        if stats := supervisor.stats:
            yield from _of_worker(stats)


def _of_worker(stats: Stats) -> Iterator[Metric]:
    """A new worker counts from 0 again, which Prometheus takes as a counter's reset."""
    memory, cache = stats.memory, stats.cache
    sizes = {
        "limit": memory.limit_bytes,
        "models": memory.resident_bytes,
        "allocated": memory.allocated,
        "reserved": memory.reserved,
    }
    yield _labelled(GaugeMetricFamily("duoscore_memory_bytes", "Device memory.", labels=["kind"]), sizes)
    tiers = {"device": cache.device.bytes, "host": cache.host.bytes}
    yield _labelled(GaugeMetricFamily("duoscore_cache_bytes", "The prefix cache's size.", labels=["tier"]), tiers)
    if work := stats.work:
        computed = CounterMetricFamily("duoscore_computed_tokens", "Tokens that a model computed.", labels=["model"])
        yield _labelled(computed, work.computed_tokens)
        cached = CounterMetricFamily("duoscore_cached_tokens", "Tokens that a model reused.", labels=["model"])
        yield _labelled(cached, work.cached_tokens)
        buckets = [*((f"{bound:.1f}", count) for bound, count in work.batches_up_to.items()), ("+Inf", work.batches)]
        yield HistogramMetricFamily("duoscore_batch_requests", "Requests in a batch.", buckets, work.batched_requests)


def _labelled(family: GaugeMetricFamily | CounterMetricFamily, values: Mapping[str, int | None]) -> Metric:
    for label, value in values.items():
        if value is not None:
            family.add_metric([label], value)
    return family
