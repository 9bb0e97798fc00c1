"""The methods that `Coordinator` and `Client` share."""

import asyncio
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, AsyncIterator, Coroutine, Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any, Literal, Self, TypedDict, Unpack, overload

from ..protocol.errors import DuoscoreError, WorkerLost
from ..protocol.questions import Question
from ..protocol.replies import Explained, Probed, Ready, Scored
from ..protocol.requests import State
from .calls import Fields, Window, encode, parse, wait

Questions = Mapping[str, Question | Mapping[str, Any]]


class Options(TypedDict, total=False):
    """A request's optional fields. All but `id` get their leading underscore on the wire."""

    id: Any
    kind: Literal["concurrent", "serial", "single_k", "single_u"]
    opt: str | list[str]
    ubatch: int
    deadline_ms: float
    cache: bool
    read_twice: bool
    debias: bool


class Scorer(ABC):
    """Usable from any number of threads and event loops: the work happens on a loop of its own."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._closed = False
        self._gate, self._closing = threading.RLock(), threading.Lock()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="duoscore", daemon=True)
        self._thread.start()
        try:
            self._run(self._open())
        except BaseException:
            self.close(drain=False)
            raise

    @property
    @abstractmethod
    def ready(self) -> Ready | None:
        """The worker's ready line, or None while there is no worker."""

    @abstractmethod
    async def _open(self) -> None: ...

    @abstractmethod
    def _submit(self, line: bytes) -> asyncio.Future[bytes]: ...

    @abstractmethod
    async def _shut(self, drain: bool) -> None:
        """Leaves no future of `_submit` unfinished. It also runs after `_open` has failed."""

    def submit(self, line: bytes) -> Future[bytes]:
        """The reply line to a request line, errors included. Cancelling the future drops the request."""
        if os.getpid() != self._pid:
            raise RuntimeError(f"a {type(self).__name__} does not survive a fork; make a Client in each process")
        reply: Future[bytes] = Future()
        with self._gate:
            if self._closed:
                raise WorkerLost(f"this {type(self).__name__} is closed")
            self._loop.call_soon_threadsafe(self._forward, line, reply)
        return reply

    def score(self, state: State, questions: Questions, **options: Unpack[Options]) -> Scored:
        """Answers questions about a state. A failure raises the `DuoscoreError` of its code."""
        return parse(Scored, wait(self.submit(encode(_fields(state, questions, options)))))

    async def ascore(self, state: State, questions: Questions, **options: Unpack[Options]) -> Scored:
        return parse(Scored, await asyncio.wrap_future(self.submit(encode(_fields(state, questions, options)))))

    def explain(self, state: State, questions: Questions, **options: Unpack[Options]) -> Explained:
        """The prompts that the models would see."""
        return parse(Explained, wait(self.submit(encode(_fields(state, questions, options, _kind="explain")))))

    async def aexplain(self, state: State, questions: Questions, **options: Unpack[Options]) -> Explained:
        line = encode(_fields(state, questions, options, _kind="explain"))
        return parse(Explained, await asyncio.wrap_future(self.submit(line)))

    def probe(self, tokens: int | None = None) -> Probed:
        """Times a pass eagerly and as a CUDA graph."""
        return parse(Probed, wait(self.submit(encode({"_kind": "graph_probe", "tokens": tokens}))))

    async def aprobe(self, tokens: int | None = None) -> Probed:
        line = encode({"_kind": "graph_probe", "tokens": tokens})
        return parse(Probed, await asyncio.wrap_future(self.submit(line)))

    @overload
    def score_many(self, requests: Iterable[Fields]) -> Iterator[Scored]: ...
    @overload
    def score_many(
        self, requests: Iterable[Fields], *, return_exceptions: bool
    ) -> Iterator[Scored | DuoscoreError]: ...
    def score_many(
        self, requests: Iterable[Fields], *, return_exceptions: bool = False
    ) -> Iterator[Scored | DuoscoreError]:
        """The replies to requests in their wire form: lazy, pipelined and in order. A full queue is waited for.

        A failed request raises in its turn, or with `return_exceptions` is yielded as its error.
        """
        with Window(self.submit, return_exceptions) as window:
            for request in requests:
                window.add(request)
                while window.due():
                    yield window.next()
            while window:
                yield window.next()

    @overload
    def ascore_many(self, requests: Iterable[Fields] | AsyncIterable[Fields]) -> AsyncIterator[Scored]: ...
    @overload
    def ascore_many(
        self, requests: Iterable[Fields] | AsyncIterable[Fields], *, return_exceptions: bool
    ) -> AsyncIterator[Scored | DuoscoreError]: ...
    async def ascore_many(
        self, requests: Iterable[Fields] | AsyncIterable[Fields], *, return_exceptions: bool = False
    ) -> AsyncIterator[Scored | DuoscoreError]:
        with Window(self.submit, return_exceptions) as window:
            async for request in requests if isinstance(requests, AsyncIterable) else _asynchronous(requests):
                window.add(request)
                while window.due():
                    yield await window.anext()
            while window:
                yield await window.anext()

    def close(self, *, drain: bool = True) -> None:
        """Waits for the requests in flight, unless `drain` is false, and frees everything."""
        with self._closing:
            with self._gate:
                self._closed = True
            if self._loop.is_closed() or os.getpid() != self._pid:
                return
            self._run(self._shut(drain))
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    async def aclose(self, *, drain: bool = True) -> None:
        await asyncio.to_thread(self.close, drain=drain)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self.close(drain=error_type is None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, error_type: object, *_: object) -> None:
        await self.aclose(drain=error_type is None)

    def _run(self, coroutine: Coroutine[Any, Any, None]) -> None:
        wait(asyncio.run_coroutine_threadsafe(coroutine, self._loop))

    def _forward(self, line: bytes, reply: Future[bytes]) -> None:
        inner = self._submit(line)

        def settle(_: object) -> None:
            if not inner.cancelled() and reply.set_running_or_notify_cancel():
                reply.set_result(inner.result())

        def pass_on_cancel(_: object) -> None:
            with self._gate:
                if reply.cancelled() and not self._closed:
                    self._loop.call_soon_threadsafe(inner.cancel)

        inner.add_done_callback(settle)
        reply.add_done_callback(pass_on_cancel)


def _fields(state: State, questions: Questions, options: Options, **more: Any) -> Fields:
    steering = {name if name == "id" else f"_{name}": value for name, value in options.items()}
    return {"state": state, "questions": questions, **steering, **more}


async def _asynchronous(requests: Iterable[Fields]) -> AsyncIterator[Fields]:
    for request in requests:
        yield request
