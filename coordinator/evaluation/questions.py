"""The figures that only a single question has. They are defined as in scikit-learn and scipy."""

import math
from collections import Counter
from typing import Literal

import numpy as np
from scipy.special import ndtri
from scipy.stats import rankdata

from ...protocol.replies import Record
from . import intervals
from .intervals import Difference, Estimate
from .metrics import LabelScores
from .results import Role
from .run import Flags, Floats, Ints, Run, grouped
from .thresholds import Accepted, true_yeses

_Z = float(ndtri(0.975))

Standing = Literal["better", "unclear", "no better"]


class YesFigures(Record):
    """A noul's figures for the answer yes. One that these labels leave undefined is null."""

    precision: Estimate | None
    recall: Estimate | None
    f1: Estimate | None
    auc: Estimate | None


class ClassRecall(Record):
    option: str
    labels: int
    recall: Estimate


class Confusion(Record):
    gold: str
    picked: str
    labels: int


class Details(Record):
    """One model on one question. A field that does not apply to the question's type is null or empty."""

    # Accuracy minus that of always giving the commonest label.
    over_commonest: Difference
    standing: Standing
    yes: YesFigures | None
    # The options that are ever right, lowest recall first.
    classes: list[ClassRecall]
    # Commonest first.
    confusions: list[Confusion]
    # Spearman's, between a score's expected level and its label.
    rank_correlation: Estimate | None
    # Where the answers carry decisions: for each option that is ever the answer.
    accepted: dict[str, Accepted]


def commonest_class(scores: LabelScores) -> int:
    classes, counts = np.unique(scores.gold_class, return_counts=True)
    return int(classes[counts.argmax()])


def details(run: Run, role: Role, labels: Ints, scores: LabelScores) -> Details:
    """`labels` are those of one question, and `scores` are the model's on them."""
    type = run.questions[run.question[labels[0]]][1]
    over = intervals.difference(scores.correct - (scores.gold_class == commonest_class(scores)), scores.request)
    # A label's gold as an index among its options: 0 for yes, and for a score the level.
    gold = (run.gold[labels] - run.starts[labels]).astype(float)
    picked = np.unique(scores.picked_class).tolist() if role in run.accepted else []
    return Details(
        over_commonest=over,
        standing="no better" if over.value < 1e-12 else "better" if over.sign > 0 else "unclear",
        yes=_yes_figures(run.p[role][run.starts[labels]], gold == 0, scores) if type == "noul" else None,
        classes=[] if type == "noul" else _recalls(run, scores),
        confusions=[] if type == "noul" else _confusions(run, scores),
        rank_correlation=spearman(_expected_levels(run, role, labels), gold) if type == "score" else None,
        accepted={
            run.answer_name(option): Accepted.of(
                scores, run.accepted[role][labels] & (scores.picked_class == option), true_yeses(run, labels, option)
            )
            for option in picked
        },
    )


def _yes_figures(p: Floats, is_yes: Flags, scores: LabelScores) -> YesFigures:
    said_yes = is_yes == (scores.correct > 0)
    precision, recall = (
        intervals.share(scores.correct[among], scores.request[among]) if among.any() else None
        for among in (said_yes, is_yes)
    )
    counts = np.stack([2 * (said_yes & is_yes), said_yes.astype(int) + is_yes], axis=1).astype(float)
    f1 = intervals.jackknife(lambda sums: sums[..., 0] / np.maximum(sums[..., 1], 1), counts) if counts.any() else None
    return YesFigures(precision=precision, recall=recall, f1=f1, auc=auc(p, is_yes))


def auc(p: Floats, is_yes: Flags) -> Estimate | None:
    """The area under the ROC curve, with DeLong's interval."""
    if is_yes.all() or not is_yes.any():
        return None
    ranks = rankdata(p)
    # For each label, the share of the other side's labels that rank below it.
    yes, no = ((ranks[side] - rankdata(p[side])) / (~side).sum() for side in (is_yes, ~is_yes))
    value = float(yes.mean())
    if min(len(yes), len(no)) < 2 or not (reach := _Z * math.sqrt(sum(x.var(ddof=1) / len(x) for x in (yes, no)))):
        return Estimate(value=value)
    return Estimate(value=value, low=max(0, value - reach), high=min(1, value + reach))


def spearman(a: Floats, b: Floats) -> Estimate | None:
    """With Bonett and Wright's interval."""
    if not (np.ptp(a) and np.ptp(b)):
        return None
    value = float(np.corrcoef(rankdata(a), rankdata(b))[0, 1])
    if len(a) < 4 or abs(value) > 1 - 1e-12:
        return Estimate(value=value)
    middle, reach = math.atanh(value), _Z * math.sqrt((1 + value**2 / 2) / (len(a) - 3))
    return Estimate(value=value, low=math.tanh(middle - reach), high=math.tanh(middle + reach))


def _expected_levels(run: Run, role: Role, labels: Ints) -> Floats:
    sizes = run.sizes[labels]
    starts = np.cumsum(sizes) - sizes
    level = np.arange(sizes.sum()) - np.repeat(starts, sizes)
    return np.add.reduceat(level * run.p[role][np.repeat(run.starts[labels], sizes) + level], starts)


def _recalls(run: Run, scores: LabelScores) -> list[ClassRecall]:
    classes, index = np.unique(scores.gold_class, return_inverse=True)
    recalls = [
        ClassRecall(
            option=run.classes[gold][1], labels=len(at), recall=intervals.share(scores.correct[at], scores.request[at])
        )
        for gold, at in zip(classes.tolist(), grouped(index), strict=True)
    ]
    return sorted(recalls, key=lambda each: (each.recall.value, -each.labels))


def _confusions(run: Run, scores: LabelScores) -> list[Confusion]:
    wrong = scores.correct == 0
    pairs = Counter(zip(scores.gold_class[wrong].tolist(), scores.picked_class[wrong].tolist(), strict=True))
    return [
        Confusion(gold=run.classes[gold][1], picked=run.classes[picked][1], labels=count)
        for (gold, picked), count in pairs.most_common()
    ]
