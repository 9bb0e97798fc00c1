"""On both backends, every tensor of a checkpoint is read as what it is, or the checkpoint is refused."""

import copy
import json
import re
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from duoscore.patches.quantized import FP8
from duoscore.protocol.errors import StartupError
from duoscore.protocol.settings import ModelSpec, Settings
from duoscore.worker import formats
from duoscore.worker.loading import shapes
from duoscore.worker.loading.checkpoint import Checkpoint
from harness import Worker
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    GenerationConfig,
)

BACKENDS = pytest.mark.parametrize("backend", ["auto", "stock"])
TEXT = "red fish blue fish one two"
# Widths that are no multiple of an FP8 block, and a vocabulary that keeps the tests quick.
SMALL = tiny.BASE | dict(vocab_size=1024, num_hidden_layers=1)
EXPERTS = SMALL | dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=160)
TOWER = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=2)
QWEN3 = {"model_type": "qwen3", "max_position_embeddings": 40960, "eos_token_id": 3}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
UP = "model.layers.0.mlp.up_proj"


def save(folder, model_type="llama", kind=AutoModelForCausalLM, options=SMALL, **saving):
    model = tiny.randomise(kind.from_config(AutoConfig.for_model(model_type, **copy.deepcopy(options)))).eval()
    model.save_pretrained(folder, **saving)
    tiny.save_word_tokenizer(folder, TEXT.split())
    return model


def edit(folder, **fields):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))


def add(folder, tensors, remove=()):
    kept = {name: tensor for name, tensor in load_file(folder / "model.safetensors").items() if name not in remove}
    save_file(kept | tensors, folder / "model.safetensors")


def assert_answers_like(model, folder, backend, **options):
    """The likelihood of TEXT's other words after its first, against transformers' in fp32."""
    ids = torch.tensor([[tiny.word_ids(TEXT.split())[word] for word in TEXT.split()]])
    with torch.no_grad():
        expected = model(ids).logits[0, :-1].log_softmax(1).gather(1, ids[0, 1:, None]).sum().item()
    with Worker(folder, backend=backend, **options) as worker:
        reply = worker.score({"_kind": "loglikelihood", "context": TEXT[:3], "continuations": [TEXT[3:]]})
        assert reply["K"]["results"][0]["logprob"] == pytest.approx(expected, abs=1e-4)
        return worker.ready.k


@BACKENDS
@pytest.mark.parametrize(
    "name",
    [
        "score.weight",
        "v_head.summary.weight",
        "lm_head.bias",
        f"{UP}.bias",
        f"{UP}.lora_A.weight",
        f"{UP}.weight_scale",
    ],
)
def test_a_tensor_that_nothing_reads_is_named(tmp_path, backend, name):
    save(tmp_path)
    add(tmp_path, {name: torch.ones(320)})
    with pytest.raises(StartupError, match=f"no place for the tensor {name};"):
        Worker(tmp_path, backend=backend)


@BACKENDS
def test_a_tied_classifier_never_answers_through_its_embedding(tmp_path, backend):
    save(tmp_path, kind=AutoModelForSequenceClassification)
    with pytest.raises(StartupError, match="only in the classifier format"):
        Worker(tmp_path, backend=backend, target_format="cloze")
    edit(tmp_path, architectures=None)
    with pytest.raises(StartupError, match=r"the tensor score\.weight"):
        Worker(tmp_path, backend=backend)


def test_a_readout_with_a_bias_is_refused(checkpoints, tmp_path):
    folder = Path(shutil.copytree(checkpoints("d3:causal"), tmp_path / "copy"))
    save_file({"weight": torch.ones(255, 192), "bias": torch.ones(255)}, folder / "readout.safetensors")
    with pytest.raises(StartupError, match=r"readout\.safetensors has the tensor bias"):
        Worker(folder)


def with_harmless_tensors(folder):
    names = [
        "model.layers.0.self_attn.rotary_emb.inv_freq",
        "mtp.layers.0.input_layernorm.weight",
        "mtp.lm_head.weight",
    ]
    add(folder, {name: torch.ones(8) for name in names} | {f"{UP}.bias": torch.zeros(320)})


def with_only_the_head(folder):
    embedding = "model.embed_tokens.weight"
    add(folder, {"lm_head.weight": load_file(folder / "model.safetensors")[embedding]}, remove=[embedding])


def without_a_prefix(folder):
    tensors = load_file(folder / "model.safetensors")
    add(folder, {name.removeprefix("model."): tensor for name, tensor in tensors.items()}, remove=tensors)


def with_a_stale_index(folder):
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "model-00001-of-00002.safetensors"}}')


def with_a_file_name_of_its_own(folder):
    (folder / "model.safetensors").rename(folder / "tuned.safetensors")
    edit(folder, transformers_weights="tuned.safetensors")


def asking_for_another_attention_kernel(folder):
    edit(folder, attn_implementation="flash_attention_2")


@BACKENDS
@pytest.mark.parametrize(
    "change",
    [
        *(with_harmless_tensors, with_only_the_head, without_a_prefix),
        *(with_a_stale_index, with_a_file_name_of_its_own, asking_for_another_attention_kernel),
    ],
)
def test_other_ways_to_store_the_same_model_give_its_answers(tmp_path, backend, change):
    model = save(tmp_path)
    change(tmp_path)
    assert_answers_like(model, tmp_path, backend)


@pytest.mark.parametrize(
    ("model_type", "text", "backend"),
    [
        ("gemma4", tiny.GEMMA4 | dict(vocab_size=1024, hidden_size_per_layer_input=0), "duoscore"),
        ("llava", SMALL | dict(model_type="llama"), "duoscore"),
        ("mistral3", SMALL, "duoscore"),
        ("gemma3", SMALL, "duoscore"),
        ("llava", SMALL | dict(model_type="olmo2"), "stock"),
    ],
)
def test_a_multimodal_checkpoint_answers_as_its_text_model(tmp_path, model_type, text, backend):
    model = save(tmp_path, model_type, AutoModelForImageTextToText, dict(text_config=text, vision_config=TOWER))
    assert assert_answers_like(model, tmp_path, "auto").backend == backend


def compressed(format, **weights):
    group = {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8, "symmetric": True} | weights}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"group_0": group}}


def store_in_fp8(folder, block, suffix, quantization):
    """Quantizes the projections in place. Returns transformers' model of the values that they then stand for."""
    torch.manual_seed(0)
    tensors, stored, meant = load_file(folder / "model.safetensors"), {}, {}
    for name in [name for name in tensors if name.removesuffix(".weight").endswith("_proj")]:
        *experts, rows, columns = tensors[name].shape
        height, width = block[0] or rows, block[1] or columns
        scales = torch.rand(*experts, -(-rows // height), -(-columns // width)) / 100 + 0.002
        spread = scales.repeat_interleave(height, -2).repeat_interleave(width, -1)[..., :rows, :columns]
        stored[name] = (tensors[name] / spread).to(FP8)
        stored[name + suffix] = scales.reshape(()) if block == (None, None) else scales
        stored[name.removesuffix(".weight") + ".input_scale"] = torch.ones(1)
        meant[name] = stored[name].float() * spread
    add(folder, meant)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for weight in model.parameters():
        weight.data = weight.data.clone()  # The file that it was mapped from is about to change.
    add(folder, stored)
    edit(folder, quantization_config=quantization)
    return model


@BACKENDS
@pytest.mark.parametrize(
    ("block", "suffix", "quantization"),
    [
        ((128, 128), "_scale", compressed("float-quantized", strategy="block", block_structure=[128, 128])),
        ((1, 128), "_scale", compressed("float-quantized", strategy="group", group_size=128)),
        ((1, None), "_scale", compressed("naive-quantized", strategy="channel")),
        ((None, None), "_scale", {"quant_method": "fp8", "activation_scheme": "static"}),
        ((128, 128), "_scale_inv", {"quant_method": "fp8"}),
    ],
)
def test_fp8_weights_are_read_in_the_stated_blocks(tmp_path, backend, block, suffix, quantization):
    save(tmp_path)
    assert_answers_like(store_in_fp8(tmp_path, block, suffix, quantization), tmp_path, backend)


@pytest.mark.parametrize(("stacked", "inner"), [(False, 160), (True, 160), (True, 128)])
def test_fp8_experts_are_read_one_by_one_or_stacked(tmp_path, stacked, inner):
    save(tmp_path, "qwen3_moe", options=EXPERTS | dict(moe_intermediate_size=inner), save_original_format=not stacked)
    assert any(tensor.dim() == 3 for tensor in load_file(tmp_path / "model.safetensors").values()) == stacked
    model = store_in_fp8(tmp_path, (128, 128), "_scale_inv", {"quant_method": "fp8", "weight_block_size": [128, 128]})
    assert assert_answers_like(model, tmp_path, "auto").backend == "duoscore"
    assert not assert_answers_like(model, tmp_path, "stock").unquantized_experts
    if stacked and inner % 128:  # A block of scales then spans the gate and the up projection.
        return
    with Worker(tmp_path, scheme="fp8") as worker:
        held = worker.service.runners[0].model.layers[0].mlp.experts.gate_up.section(3, 4)
    expected = model.model.layers[0].mlp.experts.gate_up_proj[3, inner:]
    assert torch.equal(held.dequantized()[held.parts[1], :192], expected)


@pytest.mark.parametrize("old_names", [False, True])
def test_granite_experts_are_read_under_either_name(tmp_path, old_names):
    model = save(tmp_path, "granitemoe", options=SMALL | tiny.GRANITE, save_original_format=old_names)
    assert any("input_linear" in name for name in load_file(tmp_path / "model.safetensors")) == old_names
    assert assert_answers_like(model, tmp_path, "auto").backend == "duoscore"


@pytest.mark.parametrize("chosen", [1, 2])
def test_all_tokens_may_go_to_the_same_experts(tmp_path, chosen):
    model = save(tmp_path, "qwen3_moe", options=EXPERTS | dict(num_experts_per_tok=chosen, norm_topk_prob=True))
    # The router reads one dimension, which is large in every token.
    router, embedding = model.model.layers[0].mlp.gate, model.model.embed_tokens.weight
    router.weight.data.zero_()[:, 0], embedding.data[:, 0] = torch.tensor([0.0, 0.2, 0.1, -0.1]), 5.0
    model.save_pretrained(tmp_path)
    routes = []
    router.register_forward_hook(lambda module, inputs, outputs: routes.append(outputs[2]))
    assert assert_answers_like(model, tmp_path, "auto").backend == "duoscore"
    assert routes[0].unique().tolist() == [1, 2][:chosen]


@BACKENDS
@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({f"{UP}.weight_scale": torch.ones(5, 3)}, "320 x 192 with 5 x 3 scales, which fit none"),
        ({f"{UP}.weight_scale": torch.ones(3, 2, dtype=torch.uint8)}, "scales in torch.uint8"),
        ({f"{UP}.weight_zero_point": torch.ones(3, 2)}, "no place for the tensor .*weight_zero_point"),
        ({"model.norm.weight": torch.ones(192, dtype=torch.int8)}, "is stored in torch.int8"),
    ],
)
def test_quantized_tensors_that_the_config_does_not_explain_are_refused(tmp_path, backend, tensors, cause):
    save(tmp_path)
    store_in_fp8(
        tmp_path, (128, 128), "_scale", compressed("float-quantized", strategy="block", block_structure="128x128")
    )
    add(tmp_path, tensors)
    with pytest.raises(StartupError, match=cause):
        Worker(tmp_path, backend=backend)


@pytest.mark.parametrize("scheme", ["fp8-row", "int8"])
def test_experts_that_stay_in_bf16_are_said_to(tmp_path, caplog, scheme):
    save(tmp_path, "qwen3_moe", options=EXPERTS)
    with Worker(tmp_path, scheme=scheme) as worker:
        assert worker.ready.k.unquantized_experts
    assert f"experts under --scheme {scheme}, so it runs on the slower stock backend" in caplog.text
    assert f"the experts of {tmp_path} stay in bf16" in caplog.text


@pytest.mark.parametrize(
    ("config", "context", "ends"),
    [
        ({"model_type": "mpt", "max_seq_len": 96, "eos_token_id": 3}, 96, {3}),
        ({"model_type": "gpt2", "n_positions": 96, "eos_token_id": 3}, 96, {3}),
        ({"model_type": "xlnet", "eos_token_id": 3}, None, {3}),
        ({"model_type": "gemma4", "eos_token_id": [1, 106], "text_config": {"eos_token_id": 1}}, 131072, {1, 106}),
        ({"model_type": "qwen3_5", "text_config": {"eos_token_id": 7, "max_position_embeddings": 96}}, 96, {7}),
        (QWEN3 | {"rope_scaling": YARN}, 131072, {3}),
        (QWEN3 | {"rope_scaling": YARN, "max_position_embeddings": 131072}, 131072, {3}),
        (QWEN3 | {"model_type": "gemma3_text", "rope_scaling": YARN}, 131072, {3}),
        (QWEN3 | {"rope_scaling": {"type": "linear", "factor": 4.0}}, 40960, {3}),
    ],
)
def test_the_context_and_the_end_tokens_are_read_however_the_config_spells_them(tmp_path, config, context, ends):
    (tmp_path / "config.json").write_text(json.dumps(config))
    checkpoint, theirs = Checkpoint.open(str(tmp_path)), GenerationConfig.from_model_config(config).eos_token_id
    assert (checkpoint.context, checkpoint.end_tokens) == (context, ends)
    assert ends == set(theirs if isinstance(theirs, list) else [theirs])
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [0, 9]}')
    assert Checkpoint.open(str(tmp_path)).end_tokens == {0, 9}


def test_the_docs_name_the_format_that_a_chat_model_of_each_size_gets(monkeypatch):
    docs = (Path(__file__).parents[3] / "docs/prompts.md").read_text()
    listed = dict(zip(("chat", "cloze"), re.search(r"holds for (.*), and not for (.*)", docs).groups(), strict=True))
    sizes = {"Qwen3-0.6B": (28, 1024), "Qwen3.5-0.8B": (24, 1024), "Llama-3.2-1B": (16, 2048), "Qwen3-1.7B": (28, 2048)}
    for name, (layers, hidden) in sizes.items():
        monkeypatch.setitem(
            shapes.SHAPES, "any", dict(model_type="llama", num_hidden_layers=layers, hidden_size=hidden)
        )
        format = formats.load(Checkpoint.open("random:any", tiny.SMOL), ModelSpec("K", name), Settings())
        assert name in listed[format.name]


def test_a_checkpoint_that_has_code_of_its_own_gets_a_warning(tmp_path, caplog):
    save(tmp_path)
    edit(tmp_path, auto_map={"AutoModelForCausalLM": "modeling_my.MyLlamaForCausalLM"})
    Checkpoint.open(str(tmp_path))
    assert not caplog.text
    edit(tmp_path, architectures=["MyLlamaForCausalLM"])
    Checkpoint.open(str(tmp_path))
    assert "its own code (MyLlamaForCausalLM)" in caplog.text


def test_a_head_that_is_named_after_a_tower_is_not_skipped(tmp_path):
    save(tmp_path)
    add(tmp_path, {"image_score.weight": torch.ones(1, 192)})
    with pytest.raises(StartupError, match="image_score"):
        Worker(tmp_path)
