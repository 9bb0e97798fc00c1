"""From the body of another service's API, such as OpenAI's or Cohere's, to the worker's request."""

import codecs
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Self, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from ...protocol import requests
from ...protocol.errors import DuoscoreError, InvalidRequest, TooLarge
from ...protocol.link import lines
from ..api.calls import encode
from ..supervision.settings import CoordinatorSettings
from .failures import Failure
from .names import MODEL, is_served, unknown

B = TypeVar("B", bound="Body")


class Fields(BaseModel):
    """A JSON object in which null is the same as a missing field."""

    model_config = ConfigDict(frozen=True, strict=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        return {name: x for name, x in fields.items() if x is not None} if isinstance(fields, dict) else fields


@dataclass(frozen=True)
class Call(Generic[B]):
    """What is kept of a request while it waits."""

    # The worker's requests: one, or one for each prompt of a text completion.
    lines: list[bytes]
    # What the backlog reads of a line.
    steering: dict[str, Any]
    # The fields that shape the response.
    body: B


class Body(Fields):
    # The main fields, in words, for a caller who sent no JSON object.
    NEEDS: ClassVar[str]
    EXAMPLE: ClassVar[dict[str, Any]]
    # Fields of that API that would change the answer, each with the values at which it does not.
    NOT_OFFERED: ClassVar[dict[str, tuple[Any, ...]]]
    # Fields that go to the worker's request unchanged, and are checked there.
    PASSED_ON: ClassVar[Sequence[str]] = ("_opt", "_deadline_ms", "_cache", "_cache_salt")

    model: str = MODEL
    cache_salt: str | None = None

    def request(self) -> dict[str, Any]:
        """The worker's request, without the fields in `PASSED_ON`."""
        raise NotImplementedError

    def requests(self, settings: CoordinatorSettings) -> Iterable[dict[str, Any]]:
        return [self.request()]

    def for_response(self) -> Self:
        """A copy without the texts that the response does not need. The queue counts only the line's bytes."""
        raise NotImplementedError

    @classmethod
    def openapi(cls) -> tuple[dict[str, Any], dict[str, Any]]:
        """The body's JSON schema, and the components that it refers to."""
        schema = cls.model_json_schema(ref_template="#/components/schemas/{model}")
        own = requests.Request.model_json_schema()["properties"]
        schema["properties"] |= {name: own[name] for name in cls.PASSED_ON}
        schema["examples"] = [cls.EXAMPLE]
        return schema, schema.pop("$defs")

    @classmethod
    def read(cls, content: bytes, settings: CoordinatorSettings) -> Call[Self]:
        try:
            if not content.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{"):
                raise InvalidRequest(f"the body must be a JSON object with {cls.NEEDS}")
            fields = lines.decode(content, settings)
            lines.check(fields, settings)
            cls.refuse_what_is_not_offered(fields)
            body = cls._of(fields)
            passed = {} if body.cache_salt is None else {"_cache_salt": body.cache_salt}
            passed |= {name: fields[name] for name in cls.PASSED_ON if name in fields}
            encoded, size, request = list[bytes](), 0, {}
            for own in body.requests(settings):
                if size > settings.max_line_bytes:
                    raise TooLarge("prompt: each with the other fields, they are over --max-line-bytes; send fewer")
                requests.validate(request := own | passed, settings)
                encoded.append(encode(request))
                size += len(encoded[-1])
        except DuoscoreError as error:
            raise Failure(400, str(error)) from None
        if not is_served(body.model, settings):
            raise Failure.typed(404, "model_not_found", unknown(body.model))
        return Call(encoded, {name: request.get(name) for name in ("_kind", "_deadline_ms")}, body.for_response())

    @classmethod
    def refuse_what_is_not_offered(cls, fields: dict[str, Any]) -> None:
        for name, harmless in cls.NOT_OFFERED.items():
            if fields.get(name) not in (None, *harmless):
                advice = f", or send {json.dumps(harmless[0])}" if harmless else ""
                raise InvalidRequest(f"{name}: not supported; leave it out{advice}")

    @classmethod
    def _of(cls, fields: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            # Of a value that fits no member of a union, the error that got furthest in says most.
            worst = max(error.errors(), key=lambda each: len(each["loc"]))
            # pydantic puts the member's type, such as `list[str]` or `Document`, into the path.
            path = [part for part in map(str, worst["loc"]) if not re.match(r"str$|[A-Z]|.*\[", part)]
            cause = worst["msg"].removeprefix("Value error, ").replace("Input should", "must")
            raise InvalidRequest(f"{'.'.join(path)}: {cause}") from None
