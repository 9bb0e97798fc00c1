"""Who runs next: batches, lanes and clients, through the worker's service. Progress is counted, and never timed."""

import json
import pydoc
import threading
from concurrent.futures import Future
from itertools import zip_longest

import pytest
from duoscore.worker.engine.batch import Batch
from duoscore.worker.engine.job import Job
from duoscore.worker.engine.lane import FairQueue
from duoscore.worker.models.readout import Head
from harness import QUESTIONS, REQUEST, Worker, shares

ONE = {"late": QUESTIONS["late"]}


@pytest.fixture(scope="module")
def worker(checkpoints):
    with Worker(checkpoints("qwen3_5"), target_format="chat") as worker:
        yield worker


@pytest.fixture
def layer_by_layer(monkeypatch):
    monkeypatch.setattr("duoscore.worker.engine.batch._SLICE_S", 0)


def row(id, words=10, **fields):
    return {"id": id, "state": f"{id} " + "word " * words, "questions": ONE, "_cache": False} | fields


def in_order_of_reply(worker, requests, clients=()):
    """A client has a letter for its key, and may have one for its address and one for its connection."""
    order = []
    with worker.held():
        replies = [worker.submit(line, tuple(client)) for line, client in zip_longest(requests, clients, fillvalue=())]
        for reply in replies:
            reply.add_done_callback(lambda done: order.append(done.result()))
    assert all(reply.result(300)["status"] == "ok" for reply in replies)
    worker.score({"_kind": "stats"})
    return order


def drain(worker):
    while any(worker.score({"_kind": "stats"})["queue"].values()):
        pass


def batches(replies):
    return [(reply["id"], reply["optimization"]["batch_requests"]) for reply in replies]


def test_waiting_jobs_join_under_the_budget_and_keep_their_order(worker):
    replies = in_order_of_reply(worker, [row("a", 250), row("b", 250), row("c", 100), row("d", 100)])
    assert batches(replies) == [("a", 2), ("c", 2), ("b", 2), ("d", 2)]


@pytest.mark.parametrize("options", [{"backend": "stock"}, {"cache_bytes": 0}], ids=["stock", "no cache"])
@pytest.mark.parametrize("sentences", [100, 200], ids=["short", "long"])
def test_rows_under_one_rubric_join_a_batch_without_a_cache(checkpoints, options, sentences):
    rows = [row(str(n), _cache=True, _system="Be strict. " * sentences) for n in range(6)]
    others = [rows[0] | {"_cache_salt": "other"}, rows[1] | {"_cache": False}]
    with Worker(checkpoints("llama"), target_format="chat", **options) as worker:
        replies, alone = worker.together(rows + others), list(map(worker.score, rows))
    computed = [reply["optimization"]["k_route"]["computed_tokens"] for reply in replies]
    assert computed[0] == computed[6] == computed[7] > 256 and max(computed[1:6]) < 60
    for reply, expected in zip(replies, alone, strict=False):
        assert shares(reply["K"]) == pytest.approx(shares(expected["K"]), abs=1e-4)


def test_only_jobs_with_the_same_patches_join(worker):
    replies = in_order_of_reply(worker, [row("a"), row("b", _opt="plain"), row("c"), *[row("d", _opt="sparse")] * 2])
    assert batches(replies) == [("a", 2), ("c", 2), ("b", 1), ("d", 1), ("d", 1)]


def test_clients_take_turns(worker):
    replies = in_order_of_reply(worker, [*[row("bulk", 250)] * 12, row("other", 250)], ["a"] * 12 + ["b"])
    assert [reply["id"] for reply in replies].index("other") == 1


@pytest.mark.parametrize("words", [250, 600], ids=["short", "long"])
def test_keys_take_turns_and_within_a_key_its_addresses_however_many_connections_they_open(worker, words):
    clients = [*(f"ax{n}" for n in range(8)), "ay0", "ay0", *["bx0"] * 4]
    replies = in_order_of_reply(worker, [row(client[:2], words) for client in clients], clients)
    assert [reply["id"] for reply in replies] == ["ax", "bx", "ay", "bx"] * 2 + ["ax"] * 6


def test_a_callers_lines_are_read_in_turn_and_all_before_the_worker_closes(checkpoints):
    order = []
    with Worker(checkpoints("llama")) as worker, worker.held():
        for name in "a" * 600 + "b":
            worker.service.submit(b'{"_kind": "stats"}', lambda _, name=name: order.append(name), client=(name,))
    assert order == ["a", "b", *"a" * 599]


def test_a_queue_that_a_batch_passed_over_does_not_delay_a_later_caller():
    queue, bulk, other = FairQueue(), *([Job(b"", print, None, (name,)) for _ in range(50)] for name in "ab")
    for job in bulk + other:
        queue.add(job, 1)
    for job in other:
        queue.remove(job, 1, in_turn=False)
    queue.remove(bulk[0], 1)
    queue.put_back(bulk[0])
    queue.add(late := Job(b"", print, None, ("c",)), 1)
    assert list(queue) == [bulk[0], late, *bulk[1:]]


@pytest.mark.parametrize("step", ["work.Work.look_up", "batch.outcomes_of"])
def test_a_request_on_which_the_engine_fails_harms_no_other(worker, monkeypatch, step):
    whole = pydoc.locate(f"duoscore.worker.engine.{step}")

    def failing(first, *arguments, **options):
        if any(work.prompts[0].tokens > 150 for work in getattr(first, "works", [first])):
            raise ValueError("a bug")
        return whole(first, *arguments, **options)

    monkeypatch.setattr(f"duoscore.worker.engine.{step}", failing)
    replies = worker.together([row("a"), row("b", 150), row("c")])
    assert [reply["status"] for reply in replies] == ["ok", "error", "ok"]
    assert worker.service.memory.held_bytes == 0


@pytest.mark.parametrize(
    ("bulk", "other"),
    [(row("bulk", 600), 600), (row("bulk", _cache=True, _system="Be strict. " * 300), 250)],
    ids=["long", "long until their rubric is cached"],
)
def test_clients_take_turns_whichever_lanes_their_requests_pass_through(worker, bulk, other):
    requests = [*(bulk | {"state": f"{n} {bulk['state']}"} for n in range(30)), *[row("other", other)] * 2]
    replies = in_order_of_reply(worker, requests, ["a"] * 30 + ["b"] * 2)
    assert [reply["id"] for reply in replies[-10:]] == ["bulk"] * 10
    # Nor do those requests count against their client afterwards.
    replies = in_order_of_reply(worker, [*[row("bulk", 250)] * 12, row("other", 250)], ["b"] * 12 + ["a"])
    assert [reply["id"] for reply in replies].index("other") == 1


def paused(worker, request):
    """Submits a request. Returns its job and its reply once its first layer has run, with the engine stopped there."""
    model, begun, go_on, reply = worker.service.runners[0].model, threading.Event(), threading.Event(), Future()

    def score(*arguments):
        del model.score
        layers = model.score(*arguments)
        next(layers)
        begun.set()
        assert go_on.wait(60)
        yield
        return (yield from layers)

    model.score = score
    job = worker.service.submit(json.dumps(request).encode(), lambda line: reply.set_result(json.loads(line)))
    assert begun.wait(60)
    return job, reply, go_on.set


MANY = {str(n): {"type": "noul", "instructions": f"{n} trays?"} for n in range(1024)}


@pytest.mark.parametrize("long", [row("long", 3000), row("long", questions=MANY)], ids=["state", "questions"])
def test_a_small_request_runs_between_the_layers_of_a_long_one(worker, layer_by_layer, long):
    _, reply, go_on = paused(worker, long)
    small, overtook = worker.submit(row("small")), Future()
    small.add_done_callback(lambda _: overtook.set_result(not reply.done()))
    go_on()
    assert overtook.result(60)
    assert reply.result(300)["K"] == worker.score(long)["K"]


@pytest.mark.parametrize(
    "long",
    [
        {"_kind": "loglikelihood", "context": [1], "continuations": [[n] * 300 for n in (7, 8)]},
        {"_kind": "generate", "prompt": "word " * 600, "echo": True, "logprobs": 2, "max_tokens": 1},
    ],
    ids=["likelihood", "echo"],
)
def test_small_requests_run_between_the_chunks_of_a_long_readout(worker, layer_by_layer, monkeypatch, long):
    expected, summary, small, answered = worker.score(long), Head._summary, [], []

    def watched(head, hidden, first, reads):
        if len(hidden) > 500:
            small.append(small[0] if small else worker.submit(row("small")))
            answered.append(small[0].done())
        return summary(head, hidden, first, reads)

    monkeypatch.setattr(Head, "_summary", watched)
    # Each lane gets the same time, so make the long one's chunks count for much.
    monkeypatch.setattr(Batch, "count", lambda batch, _: 1e3 if batch.jobs[0].id is None else 0)
    reply = worker.score(long)
    assert answered == [False, *[True] * 4]
    assert [reply.get(name) for name in ("K", "logprobs")] == [expected.get(name) for name in ("K", "logprobs")]


def test_a_long_request_ends_under_a_steady_stream_of_short_ones(worker, layer_by_layer):
    long, answered = worker.submit(row("long", 2000)), []

    def send(line=None):
        answered.append(line)
        if not long.done():
            worker.service.submit(json.dumps(row("short")).encode(), send)

    for _ in range(20):
        send()
    assert long.result(120)["status"] == "ok"
    assert len(answered) > 20
    drain(worker)


@pytest.mark.parametrize("how", ["cancel", "deadline"])
def test_a_long_pass_stops_at_the_next_layer_once_it_is_unwanted(worker, layer_by_layer, monkeypatch, how):
    job, reply, go_on = paused(worker, row("long", 3000, _cache=True, _deadline_ms=1e6))
    last, mixed = worker.service.runners[0].model.layers[-1].mixer, []
    monkeypatch.setattr(type(last), "mix", lambda *arguments: mixed.append(arguments))
    job.cancel() if how == "cancel" else setattr(job, "arrived", job.arrived - 1e4)
    go_on()
    drain(worker)
    assert not mixed
    assert worker.service.memory.held_bytes == 0
    assert not reply.done() if how == "cancel" else reply.result()["code"] == "deadline_exceeded"


def test_generations_get_as_much_device_time_as_a_queue_of_requests(worker):
    """Each step of the stream, and each batch, reports its own device time."""
    stream = {"_kind": "generate", "prompt": "a b", "max_tokens": 60}
    replies = in_order_of_reply(worker, [stream | {"id": "stream"}, *(row(n, 200) for n in range(120))])
    before = replies[: [reply["id"] for reply in replies].index("stream") + 1]
    *rows, decoding = (reply["timings_ms"]["K"] / reply["optimization"]["batch_requests"] for reply in before)
    assert 0 < sum(rows) < 2 * decoding


def test_300_generations_step_together_and_a_small_request_is_answered(worker):
    begun, jobs = threading.Semaphore(0), []
    line = json.dumps({"_kind": "generate", "prompt": "a b", "_stream": True}).encode()
    for _ in range(300):
        first = iter([begun.release])
        jobs.append(worker.service.submit(line, print, lambda _, first=first: next(first, int)()))
    assert all(begun.acquire(timeout=120) for _ in jobs)
    worker.score(REQUEST)
    assert sum(worker.score({"_kind": "stats"})["queue"].values()) == 300
    for job in jobs:
        job.cancel()
