import pytest
from harness import QUESTIONS, REQUEST, Worker, shares


def sureness(answer):
    return abs(2 * answer["noul"] - 1) if answer["type"] == "noul" else answer["confidence"]


@pytest.mark.parametrize(("target", "format"), [("d3:prefix_bidir:header-v1", "d3"), ("gemma4", "knowline")])
def test_the_target_answers_what_the_drafter_is_unsure_of_as_it_would_in_the_whole_request(checkpoints, target, format):
    with Worker(checkpoints(target), drafter=checkpoints("llama"), target_format=format) as worker:
        k, u = (worker.score(REQUEST, _kind=f"single_{role.lower()}")[role] for role in "KU")
        order = sorted(QUESTIONS, key=lambda name: sureness(u["answers"][name]))
        sure = [0, *(sureness(u["answers"][name]) + 1e-4 for name in order)]
        for count, threshold in enumerate(sure):
            reply = worker.score(REQUEST, _threshold=threshold)
            assert reply["escalated"] == [name for name in QUESTIONS if name in order[:count]]
            expected = {name: (k if name in order[:count] else u)["answers"][name] for name in QUESTIONS}
            assert shares(reply["Duo"]) == pytest.approx(shares({"answers": expected}), abs=1e-5)
            assert list(reply["K"]["answers"] if count else reply["K"] or ()) == reply["escalated"]
        assert "escalated" not in worker.score(REQUEST, _kind="concurrent")


def test_if_the_drafter_fails_the_target_answers(checkpoints, monkeypatch):
    with Worker(checkpoints("llama"), drafter=checkpoints("qwen3_5"), target_format="chat") as worker:
        expected = shares(worker.score(REQUEST, _kind="single_k")["K"])
        drafter = worker.service.runners[1]
        for part, name, fault in ((drafter.model, "score", None), (drafter.format.tokenizer, "context", 5)):
            monkeypatch.setattr(part, name, fault)
            reply = worker.score(REQUEST, _threshold=0)
            assert (reply["U"], reply["escalated"]) == (None, list(QUESTIONS))
            assert shares(reply["Duo"]) == pytest.approx(expected, abs=1e-5)
            assert worker.score({"_kind": "generate", "prompt": "a b c d e f", "max_tokens": 4})["drafted"] == 0


def test_a_cascade_needs_two_models(checkpoints):
    with Worker(checkpoints("llama")) as worker:
        assert "--drafter" in worker.ask(REQUEST, _kind="cascade")["error"]
