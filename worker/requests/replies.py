"""What the replies of all kinds of request have."""

import logging
from collections.abc import Sequence
from typing import Any

from ...protocol.cli.terminal import printable
from ..engine.job import Job

_MOST_LOGGED = 8
_logged: set[str] = set()


def common_fields(job: Job, warnings: list[str]) -> dict[str, Any]:
    timings, optimization = job.report.timings(), job.report.optimization(job.request.opt, job.patches)
    return {"id": job.id, "timings_ms": timings, "optimization": optimization, "warnings": reported(warnings)}


def reported(warnings: list[str]) -> list[str] | None:
    """A reply's `warnings`. The rows of a file tend to repeat them, so the log gets only the first few, once each."""
    for warning in warnings:
        if warning not in _logged and len(_logged) < _MOST_LOGGED:
            _logged.add(warning)
            logging.warning("%s (logged once; each such reply has it in `warnings`)", printable(warning))
    return warnings or None


def cut_warning(field: str, cut: Sequence[bool], how: str = "its end was cut off") -> list[str]:
    """It names no text, so that the rows of a file have the same warning. Each result says if it is of a cut text."""
    return [f"{field}: a text was over the limit on tokens, so {how}"] if any(cut) else []
