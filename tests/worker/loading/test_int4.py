"""The int4 scheme: rounding at load, and GPTQ checkpoints."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from duoscore.patches.linear import Int4Linear, dense
from duoscore.protocol.errors import StartupError
from duoscore.worker.loading import model as models
from duoscore.worker.loading.checkpoint import Checkpoint
from duoscore.worker.loading.schemes import SCHEMES
from duoscore.worker.startup import checks
from edits import GPTQ, edit, edit_tensors, pack_randomly
from harness import REQUEST, Worker, shares
from safetensors.torch import load_file, save_file

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# Written by GPTQModel; see `make.py` there.
PUBLISHED = Path(__file__).parent / "gptq"


def load(folder, scheme="int4", stock=False):
    model = models.load(Checkpoint.open(str(folder)), SCHEMES[scheme], DEVICE, readout=None, stock=stock)
    checks.check_weights(model, SCHEMES[scheme])
    return model


def weights_of(layer):
    whole = torch.cat([dense(piece).float() for piece in layer.pieces]) if hasattr(layer, "pieces") else layer.weight
    return [whole[part].cpu() for part in layer.parts]


def assert_gives_the_tools_weights(folder, scheme="int4"):
    (layer,) = load(folder, scheme).layers
    linears = layer.mixer.qkv, layer.mixer.out, layer.mlp.gate_up, layer.mlp.down
    weights = [weight.half() + 0 for linear in linears for weight in weights_of(linear)]
    digests = json.loads((folder / "digests.json").read_text())
    for name, weight in zip(("q", "k", "v", "o", "gate", "up", "down"), weights, strict=True):
        assert hashlib.sha256(weight.numpy().tobytes()).hexdigest() == digests[f"{name}_proj"], name
    return linears


@pytest.fixture
def published(tmp_path):
    return lambda name: Path(shutil.copytree(PUBLISHED / name, tmp_path / name))


@pytest.mark.parametrize("name", ["symmetric", "symmetric-ordered", "asymmetric-v2", "asymmetric-ordered"])
def test_a_checkpoint_packed_by_gptqmodel_gives_its_dequantized_weights_bit_for_bit(name):
    assert_gives_the_tools_weights(PUBLISHED / name, "fp32")
    qkv, *_ = assert_gives_the_tools_weights(PUBLISHED / name)
    (piece,) = qkv.pieces
    assert (piece.order is not None) == name.endswith("ordered")


def test_autogptqs_files_are_read_without_g_idx_or_a_word_in_config_json(published):
    folder = published("symmetric")
    edit(folder, quantization_config=None)
    edit_tensors(folder, lambda tensors: [tensors.pop(name) for name in list(tensors) if "g_idx" in name])
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-128g.safetensors")
    (folder / "quantize_config.json").write_text('{"bits": 4, "group_size": 128, "model_file_base_name": null}')
    assert_gives_the_tools_weights(folder)


def test_a_format_that_only_quantize_config_json_states_is_heeded(published):
    folder = published("asymmetric-v2")
    edit(folder, quantization_config=GPTQ)
    (folder / "quantize_config.json").write_text('{"checkpoint_format": "gptq_v2"}')
    assert_gives_the_tools_weights(folder)


def test_a_partly_quantized_checkpoint_runs_as_int4_and_answers_like_its_dequantized_twin(checkpoints, tmp_path):
    torch.manual_seed(0)
    folder, twin = (Path(shutil.copytree(checkpoints("qwen3_5"), tmp_path / name)) for name in ("gptq", "twin"))
    tensors, plain = load_file(folder / "model.safetensors"), load_file(twin / "model.safetensors")
    tensors["lm_head.weight"] = torch.empty(49152, 192)
    for name in [name for name in tensors if "_proj" in name or "lm_head" in name]:
        if "k_proj" not in name and "2.mlp" not in name:
            plain[name] = pack_randomly(tensors, name.removesuffix(".weight"))
    save_file(tensors, folder / "model.safetensors")
    save_file(plain, twin / "model.safetensors")
    edit(folder, quantization_config=GPTQ)
    with Worker(twin, target_format="chat", scheme="fp32") as worker:
        expected = shares(worker.score(REQUEST)["K"])
    with Worker(folder, target_format="chat", scheme="fp32") as worker:
        assert shares(worker.score(REQUEST)["K"]) == pytest.approx(expected, abs=1e-5)
    with Worker(folder, target_format="chat", scheme=None) as worker:
        assert worker.ready.k.scheme == "int4"
        assert shares(worker.score(REQUEST)["K"]) == pytest.approx(expected, abs=0.03)
        layers = worker.service.runners[0].model.layers
        assert [type(piece).__name__ for piece in layers[1].mixer.qkv.pieces] == ["Packed", "Tensor", "Packed"]
        assert [piece.dtype for piece in layers[2].mlp.gate_up.pieces] == [torch.bfloat16]


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"bits": 8}, "have 8 bits"),
        ({"group_size": 256}, "have groups of 256"),
        ({"checkpoint_format": "marlin"}, "in the marlin format"),
        ({"is_marlin_format": True}, "in the marlin format"),
        ({"format": "bitblas"}, "in the bitblas format"),
        ({"pack_dtype": "int16"}, "packed in int16"),
        ({"rotation": "hadamard"}, "rotated"),
        ({"adapter": {"name": "lora"}}, "an adapter"),
        ({"quant_method": "hqq"}, "quantized with hqq"),
    ],
)
def test_a_variant_that_is_not_read_is_refused_with_the_reason(published, fields, reason):
    folder = published("symmetric")
    edit(folder, quantization_config=GPTQ | fields)
    with pytest.raises((ValueError, StartupError), match=reason):
        load(folder)


@pytest.mark.parametrize(
    ("part", "change", "reason"),
    [
        ("qweight", lambda tensor: tensor.repeat(2, 1), "weight is 64 x 320 with 64 x 2 scales; only 4 bits"),
        ("scales", lambda tensor: tensor.repeat(2, 1), "qzeros has the shape"),
        ("qzeros", torch.Tensor.long, "qzeros is stored in torch.int64"),
        ("g_idx", torch.zeros_like, "weight does not put 128 inputs in each group"),
    ],
)
def test_a_module_that_differs_from_the_stated_variant_is_named(published, part, change, reason):
    folder, name = published("symmetric"), f"model.layers.0.mlp.up_proj.{part}"
    edit_tensors(folder, lambda tensors: tensors.update({name: change(tensors[name])}))
    with pytest.raises(ValueError, match=f"layers.0.mlp.up_proj.{reason}"):
        load(folder)


def test_experts_in_activation_order_default_to_another_scheme_and_refuse_int4(checkpoints, tmp_path):
    folder = Path(shutil.copytree(checkpoints("qwen3_moe"), tmp_path / "gptq"))
    modules = [name.removesuffix(".weight") for name in load_file(folder / "model.safetensors") if "experts" in name]
    edit_tensors(folder, lambda tensors: [pack_randomly(tensors, module) for module in modules])
    edit(folder, quantization_config=GPTQ | {"desc_act": True})
    assert Checkpoint.open(str(folder)).scheme is None
    load(folder, "bf16")
    with pytest.raises(ValueError, match=r"experts have an activation order .* name --scheme fp8"):
        load(folder)


def test_rounding_errs_by_half_a_step_of_each_group_and_stays_packed():
    torch.manual_seed(0)
    sizes = torch.tensor([1e-3, 0, 1, 30, 1]).repeat_interleave(128)[:576]
    weights = [torch.randn(2100, 576) * sizes, torch.rand(70, 576) * sizes]
    layer = Int4Linear([weight.to(DEVICE) for weight in weights], 576, [2100, 70], None, DEVICE)
    # A CPU holds the weight a second time, with its outputs padded to sixteens, for GEMMs of a few rows.
    assert sum(tensor.nbytes for tensor in layer.tensors()) == (2170 + 2176 * (DEVICE.type == "cpu")) * 5 * (64 + 4)
    x = torch.randn(17, layer.inputs, device=DEVICE).bfloat16()
    few, many = layer.matmul(x[:3]).float(), layer.matmul(x)[:3].float()
    assert ((few - many).norm(dim=1) / many.norm(dim=1)).max() < 0.006
    for rounded, weight in zip(weights_of(layer), weights, strict=True):
        for result, group in zip(rounded.split(128, 1), weight.split(128, 1), strict=True):
            step = (group.amax(1) - group.amin(1).clamp(max=0)) / 15
            assert ((result - group).abs().amax(1) <= 0.57 * step).all()


@pytest.mark.parametrize("name", ["llama3", "gpt2"])
def test_an_unquantized_checkpoint_is_rounded_at_load_on_either_backend(checkpoints, name):
    answers = []
    for scheme in ("fp32", "int4"):
        with Worker(checkpoints(name), target_format="chat", scheme=scheme) as worker:
            answers.append(shares(worker.score(REQUEST)["K"]))
            assert ("torch.uint8" in worker.ready.k.dtypes) == (scheme == "int4")
            assert "state_once" in worker.ready.patches
    assert answers[1] == pytest.approx(answers[0], abs=0.25)
