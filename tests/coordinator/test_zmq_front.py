import json

import zmq
from duoscore.protocol.link.router import MAX_UNREAD_BYTES
from hypothesis import given, settings
from hypothesis import strategies as st
from services import BIG_NUMBER, connected, eventually, line, receive, request

# A client that takes in next to nothing until it reads.
DEAF = {"rcvhwm": 1, "rcvbuf": 4096, "sndhwm": 0}


def test_a_request_may_span_lines_and_its_tag_comes_back(scripted):
    with connected(scripted.endpoint) as dealer, connected(scripted.endpoint, zmq.REQ) as plain:
        dealer.send_multipart([b"a", b"", json.dumps(request(BIG_NUMBER), indent=2).encode()])
        *tag, reply = dealer.recv_multipart()
        assert (tag, json.loads(reply)["id"]) == ([b"a", b""], BIG_NUMBER)
        plain.send(b" " * 100_001)
        assert receive(plain)["code"] == "too_large"


def test_any_frames_get_one_error_and_the_next_request_works(scripted):
    cut_or_extended = st.builds(lambda end, more: line()[:end] + more, st.integers(0, 100), st.binary(max_size=8))
    bodies = st.binary() | cut_or_extended | st.just(line() + b"x") | st.just(line(state="\ud800"))

    @settings(derandomize=True, deadline=None, max_examples=150, database=None)
    @given(
        st.lists(st.binary() | st.just(b"t" * 2000), max_size=3), bodies.filter(lambda b: b not in (b"ping", b"cancel"))
    )
    def check(tag, body):
        dealer.send_multipart([*tag, body])
        *echoed, reply = dealer.recv_multipart()
        assert (echoed, json.loads(reply)["code"]) == (tag, "invalid_request")

    with connected(scripted.endpoint) as dealer:
        check()
        dealer.send(line("next"))
        assert receive(dealer)["id"] == "next"


def test_a_client_that_stops_reading_stalls_nobody_and_loses_nothing(scripted):
    ids = [f"{number:05}" * 1000 for number in range(3000)]
    with connected(scripted.endpoint, **DEAF) as deaf:
        for id in ids:
            deaf.send(line(id))
        deaf.send(b"ping")
        eventually(lambda: scripted.post().status_code == 200)
        replies = [receive(deaf) for _ in range(len(ids) + 1)]
    assert sorted(reply["id"] for reply in replies if "id" in reply) == ids


def test_partial_replies_come_under_the_tag_but_not_to_a_req_socket(scripted):
    streamed = line(_kind="generate", prompt="ab", _stream=True)
    with connected(scripted.endpoint) as dealer, connected(scripted.endpoint, zmq.REQ) as plain:
        dealer.send_multipart([b"tag", streamed])
        messages = [dealer.recv_multipart() for _ in range(3)]
        assert [(tag, json.loads(body)["text"]) for tag, body in messages] == [(b"tag", x) for x in ("a", "b", "ab")]
        plain.send(streamed)
        assert receive(plain)["text"] == "ab"


def test_a_stream_that_is_left_unread_is_bounded_and_ends_with_an_error(scripted):
    id = "y" * 90_000
    with connected(scripted.endpoint, **DEAF) as deaf:
        deaf.send(line(id, _kind="generate", prompt="go on", _stream=True))
        eventually(lambda: id in scripted.stage.cancelled())
        assert scripted.post().status_code == 200
        while (reply := receive(deaf))["status"] == "partial":
            pass
    assert (reply["id"], reply["code"]) == (id, "overloaded")


def test_what_a_client_leaves_unread_is_bounded_and_it_is_told(scripted):
    id = "x" * 90_000
    count = 2000 + MAX_UNREAD_BYTES // len(id)
    with connected(scripted.endpoint, **DEAF) as deaf:
        for _ in range(count):
            deaf.send(json.dumps({"id": id}).encode())
        eventually(lambda: "stopped reading" in scripted.log.read_text())
        answered = ignored = 0
        while answered + ignored < count:
            if (reply := receive(deaf))["id"]:
                answered += 1
            else:
                ignored += int(reply["error"].partition(" requests were ignored")[0])
    assert ignored > 0 and answered + ignored == count
