"""Callers with different keys share no cached prefix, and every response can be traced."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from duoscore.coordinator import Client
from duoscore.protocol.provenance import Provenance
from duoscore.protocol.replies import Ready
from duoscore.protocol.settings import Settings
from services import DECISIONS, PATIENCE_S, QUESTIONS, client_of, eventually, line, run, serving
from zmq.auth import create_certificates


@pytest.fixture(scope="module")
def served(checkpoints, tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    for name in ("server", "first", "second"):
        create_certificates(folder, name)
    for name in ("first", "second"):
        (folder / name).mkdir()
        shutil.copy(folder / "server.key", folder / name)
        shutil.copy(folder / f"{name}.key_secret", folder / name / "client.key_secret")
    settings = Settings(target=checkpoints("llama"), target_format="chat", device="cpu")
    options = ["--target", settings.target, "--target-format=chat", "--device=cpu", "--curve-keys", folder]
    with (
        (folder / "log").open("wb") as log,
        serving(*options, "--api-key", "old", "--api-key", "new", env={"OMP_NUM_THREADS": "1"}, stderr=log) as served,
    ):
        served.folder, served.settings = folder, settings
        yield served


def post(served, key, path="/v1/systemone", content=None, **headers):
    return served.http.post(path, content=content or line(), headers={"authorization": f"Bearer {key}", **headers})


def test_each_key_has_its_own_part_of_the_cache(served):
    state = "The seed trays were due on Monday. " * 20

    def cached_over_http(key, **fields):
        reply = post(served, key, content=line(state=state, opinions=True, **fields)).json()
        return reply["optimization"]["k_route"]["cached_tokens"] > 0

    def cached_over_zmq(name):
        with Client(served.endpoint, curve_keys=served.folder / name) as duo:
            return duo.score(state, QUESTIONS).optimization.k_route.cached_tokens > 0

    assert [cached_over_http(key) for key in ("old", "old", "new", "new")] == [False, True, False, True]
    assert [cached_over_zmq(name) for name in ("first", "first", "second", "second")] == [False, True, False, True]
    assert not cached_over_http("new", _cache_salt="(1, None)")
    assert post(served, "neither").status_code == 401


def test_an_api_key_does_not_leave_zmq_open(stage):
    done = run("serve", *stage.arguments, "--api-key", "a", "--zmq", "tcp://127.0.0.1:*")
    assert (done.returncode, b"--curve-keys" in done.stderr, stage.pids()) == (2, True, [])


def test_the_variable_holds_a_key_on_each_line(stage):
    with serving(*stage.arguments, env={"DUO_API_KEY": "two words\nnew\n"}, zmq=False) as served:
        assert [post(served, key).status_code for key in ("two words", "new", "two")] == [200, 200, 401]


def test_a_callers_request_id_is_echoed_and_logged_unless_it_could_forge_a_line(served):
    for key, status in (("old", 200), ("neither", 401)):
        response = post(served, key, **{"x-request-id": f"trace-{key}"})
        assert (response.headers["x-request-id"], response.headers["x-typesafe-request-id"]) == (f"trace-{key}",) * 2
        eventually(lambda: f"trace-{key} /v1/systemone {status}" in (served.folder / "log").read_text())  # noqa: B023
    assert post(served, "old", **{"x-request-id": "a\tb"}).headers["x-request-id"].startswith("req_")


def test_a_header_says_which_weights_answered(served):
    ready = Ready.model_validate(served.http.get("/ready").json())
    expected = Provenance.of(served.settings).confirmed(ready.k, ready.u).digest
    streamed = json.dumps({"prompt": "a", "max_tokens": 1, "stream": True})
    responses = post(served, "old"), post(served, "old", "/v1/completions", streamed)
    assert [response.headers["x-duoscore-provenance"] for response in responses] == [expected] * 2


@pytest.mark.parametrize(("address", "most"), [("127.0.0.1", 1024), ("127.0.0.2", 200)])
def test_one_call_with_many_prompts_leaves_room_for_others_and_is_answered_whole(stage, address, most):
    """It leaves room at its own address, and for another address even where it fills its share of the queue."""
    stage.set("hold")
    body, transport = json.dumps({"prompt": ["a"] * 1024}), httpx.HTTPTransport(local_address=address)
    with serving(*stage.arguments, "--max-queue", most) as served, ThreadPoolExecutor() as pool:

        def queued():
            return served.metric("duoscore_queue_requests")

        pool.submit(served.post, "held", do="hold")
        eventually(stage.started)
        flood = pool.submit(served.http.post, "/v1/completions", content=body)
        full = eventually(lambda: (count := queued()) > min(256, 0.97 * most) and count)
        with httpx.Client(base_url=served.url, transport=transport, timeout=PATIENCE_S, trust_env=False) as other:
            small = pool.submit(other.post, "/v1/systemone", content=line())
            eventually(lambda: small.done() or queued() > full)
            stage.clear("hold")
            assert small.result().status_code == 200
        assert [choice["index"] for choice in flood.result().json()["choices"]] == list(range(1024))


@pytest.mark.parametrize("input", ["I was charged twice.", [{"role": "user", "content": "I was charged twice."}]])
def test_openais_decisions_are_system_ones_answers(served, input):
    with client_of(served, "old") as client:
        decision = client.decisions.create(model="duoscore", input=input, questions=DECISIONS)
    (urgent, team, anger), expected = decision.answers, post(served, "old").json()
    given = [urgent.probability, *(each.probability for each in team.probabilities), team.confidence, anger.score]
    noul, choice, score = expected["answers"].values()
    wanted = [noul["noul"], *choice["probabilities"].values(), choice["confidence"], score["score"]]
    assert (given, team.choice) == (pytest.approx(wanted, abs=1e-5), choice["choice"])
    assert decision.usage.total_tokens == expected["usage"]["input_tokens"]
