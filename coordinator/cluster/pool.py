"""`duoscore score --ray`: a backend of Ray actors, each of which supervises one worker.

Only the caller's machine reads the input and writes the results. Its threads take request lines from one queue, and
send them to the actors in batches.
"""

import itertools
import os
import queue
import threading
import time
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayActorError
from rich.console import Console

from ...protocol.checkpoints.digests import fingerprint
from ...protocol.errors import StartupError
from ...protocol.link.frames import error_of
from ...protocol.read_ahead import WINDOW_LINES
from ..api.window import Submit
from ..commands.display import plain
from ..commands.request_options import RequestOptions
from ..runs.backends import Backend, Local
from ..supervision.description import Description
from ..supervision.settings import CoordinatorSettings
from .connection import Placement, connected, portable

# How often a line is tried again after its actor has died.
_RETRIES = 3
# A second batch keeps the worker busy while the first is handed over.
_IN_FLIGHT = 2
_LONGEST_STALL_S = 3600


class Actor:
    def __init__(self, settings: CoordinatorSettings, options: RequestOptions) -> None:
        self._worker, self._starting = Local(settings, Console(quiet=True), options), threading.Lock()

    def describe(self) -> Description:
        with self._starting:
            return self._worker.describe()

    def answer(self, lines: list[bytes]) -> tuple[Description, list[bytes]]:
        """With its models, since Ray may have started this actor again on another node."""
        described, coming = self.describe(), list(map(self._worker.submit, lines))
        replies = [reply.result() for reply in coming]
        for error in filter(None, map(error_of, replies)):
            self._worker.check(error)
        return described, replies


@dataclass(order=True)
class _Line:
    # A line that is tried again goes before later ones.
    place: int
    text: bytes = field(compare=False)
    reply: Future[bytes] = field(compare=False, default_factory=Future)
    tries: int = field(compare=False, default=0)


class Pool(Backend):
    def __init__(
        self,
        address: str,
        workers: int | None,
        settings: CoordinatorSettings,
        messages: Console,
        options: RequestOptions,
    ) -> None:
        super().__init__()
        self._address, self._workers = address, workers
        self._settings, self._messages, self._options = settings, messages, options
        self._timeout_s = settings.start_timeout_s + (settings.stall_timeout_s or _LONGEST_STALL_S)
        self._queue, self._places = queue.PriorityQueue[_Line](), itertools.count()
        # That of the first actor to be ready.
        self._first: Future[Description] = Future()
        self._fault: StartupError | None = None
        self._progressed = time.monotonic()

    def planned(self) -> Description | None:
        """This machine may have no GPU, so it downloads no weights just to hash them."""
        names = [model.name for model in self._settings.models()]
        is_here = all(os.path.isdir(os.path.expanduser(name)) or fingerprint(name) for name in names)
        return Description.of(self._settings) if is_here else None

    def _start(self) -> tuple[Submit, Description]:
        self._to_close.enter_context(connected(self._address))
        self._to_close.callback(self._fail, StartupError("the run has ended"))
        placement = Placement.of(self._settings, self._workers)
        self._messages.print(
            plain(f"Workers: {placement.workers}, on {'GPUs' if placement.num_gpus else 'CPUs'}.", "dim")
        )
        self._senders = placement.workers * _IN_FLIGHT
        # As many lines wait in the queue as are at the actors, so that batches are full.
        self.window = 2 * self._senders * WINDOW_LINES
        options: Any = placement.actor_options() | {"max_restarts": -1, "max_concurrency": _IN_FLIGHT}
        remote: Any = ray.remote(**options)(Actor)
        for _ in range(placement.workers):
            actor = remote.remote(portable(self._settings), self._options)
            for _ in range(_IN_FLIGHT):
                threading.Thread(target=self._feed, args=[actor], name="ray", daemon=True).start()
        with self._messages.status("Loading the models"):
            return self._enqueue, self._first.result()

    def _enqueue(self, text: bytes) -> Future[bytes]:
        self._put(line := _Line(next(self._places), text))
        return line.reply

    def _feed(self, actor: Any) -> None:
        """Sends batches to one actor until the run ends. While that actor is lost, the others take its share."""
        batch: list[_Line] = []
        try:
            self._wait_until_ready(actor)
            while not self._fault:
                if not self._send(actor, batch := self._batch()):
                    self._try_again(batch)
                    batch = []
                    self._wait_until_ready(actor)
        except Exception as error:
            self._fail(_as_startup_error(error), batch)

    def _send(self, actor: Any, batch: list[_Line]) -> bool:
        """False if the actor was lost."""
        try:
            answered: Any = ray.get(actor.answer.remote([line.text for line in batch]), timeout=self._timeout_s)
        except RayActorError:
            return False
        described, replies = answered
        self._check_same(described)
        for line, reply in zip(batch, replies, strict=True):
            line.reply.set_result(reply)
        self._progressed = time.monotonic()
        return True

    def _wait_until_ready(self, actor: Any) -> None:
        ready = actor.describe.options(max_task_retries=-1).remote()
        while not ray.wait([ready], timeout=self._timeout_s)[0]:
            if time.monotonic() - self._progressed >= self._timeout_s:
                raise GetTimeoutError("no worker has answered in time")
        self._check_same(ray.get(ready))

    def _batch(self) -> list[_Line]:
        """A fair share of the queue."""
        batch = [self._queue.get()]
        with suppress(queue.Empty):
            for _ in range(min(self._queue.qsize() // self._senders, WINDOW_LINES - 1)):
                batch.append(self._queue.get_nowait())
        return batch

    def _check_same(self, described: Description) -> None:
        with suppress(InvalidStateError):
            self._first.set_result(described)
        if changed := self._first.result().provenance.differences(described.provenance):
            raise StartupError(f"the nodes do not run the same models; they differ in {'; '.join(changed.values())}")

    def _try_again(self, batch: list[_Line]) -> None:
        most = 1 + _RETRIES * self._settings.retry
        for line in batch:
            line.tries += 1
        if any(line.tries >= most for line in batch):
            raise StartupError(f"giving up on a batch whose actor was lost on every try ({most})")
        for line in batch:
            self._put(line)

    def _put(self, line: _Line) -> None:
        self._queue.put(line)
        if self._fault:
            self._fail(self._fault)

    def _fail(self, fault: StartupError, batch: list[_Line] | None = None) -> None:
        """Ends the run: every line that waits, and each later one, raises the first fault."""
        self._fault = self._fault or fault
        waiting: list[Future[Any]] = [self._first, *(line.reply for line in batch or ())]
        with suppress(queue.Empty):
            while True:
                waiting.append(self._queue.get_nowait().reply)
        for future in waiting:
            with suppress(InvalidStateError):
                future.set_exception(self._fault)


def _as_startup_error(error: Exception) -> StartupError:
    """The actor's own sentence, and not Ray's traceback."""
    if isinstance(cause := getattr(error, "cause", error), StartupError):
        return StartupError(str(cause))
    return StartupError(f"Ray gave up ({type(error).__name__}): {str(error).strip().partition(chr(10))[0]}")
