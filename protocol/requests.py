"""A request, and what its reader is told when it is wrong."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import ErrorDetails

from . import lines, presets
from .errors import DuoscoreError, InvalidRequest, TooLarge
from .questions import Question, json_type
from .settings import Limits

Kind = Literal["concurrent", "serial", "sequential", "single_k", "single_u", "explain", "graph_probe"]
State = str | dict[str, Any] | list[Any]


class Request(BaseModel):
    """The fields that steer the worker have a leading underscore on the wire."""

    model_config = ConfigDict(frozen=True, strict=True)

    id: Any = None
    state: State = ""
    questions: dict[str, Question] = Field(default_factory=dict)
    kind: Kind = Field(default="concurrent", alias="_kind")
    opt: str | list[str] = Field(default="best", alias="_opt")
    ubatch: int | None = Field(default=None, ge=1, alias="_ubatch")
    deadline_ms: float | None = Field(default=None, gt=0, alias="_deadline_ms")
    cache: bool = Field(default=True, alias="_cache")
    read_twice: bool = Field(default=True, alias="_read_twice")
    debias: bool = Field(default=False, alias="_debias")
    # For `graph_probe`.
    tokens: int | None = Field(default=None, ge=1)

    @model_validator(mode="before")
    @classmethod
    def _sort_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        known = [field.alias for field in cls.model_fields.values() if field.alias]
        if unknown := [name for name in fields if name.startswith("_") and name not in known]:
            raise ValueError(f"{unknown[0]}: unknown field; those with a leading underscore are {', '.join(known)}")
        # A null option is its default, and outside a probe `tokens` is one of the user's own fields.
        ignored = {name for name in known if fields.get(name) is None}
        if fields.get("_kind") != "graph_probe":
            ignored.add("tokens")
        return {name: value for name, value in fields.items() if name not in ignored}

    @field_validator("state", mode="before")
    @classmethod
    def _check_state(cls, state: Any) -> Any:
        if not isinstance(state, str | dict | list):
            raise ValueError(f"a state is a string, an object or a list, not {json_type(state)}")
        return state

    @field_validator("opt", mode="before")
    @classmethod
    def _check_opt(cls, opt: Any) -> Any:
        if not all(isinstance(name, str) for name in (opt if isinstance(opt, list) else [opt])):
            raise ValueError("must be a preset's name or a list of patch names")
        presets.resolve(opt)
        return opt

    @model_validator(mode="after")
    def _check_there_is_work(self) -> Self:
        if self.kind != "graph_probe":
            if "state" not in self.model_fields_set:
                raise ValueError("state: missing; a request needs `state` and `questions`, in lower case")
            if not self.questions:
                raise ValueError("questions: missing or empty; a request needs at least one, by its id")
        return self


def validate(fields: dict[str, Any], limits: Limits) -> Request:
    """The request that a decoded line holds."""
    questions = fields.get("questions")
    if isinstance(questions, dict) and len(questions) > limits.max_questions:
        raise TooLarge(f"questions: {len(questions)} is over the limit of {limits.max_questions} (--max-questions)")
    lines.check(fields, limits)
    try:
        return Request.model_validate(fields)
    except ValidationError as error:
        raise InvalidRequest(_describe(error.errors()[0])) from None


def echoed_id(fields: dict[str, Any], limits: Limits) -> Any:
    """The id for the reply to a decoded line, valid or not; None if the id itself cannot be written back."""
    try:
        lines.check(fields.get("id"), limits)
    except DuoscoreError:
        return None
    return fields.get("id")


def _describe(error: ErrorDetails) -> str:
    path = [str(part) for part in error["loc"]]
    if path[:1] == ["questions"]:
        del path[2:3]  # pydantic puts the question's type here.
    match error["type"]:
        case "union_tag_invalid" | "union_tag_not_found":
            path.append("type")
            given = error.get("ctx", {}).get("tag")
            cause = "must be 'noul', 'choice' or 'score'" + (f", not {given!r}" if given else "")
        case "dict_type" | "model_attributes_type":
            cause = f"must be an object, not {json_type(error['input'])}"
        case "missing":
            cause = "missing"
        case _:
            cause = error["msg"].removeprefix("Value error, ").replace("Input should", "must")
    return f"{'.'.join(path)}: {cause}" if path else cause
