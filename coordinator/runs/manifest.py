"""What a run was. It is kept in the run's store, so that `--resume` never joins two different runs."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import Field

from ...protocol.provenance import Provenance
from ...protocol.replies import Record
from ...protocol.settings import Limits
from ..commands.request_options import KIND_FLAGS, naming_flags
from ..tables.source import Source
from ..tables.swap import ORDER_DECIDED

# By the name that a refusal gives each.
Facts = Mapping[str, str | None]


@dataclass
class Warned:
    """The replies that have `warnings`."""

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


@dataclass
class Tally:
    rows: int = 0
    failed: int = 0
    first_failure: str = ""
    warned: Warned = field(default_factory=Warned)
    # Under --swap, by question: in how many rows the two orders gave different answers.
    order_decided: dict[str, int] = field(default_factory=dict)

    def add(self, result: Mapping[str, Any]) -> None:
        self.rows += 1
        if ORDER_DECIDED in result:
            for question, by_order in result[ORDER_DECIDED].items():
                self.order_decided[question] = self.order_decided.get(question, 0) + by_order
        if "warnings" in result:
            self.warned.add(result["line"], result["warnings"])
        if "error" in result:
            self.failed += 1
            self.first_failure = self.first_failure or f"line {result['line']}: {result['error']}"


class Manifest(Record):
    provenance: Provenance
    # The input, and how it was read. Empty for a pipe.
    facts: Facts = Field(default_factory=dict)
    # Each question's wording, before `--fill`. In a file of requests, null for an id that has several.
    questions: dict[str, Any] = Field(default_factory=dict)
    # See `Source.guarded`.
    guarded: bool = True
    # Set once all rows are there.
    finished: Tally | None = None
    # From a number of bytes to the SHA-256 of that many at the start of the results.
    digests: dict[int, str] = Field(default_factory=dict)

    @property
    def size(self) -> int:
        """How long the results were when the manifest was last stored."""
        return max(self.digests, default=0)

    def describes(self, results: Path) -> bool:
        """Whether the results are those of this run. They may have lost their end."""
        digest = hashlib.sha256()
        with results.open("rb") as file:
            for size, expected in sorted(self.digests.items()):
                while data := file.read(min(size - file.tell(), 2**20)):
                    digest.update(data)
                if file.tell() == size and digest.hexdigest() != expected:
                    return False
            return not (self.finished and self.digests and file.read(1))


def in_flags(changed: Mapping[str, str]) -> str:
    """Some `differences`, for someone who sets a run's options with flags."""
    return naming_flags("; ".join(changed.values())).replace("_opt (", "--force-opt (")


def facts_of(source: Source, limits: Limits) -> Facts:
    """Reads the whole input, for its digest."""
    asked, given = source.asked(limits), source.options.fields
    return {
        "the input": f"sha256:{source.digest()}",
        "the questions": asked and f"sha256:{hashlib.sha256(json.dumps(asked).encode()).hexdigest()}",
        "--state": json.dumps(source.state) if source.state else None,
        "--image": json.dumps(source.images) if source.images else None,
        "--encoding": source.encoding,
        "--no-header or --columns": None if source.columns is None else json.dumps(source.columns),
        "--sheet": source.sheet,
        "--fill": "true" if source.fill else None,
        "--swap": source.swap,
        "--keep": json.dumps(source.keep) if source.keep else None,
        "--limit": str(source.limit) if source.limit else None,
    } | {flag: str(given[name]) if name in given else None for name, flag in KIND_FLAGS.items()}
