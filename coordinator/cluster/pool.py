"""`duoscore score --ray`: a Ray Data actor pool, in which each actor supervises one worker.

The dataset holds only the numbers of batches. An actor fetches a batch's rows from the feed, which reads the file on
the caller's machine with the usual readers. So no other node needs the file, and it is never in memory as a whole.
"""

import itertools
import logging
import math
import os
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, nullcontext
from typing import Any

import pyarrow as pa
import ray
import ray.data
from ray.data.exceptions import ExecutionTimeoutError
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from rich.console import Console

from ...protocol.errors import StartupError
from ...protocol.read_ahead import WINDOW_LINES
from ..commands.display import plain
from ..commands.request_options import RequestOptions
from ..runs.order_hint import hinting
from ..runs.record import Loaded, differences
from ..runs.row_replies import Replies
from ..runs.row_scorer import RowScorer
from ..supervision.settings import CoordinatorSettings
from ..tables import Row, Source
from .connection import Placement, connected, portable

# How often a batch is tried again after its actor has died.
_RETRIES = 3
# A second batch keeps the worker busy while the first is handed over.
_IN_FLIGHT = 2
_BATCHES_PER_WORKER = 8
_LONGEST_STALL_S = 3600


class Feed:
    """Reads batches as they are asked for, and keeps each for a retry until it has been written."""

    def __init__(self, source: Source, settings: CoordinatorSettings, skipped: int, size: int) -> None:
        self._rows, self._size = itertools.islice(source.rows(settings), skipped, None), size
        self._batches: dict[int, list[Row]] = {}
        self._read = 0
        self._tries: Counter[int] = Counter()
        self._most_tries = 1 + _RETRIES * settings.retry

    def batch(self, number: int) -> list[Row]:
        """Ray Data would retry a batch for ever. Each try begins here, so this is where they are counted."""
        while self._read <= number:
            self._batches[self._read] = list(itertools.islice(self._rows, self._size))
            self._read += 1
        rows = self._batches[number]
        self._tries[number] += 1
        if rows and self._tries[number] > self._most_tries:
            where = f"lines {rows[0].number} to {rows[-1].number}"
            raise StartupError(f"giving up on {where}, whose actor was lost on every try ({self._most_tries})")
        return rows

    def release(self, number: int) -> None:
        del self._batches[number], self._tries[number]


class Scoring:
    """A `StartupError` is sent back as data, so that the caller reads its sentence and not Ray's traceback."""

    def __init__(self, settings: CoordinatorSettings, options: RequestOptions, feed: Any) -> None:
        self._options, self._feed, self._loaded, self._fault = options, feed, "", ""
        try:
            self._duo = RowScorer(settings, options)
            self._loaded = self._duo.loaded().model_dump_json()
        except StartupError as error:
            self._fault = str(error)

    def __call__(self, block: Any) -> Any:
        number, replies, fault = block["number"][0].as_py(), b"", self._fault
        hints: list[str] = []
        try:
            if not fault:
                rows: Any = ray.get(self._feed.batch.remote(number))
                with nullcontext(rows) if number else hinting(self._duo, rows, self._options, hints.append) as rows:
                    replies = b"\n".join(reply for _, reply in self._duo.replies(rows))
        except StartupError as error:
            fault = str(getattr(error, "cause", error))  # Ray wraps the feed's.
        outcome = {"number": number, "replies": replies, "loaded": self._loaded, "fault": fault, "hint": "".join(hints)}
        return pa.Table.from_pylist([outcome])

    def __del__(self) -> None:
        """Else Ray kills the worker of an actor that is done, and the supervisor starts another."""
        if not self._fault:
            self._duo.close(drain=False)


@contextmanager
def many_workers(
    address: str,
    workers: int | None,
    settings: CoordinatorSettings,
    source: Source,
    rows: Iterator[Row],
    skipped: int,
    messages: Console,
) -> Iterator[tuple[Loaded, Replies]]:
    """An engine for `score_file`."""
    if not source.is_file:
        raise StartupError("--ray needs a regular file as its input, not a pipe")
    left = sum(1 for _ in source.records(settings)) - skipped
    # Ray's core reports as an error that Ray Data hands its actors their arguments by reference.
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
    with connected(address):
        placement = Placement.of(settings, workers)
        size = min(max(1, left // (placement.workers * _BATCHES_PER_WORKER)), WINDOW_LINES)
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        reader: Any = ray.remote(Feed)
        feed = reader.options(num_cpus=0, scheduling_strategy=here).remote(source.resolved(), settings, skipped, size)
        # Even with no row left there is one batch, which tells whether the models are still the same.
        count = max(1, math.ceil(left / size))
        with closing(_run(portable(settings), source.options, placement, feed, count)) as batches:
            device = "GPUs" if placement.num_gpus else "CPUs"
            messages.print(plain(f"Workers: {placement.workers}, on {device}.", "dim"))
            with messages.status("Loading the models"):
                first = next(batches)
            if first["hint"]:
                messages.print(plain(first["hint"], "yellow"), soft_wrap=True)
            replies = (reply for batch in itertools.chain([first], batches) for reply in batch["replies"].splitlines())
            yield Loaded.model_validate_json(first["loaded"]), _paired(rows, replies)


def _run(
    settings: CoordinatorSettings, options: RequestOptions, placement: Placement, feed: Any, batches: int
) -> Generator[dict[str, Any], None, None]:
    """Each batch's outcome, in order."""
    _configure(settings)
    pool = ray.data.ActorPoolStrategy(
        size=placement.workers,
        max_tasks_in_flight_per_actor=_IN_FLIGHT,
        max_concurrent_calls_per_actor=_IN_FLIGHT,
        enable_true_multi_threading=True,
    )
    dataset = ray.data.from_blocks([pa.table({"number": [number]}) for number in range(batches)]).map_batches(
        Scoring,
        fn_constructor_args=(settings, options, feed),
        batch_size=None,
        batch_format="pyarrow",
        compute=pool,
        **placement.actor_options(),
    )
    facts = None
    try:
        for bundle in dataset.iter_internal_ref_bundles():
            blocks: list[Any] = list(bundle.block_refs)
            for outcome in (row for block in ray.get(blocks) for row in block.to_pylist()):
                if outcome["fault"]:
                    raise StartupError(outcome["fault"])
                theirs = Loaded.model_validate_json(outcome["loaded"]).facts
                if other := differences(facts := facts or theirs, theirs):
                    raise StartupError(f"the nodes do not run the same models; they differ in {other}")
                yield outcome
                feed.release.remote(outcome["number"])
    except (RayError, ExecutionTimeoutError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise StartupError(f"Ray gave up ({type(error).__name__}): {cause}") from None


def _configure(settings: CoordinatorSettings) -> None:
    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order = True
    context.enable_progress_bars = context.print_on_execution_start = False
    context.issue_detectors_config.detectors = []  # They ask the dashboard.
    context.execution_no_progress_timeout_s = settings.start_timeout_s + (settings.stall_timeout_s or _LONGEST_STALL_S)
    log = logging.getLogger("ray.data")  # Its files keep the tracebacks.
    log.handlers = [handler for handler in log.handlers if handler.name != "console"]


def _paired(rows: Iterator[Row], replies: Iterator[bytes]) -> Replies:
    for row, reply in itertools.zip_longest(rows, replies):
        if row is None or reply is None:
            raise StartupError("the input changed while it was being scored")
        yield row, reply
