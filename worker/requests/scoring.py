"""Questions about a state: for one model, for both and mixed, or as a cascade."""

import logging
from collections.abc import Mapping, Sequence
from itertools import islice

from ...protocol import reax
from ...protocol.answer_options import answer_options
from ...protocol.combine import Answers, Combiner, Role
from ...protocol.errors import InvalidRequest, TooLarge
from ...protocol.replies import Explained, Mix, ModelAnswers, Reply, Scored, Timings, Usage
from ...protocol.requests import QuestionRequest
from ...protocol.settings import Settings
from ...protocol.tags import asked_as
from ..engine.job import Job, Steps
from ..engine.runner import Runner
from ..formats.base import EncodedPrompt
from ..startup.start import Started
from . import chunks, passes
from .replies import common_fields, reported

# A model's prompts for each of `Scoring.parts`.
_Asked = Sequence[list[EncodedPrompt]]


class Scoring:
    """One request. Its caller fills `encoded`, so that the prompts of many requests are tokenized together."""

    def __init__(self, job: Job, request: QuestionRequest, started: Started, settings: Settings) -> None:
        self._job, self._request, self._started, self._settings = job, request, started, settings
        runners, self._kind = started.runners, request.kind or started.ready.default_kind
        if self._kind in ("single_u", "cascade") and len(runners) == 1:
            raise InvalidRequest(f"{self._kind} needs a second model; start with --scorer or --drafter", "_kind")
        self._spans = chunks.split(request, runners[0].format.tokenizer, settings) if request.chunk_tokens else None
        # What the models are asked: the request itself, or one request for each of its chunks.
        self.parts = chunks.requests_for(request, self._spans) if self._spans else [request]
        # By model, for each part: its prompts, or why the model's format cannot ask it.
        asked = runners[:1] if self._kind == "single_k" else runners[1:] if self._kind == "single_u" else runners
        self.encoded: dict[Runner, list[list[EncodedPrompt] | Exception]] = {runner: [] for runner in asked}
        self._uncalibrated: dict[Role, Answers] = {}
        self._usage: dict[Role, Usage] = {}
        self._warnings: list[str] = []

    def explain(self) -> Explained:
        """Of a text in chunks, it shows the first."""
        views, warnings = {}, []
        for runner in self.encoded:
            asked = self._prompts(runner)[0]
            # The reply repeats the state for each question.
            sizes = [(len(draft.head.text) + len(draft.tail)) * len(draft.questions) for draft, *_ in asked]
            if sum(sizes) > 4 * self._settings.max_line_bytes:
                raise TooLarge("their prompts are over 4 times --max-line-bytes; explain fewer at a time", "questions")
            views[runner.role] = runner.format.explain(asked)
            warnings += [f"{runner.role}: {warning}" for warning in runner.format.warnings(self._request, asked, {})]
        return Explained(id=self._request.id, K=views["K"], U=views.get("U"), warnings=reported(warnings))

    def steps(self) -> Steps[Reply]:
        job, request, runners, escalated = self._job, self._request, self._started.runners, None
        combiner = Combiner(request, self._started.calibration, {x.role: x.format.confidence for x in runners})
        if self._kind == "cascade":
            escalated = asked_as(request.questions, (yield from self._cascade(combiner)))
        else:
            yield from self._answer({runner: self._prompts(runner) for runner in self.encoded}, list(request.questions))
        answers, of_calibration = combiner.final(self._kind, self._uncalibrated)
        models = {role: ModelAnswers(answers=answers[role], usage=usage) for role, usage in self._usage.items()}
        name, fields = "+".join(runner.name for runner in runners), common_fields(job, of_calibration + self._warnings)
        if self._settings.reax:
            name, timings = reax.MODEL, fields["timings_ms"]
            fields["timings_ms"] = Timings(K=timings.K or 0.0, U=timings.U or 0.0, Duo=timings.Duo)
        return Scored(
            K=models.get("K"),
            U=models.get("U"),
            Duo=Mix(model=name, answers=answers["Duo"]) if "Duo" in answers else None,
            peak_bytes=job.report.peaks[0] or None,
            peak_reserved_bytes=job.report.peaks[1] or None,
            calibrated=True if self._started.calibration else None,
            uncalibrated=self._uncalibrated if request.uncalibrated else None,
            options=answer_options(request) or None,
            escalated=escalated,
            **fields,
        )

    def _cascade(self, combiner: Combiner) -> Steps[list[str]]:
        """Asks the drafter, and then the target the questions that it returns."""
        target, drafter = self._started.runners
        # From the whole request, on which a header, a second reading and a temperature depend.
        asked, escalated = self._prompts(target), list(self._request.questions)
        try:
            yield from self._answer({drafter: self._prompts(drafter)}, escalated)
        except Exception as error:
            logging.warning("the drafter failed, so the target answers: %s", error)
        else:
            escalated = combiner.unsure(self._uncalibrated["U"])
        if names := set(escalated):
            unsure = [[each for each in part if not names.isdisjoint(dict(each.draft.questions))] for part in asked]
            yield from self._answer({target: unsure}, escalated)
        return escalated

    def _prompts(self, runner: Runner) -> _Asked:
        return list(map(prompts_of, self.encoded[runner]))

    def _answer(self, asked: Mapping[Runner, _Asked], names: Sequence[str]) -> Steps[None]:
        """Runs each model's prompts, and keeps its answers to the questions `names`."""
        prompts = {runner: [each.prompt for part in parts for each in part] for runner, parts in asked.items()}
        for runner, values in (yield from passes.run_each(self._job, prompts)).items():
            role, format, parts = runner.role, runner.format, zip(self.parts, asked[runner], strict=True)
            opinions = [format.opinion(part, own, list(islice(values, len(own))), names) for part, own in parts]
            by_chunk, usages, warnings = zip(*opinions, strict=True)
            self._warnings += dict.fromkeys(f"{role}: {warning}" for own in warnings for warning in own)
            self._uncalibrated[role], self._usage[role] = by_chunk[0], usages[0]
            if self._spans:
                self._uncalibrated[role] = chunks.joined(self._request, self._spans, by_chunk, format.confidence)
                self._usage[role] = Usage(input_tokens=sum(each.input_tokens for each in usages), output_tokens=0)


def prompts_of(asked: list[EncodedPrompt] | Exception) -> list[EncodedPrompt]:
    if isinstance(asked, Exception):
        raise asked
    return asked
