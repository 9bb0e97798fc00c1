"""What the coordinator adds to a request, against the worker spoken to on its own stdin and stdout.

Each reply says how long the worker had the request. The rest of the round trip is the way there and back, which
is compared between the ways, so the models' own time and its noise cancel out.
"""

import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from io import BufferedIOBase
from typing import IO
from urllib.parse import urlsplit

import zmq

from ..protocol.cli.options import as_arguments
from ..protocol.errors import StartupError
from ..protocol.replies import Record
from ..protocol.settings import Settings

_WARM_UP = 20
_TIMEOUT_S = 1800
_REQUEST = {
    "state": {"channel": "email", "text": "I was charged twice for my order and nobody has answered me. " * 6},
    "questions": {
        "urgent": {"type": "noul", "instructions": "Does this need an answer today?"},
        "team": {
            "type": "choice",
            "instructions": "Which team should handle it?",
            "criteria": {"billing": "Charges and refunds", "shipping": "Deliveries", "technical": "Errors in the app"},
        },
        "anger": {"type": "score", "instructions": "How angry is it?", "criteria": ["Calm", "Annoyed", "Furious"]},
    },
    # Over HTTP this brings the worker's timings along.
    "opinions": True,
}


class Overhead(Record):
    """Medians in milliseconds, over `requests` sent one at a time."""

    requests: int
    direct_ms: float
    zmq_added_ms: float
    http_added_ms: float


def measure(settings: Settings, requests: int) -> Overhead:
    """Loads the models twice, one after the other: in a bare worker, then behind `duoscore serve`."""
    with _command("worker", settings) as (_, stdin, stdout):

        def over_pipes(line: bytes) -> bytes:
            stdin.write(line + b"\n")
            stdin.flush()
            return stdout.readline()

        direct_ms, way_ms = _time(over_pipes, requests)

    with (
        _command("serve", settings, "--http=127.0.0.1:0", "--zmq=tcp://127.0.0.1:*", "--api-key=bench") as (at, *_),
        zmq.Context.instance().socket(zmq.DEALER) as dealer,
    ):
        dealer.linger, dealer.rcvtimeo = 0, _TIMEOUT_S * 1000
        dealer.connect(at["zmq"])

        def over_zmq(line: bytes) -> bytes:
            dealer.send(line)
            return dealer.recv()

        # ZMQ goes first, since it waits for the worker to load.
        zmq_ms = _time(over_zmq, requests)[1]
        with socket.create_connection(("127.0.0.1", urlsplit(at["http"]).port), _TIMEOUT_S) as connection:
            http_ms = _time(partial(_post, connection.makefile("rwb")), requests)[1]
    return Overhead(
        requests=requests, direct_ms=direct_ms, zmq_added_ms=zmq_ms - way_ms, http_added_ms=http_ms - way_ms
    )


def _post(connection: BufferedIOBase, body: bytes) -> bytes:
    """HTTP by hand, so that a client library's own time is not counted as the coordinator's."""
    head = b"POST /v1/systemone HTTP/1.1\r\nhost: bench\r\nauthorization: Bearer bench\r\ncontent-length: %d\r\n\r\n"
    connection.write(head % len(body) + body)
    connection.flush()
    length = 0
    while header := connection.readline().strip():
        if header.startswith(b"content-length:"):
            length = int(header.partition(b":")[2])
    return connection.read(length)


def _time(ask: Callable[[bytes], bytes], requests: int) -> tuple[float, float]:
    """The median round trip, and the median of its part outside the worker's service."""
    line = json.dumps(_REQUEST).encode()
    trips, ways = [], []
    for _ in range(_WARM_UP + requests):
        since = time.perf_counter()
        reply = ask(line)
        trips.append((time.perf_counter() - since) * 1000)
        if b'"timings_ms"' not in reply:
            raise StartupError(f"the benchmark's request failed: {reply.decode()}")
        ways.append(trips[-1] - json.loads(reply)["timings_ms"]["Duo"])
    return statistics.median(trips[_WARM_UP:]), statistics.median(ways[_WARM_UP:])


@contextmanager
def _command(name: str, settings: Settings, *more: str) -> Iterator[tuple[dict[str, str], IO[bytes], IO[bytes]]]:
    """A running `duoscore` command: its first line, its stdin and its stdout."""
    command = [sys.executable, "-m", "duoscore.coordinator", name, *as_arguments(settings), *more]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log) as process,
    ):
        assert process.stdin and process.stdout
        try:
            if not (first := process.stdout.readline()):
                log.seek(0)
                raise StartupError(log.read().decode().strip().rpartition("\n")[2].removeprefix("duoscore: "))
            yield json.loads(first), process.stdin, process.stdout
        finally:
            process.terminate()
