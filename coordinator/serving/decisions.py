"""OpenAI's decisions: System One's questions under other names, in a list."""

import itertools
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, SkipValidation
from pydantic_core import from_json, to_json

from ...protocol.errors import InvalidRequest
from ...protocol.images import is_image_part
from ...protocol.questions import MAX_LEVELS, MAX_OPTIONS
from ...protocol.replies import Record
from ...protocol.requests import QuestionRequest
from ..supervision.settings import CoordinatorSettings
from .systemone import final_answers, need_scoring_kind
from .translation import Body, Fields, adapt_messages


class _Given(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class _Question(_Given):
    name: str | None = None
    instructions: Any


class PredicateQuestion(_Question):
    type: Literal["predicate"]


class Value(_Given):
    value: Any = Field(json_schema_extra={"type": ["string", "boolean"]})
    description: str | None = None


class ChoiceQuestion(_Question):
    type: Literal["choice"]
    choices: list[Value] = Field(min_length=1, max_length=MAX_OPTIONS, fail_fast=True)


class Level(_Given):
    label: str
    description: str | None = None


class ScoreQuestion(_Question):
    type: Literal["score"]
    levels: list[Level] = Field(min_length=1, max_length=MAX_LEVELS, fail_fast=True)


DecisionQuestion = Annotated[PredicateQuestion | ChoiceQuestion | ScoreQuestion, Field(discriminator="type")]
_MESSAGE_FIELDS = ("type", "role", "content", "id", "status", "phase")


class Decisions(Record):
    model: str
    answers: list[dict[str, Any]]
    usage: dict[str, Any]
    warnings: list[str] = Field(default=[])


class DecisionsBody(Body):
    REQUEST, DERIVED = QuestionRequest, ("state",)
    EXAMPLE: ClassVar = {
        "input": "I was charged twice.",
        "questions": [{"type": "predicate", "name": "bill", "instructions": "Is it billing?"}],
    }

    input: SkipValidation[str | list[dict[str, Any]]]
    questions: list[DecisionQuestion] = Field(min_length=1, fail_fast=True)
    # As JSON: each question's name, and its values or its labels.
    _shown: bytes = b""

    def adapt(self, fields: Fields, settings: CoordinatorSettings) -> None:
        need_scoring_kind(fields)
        if "state" in fields:
            raise InvalidRequest("this route calls it `input`", "state")
        settings.check_count(len(self.questions), "questions")
        translated = [_translated(each, number) for number, each in enumerate(self.questions)]
        questions, shown = {}, [(name, options) for name, _, options in translated]
        names = {name for name, _ in shown}
        for number, (id, question, _) in enumerate(translated):
            if id in questions:
                raise InvalidRequest("another question has this name", "questions", number, "name")
            if id is None:
                id = next(own for own in map(str, itertools.count(number)) if own not in names and own not in questions)
            questions[id] = question
        fields.update(state=_state(self.input), questions=questions)
        self.input, self.questions, self._shown = "", [], to_json(shown)

    def response(self, *lines: bytes) -> bytes:
        final = final_answers(scored := from_json(lines[0]))
        asked = zip(from_json(self._shown), final["answers"].values(), strict=True)
        answers = [_answer(name, options, given) for (name, options), given in asked]
        routes = (scored["optimization"][name] for name in ("k_route", "u_route"))
        cached, usage = sum(route["cached_tokens"] for route in routes if route), final["usage"]
        usage["total_tokens"] = usage["input_tokens"] + usage["output_tokens"]
        usage["input_tokens_details"] = {"cached_tokens": cached, "cache_write_tokens": 0}
        usage["output_tokens_details"] = {"reasoning_tokens": 0}
        warnings = {"warnings": scored["warnings"]} if "warnings" in scored else {}
        return to_json({"model": self.model, "answers": answers, "usage": usage, **warnings})


def _translated(question: DecisionQuestion, number: int) -> tuple[str | None, Fields, list[Any]]:
    """A question's name, the same question as System One's, and its values or its labels."""
    asked = {"instructions": _content(question.instructions, "questions", number, "instructions", images=False)}
    if isinstance(question, PredicateQuestion):
        return question.name, asked | {"type": "noul"}, []
    if isinstance(question, ScoreQuestion):
        levels = [f"{each.label}: {each.description}" if each.description else each.label for each in question.levels]
        return question.name, asked | {"type": "score", "criteria": levels}, [each.label for each in question.levels]
    values = [each.value for each in question.choices]
    criteria = {x.value if isinstance(x.value, str) else str(x.value).lower(): x.description for x in question.choices}
    if len(criteria) < len(values) or not all(isinstance(value, str | bool) for value in values):
        raise InvalidRequest(
            "its values must be texts or booleans that read differently", "questions", number, "choices"
        )
    return question.name, asked | {"type": "choice", "criteria": criteria}, values


def _state(given: Any) -> Any:
    """A text is the state. So is that of a lone user's message, and anything else is a chat."""
    if isinstance(given, str):
        return given
    if not (isinstance(given, list) and given):
        raise InvalidRequest("must be a text, or a list of at least one message", "input")
    adapt_messages(given, "input")
    turns = []
    for number, message in enumerate(given):
        if not (isinstance(message, dict) and message.get("type") in (None, "message") and "role" in message):
            raise InvalidRequest("must be a message with a role; tools are not supported", "input", number)
        if unknown := [name for name, value in message.items() if value and name not in _MESSAGE_FIELDS]:
            raise InvalidRequest("unknown field, which the model would not see", "input", number, unknown[0][:40])
        turns.append({"role": message["role"], "content": _content(message.get("content"), "input", number, "content")})
    is_lone_text = len(turns) == 1 and turns[0]["role"] == "user" and isinstance(turns[0]["content"], str)
    return turns[0]["content"] if is_lone_text else turns


def _content(content: Any, *path: str | int, images: bool = True) -> Any:
    """One text; or if it has images, parts as those of chat completions."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise InvalidRequest("must be a text or a list of parts", *path)
    parts = []
    for number, part in enumerate(content):
        match part:
            case {"type": "input_text" | "output_text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
                parts.append({"type": "text", "text": text})
            case {"type": "input_json", "data": value}:
                parts.append({"type": "text", "text": to_json(value).decode()})
            case _ if images and is_image_part(part):
                parts.append(part)
            case _:
                raise InvalidRequest(f"must be a part of text, of JSON{' or of an image' * images}", *path, number)
    return parts if any(map(is_image_part, parts)) else "\n".join(part["text"] for part in parts)


def _answer(name: str | None, options: list[Any], given: Fields) -> Fields:
    """It keeps our further fields, such as `decision` and `chunks`."""
    if given["type"] == "noul":
        return {"name": name, "probability": given.pop("noul"), **given, "type": "predicate"}
    shares = list(zip(options, given["probabilities"].values(), strict=True))
    if given["type"] == "choice":
        given["choice"] = options[list(given["probabilities"]).index(given["choice"])]
        given["probabilities"] = [{"value": value, "probability": share} for value, share in shares]
    else:
        del given["legend"]
        given["probabilities"] = [{"value": n, "label": x, "probability": share} for n, (x, share) in enumerate(shares)]
    return {"name": name, **given}
