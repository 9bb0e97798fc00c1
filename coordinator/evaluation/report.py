"""The report: one HTML page with no script, and nothing to fetch."""

from dataclasses import dataclass
from pathlib import Path

import jinja2
import numpy as np

from . import charts, words
from .cascade import Cascade
from .metrics import LabelScores
from .results import Role
from .run import Case, Floats, Ints, Run
from .summary import Evaluation, QuestionGroup, cascade_figures, listed_questions, marks_of

_MOST_EXAMPLES, _FEWEST_MISTAKES = 20, 5
# Questions with a section of their own. Each of the others has only its row.
_MOST_SECTIONS = 100


@dataclass(frozen=True)
class Pick:
    option: str
    probability: float
    right: bool


@dataclass(frozen=True)
class Example:
    """One label, with each model's answer."""

    case: Case
    question: str
    gold: str
    picks: dict[Role, Pick]


@dataclass(frozen=True)
class Section:
    """Everything on one question. No chart mixes questions, whose probabilities need not mean the same."""

    group: QuestionGroup
    reliability: charts.Chart
    coverage: charts.Chart
    cascade: charts.Chart | None
    mistakes: list[Example]


def render(run: Run, evaluation: Evaluation, name: str) -> str:
    # Escaping is what keeps a state, an id or an option's name as text.
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    picks: dict[Role, Ints] = {role: run.picks(role) for role in run.p}
    distances = np.add.reduceat(np.abs(run.p["K"] - run.p["U"]), run.starts) / 2 if run.paired else np.zeros(0)
    apart = _furthest_apart(run, distances) if run.paired else []
    return environment.get_template("report.html").render(
        name=name,
        evaluation=evaluation,
        words=words,
        final=run.final,
        sections=_sections(run, evaluation, picks),
        disagreements=[_example(run, picks, label) for label in apart],
        distances=distances[apart].tolist(),
    )


def _sections(run: Run, evaluation: Evaluation, picks: dict[Role, Ints]) -> dict[int, Section]:
    """By the question's place in `evaluation.by_question`."""
    marks, cascade = marks_of(run), Cascade(run) if run.paired else None
    detailed, sections = listed_questions(run, _MOST_SECTIONS), {}
    for place, (index, group) in enumerate(zip(listed_questions(run), evaluation.by_question, strict=True)):
        if index not in detailed:
            continue
        labels = run.members[index]
        own: dict[Role, LabelScores] = {role: each.at(labels) for role, each in marks.items()}
        figures = cascade and cascade_figures(run, cascade.among(labels) if len(run.questions) > 1 else cascade)
        surest_first = np.argsort(-own[run.final].confidence, kind="stable")
        wrong = labels[surest_first[own[run.final].correct[surest_first] == 0]]
        most = max(_FEWEST_MISTAKES, _MOST_EXAMPLES // len(detailed))
        sections[place] = Section(
            group=group,
            reliability=charts.reliability(own),
            coverage=charts.coverage(own),
            cascade=figures and charts.cascade(figures, group.models["K"].accuracy.value),
            mistakes=[_example(run, picks, label) for label in wrong[:most].tolist()],
        )
    return sections


def _furthest_apart(run: Run, distances: Floats) -> list[int]:
    """The labels on which K and U disagree most, at most one from each request.

    A distance is the probability that would have to move for the two to agree.
    """
    order = np.argsort(-distances, kind="stable")
    _, firsts = np.unique(run.request[order], return_index=True)
    return order[np.sort(firsts)[:_MOST_EXAMPLES]].tolist()


def _example(run: Run, picks: dict[Role, Ints], label: int) -> Example:
    name, type = run.questions[run.question[label]]

    def pick(role: Role) -> Pick:
        slot = int(picks[role][label])
        return Pick(words.option(type, run.option(slot)), float(run.p[role][slot]), bool(slot == run.gold[label]))

    gold = words.option(type, run.option(run.gold[label]))
    return Example(run.cases[run.request[label]], name, gold, {role: pick(role) for role in run.p})
