"""`--agreement` on the run pipeline. `shortcut.py` decides which rows the cheap stage answers, and this file asks."""

import io
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from pydantic_core import to_json
from rich.console import Console

from ...protocol.answers import answer
from ...protocol.checkpoints.digests import short_digest
from ...protocol.errors import StartupError
from ...protocol.provenance import Provenance
from ...protocol.read_ahead import batches
from ...protocol.settings import Limits
from ...protocol.tags import asked_as, folded
from ..commands.display import plain
from ..runs.pipeline import Job, Pipeline
from ..runs.plans import NO_WORK
from ..runs.progress import with_progress
from ..tables import Row
from .certify import Floats, Ints
from .embedder import Embedder
from .promise import DECISIONS, LOPSIDED, NO_STAGE, Promise, guarantee, recalls
from .shortcut import File, Outcome, Shortcut, side_by_side
from .spool import KINDS, Spool
from .stages import MOST_EXAMPLES, RowCache, Stage, Student

Json = dict[str, Any]
Item = TypeVar("Item")

# A student's rate is judged only after it has embedded for this long, since its first passes are slow.
_TRIAL_S = 5


class _TooSlow(Exception):
    """Embedding the rows that are left would take longer than the reference takes for all of them."""


class Agreement:
    def __init__(
        self,
        promise: Promise,
        rows: Iterable[Row],
        limits: Limits,
        device: str | None,
        messages: Console,
        folder: Path | None = None,
    ) -> None:
        """Reads all the rows, and then starts to load the student. `folder` is for temporary files."""
        self._promise, self._limits, self._messages, self._folder = promise, limits, messages, folder
        since = time.monotonic()
        with ExitStack() as stack:
            self._spool = stack.enter_context(closing(Spool(rows, limits, bool(promise.student), folder)))
            self._embedder = None
            if promise.student:
                self._embedder = stack.enter_context(closing(Embedder(promise.student, device)))
            self.close = stack.pop_all().close
        self._asked = self._spool.questions
        self._questions = side_by_side([(x.type == "noul", max(2, len(x.options))) for x in self._asked.values()])
        self._spans = [question.span for question in self._questions]
        self._distinct = np.unique(self._spool.first)
        self._spooling_s, self._seconds_per_row = time.monotonic() - since, 0.0
        self.summary: list[str] = []
        # Why the stage answered no row, if so.
        self._failure = "could not be certified on enough rows to save time"

    def answer(self, pipeline: Pipeline, models: Provenance, rows: Iterable[Row]) -> Generator[tuple[Row, Json]]:
        """Certifies the cheap stage for the whole file, and then gives the replies to these rows."""
        if not (self._embedder or models.U):
            raise StartupError(NO_STAGE)
        self._pipeline, self._models, since = pipeline, models, time.monotonic()
        self._is_mixed = bool(models.U) and not models.drafter
        reference = list(models.models.values())[: 1 + self._is_mixed]
        embedder = self._embedder
        # Examples serve any run with the same student, reference and questions.
        lesson = [embedder and embedder.digest, [model.digest for model in reference], self._asked]
        examples_note = f"examples {short_digest(to_json(lesson))}"
        inherited = [np.load(io.BytesIO(data)) for store in pipeline.earlier if (data := store.note(examples_note))]
        read, dtype, stage = (self._embed, "f2", Student) if embedder else (self._ask_u, "f4", Stage)
        self._cache = RowCache(len(self._spool.first), read, dtype, self._folder)
        self._stage = stage(self._cache.read, self._spans, inherited)
        # The frozen stage and its sample serve only this input and this promise: in a resumed or a repeated run.
        note = f"agreement {short_digest(to_json([lesson, self._spool.digest, models.digest, self._promise]))}"
        saved, repeats = pipeline.store.note(note), False
        if not saved and (saved := next(filter(None, (store.note(note) for store in pipeline.earlier)), None)):
            pipeline.store.set_note(note, saved)
            repeats = True
        stored = self._stored() if pipeline.earlier or pipeline.store.answer_bytes() else []
        save = partial(pipeline.store.set_note, note)
        file = File(self._spool.first, self._ask, stored, self._read_all, self._overlap, save, saved)
        outcomes = Shortcut(file, self._stage, self._questions, self._promise.agreement, self._promise.seed).run()
        # `[rows, questions]`
        self._cheap = np.column_stack([outcome.cheap for outcome in outcomes])
        # A row's questions are asked together if their answers depend on each other, and so are a question's tags.
        together = self._spool.swap or any(model.depends_on == "request" for model in reference)
        groups = np.array(["" if together else asked_as(self._asked, [name])[0] for name in self._asked], object)
        for group in set(groups):
            self._cheap[:, groups == group] = self._cheap[:, groups == group].all(1, keepdims=True)

        def replies() -> Generator[tuple[Row, Json]]:
            # The phases look the same answers up again and again. The summary counts only this pass's reuse.
            pipeline.work.reused = 0
            yield from pipeline.answer(job for some in batches(rows, lambda row: row.size) for job in self._jobs(some))
            reused = pipeline.work.reused
            if embedder and pipeline.store.path and (inherited or self._cheap.any()):
                self._keep_examples(examples_note, inherited, repeats)
            pipeline.work.reused, pipeline.work.repeated = reused, 0
            self.summary += self._summary(outcomes, len(self._distinct) - len(stored), time.monotonic() - since)

        return replies()

    def _summary(self, outcomes: list[Outcome], open_rows: int, seconds: float) -> Iterator[str]:
        """`open_rows` had no stored answer."""
        stage, reference = "the student" if self._embedder else "U", "Duo" if self._is_mixed else "K"
        for (name, question), outcome, own in zip(self._asked.items(), outcomes, self._cheap.T, strict=True):
            if outcome.recall is None or not own.any():
                cause = LOPSIDED if outcome.lopsided else f"{stage} {self._failure}"
                yield f"{name}: {reference} answered all {len(own):,} rows, since {cause}."
            else:
                yield (
                    f"{name}: {reference} answered {(~own).sum():,} of {len(own):,} rows ({1 - own.mean():.1%}), and "
                    f"{stage} the rest. In this file, {guarantee(question.type, self._promise.agreement, reference)}"
                )
                yield recalls(question.options, outcome.recall)
        if (alone := self._seconds_per_row * open_rows) and self._cheap.any():
            saved = alone - self._spooling_s - seconds
            gain = f"{'saved' if saved > 0 else 'lost'} about {abs(saved):,.0f} s"
            yield f"At its rate on random rows, {reference} alone would take {alone:,.0f} s, so --agreement {gain}."

    def _jobs(self, rows: list[Row]) -> Iterator[Job]:
        places = [self._spool.place(row) for row in rows]
        wanted = [place for place in places if place is not None and self._cheap[place].any()]
        guessed: dict[Any, list[float]] = {}
        if self._embedder and wanted:
            guessed = dict(zip(wanted, self._stage.probabilities(self._spool.first[wanted]).tolist(), strict=True))
        for row, place in zip(rows, places, strict=True):
            yield self._job(row, [] if place is None else self._cheap[place].tolist(), guessed.get(place))

    def _job(self, row: Row, cheap: list[bool], guessed: list[float] | None) -> Job:
        """Asks the reference the questions that are not `cheap`. The student has `guessed` the others, or U answers."""
        if row.error or not row.fields or row.fields.get("_kind") not in KINDS:
            return Job.of(row, self._limits)
        if not any(cheap):
            job = self._reference_job(row)
            return job._replace(join=lambda *replies: self._merged(job.join(*replies), None))
        names = asked_as(self._asked, (name for name, own in zip(self._asked, cheap, strict=True) if not own))
        unsure = {name: row.fields["questions"][name] for name in names}
        # Such a row has no swapped twin, so its job is one request.
        rest = self._reference_job(row._replace(fields=row.fields | {"questions": unsure})).requests if unsure else ()
        if guessed:
            return Job(row, rest, lambda reply=None: self._merged(reply, self._student_reply(row, guessed)))
        drafted = _with_kind(Job.of(row, self._limits), "single_u")
        if rest:
            return Job(row, [*rest, *drafted.requests], self._merged)
        return drafted._replace(join=lambda *replies: self._merged(None, drafted.join(*replies)))

    def _student_reply(self, row: Row, p: list[float]) -> Json:
        answers = {}
        for (name, question), span in zip(self._asked.items(), self._spans, strict=True):
            own = p[span][: len(question.options)]
            total = sum(own) or 1
            answers[name] = answer(question, [share / total for share in own])
        answers = {name: given.model_dump() for name, given in folded(self._asked, answers).items()}
        duo = {"model": self._promise.student, "answers": answers}
        reply = {"status": "ok", "id": (row.fields or {}).get("id"), "K": None, "U": None, "Duo": duo} | NO_WORK
        return reply | ({"options": self._models.options} if self._models.options else {})

    def _merged(self, reference: Json | None, cheap: Json | None) -> Json:
        """One reply from the reference's and the cheap stage's. `Duo` has the reference's answer where there is one."""
        replies = [reply for reply in (reference, cheap) if reply]
        for reply in replies:
            if reply["status"] == "error" or not _answers(reply):
                return reply
        reply, escalated = replies[0], _answers(reference) if reference else {}
        answers = _answers(cheap) | escalated if cheap else escalated
        model = reply["Duo"]["model"] if reply["Duo"] else "+".join(x.name for x in self._models.models.values())
        reply |= {"Duo": {"model": model, "answers": answers}, "escalated": list(escalated)}
        if cheap and cheap["U"]:
            reply["U"] = cheap["U"]
        if warnings := [warning for each in replies for warning in each.get("warnings", ())]:
            reply["warnings"] = list(dict.fromkeys(warnings))
        return reply | {"cheap_stage": "student" if self._embedder else "U"}

    def _reference_job(self, row: Row) -> Job:
        job = Job.of(row, self._limits)
        if self._models.drafter or job.requests[0].get("_kind") == "cascade":
            return _with_kind(job, "concurrent" if self._is_mixed else "single_k")
        return job

    def _reference_jobs(self, places: Ints) -> Iterator[Job]:
        return map(self._reference_job, self._spool.rows(places))

    def _ask(self, places: Ints, phase: str) -> Floats:
        found, work = np.empty((len(places), self._spans[-1].stop), np.float32), self._pipeline.work
        since, computed, looked_up = time.monotonic(), work.computed, work.reused + work.repeated
        if self._embedder and phase == "pilot":
            self._embedder.thread.submit(self._cache.fill, places)
        replies = self._pipeline.answer(self._reference_jobs(places))
        verb = "Stored: found" if phase == "stored answers" else f"{phase.capitalize()}: asked"
        for index, (_, reply) in enumerate(self._shown(verb, replies, len(places))):
            found[index] = self._probabilities(reply)
        computed, looked_up = work.computed - computed, work.reused + work.repeated - looked_up
        if computed > looked_up and phase in ("pilot", "sample"):
            self._seconds_per_row = (time.monotonic() - since) / len(places) * (1 + looked_up / computed)
        return found

    def _overlap(self, learn: Callable[[], Floats], places: Ints) -> Floats:
        """Keeps the reference busy while a student loads, embeds and fits, so that a useless one costs little time."""
        if not self._embedder:
            return learn()
        learned = self._embedder.thread.submit(learn)
        # About a second's work at a time, since the run goes on only once those rows are answered.
        step = int(1 / (self._seconds_per_row or 1)) + 1
        while len(places) and not learned.done():
            deque(self._pipeline.answer(self._reference_jobs(places[:step])), maxlen=0)
            places = places[step:]
        return learned.result()

    def _read_all(self) -> bool:
        def shown(items: Iterable[Item], total: int) -> Iterator[Item]:
            since, reference_s = time.monotonic(), total * self._seconds_per_row
            for done, item in enumerate(self._shown("Embedded" if self._embedder else "U answered", items, total), 1):
                seconds = time.monotonic() - since
                if self._embedder and seconds > _TRIAL_S and seconds * (total - done) / done > reference_s > 0:
                    raise _TooSlow
                yield item

        try:
            self._cache.fill(self._distinct, shown)
        except _TooSlow:
            self._failure = "would have taken longer to embed them"
            return False
        return True

    def _ask_u(self, places: Ints) -> Iterator[Floats]:
        jobs = (_with_kind(Job.of(row, self._limits), "single_u") for row in self._spool.rows(places))
        return (self._probabilities(reply) for _, reply in self._pipeline.answer(jobs))

    def _embed(self, places: Ints) -> Iterator[Floats | None]:
        assert self._embedder
        return self._embedder.vectors(self._spool.requests(place)[0]["state"] for place in places.tolist())

    def _probabilities(self, reply: Json) -> Floats:
        """Those of all questions, side by side. NaN for an error."""
        if reply["status"] == "error":
            return np.full(self._spans[-1].stop, np.nan, np.float32)
        p = []
        for given in _answers(reply).values():
            if "decision" in given:
                raise StartupError(DECISIONS)
            shares = [given["noul"]] if "noul" in given else list(given["probabilities"].values())
            # A noul has a column for yes and one for no. So has each tag, and a choice of one option.
            is_binary = given["type"] == "tags" or len(shares) == 1
            p += [each for share in shares for each in (share, 1 - share)] if is_binary else shares
        return np.array(p, np.float32)

    def _stored(self) -> list[int]:
        replies = self._pipeline.find(self._reference_jobs(self._distinct))
        return [place for place, (_, reply) in zip(self._distinct.tolist(), replies, strict=True) if reply]

    def _shown(self, verb: str, items: Iterable[Item], total: int) -> Iterator[Item]:
        """The same items, with their progress and a line at the end."""
        since, messages = time.monotonic(), self._messages
        yield from with_progress(items, messages, messages.is_terminal, lambda: total, verb=verb)
        if total:
            seconds = time.monotonic() - since
            messages.print(plain(f"{verb} {total:,} rows in {seconds:.1f} s, {total / seconds:,.0f} a second.", "dim"))

    def _keep_examples(self, note: str, inherited: list[Floats], repeats: bool) -> None:
        """Stores the vector and the answers of each row that the reference answered, after those of earlier runs.

        Only the earlier ones are passed on if this run `repeats` one of those, or if the student was given up.
        """
        own = []
        if self._cheap.any() and not (repeats and inherited):
            places = self._distinct[~self._cheap[self._distinct].any(1)]
            places = np.random.default_rng(0).permutation(places)[:MOST_EXAMPLES]
            replies = self._pipeline.find(self._reference_jobs(places))
            answers = [self._probabilities(reply or {"status": "error"}) for _, reply in replies]
            own = [np.hstack([self._cache.read(places), answers])]
        examples = np.vstack([*inherited, *own])
        np.save(buffer := io.BytesIO(), examples[~np.isnan(examples).any(1)][-MOST_EXAMPLES:].astype(np.float16))
        self._pipeline.store.set_note(note, buffer.getvalue())


def _with_kind(job: Job, kind: str) -> Job:
    return job._replace(requests=[request | {"_kind": kind} for request in job.requests])


def _answers(reply: Json) -> Json:
    """The final answers. Duo is null under `single_k` and `single_u`."""
    return (reply.get("Duo") or reply.get("K") or reply.get("U") or {}).get("answers", {})
