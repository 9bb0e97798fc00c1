"""Schemes, stored FP8, random shapes, start-up checks and start-up errors."""

import json
import os
import shutil
import subprocess
import sys
from copy import copy as shallow_copy
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch
from duoscore.patches import attention, ops, quantized, scaled
from duoscore.patches.experts import experts_reference
from duoscore.protocol.errors import StartupError
from duoscore.worker.loading import shapes
from duoscore.worker.loading.checkpoint import Checkpoint
from duoscore.worker.loading.model import build
from duoscore.worker.loading.schemes import SCHEMES
from duoscore.worker.models.qwen3_5 import DeltaNet
from harness import REQUEST, Worker, shares
from safetensors.torch import load_file, save_file

WEIGHTS = {
    "bf16": torch.bfloat16,
    "fp8": quantized.FP8,
    "fp8-64": quantized.FP8,
    "fp8-row": quantized.FP8,
    "int8": torch.int8,
    "int8-block": torch.int8,
}


@pytest.fixture
def copy(checkpoints, tmp_path):
    return lambda name: Path(shutil.copytree(checkpoints(name), tmp_path / "copy"))


def edit(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.parametrize("name", ["llama3", "qwen3_5", "gpt2"])
def test_each_scheme_converts_the_linear_layers_and_stays_near_fp32(checkpoints, name):
    with Worker(checkpoints(name), target_format="chat") as worker:
        exact = shares(worker.score(REQUEST)["K"])
    for scheme, dtype in WEIGHTS.items():
        with Worker(checkpoints(name), target_format="chat", scheme=scheme) as worker:
            parts = list(worker.service.runners[0].model.parts())
            assert str(dtype) in worker.ready.k.dtypes
            assert all(part.inputs.gates.dtype == torch.bfloat16 for part in parts if isinstance(part, DeltaNet))
            assert "state_once" in worker.ready.patches
            drift = max(abs(share - exact[key]) for key, share in shares(worker.score(REQUEST)["K"]).items())
            assert 0 < drift < (0.03 if scheme == "bf16" else 0.2), scheme


@pytest.mark.parametrize(
    ("name", "scheme", "error"),
    [("qwen3_5_moe", "fp8", 0.1), ("gemma4_moe", "int8-block", 0.025), ("granitemoe", "int4", 0.2)],
)
def test_experts_are_quantized_and_their_router_is_not(checkpoints, name, scheme, error):
    """Both get the same logits, since a random router's choice turns on the last bits of its input."""
    plain = build(Checkpoint.open(checkpoints(name)), SCHEMES["fp32"], torch.device("cpu"), None).layers[0].mlp
    with Worker(checkpoints(name), target_format="chat", scheme=scheme) as worker:
        block = worker.service.runners[0].model.layers[0].mlp
        assert (block.experts.down.weight.dtype, block.router.dtype) == (SCHEMES[scheme].weights, torch.bfloat16)
        assert "state_once" in worker.ready.patches and not worker.ready.k.unquantized_experts
    torch.manual_seed(0)
    x, logits = torch.randn(40, 192), torch.randn(40, 6)
    result = experts_reference(x.bfloat16(), logits, block.experts)
    expected = experts_reference(x, logits, plain.experts)
    assert 0 < (result - expected).norm() / expected.norm() < error
    # A row that went through a wrong expert would err by about 1.
    assert ((result - expected).norm(dim=1) / expected.norm(dim=1)).max() < 1.5 * error


@pytest.mark.parametrize("vnni", [False, True])
@pytest.mark.parametrize("tokens", [3, 300])
def test_int8_blocks_multiply_exactly_and_no_row_changes_another(monkeypatch, tokens, vnni):
    monkeypatch.setattr(torch.cpu, "_is_vnni_supported", lambda: vnni)
    torch.manual_seed(0)
    weights, x = [torch.randn(2100, 200), 1e-4 * torch.randn(70, 200)], torch.randn(tokens, 200).bfloat16()
    x[1] *= 1e4
    layer = scaled.Int8BlockLinear(weights, 200, [2100, 70], None, torch.device("cpu"))
    rows = quantized.quantize_reference(x, 128, torch.int8).dequantized()
    for result, part, weight in zip(layer(x), layer.parts, weights, strict=True):
        for expected, tolerance in ((rows @ layer.dequantized()[part].T, 0.003), (x.float() @ weight.T, 0.015)):
            assert ((result - expected).norm(dim=1) / expected.norm(dim=1)).max() < tolerance
    assert torch.equal(layer.matmul(x[:3])[0], layer.matmul(x[:1])[0])


@pytest.mark.parametrize("block", [128, 64, None])
def test_fp8_rounds_each_block_by_its_own_peak_at_any_width(block):
    torch.manual_seed(0)
    weights, x = [torch.randn(200, 576), 1e-4 * torch.randn(70, 576)], torch.randn(3, 576).bfloat16()
    x[1] *= 1e4
    layer = scaled.Fp8Linear(weights, 576, [200, 70], None, torch.device("cpu"), block)
    for result, weight in zip(layer(x), weights, strict=True):
        expected = x.float() @ weight.T
        assert 0.02 < ((result - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.05


def test_a_checkpoint_stored_as_fp8_blocks_keeps_its_bits(copy):
    folder = copy("llama")
    tensors, expected = load_file(folder / "model.safetensors"), {}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        weight = tensors[name]
        scales = torch.rand(-(-len(weight) // 128), -(-weight.shape[1] // 128)) / 100 + 0.002
        spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(weight), : weight.shape[1]]
        tensors[name], tensors[f"{name}_scale_inv"] = (weight / spread).to(quantized.FP8), scales
        expected[name] = tensors[name].float() * spread
    save_file(tensors, folder / "model.safetensors")
    edit(folder / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    for scheme in ("fp8", "fp32"):
        with Worker(folder, scheme=scheme) as worker:
            layer = worker.service.runners[0].model.layers[1].mlp.gate_up
            held = layer.dequantized() if scheme == "fp8" else layer.weight
            assert torch.equal(held[layer.parts[1], :192], expected["model.layers.1.mlp.up_proj.weight"])
            worker.score(REQUEST)


def test_a_random_shape_says_so_and_as_d3_is_bidirectional_with_the_header(monkeypatch):
    monkeypatch.setitem(shapes.SHAPES, "tiny", tiny.QWEN3_5 | {"model_type": "qwen3_5_text"})
    for options, header, shared in (
        ({}, True, True),
        (dict(d3_layout="plain", d3_attention="noncausal_full_attention"), False, False),
    ):
        with Worker("random:tiny", tokenizer=tiny.SMOL, target_format="d3", **options) as worker:
            text = worker.score(REQUEST, _kind="explain")["K"]["prompts"]["late"]["text"]
            assert worker.ready.k.random_weights
            assert ("Questions in this request" in text) == header
            assert worker.score(REQUEST)["optimization"]["k_route"]["state_once"] == shared


def test_a_wrong_fast_version_is_reported_and_never_used(checkpoints, monkeypatch):
    with Worker(checkpoints("llama")) as worker:
        expected = shares(worker.score(REQUEST)["K"])
    wrong = ops.Patch("attention", portable=lambda *arguments: 1.01 * attention.attention_sdpa(*arguments))
    monkeypatch.setitem(ops.PATCHES, "fast_attention", wrong)
    with Worker(checkpoints("llama")) as worker:
        reply = worker.score(REQUEST)
        assert "differs from its reference" in worker.ready.k.skipped_patches["fast_attention"]
        assert "fast_attention" not in reply["optimization"]["patches"]
        assert shares(reply["K"]) == pytest.approx(expected, abs=1e-5)


def test_a_model_whose_shared_pass_is_wrong_runs_each_prompt_whole(checkpoints, monkeypatch):
    monkeypatch.setattr(
        "duoscore.worker.models.stock.copy", SimpleNamespace(copy=shallow_copy, deepcopy=lambda cache: cache)
    )
    with Worker(checkpoints("gpt2")) as worker:
        assert "differs from an unshared one" in worker.ready.k.skipped_patches["state_once"]
        assert not worker.score(REQUEST)["optimization"]["k_route"]["state_once"]


def drop_tensor(folder):
    tensors = load_file(folder / "model.safetensors")
    save_file(
        {name: tensor for name, tensor in tensors.items() if "1.mlp.up" not in name}, folder / "model.safetensors"
    )


BROKEN = [
    ("llama", lambda folder: shutil.rmtree(folder), "is not a folder"),
    ("llama", lambda folder: (folder / "config.json").unlink(), "has no config.json"),
    ("llama", lambda folder: (folder / "config.json").write_text("{"), "not a valid JSON"),
    ("llama", lambda folder: (folder / "model.safetensors").unlink(), "model.safetensors is missing"),
    ("llama", lambda folder: os.truncate(folder / "model.safetensors", 5000), "model.safetensors is damaged"),
    ("llama", lambda folder: (folder / "tokenizer.json").unlink(), "its tokenizer files are missing; save them"),
    ("llama", drop_tensor, "layers.1.mlp.up_proj.weight is missing"),
    ("dynamic_rope", drop_tensor, "layers.1.mlp.up_proj.weight is missing"),
    ("llama", lambda folder: edit(folder / "config.json", intermediate_size=64), "where config.json means"),
    ("llama", lambda folder: edit(folder / "config.json", quantization_config={"quant_method": "hqq"}), "with hqq"),
    (
        "llama",
        lambda folder: edit(folder / "config.json", quantization_config={"quant_method": "gptq", "bits": 8}),
        "its weights have 8 bits",
    ),
    ("llama", lambda folder: (folder / "temperatures.json").write_text('{"score": 0}'), "temperatures.json: score"),
    (
        "llama",
        lambda folder: edit(folder / "config.json", num_hidden_layers=1),
        "the tensor model.layers.1.",
    ),
    ("d3:causal", lambda folder: (folder / "decision_config.json").unlink(), "needs the d3 or pplx format"),
    ("d3:causal", lambda folder: (folder / "readout.safetensors").unlink(), "readout.safetensors is missing"),
    ("d3:causal", lambda folder: edit(folder / "decision_config.json", pooling="mean"), "pooling"),
    (
        "d3:causal",
        lambda folder: edit(folder / "decision_config.json", codes=["A", "B"], token_ids=[1, 2]),
        "token_ids",
    ),
]


@pytest.mark.parametrize(("name", "damage", "cause"), BROKEN, ids=[cause for _, _, cause in BROKEN])
def test_a_broken_checkpoint_is_named_in_one_sentence(copy, name, damage, cause):
    folder = copy(name)
    damage(folder)
    with pytest.raises(StartupError, match=cause) as caught:
        Worker(folder)
    assert str(folder) in str(caught.value)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("option", "cause"), [("--device=cuda:99", "there is no cuda:99"), ("--scheme=fp4", "--scheme: 'fp4' is not")]
)
def test_a_bad_option_ends_the_process_with_one_sentence(checkpoints, option, cause):
    command = [sys.executable, "-m", "duoscore.worker", "--target", checkpoints("llama"), option]
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
    assert cause in done.stderr


def test_a_card_without_fp8_units_refuses_fp8(monkeypatch):
    from duoscore.worker.loading import schemes

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "A100")
    assert schemes.choose(None, torch.device("cuda")).name == "bf16"
    with pytest.raises(StartupError, match="A100 has no FP8 units; use --scheme bf16"):
        schemes.choose("fp8-64", torch.device("cuda"))
