"""Kinds, options, batching and bad input, through the worker's service."""

import json

import numpy as np
import pytest
import torch
from harness import QUESTIONS, REQUEST, Worker, shares


@pytest.fixture(scope="module")
def worker(checkpoints):
    limits = dict(max_line_bytes=200_000, max_questions=50, max_tokens=2000, batch_tokens=4096)
    with Worker(checkpoints("qwen3_5"), checkpoints("llama"), target_format="chat", **limits) as worker:
        yield worker


def one(question, state="s"):
    return {"state": state, "questions": {"q": question}}


def test_the_ready_line_describes_both_models(worker):
    ready = json.loads(worker.ready.line())
    assert (ready["ready"], ready["mode"], ready["scheme"], ready["gpu"]) == (True, "duo", "fp32", None)
    assert ready["cache_parity_max_abs"] < 1e-5
    assert (ready["k"]["classes"]["DeltaNet"], ready["u"]["format"]) == (2, "cloze")
    assert ready["k"]["parameter_bytes"] == 4 * ready["k"]["dtypes"]["torch.float32"]
    assert ready["patches"] == ["fast_attention", "longcache", "miner_ba", "sparse", "state_once"]
    assert "GPU" in ready["k"]["skipped_patches"]["fastconv"]


def test_duo_is_the_mean_and_each_kind_gives_the_same_answers(worker):
    reply = worker.score(REQUEST, id=[1, "a"], gold={}, tokens="the user's own", _cache=False)
    k, u = shares(reply["K"]), shares(reply["U"])
    assert reply["id"] == [1, "a"]
    assert shares(reply["Duo"]) == pytest.approx({key: (k[key] + u[key]) / 2 for key in k}, abs=1e-12)
    for kind in ("serial", "sequential"):
        assert worker.score(REQUEST, _kind=kind, _cache=False)["Duo"] == reply["Duo"]
    for kind, role, other in (("single_k", "K", "U"), ("single_u", "U", "K")):
        single = worker.score(REQUEST, _kind=kind, _cache=False)
        assert (single[role], single[other], single["Duo"], single["timings_ms"][other]) == (reply[role], *[None] * 3)


def test_the_reply_lists_the_patches_that_really_ran(worker):
    def ran(opt):
        return worker.score(REQUEST, _opt=opt, _cache=False)["optimization"]

    assert ran("reference")["patches"] == []
    assert ran("fastconv")["patches"] == ["fast_attention"]
    listed, plain = ran(["miner_ba", "state_once"]), ran("plain")
    assert (listed["patches"], listed["miner_ba_patched_modules"]) == (["fast_attention", "miner_ba", "state_once"], 2)
    saved = plain["k_route"]["computed_tokens"] - listed["k_route"]["computed_tokens"]
    assert saved >= 2 * listed["k_route"]["prefix_tokens"] > 0 == plain["k_route"]["prefix_tokens"]


def test_state_once_stops_at_its_length_and_longcache_does_not(worker, monkeypatch):
    monkeypatch.setattr("duoscore.worker.engine.work._STATE_ONCE_TOKENS", 10)
    for opt, shared in (("state_once", False), ("longcache", True)):
        assert worker.score(REQUEST, _opt=opt)["optimization"]["k_route"]["state_once"] == shared


def test_an_answer_does_not_depend_on_the_other_questions(worker):
    whole = shares(worker.score(REQUEST)["Duo"])
    for names in (["hurry", "late", "desk"], ["late"], ["desk"]):
        own = shares(worker.score(REQUEST, questions={name: QUESTIONS[name] for name in names})["Duo"])
        assert own == pytest.approx({key: whole[key] for key in own}, abs=1e-5)


def test_forty_options_sum_to_one(worker):
    reply = worker.score(one({"type": "choice", "criteria": {f"option {n}": None for n in range(40)}}))
    for role in ("K", "U", "Duo"):
        assert sum(shares(reply[role]).values()) == pytest.approx(1, abs=1e-9)


def test_a_question_with_one_option_is_shown_to_no_model(worker):
    reply = worker.score(one({"type": "choice", "criteria": {"only": None}}))
    assert reply["Duo"]["answers"]["q"] == dict(type="choice", choice="only", confidence=1, probabilities={"only": 1})
    assert reply["optimization"]["k_route"]["computed_tokens"] == reply["K"]["usage"]["input_tokens"] == 0


def test_debias_averages_both_orders(worker):
    forward = QUESTIONS["desk"]
    backward = forward | {"criteria": dict(reversed(forward["criteria"].items()))}
    a, b = (shares(worker.score(one(question))["K"]) for question in (forward, backward))
    debiased = worker.score(one(forward), _debias=True)["K"]
    assert shares(debiased) == pytest.approx({key: (a[key] + b[key]) / 2 for key in a}, abs=1e-5)
    assert 0 < debiased["answers"]["q"]["label_mass"] < 1


def test_a_cloze_prior_is_computed_once(worker):
    request = one({"type": "noul", "instructions": "Has this been asked before?"})
    first, second, uncached = (worker.score(request, _cache=cache) for cache in (True, True, False))
    routes = [reply["optimization"]["u_route"] for reply in (first, second, uncached)]
    tokens = [route["computed_tokens"] + route["cached_tokens"] for route in routes]
    assert tokens[0] == tokens[2] > tokens[1]
    assert shares(second["U"]) == pytest.approx(shares(first["U"]), abs=1e-5)


@pytest.mark.parametrize("batch_tokens", [100, 4096])
def test_requests_that_wait_together_compute_a_prior_once(checkpoints, batch_tokens):
    requests = [one({"type": "noul", "instructions": "Are these all waiting?"}, f"{n} s") for n in range(6)]
    with Worker(checkpoints("llama"), cache_bytes=0, batch_tokens=batch_tokens) as worker:
        rows, model = [], worker.service.runners[0].model
        prior = worker.prompts(requests[0])[1]
        ending = np.concatenate([prior.state[-5:], prior.rest]).tobytes()

        def score(run, reads, score=model.score):
            shape = run.layout.shape
            paths = ([shape.segments[n].tokens for n in shape.path(end)] for end in range(len(shape.segments)))
            rows.extend(
                path
                for path in map(np.concatenate, paths)
                if len(path) == prior.tokens and path.tobytes().endswith(ending)
            )
            return score(run, reads)

        model.score = score
        replies = worker.together(requests)
        assert len(rows) == 1
        assert shares(replies[-1]["K"]) == pytest.approx(
            shares(worker.score(requests[-1], _cache=False)["K"]), abs=1e-5
        )


def test_nothing_leaks_between_the_requests_of_a_batch(worker):
    batches = [
        worker.together([REQUEST | {"state": f"a {word}", "_cache": False}, REQUEST | {"_cache": False}])
        for word in ("cat", "dog")
    ]
    assert [reply["optimization"]["batch_requests"] for reply in batches[0]] == [2, 2]
    assert batches[0][0]["Duo"] != batches[1][0]["Duo"]
    assert batches[0][1]["Duo"] == batches[1][1]["Duo"]
    assert shares(batches[0][1]["Duo"]) == pytest.approx(shares(worker.score(REQUEST)["Duo"]), abs=1e-5)


def test_only_the_request_that_fails_its_batch_is_refused(worker, monkeypatch):
    model = worker.service.runners[0].model

    def score(run, *arguments, score=model.score):
        if any(segment.end > 300 for segment in run.layout.shape.segments):
            raise torch.OutOfMemoryError
        return score(run, *arguments)

    monkeypatch.setattr(model, "score", score)
    requests = [REQUEST | {"id": 0}, REQUEST | {"id": 1, "state": "long " * 300}, {"id": 2}, REQUEST | {"id": 3}]
    codes = {reply["id"]: reply.get("code") for reply in worker.together(requests)}
    assert codes == {0: None, 1: "out_of_memory", 2: "invalid_request", 3: None}


NOUL = {"type": "noul", "instructions": "x"}
BAD = [
    (b'{"state": "\\ud800", "questions": {}}', "invalid_request", "state: \\ud800 is half"),
    (b'{"state": "\xff"}', "invalid_request", "not UTF-8"),
    (b'{"state": {"a": [NaN]}}', "invalid_request", "state.a.0: NaN"),
    (b'{"state": {"a": 1e999}}', "invalid_request", "state.a: NaN and infinity"),
    (b'{"state": "cut sho', "invalid_request", "Unterminated string"),
    (b'{"state": "s"} trailing', "invalid_request", "Extra data"),
    (b'{"state": "s", "questions": {"a": 1, "a": 2}}', "invalid_request", "questions: the key 'a' appears twice"),
    (b"[1]", "invalid_request", "not a list"),
    (b'{"state": ' + b"[" * 65 + b"]" * 65 + b"}", "too_large", "--max-depth"),
    (b"[" * 100_000, "too_large", "--max-depth"),
    (one(NOUL, "x" * 200_000), "too_large", "--max-line-bytes"),
    (one(NOUL, "word " * 2000), "too_large", "over the limit of 2000"),
    (one(NOUL, "a b " * 40_000), "too_large", "state: the prompt is over the limit of 2000"),
    ({"state": "s", "questions": {str(n): NOUL for n in range(51)}}, "too_large", "--max-questions"),
    ({"questions": {"q": NOUL}}, "invalid_request", "state: missing"),
    ({"state": "s"}, "invalid_request", "questions: missing"),
    (one(NOUL, 5), "invalid_request", "state: a state is a string, an object or a list, not a number"),
    (one({"type": "noul"}), "invalid_request", "questions.q: a noul needs instructions"),
    (
        one({"type": "Choice"}),
        "invalid_request",
        "questions.q.type: must be one of 'noul', 'choice', 'score', 'tags', not 'Choice'",
    ),
    (one({"type": "choice", "criteria": "a"}), "invalid_request", "questions.q.criteria: a choice needs an object"),
    (one({"type": "score", "criteria": [0] * 11}), "invalid_request", "1 to 10 levels, not 11"),
    (one({"type": "choice", "instruction": "x", "criteria": {"a": 1}}), "invalid_request", "mean 'instructions'"),
    (one({"type": "choice", "question": "x", "criteria": {"a": 1}}), "invalid_request", "goes in 'instructions'"),
    (one({"type": "noul", "instructions": " "}), "invalid_request", "a noul needs instructions or"),
    (one(NOUL) | {"_opt": "fastest"}, "invalid_request", "_opt: unknown preset 'fastest'"),
    (one(NOUL) | {"_opt": ["graph", "x"]}, "invalid_request", "_opt: unknown patch 'x'"),
    (one(NOUL) | {"_ubatch": 0}, "invalid_request", "_ubatch: must be greater"),
    (one(NOUL) | {"_kind": "both"}, "invalid_request", "_kind: must be"),
    (one(NOUL) | {"_batch": 2}, "invalid_request", "_batch: unknown field"),
    (one(NOUL) | {"_deadline_ms": 1e-6}, "deadline_exceeded", "_deadline_ms"),
]


@pytest.mark.parametrize(("line", "code", "cause"), BAD, ids=[cause for _, _, cause in BAD])
def test_a_bad_line_is_told_its_cause_and_the_next_one_works(worker, line, code, cause):
    reply = worker.ask(line)
    assert (reply["status"], reply["code"]) == ("error", code)
    assert cause in reply["error"]
    worker.score(one(NOUL))


def test_a_refused_request_keeps_its_id_and_a_long_number_every_digit(worker):
    number = 12345678901234567890123
    assert worker.ask({"id": number, "state": float("nan")})["id"] == number
    assert str(number) in worker.score(one(NOUL, {"order": number}), _kind="explain")["K"]["prompts"]["q"]["text"]


def test_a_probe_without_graphs_is_an_error_with_its_scope(worker):
    reply = worker.ask({"_kind": "graph_probe"})
    assert "no CUDA graphs" in reply["error"]
    assert reply["scope"]


def test_a_target_alone_is_duo(checkpoints):
    with Worker(checkpoints("llama")) as single:
        reply = single.score(REQUEST)
        assert (single.ready.mode, reply["U"], reply["Duo"]["answers"]) == ("single", None, reply["K"]["answers"])
        assert "--scorer" in single.ask(REQUEST, _kind="single_u")["error"]
