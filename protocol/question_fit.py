"""What a calibration holds for one question, and how that question is recognised."""

import json
from collections.abc import Collection, Mapping
from hashlib import sha256
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from .answers import Answer, ChoiceAnswer, NoulAnswer, omitted_if_null, probabilities

QuestionType = Literal["noul", "choice", "score"]
# Each has thresholds of its own, since the same probability is not equally reliable from all.
Answerer = Literal["K", "U", "Duo", "cascade"]
Temperature = Annotated[float, Field(ge=1e-3, le=1e3)]

MOST_BIAS = 50


class Strict(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Scaling(Strict):
    """Turns a model's probabilities into the softmax of `log(p) / temperature + bias`."""

    temperature: Temperature
    # By the option's name. Empty for no bias.
    bias: dict[str, Annotated[float, Field(ge=-MOST_BIAS, le=MOST_BIAS)]]


class QuestionFit(Strict):
    type: QuestionType
    # See `question_digest`. Null under `--match-by-id`, where any wording matches.
    digest: str | None
    # The question as it was asked, for whoever reads the file. Null if the wording varied, or was not recorded.
    wording: dict[str, Any] | None = omitted_if_null()
    K: Scaling
    U: Scaling | None = omitted_if_null()
    # By option, and for a noul by `yes` and `no`: the probability from which that answer is accepted. An option
    # without a threshold is never accepted. With one for all, the common options would hide a rare one's mistakes.
    accept: dict[Answerer, dict[str, Annotated[float, Field(ge=0, le=1)]]] = Field(default_factory=dict)

    def scaling(self, role: Literal["K", "U"]) -> Scaling | None:
        return self.K if role == "K" else self.U

    def matches(self, type: QuestionType, options: Collection[str], digest: str | None) -> bool:
        same_options = all(scaling.bias.keys() == set(options) for scaling in (self.K, self.U) if scaling)
        return type == self.type and same_options and self.digest in (None, digest)

    def accepts(self, answerer: Answerer, given: Answer) -> bool:
        p = probabilities(given)
        if isinstance(given, NoulAnswer):
            option = "yes" if given.noul >= 0.5 else "no"
        else:
            option = given.choice if isinstance(given, ChoiceAnswer) else str(p.index(max(p)))
        threshold = self.accept.get(answerer, {}).get(option)
        return threshold is not None and max(p) >= threshold


def question_digest(question: Mapping[str, Any]) -> str:
    """A digest of all that a model reads of a question, including the order of its options."""
    asked = [question.get(name) for name in ("type", "instructions", "criteria")]
    return sha256(json.dumps(asked).encode()).hexdigest()[:16]


def mismatch_warning(name: str) -> str:
    return (
        f"question {name!r} is not the one that was calibrated under this id: its text or options differ. "
        "It does not get that question's fit, and is never accepted; calibrate again"
    )
