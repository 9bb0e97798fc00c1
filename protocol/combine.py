"""From each model's own answers to those of a reply: calibrate, mix or cascade, and decide.

The worker does this for what it has just computed, and a run for the answers that it finds in its store.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Literal

from .answer_options import answer_options
from .answers import THRESHOLD, Answer, Chunk, Confidence, mix, sureness
from .calibration import Calibration
from .question_fit import Answerer
from .requests import QuestionRequest
from .tags import AnyAnswer, folded

Role = Literal["K", "U"]
# By question id.
Answers = dict[str, Answer]
# With the nouls of each tags question joined.
FinalAnswers = dict[str, AnyAnswer]


class Combiner:
    def __init__(
        self, request: QuestionRequest, calibration: Calibration | None, confidences: Mapping[Role, Confidence | None]
    ) -> None:
        """Refuses a request whose options are not the calibration's. `confidences` are those of the models' formats."""
        self._request, self._calibration, self._confidences = request, calibration, confidences
        if calibration:
            calibration.check_options(answer_options(request))
        self._fits, self._warnings = calibration.fits(request.questions) if calibration else ({}, [])

    def unsure(self, drafted: Answers) -> list[str]:
        """The questions that a cascade passes on to K, given U's uncalibrated answers."""
        fitted = self._calibration and self._calibration.threshold
        threshold = next(each for each in (self._request.threshold, fitted, THRESHOLD) if each is not None)
        # A certified threshold says nothing of a question that its sample lacked.
        is_certified = self._calibration and self._calibration.agreement and self._request.threshold is None
        return [
            name
            for name, given in self._calibrated("U", drafted).items()
            if sureness(given) < threshold or (is_certified and name not in self._fits)
        ]

    def final(self, kind: str, uncalibrated: Mapping[Role, Answers]) -> tuple[dict[str, FinalAnswers], list[str]]:
        """The answers of K, U and Duo, where the kind has them, and the calibration's warnings.

        In a cascade, K has answered the questions that U was unsure of, or all of them if U failed.
        """
        answers, warnings = self._combined(kind, uncalibrated)
        if self._request.chunk_tokens:
            answers = self._with_chunks(kind, uncalibrated, answers)
        return {name: folded(self._request.questions, own) for name, own in answers.items()}, warnings

    def _with_chunks(self, kind: str, raw: Mapping[Role, Answers], whole: dict[str, Answers]) -> dict[str, Answers]:
        """Each chunk's answers are calibrated and mixed as those of the whole text are."""
        questions, chunks = self._request.questions, defaultdict[tuple[str, str], list[Chunk]](list)
        for number, span in enumerate(next(given.chunks or [] for own in raw.values() for given in own.values())):
            of_chunk: dict[Role, Answers] = {
                role: {id: given.chunks[number].answer_to(questions[id]) for id, given in own.items() if given.chunks}
                for role, own in raw.items()
            }
            for name, own in self._combined(kind, of_chunk)[0].items():
                for id, given in own.items():
                    chunks[name, id].append(Chunk.of(span.start, span.end, given))
        return {
            name: {id: given.model_copy(update={"chunks": chunks[name, id]}) for id, given in own.items()}
            for name, own in whole.items()
        }

    def _combined(self, kind: str, uncalibrated: Mapping[Role, Answers]) -> tuple[dict[str, Answers], list[str]]:
        answers: dict[str, Answers] = {role: self._calibrated(role, given) for role, given in uncalibrated.items()}
        if kind == "cascade" and "U" in answers:
            return self._cascade(answers["U"], answers.get("K", {}))
        if len(answers) == 2:
            weight = self._calibration.weight if self._calibration else 0.5
            answers["Duo"] = self._decided("Duo", mix(self._request.questions, [answers["K"], answers["U"]], weight))
        elif kind not in ("single_k", "single_u"):
            answers["Duo"] = answers["K"]
        return answers, self._warnings

    def _cascade(self, drafted: Answers, checked: Answers) -> tuple[dict[str, Answers], list[str]]:
        calibration, duo, warnings = self._calibration, drafted | checked, self._warnings
        if calibration and calibration.decides and self._request.threshold not in (None, calibration.threshold):
            warnings = [*warnings, "_threshold is not the calibration's, so no answer is accepted; leave it out"]
            duo = calibration.decided("cascade", duo, {})
        else:
            duo = self._decided("cascade", duo)
        return {"U": drafted, "Duo": duo} | ({"K": {name: duo[name] for name in checked}} if checked else {}), warnings

    def _calibrated(self, role: Role, answers: Answers) -> Answers:
        if not (calibration := self._calibration):
            return answers
        questions, confidence = self._request.questions, self._confidences[role]
        scaled = {
            name: calibration.apply(role, questions[name], given, confidence, self._fits.get(name))
            for name, given in answers.items()
        }
        return self._decided(role, scaled)

    def _decided(self, answerer: Answerer, answers: Answers) -> Answers:
        return self._calibration.decided(answerer, answers, self._fits) if self._calibration else answers
