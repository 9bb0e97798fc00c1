"""Which rows an evaluation sends through the pipeline, and what it asks of each."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ...protocol import requests
from ...protocol.errors import DuoscoreError, InvalidRequest, StartupError
from ...protocol.link import lines
from ...protocol.settings import Limits
from ..runs.pipeline import Job
from ..tables import Row, Source
from . import gold
from .results import Omissions

Fields = dict[str, Any]

_FIRST_ROWS = 100


def labelled(
    rows: Iterator[Row], limits: Limits, omissions: Omissions, against_k: bool, numbering: gold.Numbering | None = None
) -> Iterator[Row]:
    """The rows that have a usable label. The models never see the others, which may be nearly all."""
    validator = requests.Validator(limits)
    for row in rows:
        if row.error:
            omissions.add(row.number, str(row.error))
            continue
        try:
            request = validator.validate(lines.decode(row.line, limits))
            if not isinstance(request, requests.QuestionRequest) or request.kind == "explain":
                raise InvalidRequest(f"_kind: {request.kind} gives no answers to evaluate")
        except DuoscoreError as error:
            omissions.add(row.number, str(error))
            continue
        labels, faults = gold.labels(row.gold, request.questions, numbering)
        if labels or against_k:
            yield row
        elif faults:
            omissions.add(row.number, *faults)
        else:
            omissions.unlabelled += 1


def check_numbering(source: Source, limits: Limits, numbering: gold.Numbering) -> None:
    """Refuses labels that may count from 1, before any model loads. It reads on only while some are in doubt."""
    rows = (row for row in replace(source, limit=None).rows(limits) if row.gold is not None)
    with suppress(StartupError):  # The run meets a fault in the file too, in its turn.
        for count, _ in enumerate(labelled(rows, limits, Omissions(), False, numbering)):
            if count >= _FIRST_ROWS and not numbering.in_doubt():
                break
    numbering.check()


def job_of(row: Row, flips: bool) -> Job:
    """Its reply also holds the state, and under `flips` the reply to the reversed request."""
    assert row.fields
    # Both models answer everything, also under --drafter: the cascade is worked out from their answers.
    request = row.fields | {"_kind": "concurrent", "_threshold": None}

    def join(reply: Fields, again: Fields | None = None) -> Fields:
        return reply | {"state": request["state"]} | ({"reversed": again} if again else {})

    return Job(row, [request, *(_reversed(request) if flips else [])], join)


def _reversed(request: Fields) -> list[Fields]:
    """The request with its choices' options in reverse, if it has any. A score's order is its meaning, and stays."""
    choices = {}
    for name, question in request["questions"].items():
        if question["type"] == "choice" and len(options := question["criteria"]) > 1:
            backwards = options[::-1] if isinstance(options, list) else dict(reversed(options.items()))
            choices[name] = question | {"criteria": backwards}
    return [request | {"questions": request["questions"] | choices}] if choices else []
