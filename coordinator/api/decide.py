"""`decide`: the fields of a pydantic model as questions, and their answers as an instance of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import EnumType
from typing import Any, Generic, Literal, TypeVar, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from ...protocol.answers import ChoiceAnswer, NoulAnswer
from ...protocol.errors import InvalidRequest
from ...protocol.questions import members_of
from ...protocol.replies import Scored
from ...protocol.tags import TagsAnswer

M = TypeVar("M", bound=BaseModel)


@dataclass(frozen=True)
class Decided(Generic[M]):
    value: M
    # By field, the probability of each of its values. For a list, that of each value being in it.
    probabilities: dict[str, dict[Any, float]]
    reply: Scored


def questions_of(model: type[BaseModel]) -> dict[str, dict[str, Any]]:
    """A field's description is its question. Without one, the question is made from its name."""
    if not (isinstance(model, type) and issubclass(model, BaseModel)):
        raise InvalidRequest(f"decide takes a subclass of pydantic's BaseModel, not {model!r:.80}")
    questions = {}
    for name, field in model.model_fields.items():
        words = field.title or name.replace("_", " ")
        if field.annotation is bool:
            questions[name] = {"type": "noul", "instructions": field.description or f"Does this apply: {words}?"}
        else:
            questions[name] = {
                "type": "tags" if get_origin(field.annotation) is list else "choice",
                "instructions": field.description or f"Choose the {words}.",
                "criteria": list(_options(model, name, field)),
            }
    return questions


def _options(model: type[BaseModel], name: str, field: FieldInfo) -> Mapping[str, Any]:
    """The field's values, by their names as options."""
    kind = next(iter(get_args(field.annotation)), None) if get_origin(field.annotation) is list else field.annotation
    if isinstance(kind, EnumType):
        options, count = members_of(kind), len(kind)
    elif get_origin(kind) is Literal:
        options, count = {str(getattr(value, "value", value)): value for value in get_args(kind)}, len(get_args(kind))
    else:
        cause = "it cannot be a question; use bool, an Enum, a Literal, or a list of one of the last two"
        raise InvalidRequest(cause, model.__name__, name)
    if len(options) < count:
        raise InvalidRequest("two of its values have the same text", model.__name__, name)
    return options


def decided(model: type[M], reply: Scored) -> Decided[M]:
    values, probabilities = {}, {}
    for name, given in (reply.Duo or reply.K or reply.U).answers.items():
        if isinstance(given, NoulAnswer):
            values[name], probabilities[name] = given.noul > 0.5, {True: given.noul, False: 1 - given.noul}
        elif isinstance(given, ChoiceAnswer | TagsAnswer):
            options = _options(model, name, model.model_fields[name])
            values[name] = options[given.choice] if given.type == "choice" else [options[tag] for tag in given.tags]
            probabilities[name] = {options[option]: share for option, share in given.probabilities.items()}
    try:
        return Decided(model.model_validate(values, by_name=True, by_alias=False), probabilities, reply)
    except ValidationError as error:
        first = error.errors()[0]
        raise InvalidRequest(f"it refuses the answer: {first['msg']}", model.__name__, *first["loc"]) from None
