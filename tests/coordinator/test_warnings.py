"""A reply's `warnings` reach whoever asked, on every way out."""

import csv
import io
import json
from pathlib import Path

import openai
import pytest
from duoscore.coordinator.commands.cli import app
from duoscore.coordinator.commands.display import show_reply
from duoscore.protocol.link.frames import warnings_of
from labelled import results, write
from rich.console import Console
from services import PATIENCE_S, QUESTIONS, connected, line, request, run
from typer.testing import CliRunner
from typesafe_sdk import TypeSafeClient

TEXT = "warn [/b] <b>\x1b[2J"
SPELT = r"warn [/b] <b>\x1b[2J"
WARNINGS = [TEXT, "U: and another"]


def test_system_ones_client_gets_them_without_asking(scripted):
    with TypeSafeClient(base_url=scripted.url, api_key="local", timeout=PATIENCE_S) as client:
        response = client.system_one(state=TEXT, questions=QUESTIONS)
    assert response.answers["team"].choice == "tech" and response.raw_http_response.json()["warnings"] == WARNINGS


def test_openais_client_gets_them_with_the_finish_reason(scripted):
    http = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"{scripted.url}/v1", api_key="local", http_client=http) as client:

        def chat(text, **options):
            return client.chat.completions.create(
                model="duoscore", messages=[{"role": "user", "content": text}], **options
            )

        assert chat(TEXT).warnings == WARNINGS and not chat("Hello").model_extra
        *pieces, last = chat(TEXT, stream=True)
    assert (last.warnings, last.choices[0].finish_reason) == (WARNINGS, "stop")
    assert not any(piece.model_extra for piece in pieces)


@pytest.mark.parametrize("asked", [line(state=TEXT), json.dumps({"_kind": "generate", "prompt": TEXT}).encode()])
def test_a_terminal_shows_them_as_text(scripted, asked):
    with connected(scripted.endpoint) as socket:
        socket.send(asked)
        reply = socket.recv()
    console = Console(file=io.StringIO(), width=100)
    console.print(show_reply(1, asked, reply, 100))
    assert f"Warning: {SPELT}\nWarning: U: and another\n" in console.file.getvalue()


def test_a_field_of_the_callers_own_is_no_warning():
    assert warnings_of(b'{"status":"ok","id":{"warnings":["mine"]},"text":"a"}') == []


def test_score_counts_them_and_a_table_has_their_column(stage):
    source = write(stage.folder / "in.jsonl", [request(state=state) for state in ("Hello", TEXT, "warn again")])
    command = ["score", source, *stage.arguments, "--resume", "-o", stage.folder / "out.csv"]
    for done in (run(*command), run(*command)):
        assert done.returncode == 0
        assert f"2 replies have warnings, the first on line 2: {SPELT}\n" in done.stderr.decode()
    rows = list(csv.DictReader(io.StringIO((stage.folder / "out.csv").read_text("utf-8-sig"))))
    assert list(rows[0])[-2:] == ["warnings", "error"]
    assert [row["warnings"] for row in rows[:2]] == ["", f"{TEXT} | U: and another"]


def test_eval_and_calibrate_count_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = results(12)
    rows[4]["warnings"] = WARNINGS
    write(Path("saved.jsonl"), rows)
    for command in (["eval", "--report", "report.html"], ["calibrate", "-o", "fit.json"]):
        done = CliRunner().invoke(app, [*command, "saved.jsonl", "--json", "-"])
        assert (done.exit_code, json.loads(done.stdout)["warned"]) == (0, {"replies": 1, "first": f"line 5: {TEXT}"})
        assert f"1 reply has warnings, the first on line 5: {SPELT}\n" in done.stderr
    assert "on line 5: warn [/b] &lt;b&gt;" in Path("report.html").read_text()
