"""`--version`, `--config`, `--log-level`, `--server`, and what a service logs and counts."""

import json
import re
import subprocess
from importlib.metadata import version
from pathlib import Path

import pytest
from duoscore.coordinator.commands.cli import app
from services import PATIENCE_S, QUESTIONS, eventually, line, run, running, serving
from typer.testing import CliRunner


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("q.json").write_text(json.dumps(QUESTIONS))
    Path("in.csv").write_text("text,who\n" + "".join(f"Ticket {n},Ann\n" for n in range(30)))


def command(*arguments):
    """In this process, for commands that start no worker."""
    return CliRunner().invoke(app, list(map(str, arguments)))


def results(path):
    return [json.loads(row) for row in Path(path).read_text().splitlines()]


def test_the_version_is_the_packages():
    assert command("--version").stdout == f"duoscore {version('duoscore')}\n"


def test_a_config_file_gives_defaults_and_flags_override_it(scripted):
    Path("c.yaml").write_text(
        f"server: {scripted.endpoint}\nquestions: q.json\nkeep: [who, text]\nstate: text\n"
        "limit: 5\nprompt_order: question-first\nprior: no\nsheet:\n"
    )
    done = run("score", "in.csv", "--config", "c.yaml", "--limit", 2)
    first, _ = map(json.loads, done.stdout.splitlines())
    assert first["kept"] == {"who": "Ann", "text": "Ticket 0"}
    assert first["options"] == {"_prompt_order": "question-first", "_prior": False}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("target: a\nmax-qeue: 3", "line 2: unknown key 'max-qeue'; did you mean 'max-queue'?"),
        ("config: c.yaml", "unknown key 'config'"),
        ("max_queue: 1\nmax-queue: 2", "set twice"),
        ("target: [a, b]", "takes one value"),
        ("- target", "must hold lines"),
        ("target: [", "is not YAML"),
        ("max-queue: many", "--max-queue"),
        (None, "cannot read"),
    ],
)
def test_a_bad_config_file_is_refused(text, cause):
    if text:
        Path("c.yaml").write_text(text)
    done = command("serve", "--config", "c.yaml")
    assert done.exit_code == 2 and cause in done.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--server", "http://127.0.0.1:1"], "serve --zmq"),
        (["--server", "ipc://none", "--target", "k"], "--target has no effect with --server"),
        (["--server", "ipc://none", "--ray"], "pass one"),
        (["--curve-keys", "keys"], "needs --server"),
    ],
)
def test_options_that_a_server_would_ignore_are_refused(arguments, cause):
    done = command("score", "in.csv", "--questions", "q.json", *arguments)
    assert done.exit_code == 2 and cause in done.stderr


def test_a_run_stops_with_its_service_and_resumes_only_on_the_same_models(stage):
    Path("in.jsonl").write_bytes(b"\n".join([line(0), line(1, do="hold"), line(2)]))
    score = ["score", "in.jsonl", "-o", "out.jsonl", "--resume"]
    stage.set("hold")
    with (
        serving(*stage.arguments) as served,
        running(*score, "--server", served.endpoint, stderr=subprocess.PIPE) as process,
    ):
        eventually(lambda: 1 in stage.started() and Path("out.jsonl").exists() and results("out.jsonl"))
        served.process.kill()
        assert process.wait(PATIENCE_S) == 2 and b"holds the first 1 rows" in process.stderr.read()
    stage.clear("hold")
    with serving(*stage.arguments, "--sparse-stride", 16, wait=False) as served:
        assert b"--sparse-stride (none, now 16)" in run(*score, "--server", served.endpoint).stderr
    assert run(*score, *stage.arguments).returncode == 0
    assert [(row["id"], row["status"]) for row in results("out.jsonl")] == [(n, "ok") for n in range(3)]


def test_eval_fills_questions_and_uses_a_server(scripted):
    Path("q.yaml").write_text('best: {type: choice, instructions: Which one, criteria: {a: "{{a}}", b: "{{b}}"}}')
    Path("in.csv").write_text("text,a,b,best\n" + "".join(f"{n}x,good,bad,a\n{n}y,bad,good,b\n" for n in range(6)))
    options = ["--questions", "q.yaml", "--fill", "--server", scripted.endpoint, "--save", "saved.jsonl"]
    done = run("eval", "in.csv", *options)
    assert done.returncode == 0, done.stderr
    assert [row["Duo"]["answers"]["best"]["choice"] for row in results("saved.jsonl")[1:]] == ["a", "b"] * 6
    assert len(scripted.stage.pids()) == 1


def test_a_real_service_counts_its_work_and_logs_its_models(checkpoints):
    model = ["--target", checkpoints("llama"), "--target-format", "chat", "--device", "cpu"]
    with open("log", "wb") as log, serving(*model, "--max-queue", 8, stderr=log) as served:
        done = run("score", "in.csv", "--questions", "q.json", "--server", served.endpoint, "-o", "out.jsonl")
        assert done.returncode == 0, done.stderr
        routes = [row["optimization"]["k_route"] for row in results("out.jsonl")]
        eventually(lambda: served.metric("duoscore_batch_requests_sum") == 30)
        for kind in ("computed", "cached"):
            total = sum(route[f"{kind}_tokens"] for route in routes)
            assert served.metric(f'duoscore_{kind}_tokens_total{{model="K"}}') == total > 0
        assert served.metric('duoscore_batch_requests_bucket{le="8.0"}') == served.metric(
            "duoscore_batch_requests_count"
        )
        assert served.metric('duoscore_memory_bytes{kind="models"}') > 0
        answered = served.metric('duoscore_requests_total{front="zmq",outcome="ok"}')
        served.process.terminate()
        assert served.process.wait(PATIENCE_S) == 0
    text = Path("log").read_text()
    assert f"K is {checkpoints('llama')} (chat, fp32, on the CPU)." in text
    counts = re.findall(r"ZMQ requests: \d+ \(.*?(\d+) ok", text)
    assert sum(map(int, counts)) == answered >= 30


def test_a_workers_warnings_are_plain_and_follow_the_log_level(stage):
    stage.set("warn-loading")
    score = ["score", "in.csv", "--questions", "q.json", "--limit", 1, *stage.arguments]
    assert b"\nduoscore: loading is slow\n" in run(*score).stderr
    assert b"loading is slow" not in run(*score, "--log-level", "error").stderr
