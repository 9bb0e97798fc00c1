"""A small body costs the coordinator little memory, whatever its shape, its route and its encoding."""

import json
import re
import socket
from pathlib import Path

import pytest
from duoscore.coordinator.serving import translation
from duoscore.coordinator.serving.bodies import zstd
from duoscore.coordinator.serving.routes import ROUTES
from duoscore.coordinator.supervision.settings import CoordinatorSettings
from duoscore.protocol.requests import validate
from hypothesis import given, settings
from hypothesis import strategies as st
from services import Stage, connected, eventually, receive, serving

MIB = 2**20
MESSAGE = '{"role":"user","content":""}'
ITEMS = [
    "1", '""', '"a"', "[]", "{}", "[1]", "null", '{"a":{"a":{"a":{"a":1}}}}', "[[[[[[[[]]]]]]]]",
    MESSAGE, f"[{MESSAGE}]",
    '{"role":"user","content":[{"type":"text","text":""}]}', '{"text":"","a":[]}', '{"type":"noul","instructions":"a"}',
]  # fmt: skip
# How one long text ends. A wide character makes Python give every character 4 bytes.
TEXTS = {"text": "", "wide text": "🙂", "escaped text": r"\ud83d\ude42"}
# Where the many items go, besides each field of the route's own schema.
NESTED = [
    ("messages", '[{"role":"user","content":%s}]'),
    ("messages", '[{"role":"user","content":"a","name":%s}]'),
    ("questions", '{"q":{"type":"choice","criteria":%s}}'),
    ("questions", '[{"type":"choice","instructions":"a","choices":%s}]'),
    ("documents", '[{"text":"a","more":%s}]'),
    ("stream_options", "%s"),
]
ENCODINGS = ["plain", "zstd", "zstd, unpacking to the limit", "multipart"]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    stage = Stage(tmp_path_factory.mktemp("stage"))
    with serving(*stage.arguments, env=stage.environment) as served:
        yield served


def memory(served, name):
    return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path(f"/proc/{served.process.pid}/status").read_text())[1])


def growth(served, action):
    """The coordinator's peak during the action, above what it held before."""
    Path(f"/proc/{served.process.pid}/clear_refs").write_text("5")
    before = memory(served, "VmRSS")
    action()
    return memory(served, "VmHWM") - before


def many(item, as_object, size):
    if as_object:
        return "{" + ",".join(f'"{n:x}":{item}' for n in range(size // (len(item) + 9))) + "}"
    return "[" + ",".join([item] * (size // (len(item) + 1))) + "]"


def send(served, path, place, item, as_object, encoding):
    field, frame = place
    others = json.dumps({name: x for name, x in ROUTES[path].body.EXAMPLE.items() if name != field})
    size = (16 * MIB if "limit" in encoding and not as_object else MIB) - 1000
    value = f'"{"a" * size}{TEXTS[item]}"' if item in TEXTS else many(item, as_object, size)
    body = f'{{"{field}":{frame % value}{"," * (others != "{}")}{others[1:]}'.encode()
    if encoding == "multipart":
        options = {"files": {"request": ("request", body)}}
    elif encoding == "plain":
        options = {"content": body}
    else:
        options = {"content": zstd.compress(body), "headers": {"content-encoding": "zstd"}}
    statuses = []
    assert growth(served, lambda: statuses.append(served.http.post(path, **options).status_code)) <= 100e6
    assert statuses[0] < 500


@pytest.mark.parametrize("path", ROUTES)
@settings(max_examples=3)
@given(st.data(), st.sampled_from([*ITEMS, *TEXTS]), st.booleans())
def test_a_hostile_shape_takes_at_most_100_mb(served, path, data, item, as_object):
    schema, _ = ROUTES[path].body.openapi()
    main = [(name, "%s") for name in ROUTES[path].body.EXAMPLE]
    place = data.draw(st.one_of(*map(st.sampled_from, (main, NESTED, [(x, "%s") for x in schema["properties"]]))))
    send(served, path, place, item, as_object, data.draw(st.sampled_from(ENCODINGS)))


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize(
    ("path", "field", "item"),
    [
        ("/classify", "messages", "1"),
        ("/v1/chat/completions", "messages", "1"),
        ("/v1/chat/completions", "messages", MESSAGE),
        ("/v1/chat/completions", "stop", "1"),
        *[("/v1/systemone", "state", text) for text in TEXTS],
    ],
)
def test_the_shapes_that_cost_most(served, path, field, item, encoding):
    send(served, path, (field, "%s"), item, False, encoding)


def test_a_body_that_unpacks_to_too_much_is_answered_if_sent_as_it_is(served):
    body = json.dumps(ROUTES["/v1/systemone"].body.EXAMPLE | {"state": "a" * 8 * MIB + "🙂"}).encode()
    refused = served.http.post("/v1/systemone", content=zstd.compress(body), headers={"content-encoding": "zstd"})
    assert refused.status_code == 413 and "send it uncompressed" in refused.text
    assert served.http.post("/v1/systemone", content=body).status_code == 200


def test_the_fields_that_many_prompts_share_are_validated_once(monkeypatch):
    validated, body = [], json.dumps({"prompt": ["a"] * 1024, "id": [[]] * 4000}).encode()
    monkeypatch.setattr(translation, "validate", lambda *given, closed: validated.append(1) or validate(*given, closed))
    lines = ROUTES["/v1/completions"].body.read(body, CoordinatorSettings()).lines
    assert (len(lines), len(validated), json.loads(lines[-1])["prompt"]) == (1024, 1, "a")


def long_reply(id=None):
    """A legend repeats its levels for K, U and Duo."""
    questions = {"q": {"type": "score", "criteria": ["a" * MIB, "b"]}}
    return json.dumps({"id": id, "state": "", "questions": questions, "opinions": True}).encode()


def test_unread_http_replies_are_bounded_and_another_address_is_still_served(stage):
    limits = ["--max-line-bytes", 2 * MIB, "--max-queue-bytes", 32 * MIB]
    with serving(*stage.arguments, *limits) as served:
        address, callers, statuses = (served.http.base_url.host, served.http.base_url.port), [], []
        while "429" not in statuses:
            assert len(callers) < 30
            callers.append(caller := socket.socket())
            caller.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            caller.bind(("127.0.0.2", 0))
            caller.connect(address)
            body = long_reply()
            caller.sendall(
                b"POST /v1/systemone HTTP/1.1\r\nhost: a\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
            )
            statuses.append(caller.recv(12)[-3:].decode())
        assert statuses[0] == "200" and served.post().status_code == 200
        for caller in callers:
            caller.close()
        eventually(lambda: served.http.post("/v1/systemone", content=long_reply()).status_code == 200)


def test_a_zmq_client_that_stops_reading_keeps_each_reply_or_is_told(served):
    with connected(served.endpoint, rcvhwm=1, rcvbuf=4096) as dealer:
        counted = 'duoscore_requests_total{front="zmq",outcome="ok"}'
        for number in range(16):
            dealer.send(long_reply(number))
        eventually(lambda: served.metric(counted) == 16)
        assert [receive(dealer)["id"] for _ in range(16)] == list(range(16))
