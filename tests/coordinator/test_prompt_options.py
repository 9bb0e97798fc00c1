"""The prompt order and the system text with a real worker."""

import json
import re
from pathlib import Path

import pytest
from duoscore.coordinator import Coordinator
from duoscore.coordinator.commands.request_options import RequestOptions
from duoscore.protocol.errors import InvalidRequest, StartupError
from labelled import write
from services import QUESTIONS, line, request, run

QUESTION_FIRST = {"_prompt_order": "question-first"}
SYSTEM = "Judge each ticket strictly.\n"
SHORT = [f"{word} is what I said about my card, twice" for word in map(chr, range(ord("A"), ord("Q")))]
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


def test_the_flags_give_the_answers_of_the_fields(duo, checkpoints, tmp_path):
    (system := tmp_path / "system.txt").write_text(SYSTEM, encoding="utf-8-sig", newline="\r\n")
    own = [request(n, state=state) for n, state in enumerate(LONG)]
    flags = ["--target", checkpoints("llama"), "--target-format", "chat", "--prompt-order", "question-first"]
    done = run("score", write(tmp_path / "in.jsonl", own), *flags, "--system-file", system, "--cache-salt", "a")
    first = json.loads(done.stdout.splitlines()[0])
    expected = duo.score(LONG[0], QUESTIONS, kind="single_k", prompt_order="question-first", system=SYSTEM)
    assert first["K"]["answers"]["urgent"]["noul"] == pytest.approx(expected.K.answers["urgent"].noul, abs=1e-4)
    assert first["options"] == expected.options and set(expected.options) == {"_prompt_order", "_system"}
    assert "16 of 16" in done.stderr.decode()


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
    with pytest.raises(StartupError, match=r"system\.txt leaves no room for a row"):
        options.try_on(duo.submit)
