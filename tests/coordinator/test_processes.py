"""What happens to callers when processes die, freeze and are stopped."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from duoscore.coordinator import Coordinator, StartupError, WorkerLost
from services import PATIENCE_S, QUESTIONS, connected, eventually, is_gone, line, receive, request, serving

transports = pytest.mark.parametrize("transport", ["pipes", "zmq"])


def outcomes(futures):
    return [json.loads(future.result(PATIENCE_S)).get("code", "ok") for future in futures]


def test_a_worker_killed_mid_request_is_replaced_and_every_caller_answered_once(stage):
    with serving(*stage.arguments) as served, connected(served.endpoint) as dealer, ThreadPoolExecutor() as pool:
        stage.set("hold")
        stage.set("hold-loading")
        posted = pool.submit(served.post, "http", do="hold")
        dealer.send(line("zmq", do="hold"))
        eventually(lambda: served.metric("duoscore_queue_requests") == 2)
        os.kill(stage.pids()[0], signal.SIGKILL)
        eventually(lambda: served.worker_pid() is None)
        assert (served.post().status_code, served.http.get("/health").status_code) == (503, 200)
        stage.clear("hold")
        stage.clear("hold-loading")
        assert (posted.result().status_code, receive(dealer)["status"]) == (200, "ok")
        dealer.send(line("next"))
        assert receive(dealer)["id"] == "next"
        assert (served.worker_pid(), served.metric("duoscore_worker_restarts_total")) == (stage.pids()[1], 1)


def test_without_retry_callers_hear_of_the_loss_before_the_next_worker_loads(stage):
    with Coordinator(stage.folder, retry=False) as duo:
        stage.set("hold-loading")
        with pytest.raises(WorkerLost, match="exited with status 1"):
            next(duo.score_many([request(do="die")]))
        assert duo.ready is None


@pytest.mark.parametrize(("transport", "harm"), [("pipes", "die"), ("zmq", "fault"), ("pipes", "hang")])
def test_a_request_that_ends_workers_fails_alone(stage, transport, harm):
    with Coordinator(stage.folder, transport=transport, freeze_timeout_s=2) as duo:
        os.kill(duo.ready.pid, signal.SIGSTOP)
        futures = [duo.submit(line(0, do=harm)), *(duo.submit(line(id)) for id in (1, 2, 3))]
        assert outcomes([duo.submit(b"all are sent by now")]) == ["invalid_request"]
        os.kill(duo.ready.pid, signal.SIGCONT)
        assert outcomes(futures) == ["worker_lost", "ok", "ok", "ok"]
        assert [json.loads(future.result())["optimization"]["batch_requests"] for future in futures[1:]] == [1, 1, 1]
        assert (stage.started(), len(stage.pids())) == ([0, 0, 1, 2, 3], 3)


def test_an_abandoned_retry_does_not_get_the_next_request_blamed(stage):
    with Coordinator(stage.folder) as duo:
        stage.set("hold")
        poison, innocent = duo.submit(line("poison", do="die")), duo.submit(line("innocent"))
        eventually(stage.started)
        os.kill(duo.ready.pid, signal.SIGKILL)
        eventually(lambda: stage.started() == ["poison", "poison"])
        poison.cancel()
        assert outcomes([duo.submit(b"the cancel is seen by now")]) == ["invalid_request"]
        stage.clear("hold")
        assert outcomes([innocent]) == ["ok"]


@transports
def test_a_generation_is_tried_again_unless_its_stream_has_begun(stage, transport):
    with Coordinator(stage.folder, transport=transport) as duo:
        stage.set("hold")
        pieces = {"then hold": [], "hold": []}
        begun, waiting = (
            duo.submit(line(text, _kind="generate", prompt=text, _stream=True), pieces[text].append) for text in pieces
        )
        scored = duo.submit(line("scored", do="be overtaken"))
        eventually(lambda: pieces["then hold"] and "scored" in stage.started())
        os.kill(duo.ready.pid, signal.SIGKILL)
        assert outcomes([begun]) == ["worker_lost"]
        stage.clear("hold")
        assert outcomes([waiting, scored]) == ["ok"] * 2
        assert [len(lines) for lines in pieces.values()] == [1, 4]
        assert stage.started()[3:] == ["scored", "hold"]


def test_a_generations_second_try_lets_others_by_and_can_be_dropped(stage):
    with Coordinator(stage.folder) as duo:
        stage.set("hold")
        generation = duo.submit(line("long", _kind="generate", prompt="hold"))
        eventually(stage.started)
        os.kill(duo.ready.pid, signal.SIGKILL)
        eventually(lambda: stage.started() == ["long", "long"])
        assert outcomes([duo.submit(line())]) == ["ok"]
        generation.cancel()
        assert eventually(stage.cancelled) == ["long"]


@transports
def test_a_frozen_worker_is_replaced(stage, transport):
    with Coordinator(stage.folder, transport=transport, freeze_timeout_s=1) as duo:
        os.kill(frozen := duo.ready.pid, signal.SIGSTOP)
        assert duo.score("x" * 2**20, QUESTIONS).status == "ok"
        assert is_gone(frozen)


def test_a_slow_request_is_not_taken_for_a_frozen_worker(stage):
    stage.set("hold")
    with Coordinator(stage.folder, freeze_timeout_s=1) as duo:
        assert outcomes([duo.submit(line(do="hold", _deadline_ms=1500))]) == ["deadline_exceeded"]
        assert duo.ready.pid == stage.pids()[0]


def test_a_run_of_requests_that_end_workers_does_not_end_the_service(stage):
    with Coordinator(stage.folder, max_restarts=1) as duo:
        futures = [duo.submit(line(id, do="die")) for id in range(2)] + [duo.submit(line(2))]
        assert outcomes(futures) == ["worker_lost", "worker_lost", "ok"]


def test_a_relative_path_still_works_after_the_caller_has_moved(stage, monkeypatch):
    monkeypatch.chdir(stage.folder.parent)
    with Coordinator(f"./{stage.folder.name}") as duo:
        monkeypatch.chdir("/")
        os.kill(duo.ready.pid, signal.SIGKILL)
        assert outcomes([duo.submit(line())]) == ["ok"]


def test_restarts_are_limited_and_then_the_service_ends(stage):
    with serving(*stage.arguments, "--max-restarts", 2) as served, connected(served.endpoint) as dealer:
        stage.set("broken")
        dealer.send(line(do="die"))
        assert receive(dealer)["error"].endswith("2 restarts in a row (--max-restarts): the checkpoint is broken")
        assert (served.process.wait(PATIENCE_S), len(stage.pids())) == (2, 3)


def test_loading_has_a_time_limit(stage):
    stage.set("hold-loading")
    with pytest.raises(StartupError, match="start-timeout-s"):
        Coordinator(stage.folder, start_timeout_s=1)
    assert all(map(is_gone, stage.pids()))


@pytest.mark.parametrize(("transport", "moment"), [("pipes", "loading"), ("zmq", "loading"), ("zmq", "frozen")])
def test_the_worker_dies_with_a_killed_coordinator(stage, tmp_path_factory, transport, moment):
    sockets = tmp_path_factory.mktemp("tmp")
    if moment == "loading":
        stage.set("hold-loading")
    options = {"wait": moment != "loading", "env": {"TMPDIR": str(sockets)}}
    with serving(*stage.arguments, "--transport", transport, **options) as served:
        [worker] = eventually(stage.pids)
        eventually(lambda: not any(sockets.iterdir()))
        if moment == "frozen":
            os.kill(worker, signal.SIGSTOP)
        served.process.kill()
        assert eventually(lambda: is_gone(worker))


def test_it_is_healthy_but_not_ready_while_loading(stage):
    stage.set("hold-loading")
    with serving(*stage.arguments, wait=False) as served, connected(served.endpoint) as dealer:
        eventually(stage.pids)
        assert [served.http.get(path).status_code for path in ("/health", "/ready")] == [200, 503]
        assert "retry-after" in served.post().headers
        assert served.post(state=7).status_code == 422
        dealer.send(line("early"))
        dealer.send(b"ping")
        assert receive(dealer)["worker"] is None
        stage.clear("hold-loading")
        assert (receive(dealer)["id"], served.worker_pid()) == ("early", stage.pids()[0])


def test_sigterm_drains_both_fronts(stage):
    with serving(*stage.arguments) as served, connected(served.endpoint) as dealer, ThreadPoolExecutor() as pool:
        stage.set("hold")
        posted = pool.submit(served.post, do="hold")
        dealer.send(line("accepted", do="hold"))
        eventually(lambda: served.metric("duoscore_queue_requests") == 2)
        served.process.terminate()
        eventually(lambda: served.worker_pid() is None)
        dealer.send(line("late"))
        assert (receive(dealer)["code"], served.post().status_code) == ("overloaded", 503)
        stage.clear("hold")
        assert (posted.result().status_code, receive(dealer)["status"]) == (200, "ok")
        assert served.process.wait(PATIENCE_S) == 0
        assert is_gone(stage.pids()[0])


def test_a_drain_answers_the_prompts_of_a_call_that_still_wait_their_turn(stage):
    with serving(*stage.arguments, "--max-queue", 8) as served, ThreadPoolExecutor() as pool:
        stage.set("hold")
        pool.submit(served.post, do="hold")
        eventually(stage.started)
        posted = pool.submit(served.http.post, "/v1/completions", json={"prompt": ["a"] * 50})
        eventually(lambda: served.metric("duoscore_queue_requests") > 1)
        served.process.terminate()
        eventually(lambda: served.worker_pid() is None)
        stage.clear("hold")
        assert (len(posted.result().json()["choices"]), served.process.wait(PATIENCE_S)) == (50, 0)


def test_a_service_without_stdin_stops_cleanly(stage):
    with serving(*stage.arguments, preexec_fn=lambda: os.close(0)) as served:
        assert served.post().status_code == 200
        served.process.terminate()
        assert served.process.wait(PATIENCE_S) == 0


def test_a_drain_that_runs_out_of_time_still_answers(stage):
    with serving(*stage.arguments, "--drain-timeout-s", 0.1) as served, connected(served.endpoint) as dealer:
        stage.set("hold")
        dealer.send(line(do="hold"))
        eventually(stage.started)
        served.process.terminate()
        assert (receive(dealer)["code"], served.process.wait(PATIENCE_S)) == ("worker_lost", 0)


def test_work_is_dropped_when_its_caller_leaves(scripted):
    stage = scripted.stage
    stage.set("hold")
    with connected(scripted.endpoint) as staying:
        staying.send(line("held", do="hold"))
        eventually(lambda: "held" in stage.started())
        with pytest.raises(httpx.ReadTimeout):
            scripted.http.post("/v1/systemone", content=line("timed out"), timeout=0.3)
        eventually(lambda: "timed out" in stage.cancelled())
        with connected(scripted.endpoint) as leaving:
            leaving.send(line("hung up"))
            eventually(lambda: scripted.metric("duoscore_queue_requests") == 2)
        eventually(lambda: "hung up" in stage.cancelled())
        stage.clear("hold")
        assert (receive(staying)["status"], scripted.post("retried").status_code) == ("ok", 200)
    assert stage.started() == ["held", "retried"]


def test_two_services_share_a_machine(stage):
    with Coordinator(stage.folder, transport="zmq") as one, serving(*stage.arguments, "--transport", "zmq") as two:
        assert (one.score("", QUESTIONS).status, two.post().status_code) == ("ok", 200)
        assert one.ready.pid != two.worker_pid()
