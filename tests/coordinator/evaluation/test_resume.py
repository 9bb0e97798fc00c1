import io
import json
import signal
import subprocess
from pathlib import Path

from duoscore.coordinator.evaluation import sources
from duoscore.coordinator.runs import progress
from duoscore.coordinator.supervision.settings import CoordinatorSettings
from labelled import write
from rich.console import Console
from services import DUOSCORE, PATIENCE_S, eventually, request, run

GOLD = {"urgent": False, "team": "tech"}


def test_a_stopped_run_keeps_the_old_file_and_resumes(stage, monkeypatch):
    monkeypatch.chdir(stage.folder)
    rows = [request(n, gold=None if n == 1 else GOLD, do="hold" if n == 4 else "nothing") for n in range(7)]
    command = ["eval", str(write(Path("in.jsonl"), rows)), *stage.arguments, "--save", "saved", "--json", "-"]
    saved, journal = Path("saved"), Path("saved.partial")
    saved.write_text("precious")
    stage.set("hold")
    with subprocess.Popen([*DUOSCORE, *command, "--flips", "--overwrite"], stderr=subprocess.PIPE) as process:
        eventually(lambda: journal.exists() and journal.read_bytes().count(b"\n") == 3)
        process.send_signal(signal.SIGINT)
        assert b"--resume goes on from there" in process.communicate(timeout=PATIENCE_S)[1]
    stage.clear("hold")
    stage.clear("started")
    assert saved.read_text() == "precious" and b"a run that has not finished" in run("eval", journal).stderr
    with journal.open("ab") as file:
        file.write(b'{"status":"ok","id":4,"K"')
    assert b"--flips (on, now off)" in run(*command, "--resume").stderr

    done = run(*command, "--flips", "--resume")
    found = json.loads(done.stdout)
    assert done.returncode == 0 and b"Resuming after 3 rows" in done.stderr
    assert (found["overall"]["requests"], found["unlabelled"]) == (6, 1) and list(Path().glob("saved.*")) == [
        Path("saved.run")
    ]
    assert [json.loads(line).get("id") for line in saved.read_text().splitlines()] == [None, 0, 2, 3, 4, 5, 6]

    whole = saved.read_bytes()
    assert run(*command, "--flips", "--resume").stdout == done.stdout
    write(Path("in.jsonl"), rows[:-1])
    assert b"has changed: the input" in run(*command, "--flips", "--resume").stderr
    assert saved.read_bytes() == whole and stage.started() == [4, 4, 5, 5, 6, 6]


def test_progress_is_logged(stage, monkeypatch):
    monkeypatch.setattr(progress, "_LOG_EVERY_S", 0)
    source = write(stage.folder / "in.jsonl", [request(n, state=str(n), gold=GOLD) for n in range(3)])
    messages = Console(file=io.StringIO())
    sources.load(sources.Input(source), CoordinatorSettings.of(target=stage.folder), messages)
    assert [line[:8] for line in messages.file.getvalue().splitlines()] == ["Scored 1", "Scored 2", "Scored 3"]
