"""From lines to jobs that have work, by their kind; or to their replies, if those need no model."""

from collections.abc import Callable, Sequence

from ...protocol import presets, requests
from ...protocol.errors import DuoscoreError
from ...protocol.link import lines
from ...protocol.replies import Reply, Stats
from ...protocol.settings import Settings
from ..engine.job import Job, Steps
from ..startup.start import Started
from .generation import generate
from .likelihood import loglikelihood
from .probe import probe
from .rerank import rerank
from .scoring import Scoring
from .texts import classify, embed

# By kind, for all that ask no questions. Each takes the job, its request, the runners and the settings.
_STEPS: dict[str | None, Callable[..., Steps[Reply]]] = {
    "generate": generate,
    "loglikelihood": loglikelihood,
    "rerank": rerank,
    "classify": classify,
    "embed": embed,
    "graph_probe": probe,
}
# Past one of these, reading a request can take tens of milliseconds.
_QUICK_CHARACTERS, _QUICK_VALUES, _QUICK_TURNS = 2**17, 2**11, 32


class NotQuick(DuoscoreError):
    """Reading this line may take long, so it is left for a thread that nobody waits for."""


class Intake:
    """It touches neither the device nor the cache, so a second thread may use it."""

    def __init__(self, settings: Settings, started: Started, stats: Callable[[], Stats]) -> None:
        self._settings, self._started, self._stats = settings, started, stats
        self._validator = requests.Validator(settings)

    def read(self, jobs: Sequence[Job], quickly: bool = False) -> list[Reply | Exception | None]:
        """What each job then is: None if it has its first step's work, or its reply, or its error.

        The prompts of all the jobs are tokenized together. Under `quickly`, a line that expands a lot, or that
        has images, gets `NotQuick`.
        """
        results: dict[Job, Reply | Exception | None] = {}
        scorings: dict[Job, Scoring] = {}
        for job in jobs:
            try:
                if isinstance(request := self._parse(job, quickly), requests.QuestionRequest):
                    scorings[job] = Scoring(job, request, self._started, self._settings)
            except Exception as error:
                results[job] = error
        encoded = []
        for runner in self._started.runners:
            parts = [(own, part) for own in scorings.values() if runner in own.encoded for part in own.parts]
            for (own, _), asked in zip(parts, runner.format.ask_all([part for _, part in parts]), strict=True):
                own.encoded[runner].append(asked)
                encoded.append(asked)
        for job in [job for job in jobs if job not in results]:
            try:
                results[job] = self._start(job, scorings.get(job))
            except Exception as error:
                results[job] = error
        # A traceback's frames hold the request's text, in a cycle that would wait for a garbage collection.
        for each in (*results.values(), *encoded):
            if isinstance(each, DuoscoreError):
                each.__traceback__ = each.__context__ = None
        return [results[job] for job in jobs]

    def _parse(self, job: Job, quickly: bool) -> requests.Request:
        job.reax = self._settings.reax
        job.check()
        fields = lines.decode(job.line, self._settings)
        job.id = requests.echoed_id(fields, self._settings)
        if quickly and lines.has_more_values(job.line, _QUICK_VALUES):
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
        if quickly and isinstance(request, requests.QuestionRequest) and 0 < (request.chunk_tokens or 0) < characters:
            raise NotQuick
        job.patches = presets.resolve(request.opt)
        job.check()
        return request

    def _start(self, job: Job, scoring: Scoring | None) -> Reply | None:
        if (kind := job.request.kind) == "stats":
            return self._stats().model_copy(update={"id": job.id})
        if scoring and kind == "explain":
            return scoring.explain()
        job.steps = (
            scoring.steps() if scoring else _STEPS[kind](job, job.request, self._started.runners, self._settings)
        )
        return job.advance()
