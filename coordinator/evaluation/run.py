"""The labelled questions of a run, and each model's probabilities for them, as flat arrays."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ...protocol.answer_options import AnswerOptions
from ...protocol.answers import Confidence
from ...protocol.calibration import Calibration
from ...protocol.provenance import Provenance
from ...protocol.question_fit import QuestionFit, QuestionType
from ..runs.store import Warned
from .results import Omissions, Role

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]

TYPES: tuple[QuestionType, ...] = ("noul", "choice", "score")
# Where every request has questions of its own, a table by question would be as long as the file.
MOST_QUESTIONS = 1024


@dataclass(frozen=True, slots=True)
class Case:
    """A request. `state` is its beginning, where a report will show it, and `digest` tells equal states."""

    line: int
    id: Any
    state: str | None
    digest: str


class Wording(NamedTuple):
    """One way in which a question's id was asked. `digest` is null in results that do not record it."""

    question: int
    options: tuple[str, ...]
    digest: str | None


@dataclass(frozen=True)
class Costs:
    """Milliseconds: U's and K's on the state `[requests]`, and K's on one question `[labels]`."""

    u: Floats
    k_state: Floats
    k_question: Floats


@dataclass(frozen=True)
class Run:
    """A label is one question of one request with its gold. A slot is one option of one label.

    Slots lie label after label without padding, so one choice of 255 options does not widen a million nouls.
    """

    origin: Provenance | None
    # Of the labelled replies. An option in which they differ is `MIXED`.
    options: AnswerOptions
    omissions: Omissions
    warned: Warned
    cases: list[Case]
    questions: list[tuple[str, QuestionType]]
    # The index in `questions`, and the option's name.
    classes: list[tuple[int, str]]
    wordings: list[Wording]
    # `[labels]`: indices in `cases`, `questions` and `wordings`, the number of options, and the right slot.
    request: Ints
    question: Ints
    wording: Ints
    sizes: Ints
    gold: Ints
    # `[slots]`: the index in `classes`, and each model's probability.
    slot_class: Ints
    p: dict[Role, Floats]
    costs: Costs
    # `[labels]`: 1 where reversing the options changed the answer, and NaN where that was not tried.
    flipped: dict[Role, Floats]
    # `[labels]`, where the replies are a cascade's.
    escalated: Flags | None
    # `[labels]`, where the answers carry decisions.
    accepted: dict[Role, Flags]
    # The formula of U's confidence, if its format has one of its own.
    confidence: Confidence | None
    # The questions as they were asked, by their digests, as far as the results hold them.
    texts: dict[str, dict[str, Any]] = field(default_factory=dict)

    @cached_property
    def starts(self) -> Ints:
        return np.cumsum(self.sizes) - self.sizes

    @cached_property
    def types(self) -> Ints:
        """`[labels]`: the index in `TYPES`."""
        return np.array([TYPES.index(type) for _, type in self.questions])[self.question]

    @cached_property
    def members(self) -> list[Ints]:
        """The labels of each question."""
        return grouped(self.question)

    @cached_property
    def states(self) -> Ints:
        """`[requests]`: a number that requests with equal states share."""
        numbers: dict[str, int] = {}
        return np.array([numbers.setdefault(case.digest, len(numbers)) for case in self.cases])

    @property
    def final(self) -> Role:
        """The role whose answers a user acts on."""
        return list(self.p)[-1]

    @property
    def paired(self) -> bool:
        """Whether both models have answered everything."""
        return len(self.p) == 3

    @cached_property
    def picks(self) -> dict[Role, Ints]:
        """`[labels]`: the likeliest slot, with ties broken as in a reply."""
        return {role: self._picks(role) for role in self.p}

    def _picks(self, role: Role) -> Ints:
        p = self.p[role]
        is_top = p == np.repeat(np.maximum.reduceat(p, self.starts), self.sizes)
        picks = np.minimum.reduceat(np.where(is_top, np.arange(len(p)), len(p)), self.starts)
        if role == "Duo" and self.paired:
            tied = (np.add.reduceat(is_top, self.starts) > 1) & (self.types == TYPES.index("choice"))
            for label in np.flatnonzero(tied):
                picks[label] = min((slot for slot in self.slots(label) if is_top[slot]), key=self.option)
        return picks

    def slots(self, label: int | np.integer) -> range:
        return range(self.starts[label], self.starts[label] + self.sizes[label])

    def option(self, slot: int | np.integer) -> str:
        return self.classes[self.slot_class[slot]][1]

    def answer_name(self, index: int | np.integer) -> str:
        """What a threshold calls one of `classes`: its option's name, or a noul's `yes` or `no`."""
        question, option = self.classes[index]
        return {"true": "yes", "false": "no"}[option] if self.questions[question][1] == "noul" else option

    def text(self, labels: Ints) -> dict[str, Any] | None:
        """The question that these labels answer, if all have the same wording and it was recorded."""
        first, *others = np.unique(self.wording[labels])
        return None if others else self.texts.get(self.wordings[first].digest or "")

    def fits(self, calibration: Calibration) -> list[QuestionFit | None]:
        """For each wording, what the calibration does to it."""
        return [calibration.fit_of(*self.questions[x.question], x.options, x.digest) for x in self.wordings]

    def calibrated(self, calibration: Calibration) -> Self:
        """The run as a worker with that calibration would have answered it."""
        fits = self.fits(calibration)
        # Only a question's own fit has biases and thresholds, and a question has at most one such fit.
        own = {wording.question: fit for wording, fit in zip(self.wordings, fits, strict=True) if fit and fit.K.bias}
        has_own = np.array([bool(fit and fit.K.bias) for fit in fits])[self.wording]

        def tempered(role: Literal["K", "U"]) -> Floats:
            temperatures = np.array([x.temperature if (x := fit and fit.scaling(role)) else 1 for fit in fits])
            bias = {question: x.bias for question, fit in own.items() if (x := fit.scaling(role))}
            biases = np.array([bias.get(question, {}).get(option, 0) for question, option in self.classes])
            slot_biases = biases[self.slot_class] * np.repeat(has_own, self.sizes)
            return np.exp(log_tempered(self.p[role], self.sizes, temperatures[self.wording], slot_biases))

        def accepted(role: Role) -> Flags:
            accept = {question: fit.accept.get(role, {}) for question, fit in own.items()}
            thresholds = [
                accept.get(question, {}).get(self.answer_name(index), np.inf)
                for index, (question, _) in enumerate(self.classes)
            ]
            picks = run.picks[role]
            return has_own & (p[role][picks] >= np.array(thresholds)[self.slot_class[picks]])

        p: dict[Role, Floats] = {role: tempered(role) for role in self.p if role != "Duo"}
        if self.paired:
            p["Duo"] = calibration.weight * p["K"] + (1 - calibration.weight) * p["U"]
        update = {"calibrated": True, "threshold": calibration.threshold}
        # A temperature keeps each model's order of options. A bias does not, and nor does the mix.
        flipped: dict[Role, Floats] = {role: x for role, x in self.flipped.items() if role != "Duo" and not own}
        run = replace(self, origin=self.origin and self.origin.model_copy(update=update), p=p, flipped=flipped)
        return replace(run, accepted={role: accepted(role) for role in p if calibration.decides})


def grouped(index: Ints) -> list[Ints]:
    """The places in `index` that hold 0, those that hold 1, and so on."""
    return np.split(np.argsort(index, kind="stable"), np.cumsum(np.bincount(index))[:-1])


def log_tempered(p: Floats, sizes: Ints, temperatures: Floats, biases: Floats | float = 0) -> Floats:
    """`[slots]`: the log-softmax of `log(p) / temperature + bias` within each label."""
    starts = np.cumsum(sizes) - sizes
    with np.errstate(divide="ignore"):
        scores = np.log(p) / np.repeat(temperatures, sizes) + biases
    scores -= np.repeat(np.maximum.reduceat(scores, starts), sizes)
    return scores - np.repeat(np.log(np.add.reduceat(np.exp(scores), starts)), sizes)
