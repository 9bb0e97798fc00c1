"""The worker in the place of REAX's own."""

import json

import pytest
import torch
from duoscore.protocol.cli.options import as_arguments
from duoscore.protocol.errors import StartupError, WorkerLost
from duoscore.protocol.link.frames import refusal
from duoscore.protocol.settings import Settings
from harness import QUESTIONS, Worker, shares

# As its adapter sends one.
REQUEST = {"state": "Late.", "questions": QUESTIONS, "_kind": "concurrent", "_ubatch": 8, "_opt": "fastconv_longcache"}
LENIENT = {
    "a null state": {"state": None},
    "a numeric state": {"state": 4.5},
    "a noul with no instructions": {"questions": {"q": {"type": "noul"}}},
    "_ubatch as text": {"_ubatch": "8"},
    "_ubatch as a fraction": {"_ubatch": 8.5},
    "an unknown field": {"_trace": True},
    "an unknown kind": {"_kind": "both"},
    "an unknown preset": {"_opt": "newer"},
}


@pytest.fixture(scope="module")
def reax(checkpoints):
    with pytest.MonkeyPatch.context() as environment:
        environment.setenv("REAX_PART_G", checkpoints("llama"))
        environment.setenv("REAX_PART_Q", checkpoints("d3:causal"))
        with Worker(None, max_tokens=1000) as worker:
            yield worker


@pytest.fixture(scope="module")
def named(checkpoints, reax):
    """Its model is named by an option, although the variables are set."""
    with Worker(checkpoints("llama"), max_tokens=1000, target_format="chat") as worker:
        yield worker


def test_duo_has_the_name_that_its_server_demands_and_every_timing_is_a_number(reax, named):
    assert reax.score(REQUEST)["Duo"]["model"] == "reax13"
    assert named.score(REQUEST)["Duo"]["model"] != "reax13"
    assert reax.score(REQUEST, _kind="single_k")["timings_ms"]["U"] == 0
    assert reax.score(REQUEST, _kind="single_u")["timings_ms"]["K"] == 0
    assert named.score(REQUEST, _kind="single_k")["timings_ms"]["U"] is None


@pytest.mark.parametrize("fields", LENIENT.values(), ids=LENIENT)
def test_what_its_worker_accepts_is_answered_only_in_its_place(reax, named, fields):
    first, again = (reax.score(REQUEST | fields) for _ in range(2))
    assert shares(again["Duo"]) == pytest.approx(shares(first["Duo"]), abs=1e-5)
    assert named.ask(REQUEST | fields)["code"] == "invalid_request"


@pytest.mark.parametrize(
    ("state", "knowline", "d3"),
    [(None, "None", "(empty)"), (0, "0", "0"), (4.5, "4.5", "4.5"), (False, "False", "false")],
)
def test_a_scalar_state_is_written_as_each_format_writes_values(reax, state, knowline, d3):
    reply = reax.score({"state": state, "questions": {"q": {"type": "noul"}}, "_kind": "explain"})
    k, u = (reply[role]["prompts"]["q"]["text"] for role in "KU")
    assert f"user\n{knowline}<|im_end|>" in k
    assert "Question: Answer using the options below.\nOptions:\nA. Yes: yes\nB. No: no" in k
    assert f"State:\n{d3}\n\nQuestion:\nChoose the best matching option." in u


@pytest.mark.parametrize(
    "fields",
    [
        {"state": "word " * 1000},
        {"state": "word " * 100_000},
        {"_kind": "loglikelihood", "context": "a " * 990, "continuations": ["b " * 20]},
        {"_kind": "generate", "prompt": "a", "max_tokens": 1000},
    ],
    ids=["just over", "far over", "loglikelihood", "generate"],
)
def test_a_prompt_over_the_limit_always_has_the_phrase_that_its_adapter_looks_for(reax, named, fields):
    for worker in (reax, named):
        assert "maximum context length" in worker.ask(REQUEST | fields)["error"]


def test_memory_and_device_faults_have_torchs_names(reax, named, monkeypatch):
    def score(*_):
        raise torch.OutOfMemoryError

    for worker, memory, device in (
        (reax, "OutOfMemoryError", "AcceleratorError"),
        (named, "OutOfMemory", "WorkerLost"),
    ):
        monkeypatch.setattr(worker.service.runners[0].model, "score", score)
        reply = worker.ask(REQUEST, _cache=False)
        assert (reply["code"], reply["exception"]) == ("out_of_memory", memory)
        reply = json.loads(refusal(WorkerLost("a device fault"), b"{}", worker.service._settings))
        assert (reply["code"], reply["exception"]) == ("worker_lost", device)
    assert reax.ask({"state": "s"})["exception"] == "InvalidRequest"


def test_force_opt_replaces_every_requests_preset(checkpoints, monkeypatch):
    monkeypatch.setenv("DUO_FORCE_OPT", "reference")
    with Worker(checkpoints("llama")) as worker:
        for opt in ("fastconv_longcache", "fastconv_longcache", None, "unknown"):
            ran = worker.score(REQUEST, _opt=opt)["optimization"]
            assert (ran["name"], ran["patches"]) == ("reference", [])


def test_the_variable_reaches_a_supervised_worker_as_its_option(monkeypatch):
    monkeypatch.setenv("DUO_FORCE_OPT", "best")
    assert as_arguments(Settings.of(force_opt=None)) == ["--force-opt=best"]
    assert as_arguments(Settings.of(force_opt="plain")) == ["--force-opt=plain"]
    monkeypatch.setenv("DUO_FORCE_OPT", "fastest")
    with pytest.raises(StartupError, match="--force-opt: unknown preset 'fastest'; use one of"):
        Settings.of()
