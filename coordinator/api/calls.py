"""From Python values to request lines, and from reply lines to records and exceptions."""

import base64
import json
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from enum import EnumType
from numbers import Integral
from typing import Any, TypeVar

from pydantic import BaseModel

from ...protocol.errors import DuoscoreError, InvalidRequest
from ...protocol.link.frames import error_of
from ...protocol.questions import members_of
from ...protocol.replies import Reply, Scored
from ...protocol.requests import OPTIONS, QuestionRequest, model_of, scores
from .window import Submit, Window

Fields = Mapping[str, Any]
R = TypeVar("R", bound=Reply)
T = TypeVar("T")
Chat = Sequence[Mapping[str, Any]]
# A text to continue, its token ids, or a chat's messages.
Prompt = str | Sequence[int] | Chat
Continuations = Sequence[str] | Sequence[Sequence[int]]
# What a classifier reads: one text, pair or chat, or several.
Inputs = str | Fields | Sequence[str | Fields | Chat]


def request_of(options: Fields, **fields: Any) -> Fields:
    """In Python an option lacks the underscore that it has on the wire."""
    plain = {"images", "assets", *model_of(fields).wire_fields()}
    if unknown := [name for name in options if name not in plain and f"_{name}" not in OPTIONS]:
        raise InvalidRequest("this method has no such option", unknown[0])
    request = {name if name in plain else f"_{name}": x for name, x in options.items()}
    if "_kind" in request and not (model_of(fields) is QuestionRequest and scores(request)):
        raise InvalidRequest("it chooses which models answer questions; other kinds have their own methods", "kind")
    if (images := request.get("images")) is not None:
        request["images"] = list(map(_base64, [images] if isinstance(images, bytes | str) else images))
    if assets := request.get("assets"):
        request["assets"] = {name: {"type": "image", "data_base64": _base64(file)} for name, file in assets.items()}
    return request | fields


def _base64(image: bytes | str) -> str:
    return base64.b64encode(image).decode() if isinstance(image, bytes) else image


def generation(prompt: Prompt, options: Fields, **fields: Any) -> Fields:
    return request_of(options, _kind="generate", **_prompt_field("prompt", prompt), **fields)


def likelihood(context: Prompt, continuations: Continuations, options: Fields) -> Fields:
    return request_of(options, _kind="loglikelihood", **_prompt_field("context", context), continuations=continuations)


def _prompt_field(name: str, prompt: Any) -> dict[str, Any]:
    is_chat = isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping | BaseModel)
    return {"messages" if is_chat else name: prompt}


def inputs_field(inputs: Any) -> dict[str, Any]:
    """The field of a `classify` request: `messages` for a chat or a list of chats, and `input` for texts or pairs."""
    is_chat = isinstance(inputs, list | tuple) and inputs and isinstance(inputs[0], Mapping | list | tuple)
    return {"messages" if is_chat and "text" not in inputs[0] else "input": inputs}


def encode(request: Fields) -> bytes:
    """Long integers keep their digits. NaN and lone surrogates are written too, to be refused by their path."""
    try:
        text = json.dumps(request, ensure_ascii=False, separators=(",", ":"), default=_plain)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"the request cannot be written as JSON: {error}") from None
    return text.encode(errors="backslashreplace")


def _plain(value: object) -> Any:
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    if isinstance(value, EnumType):
        return list(members_of(value))
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Integral):  # NumPy's integers.
        return int(value)
    raise TypeError(f"it holds a value of type {type(value).__name__}")


def parse(record: type[R], reply: bytes) -> R:
    if error := error_of(reply):
        raise error
    return record.model_validate_json(reply)


def wait(future: Future[T]) -> T:
    """The result. An interrupted wait cancels the work."""
    try:
        return future.result()
    finally:
        future.cancel()


def many(
    submit: Submit, record: type[R], requests: Iterable[Fields], return_exceptions: bool
) -> Iterator[R | DuoscoreError]:
    """The reply to each request, lazily and in order."""
    with Window[InvalidRequest | None](submit) as window:
        for request in requests:
            _add(window, record, request)
            while window.full or window.ready:
                yield _outcome(record, return_exceptions, *window.take())
        while window:
            yield _outcome(record, return_exceptions, *window.take())


async def amany(
    submit: Submit, record: type[R], requests: AsyncIterable[Fields], return_exceptions: bool
) -> AsyncIterator[R | DuoscoreError]:
    with Window[InvalidRequest | None](submit) as window:
        async for request in requests:
            _add(window, record, request)
            while window.full or window.ready:
                yield _outcome(record, return_exceptions, *await window.atake())
        while window:
            yield _outcome(record, return_exceptions, *await window.atake())


def _add(window: Window[InvalidRequest | None], record: type[Reply], request: Fields) -> None:
    """A request that cannot be sent waits for its turn as an error."""
    try:
        if record is Scored and isinstance(request, Mapping) and not scores(request):
            raise InvalidRequest("score_many takes only kinds that score; the others have their own methods", "_kind")
        window.add(None, [line := encode(request)], len(line))
    except InvalidRequest as error:
        window.add(error, [], 0)


def _outcome(
    record: type[R], return_exceptions: bool, refused: InvalidRequest | None, replies: list[bytes]
) -> R | DuoscoreError:
    if not (error := refused or error_of(replies[0])):
        return record.model_validate_json(replies[0])
    if return_exceptions:
        return error
    raise error
