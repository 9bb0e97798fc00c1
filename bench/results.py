"""What the benchmark writes. Times are in milliseconds."""

from os.path import commonprefix
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import to_json

from ..protocol.cli.outputs import writing
from ..protocol.replies import Ready, Record


def save(results: dict[str, Any], out: Path | None) -> None:
    if out:
        with writing(out) as file:
            file.write(to_json(results, indent=1) + b"\n")


class Sample(NamedTuple):
    """The whole prompts that a baseline is timed on: those of one request, or of a file's first rows."""

    prompts: list[list[int]]
    # How many of their first tokens every request of the workload has.
    opening: int
    are_rows: bool = False


def opening_of(prompts: list[list[int]]) -> int:
    """The common prefix of several requests' prompts, if it is long enough to be worth caching."""
    length = min(len(commonprefix(prompts)), *(len(prompt) - 1 for prompt in prompts))
    return length if length >= 16 else 0


class Baselines(Record):
    per_question_ms: float
    shared_ms: float


class PeerTime(Record):
    """One workload on another server. `ms` and the tokens are those of the median request, or of a file's mean row."""

    url: str
    model: str
    way: str
    asked: str
    # By way of asking. Empty if the way was given, or a request has one prompt.
    trials_ms_per_1000_tokens: dict[str, float]
    seed: int
    ms: float
    # None unless the server reports its cached tokens.
    computed_tokens: float | None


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
    # For each model that is a mixture, the share of a layer's experts that the first request reaches.
    experts_reached: dict[str, float] | None = None
    baselines: Baselines | None = None
    peer: PeerTime | None = None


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
