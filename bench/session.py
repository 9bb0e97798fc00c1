"""A worker's service inside the benchmark's own process."""

import json
import time
from collections.abc import Sequence
from queue import SimpleQueue
from typing import Any

from ..protocol.errors import StartupError
from ..protocol.settings import Settings
from ..worker.service import Service
from .prompts import Prompts

Line = bytes | dict[str, Any]


class Session:
    def __init__(self, settings: Settings) -> None:
        # Each reply, or the device's fault, with when it came.
        self._replies: SimpleQueue[tuple[float, bytes | BaseException]] = SimpleQueue()
        self.service = Service(settings, self._receive)
        self.runners = self.service.runners
        self.prompts = Prompts({runner.role: runner.format for runner in self.runners})
        self.prose, self.gpu = self.prompts.prose, self.service.ready.gpu is not None

    def send(self, request: Line) -> tuple[float, dict[str, Any]]:
        """The milliseconds from the line going in to the line coming out, and the reply."""
        ms, (reply,) = self.send_together([request])
        return ms, reply

    def send_together(self, requests: Sequence[Line]) -> tuple[float, list[dict[str, Any]]]:
        """The milliseconds from the first line going in to the last coming out, and the replies as they came."""
        lines = [each if isinstance(each, bytes) else json.dumps(each).encode() for each in requests]
        start, answers = time.perf_counter(), []
        for line in lines:
            self.service.submit(line, self._receive)
        for _ in lines:
            answers.append(received := self._replies.get())
            if isinstance(received[1], BaseException):
                raise received[1]
        return 1e3 * (answers[-1][0] - start), [parsed(answer) for _, answer in answers]

    def _receive(self, answer: bytes | BaseException) -> None:
        self._replies.put((time.perf_counter(), answer))


def parsed(answer: bytes) -> dict[str, Any]:
    """A reply. Raises if it is an error."""
    if (reply := json.loads(answer))["status"] != "ok":
        raise StartupError(f"a request of the benchmark failed, so choose other sizes: {reply['error']}")
    return reply
