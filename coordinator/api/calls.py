"""From Python values to request lines, and from reply lines to records and exceptions."""

import asyncio
import base64
import itertools
import json
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from enum import EnumType
from numbers import Integral
from typing import Any, Generic, Self, TypeVar

from pydantic import BaseModel

from ...protocol.errors import DuoscoreError, InvalidRequest, Overloaded
from ...protocol.link.frames import error_of
from ...protocol.questions import members_of
from ...protocol.read_ahead import WINDOW_BYTES, WINDOW_LINES
from ...protocol.replies import ErrorReply, Reply, Scored
from ...protocol.requests import KINDS, model_of, scores

Fields = Mapping[str, Any]
R = TypeVar("R", bound=Reply)
T = TypeVar("T")
Chat = Sequence[Mapping[str, Any]]
# A text to continue, its token ids, or a chat's messages.
Prompt = str | Sequence[int] | Chat
Continuations = Sequence[str] | Sequence[Sequence[int]]
# What a classifier reads: one text or chat, or several.
Inputs = str | Chat | Sequence[str | Chat]


NOT_SCORING = tuple(kind for kind in KINDS if not scores({"_kind": kind}))


def request_of(options: Fields, **fields: Any) -> Fields:
    """In Python an option lacks the underscore that it has on the wire. An unknown one gets it, and is refused."""
    plain = {"images", "assets", *model_of(fields).wire_fields()}
    request = {name if name in plain else f"_{name}": x for name, x in options.items()}
    if "_kind" in fields and fields["_kind"] != "explain" and request.get("_kind") not in (None, fields["_kind"]):
        raise InvalidRequest(f"this method sends only {fields['_kind']}; leave it out", "kind")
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
    """The field of a `classify` request: `messages` for a chat or a list of chats, and `input` for texts."""
    is_chat = isinstance(inputs, list | tuple) and inputs and isinstance(inputs[0], Mapping | list | tuple)
    return {"messages" if is_chat else "input": inputs}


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


def _pauses() -> Iterator[float]:
    """Seconds between tries at a full queue."""
    return itertools.chain([0, 0.01, 0.05], itertools.repeat(0.25))


def once_admitted(submit: Callable[[bytes], Future[bytes]], line: bytes, reply: Future[bytes]) -> bytes:
    """Waits for the `reply` to a line, and sends the line again for as long as the queue is full."""
    pauses = _pauses()
    while isinstance(error_of(wait(reply)), Overloaded):
        time.sleep(next(pauses))
        reply = submit(line)
    return reply.result()


class Window(Generic[R]):
    """Requests in flight, whose replies are taken in order. Leaving it drops them."""

    def __init__(
        self, submit: Callable[[bytes], Future[bytes]], return_exceptions: bool, record: type[R] = Scored
    ) -> None:
        self._submit, self._return_exceptions, self._record = submit, return_exceptions, record
        self._flights: deque[tuple[bytes, Future[bytes]]] = deque()
        self._size = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for _line, reply in self._flights:
            reply.cancel()

    def __len__(self) -> int:
        return len(self._flights)

    def add(self, request: Fields) -> None:
        try:
            if self._record is Scored and isinstance(request, Mapping) and not scores(request):
                raise InvalidRequest(
                    "score_many takes only kinds that score; the others have their own methods", "_kind"
                )
            line = encode(request)
        except InvalidRequest as error:
            line, reply = b"", Future[bytes]()
            reply.set_result(ErrorReply.of(error).line())
        else:
            reply = self._submit(line)
        self._flights.append((line, reply))
        self._size += len(line)

    def due(self) -> bool:
        """Whether the oldest reply is to be taken before another request is read."""
        return bool(self) and (len(self) >= WINDOW_LINES or self._size >= WINDOW_BYTES or self._flights[0][1].done())

    def run(self, requests: Iterable[Fields]) -> Iterator[R | DuoscoreError]:
        """The reply to each request, lazily."""
        with self:
            for request in requests:
                self.add(request)
                while self.due():
                    yield self.next()
            while self:
                yield self.next()

    def next(self) -> R | DuoscoreError:
        return self._outcome(once_admitted(self._submit, *self._pop()))

    async def anext(self) -> R | DuoscoreError:
        line, reply = self._pop()
        pauses = _pauses()
        while isinstance(error_of(await asyncio.wrap_future(reply)), Overloaded):
            await asyncio.sleep(next(pauses))
            reply = self._submit(line)
        return self._outcome(reply.result())

    def _pop(self) -> tuple[bytes, Future[bytes]]:
        self._size -= len(self._flights[0][0])
        return self._flights.popleft()

    def _outcome(self, reply: bytes) -> R | DuoscoreError:
        return (self._return_exceptions and error_of(reply)) or parse(self._record, reply)
