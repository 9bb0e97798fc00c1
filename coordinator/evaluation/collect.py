"""From results, one at a time, to a `Run`."""

import json
import math
from array import array
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...protocol import answers
from ...protocol.answer_options import AnswerOptions
from ...protocol.answers import Answer, ChoiceAnswer, NoulAnswer
from ...protocol.provenance import Provenance
from ...protocol.question_fit import QuestionType, question_digest
from ...protocol.questions import Question
from ...protocol.tags import plain_wordings
from ..runs.store import Warned
from ..tables.rows import state_digest
from . import gold
from .origins import merged
from .results import Omissions, Result, Role
from .run import Case, Costs, Run, Wording

_STATE_CHARACTERS = 400


class Collector:
    def __init__(self, omissions: Omissions, keep_states: bool, against_k: bool) -> None:
        """With `against_k`, every answer counts as labelled. The caller compares with K's, and ignores `gold`."""
        self._omissions, self._keep_states, self._against_k = omissions, keep_states, against_k
        # The first labelled result says which models the run has, and whether it is a cascade.
        self._roles: list[Role] = []
        self._cascade = self._decided = False
        self._confidence: answers.Confidence | None = None
        self._options: AnswerOptions = {}
        self._warned, self.numbering = Warned(), gold.Numbering()
        self._cases: list[Case] = []
        self._questions: dict[tuple[str, QuestionType], int] = {}
        self._classes: dict[tuple[int, str], int] = {}
        self._wordings: dict[Wording, int] = {}
        self._ints: defaultdict[str, array[int]] = defaultdict(lambda: array("q"))
        self._floats: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))

    def __len__(self) -> int:
        return len(self._cases)

    def add(self, result: Result) -> None:
        if not (questions := result.questions()):
            return self._omissions.add(result.line, "the reply holds no answers")
        if self._against_k:
            labels, faults = dict.fromkeys(questions, 0), []
        else:
            labels, faults = gold.labels(result.gold, questions, self.numbering)
        self._omissions.add(result.line, *faults)
        if not labels:
            self._omissions.unlabelled += not faults
            return None
        if not self._cases:
            self._roles, self._cascade = result.roles(), result.escalated is not None
        if fault := self._fault(result, {name: questions[name] for name in labels}):
            return self._omissions.add(result.line, fault)
        self._options = merged(self._options, result.options) if self._cases else result.options
        self._warned.add(result.line, result.warnings)
        u, k_state, k_question = result.costs()
        self._floats["u"].append(u)
        self._floats["k_state"].append(k_state)
        for name, index in labels.items():
            self._add_label(result, name, questions[name], index)
            self._floats["k_question"].append(k_question)
        self._cases.append(self._case(result))
        return None

    def run(self, origin: Provenance | None, asked: Mapping[str, Any]) -> Run:
        """`asked` is `Manifest.questions`."""
        self.numbering.check()
        ints = {name: np.asarray(values) for name, values in self._ints.items()}
        floats = {name: np.asarray(values) for name, values in self._floats.items()}
        return Run(
            origin=origin,
            options=self._options,
            omissions=self._omissions,
            warned=self._warned,
            cases=self._cases,
            questions=list(self._questions),
            classes=list(self._classes),
            wordings=list(self._wordings),
            request=ints["request"],
            question=ints["question"],
            wording=ints["wording"],
            sizes=ints["size"],
            gold=ints["gold"],
            slot_class=ints["class"],
            p={role: floats[role] for role in self._roles},
            costs=Costs(floats["u"], floats["k_state"], floats["k_question"]),
            flipped={role: floats[f"{role} flipped"] for role in self._roles},
            escalated=ints["escalated"] > 0 if self._cascade else None,
            accepted={role: ints[f"{role} accepted"] > 0 for role in self._roles if self._decided},
            confidence=self._confidence,
            texts={question_digest(question): question for question in plain_wordings(asked).values()},
        )

    def _fault(self, result: Result, questions: dict[str, Question]) -> str | None:
        if (result.escalated is not None) != self._cascade:
            return f"it is of another kind than line {self._cases[0].line}, and only one of them is a cascade"
        for role in self._roles:
            for name, question in questions.items():
                if not (given := result.answers(role).get(name)):
                    return f"{role} has not answered {name!r}"
                p = answers.probabilities(given)
                fits = given.type == question.type and _options(given) == question.options
                if not (fits and all(0 <= share <= 1 + 1e-9 for share in p) and abs(sum(p) - 1) < 0.01):
                    return f"{role}.answers.{name}: these are not probabilities of the question's options"
        return None

    def _add_label(self, result: Result, name: str, question: Question, index: int) -> None:
        ints, classes = self._ints, self._classes
        number = self._questions.setdefault((name, question.type), len(self._questions))
        ints["request"].append(len(self._cases))
        ints["question"].append(number)
        wording = Wording(number, tuple(question.options), result.question_digests.get(name))
        ints["wording"].append(self._wordings.setdefault(wording, len(self._wordings)))
        ints["size"].append(len(question.options))
        ints["gold"].append(len(ints["class"]) + index)
        # Of a question of tags, only K's answers tell which nouls were escalated.
        ints["escalated"].append(name in (result.escalated or ()) or name in result.answers("K"))
        ints["class"].extend(classes.setdefault((number, option), len(classes)) for option in question.options)
        for role in self._roles:
            given = result.answers(role)[name]
            self._floats[role].extend(answers.probabilities(given))
            ints[f"{role} accepted"].append(given.decision == "accept")
            self._decided |= given.decision is not None
            again = result.reversed.answers(role).get(name) if result.reversed else None
            self._floats[f"{role} flipped"].append(_flipped(given, again))
            if role == "U" and not self._confidence:
                self._confidence = _own_confidence(given)

    def _case(self, result: Result) -> Case:
        if result.state is None:
            return Case(result.line, result.id, None, result.state_digest or f"line {result.line}")
        text = result.state if isinstance(result.state, str) else json.dumps(result.state, ensure_ascii=False)
        shown = text if len(text) <= _STATE_CHARACTERS else text[:_STATE_CHARACTERS] + "…"
        digest = result.state_digest or state_digest(result.state)
        return Case(result.line, result.id, shown if self._keep_states else None, digest)


def _options(given: Answer) -> list[str]:
    return ["true", "false"] if isinstance(given, NoulAnswer) else list(given.probabilities)


def _flipped(given: Answer, again: Answer | None) -> float:
    if isinstance(given, ChoiceAnswer) and isinstance(again, ChoiceAnswer) and len(given.probabilities) > 1:
        return given.choice != again.choice
    return math.nan


def _own_confidence(given: Answer) -> answers.Confidence | None:
    if isinstance(given, NoulAnswer):
        return None
    usual = answers.choice_confidence if isinstance(given, ChoiceAnswer) else answers.score_confidence
    return answers.own_confidence(answers.probabilities(given), given.confidence, usual)
