"""What a peer is sent. test_bench.py runs the command against duoscore's own service."""

import json
import subprocess
import sys
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from os.path import commonprefix

import pytest
from duoscore.bench.peer import WAYS, Peer
from duoscore.bench.prompts import Prompts
from duoscore.bench.workloads import FILES, WORKLOADS
from duoscore.protocol.errors import StartupError
from duoscore.protocol.settings import Settings
from harness import Worker

SIX = replace(WORKLOADS["six"], requests=2, salt=7)


class Recorder(BaseHTTPRequestHandler):
    """Keeps each call's prompts, and reports their tokens as a server with a perfect prefix cache would."""

    def do_GET(self):
        self.answer(200, {"data": [{"id": "first"}, {"id": "second"}]})

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompts = body["prompt"] if isinstance(body["prompt"][0], list) else [body["prompt"]]
        if self.headers["Authorization"] != server.authorization:
            return self.answer(401, {})
        if (self.path, body["model"], body["max_tokens"]) != ("/v1/completions", "first", 1):
            return self.answer(404, {})
        if len(prompts) > server.most_prompts:
            return self.answer(400, {"error": "one prompt a call"})
        if len(server.prompts) >= server.fails_after:
            return self.answer(200, {"choices": []})
        if server.meeting:
            server.meeting.wait(60)
        with server.lock:
            cached = 0
            for prompt in prompts:
                cached += max((len(commonprefix([prompt, seen])) for seen in server.prompts), default=0)
                server.prompts.append(prompt)
        usage = {"prompt_tokens": sum(min(len(prompt), server.context) for prompt in prompts)}
        self.answer(
            200, {"choices": [{}] * len(prompts), "usage": usage | {"prompt_tokens_details": {"cached_tokens": cached}}}
        )

    def answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size, most_prompts, context, authorization, meeting = 256, 64, 10**6, None, None
    fails_after = 10**6


@pytest.fixture
def server(monkeypatch):
    monkeypatch.delenv("DUO_PEER_KEY", raising=False)
    with Server(("127.0.0.1", 0), Recorder) as server:
        server.url, server.prompts, server.lock = f"http://127.0.0.1:{server.server_port}", [], threading.Lock()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def prompts(checkpoints):
    return Prompts.open(Settings.of(target=checkpoints("llama"), target_format="chat"))


@pytest.fixture(scope="module")
def ours(checkpoints, prompts):
    """The tokens that a worker reads for each request of SIX."""
    with Worker(checkpoints("llama"), target_format="chat") as worker:
        requests = [worker.prompts(SIX.request(prompts.prose, seed)) for seed in range(2)]
    return [[[*prompt.state.tolist(), *prompt.rest.tolist()] for prompt in request] for request in requests]


@pytest.mark.parametrize("way", WAYS)
def test_each_way_sends_the_workers_own_tokens(server, prompts, ours, way):
    Peer(server.url + "/v1/", None, way).measure(prompts, SIX)
    sent = server.prompts[3:]  # After the probe and the warm-up.
    for request in ours:
        if way.startswith("prefix"):
            assert sent.pop(0) == commonprefix(request)
        assert sorted(sent.pop(0) for _ in request) == sorted(request)
    assert not sent


def test_concurrent_calls_are_all_under_way_at_once(server, prompts, ours):
    peer = Peer(server.url, None, "concurrent")
    server.meeting = threading.Barrier(6)
    peer._time(prompts.jobs(SIX)[0], WAYS["concurrent"])
    assert sorted(server.prompts[1:]) == sorted(ours[0])


def test_the_trials_leave_the_timed_text_uncached_and_skip_a_way_that_is_refused(server, prompts, ours, caplog):
    server.most_prompts = 1
    timed = Peer(server.url, None, None).measure(prompts, SIX)
    trials = timed["trials_ms_per_1000_tokens"]
    assert list(trials) == ["in-turn", "concurrent", "prefix-concurrent"]
    assert timed["way"] == min(trials, key=trials.get)
    assert "one prompt a call" in caplog.text
    state = len(commonprefix(ours[0])) - len(commonprefix([ours[0][0], ours[1][0]]))
    assert 100 < state < timed["computed_tokens"] - 6 * 30 < 2 * state


def test_a_files_rows_pay_for_their_common_prefix_once(server, prompts):
    timed = Peer(server.url, None, "prefix-list").measure(prompts, replace(FILES["labels"], requests=70))
    prefix, *rows = server.prompts[-71:]
    assert len(prefix) > 700
    own = sum(len(row) - len(prefix) for row in rows)
    assert timed["computed_tokens"] == pytest.approx((len(prefix) + own) / 70, abs=3)


def test_a_peer_that_cuts_prompts_short_is_refused(server, prompts):
    server.context = 100
    with pytest.raises(StartupError, match="cut short"):
        Peer(server.url, None, None).measure(prompts, SIX)


@pytest.mark.parametrize(("workload", "table"), [("six", "latencies"), ("bulk", "files")])
def test_a_peer_that_fails_during_the_run_costs_none_of_our_results(server, checkpoints, tmp_path, workload, table):
    server.fails_after, out = 1, tmp_path / "out.json"
    options = f"--target-format=chat --workloads={workload} --requests=2 --load=none --no-baselines".split()
    command = [sys.executable, "-m", "duoscore.bench", "--target", checkpoints("llama"), *options]
    done = subprocess.run([*command, "--peer", server.url, "--json", out], capture_output=True, text=True)
    assert done.returncode == 2
    assert "it has no usage.prompt_tokens" in done.stderr and f"the peer failed on {workload}" in done.stderr
    assert f"| {workload} " in done.stdout
    (row,) = json.loads(out.read_text())[table]
    assert (row["workload"], row.get("peer")) == (workload, None)


def test_a_missing_key_a_wrong_model_and_a_closed_port_are_named(server, monkeypatch):
    server.authorization = "Bearer local"
    with pytest.raises(StartupError, match="DUO_PEER_KEY"):
        Peer(server.url, None, None)
    monkeypatch.setenv("DUO_PEER_KEY", "local")
    assert Peer(server.url, None, None).model == "first"
    with pytest.raises(StartupError, match="answered 404"):
        Peer(server.url, "third", None)
    with Server(("127.0.0.1", 0), Recorder, bind_and_activate=False) as deaf:
        deaf.server_bind()
        with pytest.raises(StartupError, match="did not answer"):
            Peer(f"http://127.0.0.1:{deaf.server_port}", None, None)
