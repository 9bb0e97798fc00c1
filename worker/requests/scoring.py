"""Questions about a state: for one model, for both and mixed, or as a cascade."""

import logging
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from ...protocol import reax
from ...protocol.answer_options import answer_options
from ...protocol.answers import Confidence
from ...protocol.calibration import Calibration
from ...protocol.combine import Answers, Combiner, Role
from ...protocol.errors import InvalidRequest
from ...protocol.replies import Mix, ModelAnswers, Reply, Scored, Timings, Usage
from ...protocol.requests import QuestionRequest
from ...protocol.tags import asked_as
from ..engine.job import Job, Steps
from ..engine.runner import Runner
from ..formats.base import EncodedPrompt
from . import chunks, passes
from .warnings import reported


class Asks(NamedTuple):
    """What the models are asked for a request: the request itself, or one for each of its chunks."""

    requests: Sequence[QuestionRequest]
    spans: Sequence[chunks.Span] | None
    # By model, for each of those: its prompts, or why the model's format cannot ask it.
    encoded: dict[Runner, list[list[EncodedPrompt] | Exception]]

    def prompts(self, runner: Runner) -> list[list[EncodedPrompt]]:
        return list(map(prompts_of, self.encoded[runner]))


class _Own(NamedTuple):
    """One model's uncalibrated answers."""

    answers: Answers
    usage: Usage


class Scoring:
    def __init__(self, runners: Sequence[Runner], calibration: Calibration | None, for_reax: bool) -> None:
        self._runners, self._calibration, self._for_reax = runners, calibration, for_reax
        self._name = reax.MODEL if for_reax else "+".join(runner.name for runner in runners)
        self._confidences: dict[Role, Confidence | None] = {runner.role: runner.format.confidence for runner in runners}

    def runners(self, kind: str) -> Sequence[Runner]:
        """The models that a kind of request asks."""
        if kind in ("single_u", "cascade") and len(self._runners) == 1:
            raise InvalidRequest(f"{kind} needs a second model; start with --scorer or --drafter", "_kind")
        return self._runners[:1] if kind == "single_k" else self._runners[1:] if kind == "single_u" else self._runners

    def mixed(self, job: Job, request: QuestionRequest, asks: Asks) -> Steps[Reply]:
        combiner, warnings = Combiner(request, self._calibration, self._confidences), list[str]()
        prompts = {runner: asks.prompts(runner) for runner in asks.encoded}
        own = yield from self._answer(job, asks, prompts, list(request.questions), warnings)
        return self._reply(job, request, combiner, own, warnings)

    def cascade(self, job: Job, request: QuestionRequest, asks: Asks) -> Steps[Reply]:
        target, drafter = self._runners
        combiner, warnings = Combiner(request, self._calibration, self._confidences), list[str]()
        # From the whole request, on which a header, a second reading and a temperature depend.
        asked = asks.prompts(target)
        own, escalated = dict[Role, _Own](), list(request.questions)
        try:
            own = yield from self._answer(job, asks, {drafter: asks.prompts(drafter)}, escalated, warnings)
        except Exception as error:
            logging.warning("the drafter failed, so the target answers: %s", error)
        else:
            escalated = combiner.unsure(own["U"].answers)
        if names := set(escalated):
            unsure = [[each for each in part if not names.isdisjoint(dict(each.draft.questions))] for part in asked]
            own |= yield from self._answer(job, asks, {target: unsure}, escalated, warnings)
        return self._reply(job, request, combiner, own, warnings, asked_as(request.questions, escalated))

    def _answer(
        self,
        job: Job,
        asks: Asks,
        prompts: Mapping[Runner, Sequence[list[EncodedPrompt]]],
        names: Sequence[str],
        warnings: list[str],
    ) -> Steps[dict[Role, _Own]]:
        """Each model's answers to the questions `names`, from its prompts for each of `asks`. Adds to `warnings`."""
        flat = {runner: [each.prompt for part in parts for each in part] for runner, parts in prompts.items()}
        by_model = yield from passes.run(job, [(runner, runner.format.reading, own) for runner, own in flat.items()])
        answered = dict[Role, _Own]()
        for (runner, parts), values in zip(prompts.items(), map(iter, by_model), strict=True):
            format = runner.format
            opinions = [
                format.opinion(request, part, list(islice(values, len(part))), names)
                for request, part in zip(asks.requests, parts, strict=True)
            ]
            by_chunk, usages, doubts = zip(*opinions, strict=True)
            warnings += dict.fromkeys(f"{runner.role}: {warning}" for own in doubts for warning in own)
            if asks.spans is None:
                answered[runner.role] = _Own(by_chunk[0], usages[0])
            else:
                usage = Usage(input_tokens=sum(each.input_tokens for each in usages), output_tokens=0)
                answers = chunks.joined(asks.requests[0], asks.spans, by_chunk, format.confidence)
                answered[runner.role] = _Own(answers, usage)
        return answered

    def _reply(
        self,
        job: Job,
        request: QuestionRequest,
        combiner: Combiner,
        own: dict[Role, _Own],
        warnings: list[str],
        escalated: list[str] | None = None,
    ) -> Scored:
        uncalibrated: dict[Role, Answers] = {role: given.answers for role, given in own.items()}
        kind = "cascade" if escalated is not None else request.kind or "concurrent"
        answers, of_calibration = combiner.final(kind, uncalibrated)
        models = {role: ModelAnswers(answers=answers[role], usage=given.usage) for role, given in own.items()}
        timings = job.report.timings()
        if self._for_reax:
            timings = Timings(K=timings.K or 0.0, U=timings.U or 0.0, Duo=timings.Duo)
        return Scored(
            id=job.id,
            K=models.get("K"),
            U=models.get("U"),
            Duo=Mix(model=self._name, answers=answers["Duo"]) if "Duo" in answers else None,
            timings_ms=timings,
            peak_bytes=job.report.peaks[0] or None,
            peak_reserved_bytes=job.report.peaks[1] or None,
            optimization=job.report.optimization(job.request.opt, job.patches),
            calibrated=True if self._calibration else None,
            uncalibrated=uncalibrated if request.uncalibrated else None,
            options=answer_options(job.request) or None,
            escalated=escalated,
            warnings=reported(of_calibration + warnings),
        )


def prompts_of(asked: list[EncodedPrompt] | Exception) -> list[EncodedPrompt]:
    if isinstance(asked, Exception):
        raise asked
    return asked
