"""Studies measure one feature each. A study is a function that takes a `Study` and yields the rows of a table."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from ..protocol.settings import Settings
from .report import Row
from .workloads import Workload

if TYPE_CHECKING:  # It imports torch, which a refusal should not wait for.
    from .session import Session

# The module that has each study's function.
STUDIES = {
    **dict.fromkeys(("memory", "cache", "decode", "sampling", "mixed"), "engine"),
    **dict.fromkeys(("attention", "sparse", "products"), "kernels"),
    **dict.fromkeys(("overhead", "startup"), "processes"),
    "needle": "needle",
    "rerank": "rerank",
    "images": "images",
    "student": "student",
}


@dataclass
class Study:
    """The command's options. Questions are those of `workload`, about states of exactly these `lengths`."""

    settings: Settings
    workload: Workload
    lengths: Sequence[int] = ()
    depths: Sequence[float] = ()
    # Only if it was given. `workload.requests` always has a number.
    requests: int | None = None
    baselines: bool = True
    seed: int | None = None
    rows: Path | None = None
    student: str | None = None
    agreement: float | None = None

    @cached_property
    def session(self) -> "Session":
        """The models load when a study first needs them."""
        from .session import Session

        return Session(self.settings)

    def run(self, name: str) -> Iterator[Row]:
        return getattr(import_module(f".{STUDIES[name]}", __package__), name)(self)
