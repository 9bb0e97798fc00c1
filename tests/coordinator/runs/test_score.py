import codecs
import contextlib
import csv
import io
import json
import os
import pty
import subprocess

from duoscore.coordinator.commands.display import show_probe, show_reply
from duoscore.protocol.replies import GraphTimes, Overlap, Probed
from result_files import write_table
from rich.console import Console
from services import BIG_NUMBER, PATIENCE_S, line, run, running


def test_bad_rows_carry_their_line_and_the_run_goes_on(stage):
    lines = [codecs.BOM_UTF8 + line(BIG_NUMBER), b"", b"ping", line("bad", state=7), *map(line, range(1100))]
    done = run("score", "-", *stage.arguments, "--max-queue", 1, input=b"\r\n".join(lines))
    replies = [json.loads(reply) for reply in done.stdout.splitlines()]
    assert [reply["id"] for reply in replies] == [BIG_NUMBER, None, "bad", *range(1100)]
    assert [reply["line"] for reply in replies] == [1, *range(3, 1105)]
    assert [reply["line"] for reply in replies if reply["status"] == "error"] == [3, 4]
    assert done.returncode == 1
    assert b"Scored 1,101 of 1,103" in done.stderr and b"2 failed, the first on line 3" in done.stderr


def test_results_are_never_overwritten_unasked(stage):
    source, out = stage.folder / "in.jsonl", stage.folder / "out.jsonl"
    source.write_bytes(line(1))
    out.write_text("precious")
    command = ["score", source, *stage.arguments, "-o"]
    assert b"--overwrite" in run(*command, out).stderr
    assert b"is the input" in run(*command, source, "--overwrite").stderr
    assert b"folder is missing" in run(*command, stage.folder / "absent" / "out").stderr
    assert not stage.pids()
    stage.set("broken")
    assert (run(*command, out, "--overwrite").returncode, out.read_text()) == (2, "precious")
    stage.clear("broken")
    assert (run(*command, out, "--overwrite").returncode, json.loads(out.read_text())["id"]) == (0, 1)


def test_stdin_is_answered_line_by_line_and_a_closed_stdout_is_no_error(stage):
    with running("score", "-", *stage.arguments, stderr=subprocess.PIPE, bufsize=0) as score:
        score.stdin.write(line(1) + b"\n")
        assert json.loads(score.stdout.readline())["id"] == 1
        score.stdout.close()
        score.stdin.write(line(2) + b"\n")
        score.wait(PATIENCE_S)
        assert b"Error" not in score.stderr.read()


def test_a_terminal_shows_bars_and_users_text_stays_text(stage):
    text = "[/bold] [red]x :smile: \x1b]0;title\x07"
    options = dict.fromkeys([*map(str, range(39)), "[/b]"])
    source = stage.folder / "in.jsonl"
    source.write_bytes(line(text, state=text, questions={text: {"type": "choice", "criteria": options}}) + b"\n{")
    terminal, device = pty.openpty()
    shown = b""
    with running("score", source, *stage.arguments, stdout=device, stderr=device, env={"COLUMNS": "100"}):
        os.close(device)
        with open(terminal, "rb", buffering=0) as screen, contextlib.suppress(OSError):
            while data := screen.read(4096):
                shown += data
    shown = shown.decode()
    assert shown.count(r"[/bold] [red]x :smile: \x1b]0;title\x07") == 3 and "\x07" not in shown
    assert all(part in shown for part in ("Duo", "█", "[/b]", "and 30 more", "line 2: "))


def test_a_probe_is_shown_with_its_gains():
    times = {"scope": "the whole pass", "tokens": 128, "eager_ms": 30, "graph_ms": 10, "max_abs_logit_diff": 0}
    overlap = Overlap(serial_ms=20, concurrent_ms=16, speedup=1.25)
    console = Console(file=io.StringIO(), width=100)
    console.print(show_probe(Probed(**times, U=GraphTimes(**times), overlap=overlap)))
    assert console.file.getvalue().count("3.00x") == 2 and "1.25x" in console.file.getvalue()


def test_a_cascade_and_the_other_kinds_are_drawn_and_tabled(stage):
    requests = [
        line("checked", _kind="cascade", _threshold=0.5),
        line("sure", _kind="cascade"),
        line("alone", _kind="single_u"),
        b'{"_kind": "generate", "prompt": "=1+1"}',
        b'{"_kind": "loglikelihood", "context": "a", "continuations": ["b"]}',
        b'{"_kind": "stats"}',
    ]
    journal, table = stage.folder / "out.jsonl", stage.folder / "out.csv"
    assert run("score", "-", *stage.arguments, "-o", journal, input=b"\n".join(requests)).returncode == 0
    console = Console(file=io.StringIO(), width=100)
    for asked, reply in zip(requests, journal.read_bytes().splitlines(), strict=True):
        console.print(show_reply(1, asked, reply, 100))
    assert (console.file.getvalue().count("escalated to K"), console.file.getvalue().count("U alone")) == (1, 5)

    write_table(journal, table)
    rows = list(csv.DictReader(io.StringIO(table.read_text("utf-8-sig"))))
    assert [(row["team"], row["urgent.escalated"]) for row in rows[:3]] == [
        ("tech", "True"),
        ("tech", "False"),
        ("tech", ""),
    ]
    assert rows[3]["text"] == "'=1+1" and "logprob" in rows[4]["reply"] and "queue" in rows[5]["reply"]
