"""The file that `duoscore calibrate` writes, and what it does to a model's answers."""

import logging
import math
import shlex
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, ValidationError
from pydantic_core import from_json

from . import migrate
from .answer_options import AnswerOptions, differences
from .answers import Answer, Confidence, Probabilities, answer, omitted_if_null, probabilities
from .errors import InvalidRequest, StartupError
from .provenance import ModelProvenance, other_state
from .question_fit import (
    Answerer,
    QuestionFit,
    QuestionType,
    Scaling,
    Strict,
    Temperature,
    mismatch_warning,
    question_digest,
)
from .questions import Question

_MOST_BYTES = 2**26


class Tempered(ModelProvenance):
    """The temperatures serve the questions in `Calibration.tempered`. A type that is not listed is left as it is."""

    temperatures: dict[QuestionType, Temperature]


class Calibration(Strict):
    version: Literal[3] = 3
    K: Tempered
    U: Tempered | None = None
    # K's share in the mix.
    weight: float = Field(default=0.5, ge=0, le=1)
    # A cascade escalates the questions on which U, once calibrated, is less sure than this.
    threshold: float | None = Field(default=None, ge=0)
    # If it is set, the threshold was certified for this agreement with K, and K answers any question not in `tempered`.
    agreement: float | None = omitted_if_null()
    # Those of the requests that it was fitted on. Other requests must have the same, but for those in `unchecked`.
    options: AnswerOptions = Field(default_factory=dict)
    unchecked: tuple[str, ...] = ()
    # As in `Provenance`. Empty if the labelled rows were whole requests, or did not record them.
    state_columns: tuple[str, ...] = ()
    state_keys: tuple[str, ...] = ()
    # What the questions' thresholds were fitted for. If both are null, answers carry no decision.
    precision: float | None = Field(default=None, gt=0, lt=1)
    recall: float | None = Field(default=None, gt=0, lt=1)
    # By id.
    questions: dict[str, QuestionFit] = Field(default_factory=dict)
    # The labelled questions without a fit of their own, which get their type's temperature: from an id to its digest,
    # or to null for any wording. If the whole field is null, every question without a fit gets that temperature.
    tempered: dict[str, str | None] | None = Field(default_factory=dict)

    @property
    def decides(self) -> bool:
        return bool(self.precision or self.recall)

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
                    f"--calibration: {path} has version {fault['input']!r}, and this duoscore reads 1 to 3"
                )
        cause = ": ".join(filter(None, [".".join(map(str, faults[0]["loc"])), faults[0]["msg"]]))
        raise StartupError(f"--calibration: {path} is not a file that `duoscore calibrate` wrote ({cause})")

    def check_state(self, read: Any) -> None:
        """Refuses a table's row, or a run, whose state has other columns than at the fit, or spells them otherwise."""
        if changed := other_state(self, read):
            fitted, here = (", ".join(map(repr, names)) for names in changed)
            flags = " ".join(f"--state {shlex.quote(name)}" for name in self.state_keys or self.state_columns)
            raise StartupError(
                f"--calibration was fitted on a state of {fitted}, and here the state is {here}; "
                f"pass {flags}, rename the columns, or calibrate again"
            )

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

    def fit_of(self, name: str, type: QuestionType, options: Collection[str], digest: str | None) -> QuestionFit | None:
        """A question's own fit, or else its type's temperature as a fit. None if the question is left as it is."""
        if (own := self.questions.get(name)) and own.matches(type, options, digest):
            return own
        if self.tempered is not None and self.tempered.get(name, "") not in (None, digest):
            return None
        k, u = (model and Scaling(temperature=model.temperatures.get(type, 1), bias={}) for model in (self.K, self.U))
        return k and QuestionFit(type=type, digest=None, K=k, U=u)

    def fits(self, questions: Mapping[str, Question]) -> tuple[dict[str, QuestionFit], list[str]]:
        """The fits of a request's questions, and a warning for each that shares only its id with a fitted one."""
        found, warnings = {}, []
        for name, question in questions.items():
            if fit := self.fit_of(name, question.type, question.options, question_digest(vars(question))):
                found[name] = fit
            if fit is not self.questions.get(name, fit):
                warnings.append(mismatch_warning(name))
        return found, warnings

    def apply(
        self,
        role: Literal["K", "U"],
        question: Question,
        given: Answer,
        confidence: Confidence | None,
        fit: QuestionFit | None,
    ) -> Answer:
        """`given` under the question's fit from `fits`. `confidence` is the formula of the model's format."""
        if not (scaling := fit and fit.scaling(role)) or (scaling.temperature == 1 and not scaling.bias):
            return given
        p = temper(probabilities(given), scaling.temperature, [scaling.bias.get(name, 0) for name in question.options])
        return answer(question, p, confidence=confidence, label_mass=given.label_mass)

    def decided(
        self, answerer: Answerer, answers: dict[str, Answer], fits: Mapping[str, QuestionFit]
    ) -> dict[str, Answer]:
        """Calibrated answers with their decisions, if this calibration makes any."""
        if not self.decides:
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
