"""From lines to jobs that have work, by their kind; or to their replies, if those need no model."""

from collections.abc import Callable, Sequence

from ...protocol import presets, requests
from ...protocol.errors import DuoscoreError, TooLarge
from ...protocol.images import has_images
from ...protocol.link import lines
from ...protocol.replies import Explained, Reply, Stats
from ...protocol.settings import Settings
from ..engine.job import Job
from ..engine.runner import Runner
from ..formats.base import EncodedPrompt
from ..startup.start import Started
from .classify import classify
from .generation import generate
from .likelihood import loglikelihood
from .probe import probe
from .rerank import rerank
from .scoring import Asks, Scoring, prompts_of
from .size import SizeCheck
from .warnings import reported


class NotQuick(DuoscoreError):
    """Reading this line may take long, so it is left for a thread that nobody waits for."""


class Intake:
    """It touches neither the device nor the cache, so a second thread may use it."""

    def __init__(self, settings: Settings, started: Started, stats: Callable[[], Stats]) -> None:
        self._settings, self._started, self._stats = settings, started, stats
        self._scoring = Scoring(started.runners, started.calibration, settings.reax)
        self._size, self._validator, self._reax = SizeCheck(settings), requests.Validator(settings), settings.reax

    def read(self, jobs: Sequence[Job], quickly: bool = False) -> list[Reply | Exception | None]:
        """What each job then is: None if it has its first step's work, or its reply, or its error.

        The prompts of all the jobs are tokenized together. Under `quickly`, a line that expands a lot, or that
        has images, gets `NotQuick`.
        """
        results: dict[Job, Reply | Exception | None] = {}
        asks: dict[Job, dict[Runner, list[EncodedPrompt] | Exception]] = {}
        for job in jobs:
            try:
                self._parse(job, quickly)
                asks[job] = {runner: [] for runner in self._scoring.runners(self._kind(job)) if job.request.questions}
            except Exception as error:
                results[job] = error
        for runner in self._started.runners:
            own = [job for job in asks if runner in asks[job]]
            for job, asked in zip(own, _ask(runner, own), strict=True):
                asks[job][runner] = asked
        for job in asks:
            try:
                results[job] = self._start(job, asks[job])
            except Exception as error:
                results[job] = error
        # A traceback's frames hold the request's text, in a cycle that would wait for a garbage collection.
        for each in (*results.values(), *(asked for own in asks.values() for asked in own.values())):
            if isinstance(each, DuoscoreError):
                each.__traceback__ = each.__context__ = None
        return [results[job] for job in jobs]

    def _parse(self, job: Job, quickly: bool) -> None:
        job.reax = self._reax
        job.check()
        fields = lines.decode(job.line, self._settings)
        job.id = requests.echoed_id(fields, self._settings)
        if (not self._size.is_quick(fields) or has_images(fields)) and quickly:
            raise NotQuick
        job.request = self._validator.validate(fields)
        job.patches = presets.resolve(job.request.opt)
        job.check()

    def _kind(self, job: Job) -> str:
        return job.request.kind or self._started.ready.default_kind

    def _start(self, job: Job, asks: Asks) -> Reply | None:
        settings, runners = self._settings, self._started.runners
        match self._kind(job):
            case "explain":
                return self._explain(job, asks)
            case "stats":
                return self._stats().model_copy(update={"id": job.id})
            case "graph_probe":
                job.steps = probe(job, runners)
            case "cascade":
                job.steps = self._scoring.cascade(job, asks)
            case "loglikelihood":
                job.steps = loglikelihood(job, runners)
            case "rerank":
                job.steps = rerank(job, runners, drafts=bool(settings.draft_model))
            case "classify":
                job.steps = classify(job, runners)
            case "generate":
                drafter = runners[1] if settings.draft_model else None
                job.steps = generate(job, runners[0], drafter, settings.draft_tokens)
            case _:
                job.steps = self._scoring.mixed(job, asks)
        return job.advance()

    def _explain(self, job: Job, asks: Asks) -> Explained:
        views, warnings = {}, []
        for runner, asked in asks.items():
            asked = prompts_of(asked)
            # The reply repeats the state for each question.
            sizes = [(len(draft.head.text) + len(draft.tail)) * len(draft.questions) for draft, _ in asked]
            if sum(sizes) > 4 * self._settings.max_line_bytes:
                raise TooLarge("their prompts are over 4 times --max-line-bytes; explain fewer at a time", "questions")
            views[runner.role] = runner.format.explain(asked)
            warnings += [f"{runner.role}: {warning}" for warning in runner.format.warnings(job.request, asked)]
        return Explained(id=job.id, K=views["K"], U=views.get("U"), warnings=reported(warnings))


def _ask(runner: Runner, jobs: Sequence[Job]) -> Sequence[list[EncodedPrompt] | Exception]:
    """If the tokenizer fails on the batch, only the job at fault fails."""
    try:
        return runner.format.ask_all([job.request for job in jobs]) if jobs else []
    except Exception as error:
        return [error] if len(jobs) == 1 else [_ask(runner, [job])[0] for job in jobs]
