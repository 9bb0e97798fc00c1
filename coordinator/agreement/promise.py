"""The options. They are checked here, where nothing slow is imported."""

from dataclasses import dataclass
from typing import Self

from ...protocol.errors import StartupError

NO_STAGE = "--agreement needs a cheap stage: add --student MODEL, --drafter MODEL or --scorer MODEL"
DECISIONS = (
    "--agreement changes which model answers a row, so the calibration's thresholds for accepting answers would not "
    "hold; use a calibration that was fitted without --precision and --recall"
)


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
