"""`--reuse`, duplicate rows and `--limit`, with the scripted worker."""

import json
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest
from duoscore.coordinator import Coordinator
from duoscore.coordinator.commands.cli import app
from duoscore.coordinator.evaluation.results import Result
from duoscore.coordinator.runs.store import Store, manifest_of
from duoscore.coordinator.supervision.description import Description
from duoscore.protocol.replies import Reranked, Scored
from duoscore.protocol.settings import Settings
from labelled import write
from result_files import read_results
from services import QUESTIONS, request
from typer.testing import CliRunner


@pytest.fixture
def score(stage, monkeypatch):
    """Scores these states or requests. `score.asked` is then what reached the worker."""
    monkeypatch.chdir(stage.folder)

    def run(rows, *arguments, command="score", status=0):
        rows = [request(n, state=row) if isinstance(row, str) else row for n, row in enumerate(rows)]
        before = len(stage.started()), len(stage.pids())
        models = [*stage.arguments, "--scorer", str(stage.folder)]
        done = CliRunner().invoke(app, [command, str(write(Path("in.jsonl"), rows)), *models, *map(str, arguments)])
        assert done.exit_code == status, done.output
        run.asked, run.loaded = stage.started()[before[0] :], len(stage.pids()) > before[1]
        return " ".join(done.stderr.split())

    return run


def answers(path):
    return [[result[role]["answers"] for role in ("K", "U", "Duo")] for result in read_results(path) if "K" in result]


def test_a_trial_does_not_project_from_lookups_alone(score):
    score(rows := list("abcd"), "-o", "one.csv")
    assert "only if as many of their answers" in score(rows, "--reuse", "one.csv", "--limit", 2, "-o", "two.csv")


@pytest.mark.parametrize("out", ["one.csv", "one.jsonl"])
def test_a_run_that_replaces_the_one_it_reuses_keeps_all_its_answers(score, out):
    score(rows := [f"row {n}" for n in range(100)], "-o", out)
    in_place = ["-o", out, "--reuse", out, "--overwrite"]
    score(rows, *in_place, "--limit", 2)
    score(["new"], *in_place)
    assert "Reused 606 of 606" in score([*rows, "new"], *in_place) and not score.loaded


@pytest.mark.parametrize("out", ["one.csv", "one.jsonl"])
def test_a_store_whose_results_were_moved_is_reused_and_lasts_until_overwrite(score, out):
    for rows, flags, asked in (("abc", [], 3), ("ad", ["--resume"], 1), ("bcd", [], 0), ("ab", ["--overwrite"], 2)):
        score(list(rows), "-o", out, *flags)
        assert len(score.asked) == asked
        Path(out).unlink()


def test_resume_can_be_added_to_a_command_with_overwrite(score):
    score(rows := list("abc"), *(command := ["-o", "one.jsonl", "--overwrite"]))
    (out := Path("one.jsonl")).write_text(out.read_text().splitlines(keepends=True)[0])
    assert "Resuming after 1" in score(rows, *command, "--resume") and len(read_results(out)) == 3


def test_a_calibration_refuses_columns_that_the_prompt_would_spell_otherwise(score):
    Path("q.json").write_text(json.dumps({"urgent": QUESTIONS["urgent"]}))
    rows = [{"Subject": f"s{n}", "Body": f"b{n}", "urgent": n % 2 == 0} for n in range(12)]
    asked, as_typed = ["--questions", "q.json"], ["--state", "Subject", "--state", "Body"]
    score(rows, *asked, "-o", "fit.json", "--save", "saved.jsonl", command="calibrate")
    calibrated = [*asked, "--calibration", "fit.json", "--reuse", "saved.jsonl"]
    assert "pass --state subject --state body" in score(rows, *calibrated, *as_typed, status=2)
    assert "Reused 24 of 24" in score(rows, *calibrated, *map(str.lower, as_typed))
    said = score(rows, *asked, *as_typed, "--reuse", "saved.jsonl")
    assert "the state's columns (subject + body, now Subject + Body)" in said


def test_a_cascade_s_cost_comes_only_from_requests_that_both_models_computed():
    def costs(**timings):
        return Result(line=1, timings_ms=timings).costs()

    assert (costs(K=8, U=2), costs(K=None, U=2), costs(K=8, U=None)) == ((2, 0, 8), (0, 0, 0), (0, 0, 0))


def test_a_table_whose_state_cannot_be_chunked_is_refused_before_any_model_loads(score):
    Path("q.json").write_text(json.dumps(QUESTIONS))
    rows, chunked = [{"title": "a", "body": "b"}], ["--questions", "q.json", "--chunk-tokens", 64]
    assert "name one with --state" in score(rows, *chunked, status=2) and not score.loaded
    score(rows, *chunked, "--state", "body")


def test_only_new_rows_changed_questions_and_failed_rows_are_computed(score):
    score(["first secret", "b", failing := request(2, do="too_large")], "-o", "one.jsonl", status=1)
    store = Path("one.jsonl.run").read_bytes()
    reworded = QUESTIONS | {"urgent": {"type": "noul", "instructions": "Is it pressing?"}}
    rows = ["first secret", request(1, state="b", questions=reworded), failing, "new"]
    said = score(rows, "-o", "two.jsonl", "--reuse", "one.jsonl", status=1)
    assert score.asked == [1, 2, 3] and Path("one.jsonl.run").read_bytes() == store and b"secret" not in store
    assert "Reused 10 of 18 answers. Computed 6 for new, changed or failed rows and 2 for other questions" in said

    Path("one.jsonl.run").unlink()
    assert "Reused 12 of 12" in score(rows[:2], "-o", "three.jsonl", "--reuse", "two.jsonl") and not score.loaded
    assert answers("three.jsonl") == answers("two.jsonl")[:2]
    assert all(Scored.model_validate(result).timings_ms.K is None for result in read_results("three.jsonl"))
    assert sorted(file.name for file in Path().glob("three*")) == ["three.jsonl", "three.jsonl.run"]


@pytest.mark.parametrize(
    ("fields", "flags", "cause"),
    [
        ({"_debias": True}, [], "other questions, options or models"),
        ({"_cache_salt": "tenant"}, [], "other questions, options or models"),
        ({"state": {"b": 2, "a": 1}}, [], "new, changed or failed rows"),
        ({}, ["--force-opt", "sparse"], "--force-opt (none, now sparse)"),
        ({}, ["--d3-layout", "plain"], "--d3-layout (none, now plain)"),
    ],
)
def test_nothing_is_reused_that_could_differ(score, fields, flags, cause):
    score([row := request(0, state={"a": 1, "b": 2})], "-o", "one.jsonl")
    said = score([row | fields], "--reuse", "one.jsonl", *flags)
    assert "Reused 0 of 6" in said and cause in said


def test_duplicates_are_computed_once_unless_they_fail(score):
    rows = [*"abab", *(request(n, state={"do": "too_large"}) for n in (4, 5, 6)), *["a", "warn"] * 600]
    said = score(rows, "-o", "out.jsonl", status=1)
    results = read_results("out.jsonl")
    assert sorted(score.asked) == [0, 1, 4, 5, 6, 8] and [result["id"] for result in results] == [*range(1207)]
    assert [result["id"] for result in results if result["status"] == "error"] == [4, 5, 6]
    assert results[-1]["warnings"] == ["U: and another"] and "from an earlier row" in said


def test_rankings_are_reused_and_generations_are_not(score):
    rank, write_on = {"_kind": "rerank", "query": "q", "documents": ["a", "bb"]}, {"_kind": "generate", "prompt": "hi"}
    rows = [rank | {"id": 0}, write_on | {"id": 1}, write_on | {"id": 2}]
    score(rows, "-o", "one.jsonl")
    score([*rows, rank | {"id": 3, "top_n": 1}], "-o", "two.jsonl", "--reuse", "one.jsonl")
    before, after = (Reranked.model_validate(read_results(name)[0]) for name in ("one.jsonl", "two.jsonl"))
    assert score.asked == [1, 2, 3] and before.Duo == after.Duo


def test_results_can_replace_those_that_they_reuse(score):
    score("ab", "-o", "out.parquet")
    assert "exists" in score("abc", "-o", "out.parquet", "--reuse", "out.parquet", status=2)
    assert "is the input" in score("a", "-o", "out.parquet.run", "--reuse", "out.parquet", "--overwrite", status=2)
    score("abc", "-o", "out.parquet", "--reuse", "out.parquet", "--overwrite")
    table = pq.read_table("out.parquet")
    assert score.asked == [2] and table["id"].to_pylist() == [0, 1, 2]
    assert json.loads(table.schema.metadata[b"duoscore.questions"]) == QUESTIONS


def test_a_worker_that_decides_otherwise_than_the_reused_run_stops_it(score):
    score("a", "-o", "one.jsonl")
    with closing(Store(Path("one.jsonl.run"), writable=True)) as store:
        store.set_note("manifest", store.note("manifest").replace(b"fp32", b"fp8"))
    assert "K's scheme (fp8, now fp32)" in score("ab", "--reuse", "one.jsonl", status=2) and not score.asked


def test_a_services_description_carries_its_calibration(stage):
    fit = {"version": 2, "K": {"name": "k", "temperatures": {"noul": 2}}, "precision": 0.9}
    (path := stage.folder / "fit").write_text(json.dumps(fit))
    described = Description.of(Settings(target=stage.folder, calibration=path))
    assert Description.model_validate_json(described.line()) == described


def newer(path):
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 3")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "one.jsonl.run is damaged"),
        (lambda path: path.write_text("my notes"), "one.jsonl.run is damaged"),
        (newer, "one.jsonl.run has version 3"),
    ],
)
def test_a_store_that_cannot_be_read_is_named_and_left(score, spoil, cause):
    score("a", "-o", "one.jsonl")
    spoil(path := Path("one.jsonl.run"))
    spoilt = path.read_bytes()
    for use in (["--reuse", "one.jsonl"], ["-o", "one.jsonl", "--resume"]):
        assert cause in score("a", *use, status=2) and not score.loaded and path.read_bytes() == spoilt
    assert "there is no none.run" in score("a", "--reuse", "none", status=2)


def test_eval_reuses_saved_replies_and_takes_a_limit(score):
    rows = [request(n, state=f"Ticket {n}", gold={"team": "tech"}) for n in range(8)]
    assert "all 8 rows would take" in score(rows, "--save", "four", "--limit", 4, command="eval")
    assert "Reused 24 of 48" in score(rows, "--reuse", "four", command="eval") and score.asked == [4, 5, 6, 7]
    assert read_results("four")[0]["questions"] == manifest_of(Path("four")).questions == QUESTIONS


def test_score_table_reuses_the_results_of_a_file(score, stage):
    score("ab", "-o", "one.jsonl")
    with Coordinator(stage.folder, stage.folder) as duo:
        table = duo.score_table(pd.DataFrame({"id": [7, 8, 9], "text": list("bcc")}), QUESTIONS, reuse="one.jsonl")
    assert stage.started() == [0, 1, 8] and table["team"].tolist() == ["tech"] * 3


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_a_limit_projects_the_size_of_the_whole_run(score, name):
    rows = [f"Ticket {n}" for n in range(1000)]
    said = score(rows, "-o", name, "--limit", 50)
    number, unit = re.search(r"all 1,000 rows would take about 0:0\d:\d\d and ([\d.]+) (\w)B of disk", said).groups()
    score(rows, "-o", name, "--overwrite")
    actual = sum(file.stat().st_size for file in Path().glob(f"{name}*"))
    assert float(number) * {"k": 1e3, "M": 1e6}[unit] == pytest.approx(actual, rel=0.25)
