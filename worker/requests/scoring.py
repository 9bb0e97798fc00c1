"""Questions about a state: for one model, for both and mixed, or as a cascade."""

import logging
from collections.abc import Mapping, Sequence

from ...protocol import reax
from ...protocol.answer_options import answer_options
from ...protocol.answers import THRESHOLD, Answer, mix, sureness
from ...protocol.calibration import Calibration
from ...protocol.errors import InvalidRequest
from ...protocol.question_fit import Answerer, QuestionFit
from ...protocol.replies import Mix, ModelAnswers, Reply, Scored, Timings
from ..engine.job import Job, Steps
from ..engine.runner import Runner
from ..formats.base import EncodedPrompt
from . import passes
from .warnings import reported

# Each model's prompts for a request, or why its format cannot ask it.
Asks = Mapping[Runner, list[EncodedPrompt] | Exception]
# By question id: the calibration's fits for a request.
Fits = Mapping[str, QuestionFit]


class Scoring:
    def __init__(self, runners: Sequence[Runner], calibration: Calibration | None, for_reax: bool) -> None:
        self._runners, self._calibration, self._for_reax = runners, calibration, for_reax
        self._name = reax.MODEL if for_reax else "+".join(runner.name for runner in runners)

    def runners(self, kind: str) -> Sequence[Runner]:
        """The models that a kind of request asks."""
        if kind in ("single_u", "cascade") and len(self._runners) == 1:
            raise InvalidRequest(f"{kind} needs a second model; start with --scorer or --drafter", "_kind")
        return self._runners[:1] if kind == "single_k" else self._runners[1:] if kind == "single_u" else self._runners

    def mixed(self, job: Job, asks: Asks) -> Steps[Reply]:
        request = job.request
        fits, warnings = self._fits(job)
        prompts = {runner: prompts_of(asked) for runner, asked in asks.items()}
        opinions = yield from self._opinions(job, prompts, fits, warnings)
        answers = [opinion.answers for opinion in opinions.values()]
        if request.kind in ("single_k", "single_u"):
            return self._reply(job, opinions, None, warnings)
        weight = self._calibration.weight if self._calibration else 0.5
        duo = self._decided("Duo", mix(request.questions, answers, weight), fits) if len(answers) > 1 else answers[0]
        return self._reply(job, opinions, duo, warnings)

    def cascade(self, job: Job, asks: Asks) -> Steps[Reply]:
        request, (target, drafter) = job.request, self._runners
        fits, warnings = self._fits(job)
        # From the whole request, on which a header, a second reading and a temperature depend.
        asked = prompts_of(asks[target])
        opinions, escalated = dict[str, ModelAnswers](), list(request.questions)
        try:
            opinions = yield from self._opinions(job, {drafter: prompts_of(asks[drafter])}, fits, warnings)
        except Exception as error:
            logging.warning("the drafter failed, so the target answers: %s", error)
        else:
            fitted = self._calibration and self._calibration.threshold
            threshold = next(each for each in (request.threshold, fitted, THRESHOLD) if each is not None)
            escalated = [name for name, given in opinions["U"].answers.items() if sureness(given) < threshold]
        if names := set(escalated):
            unsure = [each for each in asked if not names.isdisjoint(dict(each.draft.questions))]
            opinions |= yield from self._opinions(job, {target: unsure}, fits, warnings, escalated)
        answers = {name: opinions["K" if name in names else "U"].answers[name] for name in request.questions}
        # If the drafter failed, K has answered everything, and K's own decisions hold.
        if "U" in opinions and self._calibration and self._calibration.precision:
            if request.threshold not in (None, self._calibration.threshold):
                warnings.append("_threshold is not the calibration's, so no answer is accepted; leave it out")
                fits = {}
            answers = self._decided("cascade", answers, fits)
            if names:
                opinions["K"] = ModelAnswers(
                    answers={name: answers[name] for name in escalated}, usage=opinions["K"].usage
                )
        return self._reply(job, opinions, answers, warnings, escalated)

    def _fits(self, job: Job) -> tuple[Fits, list[str]]:
        """Also gives the reply's first warnings. Refuses a request whose options are not the calibration's."""
        if not self._calibration:
            return {}, []
        self._calibration.check_options(answer_options(job.request))
        return self._calibration.fits(job.request.questions)

    def _decided(self, answerer: Answerer, answers: dict[str, Answer], fits: Fits) -> dict[str, Answer]:
        return self._calibration.decided(answerer, answers, fits) if self._calibration else answers

    def _opinions(
        self,
        job: Job,
        asks: Mapping[Runner, list[EncodedPrompt]],
        fits: Fits,
        warnings: list[str],
        names: Sequence[str] | None = None,
    ) -> Steps[dict[str, ModelAnswers]]:
        """By role, on the questions `names`, or on all. Adds to `warnings`, each after its model's role."""
        request, calibration, opinions = job.request, self._calibration, {}
        by_model = yield from passes.run(
            job, [(runner, runner.format.reading, [each.prompt for each in asked]) for runner, asked in asks.items()]
        )
        for (runner, asked), values in zip(asks.items(), by_model, strict=True):
            opinion, own = runner.format.opinion(request, asked, values, names or list(request.questions))
            warnings += [f"{runner.role}: {warning}" for warning in own]
            if calibration:
                answers = {
                    name: calibration.apply(
                        runner.role, request.questions[name], given, runner.format.confidence, fits.get(name)
                    )
                    for name, given in opinion.answers.items()
                }
                opinion = ModelAnswers(answers=calibration.decided(runner.role, answers, fits), usage=opinion.usage)
            opinions[runner.role] = opinion
        return opinions

    def _reply(
        self,
        job: Job,
        opinions: dict[str, ModelAnswers],
        duo: dict[str, Answer] | None,
        warnings: list[str],
        escalated: list[str] | None = None,
    ) -> Scored:
        timings = job.report.timings()
        if self._for_reax:
            timings = Timings(K=timings.K or 0.0, U=timings.U or 0.0, Duo=timings.Duo)
        return Scored(
            id=job.id,
            K=opinions.get("K"),
            U=opinions.get("U"),
            Duo=Mix(model=self._name, answers=duo) if duo else None,
            timings_ms=timings,
            peak_bytes=job.report.peaks[0] or None,
            peak_reserved_bytes=job.report.peaks[1] or None,
            optimization=job.report.optimization(job.request.opt, job.patches),
            calibrated=True if self._calibration else None,
            options=answer_options(job.request) or None,
            escalated=escalated,
            warnings=reported(warnings),
        )


def prompts_of(asked: list[EncodedPrompt] | Exception) -> list[EncodedPrompt]:
    if isinstance(asked, Exception):
        raise asked
    return asked
