"""Real processes for tests: commands, services, and the stage that a scripted worker shares with its test."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import httpx
import openai
import psutil
import zmq

DUOSCORE = [sys.executable, "-m", "duoscore.coordinator"]
PATIENCE_S = 120
BIG_NUMBER = 12345678901234567890123
# What Java's HttpClient and `curl --http2` add to a request.
H2C = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AAMAAABkAAQCAAAAAAIAAAAA"}
QUESTIONS = {
    "urgent": {"type": "noul", "instructions": "Is it urgent?"},
    "team": {"type": "choice", "instructions": "Who handles it?", "criteria": {"billing": "Money", "tech": None}},
    "anger": {"type": "score", "instructions": "How angry is it?", "criteria": ["calm", "cross", "furious"]},
}
# The same questions, as /v1/decisions takes them.
DECISIONS = [
    {"type": "predicate", "name": "urgent", "instructions": "Is it urgent?"},
    {
        "type": "choice",
        "name": "team",
        "instructions": [{"type": "input_text", "text": "Who handles it?"}],
        "choices": [{"value": "billing", "description": "Money"}, {"value": "tech"}],
    },
    {
        "type": "score",
        "name": "anger",
        "instructions": "How angry is it?",
        "levels": [{"label": label} for label in ("calm", "cross", "furious")],
    },
]


def request(id=None, do=None, **fields):
    """A scripted state also holds the id, since a run computes a duplicate row only once."""
    state = {"do": do, "id": id} if do else "I was charged twice."
    return {"id": id, "state": state, "questions": QUESTIONS, **fields}


def line(id=None, **fields):
    return json.dumps(request(id, **fields)).encode()


def eventually(condition):
    """The first true value of `condition()`."""
    give_up = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < give_up, "the condition never held"
        time.sleep(0.01)
    return value


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def python_path_with(folder):
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


class Stage:
    """The target folder of a scripted worker, which tests/scripted/scripted_service.py describes."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.arguments = ["--target", str(folder)]
        self.environment = {"PYTHONPATH": python_path_with(Path(__file__).with_name("scripted"))}

    def set(self, flag):
        (self.folder / flag).touch()

    def clear(self, flag):
        (self.folder / flag).unlink()

    def started(self):
        return self._notes("started")

    def cancelled(self):
        return self._notes("cancelled")

    def generations(self):
        """The generate requests, as the worker got them."""
        return self._notes("generations")

    def received(self):
        """The rerank and classify requests, as the worker got them."""
        return self._notes("received")

    def options(self):
        """While `note-options` is there: by id, each request's fields after validation."""
        return dict(self._notes("options"))

    def finished(self):
        """The lengths of the generations that ran to their end."""
        return self._notes("finished")

    def pids(self):
        return self._notes("pids")

    def _notes(self, name):
        path = self.folder / name
        return [json.loads(note) for note in path.read_text().split("\n")[:-1]] if path.exists() else []


@contextlib.contextmanager
def running(*arguments, env=None, **streams):
    """A `duoscore` command, killed at the end if it is still there."""
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE} | streams
    with subprocess.Popen([*DUOSCORE, *map(str, arguments)], env=os.environ | (env or {}), **streams) as process:
        try:
            yield process
        finally:
            process.kill()


def run(*arguments, input=b""):
    return subprocess.run([*DUOSCORE, *map(str, arguments)], input=input, capture_output=True, timeout=PATIENCE_S)


def first_line(process, name):
    """The line by which a process says that it has started."""
    line = process.stdout.readline()
    assert line, f"{name} did not start, and ended with status {process.wait(PATIENCE_S)}; see its stderr"
    return line


class Served:
    def __init__(self, process):
        addresses = json.loads(first_line(process, "duoscore serve"))
        self.process, self.url, self.endpoint = process, addresses["http"], addresses["zmq"]
        self.http = httpx.Client(base_url=self.url, timeout=PATIENCE_S, trust_env=False)

    def worker_pid(self):
        """None while no worker is ready."""
        assert self.process.poll() is None, f"duoscore serve ended with status {self.process.returncode}"
        return self.http.get("/ready").json().get("pid")

    def metric(self, name):
        rows = (row.rpartition(" ") for row in self.http.get("/metrics").text.splitlines())
        return next((float(value) for key, _, value in rows if key == name), 0)

    def post(self, id=None, **fields):
        return self.http.post("/v1/systemone", content=line(id, **fields))


@contextlib.contextmanager
def serving(*arguments, wait=True, zmq=True, **options):
    """`duoscore serve` on two free ports of loopback."""
    fronts = ["--http", "127.0.0.1:0", *(["--zmq", "tcp://127.0.0.1:*"] if zmq else [])]
    with running("serve", *fronts, *arguments, **options) as process:
        served = Served(process)
        with served.http:
            if wait:
                eventually(served.worker_pid)
            yield served


def client_of(served, key="local"):
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{served.url}/v1", api_key=key, max_retries=0, timeout=PATIENCE_S, http_client=http)


@contextlib.contextmanager
def connected(endpoint, kind=zmq.DEALER, **options):
    with zmq.Context.instance().socket(kind) as socket:
        for name, value in ({"linger": 0, "rcvtimeo": PATIENCE_S * 1000} | options).items():
            setattr(socket, name, value)
        socket.connect(endpoint)
        yield socket


def receive(socket):
    return json.loads(socket.recv_multipart()[-1])
