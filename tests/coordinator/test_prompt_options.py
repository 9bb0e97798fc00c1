"""The prompt order and the system text with a real worker, and the hint that names the cheaper order."""

import json
import re
from pathlib import Path
from statistics import fmean, median

import pytest
from duoscore.coordinator import Coordinator
from duoscore.coordinator.commands.request_options import NO_OPTIONS, RequestOptions
from duoscore.coordinator.runs.order_hint import hint, hinting
from duoscore.coordinator.tables import Row
from duoscore.protocol.errors import InvalidRequest, StartupError
from labelled import write
from services import QUESTIONS, line, request, run

QUESTION_FIRST = {"_prompt_order": "question-first"}
SYSTEM = "Judge each ticket strictly.\n"
LABELS = {"intent": {"type": "choice", "criteria": dict.fromkeys(f"card problem number {n}" for n in range(20))}}
SHORT = [f"{word} is what I said about my card, twice" for word in map(chr, range(ord("A"), ord("Q")))]
# Digits are a token each, so a count of characters would be far off.
LONG = [f"{text} {'1234567890' * 30}" for text in SHORT]


@pytest.fixture(scope="module")
def duo(checkpoints, tmp_path_factory):
    """A worker whose calibration changes no answer, and was fitted with a system text and the question first."""
    target, path = checkpoints("llama"), tmp_path_factory.mktemp("fit") / "calibration.json"
    options = RequestOptions(QUESTION_FIRST | {"_system": SYSTEM}).recorded()
    model = {"name": target, "temperatures": {}}
    fit = {"version": 1, "K": model, "U": model, "options": options, "unchecked": []}
    path.write_text(json.dumps(fit))
    with Coordinator(target, drafter=target, target_format="chat", drafter_format="cloze", calibration=path) as duo:
        yield duo


def rows(states, questions, **fields):
    return [Row(n, line(n, state=state, questions=questions, **fields)) for n, state in enumerate(states)]


def figures(text):
    return [int(number.replace(",", "")) for number in re.findall(r"\d[\d,]*", text)]


def test_the_flags_give_the_answers_of_the_fields(duo, checkpoints, tmp_path):
    (system := tmp_path / "system.txt").write_text(SYSTEM, encoding="utf-8-sig", newline="\r\n")
    own = [request(n, state=state) for n, state in enumerate(LONG)]
    flags = ["--target", checkpoints("llama"), "--target-format", "chat", "--prompt-order", "question-first"]
    done = run("score", write(tmp_path / "in.jsonl", own), *flags, "--system-file", system, "--cache-salt", "a")
    first = json.loads(done.stdout.splitlines()[0])
    expected = duo.score(LONG[0], QUESTIONS, kind="single_k", prompt_order="question-first", system=SYSTEM)
    assert first["K"]["answers"]["urgent"]["noul"] == pytest.approx(expected.K.answers["urgent"].noul, abs=1e-4)
    assert first["options"] == expected.options and set(expected.options) == {"_prompt_order", "_system"}

    advice, summary = done.stderr.decode().splitlines()
    assert "--prompt-order state-first" in advice and "changes the answers" in advice and "16 of 16" in summary
    computed = [json.loads(reply)["optimization"]["k_route"]["computed_tokens"] for reply in done.stdout.splitlines()]
    assert figures(advice)[1] == pytest.approx(fmean(computed), rel=0.1)


@pytest.mark.parametrize("kind", ["concurrent", "cascade"])
@pytest.mark.parametrize("other", [{"prompt_order": "state-first"}, {"system": "Be kind."}, {"debias": True}])
def test_a_calibrated_worker_refuses_other_options(duo, kind, other):
    fitted = {"kind": kind, "prompt_order": "question-first", "system": SYSTEM}
    assert duo.score("Hello", QUESTIONS, **fitted).calibrated
    with pytest.raises(InvalidRequest, match=f"other options: _{next(iter(other))} .*duoscore calibrate"):
        duo.score("Hello", QUESTIONS, **fitted | other)


def test_a_trained_format_stops_the_run_with_one_message(checkpoints):
    model = ["--target", checkpoints("llama"), "--target-format", "knowline"]
    done = run("score", "-", *model, "--prompt-order", "question-first", input=line(1))
    assert (done.returncode, done.stdout) == (2, b"")
    assert re.fullmatch(b"duoscore: --prompt-order: .* trained on one fixed prompt; .*\n", done.stderr)


def test_a_system_text_that_fills_the_context_is_refused_by_its_file(duo):
    options = RequestOptions({"_system": "word " * 9000}, (Path("system.txt"),))
    reply = duo.submit(json.dumps(options.smallest_request() | {"_kind": "explain"}).encode()).result()
    with pytest.raises(StartupError, match=r"system\.txt leaves no room for a row"):
        options.check_reply(reply)


def test_the_hint_foresees_the_tokens_that_the_other_order_computes(duo):
    text = hint(duo, [*rows(SHORT[1:], LABELS, _system=SYSTEM), Row(16, line(state=7))], NO_OPTIONS)
    other = QUESTION_FIRST | {"questions": LABELS, "_system": SYSTEM, "_kind": "single_k"}
    replies = duo.score_many(request(state=state, **other) for state in SHORT)
    computed = median(reply.optimization.k_route.computed_tokens for reply in replies)
    assert "--prompt-order question-first" in text
    assert figures(text)[0] == pytest.approx(computed, rel=0.25)


@pytest.mark.parametrize(
    "sample",
    [
        rows(LONG, LABELS),
        rows(LONG, QUESTIONS),
        rows(SHORT[:1], LABELS),
        rows(SHORT, LABELS, _cache=False),
        rows(SHORT, LABELS, _prompt_order="state-first"),
    ],
    ids=["a small gain", "a loss", "one row", "nothing is shared", "the flag would not apply"],
)
def test_there_is_no_hint_unless_the_flag_would_halve_the_tokens(duo, sample):
    assert hint(duo, sample, NO_OPTIONS) is None


def test_a_hint_that_fails_costs_no_row(duo):
    sample, tried = rows(SHORT * 2, LABELS), []

    def say(text):
        tried.append(text)
        raise OSError("stderr is closed")

    with hinting(duo, sample, NO_OPTIONS, say) as watched:
        assert list(watched) == sample
    assert len(tried) == 1
