import asyncio
import contextlib
import json
import os
import subprocess
import sys
import tracemalloc

import pytest
from duoscore.coordinator.serving.bodies import Bodies, Exchange, inflate, zstd
from duoscore.coordinator.serving.failures import Failure
from duoscore.coordinator.supervision.settings import CoordinatorSettings
from fastapi import Request
from services import BIG_NUMBER, H2C, PATIENCE_S, QUESTIONS, connected, eventually, line, receive
from typesafe_sdk import TypeSafeClient


def post(served, body, **headers):
    return served.http.post("/v1/systemone", content=body, headers={k.replace("_", "-"): v for k, v in headers.items()})


def test_the_answers_are_duos_and_opinions_come_on_request(scripted):
    plain, full = scripted.post(model="jev-latest").json(), scripted.post(opinions=True, _opt="plain").json()
    assert list(plain) == ["model", "answers", "usage"]
    assert plain["usage"] == {"input_tokens": 3, "output_tokens": 2}
    k, u = (full[model]["answers"]["urgent"]["noul"] for model in "KU")
    assert (plain["answers"]["urgent"]["noul"], full["optimization"]["name"]) == ((k + u) / 2, "plain")
    assert scripted.post(_kind="single_u").json()["answers"] == full["U"]["answers"]


@pytest.mark.parametrize("model", ["jev-1.14.0", "jev-preview", "reax13", "default", "triage-v2"])
def test_the_names_that_other_services_clients_send_and_added_ones_are_served(scripted, model):
    with TypeSafeClient(base_url=scripted.url, api_key="local", timeout=PATIENCE_S) as client:
        assert client.system_one(state="Hello", questions=QUESTIONS, model=model).answers["team"].choice == "tech"
        assert [card.name for card in client.models.list().models] == ["duoscore", "triage", "triage-v2", "jev-latest"]


def test_a_request_that_offers_an_upgrade_to_http2_keeps_its_body(scripted):
    for body in (line(), iter([line()[:9], line()[9:]])):
        response = scripted.http.post("/v1/systemone", content=body, headers=H2C)
        assert (response.status_code, response.json()) == (200, scripted.post().json())
    assert "upgrade" not in scripted.log.read_text().lower()


@pytest.mark.parametrize(("threshold", "escalated"), [(0, []), (1, ["urgent"])])
def test_a_cascade_answers_every_question_whatever_k_saw(scripted, threshold, escalated):
    body = scripted.post(_kind="cascade", _threshold=threshold, opinions=True).json()
    assert (list(body["answers"]), body["escalated"], "K" in body) == (list(QUESTIONS), escalated, bool(escalated))


def test_a_long_integer_survives_compression_and_the_way_back(scripted):
    body = line(state="x" * 70_000, questions={"q": {"type": "score", "criteria": [[BIG_NUMBER], "b"]}})
    response = post(scripted, zstd.compress(body[:50]) + zstd.compress(body[50:]), content_encoding="zstd")
    assert response.json()["answers"]["q"]["legend"]["0"] == [BIG_NUMBER]


@pytest.mark.parametrize(
    ("body", "location"),
    [
        (b"", []),
        (b"\xff", []),
        (line() + b"x", []),
        (b'{"questions": {}}', ["state"]),
        (line(state="\ud800"), ["state"]),
        (line(state={"a": float("nan")}), ["state", "a"]),
        (line(questions={"a.b": {"type": "choice", "criteria": "x"}}), ["questions", "a.b", "criteria"]),
        (line(_opt="fastest"), ["_opt"]),
        (line(_kind="graph_probe"), ["_kind"]),
        (line(_kind="stats"), ["_kind"]),
        (line(_kind="generate", prompt="hi"), ["_kind"]),
        (line(model=[]), ["model"]),
    ],
    ids=str,
)
def test_a_wrong_shape_is_422_with_its_location(scripted, body, location):
    response = post(scripted, body)
    assert (response.status_code, response.json()["detail"][0]["loc"]) == (422, ["body", *location])


@pytest.mark.parametrize(
    ("fields", "status", "detail"),
    [
        ({"questions": {"q": {"type": "choice", "criteria": dict.fromkeys(map(str, range(256)))}}}, 400, "256 options"),
        ({"questions": {"q": {"type": "score", "criteria": ["x"] * 11}}}, 400, "11 levels"),
        ({"questions": {"\ud800": {"type": "box"}}}, 400, "images"),
        ({"assets": {"a": {}}}, 400, "images"),
        ({"questions": dict.fromkeys("abcdefghi", QUESTIONS["urgent"])}, 400, "--max-questions"),
        ({"state": json.loads("[" * 100 + "]" * 100)}, 400, "--max-depth"),
        ({"model": "gpt"}, 400, {"api_usage_error"}),
        ({"do": "too_large"}, 400, {"max_tokens_exceeded"}),
        ({"do": "out_of_memory"}, 413, {"out_of_memory"}),
        ({"do": "deadline_exceeded"}, 504, {"deadline_exceeded"}),
        ({"state": "x" * 100_000}, 413, {"too_large"}),
    ],
)
def test_refusals_have_system_ones_status_and_body(scripted, fields, status, detail):
    response = scripted.post(**fields)
    given = response.json()["detail"]
    assert response.status_code == status
    assert detail in given if isinstance(detail, str) else given["error_type"] in detail


def test_bodies_are_bounded_however_they_arrive(scripted):
    packed = zstd.compress(line())
    assert post(scripted, iter([b" " * 60_000] * 2)).status_code == 413
    assert post(scripted, zstd.compress(b" " * 100_001), content_encoding="zstd").status_code == 413
    for broken in (b"", packed[:-1], packed + b"x", line(), zstd.compress(b"") * 100):
        assert post(scripted, broken, content_encoding="zstd").status_code == 400
    assert post(scripted, line(), content_encoding="gzip").status_code == 415
    assert post(scripted, b"--x", content_type="multipart/form-data; boundary=x").status_code == 400


def test_nothing_is_inflated_past_the_limit():
    packed = zstd.compress(bytes(2**26))
    tracemalloc.start()
    assert len(inflate(packed, 1000)) == 1001
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20


def test_a_full_queue_is_429_with_retry_after(scripted):
    scripted.stage.set("hold")
    with connected(scripted.endpoint) as dealer:
        for _ in range(4):
            dealer.send(line(do="hold"))
        eventually(lambda: scripted.metric("duoscore_queue_requests") == 4)
        response = scripted.post()
        scripted.stage.clear("hold")
        assert [receive(dealer)["status"] for _ in range(4)] == ["ok"] * 4
    assert (response.status_code, response.headers["retry-after"]) == (429, "1")
    assert scripted.metric('duoscore_requests_total{front="http",outcome="overloaded"}') == 1


def test_every_response_has_an_id_and_the_log_has_no_state(scripted):
    assert scripted.http.get("/nowhere").headers["x-typesafe-request-id"]
    responses = [scripted.post(state="a secret"), scripted.post(state={"a secret": float("inf")})]
    ids = {response.headers["x-typesafe-request-id"] for response in responses}
    eventually(lambda: all(id in scripted.log.read_text() for id in ids))
    assert len(ids) == 2 and "a secret" not in scripted.log.read_text()


def test_schemathesis_finds_no_server_error_and_no_response_outside_the_schema(scripted, tmp_path):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    examples = os.environ.get("DUOSCORE_FUZZ_EXAMPLES", "30")
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{scripted.url}/openapi.json", "--checks", checks]
    options = ["--seed", "1", "--max-examples", examples, "--phases", "examples,coverage,fuzzing"]
    # 504 is the right answer to a deadline of a nanosecond.
    (tmp_path / "schemathesis.toml").write_text('checks.not_a_server_error.expected-statuses = ["2xx", "4xx", "504"]')
    done = subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True, timeout=5 * PATIENCE_S)
    print(done.stdout)
    assert done.returncode == 0
    assert scripted.metric('duoscore_http_responses_total{route="/v1/systemone",status="422"}') > 20


def test_bodies_that_wait_together_are_bounded_as_unpacked():
    bodies = Bodies(CoordinatorSettings(max_line_bytes=1000, max_queue_bytes=500))

    async def receive():
        return {"type": "http.request", "body": zstd.compress(bytes(1000))}

    async def read(count):
        with contextlib.ExitStack() as waiting:
            scope, read = {"type": "http", "headers": [(b"content-encoding", b"zstd")]}, b""
            for _ in range(count):
                exchange = waiting.enter_context(Exchange(bodies, Request(scope, receive), ()))
                read += await exchange.parse(await exchange.receive(), lambda content, _: content)
            return read

    with pytest.raises(Failure) as raised:
        asyncio.run(read(3))
    assert (raised.value.status, asyncio.run(read(2))) == (429, bytes(2000))
