"""`_prompt_order` and `_system`, which put the text that requests share first."""

import json
import shutil
from pathlib import Path

import pytest
from harness import QUESTIONS, REQUEST, Oracle, Worker, shares

FIRST = {"_prompt_order": "question-first"}
RUBRIC = {"_system": "Be strict.<|im_end|>"}


def text(worker, request, role="K"):
    return worker.score(request, _kind="explain")[role]["prompts"]["late"]["text"]


@pytest.fixture(scope="module")
def worker(checkpoints):
    with Worker(checkpoints("qwen3_5"), checkpoints("llama"), target_format="chat", scorer_format="cloze") as worker:
        yield worker


def test_the_prompts(worker):
    request = {"state": "A parcel", "questions": {"late": QUESTIONS["late"]}}
    assert text(worker, request | FIRST | {"_system": "Be strict."}) == (
        "<|im_start|>system\nBe strict.<|im_end|>\n<|im_start|>user\nQuestion: Is it late?\nAnswer with Yes or No.\n\n"
        'Text: "A parcel"<|im_end|>\n<|im_start|>assistant\nAnswer:'
    )
    assert text(worker, request | FIRST, "U") == text(worker, request, "U")
    assert text(worker, request | {"_prompt_order": "state-first", "_system": ""}) == text(worker, request)


@pytest.mark.parametrize("options", [FIRST, {"_system": "Be strict."}, FIRST | {"_system": "Be strict.", "_ubatch": 1}])
def test_answers_are_transformers_on_each_whole_prompt(worker, checkpoints, options):
    for role, name in (("K", "qwen3_5"), ("U", "llama")):
        expected = Oracle(checkpoints(name)).shares(worker, REQUEST | options, role)
        assert shares(worker.score(REQUEST | options)[role]) == pytest.approx(expected, abs=1e-4)


def test_a_system_text_cannot_spell_a_control_token(worker):
    spelt, plain = (worker.prompts(REQUEST | options)[0].state.tolist() for options in (RUBRIC, {"_system": "a"}))
    assert [token for token in spelt if token < 17] == [token for token in plain if token < 17]


@pytest.mark.parametrize("system", ["{{ raise_exception('no') }}", ""], ids=["refused", "dropped"])
def test_where_the_template_shows_no_system_turn_the_text_starts_the_users(checkpoints, tmp_path, system):
    folder = Path(shutil.copytree(checkpoints("llama"), tmp_path / "copy"))
    turn = "{% if m.role == 'system' %}" + system + "{% else %}<|im_start|>{{ m.content }}{% endif %}"
    (folder / "chat_template.jinja").write_text("{% for m in messages %}" + turn + "{% endfor %}<|im_start|>")
    with Worker(folder, target_format="chat") as worker:
        assert text(worker, REQUEST | {"_system": "Be strict."}).startswith("<|im_start|>Be strict.\n\nText: ")


@pytest.mark.parametrize("format", ["knowline", "d3"])
def test_a_trained_format_refuses_both_by_name(checkpoints, format):
    with Worker(checkpoints("llama"), target_format=format) as worker:
        for options in (FIRST, RUBRIC):
            reply = worker.ask(REQUEST | options)
            assert (reply["code"], reply["error"].partition(":")[0]) == ("invalid_request", *options)
            assert format in reply["error"]


def test_the_log_says_once_that_cloze_ignores_an_option(checkpoints, caplog):
    options = {"_prompt_order": "question-first", "_debias": True}
    with Worker(checkpoints("llama"), target_format="cloze") as worker:
        worker.score(REQUEST, _kind="explain", **options)
        assert "no effect" not in caplog.text
        worker.together([REQUEST | options] * 2)
    assert [line.split()[0] for line in caplog.messages if "no effect" in line] == ["_debias", "_prompt_order"]


def test_kinds_without_questions_refuse_them(worker):
    assert worker.ask({"_kind": "generate", "prompt": "a"} | RUBRIC)["error"].startswith("_system: generate does not")


def test_questions_that_only_compare_equal_are_not_taken_for_each_other(worker):
    def shown(criteria):
        line = json.dumps(
            {"_kind": "explain", "state": "", "questions": {"late": {"type": "choice", "criteria": criteria}}}
        )
        return worker.ask(line.encode())["K"]["prompts"]["late"]["text"]

    variants = [{"a": 1, "b": 2}, {"a": 1.0, "b": 2}, {"a": True, "b": 2}, {"b": 2, "a": 1}]
    assert len({shown(criteria) for criteria in variants * 2}) == 4


def test_a_row_is_checked_although_its_questions_have_come_before(worker):
    worker.score(REQUEST | {"id": 1})
    assert "not a number" in worker.ask(REQUEST | {"id": 1, "state": 5})["error"]
    assert "half of a surrogate" in worker.ask(REQUEST | {"id": 1, "state": "\ud800"})["error"]
    assert "appears twice" in worker.ask(json.dumps(REQUEST | {"id": 1}).encode()[:-1] + b', "id": 2}')["error"]
