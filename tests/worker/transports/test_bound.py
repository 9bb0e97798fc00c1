import json

import pytest
import zmq
from duoscore.coordinator import Client
from services import PATIENCE_S, QUESTIONS, connected, eventually, line, receive, run, running


@pytest.fixture
def bound(stage, tmp_path_factory):
    path = tmp_path_factory.mktemp("zmq") / "w"
    with running("worker", *stage.arguments, "--bind", f"ipc://{path}") as worker:
        assert json.loads(worker.stdout.readline())["ready"]
        worker.path, worker.endpoint = path, f"ipc://{path}"
        yield worker


def test_replies_come_as_they_finish_to_any_kind_of_client(stage, bound):
    stage.set("hold")
    with connected(bound.endpoint) as dealer, connected(bound.endpoint, zmq.REQ) as plain:
        dealer.send_multipart([b"a", line(1, do="be overtaken")])
        dealer.send_multipart([b"b", line(2)])
        assert dealer.recv_multipart()[0] == b"b"
        stage.clear("hold")
        assert dealer.recv_multipart()[0] == b"a"
        plain.send(line(3) + b"trailing")
        assert receive(plain)["code"] == "invalid_request"
        plain.send(line(4))
        assert receive(plain)["id"] == 4
    with Client(bound.endpoint) as client:
        assert client.ready.pid == bound.pid
        assert client.score("text", QUESTIONS, id=5).id == 5


def test_the_queue_is_bounded_and_sigterm_answers_all_of_it(stage, bound):
    stage.set("hold")
    with connected(bound.endpoint, hwm=0) as dealer:
        admitted = 1024 * 63 // 64  # A lone caller leaves the rest to others.
        for id in range(admitted + 1):
            dealer.send(line(id, do="hold"))
        refused = receive(dealer)
        assert (refused["id"], refused["code"]) == (admitted, "overloaded")
        bound.terminate()
        stage.clear("hold")
        assert [receive(dealer)["status"] for _ in range(admitted)] == ["ok"] * admitted
    assert bound.wait(PATIENCE_S) == 0
    assert not bound.path.exists()


def test_cancel_drops_a_request_and_a_fault_answers_the_rest(stage, bound):
    stage.set("hold")
    with connected(bound.endpoint) as dealer:
        for message in ([b"a", line(1, do="fault")], [b"b", line(2)], [b"b", b"cancel"]):
            dealer.send_multipart(message)
        assert eventually(stage.cancelled) == [2]
        stage.clear("hold")
        lost = receive(dealer)
        assert (lost["id"], lost["code"]) == (1, "worker_lost")
    assert bound.wait(PATIENCE_S) == 3


def test_a_path_in_use_is_left_alone_and_found_before_loading(stage, bound):
    (file := stage.folder / "results").write_text("precious")
    for path in (file, bound.path):
        done = run("worker", *stage.arguments, "--bind", f"ipc://{path}")
        assert (done.returncode, b"in use" in done.stderr) == (2, True)
    assert (file.read_text(), bound.path.is_socket(), stage.pids()) == ("precious", True, [bound.pid])
