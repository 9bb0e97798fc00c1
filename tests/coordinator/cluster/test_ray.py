import contextlib
import json
import secrets
import signal
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import psutil
import pytest
from duoscore.coordinator.cluster.connection import PRIVATE_ENVIRONMENT, Placement, portable
from duoscore.coordinator.supervision.settings import CoordinatorSettings
from duoscore.protocol.errors import StartupError
from harness import REQUEST, Oracle, Worker, shares
from services import (
    H2C,
    PATIENCE_S,
    QUESTIONS,
    Served,
    Stage,
    eventually,
    first_line,
    is_gone,
    line,
    request,
    run,
    running,
)
from topics import ROWS, STUDENT, enter_folder
from typesafe_sdk import TypeSafeClient


@pytest.fixture
def private(monkeypatch):
    """Keeps Ray on loopback, and its files to this test. Its sockets need a shorter path than pytest's."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        for name, value in (PRIVATE_ENVIRONMENT | {"RAY_TMPDIR": folder}).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
        yield


@pytest.fixture
def two_nodes(stage, private):
    command = [sys.executable, Path(__file__).with_name("two_nodes.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as cluster:
        yield first_line(cluster, "the Ray cluster of two nodes").strip()


def answers(path):
    return [json.loads(result) | {"optimization": None} for result in path.read_bytes().splitlines()]


def listening(root):
    """The addresses on which a process's descendants listen. None may be the dashboard, which asks the clouds."""
    addresses = set()
    for process in root.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            assert not any(word.endswith("dashboard.py") for word in process.cmdline())
            addresses |= {link.laddr.ip for link in process.net_connections() if link.status == psutil.CONN_LISTEN}
    return addresses


def test_two_nodes_and_a_killed_actor_give_a_single_workers_output(stage, two_nodes):
    source, alone, out = (stage.folder / name for name in ("in.jsonl", "alone.jsonl", "out.jsonl"))
    lines = [line(n, do="hold" if n >= 100 else "nothing", gold={"team": "tech"}) for n in range(300)]
    lines[7], lines[150] = b"{cut short", b""
    source.write_bytes(b"\n".join(lines))
    (system := stage.folder / "system.txt").write_text("Be strict.")
    arguments = [*stage.arguments, "--prompt-order", "question-first", "--system-file", system]
    assert run("score", source, *arguments, "-o", alone).returncode == 1

    # The run on Ray goes on from one that a single worker left, in the middle of a line.
    out.write_bytes(b"".join(alone.read_bytes().splitlines(keepends=True)[:21])[:-9])
    out.with_name("out.jsonl.run").write_bytes(alone.with_name("alone.jsonl.run").read_bytes())
    with contextlib.closing(sqlite3.connect(f"{out}.run")) as store, store:
        store.execute("DELETE FROM answers")
    stage.clear("started")
    stage.set("hold")
    with running("score", source, *arguments, "-o", out, "--resume", "--ray", two_nodes) as score:
        eventually(lambda: score.poll() is not None or sum(id >= 100 for id in stage.started()) == 2)
        workers = stage.pids()[1:]
        actors = [psutil.Process(pid).parent() for pid in workers]
        assert len({actor.ppid() for actor in actors}) == 2, "one worker on each node"
        actors[0].kill()
        eventually(lambda: is_gone(workers[0]) and len(stage.pids()) > 3)
        stage.clear("hold")
        assert score.wait(PATIENCE_S) == 1
    assert answers(out) == answers(alone) and len(answers(out)) == 299
    assert set(answers(out)[-1]["options"]) == {"_prompt_order", "_system"}
    # One for the run alone, two on Ray, and at least one in the place of the lost one.
    assert min(stage.started()) == 20 and len(stage.pids()) >= 4
    eventually(lambda: all(map(is_gone, stage.pids())))


def test_a_real_model_on_a_private_ray_answers_as_transformers_does(checkpoints, private, tmp_path):
    requests = [REQUEST | {"id": n, "state": f"Order {n} was due on Monday."} for n in range(3)]
    source, out = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\n".join(map(json.dumps, requests)))
    done = run("score", source, "--target", checkpoints("llama"), "--device=cpu", "-o", out, "--ray")
    assert done.returncode == 0, done.stderr
    with Worker(checkpoints("llama")) as worker:
        oracle = Oracle(checkpoints("llama"))
        for asked, result in zip(requests, answers(out), strict=True):
            assert shares(result["K"]) == pytest.approx(oracle.shares(worker, asked), abs=1e-4)


def test_a_table_is_reranked_on_ray_as_by_a_single_worker(stage, private):
    source, alone, out = (stage.folder / name for name in ("in.csv", "alone.jsonl", "out.jsonl"))
    source.write_text("id,query,document\n" + "".join(f"{n},q,{'d' * n}\n" for n in range(1, 6)))
    command = ["score", source, *stage.arguments, "--kind", "rerank", "--max-tokens-per-doc", 4]
    assert run(*command, "-o", alone).returncode == run(*command, "-o", out, "--ray").returncode == 0
    assert answers(out) == answers(alone)
    assert [each["Duo"]["results"][0]["relevance_score"] for each in answers(out)] == [
        0.002,
        0.004,
        0.006,
        0.008,
        0.008,
    ]


def test_a_student_spares_workers_on_ray_the_same_rows_as_a_single_worker(private, tmp_path, monkeypatch):
    enter_folder(tmp_path, monkeypatch)
    command = ["score", "in.csv", "--questions", "q.json", "--state", "text", "--target", "k", *STUDENT]
    assert run(*command, "-o", "alone.csv").returncode == 0
    Path("k/asked").unlink()
    done = run(*command, "-o", "out.csv", "--ray", "--workers", 2)
    assert done.returncode == 0 and b"and the student the rest" in done.stderr, done.stderr
    assert Path("out.csv").read_bytes() == Path("alone.csv").read_bytes()
    assert len(Stage("k").pids()) == 1 + 2 and len(Stage("k")._notes("asked")) < 0.5 * ROWS


def test_serve_offers_the_same_api_and_keeps_a_state_on_one_replica(stage, private):
    options = ["--workers", 2, "--http", "127.0.0.1:0", "--api-key", "local", "--max-line-bytes", 100_000]
    with running("serve", "--ray", *stage.arguments, *options) as process:
        served = Served(process)
        with served.http, TypeSafeClient(base_url=served.url, api_key="local", timeout=PATIENCE_S) as client:
            assert served.post().status_code == 401
            # The key comes first, so that a stranger's body is neither read nor unpacked.
            assert served.post(state="x" * 200_000).status_code == 401
            assert served.http.post("/rerank", content=b"a", headers={"content-encoding": "zstd"}).status_code == 401
            served.http.headers["authorization"] = "Bearer local"
            assert served.post(state=7).status_code == 422
            assert served.post(state="x" * 200_000).status_code == 413
            upgrading = served.http.post("/v1/systemone", headers=H2C)
            assert (upgrading.status_code, "set the client to HTTP/1.1" in upgrading.text) == (400, True)
            assert client.system_one(state="Hello", questions=QUESTIONS).answers["team"].choice == "tech"

            ranked = served.http.post("/v2/rerank", json={"query": "Which?", "documents": ["a", "longer"]})
            assert [rank["index"] for rank in ranked.json()["results"]] == [1, 0]
            assert "cannot serve classify" in served.http.post("/classify", json={"input": "a"}).text
            assert served.http.post("/v1/explain", content=line()).json()["K"] == {"prompts": {}}

            # The metrics are always one replica's, so it must have had all of a state's requests or none.
            counts, counted = set(), 'duoscore_http_responses_total{route="/v1/systemone",status="200"}'
            for number in range(40):
                state, before = f"ticket {number} " * 100, served.metric(counted)
                client.system_one(state=state, questions={"urgent": QUESTIONS["urgent"]})  # It compresses.
                served.post(state=state)
                served.http.post("/v1/systemone", content=json.dumps(request(state=state), indent=1))
                counts.add(served.metric(counted) - before)
                if number >= 5 and len(counts) > 1:
                    break
            assert counts == {0, 3}

            chat = {"model": "duoscore", "messages": [{"role": "user", "content": "go on"}], "stream": True}
            with served.http.stream("POST", "/v1/chat/completions", json=chat | {"id": "chat"}) as response:
                assert next(response.iter_lines()).startswith("data: ")
            eventually(stage.cancelled)

            stage.set("hold")
            with pytest.raises(httpx.ReadTimeout):
                served.http.post("/v1/systemone", content=line("left", do="hold"), timeout=2)
            eventually(lambda: "left" in stage.cancelled() or "left" not in stage.started())
            stage.clear("hold")

        assert listening(psutil.Process(process.pid)) <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
        process.send_signal(signal.SIGTERM)
        assert process.wait(PATIENCE_S) == 0
    assert len(stage.pids()) == 2
    eventually(lambda: all(map(is_gone, stage.pids())))


def test_every_path_means_the_same_in_an_actors_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = [
        "target",
        "scorer",
        "calibration",
        "target_adapter",
        "scorer_adapter",
        "target_template",
        "scorer_template",
    ]
    for name in names:
        Path(name).touch()
    moved = portable(CoordinatorSettings(**{name: name for name in names}, tokenizer="target,scorer"))
    assert [getattr(moved, name) for name in names] == [str(tmp_path / name) for name in names]
    assert moved.tokenizer == f"{tmp_path}/target,{tmp_path}/scorer"


@pytest.mark.parametrize(
    ("device", "workers", "expected"),
    [(None, None, (6, 0, 1)), ("cuda", 2, (2, 0, 1)), ("cpu", None, (2, 8, 0)), ("cpu", 6, (6, 4, 0))],
)
def test_there_is_a_worker_for_each_gpu_or_a_share_of_the_cores(device, workers, expected):
    assert Placement.on([{"CPU": 16, "GPU": 4}, {"CPU": 8, "GPU": 2}, {}], device, workers) == Placement(*expected)


@pytest.mark.parametrize(("device", "workers", "gpus"), [(None, 3, 2), ("cuda", None, 0), ("cuda:1", None, 2)])
def test_a_pool_that_could_never_start_is_refused(device, workers, gpus):
    with pytest.raises(StartupError, match="GPU"):
        Placement.on([{"CPU": 8, "GPU": gpus}], device, workers)
