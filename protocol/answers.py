"""Answers: from probabilities over a question's options to what a user reads, and the mix of two."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, SerializeAsAny

from .questions import Choice, Noul, Question

# Probabilities are always in the order of `Question.options`.
Probabilities = Sequence[float]
Confidence = Callable[[Probabilities], float]
# Under a calibration that was fitted with `--precision`: act on the answer, or leave it to a person.
Decision = Literal["accept", "review"]
# A cascade's threshold, unless a request or a calibration gives another.
THRESHOLD = 0.5


def omitted_if_null() -> Any:
    """A field that is null by default, and is then left out of the JSON."""
    return Field(default=None, exclude_if=lambda value: value is None)


class Chunk(BaseModel):
    """The answer for the characters of a long text from `start` up to `end`."""

    model_config = ConfigDict(frozen=True)

    start: int
    end: int
    noul: float | None = omitted_if_null()
    probabilities: dict[str, float] | None = omitted_if_null()

    @classmethod
    def of(cls, start: int, end: int, given: "Answer") -> "Chunk":
        if isinstance(given, NoulAnswer):
            return cls(start=start, end=end, noul=given.noul)
        return cls(start=start, end=end, probabilities=given.probabilities)

    def answer_to(self, question: Question) -> "Answer":
        return answer(question, list(self.probabilities.values()) if self.probabilities else [self.noul or 0])


class BaseAnswer(BaseModel):
    model_config = ConfigDict(frozen=True)

    if TYPE_CHECKING:
        # A caller knows which type of question it asked, and a type checker does not.
        def __getattr__(self, name: str) -> Any: ...


class NoulAnswer(BaseAnswer):
    type: Literal["noul"] = "noul"
    noul: float
    label_mass: float | None = omitted_if_null()
    decision: Decision | None = omitted_if_null()
    chunks: list[Chunk] | None = omitted_if_null()


class ChoiceAnswer(BaseAnswer):
    type: Literal["choice"] = "choice"
    choice: str
    confidence: float
    probabilities: dict[str, float]
    label_mass: float | None = omitted_if_null()
    decision: Decision | None = omitted_if_null()
    chunks: list[Chunk] | None = omitted_if_null()


class ScoreAnswer(BaseAnswer):
    type: Literal["score"] = "score"
    score: float
    confidence: float
    legend: dict[str, Any]
    probabilities: dict[str, float]
    label_mass: float | None = omitted_if_null()
    decision: Decision | None = omitted_if_null()
    chunks: list[Chunk] | None = omitted_if_null()


# Without `SerializeAsAny`, pydantic copies a union's member to a dict before it writes it, which takes twice as long.
Answer = SerializeAsAny[Annotated[NoulAnswer | ChoiceAnswer | ScoreAnswer, Field(discriminator="type")]]


def choice_confidence(p: Probabilities) -> float:
    """0 where all options are equally likely, 1 where one is certain."""
    n = len(p)
    return max(0.0, (n * max(p) - 1) / (n - 1))


def score_confidence(p: Probabilities) -> float:
    """1 - E[abs(level - mode)] / (the same for a uniform distribution, from its middle level)"""
    n, mode = len(p), p.index(max(p))
    return max(0.0, 1 - math.fsum(share * abs(level - mode) for level, share in enumerate(p)) / (n * n // 4 / n))


def entropy_confidence(p: Probabilities) -> float:
    """The confidence that the authors of the `knowline` and `d3` checkpoints report."""
    entropy = -math.fsum(share * math.log(share) for share in p if share > 0)
    return max(0.0, 1 - entropy / math.log(len(p)))


def largest_share(p: Probabilities) -> float:
    """The confidence that Clef's authors report."""
    return max(p)


# The formulas that a format may have in place of the usual ones.
CONFIDENCES: dict[str, Confidence] = {own.__name__: own for own in (entropy_confidence, largest_share)}


def own_confidence(p: Probabilities, reported: float, usual: Confidence) -> Confidence | None:
    """The formula of a format's own that gave the `reported` confidence; None if the `usual` one gives it too.

    Replies do not name their format, so whoever recomputes a confidence from one must tell the formula in this way.
    """
    if len(p) < 2 or abs(usual(p) - reported) < 1e-9:
        return None
    return next((own for own in CONFIDENCES.values() if abs(own(p) - reported) < 1e-9), None)


def answer(
    question: Question,
    p: Probabilities,
    *,
    confidence: Confidence | None = None,
    label_mass: float | None = None,
    ties: Callable[[list[str]], str] = lambda names: names[0],
) -> Answer:
    """The answer that `p` gives. `ties` picks among equally likely options; by default the first listed."""
    if isinstance(question, Noul):
        return NoulAnswer(noul=p[0], label_mass=label_mass)
    by_name = dict(zip(options := question.options, p, strict=True))
    confidence = confidence or (choice_confidence if isinstance(question, Choice) else score_confidence)
    sure = confidence(p) if len(p) > 1 else 1.0
    if isinstance(question, Choice):
        top = max(p)
        choice = options[p.index(top)] if p.count(top) == 1 else ties([x for x in options if by_name[x] == top])
        return ChoiceAnswer(choice=choice, confidence=sure, probabilities=by_name, label_mass=label_mass)
    return ScoreAnswer(
        score=math.fsum(level * share for level, share in enumerate(p)),
        confidence=sure,
        legend=dict(zip(question.options, question.criteria, strict=True)),
        probabilities=by_name,
        label_mass=label_mass,
    )


def probabilities(given: Answer) -> list[float]:
    """The probabilities behind an answer."""
    return [given.noul, 1 - given.noul] if isinstance(given, NoulAnswer) else list(given.probabilities.values())


def sureness(given: Answer) -> float:
    """What a cascade compares with its threshold."""
    return abs(2 * given.noul - 1) if isinstance(given, NoulAnswer) else given.confidence


def mix(
    questions: Mapping[str, Question], opinions: Sequence[Mapping[str, Answer]], weight: float = 0.5
) -> dict[str, Answer]:
    """Duo's answers, derived anew from the mean of K's and U's probabilities. `weight` is K's share."""
    mixed = {}
    for name, question in questions.items():
        shares = zip(*(probabilities(opinion[name]) for opinion in opinions), strict=True)
        mixed[name] = answer(question, [weight * k + (1 - weight) * u for k, u in shares], ties=min)
    return mixed
