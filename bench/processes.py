"""Measurements through `duoscore` commands, each in its own processes."""

import csv
import json
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from io import BufferedIOBase
from pathlib import Path
from statistics import fmean, median
from typing import IO
from urllib.parse import urlsplit

import zmq

from ..protocol.cli.options import as_arguments
from ..protocol.errors import StartupError
from ..protocol.settings import Settings
from .report import Row
from .studies import Study
from .workloads import FileWorkload, Prose

_DUOSCORE = sys.executable, "-m", "duoscore.coordinator"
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


def score_file(settings: Settings, workload: FileWorkload, prose: Prose) -> Row:
    """Rows a second through `duoscore score`, from a CSV file to a file of results. Loading is not timed."""
    rows, shared = workload.rows(prose), workload.shared(prose)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with (folder / "rows.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([["id", "text"], *enumerate(rows)])
        (folder / "questions.json").write_text(json.dumps(shared["questions"]))
        (folder / "system.txt").write_text(shared.get("_system", ""), encoding="utf-8")
        command = [*_DUOSCORE, "score", folder / "rows.csv", "--questions", folder / "questions.json", "--state=text"]
        command += ["--system-file", folder / "system.txt"] if workload.rubric else []
        command += ["--prompt-order=question-first"] if workload.question_first else []
        command += ["-o", folder / "out.jsonl", *as_arguments(settings)]
        done = subprocess.run(command, stderr=subprocess.PIPE, text=True)
        if done.returncode or not (summary := re.search(r"requests in ([\d.]+) s", done.stderr)):
            raise StartupError(f"{workload.name} failed: {done.stderr.strip().splitlines()[-1]}")
        ran = [json.loads(line)["optimization"] for line in (folder / "out.jsonl").read_bytes().splitlines()]
    return {
        "workload": workload.name,
        "rows": len(ran),
        "rows/s": len(ran) / max(float(summary[1]), 0.1),
        "computed tokens a row": fmean(each["k_route"]["computed_tokens"] for each in ran),
        "cached": fmean(each["k_route"]["cached_tokens"] for each in ran),
        "rows a batch": len(ran) / sum(1 / each["batch_requests"] for each in ran),
    }


def startup(study: Study) -> Iterator[Row]:
    """From starting `duoscore worker` to its ready line. The first start compiles what Triton's cache lacks."""
    for number in range(study.requests or 2):
        since = time.perf_counter()
        with _command("worker", study.settings) as (ready, *_):
            seconds = time.perf_counter() - since
        yield {"start": number + 1, "ready_s": seconds, "load_s": ready["load_s"], "warm_up_s": ready["warm_up_s"]}


def overhead(study: Study) -> Iterator[Row]:
    """The median time that `duoscore serve` adds to a request, against a bare worker on its own stdin and stdout.

    Each reply says how long the worker had the request. The rest of the round trip is the way there and back, which
    is compared between the ways, so the models' own time and its noise cancel out.
    """
    settings, requests = study.settings, study.requests or 500
    with _command("worker", settings) as (_, stdin, stdout):

        def over_pipes(line: bytes) -> bytes:
            stdin.write(line + b"\n")
            stdin.flush()
            return stdout.readline()

        direct_ms, way_ms = _time(over_pipes, requests)

    fronts = "--http=127.0.0.1:0", "--api-key=bench", "--zmq=tcp://127.0.0.1:*", "--insecure"
    with (
        _command("serve", settings, *fronts) as (at, *_),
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
    added = {"zmq_added_ms": zmq_ms - way_ms, "http_added_ms": http_ms - way_ms}
    yield {"requests": requests, "direct_ms": direct_ms} | added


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
    return median(trips[_WARM_UP:]), median(ways[_WARM_UP:])


@contextmanager
def _command(name: str, settings: Settings, *more: str) -> Iterator[tuple[Row, IO[bytes], IO[bytes]]]:
    """A running `duoscore` command: its first line, its stdin and its stdout."""
    command = [*_DUOSCORE, name, *as_arguments(settings), *more]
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
