"""Warnings about one request. Its reply carries them, and the log gets only the first few."""

import logging

from ...protocol.cli.terminal import printable

_MOST_LOGGED = 8
_logged: set[str] = set()


def reported(warnings: list[str]) -> list[str] | None:
    """A reply's `warnings`. The rows of a file tend to repeat them, so each text is logged once."""
    for warning in warnings:
        if warning not in _logged and len(_logged) < _MOST_LOGGED:
            _logged.add(warning)
            logging.warning("%s (logged once; each such reply has it in `warnings`)", printable(warning))
    return warnings or None
