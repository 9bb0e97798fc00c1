"""Is the second model worth it? The paired tests, and what they say in plain words."""

from collections.abc import Mapping
from typing import Literal

import numpy as np

from ...protocol.replies import Record
from .intervals import Difference
from .metrics import Change, LabelScores
from .results import Role
from .run import Run

FEWEST_REQUESTS = 20

Worth = Literal["yes", "no", "mixed", "unclear"]
_OPENINGS: dict[Worth, str] = {
    "yes": "Yes: Duo beats K alone.",
    "no": "No: Duo is worse than K alone.",
    "mixed": "It depends: Duo beats K alone in one respect and is worse in the other.",
    "unclear": "Not shown: the difference between Duo and K alone could be chance.",
}


class Verdict(Record):
    worth_it: Worth
    text: str
    duo_less_k: Change
    duo_less_u: Change


def judge(run: Run, scores: Mapping[Role, LabelScores]) -> Verdict:
    over_k, over_u = scores["Duo"].minus(scores["K"]), scores["Duo"].minus(scores["U"])
    if len(run.cases) < FEWEST_REQUESTS:
        text = f"Too few labelled requests to tell: the test needs {FEWEST_REQUESTS}, and a few hundred are better."
        return Verdict(worth_it="unclear", text=text, duo_less_k=over_k, duo_less_u=over_u)
    if np.allclose(run.p["Duo"], run.p["K"], rtol=0, atol=1e-9):
        text = "No: Duo only repeats K. U has no share in the mix, or gives the same answers."
        return Verdict(worth_it="no", text=text, duo_less_k=over_k, duo_less_u=over_u)
    worth = _worth(over_k)
    sentences = [_OPENINGS[worth], in_words(over_k)]
    if _worth(over_u) == "no":
        sentences.append("U alone is better than Duo.")
    elif worth == "yes" and _worth(over_u) == "unclear":
        sentences.append("U alone may be as good as Duo.")
    if over_k.log_loss.sign and not over_k.accuracy.sign and not (run.origin and run.origin.calibrated):
        sentences.append("A change in log loss alone may vanish once K is calibrated; `duoscore calibrate` tests that.")
    return Verdict(worth_it=worth, text=" ".join(sentences), duo_less_k=over_k, duo_less_u=over_u)


def _worth(change: Change) -> Worth:
    gains = {change.accuracy.sign, -change.log_loss.sign} - {0}
    return "unclear" if not gains else "mixed" if len(gains) == 2 else "yes" if gains == {1} else "no"


def in_words(change: Change) -> str:
    accuracy = _clause(change.accuracy, f"{100 * abs(change.accuracy.value):.1f} points")
    return f"Accuracy is {accuracy}, and log loss is {_clause(change.log_loss, f'{abs(change.log_loss.value):.3f}')}."


def _clause(difference: Difference, size: str) -> str:
    if abs(difference.value) < 1e-9 or difference.p is None:
        return "the same" if difference.p is not None else "not tested"
    p = "p<0.001" if difference.p < 0.001 else f"p={difference.p:.3f}"
    return f"{size} {'higher' if difference.value > 0 else 'lower'} ({'' if difference.sign else 'within chance, '}{p})"
