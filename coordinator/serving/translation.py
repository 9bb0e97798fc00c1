"""From the body of a route, in the API of OpenAI, Cohere or another service, to the worker's requests and back.

Each field of a body is read by the route or by its kind of request, or is listed as harmless, or is refused.
"""

import re
from typing import Any, ClassVar, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import to_json

from ...protocol.errors import DuoscoreError, InvalidRequest
from ...protocol.link.backlog import Steering
from ...protocol.link.lines import check, decode
from ...protocol.requests import REPEATED_QUESTION_BYTES, Request, Validator, validate
from ...protocol.requests.validation import first_error
from ..supervision.settings import CoordinatorSettings
from .failures import Failure, OpenAIProblem, ProblemShape
from .models import MODEL, check_served

Fields = dict[str, Any]

# They say who calls, or what a provider stores and bills.
_HARMLESS = (
    "user", "safety_identifier", "request_id", "metadata", "priority", "service_tier", "store", "prediction",
    "prompt_cache_retention", "prompt_cache_options", "parallel_tool_calls",
)  # fmt: skip
_OBJECT = re.compile(rb"(\xef\xbb\xbf)?\s*\{")


class Call(NamedTuple):
    """What is kept of a request while it waits. The decoded body is not, since it takes many times its bytes."""

    # The worker's requests: one, or one for each prompt of a text completion.
    lines: list[bytes]
    steering: Steering
    body: "Body"


class _Asset(BaseModel):
    type: str = "image"
    data_base64: str = Field(default="", description="The file. In a multipart body, `part` names it instead.")


class _Images(BaseModel):
    images: list[str] = Field(default=[], description="Data URLs or base64. They go at the start of the user's turn.")
    assets: dict[str, _Asset] = Field(default={}, description="Images by their placeholders in the text.")


class Body(BaseModel):
    """Its fields are those that only the route reads. The others go to the worker's request."""

    model_config = ConfigDict(strict=True)

    REQUEST: ClassVar[type[Request]]
    PROBLEM: ClassVar[ProblemShape] = OpenAIProblem
    EXAMPLE: ClassVar[Fields]
    # The request's fields that `adapt` makes, and that a caller does not send.
    DERIVED: ClassVar[tuple[str, ...]] = ()

    model: str = Field(default=MODEL, description="A name that /v1/models lists, or any that starts with `jev-`.")

    def adapt(self, fields: Fields, settings: CoordinatorSettings) -> None:
        """Turns the other fields into the worker's request. It works in place: a copy would hide a repeated key."""
        adapt_messages(fields.get("messages"), "messages")

    def lines(self, fields: Fields, settings: CoordinatorSettings) -> list[bytes]:
        """For the worker, from the adapted fields once they are found valid."""
        return [to_json(fields)]

    def response(self, *lines: bytes) -> bytes:
        """From the worker's reply to each line."""
        return lines[0]

    @classmethod
    def read(cls, content: bytes, settings: CoordinatorSettings, known: Validator | None = None) -> Call:
        try:
            if not _OBJECT.match(content):
                raise InvalidRequest(f"the body must be a JSON object, such as {to_json(cls.EXAMPLE).decode()}")
            body = cls._taken_from(fields := decode(content, settings), settings)
            check_served(body.model, settings)
            body.adapt(fields, settings)
            is_small = len(content) <= REPEATED_QUESTION_BYTES
            request = known.validate(fields) if known and is_small else validate(fields, settings, closed=True)
            return Call(body.lines(fields, settings), Steering(request.kind, request.deadline_ms), body)
        except DuoscoreError as error:
            raise Failure(422 if isinstance(error, InvalidRequest) else 400, error) from None

    @classmethod
    def _taken_from(cls, fields: Fields, settings: CoordinatorSettings) -> Self:
        """Removes the route's own fields and the harmless ones, and sets the kind."""
        own = {name: x for name in cls.__pydantic_fields__ if (x := fields.pop(name, None)) is not None}
        check(own, settings)
        for name in _HARMLESS:
            fields.pop(name, None)
        if kind := cls.REQUEST.__pydantic_fields__["kind"].default:
            if fields.get("_kind") not in (None, kind):
                raise InvalidRequest(f"this route serves only {kind}; leave it out", "_kind")
            fields["_kind"] = kind
        try:
            return cls.model_validate(own)
        except ValidationError as error:
            raise first_error(error) from None

    @classmethod
    def openapi(cls) -> tuple[Fields, Fields]:
        """The body's JSON schema, and the components that it refers to."""
        properties, required, components = {}, {}, {}
        for model in (cls.REQUEST, *([_Images] if cls.REQUEST.TAKES_IMAGES else []), cls):
            schema = model.model_json_schema(ref_template="#/components/schemas/{model}")
            properties |= schema["properties"]
            required |= dict.fromkeys(schema.get("required", []))
            components |= schema.get("$defs", {})
        for name in cls.DERIVED:
            del properties[name], required[name]
        schema = {"title": cls.__name__, "type": "object", "properties": properties, "required": list(required)}
        return schema | {"examples": [cls.EXAMPLE]}, components


def adapt_messages(messages: Any, *path: str | int) -> None:
    """Turns OpenAI's messages into the worker's, in place. Validation refuses those of another shape."""
    for number, message in enumerate(messages if isinstance(messages, list) else ()):
        match message:
            case {"role": "tool" | "function"} | {"tool_calls": [_, *_]} | {"function_call": dict()}:
                raise InvalidRequest("tools are not supported", *path, number)
            case {"role": "developer"}:  # Few chat templates know OpenAI's newer name for the system.
                message["role"] = "system"
            case {"role": "assistant"} if message.get("content") is None:  # As where the assistant refused.
                message["content"] = message.pop("refusal", None) or ""
            case {"role": role} if role not in ("system", "user", "assistant"):
                raise InvalidRequest("must be 'system', 'developer', 'user' or 'assistant'", *path, number, "role")
