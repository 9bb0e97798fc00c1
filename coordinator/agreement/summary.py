"""What `--agreement` tells its user at the end."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from ...protocol.questions import Question
from .certify import RISK, Flags
from .shortcut import Outcome

LOPSIDED = "its commonest answer alone would meet --agreement, so the guarantee would say nothing"


def summary(
    questions: Mapping[str, Question],
    outcomes: Sequence[Outcome],
    cheap: Flags,
    agreement: float,
    stage: str,
    reference: str,
) -> Iterator[str]:
    """`cheap` is `[rows, questions]`. `stage` and `reference` are names."""
    for (name, question), outcome, own in zip(questions.items(), outcomes, cheap.T, strict=True):
        if outcome.recall is None or not own.any():
            cause = LOPSIDED if outcome.lopsided else f"{stage} could not be certified on enough open rows to save time"
            yield f"{name}: {reference} answered all {len(own):,} rows, since {cause}."
        else:
            yield (
                f"{name}: {reference} answered {(~own).sum():,} of {len(own):,} rows ({1 - own.mean():.1%}), "
                f"and {stage} the rest. In this file, {guarantee(question.type, agreement, reference)}"
            )
            yield recalls(question.options, outcome.recall)


def guarantee(type: str, agreement: float, reference: str) -> str:
    start = f"with {1 - RISK:.0%} probability, at least {100 * agreement:g}% of"
    if type == "noul":
        return f"{start} {reference}'s yeses stay yeses, and as many of its noes stay noes."
    return f"{start} the top answers are {reference}'s."


def recalls(options: Sequence[str], shares: Iterable[float]) -> str:
    known = sorted((share, option) for option, share in zip(options, shares, strict=True) if not math.isnan(share))
    listed = ", ".join(f"{option} {share:.1%}" for share, option in known)
    return f"Estimated recall, from the sample, lowest first: {listed}."


def time_saved(seconds: float, alone: float, reference: str) -> str:
    """`alone` is how long the reference would take on all rows that had no stored answer."""
    gain = f"saved about {alone - seconds:,.0f} s" if alone > seconds else f"lost about {seconds - alone:,.0f} s"
    return f"At its rate on random rows, {reference} alone would take {alone:,.0f} s, so --agreement {gain}."
