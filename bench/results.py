"""What the benchmark writes. Times are in milliseconds."""

from ..protocol.replies import Ready, Record


class Baselines(Record):
    per_question_ms: float
    shared_ms: float


class Latency(Record):
    """One workload, sent one request at a time. All but `p95_ms` and the peak are medians over its requests."""

    workload: str
    requests: int
    distinct_tokens: dict[str, float]
    median_ms: float
    p95_ms: float
    floor_ms: float
    times_floor: float
    peak_reserved_bytes: int | None
    # Device time by kind of kernel, with the models in turn.
    profile_ms: dict[str, float]
    baselines: Baselines | None = None


class Throughput(Record):
    workload: str
    in_flight: int
    requests_per_s: float
    floor_requests_per_s: float


class Contribution(Record):
    patch: str
    with_ms: float
    without_ms: float


class Steadiness(Record):
    """Requests of random sizes, each sent twice."""

    requests: int
    compilations: int
    worst_first_to_repeat: float


class Results(Record):
    format_version: int = 1
    device: str
    torch: str
    ready: Ready
    latencies: list[Latency]
    throughput: Throughput | None
    contributions: list[Contribution]
    steadiness: Steadiness | None
