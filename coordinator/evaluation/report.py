"""The report: one HTML page with no script, and nothing to fetch."""

from dataclasses import dataclass
from pathlib import Path

import jinja2
import numpy as np

from . import charts, words
from .metrics import Marks
from .results import Role
from .run import TYPES, Case, Run
from .summary import Evaluation, marks_of

_MOST_DISAGREEMENTS = 20


@dataclass(frozen=True)
class Pick:
    option: str
    probability: float
    right: bool


@dataclass(frozen=True)
class Disagreement:
    """`distance` is the probability that would have to move for K and U to agree."""

    case: Case
    question: str
    gold: str
    distance: float
    picks: dict[Role, Pick]


def render(run: Run, evaluation: Evaluation, name: str) -> str:
    marks = marks_of(run)
    # Escaping is what keeps a state, an id or an option's name as text.
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    by_type: dict[str, dict[Role, Marks]] = {
        TYPES[index]: {role: each.at(np.flatnonzero(run.types == index)) for role, each in marks.items()}
        for index in np.unique(run.types).tolist()
    }
    return environment.get_template("report.html").render(
        name=name,
        evaluation=evaluation,
        words=words,
        reliability=charts.reliability(marks),
        reliability_by_type={type: charts.reliability(each) for type, each in by_type.items()},
        coverage=charts.coverage(marks),
        cascade=charts.cascade(evaluation),
        disagreements=disagreements(run) if run.paired else [],
    )


def disagreements(run: Run) -> list[Disagreement]:
    """The requests on which K and U are furthest apart, each with the labelled question that parts them most."""
    distances = np.add.reduceat(np.abs(run.p["K"] - run.p["U"]), run.starts) / 2
    order = np.argsort(-distances, kind="stable")
    _, firsts = np.unique(run.request[order], return_index=True)
    picks = {role: run.picks(role) for role in run.p}

    def pick(role: Role, label: int) -> Pick:
        slot = int(picks[role][label])
        return Pick(run.option(slot), float(run.p[role][slot]), bool(slot == run.gold[label]))

    return [
        Disagreement(
            case=run.cases[run.request[label]],
            question=run.questions[run.question[label]][0],
            gold=run.option(int(run.gold[label])),
            distance=float(distances[label]),
            picks={role: pick(role, label) for role in run.p},
        )
        for label in order[np.sort(firsts)[:_MOST_DISAGREEMENTS]].tolist()
    ]
