"""`--fill`, `--swap`, `--keep` and `--limit`."""

import csv
import json
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from duoscore.coordinator.tables.swap import Swap
from duoscore.protocol.answers import answer, entropy_confidence
from duoscore.protocol.errors import InvalidRequest, StartupError
from duoscore.protocol.questions import Choice
from duoscore.protocol.settings import Limits
from services import line, run

JUDGE = {
    "better": {
        "type": "choice",
        "instructions": "Which is better?",
        "criteria": {"A": "{{left}}", "B": "{{ Right }}", "tie": None},
    },
    "hard": {"type": "noul", "instructions": "Is the prompt hard?"},
}
PAIRS = b"id,prompt,left,right,better\n1,Why?,good,bad,A\n2,How?,bad,good,B\n3,=1+1,so,so,tie\n4,Who?,,good,B\n"


def asking(instructions):
    return {"better": {"type": "noul", "instructions": instructions}}


def test_a_column_that_fills_a_question_leaves_the_state(read, notes):
    first, *_, empty = read(PAIRS, questions=JUDGE, fill=True)
    request = json.loads(first.line)
    assert (request["state"], request["gold"]) == ("Why?", {"better": "A"})
    assert request["questions"]["better"]["criteria"] == {"A": "good", "B": "bad", "tie": None}
    assert notes == ["State: 'prompt'. In the questions: 'left', 'right'. Labels: 'better'."]
    assert "nothing in 'left'" in str(empty.error)


def test_a_cells_own_braces_are_never_expanded(read):
    row = {"text": "Hi", "a": "{{b}} \\1 {{gold}}", "b": [1, "é"]}
    (row,) = read(json.dumps(row).encode(), "in.jsonl", asking("{{a}} or {{b}}?"), fill=True)
    assert json.loads(row.line)["questions"]["better"]["instructions"] == '{{b}} \\1 {{gold}} or [1, "é"]?'


def test_a_placeholder_that_names_a_column_needs_fill_or_no_fill(read):
    assert not read(PAIRS, questions=asking("Does it use {{jinja}}?"))[0].error
    assert json.loads(read(PAIRS, questions=JUDGE, fill=False)[0].line)["questions"] == JUDGE
    with pytest.raises(StartupError, match=r"\{\{left\}\} in the questions names a column.*--fill.*--no-fill"):
        read(PAIRS, questions=JUDGE, state=["prompt"])


def test_filling_is_bounded_before_it_is_done(read):
    (row,) = read(
        b"text,a\nHi," + b"x" * 900, questions=asking("{{a}}" * 99), limits=Limits(max_line_bytes=2000), fill=True
    )
    assert "once filled" in str(row.error)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (dict(questions=asking("{{lefty}}"), fill=True), "no column 'lefty'.*the columns are 'id', 'prompt', 'left'"),
        (dict(questions=asking("{{better}}"), fill=True), "a label never fills"),
        (dict(questions=asking("{{better}}"), fill=True, state=["better"]), "a label never fills"),
        (dict(questions=asking("{{prompt}} {{left}} {{right}}"), fill=True), "no column is left for the state"),
        (dict(questions=asking("Well?"), fill=True), "no instructions or description holds"),
        (dict(questions={"q": {"type": "choice", "criteria": {"{{left}}": None}}}, fill=True), "option's name"),
        (dict(questions=None, fill=True), "--fill needs --questions"),
        (dict(keep=["lefty"]), r"no column 'lefty' \(--keep\)"),
        (dict(questions=JUDGE, swap="left"), "two different columns"),
        (dict(questions=JUDGE, swap="left,right"), "--swap left=A,right=B"),
        (dict(questions=JUDGE, swap="left=A,write=B"), "no column 'write'"),
        (dict(questions=JUDGE, swap="left=A,right=B", state=["prompt"]), "neither the state nor a question"),
    ],
)
def test_what_is_wrong_for_every_row_is_refused_at_once(read, options, cause):
    with pytest.raises(StartupError, match=cause):
        read(PAIRS, **options)


def test_requests_keep_their_fields_and_limit_stops_reading(read):
    lines = [line(1, who="Ann"), b"broken", line(3), line(4, who=[float("inf")]), line(5)]
    rows = read(b"\n".join(lines), "in.jsonl", None, keep=["Who"], limit=4)
    assert [row.kept for row in rows] == [{"Who": "Ann"}, None, {"Who": None}, None]


def test_averaging_keeps_each_models_confidence_and_accepts_only_what_both_orders_do():
    question = Choice(criteria=dict.fromkeys(["A", "B", "tie"]))

    def reply(p, **more):
        given = answer(question, p, confidence=entropy_confidence).model_dump() | {"decision": "accept"}
        return {"status": "ok", "K": None, "U": None, "Duo": {"answers": {"q": given}}} | more

    swap = Swap.of("a,b", {"q": question.model_dump()})
    agreed = swap.averaged(reply([0.8, 0.1, 0.1]), reply([0.3, 0.6, 0.1]))
    mean = agreed["Duo"]["answers"]["q"]
    assert mean["probabilities"] == pytest.approx({"A": 0.7, "B": 0.2, "tie": 0.1})
    assert mean["confidence"] == pytest.approx(entropy_confidence([0.7, 0.2, 0.1]))
    assert (mean["decision"], agreed["order_decided"]) == ("accept", {"q": False})
    split = swap.averaged(reply([0.8, 0.1, 0.1]), reply([0.6, 0.3, 0.1]))
    assert (split["Duo"]["answers"]["q"]["decision"], split["order_decided"]) == ("review", {"q": True})
    failed = {"status": "error", "error": "no"}
    assert swap.averaged(reply([0.8, 0.1, 0.1]), failed) == failed


def choice(instructions, a, b):
    return {"type": "choice", "instructions": instructions, "criteria": {"A": a, "B": b, "C": "Neither"}}


@pytest.mark.parametrize(
    "judge",
    [
        choice("Which is better?", "{{r1}}", "{{ R2 }}"),
        choice("Is A, {{r1}}, better than B, {{r2}}?", None, None),
        choice("Which is better?", "The field r1", "The field r2"),
    ],
)
def test_only_a_choice_between_the_swapped_columns_is_averaged(judge):
    others = {"topic": choice("What is it about?", "Money", "Goods"), "one": choice("Rate {{r1}}", "Good", "Bad")}
    assert list(Swap.of("r1=A,r2=B", others | {"judge": judge}).mirrors) == ["judge"]


def test_choices_that_name_neither_column_are_averaged_only_if_their_options_mean_the_same():
    judges = {name: choice(f"Which is {name}?", "The first", "The second") for name in ("kinder", "shorter")}
    assert list(Swap.of("r1=A,r2=B", judges).mirrors) == ["kinder", "shorter"]
    with pytest.raises(InvalidRequest, match="name r1 and r2 in the instructions"):
        Swap.of("r1=A,r2=B", judges | {"topic": choice("What is it about?", "Money", "Goods")})


def test_pairs_are_judged_in_both_orders_and_the_run_records_its_options(stage, monkeypatch):
    monkeypatch.chdir(stage.folder)
    Path("in.csv").write_bytes(PAIRS + b"5,Unread,a,b,A\n")
    Path("q.json").write_text(
        json.dumps(JUDGE | {"better": JUDGE["better"] | {"criteria": {"A": "{{left}}", "B": "{{right}}"}}})
    )
    command = [
        "score",
        "in.csv",
        "--questions",
        "q.json",
        *stage.arguments,
        "--scorer",
        stage.folder,
        "-o",
        "out.csv",
        "--resume",
    ]
    options = ["--fill", "--swap", "left=A,right=B", "--keep", "prompt", "--keep", "better", "--limit", 4]
    done = run(*command, *options)
    assert done.returncode == 1, done.stderr
    assert b"Swapping changed the answer to 'better' in 1 of 3 rows (33%)" in done.stderr
    with open("out.csv", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert list(rows[0])[:5] == ["line", "id", "prompt", "better (2)", "better"]
    assert [row["prompt"] for row in rows] == ["Why?", "How?", "'=1+1", "Who?"]
    assert [row["better"] for row in rows[:2]] == ["A", "B"]
    # The scripted judge favours the later option, and that cancels.
    assert float(rows[0]["better.p.A"]) == pytest.approx(float(rows[1]["better.p.B"]))
    assert float(rows[2]["better.p.A"]) == pytest.approx(0.5)
    assert [row["better.order_decided"] for row in rows] == ["False", "False", "True", ""]
    refusal = run(*command, "--no-fill").stderr.decode()
    assert all(f"{flag} (" in refusal for flag in ("--fill", "--swap", "--keep", "--limit")), refusal


def test_kept_columns_have_their_types_in_parquet(stage):
    rows = [{"text": "Hi", "n": n, "tags": ["a"], "mixed": mixed} for n, mixed in enumerate([1, "x"])]
    (source := stage.folder / "in.json").write_text(json.dumps(rows))
    (questions := stage.folder / "q.json").write_text(json.dumps(asking("Well?")))
    keep = ["--keep", "n", "--keep", "tags", "--keep", "mixed", "--state", "text"]
    run("score", source, "--questions", questions, *keep, *stage.arguments, "-o", out := stage.folder / "out.parquet")
    assert pq.read_table(out, columns=["n", "tags", "mixed"]).to_pydict() == {
        "n": [0, 1],
        "tags": ['["a"]'] * 2,
        "mixed": ["1", "x"],
    }
