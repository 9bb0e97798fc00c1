"""Random mixes of kinds, shared prefixes, cancellations and evictions. No answer may depend on any of them."""

import json
import random

import pytest
from harness import QUESTIONS, Worker, shares

WORDS = "order late price team account week paid call open close part line note report water light".split()  # noqa: SIM905


def texts(rng):
    """Texts that branch off one another at random places, some by a word and some by hundreds."""
    known = [[]]
    while True:
        start = rng.choice(known)
        known.append(start[: rng.randint(len(start) // 2, 400)] + rng.choices(WORDS, k=rng.choice([0, 1, 20, 70, 270])))
        yield " ".join(known[-1])


def request(rng, text):
    options = rng.choice([{}, {}, {}, {"_cache_salt": "other"}, {"_cache": False}, {"_opt": "longcache"}])
    match rng.choice(["score", "score", "score", "loglikelihood", "generate"]):
        case "loglikelihood":
            return {
                "_kind": "loglikelihood",
                "context": text,
                "continuations": [" late", " late again today"],
            } | options
        case "generate":
            sampling = {"max_tokens": rng.randint(1, 7), "temperature": 1.0, "seed": 1, "return_token_ids": True}
            return {"_kind": "generate", "prompt": text} | sampling | options
    asked = {name: QUESTIONS[name] for name in rng.sample(sorted(QUESTIONS), rng.randint(1, 2))}
    options |= rng.choice([{}, {"_ubatch": 1}, {"_prompt_order": "question-first"}, {"_system": text[:300]}])
    return {"state": text, "questions": asked, "_kind": rng.choice(["concurrent", "serial", "cascade"])} | options


def answers(reply):
    assert reply["status"] == "ok", reply
    if "token_ids" in reply:
        return reply["token_ids"]
    if "Duo" in reply:
        return {(role, *key): p for role in "KU" if reply[role] for key, p in shares(reply[role]).items()}
    return [result["logprob"] for role in "KU" for result in reply[role]["results"]]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("seed", "target", "drafter"),
    # The last target runs on the stock backend, which has no cache.
    [(0, "qwen3_5", "llama"), (1, "gemma4", "qwen3_5"), (2, "llama", "qwen2"), (3, "dynamic_rope", "llama")],
)
def test_each_answer_is_its_solo_uncached_one_and_nothing_is_left(
    checkpoints, monkeypatch, seed, target, drafter, device
):
    monkeypatch.setattr("duoscore.worker.engine.batch._SLICE_S", 0.002)
    monkeypatch.setattr("duoscore.worker.requests.generation._SPARE_TOKENS", 2)
    monkeypatch.setattr("duoscore.worker.cache.spans._MOST_SPANS", 3)
    monkeypatch.setattr("duoscore.worker.cache.prefix_tree._STATES", 40)
    rng = random.Random(seed)
    formats = dict(target_format="chat", drafter_format="cloze", draft_tokens=2, device=device, scheme="fp32")
    sizes = dict(cache_bytes="6MiB", host_cache_bytes="8MiB", batch_tokens=700)
    with Worker(checkpoints(target), drafter=checkpoints(drafter), **formats, **sizes) as worker:
        source, sent = texts(rng), []
        for _ in range(10):
            wave, doomed = [request(rng, next(source)) for _ in range(rng.randint(1, 9))], []
            wave += [rng.choice(sent)[0] for _ in range(2) if sent]
            with worker.held():
                for each in rng.sample(wave, len(wave) // 3):
                    line = json.dumps(each | {"state": next(source), "max_tokens": 50}).encode()
                    doomed.append(worker.service.submit(line, lambda _: None))
                replies = [worker.submit(each) for each in wave]
                for job in doomed:
                    rng.choice(replies).add_done_callback(lambda _, job=job: job.cancel())
            sent += [(each, reply.result(120)) for each, reply in zip(wave, replies, strict=True)]
        for each, reply in sent:
            assert answers(reply) == pytest.approx(answers(worker.score(each, _cache=False)), abs=1e-4), each
        stats = worker.score({"_kind": "stats"})["cache"]
        # A GPU copies only reused or long prefixes to the host.
        tiers = ("device", "host") if device == "cpu" else ("device",)
        assert all(stats[tier][count] > 0 for tier in tiers for count in ("hits", "evictions")), stats

    cache = worker.service.memory.cache
    assert (len(cache.in_use), cache.live.bytes) == (0, cache.cached.bytes)
    cache.discard()
    cache.tree.forget()
    ledgers = cache.in_use, cache.cached, cache.reused, cache.live, cache.host.blocks
    assert [(len(ledger), ledger.bytes) for ledger in ledgers] == [(0, 0)] * 5
    assert (cache.tree.top.children, cache.host._edges) == ({}, [0, cache.host.budget])
