"""The scripted K gives the last option the most, and U more still."""

import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
from duoscore.coordinator.evaluation import sources
from duoscore.coordinator.supervision.settings import CoordinatorSettings
from duoscore.protocol.question_fit import question_digest
from labelled import ASKED, ORIGIN, alone, results, write
from rich.console import Console
from services import QUESTIONS, line, request, run

GOLD = {"urgent": False, "team": "tech", "anger": 0}


def figures(done):
    return json.loads(done.stdout)


def test_bad_rows_are_named_and_saved_replies_give_the_same_figures(stage):
    source, saved = stage.folder / "in.jsonl", stage.folder / "saved.jsonl"
    rows = [
        line(1, gold=GOLD, _kind="cascade"),
        b"{broken",
        line(3),
        line(4, gold=GOLD | {"team": "sales"}),
        line(5, gold={"urgent": "perhaps"}),
        line(6, gold=GOLD, do="too_large"),
        line(7, gold=GOLD, _kind="single_k"),
    ]
    source.write_bytes(b"\r\n".join(rows))
    done = run("eval", source, *stage.arguments, "--drafter", stage.folder, "--flips", "--save", saved, "--json", "-")
    found = figures(done)
    assert done.returncode == 1 and [problem["line"] for problem in found["problems"]] == [2, 4, 5, 6]
    assert b'line 4: gold.team: "sales" is no option' in done.stderr
    assert b"Used 3 labelled requests. Skipped 1 without a label. Left out" in done.stderr
    assert set(stage.started()) == {1, 6}, "4 and 7 repeat 1"
    assert found["overall"]["models"]["U"]["accuracy"]["value"] == 5 / 8
    assert [share["value"] for share in found["flips"].values()] == [1, 1, 1]
    again = figures(run("eval", saved, "--against", saved, "--json", "-"))
    assert all(again[key] == found[key] for key in ("models", "overall", "by_question", "cascade", "flips"))
    assert again["against"]["labels"] == 8 and len(stage.pids()) == 1


def test_options_in_a_list_are_reversed_too(stage):
    questions = {"team": {"type": "choice", "instructions": "Who handles it?", "criteria": ["billing", "tech"]}}
    (source := stage.folder / "in.jsonl").write_bytes(line(1, questions=questions, gold={"team": "tech"}))
    assert figures(run("eval", source, *stage.arguments, "--flips", "--json", "-"))["flips"]["K"]["value"] == 1


def test_a_table_is_evaluated_and_so_are_the_results_of_score(stage):
    table, questions, out = (stage.folder / name for name in ("in.csv", "questions.json", "out.jsonl"))
    questions.write_text(json.dumps(QUESTIONS))
    table.write_text(
        "\ufeffText;Urgent;Team;Anger\r\n" + "".join(f"a{n};NO;Tech;furious\r\nb{n};1;;0\r\n" for n in range(6))
    )
    arguments = [table, "--questions", questions, "--state", "text", *stage.arguments, "--scorer", stage.folder]
    assert run("score", *arguments, "-o", out).returncode == 0
    done = run("eval", *arguments, "--against", out)
    assert done.returncode == 0 and b"Is the second model worth it?" in done.stdout
    assert b"30 labels in 12 requests" in done.stdout and b"Answers changed" in done.stdout
    done = run("calibrate", out, "-o", "-")
    assert figures(done)["K"]["format"] == "chat"
    digests = {name: fit["digest"] for name, fit in figures(done)["questions"].items()}
    assert digests == {name: question_digest(vars(ASKED[name])) for name in ("urgent", "anger")}


def test_tags_are_evaluated_and_calibrated_as_nouls(stage, monkeypatch):
    monkeypatch.chdir(stage.folder)
    Path("q.yaml").write_text("topics: {type: Tags, instructions: 'About?', criteria: [billing, late: Not there]}")
    cells = ['"billing, late"', "Late", "none", ""]
    rows = "".join(f"a{n},{cells[n % 4]},{'yes' * (n == 3)}\n" for n in range(20))
    Path("in.csv").write_text("text,topics,gold.topics.late\n" + rows)
    arguments = ["in.csv", "--questions", "q.yaml", *stage.arguments]
    done = run("eval", *arguments, "--save", "saved.jsonl", "--json", "-")
    billing, late = figures(done)["by_question"]
    assert [(x["name"], x["labels"], x["baseline"]) for x in (billing, late)] == [
        ("topics.billing", 15, 10 / 15),
        ("topics.late", 16, 11 / 16),
    ]
    assert "Not there" in late["wording"]["instructions"] and b"State: 'text'." in done.stderr
    assert run("calibrate", "saved.jsonl", "--precision", "0.2", "-o", "fit.json").returncode == 0
    done = run("score", *arguments, "--calibration", "fit.json", "--reuse", "saved.jsonl", "--limit", 3)
    reply = json.loads(done.stdout.splitlines()[0])
    answer = reply["Duo"]["answers"]["topics"]
    # Every row gets the same answers, so the fit follows the labels: `late` in 11 of 16, and `billing` in 5 of 15.
    assert (answer["tags"], answer["decision"], reply.get("warnings")) == (["late"], "accept", None)


def problems(path):
    messages = Console(file=io.StringIO())
    found = sources.load(sources.Input(path), CoordinatorSettings(), messages)
    return [problem.error for problem in found.omissions.problems], found.origin, messages.file.getvalue()


@pytest.mark.parametrize("command", [["eval", "--save"], ["score", "-o"]])
def test_results_that_were_cut_at_the_end_of_a_line_are_noticed(stage, command):
    source, out = (
        write(stage.folder / "in.jsonl", [request(n, state=str(n), gold=GOLD) for n in range(5)]),
        stage.folder / "out",
    )
    assert run(*command, out, source, *stage.arguments).returncode == 0 and problems(out)[0] == []
    whole = out.read_bytes()
    out.write_bytes(cut := b"".join(whole.splitlines(keepends=True)[:-2]))
    (problem,), origin, _ = problems(out)
    assert "end after 3 of their 5 replies" in problem and origin.K.format == "chat"
    if command[0] == "eval":
        out.write_bytes(cut + whole)
        assert problems(out)[0] == [problem]
    else:
        write(out, results(5))
        faults, origin, said = problems(out)
        assert not faults and origin.K.name == "big" and "out.run is ignored" in said


def test_calibrations_never_stack(tmp_path):
    rows, out = results(40, temperatures=(3, 1)), tmp_path / "calibration.json"
    saved = write(tmp_path / "saved.jsonl", rows)
    done = run("calibrate", saved, "-o", out)
    assert done.returncode == 0 and b"held-out" in done.stdout
    assert figures(run("eval", saved, "--calibration", out, "--json", "-"))["calibrated"]
    assert b"leave out --calibration" in run("calibrate", saved, "-o", "-", "--calibration", out).stderr
    write(saved, [ORIGIN | {"calibrated": True}, *rows])
    assert b"calibrated already" in run("eval", saved, "--calibration", out).stderr
    write(saved, [row | {"calibrated": True} for row in rows])
    assert b"calibrated already" in run("calibrate", saved, "-o", "-").stderr


def test_a_target_alone_is_evaluated_and_calibrated(tmp_path):
    saved = write(tmp_path / "saved.jsonl", alone(results(20)))
    done = run("eval", saved, "--report", tmp_path / "report.html")
    assert done.returncode == 0 and b"Duo" not in done.stdout
    assert run("calibrate", saved, "-o", out := tmp_path / "out.json").returncode == 0
    assert json.loads(out.read_text())["U"] is None


@pytest.mark.parametrize(
    ("gold", "arguments", "message"),
    [
        (GOLD, ["--report", "precious"], "precious exists"),
        (GOLD, ["--save", "in.jsonl", "--overwrite"], "is the input"),
        (GOLD, ["--json", "new", "--report", "./new"], "--json and --report are both"),
        (GOLD, ["--json", "-", "--report", "-"], "--json and --report are both"),
        (GOLD, ["--json", "new.partial", "--save", "new"], "--json and --save's working file are both"),
        (GOLD, ["--calibration", "precious", "--json", "precious", "--overwrite"], "is the input"),
        (GOLD, ["--json", "absent/new"], "folder is missing"),
        (GOLD, ["--against", "in.jsonl"], "holds no results"),
        (GOLD, ["--resume"], "--resume needs --save"),
        (GOLD, ["--save", "precious", "--resume"], "precious exists"),
        (GOLD, ["--save", "new", "--resume", "--json", "precious"], "precious exists"),
        ({"team": 1}, [], "from 0 or from 1"),
        (None, [], "has no labels"),
        ({"team": "sales"}, [], 'on line 1: gold.team: "sales" is no option'),
    ],
)
def test_mistakes_show_before_the_models_load(stage, monkeypatch, gold, arguments, message):
    monkeypatch.chdir(stage.folder)
    write(stage.folder / "in.jsonl", [request(gold=gold)])
    (precious := stage.folder / "precious").write_text("kept")
    done = run("eval", "in.jsonl", *stage.arguments, *arguments)
    assert done.returncode == 2 and message in done.stderr.decode()
    assert not stage.pids() and precious.read_text() == "kept"


def test_help_imports_nothing_heavy():
    code = "import sys, duoscore.coordinator.commands.cli; assert not {'numpy', 'scipy', 'jinja2'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
