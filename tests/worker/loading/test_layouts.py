"""Quantized layouts: checkpoints that each format's own library wrote, against that library's dequantization."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from architectures import STATES, config_of, likelihoods, save
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    QuantizationScheme,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from duoscore.patches.int4 import Packed
from duoscore.patches.linear import Int4Linear, dense
from duoscore.protocol.errors import StartupError
from duoscore.protocol.settings import Settings
from duoscore.worker.loading import model as models
from duoscore.worker.loading.checkpoint import Checkpoint
from duoscore.worker.loading.schemes import SCHEMES
from duoscore.worker.sizing import MetaModel, SizingInput
from duoscore.worker.startup.checks import census
from edits import edit, edit_tensors
from harness import Oracle, Worker
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# Written by AutoAWQ and ModelOpt; see `make.py` there.
PUBLISHED = Path(__file__).parent / "published"
SMALL = tiny.BASE | dict(vocab_size=256, hidden_size=128, intermediate_size=256, num_hidden_layers=1, pad_token_id=0)
EXPERTS = SMALL | dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=128)
NAMES = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def load(folder, scheme, stock=False):
    return models.load(Checkpoint.open(str(folder)), SCHEMES[scheme], DEVICE, readout=None, stock=stock)


def weights_of(layer):
    whole = torch.cat([dense(piece).float() for piece in layer.pieces]) if hasattr(layer, "pieces") else layer.weight
    return [whole[part].cpu() for part in layer.parts]


def projections(model):
    """The first layer's weights as either backend holds them, in the order of NAMES."""
    if hasattr(model, "layers"):
        (layer,) = model.layers
        linears = layer.mixer.qkv, layer.mixer.out, layer.mlp.gate_up, layer.mlp.down
        return [weight for linear in linears for weight in weights_of(linear)]
    modules = [module for path, module in model.module.named_modules() if path.endswith("_proj")]
    return [
        weights_of(module.linear)[0] if hasattr(module, "linear") else module.weight.data.cpu() for module in modules
    ]


def is_packed(model):
    layers = [part for part in model.parts() if isinstance(part, Int4Linear)]
    return bool(layers) and all(isinstance(piece, Packed) for layer in layers for piece in layer.pieces)


def assert_gives_the_librarys_weights(folder, scheme, stock=False):
    model, digests = load(folder, scheme, stock), json.loads((folder / "digests.json").read_text())
    for name, weight in zip(NAMES, projections(model), strict=True):
        assert hashlib.sha256((weight.half() + 0).numpy().tobytes()).hexdigest() == digests[name], name
    assert is_packed(model) == (scheme == "int4")


@pytest.mark.parametrize("stock", [False, True])
@pytest.mark.parametrize(
    "name", ["awq-32", "awq-64", "modelopt-fp8", "modelopt-fp8-blocks", "modelopt-nvfp4", "../gptq/asymmetric-ordered"]
)
def test_awq_modelopt_and_gptq_give_their_librarys_weights_bit_for_bit(name, stock):
    own = Checkpoint.open(str(PUBLISHED / name)).scheme
    assert own == (None if "modelopt" in name else "int4")
    for scheme in {"fp32", own or "fp32"}:
        assert_gives_the_librarys_weights(PUBLISHED / name, scheme, stock)


@pytest.mark.parametrize("name", ["modelopt-fp8", "modelopt-nvfp4"])
def test_modelopts_settings_may_be_in_either_file(tmp_path, name):
    for without in ("config.json", "hf_quant_config.json"):
        folder = shutil.copytree(PUBLISHED / name, tmp_path / without)
        edit(folder, quantization_config=None) if without == "config.json" else (folder / without).unlink()
        assert_gives_the_librarys_weights(folder, "fp32")


def scheme_of(preset, targets=("Linear",), **weights):
    scheme = preset_name_to_scheme(preset, list(targets))
    arguments = type(scheme.weights)(**scheme.weights.model_dump(exclude_unset=True) | weights)
    return QuantizationScheme(**dict(scheme) | dict(weights=arguments))


@torch.no_grad()
def compress(folder, schemes, model_type="llama", options=SMALL, ignore=()):
    """Saves a model through compressed-tensors, and beside it, as `twin`, that library's decompression of it."""
    save(AutoConfig.for_model(model_type, **options), folder / "plain")
    model = AutoModelForCausalLM.from_pretrained(folder / "plain", dtype=torch.bfloat16)
    if model_type == "qwen3_moe":
        unstack(model.model.layers[0].mlp)
    groups = {f"group_{number}": scheme for number, scheme in enumerate(schemes)}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head", *ignore]))
    for module in (module for module in model.modules() if hasattr(module, "weight_scale")):
        low, high = module.weight.float().view(*module.weight_scale.shape, -1).aminmax(dim=-1)
        if (whole := getattr(module, "weight_global_scale", None)) is not None:
            whole.copy_(generate_gparam(low.min(), high.max()))
        scales, zeros = calculate_qparams(low, high, module.quantization_scheme.weights, whole)
        module.weight_scale.copy_(scales)
        if hasattr(module, "weight_zero_point"):
            module.weight_zero_point.copy_(zeros)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    for name in ("packed", "twin"):
        shutil.copytree(folder / "plain", folder / name)
        state = {key: tensor.clone() for key, tensor in model.state_dict().items() if key != "lm_head.weight"}
        kept = state if name == "packed" else {key: state[key] for key in state if key.endswith(".weight")}
        edit_tensors(folder / name, lambda tensors, kept=kept: (tensors.clear(), tensors.update(kept)))
        if name == "packed":
            compressor.update_config(folder / name)
            compressor.decompress_model(model)
    return folder / "packed", folder / "twin"


def unstack(block):
    """llm-compressor makes each expert an MLP of linear layers before it quantizes them."""
    stacks, block.experts = block.experts, torch.nn.ModuleList()
    for gate_up, down in zip(stacks.gate_up_proj, stacks.down_proj, strict=True):
        block.experts.append(expert := torch.nn.Module())
        for name, weight in zip(NAMES[4:], [*gate_up.chunk(2), down], strict=True):
            setattr(expert, name, linear := torch.nn.Linear(*weight.shape[::-1], bias=False))
            linear.weight.data = weight.clone()


COMPRESSED = {
    "W4A16": ([scheme_of("W4A16")], "int4"),
    "W4A16-32": ([scheme_of("W4A16", group_size=32)], "int4"),
    "W4A16-asymmetric-64": ([scheme_of("W4A16_ASYM", group_size=64)], "int4"),
    "W4A16-by-row": ([scheme_of("W4A16", strategy="channel", group_size=None)], "int4"),
    "W8A8": ([scheme_of("W8A8")], "int8-block"),
    "W8A16": ([scheme_of("W8A16")], "int8-block"),
    "NVFP4": ([scheme_of("NVFP4")], None),
    "MXFP4": ([scheme_of("MXFP4A16")], None),
    "mixed": ([scheme_of("NVFP4A16", ["re:.*mlp.*proj"]), scheme_of("FP8_DYNAMIC", ["re:.*attn.*proj"])], None),
}


@pytest.mark.parametrize("name", COMPRESSED)
def test_compressed_tensors_gives_its_librarys_weights_bit_for_bit(tmp_path, name):
    schemes, own = COMPRESSED[name]
    packed, twin = compress(tmp_path, schemes)
    assert Checkpoint.open(str(packed)).scheme == own
    expected = projections(load(twin, "bf16"))
    for scheme in ("bf16", "int4") if own == "int4" else ("bf16",):
        for stock in (False, True):
            model = load(packed, scheme, stock)
            assert all(map(torch.equal, (weight.bfloat16() for weight in projections(model)), expected))
            assert is_packed(model) == (scheme == "int4")


def test_compressed_tensors_activation_order_is_read(tmp_path):
    """Its current version no longer writes `weight_g_idx`, which many published checkpoints have."""
    packed, twin = compress(tmp_path, [scheme_of("W4A16", group_size=32)])
    # Giving each input the next group's scale is the same as moving the scales back by one group.
    module = "model.layers.0.mlp.down_proj.weight"
    groups = (torch.arange(256, dtype=torch.int32) // 32 + 1) % 8
    edit_tensors(
        packed, lambda t: t.update({f"{module}_g_idx": groups, f"{module}_scale": t[f"{module}_scale"].roll(1, 1)})
    )
    assert torch.equal(projections(load(packed, "int4"))[-1].bfloat16(), projections(load(twin, "bf16"))[-1])


@pytest.mark.parametrize(
    ("name", "model_type", "options"),
    [
        ("W4A16-32", "qwen3_moe", EXPERTS),
        ("W4A16-asymmetric-64", "phi3", SMALL | dict(bos_token_id=0, eos_token_id=0)),
        ("W8A8", "qwen3_moe", EXPERTS),
        ("NVFP4", "qwen3_moe", EXPERTS),
    ],
)
def test_experts_and_fused_projections_answer_like_their_dequantized_twin(tmp_path, name, model_type, options):
    schemes, own = COMPRESSED[name]
    packed, twin = compress(tmp_path, schemes, model_type, options)
    with Worker(packed, scheme=own or "bf16", device=DEVICE.type, graph_tokens=256, batch_tokens=256) as worker:
        assert worker.ready.k.backend == "duoscore" and "graph" not in worker.ready.k.fallbacks
        assert is_packed(worker.service.runners[0].model) == (own == "int4")
        ours, expected = likelihoods(worker, Oracle(twin), STATES[2:], ["w1", "w2", "w3 w4"])
    assert ours == pytest.approx(expected, abs=0.1)


def test_fit_counts_the_groups_and_the_modules_that_stay_in_bf16(tmp_path):
    packed, _ = compress(tmp_path, [scheme_of("W4A16", group_size=32)], "qwen3_moe", EXPERTS, ["re:.*[qo]_proj"])
    model = load(packed, "int4")
    for layer in (part for part in model.parts() if isinstance(part, Int4Linear)):
        layer.for_few_rows = {}  # A GPU does not hold these copies.

    def predicted():
        settings = Settings.of(target=str(packed))
        return MetaModel(SizingInput(settings.models()[0], settings, 1), "int4").weights

    assert predicted() == census(model)[2]
    # Before a download, the index alone lists the tensors.
    names = {}
    edit_tensors(packed, lambda tensors: names.update(dict.fromkeys(tensors, "model-1.safetensors")))
    (packed / "model.safetensors").unlink()
    (packed / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))
    assert predicted() == census(model)[2]


def test_gpt_oss_in_mxfp4_equals_transformers_dequantization(tmp_path):
    torch.manual_seed(0)
    folder = save(
        config_of("gpt_oss", intermediate_size=64, num_hidden_layers=2, layer_types=None), tmp_path / "packed"
    )
    twin, meant = shutil.copytree(folder, tmp_path / "twin"), {}

    def pack(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(name).shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(120, 124, blocks.shape[:3], dtype=torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            meant[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)

    edit_tensors(folder, pack)
    edit_tensors(twin, lambda tensors: tensors.update(meant))
    edit(folder, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    with Worker(folder) as worker:
        held = worker.service.runners[0].model.module.state_dict()
        assert len(meant) == 4 and all(torch.equal(held[name], weight) for name, weight in meant.items())
        ours, expected = likelihoods(worker, Oracle(twin), STATES[2:])
    assert ours == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("file", "settings", "cause"),
    [
        ("config.json", {"quant_method": "awq", "bits": 4, "version": "gemv"}, "AWQ checkpoint is in the gemv format"),
        ("config.json", {"quant_method": "awq", "bits": 4, "group_size": 16}, "groups of 16"),
        ("config.json", {"quant_method": "gptq", "bits": 4, "dynamic": {"+:.*down": {"bits": 8}}}, "have 8 bits"),
        ("config.json", {"quant_method": "bitsandbytes", "load_in_4bit": True}, "with bitsandbytes"),
        ("config.json", {"quant_method": "modelopt", "quant_algo": "NVFP4_SVD"}, "ModelOpt's NVFP4_SVD"),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "W4A16_AWQ"}}, "ModelOpt's W4A16_AWQ"),
        (
            "hf_quant_config.json",
            {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"up": {"quant_algo": "MXFP8"}}}},
            "ModelOpt's MXFP8",
        ),
    ],
)
def test_a_layout_that_is_not_read_is_refused_without_weights_and_with_what_works(tmp_path, file, settings, cause):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    if file == "config.json":
        edit(tmp_path, quantization_config=settings)
    else:
        (tmp_path / file).write_text(json.dumps(settings))
    with pytest.raises(StartupError, match=f"{cause}.*unquantized original with --scheme int4"):
        Checkpoint.open(str(tmp_path))


@pytest.mark.parametrize(
    ("name", "part", "change", "cause"),
    [
        ("modelopt-nvfp4", "weight_scale_2", None, "weight_scale_2 is missing"),
        ("modelopt-nvfp4", "weight_scale", lambda scales: scales[:, :4].clone(), "weight_scale has the shape"),
        ("modelopt-nvfp4", "weight_scale", lambda scales: scales.view(torch.uint8), "stored in torch.uint8"),
        ("awq-32", "qzeros", None, "qzeros is missing"),
        ("awq-32", "qweight", torch.Tensor.long, "stored in torch.int64"),
        ("awq-32", "scales", lambda scales: scales[:, :8].clone(), "with 8 x 4 scales"),
    ],
)
@pytest.mark.parametrize("stock", [False, True])
def test_a_damaged_module_is_named(tmp_path, stock, name, part, change, cause):
    folder, key = shutil.copytree(PUBLISHED / name, tmp_path / name), f"model.layers.0.mlp.up_proj.{part}"
    edit_tensors(folder, lambda tensors: tensors.update({key: change(tensors[key])}) if change else tensors.pop(key))
    with pytest.raises(ValueError, match=f"up_proj.*{cause}"):
        load(folder, "bf16", stock)
