"""System One's request and response."""

from typing import ClassVar

from pydantic import Field
from pydantic_core import from_json, to_json

from ...protocol.answers import omitted_if_null
from ...protocol.errors import InvalidRequest
from ...protocol.images import is_assets
from ...protocol.questions import MAX_LEVELS, MAX_OPTIONS
from ...protocol.replies import ModelAnswers, Optimization, Record, Timings, Usage
from ...protocol.requests import QuestionRequest, scores
from ...protocol.tags import AnyAnswer
from ..supervision.settings import CoordinatorSettings
from .failures import Failure, Problem
from .models import MODEL
from .translation import Body, Fields

_OPINIONS = ("K", "U", "timings_ms", "optimization", "escalated")


class SystemOneResponse(Record):
    """Duo's answers, or the one model's under a single kind. The fields from `K` on come with `opinions`."""

    model: str = MODEL
    answers: dict[str, AnyAnswer]
    usage: Usage
    warnings: list[str] | None = omitted_if_null()
    K: ModelAnswers | None = omitted_if_null()
    U: ModelAnswers | None = omitted_if_null()
    timings_ms: Timings | None = omitted_if_null()
    optimization: Optimization | None = omitted_if_null()
    escalated: list[str] | None = omitted_if_null()


class SystemOneBody(Body):
    REQUEST, PROBLEM = QuestionRequest, Problem
    EXAMPLE: ClassVar = {
        "state": "I was charged twice.",
        "questions": {"bill": {"type": "noul", "instructions": "Is it billing?"}},
    }

    opinions: bool = Field(default=False, description="Also return K's and U's answers, timings and patches.")

    def adapt(self, fields: Fields, settings: CoordinatorSettings) -> None:
        need_scoring_kind(fields)
        _refuse_what_is_not_offered(fields)

    def response(self, *lines: bytes) -> bytes:
        """The worker has validated the answers, so they are only moved."""
        scored = from_json(lines[0])
        wanted = ("warnings", *_OPINIONS) if self.opinions else ("warnings",)
        more = {name: scored[name] for name in wanted if scored.get(name) is not None}
        return to_json({"model": MODEL, **final_answers(scored), **more})


class ExplainBody(SystemOneBody):
    def adapt(self, fields: Fields, settings: CoordinatorSettings) -> None:
        if fields.get("_kind") != "explain":
            super().adapt(fields, settings)
        fields["_kind"] = "explain"

    def response(self, *lines: bytes) -> bytes:
        return lines[0]


def need_scoring_kind(fields: Fields) -> None:
    if not scores(fields):
        raise InvalidRequest("only kinds that score are served here; the others have their own routes, or ZMQ", "_kind")


def final_answers(scored: Fields) -> Fields:
    """The `answers` and the `usage` of both models together, from a decoded `Scored` line."""
    models = [scored[name] for name in ("K", "U") if scored[name]]
    usage = {name: sum(model["usage"][name] for model in models) for name in ("input_tokens", "output_tokens")}
    return {"answers": (scored["Duo"] or models[0])["answers"], "usage": usage}


def _refuse_what_is_not_offered(fields: Fields) -> None:
    """System One calls these well formed, and answers them with 400."""
    if fields.get("assets") and not is_assets(fields["assets"]):
        raise Failure(400, "assets: it holds no images; each needs a type, and data_base64 or a part")
    questions = fields.get("questions")
    for name, question in questions.items() if isinstance(questions, dict) else ():
        match question:
            case {"type": "box"}:
                raise Failure(400, f"question {name!r}: box questions about images are not supported")
            case {"type": "choice", "criteria": dict(options)} if len(options) > MAX_OPTIONS:
                raise Failure(400, f"question {name!r} has {len(options)} options; the most is {MAX_OPTIONS}")
            case {"type": "score", "criteria": list(levels)} if len(levels) > MAX_LEVELS:
                raise Failure(400, f"question {name!r} has {len(levels)} levels; the most is {MAX_LEVELS}")
