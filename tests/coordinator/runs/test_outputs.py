import csv
import gzip
import io
import json
import os
import random
import subprocess
import time

import psutil
import pyarrow.parquet as pq
import pytest
from duoscore.coordinator.evaluation import origins
from duoscore.coordinator.runs.progress import pace
from duoscore.coordinator.runs.record import Loaded, RunRecord
from duoscore.coordinator.runs.results import Results, result_line
from duoscore.coordinator.tables import Source
from duoscore.coordinator.tables.result_tables import write_table
from duoscore.protocol.errors import StartupError
from duoscore.protocol.provenance import Provenance
from duoscore.protocol.settings import Settings
from services import BIG_NUMBER, QUESTIONS, eventually, line, run, running


def results(path):
    return [json.loads(result) for result in path.read_bytes().splitlines()]


def size(path):
    return path.stat().st_size if path.exists() else 0


def test_a_run_killed_ten_times_gives_each_row_once_and_in_order(stage):
    source, out = stage.folder / "in.jsonl", stage.folder / "out.jsonl"
    lines = [line(n, gold={"team": "tech"}) if n % 500 else b"bad" for n in range(1, 4001)]
    source.write_bytes(b"\n".join(lines))
    command, chance = ["score", source, *stage.arguments, "-o", out, "--resume"], random.Random(0)
    for kill in range(10):
        workers, goal = len(stage.pids()), size(out) + chance.randrange(1, 100_000)
        with running(*command) as score:
            # Some die as their worker loads, or as the file is being opened.
            eventually(lambda: size(out) >= goal if kill % 3 else len(stage.pids()) > workers)  # noqa: B023
            score.kill()
        if kill % 2 and size(out):
            os.truncate(out, size(out) - chance.randrange(1, 200))
    done = run(*command)
    got = results(out)
    assert [result["line"] for result in got] == list(range(1, 4001))
    assert all(r["id"] == r["line"] and r["gold"] == {"team": "tech"} for r in got if r["line"] % 500)
    assert done.returncode == 1 and b"Scored 3,992 of 4,000" in done.stderr and b"first on line 500" in done.stderr


def test_a_killed_table_is_absent_until_it_is_resumed(stage):
    source, out = stage.folder / "in.jsonl", stage.folder / "out.parquet"
    source.write_bytes(b"\n".join([line(1), line(2, do="hold"), b"bad"]))
    out.write_text("an earlier run")
    command = ["score", source, *stage.arguments, "-o", out]
    stage.set("hold")
    with running(*command, "--overwrite"):
        eventually(lambda: size(stage.folder / "out.parquet.partial"))
        assert b"another run is writing" in run(*command, "--resume").stderr
    stage.clear("hold")
    assert out.read_text() == "an earlier run"

    weights = stage.folder / "model.safetensors"
    weights.write_text("retrained")
    assert b"has changed: K's weights" in run(*command, "--resume").stderr
    weights.unlink()
    assert run(*command, "--resume").returncode == 1
    rows = pq.read_table(out).to_pylist()
    assert [(row["line"], row["id"], row["team"]) for row in rows] == [(1, 1, "tech"), (2, 2, "tech"), (3, None, None)]
    assert rows[0]["team.p.tech"] + rows[0]["team.p.billing"] == pytest.approx(1) and "JSON" in rows[2]["error"]
    assert stage.started().count(1) == 1 and sorted(stage.folder.glob("*out*")) == [
        out,
        out.with_suffix(".parquet.run"),
    ]


def test_rows_are_not_spent_when_no_worker_can_be_had(stage):
    source, out = stage.folder / "in.jsonl", stage.folder / "out.jsonl"
    source.write_bytes(b"\n".join([line(1), line(2, do="die"), line(3)]))
    stage.set("hold")
    with running("score", source, *stage.arguments, "-o", out, "--max-restarts", 0, stderr=subprocess.PIPE) as score:
        eventually(lambda: size(out))
        stage.clear("hold")
        assert b"--resume goes on" in score.stderr.read() and score.wait() == 2
    assert [result["id"] for result in results(out)] == [1]


ORIGIN = Provenance(K={"name": "k", "fingerprint": "as it ran"}, U=None, calibrated=False)


class Run:
    """A run of two rows that stopped after the first."""

    def __init__(self, folder, name="out.jsonl"):
        self.folder, self.out, self.state = folder, folder / name, ()
        self.options = {"target": "k", "scorer": "u", "calibration": folder / "calibration"}
        self.loaded, self.reading = {"K's scheme": "fp8"}, {}
        self.write("in.csv", "a,b\n1,2\n3,4")
        self.write("questions", json.dumps(QUESTIONS))
        self.write("calibration", "{}")
        self.resume()

    def write(self, name, text):
        (self.folder / name).write_text(text)

    def resume(self, overwrite=False, error=None):
        source, settings = (
            Source(self.folder / "in.csv", self.folder / "questions", self.state, **self.reading),
            Settings(**self.options),
        )
        found, rows = Results(self.out, source, settings, overwrite, resume=not overwrite), source.rows(settings)
        found.skip_done(rows)
        with found.open(Loaded(origin=ORIGIN, facts=self.loaded)) as append:
            if row := next(rows, None):
                append(result_line(row, b'{"status":"error","id":null,"error":"bad"}'))
                found.tally.add(row.number, "bad", None)
            if error:
                raise error
        return found.tally


CHANGES = {
    "the input": lambda run: run.write("in.csv", "a,b\n1,2\n3,5"),
    "the questions": lambda run: run.write("questions", json.dumps(QUESTIONS).replace("calm", "quiet")),
    "--state": lambda run: setattr(run, "state", ["a"]),
    r"the model K \(k, now other\)": lambda run: run.options.update(target="other"),
    "the model U": lambda run: run.options.update(scorer=None),
    "U's role": lambda run: run.options.update(scorer=None, drafter="u"),
    "--scheme for U": lambda run: run.options.update(scheme="fp8,int8"),
    r"K's scheme \(fp8, now bf16\)": lambda run: run.loaded.update({"K's scheme": "bf16"}),
    "format option for K": lambda run: run.options.update(target_format="cloze"),
    "the calibration": lambda run: run.write("calibration", "{ }"),
    "--encoding": lambda run: run.reading.update(encoding="cp1252"),
    "--no-header": lambda run: run.reading.update(columns=[]),
    "line 1 .* not as it was written": lambda run: run.write("out.jsonl", "my notes"),
    "replaced or edited": lambda run: run.write("out.jsonl", run.out.read_text().replace("bad", "sad")),
    "has version 2": lambda run: run.write("out.jsonl.run", '{"version": 2}'),
    "damaged": lambda run: run.write("out.jsonl.run", "{"),
    "without": lambda run: (run.folder / "out.jsonl.run").unlink(),
}


@pytest.mark.parametrize("cause", CHANGES)
def test_a_run_is_not_resumed_as_another(tmp_path, cause):
    stopped = Run(tmp_path)
    CHANGES[cause](stopped)
    before = stopped.out.read_bytes()
    with pytest.raises(StartupError, match=cause):
        stopped.resume()
    assert stopped.out.read_bytes() == before


def test_a_finished_table_is_left_as_it_is_and_keeps_its_failures(tmp_path):
    done = Run(tmp_path, "out.csv")
    before = done.out.stat().st_mtime_ns
    assert done.resume().failed == 1 and done.out.stat().st_mtime_ns == before
    done.write("in.csv", "a,b\n5,6")
    with pytest.raises(StartupError, match="the input"):
        done.resume()
    (tmp_path / "out.csv.run").unlink()
    with pytest.raises(StartupError, match="--overwrite"):
        done.resume()


@pytest.mark.parametrize("change", [lambda text: text.replace("bad", "sad"), lambda text: text[:9], "{0}{0}".format])
def test_a_table_that_was_changed_is_not_taken_for_finished(tmp_path, change):
    done = Run(tmp_path, "out.csv")
    done.write("out.csv", change(done.out.read_text()))
    with pytest.raises(StartupError, match="replaced or edited"):
        done.resume()


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_old_results_stay_until_those_that_replace_them_are_whole(tmp_path, name):
    done = Run(tmp_path, name)
    (real := done.out.rename(tmp_path / "real")).chmod(0o600)
    done.out.symlink_to(real)
    before = real.read_bytes()
    done.write("in.csv", "a,b\n\n5,6\n7,8")
    with pytest.raises(KeyboardInterrupt):
        done.resume(overwrite=True, error=KeyboardInterrupt)
    assert real.read_bytes() == before and RunRecord.load(done.out).describes(done.out)
    assert (tmp_path / f"{name}.partial").stat().st_mode & 0o777 == 0o600
    assert done.resume().rows == 2 and real.read_text().count("bad") == 2
    assert done.out.is_symlink() and real.stat().st_mode & 0o777 == 0o600 and not list(tmp_path.glob("*partial*"))
    assert done.resume().rows == 2


def test_a_file_that_appears_during_the_run_is_not_replaced(tmp_path):
    (tmp_path / "in").write_bytes(line())
    found = Results(out := tmp_path / "out.csv", Source(tmp_path / "in"), Settings(), overwrite=False, resume=False)
    with pytest.raises(StartupError, match="another program"), found.open(Loaded(origin=ORIGIN, facts={})):
        out.write_text("precious")
    assert out.read_text() == "precious"


@pytest.mark.parametrize(
    ("precious", "role", "out", "flag", "cause"),
    [
        ("mine.run", None, "mine", None, "mine.run exists"),
        ("mine.run", None, "mine", "resume", "mine.run exists"),
        ("t.csv.partial", None, "t.csv", None, "t.csv.partial exists"),
        ("t.csv.partial", None, "t.csv", "resume", "cannot resume without"),
        ("t.csv.partial.run", None, "t.csv", None, "t.csv.partial.run exists"),
        ("in.run", "input", "in", "overwrite", "is the input"),
        ("t.csv.partial", "input", "t.csv", "overwrite", "is the input"),
        ("c.json", "calibration", "c.json", "overwrite", "is the input"),
        ("c.run", "calibration", "c", "overwrite", "is the input"),
        ("config.json", None, "config.json", "overwrite", "is the input"),
    ],
)
def test_side_files_and_inputs_are_never_replaced(tmp_path, precious, role, out, flag, cause):
    (precious := tmp_path / precious).write_bytes(line())
    (source := precious if role == "input" else tmp_path / "requests").write_bytes(line())
    settings = Settings(target=tmp_path, calibration=precious if role == "calibration" else None)
    with pytest.raises(StartupError, match=cause):
        Results(tmp_path / out, Source(source), settings, flag == "overwrite", flag == "resume")
    assert precious.read_bytes() == line()


def test_the_options_for_reading_reach_every_command(stage):
    source, questions, out = (stage.folder / name for name in ("in.txt.gz", "questions.json", "out.jsonl"))
    questions.write_text(json.dumps(QUESTIONS))
    source.write_bytes(gzip.compress("".join(f"{n}\té{n}\tyes\r\n" for n in range(12)).encode("utf-16")))
    options = [source, "--questions", questions, "--encoding", "utf-16", *stage.arguments]
    assert run("score", *options, "--no-header", "--state", 2, "-o", out).returncode == 0
    assert [result["line"] for result in results(out)] == list(range(1, 13))
    for command in (["eval"], ["calibrate", "-o", "-"]):
        assert b"Used 12 labelled" in run(*command, *options, "--columns", "id, text, urgent").stderr


def test_results_name_the_weights_that_gave_them(tmp_path):
    assert origins.recorded(Run(tmp_path).out, pytest.fail).origin == ORIGIN


def test_a_record_of_version_1_still_resumes(tmp_path):
    """If this fails, users' unfinished runs no longer resume: keep reading this form, under a new version."""
    stopped = Run(tmp_path)
    facts = {
        "the input": "sha256:0c7519a734cd41ac2c8fcc599c713091d0dddb2ccd90ecad7f30e4d9575aed40",
        "the questions": "sha256:a24c6424eaccce801ebccbec1932f17164b8a4d7455edc444fe9eb764e91eefb",
        "the calibration": "sha256:44136fa355b3678a1146ad16f7e8649e94fb4fc21fe77e8310c060f61caaff8a",
        "U's role": "scorer",
        "the model K": "k",
        "the model U": "u",
        "K's scheme": "fp8",
    }
    stopped.write(
        "out.jsonl.run",
        json.dumps({"version": 1, "origin": {"K": {"name": "k"}, "U": None, "calibrated": True}, "facts": facts}),
    )
    stopped.options["batch_tokens"] = 64  # How fast it runs may change.
    stopped.resume()
    assert [result["line"] for result in results(stopped.out)] == [2, 3]


def test_a_table_is_safe_in_a_spreadsheet_and_loses_nothing(tmp_path):
    ids = ["=1+1", " @SUM(A1)", "-2+3", "\tx", "007", -5, BIG_NUMBER, "é;=1"]
    choice = {"type": "choice", "choice": "+cmd", "confidence": 1.0, "probabilities": {"+cmd": 1.0}}
    answers = {"=q": choice, "id": {"type": "noul", "noul": 0.25}}
    lines = [{"status": "ok", "id": id, "Duo": {"answers": answers}, "gold": {"id": True}, "line": 1} for id in ids]
    (journal := tmp_path / "journal").write_text("\n".join(map(json.dumps, lines)))
    write_table(journal, tmp_path / "out.csv")
    header, *rows = csv.reader(io.StringIO((tmp_path / "out.csv").read_text("utf-8-sig")))
    assert header == ["line", "id", "'=q", "'=q.confidence", "'=q.p.+cmd", "id (2)", "gold.id", "error"]
    assert rows[0] == ["1", "'=1+1", "'+cmd", "1.0", "1.0", "0.25", "true", ""]
    assert [row[1] for row in rows[1:]] == ["' @SUM(A1)", "'-2+3", "'\tx", "007", "-5", str(BIG_NUMBER), "é;=1"]
    write_table(journal, tmp_path / "out.parquet")
    table = pq.read_table(tmp_path / "out.parquet")
    assert table["id"].to_pylist() == list(map(str, ids)) and table.schema.metadata[b"duoscore.version"] == b"1"


def test_progress_gives_the_rate_and_the_time_left():
    assert pace(1000, 10_000, 2.5) == "Scored 1,000 of 10,000, 2.5 a second, 1:00:00 left"
    assert pace(1000, None, 250) == "Scored 1,000, 250 a second"


@pytest.mark.skipif(os.environ.get("DUOSCORE_SOAK") != "full", reason="takes minutes; set DUOSCORE_SOAK=full")
def test_memory_is_flat_from_10_000_to_100_000_rows(tmp_path, checkpoints):
    source, questions, out = tmp_path / "in.csv", tmp_path / "questions.json", tmp_path / "out.jsonl"
    questions.write_text(json.dumps({"urgent": QUESTIONS["urgent"]}))
    source.write_text("id,text\n" + "".join(f"{n},Order {n} is late\n" for n in range(100_000)))
    options = ["--questions", questions, "--target", checkpoints("llama"), "--cache-bytes", "16MiB"]
    memory = []
    with (
        running("score", source, *options, "-o", out) as score,
        open(eventually(lambda: size(out) and out), "rb") as file,
    ):
        rows = 0
        for mark in (10_000, 99_000):
            while (rows := rows + file.read().count(b"\n")) < mark:
                assert score.poll() is None
                time.sleep(0.05)
            coordinator = psutil.Process(score.pid)
            memory.append([process.memory_info().rss / 2**20 for process in (coordinator, *coordinator.children())])
        assert score.wait() == 0
    print(f"MiB of the coordinator and the worker: {memory}")
    assert all(late < early * 1.1 for early, late in zip(*memory, strict=True))
