"""What is downloaded for a hub name, by the hub's own client from a mock hub."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from duoscore.coordinator.supervision.isolation import fetch_models
from duoscore.protocol.checkpoints.digests import fingerprint, sampled
from duoscore.protocol.checkpoints.families import detect
from duoscore.protocol.checkpoints.folder import Contents, locate
from duoscore.protocol.errors import StartupError
from duoscore.protocol.settings import Settings
from duoscore.worker.fit import app as fit
from harness import REQUEST, Worker, shares
from huggingface_hub import constants, hf_hub_download, snapshot_download
from mock_hub import serving_hub
from services import run
from typer.testing import CliRunner

NAME = "acme/model"
MODEL = {"config.json": {"model_type": "llama"}, "tokenizer.json": {}, "model.safetensors": b"weights"}
SHARDS = {"model-00001-of-00002.safetensors": b"first", "model-00002-of-00002.safetensors": b"second"}
SHARDED = {"config.json": {}, "model.safetensors.index.json": {"weight_map": dict(enumerate(SHARDS))}} | SHARDS


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Takes the real hub's place, with an empty cache, in this process and in those that it starts."""
    with serving_hub() as hub:
        cache, files = str(tmp_path / "cache"), hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in dict(HF_ENDPOINT=hub.url, HF_HUB_CACHE=cache, HF_HUB_DISABLE_IMPLICIT_TOKEN="1").items():
            monkeypatch.setenv(name, value)
        for name, value in dict(ENDPOINT=hub.url, HF_HUB_CACHE=cache, HUGGINGFACE_CO_URL_TEMPLATE=files).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield hub


@pytest.fixture(scope="module")
def llama(checkpoints):
    """Made before the mock takes the hub's place, since it needs a real tokenizer."""
    return checkpoints("llama")


def fetch(target, **options):
    fetch_models(Settings.of(target=target, **options))


def under(folder, files):
    return {f"{folder}/{path}": data for path, data in files.items()}


def test_a_subfolder_at_a_revision_is_scored_after_transformers_has_cached_its_tokenizer(hub, llama):
    files = {path.name: path.read_bytes() for path in Path(llama).iterdir()}
    hub.publish(NAME, under("small", files) | under("large", MODEL), "v1")
    code = f"import transformers as t; t.AutoTokenizer.from_pretrained('{NAME}', subfolder='small', revision='v1')"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert "small/tokenizer.json" in hub.downloads and "small/model.safetensors" not in hub.downloads

    done = run("score", "-", "--target", f"{NAME}/small@v1", "--device", "cpu", input=json.dumps(REQUEST).encode())
    assert done.returncode == 0, done.stderr
    with Worker(llama) as worker:
        assert shares(json.loads(done.stdout)["K"]) == pytest.approx(shares(worker.score(REQUEST)["K"]), abs=1e-5)
    assert sorted(hub.downloads) == sorted(under("small", files))
    assert fingerprint(f"{NAME}/small@v1") == fingerprint(llama)


def test_fit_downloads_no_weights(hub, llama):
    hub.publish(NAME, {path.name: path.read_bytes() for path in Path(llama).iterdir()})
    done = CliRunner().invoke(fit, ["--target", NAME, "--scheme", "bf16", "--memory-limit", "1GiB"])
    assert done.exit_code == 0 and "whole context" in done.stdout, done.output
    assert "config.json" in hub.downloads and not [name for name in hub.downloads if "safetensors" in name]


def test_a_cache_that_another_library_filled_is_completed_at_its_own_commit(hub):
    hub.publish(NAME, MODEL | {"temperatures.json": {"score": 2}})
    for file in MODEL:
        hf_hub_download(NAME, file)
    hub.publish(NAME, MODEL | {"model.safetensors": b"newer"})
    folder = locate(NAME)
    assert (folder / "temperatures.json").exists() and (folder / "model.safetensors").read_bytes() == b"weights"
    hub.requests.clear()
    assert (locate(NAME), hub.requests) == (folder, [])


def test_a_second_subfolder_comes_from_the_commit_of_the_first(hub, monkeypatch):
    hub.publish(NAME, under("k", MODEL) | under("u", MODEL))
    fetch(f"{NAME}/k")
    hub.publish(NAME, under("k", SHARDED) | under("u", SHARDED))
    fetch(f"{NAME}/k", scorer=f"{NAME}/u")
    monkeypatch.setenv("DUO_ISOLATED", "1")
    assert [(locate(f"{NAME}/{part}") / "model.safetensors").read_bytes() for part in "ku"] == [b"weights"] * 2


def test_without_the_hub_a_cache_is_used_if_it_has_the_weights(hub, monkeypatch):
    hub.publish(NAME, MODEL)
    folder = Path(hf_hub_download(NAME, "config.json")).parent
    monkeypatch.setenv("DUO_ISOLATED", "1")
    with pytest.raises(StartupError, match=r"model\.safetensors is missing from the hub cache"):
        locate(NAME)
    hf_hub_download(NAME, "model.safetensors")
    hub.requests.clear()
    assert (locate(NAME), hub.requests) == (folder, [])
    monkeypatch.delenv("DUO_ISOLATED")
    hub.repositories.clear()
    assert locate(NAME) == folder


def test_a_cache_filled_by_commit_is_named_by_that_commit(hub, monkeypatch):
    commit = hub.publish(NAME, under("part", MODEL))
    folder = Path(snapshot_download(NAME, revision=commit), "part")
    monkeypatch.setenv("DUO_ISOLATED", "1")
    assert locate(f"{NAME}/part@{commit}") == folder
    with pytest.raises(StartupError, match=f"DUO_ISOLATED=1 .* name {NAME}/part@{commit}$"):
        locate(f"{NAME}/part")


def test_a_revision_may_hold_slashes_and_the_name_still_tells_the_family(hub):
    hub.publish("acme/KnowLine", under("4b", MODEL), "refs/pr/1")
    hub.publish("decisionmodels/REAX-1.3", under("part-g", MODEL))
    hub.publish("knowline/other", MODEL)
    names = ["acme/KnowLine/4b@refs/pr/1", "decisionmodels/REAX-1.3/part-g", "knowline/other"]
    assert [detect(Contents.of(name), overridden=False) for name in names] == ["knowline", "knowline", None]


@pytest.mark.parametrize(
    ("read", "unread"),
    [
        (SHARDED, ["consolidated.safetensors", "original/params.json", "modeling.py", "training_args.bin"]),
        (MODEL, ["model.fp16.safetensors", "pytorch_model.bin", "vocab.txt", "onnx/model.safetensors"]),
        (MODEL | {"decision_config.json": {"prompt": "d3"}, "readout.safetensors": b"rows"}, []),
        ({"config.json": {}, "vocab.txt": b"[UNK]", "model.safetensors": b"weights"}, ["notes.txt"]),
    ],
)
def test_only_what_is_read_is_downloaded(hub, read, unread):
    hub.publish(NAME, read | dict.fromkeys(unread, b"unread"))
    fetch(NAME)
    assert sorted(hub.downloads) == sorted(read)


def test_the_folders_of_sentence_transformers_modules_are_downloaded(hub):
    modules = [{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}, {"path": "3_Normalize"}]
    small = {"modules.json": modules, "1_Pooling/config.json": {"a": 1}, "2_Dense/config.json": {"b": 2}}
    hub.publish(NAME, MODEL | small | dict.fromkeys(["2_Dense/model.safetensors", "onnx/config.json"], b"dense"))
    contents = Contents.of(NAME)
    assert set(hub.downloads) == {"config.json", "tokenizer.json", *small}
    contents.need_weights()
    assert set(hub.downloads) == {*MODEL, *small, "2_Dense/model.safetensors"}


def test_a_folder_has_the_title_of_its_hub_model_however_it_is_named(hub, monkeypatch):
    hub.publish("acme/KnowLine", MODEL | under("4b", MODEL))
    for name, title in (("acme/KnowLine", "knowline"), ("acme/KnowLine/4b", "knowline/4b")):
        monkeypatch.chdir(folder := locate(name))
        assert {Contents.of(each).title for each in (name, str(folder), ".")} == {title}


def test_a_fingerprint_that_covers_a_consolidated_copy_still_matches(hub, tmp_path):
    weights = SHARDS | {"consolidated.safetensors": b"both"}
    for name, data in weights.items():
        (tmp_path / name).write_bytes(data)
    fitted = sampled(tmp_path / name for name in weights)
    assert fingerprint(str(tmp_path)) == fitted
    calibration = {"version": 1, "K": {"name": NAME, "fingerprint": fitted, "temperatures": {}}}
    (tmp_path / "calibration.json").write_text(json.dumps(calibration))
    hub.publish(NAME, SHARDED | weights)
    fetch(NAME, calibration=tmp_path / "calibration.json")
    assert fingerprint(NAME) == fitted


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"rl_agent_config.json": {}}, "is a Laya model"),
        ({"joint_config.json": {"version": 3}}, "is a pplx-decider of another protocol"),
        ({"adapter_config.json": {"peft_type": "IA3"}}, "peft_type IA3"),
        ({"config.json": {"quantization_config": {"quant_method": "hqq"}}}, "quantized with hqq"),
        ({"hf_quant_config.json": {"quantization": {"quant_algo": "W4A8_AWQ"}}}, "ModelOpt's W4A8_AWQ"),
        ({"value_head.bin": b"pickle"}, r"nothing would read value_head\.bin"),
    ],
)
def test_a_refusal_comes_before_either_models_weights(hub, files, cause):
    hub.publish(NAME, MODEL)
    hub.publish("acme/second", MODEL | files)
    with pytest.raises(StartupError, match=f"acme/second .*{cause}"):
        fetch(NAME, scorer="acme/second")
    with pytest.raises(StartupError, match=f"acme/second .*{cause}"):
        Worker("acme/second")
    assert all(file.endswith(".json") for file in hub.downloads)


def test_an_unsloth_adapter_names_the_unquantized_base_before_any_weights_are_downloaded(hub):
    quantized = {"config.json": {"quantization_config": {"quant_method": "bitsandbytes"}}}
    hub.publish("unsloth/Qwen3-4B-unsloth-bnb-4bit", MODEL | quantized)
    adapter = {"peft_type": "LORA", "base_model_name_or_path": "unsloth/Qwen3-4B-unsloth-bnb-4bit"}
    hub.publish(NAME, {"adapter_config.json": adapter, "adapter_model.safetensors": b"factors"})
    with pytest.raises(StartupError, match=f"--target unsloth/Qwen3-4B --target-adapter {NAME}$"):
        fetch(NAME)
    assert all(file.endswith(".json") for file in hub.downloads)


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("acme/gated", "is gated; ask for access at http.*/acme/gated, then log in with `hf auth login`"),
        ("acme/modle", "the hub shows no model acme/modle; check the spelling or, if the model is private, log in"),
        ("my model", "is not a folder, and the hub shows no model"),
        (f"{NAME}@v9", "has no revision v9"),
        (f"{NAME}/part-x", "has no folder part-x/"),
        (f"{NAME}@main", f"has no config.json; name {NAME}/part-g@main or {NAME}/part-q@main"),
        ("acme/pickled", "model.safetensors is missing, and only safetensors are read"),
    ],
)
def test_a_name_that_cannot_be_fetched_says_what_to_do(hub, name, advice):
    hub.publish(NAME, under("part-g", MODEL) | under("part-q", MODEL))
    hub.publish("acme/gated", MODEL)
    hub.publish("acme/pickled", {"config.json": {}, "pytorch_model.bin": b"pickle"})
    hub.gated.add("acme/gated")
    with pytest.raises(StartupError, match=advice):
        fetch(name)
