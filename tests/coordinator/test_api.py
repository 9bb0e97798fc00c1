import asyncio
import gc
import itertools
import json
import signal
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import uvloop
from duoscore.coordinator import (
    Choice,
    Client,
    Coordinator,
    DeadlineExceeded,
    InvalidRequest,
    Noul,
    OutOfMemory,
    Overloaded,
    StartupError,
    TooLarge,
    WorkerLost,
)
from duoscore.protocol.read_ahead import WINDOW_LINES
from services import BIG_NUMBER, PATIENCE_S, QUESTIONS, Stage, eventually, is_gone, line, request, run, serving


@pytest.fixture(scope="module", params=["pipes", "zmq", "client"])
def duo(request, tmp_path_factory):
    """Both classes, and both transports. The queue holds 4 requests."""
    if request.param == "client":
        served = request.getfixturevalue("scripted")
        stage, duo = served.stage, Client(served.endpoint)
    else:
        stage = Stage(tmp_path_factory.mktemp("stage"))
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PYTHONPATH", stage.environment["PYTHONPATH"])
            duo = Coordinator(stage.folder, transport=request.param, max_queue=4, max_line_bytes=100_000)
    with duo:
        duo.stage = stage
        yield duo


def test_replies_are_typed_and_long_integers_survive(duo):
    levels = {"type": "score", "criteria": [{"order": BIG_NUMBER}, "naïve\n"]}
    questions = {"a": Noul(instructions="Is it?"), "b": Choice(criteria={"x": None, "y": None}), "c": levels}
    reply = duo.score({"order": BIG_NUMBER}, questions, id=BIG_NUMBER, opt="plain")
    assert (reply.id, reply.optimization.name, reply.Duo.answers["b"].choice) == (BIG_NUMBER, "plain", "y")
    assert reply.Duo.answers["c"].legend == {"0": {"order": BIG_NUMBER}, "1": "naïve\n"}
    assert duo.score("text", QUESTIONS, kind="single_k").U is None


@pytest.mark.parametrize(
    ("state", "error", "message"),
    [
        ("\ud800", InvalidRequest, "state: .*surrogate"),
        ({"price": float("nan")}, InvalidRequest, "state.price: NaN"),
        ({"tags": {"a"}}, InvalidRequest, "type set"),
        (7, InvalidRequest, "state: a state is"),
        ("x" * 100_001, TooLarge, "max-line-bytes"),
    ],
    ids=["surrogate", "nan", "set", "number", "long"],
)
def test_a_bad_request_raises_by_its_code_and_the_next_works(duo, state, error, message):
    with pytest.raises(error, match=message):
        duo.score(state, QUESTIONS)
    assert duo.score("text", QUESTIONS).status == "ok"


@pytest.mark.parametrize("word", [b"ping", b"cancel", b""])
def test_the_links_own_words_are_no_requests(duo, word):
    assert json.loads(duo.submit(word).result(PATIENCE_S))["code"] == "invalid_request"


def test_score_many_is_lazy_and_waits_for_room_in_the_queue(duo):
    ids = itertools.count()
    replies = duo.score_many(map(request, ids))
    assert [reply.id for reply in itertools.islice(replies, 20)] == list(range(20))
    assert next(ids) <= 20 + WINDOW_LINES
    replies.close()
    assert next(duo.score_many([request("after")])).id == "after"


def test_a_reply_is_freed_without_the_garbage_collector(duo):
    gc.disable()
    try:
        (future := duo.submit(line())).result(PATIENCE_S)
        reply = weakref.ref(future)
        del future
        duo.submit(line()).result(PATIENCE_S)
        assert eventually(lambda: reply() is None)
    finally:
        gc.enable()


def test_score_many_raises_or_yields_an_error_in_its_turn(duo):
    requests = [request(0), request(1, do="out_of_memory"), {"state": {1, 2}}, request(3)]
    outcomes = list(duo.score_many(requests, return_exceptions=True))
    assert [type(outcome) for outcome in outcomes[1:3]] == [OutOfMemory, InvalidRequest]
    assert (outcomes[0].id, outcomes[3].id) == (0, 3)
    replies = duo.score_many(requests[:2])
    assert next(replies).id == 0
    with pytest.raises(OutOfMemory):
        next(replies)


def test_threads_and_event_loops_share_one_object(duo):
    async def source():
        for id in range(10):
            yield request(id)

    async def use():
        return [reply.id async for reply in duo.ascore_many(source())], (await duo.ascore("", QUESTIONS, id="one")).id

    assert asyncio.run(use()) == asyncio.run(use()) == (list(range(10)), "one")
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda id: duo.score("", QUESTIONS, id=id).id, range(100))) == list(range(100))


def test_each_kind_has_its_method_and_its_options_reach_the_worker(duo):
    async def use():
        chat = [{"role": "user", "content": "hi"}]
        return await duo.agenerate(chat), await duo.aloglikelihood("", ("a",)), await duo.astats()

    assert duo.score("", QUESTIONS, kind="cascade", threshold=0.5).escalated == ["urgent"]
    assert [result.tokens for result in duo.loglikelihood("x", ["a", "bb"]).K.results] == [1, 2]
    assert duo.generate("hello", max_tokens=2, return_token_ids=True, speculate=False).token_ids == [104, 101]
    generated, weighed, stats = asyncio.run(use())
    assert (generated.text, len(weighed.K.results), stats.cache) == ("hi", 1, duo.stats().cache)
    with pytest.raises(InvalidRequest, match="max_token: this method has no such option"):
        duo.generate("hello", max_token=2)
    with pytest.raises(InvalidRequest, match="only kinds that score"):
        next(duo.score_many([{"_kind": "stats"}]))


def test_a_stream_gives_each_piece_and_then_any_error(duo):
    async def pieces(text):
        return [piece.text async for piece in duo.astream(text)]

    assert [piece.text for piece in duo.stream("naïve")] == asyncio.run(pieces("naïve")) == list("naïve")
    stream = duo.stream("then out_of_memory", id=BIG_NUMBER)
    assert next(stream).id == BIG_NUMBER
    with pytest.raises(OutOfMemory):
        next(stream)
    with pytest.raises(TooLarge):
        asyncio.run(pieces("too_large"))
    streamed = line(_kind="generate", prompt="abc", _stream=True)
    for partial in (None, lambda _: 1 / 0):
        assert json.loads(duo.submit(streamed, partial).result(PATIENCE_S))["text"] == "abc"


def test_leaving_a_stream_ends_its_generation(duo):
    async def leave():
        async for piece in duo.astream("then hold", id="left async"):
            return piece.text

    duo.stage.set("hold")
    assert next(duo.stream("then hold", id="left")).text == asyncio.run(leave()) == "t"
    eventually(lambda: {"left", "left async"} <= set(duo.stage.cancelled()))
    duo.stage.clear("hold")


def test_a_drafter_is_fetched_and_makes_the_cascade_the_default(stage):
    with pytest.raises(StartupError, match="is not a folder"):
        Coordinator(stage.folder, drafter=stage.folder / "absent")
    assert not stage.pids()
    with Coordinator(stage.folder, drafter=stage.folder) as duo:
        assert duo.score("", QUESTIONS).escalated == []


def test_late_and_abandoned_work_is_dropped_and_a_full_queue_refuses(duo):
    duo.stage.set("hold")
    held = [duo.submit(line("held", do="hold"))]
    with pytest.raises(DeadlineExceeded):
        duo.score("", QUESTIONS, id="late", deadline_ms=20)
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(duo.ascore("", QUESTIONS, id="abandoned"), 0.1))
    eventually(lambda: {"late", "abandoned"} <= set(duo.stage.cancelled()))
    held += [duo.submit(line(id)) for id in range(3)]
    with pytest.raises(Overloaded, match="max-queue"):
        duo.score("", QUESTIONS)
    duo.stage.clear("hold")
    assert [json.loads(reply.result(PATIENCE_S))["status"] for reply in held] == ["ok"] * 4
    assert not {"late", "abandoned"} & set(duo.stage.started())


def test_the_queue_is_bounded_by_size_and_closing_answers_it(stage):
    async def use():
        async with await Coordinator.astart(stage.folder, max_queue_bytes=5000) as duo:
            stage.set("hold")
            held = duo.submit(line(do="hold", state="x" * 6000))
            with pytest.raises(Overloaded, match="max-queue-bytes"):
                await duo.ascore("", QUESTIONS)
            asyncio.get_running_loop().call_later(0.1, stage.clear, "hold")
        return duo, held

    duo, held = asyncio.run(use())
    assert json.loads(held.result(0))["status"] == "ok"
    assert is_gone(stage.pids()[0])
    with pytest.raises(WorkerLost, match="closed"):
        duo.score("", QUESTIONS)


def test_a_failed_start_raises_the_workers_sentence(stage):
    with pytest.raises(StartupError, match="--max-qeue: no such option"):
        Coordinator(stage.folder, max_qeue=1)
    with pytest.raises(StartupError, match="is not a folder"):
        Coordinator(stage.folder / "absent")
    stage.set("broken")
    with pytest.raises(StartupError, match=r"^the checkpoint is broken$"):
        Coordinator(stage.folder)


def test_a_client_outlives_its_service_and_never_hangs_on_it(stage, tmp_path_factory):
    endpoint = f"ipc://{tmp_path_factory.mktemp('zmq')}/s"
    with pytest.raises(WorkerLost, match="no service answers"):
        Client(endpoint, timeout_s=0.1)
    stage.set("hold")
    with serving(*stage.arguments, "--zmq", endpoint) as first:
        client = Client(endpoint, timeout_s=2)
        first.process.send_signal(signal.SIGSTOP)
        with pytest.raises(WorkerLost, match="has not answered"):
            client.score("", QUESTIONS)
        first.process.send_signal(signal.SIGCONT)
        eventually(lambda: client.ready)
        held = client.submit(line("held", do="hold"))
        eventually(lambda: "held" in stage.started())
    with client:
        assert "broke" in json.loads(held.result(PATIENCE_S))["error"]
        with serving(*stage.arguments, "--zmq", endpoint):
            eventually(lambda: client.ready)
            assert client.score("", QUESTIONS).status == "ok"


def test_the_coordinator_loads_no_torch_and_help_loads_no_server():
    code = "import sys, duoscore.coordinator.{}; print(*{{'torch', 'transformers', 'fastapi'}} & set(sys.modules))"
    loaded = [
        subprocess.check_output([sys.executable, "-c", code.format(name)]).strip()
        for name in ("commands.cli", "serving.serve")
    ]
    assert loaded == [b"", b"fastapi"]
    assert b"--bind" in run("worker", "--help").stdout


@pytest.mark.parametrize("transport", ["pipes", "zmq"])
def test_a_program_that_runs_on_uvloop_can_start_a_coordinator(tmp_path, monkeypatch, transport):
    monkeypatch.setattr(asyncio, "new_event_loop", uvloop.new_event_loop)
    monkeypatch.setenv("PYTHONPATH", Stage(tmp_path).environment["PYTHONPATH"])
    with Coordinator(tmp_path, transport=transport) as duo:
        assert duo.score("s", QUESTIONS, id=1).id == 1
