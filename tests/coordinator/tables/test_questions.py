import json
import tracemalloc
from pathlib import Path

import pytest
from duoscore.coordinator.tables import Source
from duoscore.protocol.errors import StartupError
from duoscore.protocol.settings import Limits
from services import QUESTIONS, line, run


def asked(tmp_path, text, name="questions.yaml"):
    (tmp_path / name).write_text(text)
    return Source(Path(), tmp_path / name).asked(Limits())


def test_yaml_keeps_names_as_they_were_typed(tmp_path):
    text = """\ufeff
no: {type: choice, instructions: yes, criteria: {NO: Norway, 010: , 1.10: ~, null: off, 2024-01-02: 12:30}}
2: {type: Noul, criteria: {yes: Good, False: Bad}}
"""
    options = {"NO": "Norway", "010": None, "1.10": None, "null": "off", "2024-01-02": "12:30"}
    assert asked(tmp_path, text) == {
        "no": {"type": "choice", "instructions": "yes", "criteria": options},
        "2": {"type": "noul", "criteria": {"true": "Good", "false": "Bad"}},
    }
    assert asked(tmp_path, line().decode(), "request.json") == QUESTIONS


def test_yaml_may_be_written_on_one_line_and_share_its_parts(tmp_path):
    text = "a: &a {type: noul, instructions: Money back?}\nb: {<<: *a, instructions: 'Late, or lost?'}\nc: *a"
    texts = {name: question["instructions"] for name, question in asked(tmp_path, text).items()}
    assert texts == {"a": "Money back?", "b": "Late, or lost?", "c": "Money back?"}


@pytest.mark.parametrize(
    ("criteria", "options"),
    [("[b, a]", {"b": None, "a": None}), ("[b: Bills, no]", {"b": "Bills", "no": None})],
)
def test_a_choices_options_may_be_a_list(tmp_path, criteria, options):
    got = asked(tmp_path, f"q: {{type: choice, criteria: {criteria}}}")["q"]["criteria"]
    assert list(got.items()) == list(options.items())


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("q.yaml", "a:\n  type: noul\n  instructions: Is it: so?", "line 3.*quotes"),
        ("q.yaml", "a: {type: noul}\na: {type: noul}", "line 2.*'a' appears twice"),
        ("q.yaml", "a: {type: choice, criteria: [x, x]}", "questions.a.criteria.*'x' appears twice"),
        ("q.yaml", "a: {type: choice, criteria: [[x]]}", "questions.a.criteria: each item"),
        ("q.yaml", "a: {type: noul, instructions: Late, really?}", r"comma cuts 'really\?'"),
        ("q.yaml", "a: {type: choice, criteria: {x: Bills, and refunds}}", "comma cuts 'and refunds'"),
        ("q.yaml", "a:\n  type:\xa0noul\n  instructions: So?", "no-break space"),
        ("q.yaml", "a: {type: choice, criteria: {x:\xa0Bills}}", "line 1.*no-break space"),
        ("q.yaml", "- Is it so?", "by their ids, not a list"),
        ("q.yaml", "Here it is:\n```yaml\na: {type: noul}\n```", "Markdown code fence"),
        ("q.yaml", "a: !!python/name:os.getcwd", "line 1"),
        ("q.yaml", "a: &a {<<: *a}", "alias stands inside"),
        ("q.yaml", "- " * 100_000, "--max-depth"),
        ("q.json", '{"a": {"type": "noul",\n}}', "line [12] column"),
    ],
    ids=range(14),
)
def test_wrong_questions_are_named(tmp_path, name, text, cause):
    with pytest.raises(StartupError, match=cause):
        asked(tmp_path, text, name)


@pytest.mark.parametrize("level", ["[*a{0}, *a{0}]", "{{<<: [*a{0}, *a{0}]}}"])
def test_nested_aliases_are_refused_without_being_expanded(tmp_path, level):
    text = "a0: &a0 {x: y}\n" + "".join(f"a{n + 1}: &a{n + 1} {level.format(n)}\n" for n in range(40))
    tracemalloc.start()
    try:
        with pytest.raises(StartupError, match="--max-line-bytes"):
            asked(tmp_path, text)
        assert tracemalloc.get_traced_memory()[1] < Limits().max_line_bytes + 2**20  # The buffer for the file.
    finally:
        tracemalloc.stop()


def test_an_escape_code_in_a_start_up_error_is_spelled_out(tmp_path):
    (questions := tmp_path / "questions.json").write_text(json.dumps({"\x1b[2J\x9b\nq": {"type": "wrong"}}))
    done = run("score", "-", "--questions", questions)
    assert done.returncode == 2 and rb"questions.\x1b[2J\x9b\nq.type" in done.stderr and b"\x1b" not in done.stderr
