"""From a decoded line to a request, or to an error that names the field at fault."""

import marshal
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from .. import reax
from ..errors import DuoscoreError, InvalidRequest
from ..images import gather, has_images, is_assets
from ..link import lines
from ..questions import json_type
from ..settings import Limits, Settings
from .base import Request
from .fields import read_fields
from .kinds import FIELDS, KINDS, OPTIONS
from .scoring import QuestionRequest
from .texts import holds_chats

# A `Validator` remembers a set of questions and options of up to this size.
REPEATED_QUESTION_BYTES = 2**16
# The fields whose values decide whether two requests have the same questions and options.
_SHARED = {"questions", *OPTIONS, *(name[1:] for name in OPTIONS), *Request.SYNONYMS, *QuestionRequest.NOT_OFFERED}


def model_of(fields: Mapping[str, Any]) -> type[Request]:
    """The model for a decoded line's `_kind`. Validation refuses a kind that is unknown."""
    return KINDS.get(kind, QuestionRequest) if isinstance(kind := fields.get("_kind"), str) else QuestionRequest


def scores(fields: Mapping[str, Any]) -> bool:
    """Whether the reply to a decoded line, if it is valid, holds answers to questions."""
    return model_of(fields) is QuestionRequest and fields.get("_kind") != "explain"


def validate(fields: dict[str, Any], limits: Limits, closed: bool = False) -> Request:
    """The request that a decoded line holds. With `closed`, a field that it does not know is refused."""
    model = model_of(fields)
    _check_counts(model, fields, limits)
    lines.check(fields, limits)
    if isinstance(limits, Settings) and limits.force_opt:
        fields = fields | {"_opt": limits.force_opt}
    if for_reax := isinstance(limits, Settings) and limits.reax:
        fields = reax.as_ours(fields, {*model.wire_fields(), *model.SYNONYMS, "images", "assets"}, KINDS)
    if (kind := fields.get("_kind")) is not None and not (isinstance(kind, str) and kind in KINDS):
        raise InvalidRequest(f"must be one of {', '.join(KINDS)}", "_kind")
    images = None
    if has_images(fields, model.CHAT):
        if not model.TAKES_IMAGES:
            name = next((name for name in ("images", "assets") if fields.get(name)), model.CHAT)
            raise InvalidRequest(f"{kind} reads only text, and an answer without the images would be wrong", name)
        fields, images = gather(fields, limits, model.CHAT)
    read = read_fields(model, fields, closed)
    try:
        context = {"reax": for_reax, "closed": closed, "max_questions": limits.max_questions}
        return model.model_validate(read | {"images": images} if images else read, context=context)
    except ValidationError as error:
        raise first_error(error, {ours: name for name, ours in model.SYNONYMS.items() if name in fields}) from None


def _check_counts(model: type[Request], fields: Mapping[str, Any], limits: Limits) -> None:
    names = [*model.COUNTED, *(name for name, ours in model.SYNONYMS.items() if ours in model.COUNTED)]
    if "messages" in model.model_fields and holds_chats(fields.get("messages")):
        names.append("messages")
    for name in names:
        if isinstance(items := fields.get(name), dict | list):
            limits.check_count(len(items), name)


def first_error(
    error: ValidationError, given_as: Mapping[str, str] = {}, at: Sequence[str | int] = ()
) -> InvalidRequest:
    """pydantic's first error in our words.

    `given_as` has the names under which the caller sent fields, and `at` is the path of what was validated.
    """
    first = error.errors(include_url=False)[0]
    path = [*at, *first["loc"]]
    if path[:1] == ["questions"]:
        del path[2:3]  # pydantic puts the question's type here.
    match first["type"]:
        case "union_tag_invalid" | "union_tag_not_found":
            path.append("type")
            given, types = first.get("ctx", {}).get("tag"), first.get("ctx", {}).get("expected_tags")
            cause = f"must be one of {types}, not {given!r:.80}" if types else "missing"
        case "dict_type" | "model_attributes_type" | "model_type":
            cause = f"must be an object, not {json_type(first['input'])}"
        case "missing" if path in (["state"], ["questions"]):
            cause = "missing; a request needs `state` and `questions`, in lower case"
        case "missing":
            cause = "missing"
        case _:
            cause = first["msg"].removeprefix("Value error, ").replace("Input should", "must")
    return InvalidRequest(cause, *(given_as.get(str(name), name) for name in path[:1]), *path[1:])


class Validator:
    """`validate` for a stream of requests. Questions and options that repeat are validated once.

    Such requests then hold the same `Question` objects.
    """

    def __init__(self, limits: Limits, closed: bool = False, remembered: int = 256) -> None:
        self._limits, self._closed, self._remembered, self._known = limits, closed, remembered, dict[bytes, Request]()

    def validate(self, fields: dict[str, Any]) -> Request:
        key = None
        if model_of(fields) is QuestionRequest and type(fields) is dict and not has_images(fields):
            # With `closed`, whether an unknown field is refused depends on its value.
            names = fields.keys() & {"id", "state"} if self._closed else fields.keys() - _SHARED
            own = {name: fields[name] for name in names}
            with suppress(ValueError):  # An object has a key twice, or is nested very deep.
                # Unlike `==`, this tells 1 from 1.0 and true, and one order of options from another.
                key = marshal.dumps(fields | dict.fromkeys(own), 2)
            if key and (known := self._known.get(key)) and _takes(known, own["state"]):
                lines.check(own, self._limits)
                return known.model_copy(update={"id": own.get("id"), "state": own["state"]})
        request = validate(fields, self._limits, self._closed)
        if len(self._known) >= self._remembered:
            self._known = {}
        if key and len(key) <= REPEATED_QUESTION_BYTES:
            self._known[key] = request.model_copy(update={"id": None, "state": ""})
        return request


def _takes(request: Request, state: Any) -> bool:
    """Whether a valid request is sure to stay so with this state."""
    return isinstance(state, str) or (isinstance(state, dict | list) and not getattr(request, "chunk_tokens", None))


def echoed_id(fields: dict[str, Any], limits: Limits) -> Any:
    """The id for the reply to a decoded line, valid or not; None if the id itself cannot be written back."""
    try:
        lines.check(fields.get("id"), limits)
    except DuoscoreError:
        return None
    return fields.get("id")


def unread_fields(fields: Mapping[str, Any]) -> list[str]:
    """The names of a decoded line's fields that are the user's own in a request of any kind."""
    model = model_of(fields)
    read = {"images", *FIELDS, *model.SYNONYMS, *(["assets"] if is_assets(fields.get("assets")) else [])}
    return [name for name in fields if name not in read]
