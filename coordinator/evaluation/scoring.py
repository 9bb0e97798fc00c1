"""Labelled requests through the models, as the rows that `--save` writes."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from pydantic_core import from_json

from ...protocol import requests
from ...protocol.errors import DuoscoreError, InvalidRequest
from ...protocol.images import has_images
from ...protocol.link import lines
from ...protocol.question_fit import question_digest
from ...protocol.settings import Limits
from ..api.calls import encode
from ..runs.row_scorer import RemoteRowScorer, RowScorer
from ..tables import Row
from . import gold
from .results import Omissions

Fields = dict[str, Any]


def labelled(rows: Iterator[Row], limits: Limits, omissions: Omissions) -> Iterator[Row]:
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
        labels, faults = gold.labels(row.gold, request.questions)
        if labels:
            yield row
        elif faults:
            omissions.add(row.number, *faults)
        else:
            omissions.unlabelled += 1


def scored(duo: RowScorer | RemoteRowScorer, rows: Iterator[Row], limits: Limits, flips: bool) -> Iterator[Fields]:
    """Each row's reply, with what an evaluation needs of its request."""
    # For each row that was sent: those fields, and whether its reversed request follows it.
    waiting: deque[tuple[Fields, bool]] = deque()

    def asked() -> Iterator[Row]:
        for row in rows:
            # Both models answer everything, also under --drafter: the cascade is worked out from their answers.
            request = lines.decode(row.line, limits) | {"_kind": "concurrent", "_threshold": None}
            again = _reversed(request) if flips else []
            digests = {name: question_digest(question) for name, question in request["questions"].items()}
            kept = {"line": row.number, "gold": request["gold"], "state": request["state"], "question_digests": digests}
            if has_images(request):
                kept["state_digest"] = row.state_digest
            waiting.append((kept, bool(again)))
            yield from (row._replace(line=encode(each)) for each in (request, *again))

    replies = (from_json(reply) for _, reply in duo.replies(asked()))
    for reply in replies:
        kept, is_reversed = waiting.popleft()
        yield reply | kept | ({"reversed": next(replies)} if is_reversed else {})


def _reversed(request: Fields) -> list[Fields]:
    """The request with its choices' options in reverse, if it has any. A score's order is its meaning, and stays."""
    choices = {
        name: question | {"criteria": dict(reversed(question["criteria"].items()))}
        for name, question in request["questions"].items()
        if question["type"] == "choice" and len(question["criteria"]) > 1
    }
    return [request | {"questions": request["questions"] | choices}] if choices else []
