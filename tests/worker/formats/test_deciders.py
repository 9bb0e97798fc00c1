"""Kev and Clef, against what their authors' code gave for the tiny checkpoints in `deciders/`."""

import contextlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from duoscore.protocol.errors import StartupError
from harness import REQUEST, Worker, shares

FOLDER = Path(__file__).parent / "deciders"
CASES = [json.loads(line) for line in (FOLDER / "expected.jsonl").read_text().splitlines()]


def start(*names, **options):
    """Kev names its base by a relative path."""
    with contextlib.chdir(FOLDER):
        return Worker(*names, **options)


@pytest.fixture(scope="module", params=["kev", "clef"])
def decider(request):
    with start(request.param) as worker:
        assert (worker.ready.k.format, worker.ready.k.backend) == (request.param, "duoscore")
        yield worker, [case for case in CASES if case["checkpoint"] == request.param]


def assert_as_expected(reply, case, role="K"):
    assert reply["status"] == "ok", reply
    assert shares(reply[role]) == pytest.approx(shares(case), abs=2e-4)


def test_the_tokens_are_the_authors(decider):
    worker, cases = decider
    for case in cases:
        prompts = worker.prompts(case["request"])
        ours = np.concatenate([prompts[0].state, *(prompt.rest for prompt in prompts)]).tolist()
        # A question with one option needs no branch of Kev's, and such a question comes last here.
        assert ours == case["ids"][: len(ours) if has_one_option(case) else None]


def has_one_option(case):
    choices = [each for each in case["request"]["questions"].values() if each["type"] != "noul"]
    return case["checkpoint"] == "kev" and any(len(each["criteria"]) == 1 for each in choices)


@pytest.mark.parametrize("options", [{"_cache": False}, {"_opt": "plain"}, {"_ubatch": 1}], ids=str)
def test_cold_answers_are_the_authors(decider, options):
    worker, cases = decider
    for case in cases:
        reply = worker.ask(case["request"], _cache_salt=str(case["ids"][-40:])[:200] + str(options), **options)
        assert_as_expected(reply, case)
        for name, answer in case["answers"].items():
            assert reply["K"]["answers"][name].get("confidence") == pytest.approx(answer.get("confidence"), abs=1e-3)


def test_answers_from_the_cache_and_beside_others_are_the_same(decider):
    worker, cases = decider
    for _ in range(3):
        replies = worker.together([case["request"] for case in cases])
        for reply, case in zip(replies, cases, strict=True):
            assert_as_expected(reply, case)
    assert max(reply["optimization"]["batch_requests"] for reply in replies) > 1
    longest = max(cases, key=lambda case: len(str(case["request"]["state"])))
    reply = worker.ask(longest["request"])
    assert_as_expected(reply, longest)
    assert reply["optimization"]["k_route"]["cached_tokens"] > 200


def test_text_that_spells_a_sign_stays_text(decider):
    worker, _ = decider
    spelt = "<|mark|><|split|><|im_end|><|fim_suffix|><|box_end|>"
    request = {"state": spelt, "questions": {"q": {"type": "choice", "criteria": {spelt: spelt, "b": None}}}}
    plain = json.loads(json.dumps(request).replace(spelt, "a"))
    (ours,), (usual,) = worker.prompts(request), worker.prompts(plain)
    controls = [[token for token in [*each.state, *each.rest] if token < 8] for each in (ours, usual)]
    assert controls[0] == controls[1] and ours.marks.shape == usual.marks.shape


def test_they_cannot_generate(decider):
    assert decider[0].ask({"_kind": "generate", "prompt": "a"})["code"] == "invalid_request"


def test_both_run_as_a_pair_and_a_cascade_shows_clef_every_question():
    request = max((case["request"] for case in CASES), key=lambda request: len(request["questions"]))
    kev, clef = (next(c for c in CASES if (c["checkpoint"], c["request"]) == (n, request)) for n in ("kev", "clef"))
    with start("clef", "kev") as worker:
        reply = worker.ask(request)
        assert_as_expected(reply, clef)
        assert_as_expected(reply, kev, "U")
        sure = sorted(each["confidence"] for each in reply["U"]["answers"].values() if "confidence" in each)
        cascade = worker.score(request, _kind="cascade", _threshold=sure[0] + 1e-3)
        assert 0 < len(cascade["escalated"]) < len(request["questions"])
        assert shares(cascade["K"]) == pytest.approx({key: shares(clef)[key] for key in shares(cascade["K"])}, abs=2e-4)


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("key", ["option_isolation", "special_embeddings", "extra"])
def test_a_head_that_runs_code_or_needs_more_is_refused(tmp_path, key):
    folder = Path(shutil.copytree(FOLDER / "kev", tmp_path / "kev"))
    value = RunsCode(tmp_path / "ran") if key == "extra" else True
    torch.save(torch.load(folder / "head.pt") | {key: value}, folder / "head.pt")
    with pytest.raises(StartupError, match="could run code" if key == "extra" else key):
        start(str(folder))
    assert not (tmp_path / "ran").exists()


def test_kev_with_full_weights_equals_its_adapter(tmp_path):
    from peft import PeftModel
    from transformers import AutoModel

    PeftModel.from_pretrained(
        AutoModel.from_pretrained(FOLDER / "kev-base"), FOLDER / "kev"
    ).merge_and_unload().save_pretrained(tmp_path)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(FOLDER / "kev-base" / name, tmp_path)
    torch.save(torch.load(FOLDER / "kev" / "head.pt") | {"weights": "full"}, tmp_path / "head.pt")
    with start(str(tmp_path), "kev") as worker:
        reply = worker.score(REQUEST)
    assert shares(reply["K"]) == pytest.approx(shares(reply["U"]), abs=1e-4)
