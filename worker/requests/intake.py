"""From lines to jobs that have work, by their kind; or to their replies, if those need no model."""

from collections.abc import Callable, Sequence

from ...protocol import presets, requests
from ...protocol.errors import DuoscoreError, TooLarge
from ...protocol.link import lines
from ...protocol.replies import Explained, Reply, Stats
from ...protocol.requests import (
    ClassifyRequest,
    EmbedRequest,
    GenerateRequest,
    LikelihoodRequest,
    ProbeRequest,
    QuestionRequest,
    RerankRequest,
)
from ...protocol.settings import Settings
from ..engine.job import Job
from ..engine.runner import Runner
from ..formats.base import EncodedPrompt
from ..startup.start import Started
from . import chunks
from .classify import classify
from .embed import embed
from .generation import generate
from .likelihood import loglikelihood
from .probe import probe
from .rerank import rerank
from .scoring import Asks, Scoring
from .warnings import reported

# Past one of these, reading a request can take tens of milliseconds.
_QUICK_CHARACTERS, _QUICK_VALUES, _QUICK_TURNS = 2**17, 2**11, 32


class NotQuick(DuoscoreError):
    """Reading this line may take long, so it is left for a thread that nobody waits for."""


class Intake:
    """It touches neither the device nor the cache, so a second thread may use it."""

    def __init__(self, settings: Settings, started: Started, stats: Callable[[], Stats]) -> None:
        self._settings, self._started, self._stats = settings, started, stats
        self._scoring = Scoring(started.runners, started.calibration, settings.reax)
        self._validator, self._reax = requests.Validator(settings), settings.reax

    def read(self, jobs: Sequence[Job], quickly: bool = False) -> list[Reply | Exception | None]:
        """What each job then is: None if it has its first step's work, or its reply, or its error.

        The prompts of all the jobs are tokenized together. Under `quickly`, a line that expands a lot, or that
        has images, gets `NotQuick`.
        """
        results: dict[Job, Reply | Exception | None] = {}
        asks: dict[Job, Asks | None] = {}
        for job in jobs:
            try:
                self._parse(job, quickly)
                asks[job] = self._asks(job.request, quickly) if isinstance(job.request, QuestionRequest) else None
            except Exception as error:
                results[job] = error
        encoded: list[list[EncodedPrompt] | Exception] = []
        for runner in self._started.runners:
            wanted = [(own, each) for own in asks.values() if own and runner in own.encoded for each in own.requests]
            for (own, _), asked in zip(wanted, _ask(runner, [request for _, request in wanted]), strict=True):
                own.encoded[runner].append(asked)
                encoded.append(asked)
        for job in asks:
            try:
                results[job] = self._start(job, asks[job])
            except Exception as error:
                results[job] = error
        # A traceback's frames hold the request's text, in a cycle that would wait for a garbage collection.
        for each in (*results.values(), *encoded):
            if isinstance(each, DuoscoreError):
                each.__traceback__ = each.__context__ = None
        return [results[job] for job in jobs]

    def _parse(self, job: Job, quickly: bool) -> None:
        job.reax = self._reax
        job.check()
        fields = lines.decode(job.line, self._settings)
        job.id = requests.echoed_id(fields, self._settings)
        if quickly and len(job.line) > _QUICK_VALUES and lines.count_values(job.line) > _QUICK_VALUES:
            raise NotQuick
        request = self._validator.validate(fields)
        if (key := job.client[0] if job.client else None) or request.cache_salt is not None:
            # Each key has its own part of the prefix cache, which no salt of another caller can name.
            request = request.model_copy(update={"cache_salt": repr((key or None, request.cache_salt))})
        job.request = request
        expansion = request.expansion()
        expansion.check(self._settings)
        # The reply to `explain` repeats the state for each question, up to a limit of its own.
        characters = expansion.characters * (len(getattr(request, "questions", ())) if request.kind == "explain" else 1)
        if quickly and (request.images or characters > _QUICK_CHARACTERS or expansion.turns > _QUICK_TURNS):
            raise NotQuick
        job.patches = presets.resolve(request.opt)
        job.check()

    def _asks(self, request: QuestionRequest, quickly: bool) -> Asks:
        """Its prompts are still to be encoded."""
        encoded = {runner: [] for runner in self._scoring.runners(self._kind(request))}
        if not request.chunk_tokens:
            return Asks([request], None, encoded)
        if quickly and len(str(request.state)) > request.chunk_tokens:
            raise NotQuick
        spans = chunks.split(request, self._started.runners[0].format.tokenizer, self._settings)
        return Asks(chunks.requests_for(request, spans), spans, encoded)

    def _kind(self, request: QuestionRequest) -> str:
        return request.kind or self._started.ready.default_kind

    def _start(self, job: Job, asks: Asks | None) -> Reply | None:
        settings, runners = self._settings, self._started.runners
        match request := job.request:
            case QuestionRequest(kind="explain") if asks:
                return self._explain(request, asks)
            case QuestionRequest() if asks:
                steps = self._scoring.cascade if self._kind(request) == "cascade" else self._scoring.mixed
                job.steps = steps(job, request, asks)
            case LikelihoodRequest():
                job.steps = loglikelihood(job, request, runners)
            case RerankRequest():
                job.steps = rerank(job, request, runners, settings)
            case ClassifyRequest():
                job.steps = classify(job, request, runners)
            case EmbedRequest():
                job.steps = embed(job, request, runners)
            case GenerateRequest():
                drafter = runners[1] if settings.draft_model else None
                job.steps = generate(job, request, runners[0], drafter, settings.draft_tokens)
            case ProbeRequest():
                job.steps = probe(job, request, runners)
            case _:
                return self._stats().model_copy(update={"id": job.id})
        return job.advance()

    def _explain(self, request: QuestionRequest, asks: Asks) -> Explained:
        """Of a text in chunks, it shows the first."""
        views, warnings = {}, []
        for runner in asks.encoded:
            asked = asks.prompts(runner)[0]
            # The reply repeats the state for each question.
            sizes = [(len(draft.head.text) + len(draft.tail)) * len(draft.questions) for draft, _ in asked]
            if sum(sizes) > 4 * self._settings.max_line_bytes:
                raise TooLarge("their prompts are over 4 times --max-line-bytes; explain fewer at a time", "questions")
            views[runner.role] = runner.format.explain(asked)
            warnings += [f"{runner.role}: {warning}" for warning in runner.format.warnings(request, asked)]
        return Explained(id=request.id, K=views["K"], U=views.get("U"), warnings=reported(warnings))


def _ask(runner: Runner, asking: Sequence[QuestionRequest]) -> Sequence[list[EncodedPrompt] | Exception]:
    """If the tokenizer fails on the batch, only the request at fault fails."""
    try:
        return runner.format.ask_all(asking) if asking else []
    except Exception as error:
        return [error] if len(asking) == 1 else [_ask(runner, [request])[0] for request in asking]
