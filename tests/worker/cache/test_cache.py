"""The prefix cache, its host tier, and row chunks: none may change an answer."""

import json
from concurrent.futures import Future

import numpy as np
import pytest
from duoscore.protocol.presets import EXACT
from duoscore.worker.engine.job import Job
from duoscore.worker.engine.prompt import Prompt
from duoscore.worker.engine.work import Work
from harness import QUESTIONS, REQUEST, Worker, shares
from hypothesis import given, settings
from hypothesis import strategies as st

DOCUMENTS = np.random.default_rng(0).integers(1000, size=(2, 600), dtype=np.int32)
QUESTION_FIRST = {"_prompt_order": "question-first"}


def prompts(document, length, closing=0, mode="causal"):
    """States of one document are each other's beginnings, but for the three tokens that close them."""
    state = np.concatenate([DOCUMENTS[document, :length], np.full(3, closing, np.int32)])
    return [Prompt(str(n), state, np.arange(n, 2 * n, dtype=np.int32), [[0], [1], [2]], mode) for n in (1, 5)]


def tier(worker, name):
    return worker.score({"_kind": "stats"})["cache"][name]


def route(reply):
    return reply["optimization"]["k_route"]


@pytest.mark.parametrize(
    ("name", "page", "budget"),
    [
        ("qwen3_5", 64, 1_600_000),
        ("gemma4", 64, 1_600_000),
        ("qwen2", 128, 2_000_000),
        ("d3:prefix_bidir", 64, 1_600_000),
    ],
)
def test_warm_equals_cold_under_growth_evictions_and_chunks(checkpoints, name, page, budget):
    mode = "prefix_bidir" if name.startswith("d3") else "causal"
    options = dict(target_format="d3", page_size=page, cache_bytes=budget, host_cache_bytes=2 * budget)
    with Worker(checkpoints(name), **options) as worker:
        cold, seen = {}, set()
        states = st.tuples(st.integers(0, 1), st.sampled_from([1, 61, 90, 160, 161, 230, 290, 350, 420]))
        steps = st.tuples(states, st.sampled_from([None, 1]), st.sampled_from([16, 4096]))

        def holds(history):
            for state, ubatch, chunk in history:
                batch = [prompts(*state, mode=mode)]
                if state not in cold:
                    cold[state] = worker.reads(batch, EXACT)[0].values
                (warm,) = worker.reads(batch, EXACT, cache=True, ubatch=ubatch, chunk=chunk)
                assert warm.values == pytest.approx(cold[state], abs=1e-4)
                assert warm.route.computed_tokens + warm.route.cached_tokens == state[1] + 3 + 6
                assert tier(worker, "device")["bytes"] <= budget
                if warm.route.cached_tokens:
                    seen.add((warm.route.cache_tier, warm.route.computed_tokens > 6 + 3))

        # A chat that grows often enough for its chain of spans to be copied into one.
        holds([((0, length), None, 4096) for length in (*range(60, 600, 40), 420, 420)])
        settings(max_examples=12)(given(st.lists(steps, min_size=4, max_size=8))(holds))()
        assert seen == {(where, grown) for where in ("device", "host") for grown in {False, mode == "causal"}}
        assert tier(worker, "host")["evictions"] > 0


@pytest.mark.parametrize("format", ["knowline", "d3", "chat", "cloze"])
def test_new_questions_cost_only_themselves_and_a_new_turn_only_the_end_of_the_chat(checkpoints, format):
    chat = [{"role": "user", "content": "the trays are late " * 80}, {"role": "assistant", "content": "Sorry."}]
    request = {"state": chat, "questions": {"late": QUESTIONS["late"]}, "_read_twice": False}
    with Worker(checkpoints("qwen3_5"), target_format=format) as worker:
        assert route(worker.score(request, _cache=False))["cached_tokens"] == tier(worker, "device")["states"] == 0
        first = route(worker.score(request))
        again = route(worker.score(request, questions={"desk": QUESTIONS["desk"]}))
        assert again["cached_tokens"] >= first["prefix_tokens"] > 320
        longer = request | {"state": [*chat, {"role": "user", "content": "Where are they?"}]}
        grown, cold = worker.score(longer), worker.score(longer, _cache=False)
        assert route(grown)["cached_tokens"] >= 256
        assert shares(grown["K"]) == pytest.approx(shares(cold["K"]), abs=1e-4)
        assert route(worker.score(request, _opt="longcache"))["cached_tokens"] == 0


def test_sliding_layers_keep_only_their_window(checkpoints):
    with Worker(checkpoints("gemma4"), target_format="d3") as worker:
        worker.reads([prompts(0, 573)], EXACT, cache=True)
        # Prefixes of 544 and 576 tokens: ten pages of the global layer, and of each sliding layer one for each prefix.
        assert tier(worker, "device")["bytes"] == (10 + 2 * 2) * 64 * 2 * 128 * 4


def test_a_short_row_is_stored_only_once_it_has_come_before(checkpoints):
    with Worker(checkpoints("qwen3_5"), target_format="d3") as worker:
        cached = [worker.reads([prompts(0, 200)], EXACT, cache=True)[0].route.cached_tokens for _ in range(3)]
        assert (cached, tier(worker, "device")["states"]) == ([0, 0, 203], 1)


def opened(number, kind):
    """A request whose first 900 tokens or so are the same for every number. Two rows start alike by chance."""
    opening = " ".join(f"rule {chr(97 + n % 26)}" for n in range(450))
    row = f"{'my card' if number < 2 else number} was declined {number} times"
    return {
        "state": {"state": f"{opening} {row}", "questions": {"late": QUESTIONS["late"]}},
        "system": {"state": row, "questions": {"late": QUESTIONS["late"]}, "_system": opening},
        "question": {"state": row, "questions": {"q": {"type": "noul", "instructions": opening}}, **QUESTION_FIRST},
        "loglikelihood": {"_kind": "loglikelihood", "context": f"{opening} {row}", "continuations": [" a b", " c"]},
        "generate": {"_kind": "generate", "prompt": f"{opening} {row}", "max_tokens": 2},
    }[kind]


@pytest.mark.parametrize(("name", "times"), [("llama", 1), ("qwen3_5", 2), ("gemma4", 2)])
@pytest.mark.parametrize("batch_tokens", [512, 8192])
def test_a_common_opening_is_computed_once_or_for_a_snapshot_twice(checkpoints, name, times, batch_tokens):
    with Worker(checkpoints(name), target_format="chat", batch_tokens=batch_tokens) as worker:
        for kind in ("state", "system", "question", "loglikelihood", "generate"):
            for salt, send in (("at once", worker.together), ("in turn", lambda each: list(map(worker.score, each)))):
                routes = [
                    route(reply) for reply in send([opened(n, kind) | {"_cache_salt": kind + salt} for n in range(24)])
                ]
                assert min(each["computed_tokens"] + each["cached_tokens"] for each in routes) > 900
                assert sum(each["computed_tokens"] > 100 for each in routes) <= times, (kind, salt)
                assert sum(each["computed_tokens"] for each in routes) < times * 940 + 24 * 40, (kind, salt)


def test_requests_share_only_with_those_of_the_same_salt(checkpoints):
    with Worker(checkpoints("llama"), target_format="cloze", batch_tokens=8192) as worker:
        options = [{}, {"_cache_salt": "a"}, {"cache_salt": "b"}, {"cache_salt": "c"}, *[{"_cache": False}] * 2]
        requests = [opened(0, "state") | each for each in options]
        first = [route(reply) for reply in worker.together(requests)]
        assert {(each["computed_tokens"], each["cached_tokens"]) for each in first} == {
            (first[0]["computed_tokens"], 0)
        }
        assert [route(reply)["cached_tokens"] > 900 for reply in worker.together(requests)] == [True] * 4 + [False] * 2


def test_a_system_prompt_does_not_keep_the_long_document_that_it_came_with(checkpoints):
    with Worker(checkpoints("llama"), target_format="d3", cache_bytes=1_400_000) as worker:
        for state in (DOCUMENTS[0], *[np.concatenate([DOCUMENTS[0, :40], DOCUMENTS[1, :80]])] * 2):
            worker.reads([[Prompt("q", state, state[:1], [[0]])]], EXACT, cache=True)
        # A page for the first 40 tokens and two for the next 80, where the document has ten.
        assert tier(worker, "device")["bytes"] == 3 * 64 * 2 * 2 * 128 * 4


def test_one_off_states_do_not_flush_a_useful_one_and_one_that_returns_gets_in(checkpoints):
    def cached(state):
        return route(worker.score(REQUEST, state=state + " word" * 150))["cached_tokens"] > 150

    with Worker(checkpoints("llama"), target_format="chat", cache_bytes=600_000) as worker:
        assert [cached("useful") for _ in range(2)] == [False, True]
        assert not any(cached(f"{n} one-off") for n in range(12))
        assert cached("useful")
        assert [cached("3 one-off") for _ in range(3)][-1]


def test_the_state_that_saves_least_for_its_bytes_goes_first(checkpoints):
    # A snapshot, and a page, are as large after 20 tokens as after 60.
    states = (0, 57, 1), (1, 17, 2), (1, 40, 3)
    with Worker(checkpoints("qwen3_5"), target_format="d3", cache_bytes=600_000) as worker:

        def cached(document, length, salt):
            state = np.concatenate([[salt], DOCUMENTS[document, : length + 2]]).astype(np.int32)
            return worker.reads([[Prompt("q", state, state[:1], [[0]])]], EXACT, cache=True)[0].route.cached_tokens

        assert not any(cached(*state) for state in states for _ in range(2))
        assert [cached(*state) for state in (states[0], states[2], states[1])] == [60, 43, 0]


def test_requests_that_arrive_together_compute_their_state_once(checkpoints):
    with Worker(checkpoints("llama"), target_format="chat", batch_tokens=4096) as worker:
        replies = worker.together([REQUEST] * 8)
        assert sorted(bool(route(reply)["cached_tokens"]) for reply in replies) == [False] + [True] * 7


def test_sparse_keeps_fewer_blocks_and_at_a_threshold_of_one_is_dense(checkpoints):
    request = {"state": "the seed trays were late again " * 200, "questions": QUESTIONS}
    for threshold in (1, 0.3):
        with Worker(checkpoints("qwen3_5"), target_format="chat", sparse_threshold=threshold) as worker:
            sparse, dense = worker.score(request, _opt="sparse"), worker.score(request, _opt="longcache")
            assert ("sparse" in sparse["optimization"]["patches"], route(dense)["cached_tokens"]) == (True, 0)
            assert (route(sparse)["sparse_share"] == 1) == (threshold == 1)
            assert (shares(sparse["K"]) == pytest.approx(shares(dense["K"]), abs=1e-4)) == (threshold == 1)
            assert "sparse" in worker.score(request, _opt="sparse")["optimization"]["patches"]
            assert "sparse" not in worker.score(REQUEST, _opt="sparse")["optimization"]["patches"]


def test_making_room_for_a_state_on_the_host_does_not_overwrite_it(checkpoints, monkeypatch):
    first, second = (REQUEST | {"state": f"{word} " * 150} for word in ("late", "early"))
    with Worker(checkpoints("llama"), target_format="chat", cache_bytes=500_000, host_cache_bytes=500_000) as worker:
        memory, expected = worker.service.memory, worker.score(first)
        memory.release()
        need = route(worker.score(first))["predicted_bytes"]
        for _ in range(5):
            worker.score(second)
        monkeypatch.setattr(memory, "_limit", memory.stats().resident_bytes + need)
        reply = worker.score(first)
        assert route(reply)["cache_tier"] == "host"
        assert shares(reply["K"]) == pytest.approx(shares(expected["K"]), abs=1e-5)


def test_a_growing_chat_gets_into_a_cache_that_is_full_of_useful_states(checkpoints):
    with Worker(checkpoints("llama"), target_format="d3", cache_bytes=1_600_000) as worker:
        for state in (DOCUMENTS[1, start : start + 200] for start in (1, 1, 2, 2, 3, 3)):
            worker.reads([[Prompt("q", state, state[:1], [[0]])]], EXACT, cache=True)
        turns = [worker.reads([prompts(0, length)], EXACT, cache=True)[0] for length in (350, 380, 410)]
        assert [turn.route.cached_tokens for turn in turns] == [0, 0, 350]


def test_a_nan_fails_only_its_own_request_and_is_not_cached(checkpoints):
    requests = [opened(n, "state") for n in range(3)]
    requests[1]["state"] += " poison" + " word" * 80
    with Worker(checkpoints("llama"), target_format="chat", batch_tokens=8192) as worker:
        runner = worker.service.runners[0]
        expected = [worker.score(request, _cache=False) for request in requests[::2]]

        def score(run, reads, score=runner.model.score):
            """As in a kernel's tile, the NaN reaches the whole pass."""
            values = yield from score(run, reads)
            return values * (np.nan if runner.format.tokenizer.encode(" poison")[0] in run.layout.tokens else 1)

        runner.model.score = score
        replies = worker.together(requests)
        assert "not finite" in replies[1]["error"]
        assert [reply["K"] for reply in replies[::2]] == [reply["K"] for reply in expected]
        assert tier(worker, "device")["bytes"] == 0


def test_a_prefix_that_only_a_cancelled_generation_holds_is_not_freed_under_its_reader(checkpoints):
    with Worker(checkpoints("llama"), target_format="chat", batch_tokens=8192) as worker:
        request, cache = opened(0, "loglikelihood"), worker.service.memory.cache
        expected = worker.score(request, _cache=False)["K"]["results"][0]["logprob"]
        runner, context = worker.service.runners[0], request["context"]
        ids = runner.format.tokenizer.encode_text(context, "context")
        answer = Future()

        def holder(job):
            prompt = Prompt("", ids[:-1], ids[-1:], [[0]])
            work = Work(runner, job.patches, "tops", [prompt], "prefixes", job.scope(runner), job.lease(runner), True)
            yield [work]
            # Its entry is evicted, another request queues before its next step, and its caller leaves.
            cache.discard()
            reader = Job(json.dumps(request).encode(), answer.set_result, None, ())
            worker.service._intake.read([reader])
            worker.service._loop._scheduler.add(reader)
            job.cancel()
            yield [work]

        job = Job(b"", print, None, ())
        job.steps = holder(job)
        job.advance()
        worker.service._loop.inbox.put(job)
        reply = json.loads(answer.result(60))
        assert route(reply)["cached_tokens"] > 900
        assert reply["K"]["results"][0]["logprob"] == pytest.approx(expected, abs=1e-4)
