"""What `--agreement` promises: its options, and its guarantee in words. Nothing slow is imported here."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from ...protocol.errors import StartupError

# The chance that the guarantee fails for any question.
RISK = 0.05
NO_STAGE = "--agreement needs a cheap stage: add --student MODEL, --drafter MODEL or --scorer MODEL"
DECISIONS = (
    "--agreement changes which model answers a row, so the calibration's thresholds for accepting answers would not "
    "hold; use a calibration that was fitted without --precision and --recall"
)
LOPSIDED = "its commonest answer alone would meet --agreement, so the guarantee would say nothing"


@dataclass(frozen=True)
class Promise:
    agreement: float
    student: str | None
    seed: int | None

    @classmethod
    def of(cls, agreement: float | None, student: str | None, seed: int | None) -> Self | None:
        if agreement is None:
            if student or seed is not None:
                flag = "--student" if student else "--seed"
                raise StartupError(f"{flag} needs --agreement, such as --agreement 0.98")
            return None
        if not 0 < agreement < 1:
            raise StartupError("--agreement: must be above 0 and below 1, such as 0.98")
        return cls(agreement, student, seed)


def guarantee(type: str, agreement: float, reference: str) -> str:
    start = f"with {1 - RISK:.0%} probability, at least {100 * agreement:g}% of"
    if type == "noul":
        return f"{start} {reference}'s yeses stay yeses, and as many of its noes stay noes."
    return f"{start} the top answers are {reference}'s."


def recalls(options: Sequence[str], shares: Iterable[float]) -> str:
    known = sorted((share, option) for option, share in zip(options, shares, strict=True) if not math.isnan(share))
    listed = ", ".join(f"{option} {share:.1%}" for share, option in known)
    return f"Estimated recall, from the sample, lowest first: {listed}."
