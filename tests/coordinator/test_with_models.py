"""The service on real, tiny models: through the official client, and under a soak."""

import asyncio
import json
import os
import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
import typesafe_sdk as sdk
from duoscore.coordinator import Client, DuoscoreError
from services import BIG_NUMBER, PATIENCE_S, QUESTIONS, connected, eventually, is_gone, line, receive, serving

KEY = "local"
CLIENTS = 32
FULL_SOAK = os.environ.get("DUOSCORE_SOAK") == "full"
REQUESTS, KILLS, FREEZES = (10_000, 20, 2) if FULL_SOAK else (320, 1, 1)


@pytest.fixture(scope="module")
def served(checkpoints, tmp_path_factory):
    folder = tmp_path_factory.mktemp("soak")
    models = ["--target", checkpoints("llama"), "--scorer", checkpoints("qwen3_5"), "--device", "cpu"]
    options = [
        "--insecure",
        "--zmq",
        f"ipc://{folder}/front",
        "--transport",
        "zmq",
        "--freeze-timeout-s",
        4,
        "--max-queue",
        64,
    ]
    environment = {"DUO_API_KEY": KEY, "TMPDIR": str(folder), "OMP_NUM_THREADS": "1"}
    with (folder / "log").open("wb") as log, serving(*models, *options, env=environment, stderr=log) as served:
        served.folder = folder
        served.http.headers["authorization"] = f"Bearer {KEY}"
        yield served


def official(served, **options):
    options = {"api_key": KEY, "compression": "zstd", "retry": sdk.RetryPolicy(max_retries=0), "timeout": 60} | options
    return sdk.TypeSafeClient(base_url=served.url, **options)


def test_the_official_client_gets_duos_answers(served):
    state = {"order": BIG_NUMBER, "text": "I was charged twice. " * 60}  # Long enough to be compressed.
    questions = {
        "urgent": sdk.Noul(instructions="Is it urgent?"),
        "team": sdk.Choice(instructions="Who handles it?", criteria={"billing": "Money", "tech": None}),
        "anger": sdk.Score(instructions="How angry is it?", criteria=["calm", "cross", "furious"]),
    }
    with official(served) as client, Client(served.endpoint) as duo:
        response, expected = (
            client.system_one(state=state, questions=questions),
            duo.score(state, QUESTIONS).Duo.answers,
        )
        assert "jev-latest" in [model.name for model in client.models.list().models]
        assert str(BIG_NUMBER) in asyncio.run(duo.aexplain(state, QUESTIONS)).K.prompts["urgent"].text
    assert response.raw_http_response.request.headers["content-encoding"] == "zstd"
    assert response.request_id.startswith("req_") and response.usage.input_tokens > 0
    assert response.answers["urgent"].noul == pytest.approx(expected["urgent"].noul)
    assert response.answers["team"].probabilities == pytest.approx(expected["team"].probabilities)
    assert response.answers["anger"].score == pytest.approx(expected["anger"].score)


@pytest.mark.parametrize(
    ("options", "call", "error", "message"),
    [
        ({}, {"state": "0 1 " * 10_000}, sdk.TypeSafeBadRequestError, "tokens"),
        ({}, {"model": "other"}, sdk.TypeSafeBadRequestError, "unknown model"),
        ({"api_key": "wrong"}, {}, sdk.TypeSafeAuthenticationError, "API key"),
        ({}, {"extra_body": {"_opt": "fastest"}}, sdk.TypeSafeUnprocessableEntityError, "_opt: unknown preset"),
        ({}, {"state": "x" * 2**24}, sdk.TypeSafeAPIError, "413"),
        ({}, {"extra_body": {"_deadline_ms": 0.001}}, sdk.TypeSafeInternalServerError, "504"),
    ],
    ids=["tokens", "model", "key", "shape", "size", "deadline"],
)
def test_the_official_client_raises_its_own_errors(served, options, call, error, message):
    with official(served, **options) as client, pytest.raises(error, match=message) as raised:
        client.system_one(**{"state": "text", "questions": QUESTIONS} | call)
    assert raised.value.request_id


def test_the_official_client_sees_a_wrong_path_a_timeout_and_a_full_queue(served):
    with (
        sdk.TypeSafeClient(base_url=f"{served.url}/v2", api_key=KEY) as client,
        pytest.raises(sdk.TypeSafeNotFoundError),
    ):
        client.models.list()
    os.kill(worker := served.worker_pid(), signal.SIGSTOP)
    with official(served) as client, connected(served.endpoint) as dealer, connected(served.endpoint) as other:
        with pytest.raises(sdk.TypeSafeAPITimeoutError):
            client.system_one(state="text", questions=QUESTIONS, timeout=0.1)
        eventually(lambda: served.metric("duoscore_queue_requests") == 0)
        for _ in range(65):
            dealer.send(line())
        assert receive(dealer)["code"] == "overloaded"
        # A lone caller leaves the last place to another.
        other.send(line())
        eventually(lambda: served.metric("duoscore_queue_requests") == 64)
        with pytest.raises(sdk.TypeSafeRateLimitError) as raised:
            client.system_one(state="text", questions=QUESTIONS)
    os.kill(worker, signal.SIGCONT)
    assert raised.value.retry_after_ms == 1000
    eventually(lambda: served.metric("duoscore_queue_requests") == 0)


def test_a_soak_with_kills_and_freezes_gives_each_request_one_right_reply(served):
    """The last test here, since it ends the service. DUOSCORE_SOAK=full runs the long form."""

    def fields(number):
        # The question's id ties a reply to its request, and the state to its answer.
        return {"state": f"{number % 16} " * (1 + number % 16), "questions": {f"q{number}": QUESTIONS["urgent"]}}

    expected = [served.post(**fields(number)).json()["answers"][f"q{number}"]["noul"] for number in range(16)]
    assert len({round(noul, 4) for noul in expected}) > 8
    outcomes, pids, memory = [], set(), []

    def record(number, answers, failure):
        right = answers and abs(answers[f"q{number}"]["noul"] - expected[number % 16]) < 1e-5
        outcomes.append((number, "right" if right else failure or "wrong"))

    def over_zmq(numbers):
        with connected(served.endpoint) as dealer:
            for number in numbers:
                dealer.send(line(number, **fields(number)))
                reply = receive(dealer)
                assert reply["id"] == number
                record(number, reply.get("Duo", {}).get("answers"), reply.get("code"))
            dealer.send(b"ping")
            assert "worker" in receive(dealer), "a reply came twice"

    def over_http(numbers):
        with httpx.Client(base_url=served.url, headers=served.http.headers, timeout=PATIENCE_S, verify=False) as http:
            for number in numbers:
                while "not_ready" in (response := http.post("/v1/systemone", json=fields(number))).text:
                    time.sleep(0.5)
                record(number, response.json().get("answers"), response.json().get("detail", {}).get("error_type"))

    def through_client(numbers):
        with Client(served.endpoint) as duo:
            for number in numbers:
                try:
                    record(number, duo.score(**fields(number)).Duo.model_dump()["answers"], None)
                except DuoscoreError as error:
                    record(number, None, error.code)

    def reach(count):
        eventually(lambda: len(outcomes) >= count or any(c.done() and c.exception() for c in clients))

    harms = [signal.SIGKILL] * KILLS + [signal.SIGSTOP] * FREEZES
    random.Random(0).shuffle(harms)
    coordinator, restarts = psutil.Process(served.process.pid), served.metric("duoscore_worker_restarts_total")
    with ThreadPoolExecutor(CLIENTS) as pool:
        ways = [over_zmq, over_http, through_client, over_http]
        clients = [pool.submit(ways[n % 4], range(n, REQUESTS, CLIENTS)) for n in range(CLIENTS)]
        for turn, harm in enumerate(harms, 1):
            # The last part runs undisturbed, so that one worker lives long enough to show a leak.
            reach(turn * 0.7 * REQUESTS / len(harms))
            pids.add(pid := eventually(served.worker_pid))
            memory.append(coordinator.memory_info().rss / 2**20)
            os.kill(pid, harm)
            eventually(lambda pid=pid: served.worker_pid() not in (None, pid))
        pids.add(pid := served.worker_pid())
        reach(0.8 * REQUESTS)
        worker_memory = [psutil.Process(pid).memory_info().rss / 2**20]
        for client in clients:
            client.result()
    memory.append(coordinator.memory_info().rss / 2**20)
    worker_memory.append(psutil.Process(pid).memory_info().rss / 2**20)
    tally = Counter(outcome for _, outcome in outcomes)
    print(json.dumps({"outcomes": tally, "coordinator_mib": memory, "last_worker_mib": worker_memory}))

    assert sorted(number for number, _ in outcomes) == list(range(REQUESTS))
    # A harm that lands on a second try costs that one request.
    assert set(tally) <= {"right", "worker_lost"} and tally["worker_lost"] <= len(harms)
    assert served.metric("duoscore_worker_restarts_total") == restarts + len(harms)
    assert memory[-1] - memory[0] < 8 and worker_memory[1] - worker_memory[0] < 32
    served.process.terminate()
    assert served.process.wait(PATIENCE_S) == 0
    assert all(map(is_gone, pids))
    assert not [path for path in served.folder.rglob("*") if path.is_socket() or path.name.startswith("duoscore-")]
    assert "Traceback" not in (served.folder / "log").read_text()
