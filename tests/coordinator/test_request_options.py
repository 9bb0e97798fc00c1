"""Flags that set an option for every row, and the records that keep runs with different options apart."""

import codecs
import json
from pathlib import Path

import pytest
from duoscore.coordinator.commands.cli import app
from duoscore.coordinator.commands.request_options import RequestOptions
from duoscore.coordinator.tables import Source
from duoscore.protocol.errors import StartupError
from duoscore.protocol.link.lines import check, decode
from duoscore.protocol.requests import validate
from duoscore.protocol.settings import Limits
from labelled import ORIGIN, results, write
from services import QUESTIONS, line, request, run
from typer.testing import CliRunner

ORDER = ["--prompt-order", "question-first"]
QUESTION_FIRST = {"_prompt_order": "question-first"}
FOR_ALL = RequestOptions(QUESTION_FIRST | {"_system": "For all."})
NEW = ORIGIN | {"unrecorded": []}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("q.json").write_text(json.dumps(QUESTIONS))
    Path("system.txt").write_text("Be strict.\n")
    write(Path("in.jsonl"), [request(n, state=f"Ticket {n}", gold={"urgent": n % 3 > 0}) for n in range(12)])


def command(*arguments):
    """In this process, for commands that start no worker."""
    return CliRunner().invoke(app, list(map(str, arguments)))


def refusal(*arguments):
    done = command(*arguments)
    assert done.exit_code == 2, done.output
    return done.stderr


def asked(name, content, questions=None):
    Path(name).write_bytes(content)
    rows = [decode(row.line, Limits()) for row in Source(Path(name), questions, options=FOR_ALL).rows(Limits())]
    check(rows, Limits())  # No key may appear twice.
    return [(row["_prompt_order"], row["_system"]) for row in rows]


def test_a_rows_own_value_wins_and_an_empty_one_takes_the_flags():
    expected = [("question-first", "For all."), ("state-first", "For all."), ("question-first", "Mine.")]
    table = b"text,_prompt_order,_system\na,,\nb,state-first,\nc,,Mine.\n"
    assert asked("in.csv", table, Path("q.json")) == expected
    own = [{}, {"_prompt_order": "state-first", "_system": None}, {"_system": "Mine."}]
    whole = codecs.BOM_UTF8 + b" \r\n".join(line(**fields) for fields in own)
    assert asked("in.jsonl", whole) == asked("in.jsonl", whole, Path("q.json")) == expected


def test_a_rows_own_salt_wins_under_either_name():
    own = [{}, {"_cache_salt": "a"}, {"prompt_cache_key": "b"}, {"cache_salt": "c", "_cache_salt": None}]
    Path("in.jsonl").write_bytes(b"\n".join(line(**fields) for fields in own))
    rows = Source(Path("in.jsonl"), None, options=RequestOptions({"_cache_salt": "all"})).rows(Limits())
    salts = [validate(decode(row.line, Limits()), Limits()).cache_salt for row in rows]
    assert salts == ["all", "a", "b", "c"]


def test_a_system_file_is_the_same_text_however_it_was_saved():
    Path("saved.txt").write_bytes(codecs.BOM_UTF8 + "Be strict.\r\nTrès.\r\n".encode())
    assert RequestOptions.of({"_system": Path("saved.txt")}, Limits()).fields == {"_system": "Be strict.\nTrès.\n"}


@pytest.mark.parametrize(
    ("content", "message"), [(b" \n", "is empty"), ("é".encode("utf-16"), "UTF-8"), (b"x" * 2001, "--max-line-bytes")]
)
def test_an_unusable_system_file_is_refused(content, message):
    Path("bad.txt").write_bytes(content)
    with pytest.raises(StartupError, match=f"--system-file: .*{message}"):
        RequestOptions.of({"_system": Path("bad.txt")}, Limits(max_line_bytes=2000))


@pytest.mark.parametrize("output", [("score", "-o"), ("eval", "--save"), ("eval", "--json"), ("calibrate", "-o")])
def test_no_output_replaces_the_system_file(stage, output):
    name, flag = output
    arguments = [name, "in.jsonl", *stage.arguments, "--system-file", "system.txt", flag, "system.txt", "--overwrite"]
    assert "is the input" in refusal(*arguments)


def test_a_value_that_no_request_may_have_is_refused_by_its_flag(stage):
    assert "--cache-salt: " in refusal("score", "in.jsonl", *stage.arguments, "--cache-salt", "x" * 257)


def test_a_run_resumes_only_with_the_options_that_change_its_answers(stage):
    score, system = ["score", "in.jsonl", *stage.arguments, "-o", "out.jsonl"], ["--system-file", "system.txt"]
    assert run(*score, *ORDER, *system).returncode == 0
    Path("out.jsonl").write_bytes(b"".join(Path("out.jsonl").read_bytes().splitlines(keepends=True)[:5]))
    assert "--prompt-order (question-first, now none)" in refusal(*score, "--resume", *system)
    Path("system.txt").rename("moved.txt")
    Path("system.txt").write_text("Be kind.\n")
    assert "changed: --system-file" in refusal(*score, "--resume", *ORDER, *system)
    assert run(*score, "--resume", *ORDER, "--system-file", "moved.txt", "--cache-salt", "a").returncode == 0

    assert command("calibrate", "out.jsonl", "-o", "fit.json").exit_code == 0
    fit = json.loads(Path("fit.json").read_text())
    assert (set(fit["options"]), fit["unchecked"]) == ({"_prompt_order", "_system"}, [])
    for name in ("score", "eval"):
        message = refusal(name, "in.jsonl", *stage.arguments, "--calibration", "fit.json", *ORDER)
        assert "fitted with other options: --system-file" in message
    assert len(stage.pids()) == 2, "no refusal loads the models"


def test_switches_and_a_forced_preset_are_recorded(stage, monkeypatch):
    score = ["score", "in.jsonl", *stage.arguments, "-o", "out.jsonl", "--resume"]
    switches, sparse = ["--no-prior", "--no-read-twice", "--debias"], ["--force-opt", "sparse"]
    expected = {"_opt": "sparse", "_prior": False, "_read_twice": False, "_debias": True}
    assert run(*score, *switches, *sparse).returncode == 0
    assert json.loads(Path("out.jsonl").read_text().splitlines()[0])["options"] == expected
    assert "--prior (false, now none); --read-twice (false, now none); --debias (true, now none)" in refusal(
        *score, *sparse
    )
    assert "--force-opt (sparse, now none)" in refusal(*score, *switches, "--force-opt", "best")

    assert command("calibrate", "out.jsonl", "-o", "fit.json").exit_code == 0
    assert json.loads(Path("fit.json").read_text())["options"] == expected
    Path("fit.json").write_text(json.dumps(json.loads(Path("fit.json").read_text()) | {"options": {}}))
    monkeypatch.setenv("DUO_FORCE_OPT", "sparse")
    assert "_opt (the default, now sparse)" in refusal(
        "eval", "in.jsonl", *stage.arguments, "--calibration", "fit.json"
    )


def test_rows_may_bring_the_options_of_a_calibration_themselves(stage):
    fit = {"version": 1, "K": {"name": "scripted", "temperatures": {}}, "options": QUESTION_FIRST}
    Path("fit.json").write_text(json.dumps(fit))
    done = run("score", "-", *stage.arguments, "--calibration", "fit.json", input=line(**QUESTION_FIRST))
    assert (done.returncode, json.loads(done.stdout)["options"]) == (0, QUESTION_FIRST)


def test_saved_replies_keep_their_options(stage):
    assert run("eval", "in.jsonl", *stage.arguments, *ORDER, "--save", "first.jsonl").returncode == 0
    header, *replies = map(json.loads, Path("first.jsonl").read_text().splitlines())
    usual = [header | {"options": {}}, *(reply | {"options": {}} for reply in replies)]
    write(Path("usual.jsonl"), usual)

    assert json.loads(command("eval", "first.jsonl", *ORDER, "--json", "-").stdout)["options"] == QUESTION_FIRST
    assert "(question-first, now the default)" in refusal("eval", "first.jsonl", "--prompt-order", "state-first")
    assert "other options: --system-file" in refusal("eval", "first.jsonl", "--system-file", "system.txt")

    compared = command("eval", "first.jsonl", "--against", "usual.jsonl", "--report", "report.html")
    for text in (" ".join(compared.stdout.split()), Path("report.html").read_text()):
        assert "Options: --prompt-order question-first." in text
        assert "options differ: --prompt-order (the default, now question-first)" in text

    assert command("calibrate", "first.jsonl", "-o", "fit.json").exit_code == 0
    assert command("eval", "first.jsonl", "--calibration", "fit.json").exit_code == 0
    assert "fitted with other options" in refusal("eval", "usual.jsonl", "--calibration", "fit.json")
    assert "results with other options" in refusal("eval", write(Path("joined.jsonl"), [header, *replies, *usual]))


@pytest.mark.parametrize(
    ("header", "options", "expected"),
    [
        (NEW, [{"_debias": True}] * 2, ({"_debias": True}, [])),
        (NEW, [{"_debias": True} | QUESTION_FIRST, QUESTION_FIRST], (QUESTION_FIRST, ["_debias"])),
        (ORIGIN, [{}, {}], ({}, ["_debias", "_opt", "_read_twice"])),
    ],
)
def test_a_calibration_checks_the_options_that_its_replies_agree_on(header, options, expected):
    rows = [row | {"options": options[row["line"] % 2]} for row in results(12)]
    fit = json.loads(command("calibrate", write(Path("saved.jsonl"), [header, *rows]), "-o", "-").stdout)
    assert (fit["options"], fit["unchecked"]) == expected


@pytest.mark.parametrize("place", [0, 11])
def test_rows_in_both_orders_are_evaluated_but_not_calibrated(place):
    rows = results(12)
    rows[place]["options"] = QUESTION_FIRST
    saved = write(Path("saved.jsonl"), [NEW, *rows])
    assert "Options: --prompt-order mixed." in command("eval", saved).stdout
    assert "rows differ in _prompt_order" in refusal("calibrate", saved, "-o", "fit.json")
