import json
import stat

import pytest
from duoscore.coordinator import Client, Coordinator, WorkerLost
from services import QUESTIONS, connected, line, request, run, serving


@pytest.mark.parametrize("transport", ["pipes", "zmq"])
def test_the_worker_has_no_secrets_and_cannot_make_a_network_socket(stage, monkeypatch, transport):
    for name in ("HF_TOKEN", "DUO_API_KEY", "NVIDIA_API_KEY", "DATABASE_URL"):
        monkeypatch.setenv(name, "made-up secret")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    with Coordinator(stage.folder, transport=transport) as duo:
        found = [reply.Duo.model for reply in duo.score_many([request(do="environment"), request(do="socket")])]
    environment = json.loads(found[0])
    assert "made-up secret" not in environment.values()
    assert (environment["CUDA_VISIBLE_DEVICES"], environment["DUO_ISOLATED"], found[1]) == ("3", "1", "PermissionError")


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["serve", "--http", "0.0.0.0:0"], b"DUO_API_KEY"),
        (["serve", "--zmq", "tcp://*:*"], b"--curve-keys"),
        (["worker", "--bind", "tcp://0.0.0.0:*"], b"--curve-keys"),
        (["serve", "--http", "localhost"], b"HOST:PORT"),
        (["serve", "--zmq", "127.0.0.1:5555"], b"tcp://"),
        (["serve", "--zmq", "tcp://127.0.0.1:*", "--curve-keys", "absent"], b"duoscore keys"),
    ],
)
def test_an_open_or_wrong_address_is_refused_before_loading(stage, arguments, advice):
    done = run(*arguments, *stage.arguments)
    assert (done.returncode, stage.pids()) == (2, [])
    assert advice in done.stderr and len(done.stderr.splitlines()) == 1


def test_only_holders_of_the_keys_are_served(stage):
    keys, others = stage.folder / "keys", stage.folder / "others"
    assert [run("keys", folder).returncode for folder in (keys, others, keys)] == [0, 0, 1]
    assert stat.S_IMODE((keys / "server.key_secret").stat().st_mode) == 0o600
    (others / "server.key").write_bytes((keys / "server.key").read_bytes())
    with serving(*stage.arguments, "--curve-keys", keys, env={"DUO_API_KEY": "right"}) as served:
        with connected(served.endpoint) as keyless:
            keyless.send(line("keyless"))
            with pytest.raises(WorkerLost, match="CURVE"):
                Client(served.endpoint, curve_keys=others, timeout_s=0.5)
        with Client(served.endpoint, curve_keys=keys) as client:
            assert client.score("", QUESTIONS, id="zmq").status == "ok"
        for key in (b"", b"Bearer wrong", b"Bearer \xff", b"Basic right"):
            refused = served.http.post("/v1/systemone", content=line("wrong"), headers={"authorization": key})
            assert (refused.status_code, refused.json()["detail"]["error_type"]) == (401, "authentication_error")
        served.http.headers["authorization"] = "Bearer right"
        assert served.post("http").status_code == 200
        taken = run("serve", *stage.arguments, "--http", served.url)
        assert (taken.returncode, b"already in use" in taken.stderr) == (2, True)
    assert stage.started() == ["zmq", "http"]
