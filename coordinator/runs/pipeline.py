"""The way of a row, for `score`, `score_table` and `eval`.

    rows -> look up in the store -> ask the backend for what is missing -> store -> calibrate, mix, decide -> output

1. A reader in `tables/` turns a line of CSV, or any other record, into a `Row` that holds a request.
2. A `Job` is that row with the requests that it needs: usually just its own, and two under `--swap`.
3. `plans.py` gives each answer of a request a key. `Pipeline` looks the keys up, in the stores of `--reuse` and in the
   run's own (`store.py`). So a resumed run, a duplicate row and last week's row are all the same case.
4. What is missing goes to a backend (`backends.py`): a local worker, a service or Ray actors. A backend starts with its
   first request, so a run that finds everything loads no model.
5. Each model's uncalibrated answers are stored, and committed before anyone sees them.
6. The plan builds the reply from them, and the job joins its replies into one.
7. `run.py` adds the row's line, labels and kept cells, and hands that result to the output (`outputs.py`).

`--agreement` (`../agreement/run.py`) first asks this pipeline about some rows, and then gives it only the unsure ones.
"""

import time
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from pydantic_core import from_json

from ...protocol.errors import StartupError
from ...protocol.link.frames import error_of, refusal
from ...protocol.settings import Limits
from ..api.calls import encode
from ..api.window import Window
from ..tables import Row
from .backends import Backend
from .batches import arrivals, batches
from .plans import Plan, Planner
from .store import Answers, Store

Json = dict[str, Any]

# Copies from other stores cost little to make again, and a commit for every few would take most of a run's time.
_COMMIT_COPIES_S = 5
# Replies that come one by one are left to gather for this long, so that they share a commit.
_GATHER_S = 0.01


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
    # The keys that an earlier row is waiting for.
    borrowed: Sequence[bytes] = ()


_Entry = tuple[Job, list[_Lookup]]


class Pipeline:
    def __init__(self, backend: Backend, planner: Planner, store: Store, earlier: Sequence[Store] = ()) -> None:
        """`earlier` are the stores of `--reuse`, which are only read."""
        self._backend, self._planner = backend, planner
        self.store, self.earlier, self.work = store, earlier, Work()
        self._committed = time.monotonic()

    def answer(self, jobs: Iterable[Job], live: bool = False) -> Generator[tuple[Row, Json], None, None]:
        """Each job's row and reply, in order. With `live`, jobs come from a pipe, and no reply waits for the next."""
        # The keys of the answers that are being computed.
        coming: set[bytes] = set()
        jobs, unread = _up_to_a_fault(jobs)
        with Window[_Entry](self._backend.submit, self._backend.window) as window:
            for batch in arrivals(jobs, busy=lambda: bool(window)) if live else batches(jobs, _size):
                entries, is_complete = self._look_up(batch)
                if is_complete and not window:
                    yield from _stored(entries)
                    self._commit_now_and_then()
                    continue
                # All at once, so that `coming` and what was found are of the same moment.
                lines = [self._missing(entry, coming) for entry in entries]
                for entry, own in zip(entries, lines, strict=True):
                    window.add(entry, own, _size(entry[0]))
                    while window.full:
                        yield from self._finish(window, coming)
                if window.ready:
                    yield from self._finish(window, coming)
            while window:
                yield from self._finish(window, coming)
        self._commit()
        if unread:
            raise unread[0]

    def find(self, jobs: Iterable[Job]) -> Iterator[tuple[Row, Json | None]]:
        """The same from the stores alone. A row that lacks an answer has no reply."""
        for batch in batches(jobs, _size):
            yield from _stored(self._look_up(batch)[0])
            self._commit_now_and_then()
        self._commit()

    def _look_up(self, jobs: Sequence[Job]) -> tuple[list[_Entry], bool]:
        """Also says whether all was found. Answers of earlier stores are copied, so that this one stands alone."""
        found: Answers = {}
        entries = [(job, [_Lookup(each, *self._planner.plan(each), found) for each in job.requests]) for job in jobs]
        lookups = [lookup for _, own in entries for lookup in own]
        keys = [key for lookup in lookups for key in lookup.keys]
        for store in self.earlier:
            found |= store.get([key for key in keys if key not in found])
        self.store.put(found)
        self.work.reused += sum(map(found.__contains__, keys))
        own = self.store.get([key for key in keys if key not in found])
        self.work.repeated += sum(map(own.__contains__, keys))
        found |= own
        return entries, all(map(found.__contains__, keys)) and all(lookup.keys for lookup in lookups)

    def _missing(self, entry: _Entry, coming: set[bytes]) -> list[bytes]:
        """The lines that ask for the answers which are neither stored nor being computed for an earlier row."""
        job, lookups = entry
        for lookup in lookups:
            if not lookup.keys or not all(map(lookup.found.__contains__, lookup.keys)):
                lookup.asks, lookup.awaited = lookup.plan.missing(lookup.request, lookup.keys, lookup.found, coming)
                lookup.borrowed = [key for key in lookup.keys if key in coming]
                coming.update(lookup.awaited)
        return [self._line(job.row, lookup, ask) for lookup in lookups for ask in lookup.asks]

    def _line(self, row: Row, lookup: _Lookup, ask: Json) -> bytes:
        if lookup.plan.extra_fields:
            return encode(ask | lookup.plan.extra_fields)
        return row.line if ask is row.fields else encode(ask)

    def _finish(self, window: Window[_Entry], coming: set[bytes]) -> list[tuple[Row, Json]]:
        """Waits for the oldest job, and finishes it with those behind it that are ready too."""
        if len(window) > 1 and not window.ready:
            time.sleep(_GATHER_S)
        finished, computed = [], self.work.computed
        while not finished or window.ready:
            (job, lookups), lines = window.take()
            replies = iter(lines)
            own = [self._reply(job.row, each, [next(replies) for _ in each.asks], coming) for each in lookups]
            finished.append((job.row, job.join(*own)))
        if self.work.computed > computed:
            self._commit()
        self._commit_now_and_then()
        return finished

    def _reply(self, row: Row, lookup: _Lookup, lines: list[bytes], coming: set[bytes]) -> Json:
        """The reply to a request, given the backend's replies to its `asks`."""
        request, plan, keys, found = lookup.request, lookup.plan, lookup.keys, lookup.found
        fresh = []
        if lines:
            coming.difference_update(lookup.awaited)
            fresh = [self._store(lookup, line) for line in lines]
            if lookup.asks[0] is request:
                return fresh[0]
            if failure := next((reply for reply in fresh if reply["status"] == "error"), None):
                return failure
        # An earlier row may have asked for some of the answers, and has had its reply by now.
        found |= self.store.get([key for key in lookup.borrowed if key not in found])
        self.work.repeated += sum(map(found.__contains__, lookup.borrowed))
        return plan.reply(request, keys, found, fresh) or self._ask_alone(row, lookup)

    def _ask_alone(self, row: Row, lookup: _Lookup) -> Json:
        """For a request whose answers were to come with an earlier row, which failed."""
        with Window[None](self._backend.submit) as window:
            window.add(None, [self._line(row, lookup, lookup.request)], 0)
            return self._store(lookup, *window.take()[1])

    def _store(self, lookup: _Lookup, line: bytes) -> Json:
        """Stores the answers in a reply line, and returns the reply. An error is never stored."""
        reply = from_json(line)
        if error := error_of(line):
            self._backend.check(error)
            return reply
        answers = lookup.plan.answers(lookup.keys, reply)
        self.store.put(answers)
        lookup.found |= answers
        self._count(reply, list(answers))
        return reply

    def _count(self, reply: Json, keys: list[bytes]) -> None:
        self.work.computed += len(keys)
        if keys and self.earlier and not any(store.has_state_of(keys[0]) for store in self.earlier):
            self.work.of_new_rows += len(keys)
        routes = reply.get("optimization") or {}
        for role, route in (("K", routes.get("k_route")), ("U", routes.get("u_route"))):
            if route:
                self.work.tokens[role] += route["computed_tokens"]

    def _commit_now_and_then(self) -> None:
        if time.monotonic() - self._committed > _COMMIT_COPIES_S:
            self._commit()

    def _commit(self) -> None:
        self.store.commit()
        self._committed = time.monotonic()


def _stored(entries: list[_Entry]) -> Iterator[tuple[Row, Any]]:
    """Each row, with its reply if all its answers were found, and otherwise None."""
    for job, lookups in entries:
        replies = [each.plan.reply(each.request, each.keys, each.found) for each in lookups]
        yield job.row, job.join(*replies) if all(replies) else None


def _up_to_a_fault(jobs: Iterable[Job]) -> tuple[Iterator[Job], list[StartupError]]:
    """The rows before a fault in the input are still answered. The list then holds that fault."""
    faults = []

    def read() -> Iterator[Job]:
        try:
            yield from jobs
        except StartupError as error:
            faults.append(error)

    return read(), faults


def _size(job: Job) -> int:
    return job.row.size
