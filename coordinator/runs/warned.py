"""The replies of a run that have `warnings`, counted for its summary."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass
class Warned:
    replies: int = 0
    # The first warning, after the line of its row.
    first: str = ""

    def add(self, line: int, warnings: Sequence[str] | None) -> None:
        if warnings:
            self.replies += 1
            self.first = self.first or f"line {line}: {warnings[0]}"

    def summary(self) -> str:
        count = "1 reply has" if self.replies == 1 else f"{self.replies:,} replies have"
        return f"{count} warnings, the first on {self.first}"
