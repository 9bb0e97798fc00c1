"""Each route by which a request is fitted under the memory limit."""

import itertools
import json
import re
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from duoscore.coordinator import Coordinator
from duoscore.protocol.errors import StartupError
from duoscore.protocol.presets import PRESETS
from duoscore.worker.engine.batch import Batch
from duoscore.worker.engine.memory import SLACK
from duoscore.worker.engine.planner import Group, Plan
from duoscore.worker.engine.prompt import Prompt
from duoscore.worker.engine.work import Work
from duoscore.worker.models.base import complete
from duoscore.worker.startup.checks import plan_of, sample_prompts
from harness import QUESTIONS, REQUEST, Worker, shares
from torch.profiler import ProfilerActivity, profile

GPU = torch.cuda.is_available()
pytestmark = [pytest.mark.gpu] if GPU else []
DEVICE = dict(device="cuda", scheme="bf16", graph_tokens=0, batch_tokens=1024) if GPU else {}
CLOSE = 0.03 if GPU else 1e-4
LONG = {"state": "the seed trays were late " * (1500 if GPU else 300), "questions": QUESTIONS}
FLAGS = ("serialized_for_memory", "split_for_memory", "oom_fallback")


def flags(reply, role="k"):
    return {flag for flag in FLAGS if reply["optimization"][f"{role}_route"][flag]}


@pytest.fixture(scope="module")
def pair(checkpoints):
    formats = dict(target_format="d3", scorer_format="d3")
    with Worker(checkpoints("gemma4"), checkpoints("qwen3_5"), **formats, **DEVICE) as worker:
        yield worker


@pytest.fixture
def llamas(checkpoints):
    """The models of `pair` have their peak while they mix tokens, so chunks of rows would save them nothing."""
    formats = dict(target_format="d3", scorer_format="d3")
    with Worker(checkpoints("llama3"), checkpoints("llama"), **formats, **DEVICE) as worker:
        yield worker


def leave(worker, monkeypatch, free):
    memory = worker.service.memory
    memory.release()
    monkeypatch.setattr(memory, "_limit", memory.stats().resident_bytes + int(free))


def predicted(reply):
    return [reply["optimization"][route]["predicted_bytes"] for route in ("k_route", "u_route")]


def test_together_then_in_turn_then_in_pieces_then_refused(llamas, monkeypatch):
    pair = llamas
    whole = pair.score(LONG, _cache=False)
    k, u = predicted(whole)
    both = k + u + int(SLACK * (k + u) * GPU)
    expected = {both: set(), both - 1: {FLAGS[0]}, max(k, u) - 1: set(FLAGS[:2])}
    for free, route in expected.items():
        leave(pair, monkeypatch, free)
        reply = pair.score(LONG, _cache=False)
        assert flags(reply) == flags(reply, "u") == route
        assert shares(reply["Duo"]) == pytest.approx(shares(whole["Duo"]), abs=CLOSE)
    leave(pair, monkeypatch, 40 * 2**20 if GPU else 100 * 2**20)
    refused = pair.ask(LONG, state="late " * 8000)
    assert refused["code"] == "out_of_memory"
    assert "MiB even in its smallest pieces" in refused["error"]
    pair.score({"state": "s", "questions": {"late": QUESTIONS["late"]}})


def test_the_cache_gives_way_to_a_pass(pair, monkeypatch):
    leave(pair, monkeypatch, max(predicted(pair.score(LONG, _cache=False))))
    pair.score(REQUEST, state="a state that has not come before " * 45, _cache_salt="new")
    assert pair.score({"_kind": "stats"})["cache"]["device"]["states"] >= 2
    assert "split_for_memory" not in flags(pair.score(LONG, _cache=False))
    assert pair.score({"_kind": "stats"})["cache"]["device"]["states"] == 0


def cached_tokens(reply):
    return reply["optimization"]["k_route"]["cached_tokens"]


@pytest.mark.parametrize(
    ("streams", "visits", "share", "in_turn"),
    [(True, 1, 1 + SLACK, False), (True, 2, 1 + SLACK, True), (True, 1, 1, True), (False, 1, 1, True)],
)
def test_a_prefix_gives_way_to_two_streams_if_it_was_never_reused_and_that_is_enough(
    pair, monkeypatch, streams, visits, share, in_turn
):
    monkeypatch.setattr(pair.service.memory, "_has_streams", streams)
    leave(pair, monkeypatch, share * sum(predicted(pair.score(LONG, _cache=False))))
    earlier = REQUEST | {"state": "a state that has not come before " * 45, "_cache_salt": f"{streams, visits, share}"}
    for _ in range(visits):
        pair.score(earlier)
    assert flags(pair.score(LONG, _cache=False)) == ({FLAGS[0]} if in_turn else set())
    assert bool(cached_tokens(pair.score(earlier))) == in_turn


@pytest.fixture
def sliced(checkpoints, monkeypatch):
    """A worker that launches a layer at a time, and a list of its cache's evictions so far after each slice."""
    monkeypatch.setattr("duoscore.worker.engine.batch._SLICE_S", 0)
    with Worker(checkpoints("llama"), target_format="chat", host_cache_bytes="64MiB", **DEVICE) as worker:
        evictions, launch = [], Batch.launch

        def counted(batch):
            launched = launch(batch)
            evictions.append(worker.service.memory.cache.stats().device.evictions)
            return launched

        monkeypatch.setattr(Batch, "launch", counted)
        yield worker, evictions


ONE, TWO, SIX = (LONG | {"state": " late" * 1500, "_cache_salt": salt} for salt in ("one", "two", "six"))


def room_for_one_state(worker, monkeypatch, short_of):
    """Caches `ONE`. Such a pass then fits beside one cached state, and not beside two."""
    memory = worker.service.memory
    need = worker.score(ONE)["optimization"]["k_route"]["predicted_bytes"]
    room = memory.cache.cached.bytes * 3 // 2
    if short_of == "budget":
        memory.cache.budget = room
    else:
        monkeypatch.setattr(memory, "_limit", memory.stats().resident_bytes + need + room)


@pytest.mark.parametrize("short_of", ["budget", "memory"])
def test_a_long_pass_moves_prefixes_to_the_host_when_it_begins(sliced, monkeypatch, short_of):
    worker, evictions = sliced
    room_for_one_state(worker, monkeypatch, short_of)
    for number, request in enumerate([TWO, SIX], 1):
        evictions.clear()
        worker.score(request)
        assert len(evictions) > 1
        assert set(evictions) == {number}
    for request, tier in ((SIX, "device"), (ONE, "host")):
        reply = worker.score(request)
        assert reply["optimization"]["k_route"]["cache_tier"] == tier
        assert shares(reply["K"]) == pytest.approx(shares(worker.score(request, _cache=False)["K"]), abs=CLOSE)


@pytest.mark.parametrize(("host", "stores"), [(False, True), (True, False)])
def test_nothing_is_evicted_early_without_a_host_tier_or_a_state_to_store(sliced, monkeypatch, host, stores):
    worker, evictions = sliced
    room_for_one_state(worker, monkeypatch, "memory")
    worker.service.memory.cache.host.budget *= host
    worker.score(TWO, _cache=stores)
    assert set(evictions) == {0}


def test_a_long_pass_evicts_past_the_prefix_that_it_resumes_from(sliced):
    worker, evictions = sliced
    cache = worker.service.memory.cache
    worker.score(ONE)
    worker.score(TWO)
    cache.budget = cache.cached.bytes
    evictions.clear()
    assert cached_tokens(worker.score(ONE, state=ONE["state"] + " late" * 600)) > 1000
    assert set(evictions) == {1}
    assert worker.score(TWO)["optimization"]["k_route"]["cache_tier"] == "host"


@pytest.mark.parametrize("failures", [1, 2])
def test_running_out_of_memory_is_retried_once(pair, monkeypatch, failures):
    expected, model, left = pair.score(REQUEST, _cache=False), pair.service.runners[1].model, [failures]

    def score(*arguments, score=model.score):
        if left[0]:
            left[0] -= 1
            torch.empty(2**50, dtype=torch.uint8, device=model.device)
        return score(*arguments)

    monkeypatch.setattr(model, "score", score)
    reply = pair.ask(REQUEST)
    if failures == 1:
        assert flags(reply) == set(FLAGS)
        assert shares(reply["Duo"]) == pytest.approx(shares(expected["Duo"]), abs=CLOSE)
    else:
        assert reply["code"] == "out_of_memory"
    assert not flags(pair.score(REQUEST))


def questions(model):
    return Group(sample_prompts(model, 2500, [30, 40]))


def echo(model):
    """The logits of all its rows would take 190 MiB."""
    ids = sample_prompts(model, 1000, [1])[0].state
    return Group([Prompt("", ids[:0], ids[:1], [ids.tolist()])], alternatives=20)


@pytest.mark.skipif(GPU, reason="the benchmark holds the prediction to a GPU's own figures")
@pytest.mark.parametrize(
    ("role", "opt", "group"), [*itertools.product("ku", ["best", "reference"], [questions]), ("u", "best", echo)]
)
@pytest.mark.parametrize("chunk", [512, 4096])
def test_the_prediction_is_not_under_the_peak(pair, role, opt, group, chunk):
    runner = pair.service.runners["ku".index(role)]
    plan = plan_of(runner.model, group(runner.model), "tops")
    prepared = runner.prepare(plan, PRESETS[opt], chunk=chunk)
    with torch.no_grad(), profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        complete(runner.launch(prepared))
    events = sorted(
        (e.start_ns(), e.nbytes()) for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"
    )
    peak = torch.tensor([size for _, size in events]).cumsum(0).max()
    assert 2**23 < peak <= prepared.bytes
    assert group is not echo or prepared.bytes < 2**27


@pytest.mark.skipif(GPU, reason="a limit on the GPU would hold for the rest of the process")
def test_limits_that_cannot_hold_are_refused_at_the_start(checkpoints):
    with pytest.raises(StartupError, match="over --memory-limit of 10 MiB"):
        Worker(checkpoints("llama"), memory_limit="10MiB")
    with pytest.raises(StartupError, match="--cache-bytes: the models leave only"):
        Worker(checkpoints("llama"), memory_limit="200MiB", cache_bytes="1GiB")


@pytest.fixture
def tight(checkpoints, monkeypatch):
    """A worker whose passes take no memory of their own, and which has room for 32 pages of its KV cache."""
    with Worker(checkpoints("llama"), target_format="d3", batch_tokens=8192) as worker:
        monkeypatch.setattr(worker.service.runners[0].footprint, "pass_bytes", lambda *_: 0)
        leave(worker, monkeypatch, 32 * 64 * 2 * 2 * 128 * 4)
        yield worker


def generation(id, tokens, **fields):
    return {"_kind": "generate", "id": id, "prompt": f"{id}" + " late" * tokens, "max_tokens": 6} | fields


@pytest.mark.skipif(GPU, reason="the sizes are the CPU's")
def test_later_generations_do_not_overtake_one_that_waits_for_memory(tight):
    requests, order = [generation("a", 900), generation("b", 1500), *(generation(n, 20) for n in range(8))], []
    with tight.held():
        for request in requests:
            line = json.dumps(request | {"_stream": True}).encode()
            tight.service.submit(line, order.append, lambda part: order.append(json.loads(part)["id"]))
        small = tight.submit(REQUEST)
    assert small.result(60)["status"] == "ok"
    tight.service.close()
    assert [json.loads(each)["status"] for each in order if isinstance(each, bytes)] == ["ok"] * 10
    assert list(dict.fromkeys(each for each in order if not isinstance(each, bytes))) == ["a", "b", *range(8)]


@pytest.mark.skipif(GPU, reason="the sizes are the CPU's")
def test_callers_take_turns_at_waiting_for_memory(tight):
    def ask(name, caller, **fields):
        reply = tight.submit(generation(name, 1100, max_tokens=3, **fields), caller)
        reply.add_done_callback(lambda _: order.append(name))
        return reply

    # In the second round, more jobs are woken at a time.
    for round in "xy":
        order = []
        with tight.held():
            bulk = [ask(f"{round}{n}", ("a",), _cache=False) for n in range(12)]
        bulk[0].result(60)
        with tight.held():
            other, earlier = ask(round, ("b",)), len(order)
        assert {reply.result(60)["status"] for reply in [*bulk, other]} == {"ok"}
        assert order.index(round) - earlier < 5


@pytest.mark.skipif(GPU, reason="the sizes are the CPU's")
def test_a_job_is_planned_once_for_each_use_of_the_cache(tight, monkeypatch):
    monkeypatch.setattr(tight.service.runners[0].footprint, "pass_bytes", lambda *_: 2**40)
    with patch("duoscore.worker.engine.model_batch.Plan", wraps=Plan) as plans:
        assert tight.ask(generation("a", 100))["code"] == "out_of_memory"
    assert plans.call_count == 3


@pytest.mark.skipif(GPU or sys.platform != "linux", reason="it watches a process's memory on the host")
def test_a_long_likelihood_beside_small_requests_keeps_the_process_within_the_limit(checkpoints):
    long = {"_kind": "loglikelihood", "context": [1], "continuations": [[n] * 1000 for n in range(6)]}
    options = dict(target_format="chat", device="cpu", memory_limit="200MiB")
    with Coordinator(target=checkpoints("llama"), **options) as duo:
        status = Path(f"/proc/{duo.ready.pid}/status")
        before = int(re.findall(r"VmRSS:\s+(\d+)", status.read_text())[0])
        reply = duo.submit(json.dumps(long).encode())
        for number in itertools.takewhile(lambda _: not reply.done(), itertools.count()):
            duo.score(f"{number} seed trays " * 30, {"late": QUESTIONS["late"]})
        peak = int(re.findall(r"VmHWM:\s+(\d+)", status.read_text())[0])
    assert json.loads(reply.result())["status"] == "ok"
    assert peak - before < 200 * 2**10


@pytest.mark.skipif(GPU, reason="the sizes are the CPU's")
def test_generations_that_wait_for_each_other_all_end_with_their_own_text(tight):
    # Their prompts fit together, and leave no room for any of them to grow.
    requests = [generation(n, 500, temperature=1.0, seed=n, _cache=False) for n in range(4)]
    replies = tight.together(requests)
    assert [reply["text"] for reply in replies] == [tight.score(request)["text"] for request in requests]
    assert replies[-1]["optimization"]["k_route"]["computed_tokens"] > 1000


@pytest.mark.skipif(GPU, reason="the sizes are the CPU's")
def test_waiting_for_memory_costs_each_generation_a_few_look_ups(tight, monkeypatch):
    look_ups, look_up = [], Work.look_up
    monkeypatch.setattr(Work, "look_up", lambda *arguments: (look_ups.append(1), look_up(*arguments))[1])
    replies = tight.together([generation(n, 20, max_tokens=2, _cache=False) for n in range(300)])
    assert {reply["status"] for reply in replies} == {"ok"}
    assert len(look_ups) < 40 * 300


@pytest.mark.skipif(GPU, reason="the sizes are the CPU's")
def test_a_request_that_can_never_fit_does_not_wait_behind_one_that_can(tight, monkeypatch):
    monkeypatch.setattr(tight.service._loop._scheduler, "_budget", 2000)
    with tight.held():
        first, *_, never = map(
            tight.submit, [generation("a", 900, max_tokens=200), generation("b", 1500), generation("c", 5000)]
        )
    assert never.result(60)["code"] == "out_of_memory"
    assert not first.done()


@pytest.mark.skipif(GPU, reason="the sizes are the CPU's")
def test_a_drafter_whose_kv_cache_leaves_the_target_no_room_is_dropped(checkpoints, monkeypatch):
    with Worker(checkpoints("llama"), drafter=checkpoints("llama"), cache_bytes=0) as worker:
        expected = worker.score(request := generation("a", 1000, max_tokens=20))
        for runner in worker.service.runners:
            monkeypatch.setattr(runner.footprint, "pass_bytes", lambda *_: 0)
        for pages in (30, 34):
            leave(worker, monkeypatch, pages * 64 * 2 * 2 * 128 * 4)
            reply = worker.score(request)
            assert reply["text"] == expected["text"]
            routes = filter(None, (reply["optimization"][f"{role}_route"] for role in "ku"))
            assert sum(route["computed_tokens"] for route in routes) < 3100


@pytest.mark.skipif(GPU, reason="the sizes are the CPU's")
def test_a_batch_keeps_its_size_when_there_is_no_room_to_cache_its_states(tight):
    requests = [{"state": f"{n}" + " late" * 200, "questions": {"late": QUESTIONS["late"]}} for n in range(24)]
    assert {reply["optimization"]["batch_requests"] for reply in tight.together(requests)} == {24}


@pytest.mark.skipif(GPU, reason="the sizes are the CPU's")
def test_questions_take_more_passes_if_one_does_not_fit(tight, monkeypatch):
    request = {"state": "late", "questions": {str(n): QUESTIONS["desk"] | {"instructions": f"{n}?"} for n in range(20)}}
    whole = tight.score(request)
    footprint = tight.service.runners[0].footprint
    monkeypatch.setattr(footprint, "pass_bytes", lambda shape, *_: 2**40 * (shape.capacity.rows > 400))
    split = tight.score(request)
    assert (flags(split), split["optimization"]["k_route"]["passes"] > 2) == ({"split_for_memory"}, True)
    assert shares(split["K"]) == pytest.approx(shares(whole["K"]), abs=CLOSE)


@pytest.mark.skipif(GPU, reason="the sizes are the CPU's")
def test_a_state_that_needs_smaller_chunks_is_cached_and_a_one_off_spares_it(llamas, monkeypatch):
    pair = llamas
    request = LONG | {"_kind": "single_k"}
    leave(pair, monkeypatch, 10**10)
    leave(pair, monkeypatch, pair.score(request, _cache=False)["optimization"]["k_route"]["predicted_bytes"])
    assert flags(pair.score(request)) == {"split_for_memory"}
    for state in (request["state"], "other " + request["state"], request["state"]):
        cached = pair.score(request, state=state)["optimization"]["k_route"]["cached_tokens"]
        assert (cached > 1000) == (state == request["state"])
