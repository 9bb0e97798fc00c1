"""Questions about a state: for one model, for both and mixed, or as a cascade."""

import logging
from collections.abc import Mapping, Sequence

from ...protocol import reax
from ...protocol.answer_options import answer_options
from ...protocol.answers import Confidence
from ...protocol.calibration import Calibration
from ...protocol.combine import Answers, Combiner, Role
from ...protocol.errors import InvalidRequest
from ...protocol.replies import Mix, ModelAnswers, Reply, Scored, Timings
from ...protocol.requests import QuestionRequest
from ..engine.job import Job, Steps
from ..engine.runner import Runner
from ..formats.base import EncodedPrompt
from . import passes
from .warnings import reported

# Each model's prompts for a request, or why its format cannot ask it.
Asks = Mapping[Runner, list[EncodedPrompt] | Exception]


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
        own = yield from self._answer(
            job, request, {runner: prompts_of(asked) for runner, asked in asks.items()}, warnings
        )
        return self._reply(job, request, combiner, own, warnings)

    def cascade(self, job: Job, request: QuestionRequest, asks: Asks) -> Steps[Reply]:
        target, drafter = self._runners
        combiner, warnings = Combiner(request, self._calibration, self._confidences), list[str]()
        # From the whole request, on which a header, a second reading and a temperature depend.
        asked = prompts_of(asks[target])
        own, escalated = dict[Role, ModelAnswers](), list(request.questions)
        try:
            own = yield from self._answer(job, request, {drafter: prompts_of(asks[drafter])}, warnings)
        except Exception as error:
            logging.warning("the drafter failed, so the target answers: %s", error)
        else:
            escalated = combiner.unsure(own["U"].answers)
        if names := set(escalated):
            unsure = [each for each in asked if not names.isdisjoint(dict(each.draft.questions))]
            own |= yield from self._answer(job, request, {target: unsure}, warnings, escalated)
        return self._reply(job, request, combiner, own, warnings, escalated)

    def _answer(
        self,
        job: Job,
        request: QuestionRequest,
        asks: Mapping[Runner, list[EncodedPrompt]],
        warnings: list[str],
        names: Sequence[str] | None = None,
    ) -> Steps[dict[Role, ModelAnswers]]:
        """Each model's uncalibrated answers to the questions `names`, or to all. Adds each model's `warnings`."""
        answers = dict[Role, ModelAnswers]()
        by_model = yield from passes.run(
            job, [(runner, runner.format.reading, [each.prompt for each in asked]) for runner, asked in asks.items()]
        )
        for (runner, asked), values in zip(asks.items(), by_model, strict=True):
            answers[runner.role], own = runner.format.opinion(request, asked, values, names or list(request.questions))
            warnings += [f"{runner.role}: {warning}" for warning in own]
        return answers

    def _reply(
        self,
        job: Job,
        request: QuestionRequest,
        combiner: Combiner,
        own: dict[Role, ModelAnswers],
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
            uncalibrated=uncalibrated if self._calibration and request.uncalibrated else None,
            options=answer_options(job.request) or None,
            escalated=escalated,
            warnings=reported(of_calibration + warnings),
        )


def prompts_of(asked: list[EncodedPrompt] | Exception) -> list[EncodedPrompt]:
    if isinstance(asked, Exception):
        raise asked
    return asked
