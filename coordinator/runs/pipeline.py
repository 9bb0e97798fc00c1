"""The way of a row, for `score`, `score_table` and `eval`.

    rows -> look up in the store -> ask the backend for what is missing -> store -> calibrate, mix, decide -> output

1. `tables/source.py` picks a reader for the format, and `tables/rows.py` turns each record into a `Row` with a request.
2. A `Job` is that row with the requests that it needs: usually just its own, and two under `--swap`.
3. `plans.py` gives each answer of a request a key. `Pipeline` looks the keys up, in the stores of `--reuse` and in the
   run's own (`store.py`). So a resumed run, a duplicate row and last week's row are all the same case.
4. What is missing goes to a backend (`backends.py`): a local worker, a service or Ray actors. A backend starts with its
   first request, so a run that finds everything loads no model.
5. Each model's uncalibrated answers are stored, and committed before anyone sees them.
6. The plan builds the reply from them, and the job joins its replies into one.
7. `run.py` adds the row's line, labels and kept cells, and hands that result to the output (`outputs.py`).
   A table's columns come from `tables/result_tables.py`.

`--agreement` (`../agreement/run.py`) first asks this pipeline about some rows, and then gives it only the unsure ones.
"""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple, Self

from pydantic_core import from_json, to_json

from ...protocol.errors import StartupError
from ...protocol.link.frames import error_of, refusal
from ...protocol.read_ahead import arrivals, batches
from ...protocol.settings import Limits
from ..api.window import Window, ask
from ..tables import Row
from .backends import Backend
from .plans import Plan, Planner, embedding_options
from .store import Answers, Store

Json = dict[str, Any]

# Replies that come one by one are left to gather for this long, so that they share a commit.
_GATHER_S = 0.02
# About the size of an embedding in a reply.
_VECTOR_BYTES = 2**15
_size = attrgetter("row.size")


class Job(NamedTuple):
    row: Row
    requests: Sequence[Json]
    # Makes the row's reply from those of its requests, which are its arguments.
    join: Callable[..., Json] = lambda reply: reply

    @classmethod
    def of(cls, row: Row, limits: Limits) -> Self:
        if error := row.error:
            return cls(row, (), lambda: from_json(refusal(error, row.line, limits)))
        assert row.fields is not None
        if row.swapped:
            return cls(row, (row.fields, row.swapped.fields), row.swapped.swap.averaged)
        return cls(row, (row.fields,))


@dataclass
class Work:
    """What a pipeline has done. An answer is one model's, to one question."""

    computed: int = 0
    # Answers that came from the stores of `--reuse`, and from the run's own.
    reused: int = 0
    repeated: int = 0
    # Of the computed answers, those about a state of which the stores of `--reuse` hold nothing.
    of_new_rows: int = 0
    # By model.
    tokens: Counter[str] = field(default_factory=Counter)


@dataclass(slots=True)
class _Lookup:
    """One request on its way."""

    request: Json
    plan: Plan
    keys: list[bytes]
    # Shared with the other requests of its batch.
    found: Answers
    # What goes to the backend: the request itself, parts of it, or nothing; and the keys that this will answer.
    asks: Sequence[Json] = ()
    awaited: Sequence[bytes] = ()
    # How many of its keys an earlier row is waiting for.
    borrowed: int = 0
    # The size of its replies, if they are far larger than its row.
    reply_bytes: int = 0


_Entry = tuple[Job, list[_Lookup]]


class Pipeline:
    def __init__(self, backend: Backend, planner: Planner, store: Store, earlier: Sequence[Store] = ()) -> None:
        """`earlier` are the stores of `--reuse`, which are only read."""
        self._backend, self._planner = backend, planner
        self.store, self.earlier, self.work = store, earlier, Work()
        # Called after each run of replies has been taken, since the next may be long in coming.
        self.flush: Callable[[], object] = lambda: None

    def answer(self, jobs: Iterable[Job], live: bool = False) -> Generator[tuple[Row, Json], None, None]:
        """Each job's row and reply, in order. With `live`, jobs come from a pipe, and no reply waits for the next."""
        # The keys of the answers that are being computed.
        coming: set[bytes] = set()
        jobs = _up_to_a_fault(jobs, faults := [])
        with Window[_Entry](self._backend.submit, self._backend.window) as window:
            for batch in arrivals(jobs, _size, busy=lambda: bool(window)) if live else batches(jobs, _size):
                entries, lacking = self._look_up(batch)
                if not (lacking or window):
                    yield from _stored(entries)
                    self.flush()
                    continue
                # All at once, so that `coming` and what was found are of the same moment.
                _plan_asks(lacking, coming)
                for job, lookups in entries:
                    lines = [_line(job.row, each, fields) for each in lookups for fields in each.asks]
                    window.add((job, lookups), lines, job.row.size + (lookups[0].reply_bytes if lines else 0))
                    while window.full:
                        yield from self._finish(window, coming)
                if window.ready:
                    yield from self._finish(window, coming)
            while window:
                yield from self._finish(window, coming)
        if faults:
            raise faults[0]

    def find(self, jobs: Iterable[Job]) -> Iterator[tuple[Row, Json | None]]:
        """The same from the stores alone. A row that lacks an answer has no reply."""
        for batch in batches(jobs, _size):
            yield from _stored(self._look_up(batch)[0])

    def _look_up(self, jobs: Sequence[Job]) -> tuple[list[_Entry], list[_Lookup]]:
        """Also gives the requests that lack answers. Those of earlier stores are copied, so that this stands alone."""
        found: Answers = {}
        entries = [(job, [_Lookup(each, *self._planner.plan(each), found) for each in job.requests]) for job in jobs]
        lookups = [lookup for _, own in entries for lookup in own]
        keys = [key for lookup in lookups for key in lookup.keys]
        for store in self.earlier:
            found |= store.get([key for key in keys if key not in found])
        self.store.put(found)
        self.work.reused += sum(map(found.__contains__, keys))
        found |= (own := self.store.get([key for key in keys if key not in found]))
        self.work.repeated += sum(map(own.__contains__, keys))
        return entries, [each for each in lookups if not (each.keys and all(map(found.__contains__, each.keys)))]

    def _finish(self, window: Window[_Entry], coming: set[bytes]) -> Iterator[tuple[Row, Json]]:
        """Waits for the oldest job, and finishes it with those behind it that are ready too."""
        if len(window) > 1 and not window.ready:
            time.sleep(_GATHER_S)
        finished, computed = [], self.work.computed
        while not finished or window.ready:
            (job, lookups), lines = window.take()
            finished.append((job.row, job.join(*[self._reply(job.row, each, lines, coming) for each in lookups])))
        if self.work.computed > computed:
            self.store.commit()
        yield from finished
        self.flush()

    def _reply(self, row: Row, lookup: _Lookup, lines: list[bytes], coming: set[bytes]) -> Json:
        """The reply to a request. It takes the backend's replies to its `asks` from the front of `lines`."""
        coming.difference_update(lookup.awaited)
        fresh = [self._store(lookup, lines.pop(0)) for _ in lookup.asks]
        if fresh and lookup.asks[0] is lookup.request:
            return fresh[0]
        # An earlier row may have asked for some of the answers, and has had its reply by now.
        if lacking := [key for key in lookup.keys if key not in lookup.found]:
            lookup.found |= self.store.get(lacking)
        fresh = [reply for reply in fresh if reply["status"] == "ok"]
        if reply := lookup.plan.reply(lookup.request, lookup.keys, lookup.found, fresh):
            self.work.repeated += lookup.borrowed
            return reply
        # What was to bring its answers has failed, perhaps for another row's fault.
        alone = _Lookup(lookup.request, *self._planner.plan(lookup.request), lookup.found)
        return self._store(alone, ask(self._backend.submit, _line(row, alone, alone.request)))

    def _store(self, lookup: _Lookup, line: bytes) -> Json:
        """Stores the answers in a reply line, and returns the reply. An error is never stored."""
        reply, work = from_json(line), self.work
        if error := error_of(line):
            self._backend.check(error)
            return reply
        self.store.put(answers := lookup.plan.answers(lookup.keys, reply))
        lookup.found |= answers
        work.computed += len(answers)
        if self.earlier and answers and not any(store.has_state_of(lookup.keys[0]) for store in self.earlier):
            work.of_new_rows += len(answers)
        for role, name in (("K", "k_route"), ("U", "u_route")):
            if route := (reply.get("optimization") or {}).get(name):
                work.tokens[role] += route["computed_tokens"]
        return reply


def _plan_asks(lookups: list[_Lookup], coming: set[bytes]) -> None:
    """Each request asks for those of its answers that are neither stored nor being computed for an earlier row."""
    for each in lookups:
        each.asks, each.awaited = each.plan.missing(each.request, each.keys, each.found, coming)
        each.borrowed = len(coming.intersection(each.keys))
        coming.update(each.awaited)
    # A request costs more than embedding a short text does, so the first of such rows asks for all their texts.
    asking = (each for each in lookups if each.awaited)
    for options, (first, *others) in itertools.groupby(asking, lambda each: embedding_options(each.request)):
        if options and others:
            first.asks = [options | {"input": [each.request["input"] for each in (first, *others)]}]
            first.awaited = first.keys = [each.keys[0] for each in (first, *others)]
            first.reply_bytes = _VECTOR_BYTES * len(first.keys)
            for each in others:
                each.asks = each.awaited = ()


def _line(row: Row, lookup: _Lookup, fields: Json) -> bytes:
    extra = lookup.plan.extra_fields
    return row.line if fields is row.fields and not extra else to_json({**fields, **extra})


def _stored(entries: list[_Entry]) -> Iterator[tuple[Row, Any]]:
    """Each row, with its reply if all its answers were found, and otherwise None."""
    for job, lookups in entries:
        replies = [each.plan.reply(each.request, each.keys, each.found) for each in lookups]
        yield job.row, job.join(*replies) if all(replies) else None


def _up_to_a_fault(jobs: Iterable[Job], faults: list[StartupError]) -> Iterator[Job]:
    """The rows before a fault in the input are still answered. That fault is added to `faults`."""
    try:
        yield from jobs
    except StartupError as error:
        faults.append(error)
