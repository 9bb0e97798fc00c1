"""`--agreement` through the commands, with real worker processes whose scripted answers can be learned."""

import csv
import json
import os
import re
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest
from duoscore.coordinator import Coordinator
from duoscore.coordinator.commands.cli import app
from duoscore.coordinator.runs.store import Store
from duoscore.protocol.errors import InvalidRequest
from result_files import read_results
from services import PATIENCE_S, Stage, eventually, running, serving
from topics import QUESTIONS, ROWS, STUDENT, enter_folder, write_inputs
from typer.testing import CliRunner


@pytest.fixture
def folder(tmp_path, monkeypatch):
    enter_folder(tmp_path, monkeypatch)


def command(*arguments, status=0):
    done = CliRunner().invoke(app, list(map(str, arguments)))
    assert done.exit_code == status, (done.output, done.exception)
    return " ".join(done.output.split())


def score(*arguments, status=0, models=("--target", "k")):
    Path("k/asked").unlink(missing_ok=True)
    return command("score", "in.csv", "--questions", "q.json", "--state", "text", *models, *arguments, status=status)


def asked():
    """The states that K has read, with the questions."""
    return Stage("k")._notes("asked")


def top(answer):
    return answer["noul"] > 0.5 if "noul" in answer else max(answer["probabilities"], key=answer["probabilities"].get)


def check_promise(path, full, role="Duo"):
    """Escalated answers are the reference's, and enough of the others agree. Gives each question's escalated share."""
    pairs, shares = list(zip(read_results(path), read_results(full), strict=True)), {}
    for name in pairs[0][1][role]["answers"]:
        both = [
            (own["Duo"]["answers"][name], other[role]["answers"][name], name in own["escalated"])
            for own, other in pairs
        ]
        assert all(own == other for own, other, escalated in both if escalated)
        for side in (True, False) if both[0][0]["type"] == "noul" else (None,):
            agrees = [top(own) == top(other) for own, other, _ in both if side in (None, top(other))]
            assert sum(agrees) >= 0.9 * len(agrees)
        shares[name] = sum(escalated for _, _, escalated in both) / len(both)
    return shares


def test_a_student_answers_all_three_types(folder):
    score("-o", "full.jsonl")
    said = score(*STUDENT, "-o", "one.jsonl")
    shares, first_week = check_promise("one.jsonl", "full.jsonl"), len(asked())
    assert max(shares.values()) < 0.5 and first_week < 0.5 * ROWS
    assert f"team: K answered {shares['team'] * ROWS:,.0f} of 1,200 rows" in said
    assert "with 95% probability, at least 90% of K's yeses stay yeses" in said
    assert re.search(r"Pilot: .* Sample: .* Estimated recall, .*billing \d+\.\d%.* alone would take", said)
    assert re.search(r"Embedded [\d,]+ rows in [\d.]+ s, [\d,]+ a second", said)
    assert b"ticket" not in Path("one.jsonl.run").read_bytes()

    # No cheap answer is taken for the reference's.
    score("--reuse", "one.jsonl", "-o", "rest.jsonl")
    assert [each["K"]["answers"] for each in read_results("rest.jsonl")] == [
        each["K"]["answers"] for each in read_results("full.jsonl")
    ]


def test_a_repeated_run_asks_nothing_and_gives_the_same_answers(folder):
    score("--student", "student", "--agreement", 0.9, "-o", "one.csv")
    for earlier, out in (("one.csv", "two.csv"), ("two.csv", "three.csv")):
        score("--student", "student", "--agreement", 0.9, "--reuse", earlier, "-o", out)
        assert not asked()
        pd.testing.assert_frame_equal(pd.read_csv(out), pd.read_csv("one.csv"))


def test_next_weeks_file_costs_less(folder):
    strict, saved = [*STUDENT, "--agreement", 0.985, "--overwrite"], 0
    # One sample's luck can outweigh the gain.
    for seed in range(3):
        write_inputs(range(ROWS), {"team": QUESTIONS["team"]})
        score(*strict, "--seed", seed, "-o", "one.jsonl")
        first_week = len(asked())
        write_inputs(range(ROWS, 2 * ROWS), {"team": QUESTIONS["team"]})
        score(*strict, "--seed", seed, "--reuse", "one.jsonl", "-o", "two.jsonl")
        saved += first_week - len(asked())
    assert saved > 0
    # The second store holds the first's examples too.
    sizes = [
        Store(Path(f"{week}.jsonl.run"), False)._one("SELECT length(value) FROM notes WHERE name LIKE 'examples%'")
        for week in ("one", "two")
    ]
    assert sizes[1] - sizes[0] == 2 * (48 + 3) * len(asked())
    # A week that is too small for a shortcut passes them on.
    write_inputs(range(3 * ROWS, 3 * ROWS + 20), {"team": QUESTIONS["team"]})
    score(*strict, "--reuse", "two.jsonl", "-o", "small.jsonl")
    kept = Store(Path("small.jsonl.run"), False)._one("SELECT length(value) FROM notes WHERE name LIKE 'examples%'")
    assert kept == sizes[1]


def test_a_student_answers_no_row_that_the_reference_would_refuse(folder):
    rows = [{"state": f"ticket {n}", "questions": {"team": QUESTIONS["team"]}, "note": n} for n in range(ROWS)]
    for row in rows[5::100]:
        row["_ubatch"] = -5
    rows[7]["note"] = "\ud800"
    Path("in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    said = command("score", "in.jsonl", "--target", "k", *STUDENT, "--keep", "note", "-o", "out.jsonl", status=1)
    failed = [number for number, result in enumerate(read_results("out.jsonl")) if result["status"] == "error"]
    assert "and the student the rest" in said and failed == sorted([7, *range(5, ROWS, 100)])


def test_eval_and_calibrate_see_only_final_answers(folder):
    Path("in.csv").write_text("text,team\n" + "".join(f"ticket {n},tech\n" for n in range(ROWS)))
    score(*STUDENT, "--scorer", "k", "-o", "out.jsonl")
    figures = json.loads(CliRunner().invoke(app, ["eval", "out.jsonl", "--json", "-"]).stdout)
    assert list(figures["overall"]["models"]) == ["Duo"] and figures["overall"]["labels"] == ROWS
    assert "K need not answer every row" in command("calibrate", "out.jsonl", "-o", "c.json", status=2)


@pytest.mark.parametrize(("flag", "reference"), [("--drafter", "K"), ("--scorer", "Duo")])
def test_without_a_student_u_goes_first(folder, flag, reference):
    score("--scorer", "k", "-o", "full.jsonl")
    said = score(flag, "k", "--agreement", 0.9, "--seed", 0, "-o", "out.jsonl")
    assert max(check_promise("out.jsonl", "full.jsonl", reference).values()) < 0.5 and len(asked()) < 0.5 * ROWS
    assert f"team: {reference} answered" in said and "and U the rest" in said
    for own, full in zip(read_results("out.jsonl"), read_results("full.jsonl"), strict=True):
        assert all(own["Duo"]["answers"][x] == full["U"]["answers"][x] for x in QUESTIONS if x not in own["escalated"])


def test_a_run_killed_during_its_sample_resumes_with_the_same_sample(folder):
    out = "out.csv"
    said = score(*STUDENT, "-o", f"whole-{out}")
    whole, sample = asked(), int(re.search(r"Sample: asked (\d+)", said)[1])
    trained = sum(map(int, re.findall(r"(?:Pilot|Round \d+): asked (\d+)", said)))
    Path("k/asked").unlink()
    Path("k/stop-at").write_text(str(trained + sample // 2))
    with running("score", "in.csv", "--questions", "q.json", "--state", "text", "--target", "k", *STUDENT, "-o", out):
        eventually(Path("k/stopped").exists)
    before = asked()
    Path("k/stop-at").unlink()
    assert "--agreement (0.9, now 0.8)" in refusal(*STUDENT, "--agreement", 0.8, "-o", out, "--resume")
    said = score(*STUDENT, "-o", out, "--resume")
    assert "Pilot" not in said and "Round" not in said
    assert {state for state, _ in before + asked()} == {state for state, _ in whole}
    assert Path(out).read_bytes() == Path(f"whole-{out}").read_bytes()


def test_the_reference_begins_on_the_sample_while_the_student_loads(folder):
    score(*STUDENT, "-o", "quick.jsonl")
    needed = {state for state, _ in asked()}
    Path("k/asked").unlink()
    Path("student/hold-loading").touch()
    command = ["score", "in.csv", "--questions", "q.json", "--state", "text", "--target", "k", *STUDENT]
    with running(*command, "-o", "slow.jsonl") as process:
        eventually(lambda: len(asked()) > 256 + 0.03 * ROWS)
        Path("student/hold-loading").unlink()
        assert process.wait(PATIENCE_S) == 0
    assert {state for state, _ in asked()} == needed
    quick, slow = ([each["Duo"]["answers"] for each in read_results(f"{x}.jsonl")] for x in ("quick", "slow"))
    assert quick == slow


def test_odd_rows_and_questions_go_to_the_reference(folder):
    lopsided = {"type": "choice", "instructions": "Which?", "criteria": ["always", "never"]}
    lone = {"type": "choice", "instructions": "Which?", "criteria": ["only"]}
    odd = [f"{n} long" for n in range(40)] + ["1 bad"]
    write_inputs([*range(ROWS), *range(300), *odd], {"team": QUESTIONS["team"], "same": lopsided, "lone": lone})
    said = score(*STUDENT, "-o", "out.csv", status=1)
    rows = list(csv.DictReader(Path("out.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert "same: K answered all 1,541 rows, since its commonest answer alone would meet --agreement" in said
    assert {row["same.escalated"] for row in rows[:-1]} == {row["team.escalated"] for row in rows[-41:-1]} == {"True"}
    assert sum(row["team.escalated"] == "False" for row in rows) > ROWS / 2
    teams = [(row["team"], row["team.escalated"]) for row in rows]
    assert teams[:300] == teams[ROWS : ROWS + 300]
    assert [bool(row["error"]) for row in rows[-2:]] == [False, True]


def test_each_tag_is_certified_and_a_rows_tags_are_asked_together(folder):
    write_inputs(range(ROWS), {"about": {"type": "tags", "criteria": ["money", "cards"]}, "team": QUESTIONS["team"]})
    assert "about.cards: K answered" in score(*STUDENT, "-o", "out.jsonl")
    results = read_results("out.jsonl")
    assert {tuple(each["Duo"]["answers"]["about"]["probabilities"]) for each in results} == {("money", "cards")}
    assert 0.2 < sum("about" in each["escalated"] for each in results) / ROWS < 0.6


def test_where_answers_depend_on_each_other_a_row_is_asked_whole(folder):
    Path("k/joint").touch()
    score(*STUDENT, "-o", "out.jsonl")
    assert {len(names) for _, names in asked()} == {3}
    assert {len(result["escalated"]) for result in read_results("out.jsonl")} == {0, 3}


def test_a_service_and_a_table_give_the_files_results(folder):
    score(*STUDENT, "-o", "local.parquet")
    expected = pd.read_parquet("local.parquet").drop(columns="line")
    with serving("--target", "k") as served:
        score(*STUDENT, "-o", "served.parquet", models=["--server", served.endpoint])
    pd.testing.assert_frame_equal(pd.read_parquet("served.parquet").drop(columns="line"), expected)
    with closing(Coordinator("k")) as duo:
        table = pd.read_csv("in.csv")
        results = duo.score_table(table, QUESTIONS, "text", agreement=0.9, student="student", seed=0)
        pd.testing.assert_frame_equal(results, expected)
        with pytest.raises(InvalidRequest, match="needs a cheap stage"):
            duo.score_table(table, QUESTIONS, "text", agreement=0.9)


def test_a_student_that_is_slower_than_the_reference_is_given_up(folder, monkeypatch):
    monkeypatch.setattr("duoscore.coordinator.agreement.run._TRIAL_S", 0)
    Path("student/slow").touch()
    assert "the student would have taken longer to embed them" in score(*STUDENT, "-o", "out.jsonl")
    assert len(asked()) == ROWS and all(len(each["escalated"]) == 3 for each in read_results("out.jsonl"))


def refusal(*arguments, file="in.csv"):
    return command("score", file, "--questions", "q.json", "--target", "k", "--state", "text", *arguments, status=2)


def test_bad_input_is_refused_before_any_model_loads(folder):
    assert "--student needs --agreement" in refusal("--student", "student")
    assert "above 0 and below 1" in refusal("--student", "student", "--agreement", 98)
    assert "needs a cheap stage" in refusal("--agreement", 0.9)
    assert "k is not one" in refusal("--student", "k", "--agreement", 0.9)
    os.mkfifo("pipe.csv")
    assert "needs a regular file" in refusal(*STUDENT, file="pipe.csv")
    Path("in.csv").write_text("text,hint,photo\n" + "ticket 1,a,\n" * 99 + "ticket 2,b,photo.png\n")
    Path("photo.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    assert "line 101 has images" in refusal(*STUDENT, "--image", "photo")
    Path("q.json").write_text(json.dumps({"fits": {"type": "noul", "instructions": "Is it {{hint}}?"}}))
    assert "line 101 asks others than line 2" in refusal(*STUDENT, "--fill")
    assert not Stage("k").pids() and not Stage("student").pids()


def test_a_calibrated_cascade_keeps_its_promise_on_new_traffic(folder):
    lopsided = {"type": "choice", "instructions": "Which?", "criteria": ["always", "never"]}
    write_inputs(range(ROWS), QUESTIONS | {"same": lopsided})
    score("--scorer", "k", "-o", "sample.jsonl")
    said = command("calibrate", "sample.jsonl", "--agreement", 0.97, "-o", "c.json")
    assert "On traffic like them, with 95% probability" in said and "same: K will answer every request" in said
    said = command("calibrate", "sample.jsonl", "--agreement", 0.997, "-o", "d.json", status=2)
    assert "needs 998 of K's yeses to 'urgent'" in said

    write_inputs(range(ROWS, 2 * ROWS), QUESTIONS | {"same": lopsided, "new": {"type": "noul", "instructions": "New?"}})
    score("--scorer", "k", "-o", "full.jsonl")
    score("--drafter", "k", "--calibration", "c.json", "-o", "out.jsonl")
    shares = check_promise("out.jsonl", "full.jsonl", "K")
    assert shares["same"] == shares["new"] == 1 and 0 < shares["team"] < 0.3
    pairs = zip(read_results("out.jsonl"), read_results("full.jsonl"), strict=True)
    assert sum(top(own["Duo"]["answers"]["team"]) == top(x["K"]["answers"]["team"]) for own, x in pairs) >= 0.97 * ROWS
