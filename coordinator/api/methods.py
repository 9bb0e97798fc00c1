"""The methods that `Coordinator` and `Client` share."""

import asyncio
import functools
import os
import queue
import threading
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, AsyncIterator, Coroutine, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Self, TypeVar, overload

from ...protocol.errors import DuoscoreError, WorkerLost
from ...protocol.link.frames import OnPartial
from ...protocol.replies import (
    Classified,
    Embedded,
    Explained,
    Generated,
    Partial,
    Probed,
    Ready,
    Reranked,
    Scored,
    Stats,
    Weighed,
)
from ...protocol.requests import State
from ...protocol.tags import AnyQuestion
from ..supervision.description import Description
from .calls import (
    Continuations,
    Fields,
    Inputs,
    Prompt,
    R,
    amany,
    encode,
    generation,
    inputs_field,
    likelihood,
    many,
    parse,
    request_of,
    wait,
)
from .decide import Decided, M, decided, questions_of

Questions = Mapping[str, AnyQuestion | Mapping[str, Any]]
Names = str | Sequence[str]
Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
# A pandas or Polars `DataFrame`, or an Arrow `Table`.
Frame = TypeVar("Frame")


class Scorer(ABC):
    """Usable from any number of threads and event loops: the work happens on a loop of its own."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._closed = False
        self._gate, self._closing = threading.RLock(), threading.Lock()
        self._submitted: list[tuple[bytes, Future[bytes], OnPartial | None]] = []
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
    def describe(self) -> Description:
        """Which models and calibration it answers with."""

    @abstractmethod
    async def _open(self) -> None: ...

    @abstractmethod
    def _submit(self, line: bytes, partial: OnPartial | None) -> asyncio.Future[bytes]: ...

    @abstractmethod
    async def _shut(self, drain: bool) -> None:
        """Leaves no future of `_submit` unfinished. It also runs after `_open` has failed."""

    def submit(self, line: bytes, partial: OnPartial | None = None) -> Future[bytes]:
        """The reply line to a request line, errors included. Cancelling the future drops the request.

        `partial` gets the partial lines of a generation with `_stream`, on this object's thread. It must not block.
        """
        if os.getpid() != self._pid:
            raise RuntimeError(f"a {type(self).__name__} does not survive a fork; make a Client in each process")
        reply: Future[bytes] = Future()
        with self._gate:
            if self._closed:
                raise WorkerLost(f"this {type(self).__name__} is closed")
            # The loop is woken once for all that is submitted before it gets its turn.
            self._submitted.append((line, reply, partial))
            if len(self._submitted) == 1:
                self._loop.call_soon_threadsafe(self._forward_all)
        return reply

    def score(self, state: State, questions: Questions, **options: Any) -> Scored:
        """Answers questions about a state. A failure raises the `DuoscoreError` of its code."""
        return self._ask(Scored, request_of(options, state=state, questions=questions))

    async def ascore(self, state: State, questions: Questions, **options: Any) -> Scored:
        return await self._aask(Scored, request_of(options, state=state, questions=questions))

    def decide(self, state: State, model: type[M], **options: Any) -> Decided[M]:
        """Asks the fields of a pydantic model, and gives an instance of it with the probabilities."""
        return decided(model, self.score(state, questions_of(model), **options))

    async def adecide(self, state: State, model: type[M], **options: Any) -> Decided[M]:
        return decided(model, await self.ascore(state, questions_of(model), **options))

    def explain(self, state: State, questions: Questions, **options: Any) -> Explained:
        """The prompts that the models would see."""
        return self._ask(Explained, request_of(options, _kind="explain", state=state, questions=questions))

    async def aexplain(self, state: State, questions: Questions, **options: Any) -> Explained:
        return await self._aask(Explained, request_of(options, _kind="explain", state=state, questions=questions))

    def loglikelihood(self, context: Prompt, continuations: Continuations, **options: Any) -> Weighed:
        """Each model's log-probability of each continuation."""
        return self._ask(Weighed, likelihood(context, continuations, options))

    async def aloglikelihood(self, context: Prompt, continuations: Continuations, **options: Any) -> Weighed:
        return await self._aask(Weighed, likelihood(context, continuations, options))

    def rerank(self, query: str, documents: Sequence[str], **options: Any) -> Reranked:
        """The documents' indices by their relevance to the query, best first."""
        return self._ask(Reranked, request_of(options, _kind="rerank", query=query, documents=documents))

    async def arerank(self, query: str, documents: Sequence[str], **options: Any) -> Reranked:
        return await self._aask(Reranked, request_of(options, _kind="rerank", query=query, documents=documents))

    def classify(self, inputs: Inputs, **options: Any) -> Classified:
        """A classifier's label, probabilities and logits for a text or a chat, or for each in a list of them."""
        return self._ask(Classified, request_of(options, _kind="classify", **inputs_field(inputs)))

    async def aclassify(self, inputs: Inputs, **options: Any) -> Classified:
        return await self._aask(Classified, request_of(options, _kind="classify", **inputs_field(inputs)))

    def embed(self, texts: str | Sequence[str], **options: Any) -> Embedded:
        """An embedding model's vector for each text. `.K.vectors()` gives them as one array."""
        return self._ask(Embedded, request_of(options, _kind="embed", input=texts))

    async def aembed(self, texts: str | Sequence[str], **options: Any) -> Embedded:
        return await self._aask(Embedded, request_of(options, _kind="embed", input=texts))

    def generate(self, prompt: Prompt, **options: Any) -> Generated:
        """K's continuation of a text or of token ids, or its reply to a list of messages."""
        return self._ask(Generated, generation(prompt, options))

    async def agenerate(self, prompt: Prompt, **options: Any) -> Generated:
        return await self._aask(Generated, generation(prompt, options))

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[Partial]:
        """`generate`, piece by piece. Closing the iterator ends the generation."""
        lines: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        reply = self.submit(encode(generation(prompt, options, _stream=True)), lines.put)
        reply.add_done_callback(lambda _: lines.put(None))
        try:
            while line := lines.get():
                yield Partial.model_validate_json(line)
            parse(Generated, reply.result())
        finally:
            reply.cancel()

    async def astream(self, prompt: Prompt, **options: Any) -> AsyncIterator[Partial]:
        lines: asyncio.Queue[bytes | None] = asyncio.Queue()
        put = functools.partial(asyncio.get_running_loop().call_soon_threadsafe, lines.put_nowait)
        reply = asyncio.wrap_future(self.submit(encode(generation(prompt, options, _stream=True)), put))
        reply.add_done_callback(lambda _: lines.put_nowait(None))
        try:
            while line := await lines.get():
                yield Partial.model_validate_json(line)
            parse(Generated, reply.result())
        finally:
            reply.cancel()

    def stats(self) -> Stats:
        """The worker's queue, memory and cache."""
        return self._ask(Stats, {"_kind": "stats"})

    async def astats(self) -> Stats:
        return await self._aask(Stats, {"_kind": "stats"})

    def probe(self, tokens: int | None = None) -> Probed:
        """Times a pass eagerly and as a CUDA graph."""
        return self._ask(Probed, {"_kind": "graph_probe", "tokens": tokens})

    async def aprobe(self, tokens: int | None = None) -> Probed:
        return await self._aask(Probed, {"_kind": "graph_probe", "tokens": tokens})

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
        return many(self.submit, Scored, requests, return_exceptions)

    @overload
    def ascore_many(self, requests: Iterable[Fields] | AsyncIterable[Fields]) -> AsyncIterator[Scored]: ...
    @overload
    def ascore_many(
        self, requests: Iterable[Fields] | AsyncIterable[Fields], *, return_exceptions: bool
    ) -> AsyncIterator[Scored | DuoscoreError]: ...
    def ascore_many(
        self, requests: Iterable[Fields] | AsyncIterable[Fields], *, return_exceptions: bool = False
    ) -> AsyncIterator[Scored | DuoscoreError]:
        source = requests if isinstance(requests, AsyncIterable) else _asynchronous(requests)
        return amany(self.submit, Scored, source, return_exceptions)

    def score_table(
        self,
        table: Frame,
        questions: Questions,
        state: Names = (),
        keep: Names = (),
        *,
        image: Names = (),
        fill: bool | None = None,
        swap: str | None = None,
        reuse: Paths = (),
        agreement: float | None = None,
        student: str | None = None,
        seed: int | None = None,
        **options: Any,
    ) -> Frame:
        """Asks each row of a pandas, Polars or Arrow table, and returns a table of that type with a row for each.

        The arguments mean what the flags of `duoscore score` do. A row that fails has its cause in the column `error`.
        """
        from ..runs.frames import score_frame

        options |= {"state": state, "keep": keep, "image": image, "fill": fill, "swap": swap, "reuse": reuse}
        options |= {"agreement": agreement, "student": student, "seed": seed}
        return score_frame(self, table, questions, options, threading.Event())

    async def ascore_table(
        self, table: Frame, questions: Questions, state: Names = (), keep: Names = (), **options: Any
    ) -> Frame:
        from ..runs.frames import score_frame

        options, stop = options | {"state": state, "keep": keep}, threading.Event()
        try:
            return await asyncio.to_thread(score_frame, self, table, questions, options, stop)
        finally:
            stop.set()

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

    def _ask(self, record: type[R], request: Fields) -> R:
        return parse(record, wait(self.submit(encode(request))))

    async def _aask(self, record: type[R], request: Fields) -> R:
        return parse(record, await asyncio.wrap_future(self.submit(encode(request))))

    def _run(self, coroutine: Coroutine[Any, Any, None]) -> None:
        wait(asyncio.run_coroutine_threadsafe(coroutine, self._loop))

    def _forward_all(self) -> None:
        with self._gate:
            submitted, self._submitted = self._submitted, []
        for each in submitted:
            self._forward(*each)

    def _forward(self, line: bytes, reply: Future[bytes], partial: OnPartial | None) -> None:
        # In a turn of its own, a callback that raises cannot cost other callers their replies.
        inner = self._submit(line, partial and functools.partial(self._loop.call_soon, partial))

        def settle(_: object) -> None:
            if not inner.cancelled() and reply.set_running_or_notify_cancel():
                reply.set_result(inner.result())

        # A future keeps its callbacks, so naming `reply` here would leave every reply to the garbage collector.
        def pass_on_cancel(done: Future[bytes]) -> None:
            if done.cancelled():
                with self._gate:
                    if not self._closed:
                        self._loop.call_soon_threadsafe(inner.cancel)

        inner.add_done_callback(settle)
        reply.add_done_callback(pass_on_cancel)


async def _asynchronous(requests: Iterable[Fields]) -> AsyncIterator[Fields]:
    for request in requests:
        yield request
