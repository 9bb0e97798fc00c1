"""The file that `duoscore calibrate` writes, and what it does to a model's answers."""

import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, ValidationError, model_validator
from pydantic_core import from_json

from . import migrate
from .answer_options import AnswerOptions, differences
from .answers import Answer, Confidence, Probabilities, answer, probabilities
from .errors import InvalidRequest, StartupError
from .provenance import ModelProvenance
from .question_fit import Answerer, QuestionFit, QuestionType, Strict, Temperature, mismatch_warning, question_digest
from .questions import Question

_MOST_BYTES = 2**26


class Tempered(ModelProvenance):
    """The temperatures serve questions without a fit of their own. A type that is not listed is left as it is."""

    temperatures: dict[QuestionType, Temperature]


class Calibration(Strict):
    version: Literal[1, 2]
    K: Tempered
    U: Tempered | None = None
    # K's share in the mix.
    weight: float = Field(default=0.5, ge=0, le=1)
    # A cascade escalates the questions on which U, once calibrated, is less sure than this.
    threshold: float | None = Field(default=None, ge=0)
    # Those of the requests that it was fitted on. Other requests must have the same, but for those in `unchecked`.
    options: AnswerOptions = Field(default_factory=dict)
    unchecked: tuple[str, ...] = ()
    # The precision that the questions' thresholds were fitted for. If it is null, answers carry no decision.
    precision: float | None = Field(default=None, gt=0, lt=1)
    # By id.
    questions: dict[str, QuestionFit] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check_version(self) -> Self:
        if self.version == 1 and (self.precision or self.questions):
            raise ValueError("`precision` and `questions` need version 2")
        return self

    @classmethod
    def load(cls, path: str) -> Self:
        try:
            with Path(path).expanduser().open("rb") as file:
                text = file.read(_MOST_BYTES)
        except OSError as error:
            raise StartupError(f"--calibration: cannot read {path}: {error.strerror}") from None
        try:
            return cls.model_validate(migrate.calibration(from_json(text.removeprefix(b"\xef\xbb\xbf"))))
        except ValidationError as error:
            faults = error.errors()
        except ValueError as error:
            raise StartupError(
                f"--calibration: {path} is not a file that `duoscore calibrate` wrote ({error})"
            ) from None
        for fault in faults:
            if fault["loc"] == ("version",) and fault["type"] == "literal_error":
                raise StartupError(
                    f"--calibration: {path} has version {fault['input']!r}, and this duoscore reads 1 and 2"
                )
        cause = ": ".join(filter(None, [".".join(map(str, faults[0]["loc"])), faults[0]["msg"]]))
        raise StartupError(f"--calibration: {path} is not a file that `duoscore calibrate` wrote ({cause})")

    def check_models(self, k: ModelProvenance, u: ModelProvenance | None) -> None:
        """Refuses other models, formats or settings. A pair's file also serves its target alone."""
        _check("K", self.K, k)
        if u and not self.U:
            raise StartupError(f"--calibration is for {self.K.name} alone; calibrate again with {u.name} as well")
        if u and self.U:
            _check("U", self.U, u)

    def check_options(self, options: AnswerOptions) -> None:
        """Raises `InvalidRequest` for options that change answers and are not those of the fit."""
        if changed := differences(self.options, options, self.unchecked):
            raise InvalidRequest(
                f"the calibration was fitted with other options: {changed}; "
                "use the options of the fit, or run `duoscore calibrate` with these"
            )

    def temperature(self, role: Literal["K", "U"], type: QuestionType) -> float:
        model = self.K if role == "K" else self.U
        return model.temperatures.get(type, 1.0) if model else 1.0

    def fits(self, questions: Mapping[str, Question]) -> tuple[dict[str, QuestionFit], list[str]]:
        """The fits of a request's questions, and a warning for each that shares only its id with a fitted one."""
        found, warnings = {}, []
        for name, question in questions.items():
            if fit := self.questions.get(name):
                if fit.matches(question.type, question.options, question_digest(vars(question))):
                    found[name] = fit
                else:
                    warnings.append(mismatch_warning(name))
        return found, warnings

    def apply(
        self,
        role: Literal["K", "U"],
        question: Question,
        given: Answer,
        confidence: Confidence | None,
        fit: QuestionFit | None = None,
    ) -> Answer:
        """`given` under the question's own fit, or else at its type's temperature. `confidence` is the format's."""
        if scaling := fit and fit.scaling(role):
            p = temper(probabilities(given), scaling.temperature, [scaling.bias[name] for name in question.options])
        elif (temperature := self.temperature(role, question.type)) != 1:
            p = temper(probabilities(given), temperature)
        else:
            return given
        return answer(question, p, confidence=confidence, label_mass=given.label_mass)

    def decided(
        self, answerer: Answerer, answers: dict[str, Answer], fits: Mapping[str, QuestionFit]
    ) -> dict[str, Answer]:
        """Calibrated answers with their decisions, if this calibration makes any."""
        if self.precision is None:
            return answers
        accepted = {name for name, given in answers.items() if name in fits and fits[name].accepts(answerer, given)}
        return {
            name: given.model_copy(update={"decision": "accept" if name in accepted else "review"})
            for name, given in answers.items()
        }


def temper(p: Probabilities, temperature: float, bias: Sequence[float] = ()) -> list[float]:
    """The softmax of `log(p) / temperature + bias`."""
    top = max(p)
    weights = [(share / top) ** (1 / temperature) for share in p]
    if bias:
        weights = [weight * math.exp(shift) for weight, shift in zip(weights, bias, strict=True)]
    total = math.fsum(weights)
    return [weight / total for weight in weights]


def _check(role: str, fitted: ModelProvenance, running: ModelProvenance) -> None:
    changed = fitted.differences(running)
    # A scheme moves probabilities far less than a temperature does, so the file is still better than none.
    other_scheme = changed.pop("scheme", None)
    if changed.keys() & {"weights", "name"}:
        if fitted.has_place_of(running):
            raise StartupError(
                f"--calibration: the weights of {running.name} have changed since the fit; calibrate again"
            )
        raise StartupError(f"--calibration is for {fitted.name} as {role}, not for {running.name}; calibrate again")
    if "format" in changed:
        raise StartupError(
            f"--calibration is for {role} in the {fitted.format} format, not {running.format}; calibrate again"
        )
    if changed:
        raise StartupError(f"--calibration is for {role} with another {'; '.join(changed.values())}; calibrate again")
    if other_scheme:
        logging.warning("--calibration was fitted with %s in %s, not %s", role, fitted.scheme, running.scheme)
