import csv
import gzip
import io
import json
import os
import random
import resource
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import Future

import psutil
import pyarrow.parquet as pq
import pytest
from duoscore.coordinator.evaluation import origins
from duoscore.coordinator.runs.backends import Backend
from duoscore.coordinator.runs.progress import pace
from duoscore.coordinator.runs.score import score_file
from duoscore.coordinator.runs.store import manifest_of
from duoscore.coordinator.supervision.description import Description
from duoscore.coordinator.supervision.settings import CoordinatorSettings
from duoscore.coordinator.tables import Source
from duoscore.protocol.errors import InvalidRequest, StartupError
from duoscore.protocol.provenance import Provenance
from duoscore.protocol.replies import ErrorReply, ModelInfo
from result_files import read_results, write_table
from services import BIG_NUMBER, QUESTIONS, eventually, line, run, running


def size(path):
    return path.stat().st_size if path.exists() else 0


def test_a_run_killed_ten_times_gives_each_row_once_and_in_order(stage):
    source, out = stage.folder / "in.jsonl", stage.folder / "out.jsonl"
    lines = [line(n, state=str(n), gold={"team": "tech"}) if n % 500 else b"bad" for n in range(1, 4001)]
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
    got = read_results(out)
    assert [result["line"] for result in got] == list(range(1, 4001))
    assert all(r["id"] == r["line"] and r["gold"] == {"team": "tech"} for r in got if r["line"] % 500)
    assert done.returncode == 1 and b"Scored 3,992 of 4,000" in done.stderr and b"first on line 500" in done.stderr


def test_a_killed_table_is_absent_until_it_is_resumed(stage):
    source, out = stage.folder / "in.jsonl", stage.folder / "out.parquet"
    source.write_bytes(b"\n".join([line(1), b"bad", line(3, do="hold")]))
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
    assert [(row["line"], row["id"], row["team"]) for row in rows] == [(1, 1, "tech"), (2, None, None), (3, 3, "tech")]
    assert rows[0]["team.p.tech"] + rows[0]["team.p.billing"] == pytest.approx(1) and "JSON" in rows[1]["error"]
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
    assert [result["id"] for result in read_results(out)] == [1]


class Failing(Backend):
    """Loads nothing, and fails every row."""

    def __init__(self, settings, scheme):
        super().__init__()
        self.settings, self.scheme = settings, scheme

    def _start(self):
        def submit(_):
            (reply := Future()).set_result(ErrorReply.of(InvalidRequest("bad")).line())
            return reply

        described, info = Description.of(self.settings), ModelInfo.model_construct(format="chat", scheme=self.scheme)
        return submit, described.with_provenance(described.provenance.confirmed(info, info))


class Run:
    """A run of two rows, both of which fail. JSON lines have lost the second."""

    def __init__(self, folder, name="out.jsonl"):
        self.folder, self.out, self.reading, self.scheme = folder, folder / name, {}, "fp8"
        for model in ("k", "u", "other"):
            (folder / model).mkdir()
            self.write(f"{model}/model.safetensors", model)
        self.options = {"target": folder / "k", "scorer": folder / "u", "calibration": folder / "calibration"}
        self.write("in.csv", "a,b\n1,2\n3,4")
        self.write("questions", json.dumps(QUESTIONS))
        self.write("calibration", json.dumps({"version": 3, "K": {"name": "k", "temperatures": {}}}))
        self.resume()
        if name.endswith(".jsonl"):
            self.out.write_bytes(self.out.read_bytes().splitlines(keepends=True)[0])

    def write(self, name, text):
        (self.folder / name).write_text(text)

    def resume(self, overwrite=False, stage=lambda run: run.answer()):
        source = Source(self.folder / "in.csv", self.folder / "questions", **self.reading)
        backend = Failing(settings := CoordinatorSettings(**self.options), self.scheme)
        flags = {"overwrite": overwrite, "resume": not overwrite}
        return score_file(settings, source, self.out, **flags, backend=lambda *_: backend, stage=stage)


def stopping(run):
    yield next(run.answer())
    raise KeyboardInterrupt


CHANGES = {
    "the input": lambda run: run.write("in.csv", "a,b\n1,2\n3,5"),
    "the questions": lambda run: run.write("questions", json.dumps(QUESTIONS).replace("calm", "quiet")),
    "--state": lambda run: run.reading.update(state=["a"]),
    "K's weights": lambda run: run.options.update(target=run.folder / "other"),
    "the model U": lambda run: run.options.update(scorer=None),
    "scorer, now drafter": lambda run: run.options.update(scorer=None, drafter=run.folder / "u"),
    r"K's scheme \(fp8, now bf16\)": lambda run: setattr(run, "scheme", "bf16"),
    "U's tokenizer": lambda run: run.write("u/tokenizer.json", "{}"),
    "the calibration": lambda run: run.write("calibration", (run.folder / "calibration").read_text() + " "),
    "--encoding": lambda run: run.reading.update(encoding="cp1252"),
    "--no-header": lambda run: run.reading.update(columns=[]),
    "line 1 .* not as it was written": lambda run: run.write("out.jsonl", "my notes"),
    "replaced or edited": lambda run: run.write("out.jsonl", run.out.read_text().replace("bad", "sad")),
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
    assert done.resume() == 1 and done.out.stat().st_mtime_ns == before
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
        done.resume(overwrite=True, stage=stopping)
    assert real.read_bytes() == before and manifest_of(done.out).describes(done.out)
    assert {file.stat().st_mode & 0o777 for file in tmp_path.glob("*partial*")} == {0o600}
    assert done.resume() == 1 and real.read_text().count("bad") == 2
    assert done.out.is_symlink() and real.stat().st_mode & 0o777 == 0o600 and not list(tmp_path.glob("*partial*"))
    assert done.resume() == 1


def test_a_file_that_appears_during_the_run_is_not_replaced(tmp_path):
    (done := Run(tmp_path, "out.csv")).out.unlink()

    def stage(run):
        done.out.write_text("precious")
        return run.answer()

    with pytest.raises(StartupError, match="another program"):
        done.resume(stage=stage)
    assert done.out.read_text() == "precious"


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
@pytest.mark.parametrize("text", ["a,b\n" + "5,6\n" * 20_000, "a,b\n"], ids=["rewritten", "emptied"])
def test_an_input_that_changes_during_the_run_gives_no_finished_output(tmp_path, name, text):
    (done := Run(tmp_path, "first.csv")).write("in.csv", "a,b\n" + "1,2\n" * 20_000)
    done.out = tmp_path / name

    def stage(run):
        yield next(answers := run.answer())
        done.write("in.csv", text)
        yield from answers

    with pytest.raises(StartupError, match="was changed while it was being read"):
        done.resume(stage=stage)
    assert not done.out.exists() or (not manifest_of(done.out).finished and len(read_results(done.out)) < 2000)


@pytest.mark.parametrize(("name", "states"), [("out.jsonl", 1), ("out.parquet", 2000)], ids=["results", "store"])
def test_a_full_disk_keeps_the_old_results_and_the_new_answers(stage, name, states):
    source, out = stage.folder / "in.jsonl", stage.folder / name
    source.write_bytes(line())
    command = ["score", source, *stage.arguments, "-o", out]
    assert run(*command).returncode == 0
    before = out.read_bytes()
    source.write_bytes(b"\n".join(line(n, state=str(n % states)) for n in range(2000)))
    with running(*command, "--overwrite", stderr=subprocess.PIPE) as score:
        resource.prlimit(score.pid, resource.RLIMIT_FSIZE, (300_000, 300_000))
        assert b"--resume goes on" in score.stderr.read() and score.wait() == 2
    assert out.read_bytes() == before and manifest_of(out).describes(out)
    assert b"Scored 2,000 of 2,000" in run(*command, "--resume").stderr and stage.started().count(0) == 1


@pytest.mark.parametrize(
    ("precious", "role", "out", "flag", "cause"),
    [
        ("mine.run", None, "mine", None, "mine.run is damaged"),
        ("mine.run", None, "mine", "resume", "mine.run is damaged"),
        ("t.csv.partial", None, "t.csv", None, "t.csv.partial exists"),
        ("t.csv.partial", None, "t.csv", "resume", "cannot resume without"),
        ("t.csv.partial.run", None, "t.csv", None, "t.csv.partial.run is damaged"),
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
    settings = CoordinatorSettings(target=tmp_path, calibration=precious if role == "calibration" else None)
    with pytest.raises(StartupError, match=cause):
        score_file(settings, Source(source), tmp_path / out, overwrite=flag == "overwrite", resume=flag == "resume")
    assert precious.read_bytes() == line()


def test_the_options_for_reading_reach_every_command(stage):
    source, questions, out = (stage.folder / name for name in ("in.txt.gz", "questions.json", "out.jsonl"))
    questions.write_text(json.dumps(QUESTIONS))
    source.write_bytes(gzip.compress("".join(f"{n}\té{n}\tyes\r\n" for n in range(12)).encode("utf-16")))
    options = [source, "--questions", questions, "--encoding", "utf-16", *stage.arguments]
    assert run("score", *options, "--no-header", "--state", 2, "-o", out).returncode == 0
    assert [result["line"] for result in read_results(out)] == list(range(1, 13))
    for command in (["eval"], ["calibrate", "-o", "-"]):
        assert b"Used 12 labelled" in run(*command, *options, "--columns", "id, text, urgent").stderr


def test_results_name_the_weights_that_gave_them(tmp_path):
    ran = Provenance.of(CoordinatorSettings(**(done := Run(tmp_path)).options)).K.files
    done.write("k/model.safetensors", "retrained")
    assert origins.recorded(done.out, pytest.fail).provenance.K.files == ran


def test_how_fast_a_run_goes_may_change_when_it_is_resumed(tmp_path):
    (stopped := Run(tmp_path)).options["batch_tokens"] = 64
    stopped.resume()
    assert [result["line"] for result in read_results(stopped.out)] == [2, 3]


def test_large_kept_cells_do_not_pile_up_in_memory(tmp_path):
    (done := Run(tmp_path, "first.csv")).write("in.csv", "a,b\n" + f"1,{'x' * 100_000}\n" * 2000)
    done.out, done.reading = tmp_path / "out.parquet", {"state": ["a"], "keep": ["b"]}
    tracemalloc.start()
    done.resume()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6 and pq.read_metadata(done.out).num_rows == 2000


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


def test_counting_a_text_file_s_rows_does_not_load_pyarrow(tmp_path):
    (source := tmp_path / "in.csv").write_text("text\nOrder 1 is late\nOrder 2 is late\n")
    (questions := tmp_path / "questions.json").write_text(json.dumps(QUESTIONS))
    code = f"""
import pathlib, sys
from duoscore.coordinator.tables import Source
from duoscore.protocol.settings import Limits
print(Source(*map(pathlib.Path, {[str(source), str(questions)]})).estimated_rows(Limits()), "pyarrow" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code]).split() == [b"2", b"False"]
