"""LoRA adapters, against peft."""

import json
import shutil

import peft
import pytest
import tiny
import torch
from duoscore.protocol.errors import StartupError
from edits import GPTQ, edit
from harness import Worker
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForPreTraining, AutoModelForSequenceClassification

WORDS = "red fish blue fish one two"
IDS = torch.tensor([[tiny.word_ids(WORDS.split())[word] for word in WORDS.split()]])
SMALL = dict(vocab_size=1024, tie_word_embeddings=False)
TIED = dict(vocab_size=1024, tie_word_embeddings=True)
BASES = {
    "llama": tiny.BASE | SMALL | dict(attention_bias=True),
    "qwen3_5_text": tiny.QWEN3_5 | SMALL,
    "gpt2": dict(vocab_size=1024, n_embd=64, n_layer=2, n_head=2),
    "qwen3": tiny.BASE | TIED,
    "gemma3_text": tiny.BASE | TIED,
    "phi3": tiny.BASE | SMALL | dict(pad_token_id=0, eos_token_id=0),
    # A stack of gates and ups is square here, so a transposed update would go unnoticed by its shape.
    "qwen3_moe": tiny.BASE | SMALL | dict(num_experts=3, num_experts_per_tok=2, moe_intermediate_size=96),
    "granitemoe": tiny.BASE | SMALL | tiny.GRANITE,
    "mixtral": tiny.BASE | SMALL | dict(num_local_experts=3, intermediate_size=96),
    "gpt_oss": tiny.BASE | SMALL | dict(num_local_experts=4, intermediate_size=192),
    "bert": dict(vocab_size=1024, hidden_size=32, intermediate_size=48, num_hidden_layers=1, num_attention_heads=2),
}
STACKS = dict(target_modules=["q_proj"], target_parameters=["experts.gate_up_proj", "experts.down_proj"])
BOTH_ENDS = ["embed_tokens", "lm_head"]


def tune(folder, model_type="llama", kind=AutoModelForCausalLM, base_kind=None, tokens=None, saving=None, **options):
    """Saves a base and its adapter, and returns the model that peft loads from them."""
    config = AutoConfig.for_model(model_type, **BASES[model_type])
    tiny.randomise((base_kind or kind).from_config(config)).save_pretrained(folder / "base", **saving or {})
    tiny.save_word_tokenizer(folder / "base", WORDS.split())

    def base():
        model = kind.from_pretrained(folder / "base", **dict(num_labels=3) if base_kind else {})
        model.resize_token_embeddings(tokens, mean_resizing=False)
        return model

    tuned = peft.get_peft_model(
        base(), peft.LoraConfig(**dict(r=4, lora_alpha=6, target_modules="all-linear") | options)
    )
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for tensor in (tensor for tensor in tuned.parameters() if tensor.requires_grad):
            tensor += torch.randn(tensor.shape, generator=generator) / 20
    tuned.save_pretrained(folder / "adapter")
    return peft.PeftModel.from_pretrained(base(), folder / "adapter").eval()


@torch.no_grad()
def likelihood_in(model):
    return model(IDS).logits[0, :-1].log_softmax(1).gather(1, IDS[0, 1:, None]).sum().item()


def likelihood(*models, **options):
    with Worker(*map(str, models), target_format="cloze", **options) as worker:
        reply = worker.score({"_kind": "loglikelihood", "context": WORDS[:3], "continuations": [WORDS[3:]]})
        return reply["K"]["results"][0]["logprob"], worker.ready.k


@pytest.mark.parametrize(
    ("model_type", "options", "backend"),
    [
        ("qwen3_5_text", {}, "auto"),
        (
            "llama",
            dict(use_rslora=True, rank_pattern={"q_proj": 2}, alpha_pattern={"layers.1.mlp.up_proj": 20}),
            "auto",
        ),
        ("llama", dict(use_dora=True, bias="all"), "auto"),
        ("llama", dict(target_modules=["embed_tokens", "v_proj"], modules_to_save=["lm_head", "norm"]), "auto"),
        ("llama", {}, "stock"),
        ("gpt2", dict(fan_in_fan_out=True), "auto"),
        ("phi3", {}, "auto"),
        ("qwen3", dict(target_modules=[*BOTH_ENDS, "v_proj"]), "auto"),
        ("qwen3", dict(target_modules=BOTH_ENDS), "stock"),
        ("qwen3", dict(target_modules=BOTH_ENDS, ensure_weight_tying=True), "auto"),
        ("qwen3", dict(target_modules=["lm_head"]), "auto"),
        ("gemma3_text", dict(target_modules=["embed_tokens"], tokens=1030), "auto"),
        ("qwen3", dict(modules_to_save=BOTH_ENDS), "auto"),
        ("qwen3", dict(modules_to_save=BOTH_ENDS, tokens=1030), "stock"),
        ("qwen3", dict(modules_to_save=["embed_tokens"]), "auto"),
        ("qwen3", dict(modules_to_save=["lm_head"]), "auto"),
        ("qwen3", dict(modules_to_save=["embed_tokens"], ensure_weight_tying=True), "auto"),
        ("llama", dict(tokens=1030), "auto"),
        ("qwen3", dict(trainable_token_indices=[3, 1]), "auto"),
        ("llama", dict(trainable_token_indices={"embed_tokens": [3, 1], "lm_head": [2]}), "auto"),
        ("qwen3_moe", STACKS | dict(rank_pattern={"experts.down_proj": 2}), "auto"),
        ("qwen3_moe", STACKS | dict(saving=dict(save_original_format=False)), "auto"),
        ("qwen3_moe", dict(target_modules=["gate", "gate_proj", "up_proj"]), "auto"),
        ("granitemoe", STACKS, "auto"),
        ("mixtral", STACKS, "auto"),
        ("gpt_oss", STACKS, "auto"),
    ],
    ids=str,
)
def test_an_adapter_equals_peft(tmp_path, model_type, options, backend):
    expected = likelihood_in(tune(tmp_path, model_type, **options))
    named, info = likelihood(tmp_path / "adapter", backend=backend)
    assert named == pytest.approx(expected, abs=1e-4)
    assert "adapter" in info.additions


def test_an_adapter_is_merged_before_quantizing(tmp_path):
    tune(tmp_path).merge_and_unload().save_pretrained(tmp_path / "merged")
    tiny.save_word_tokenizer(tmp_path / "merged", WORDS.split())
    ours, theirs = (likelihood(tmp_path / name, scheme="int4")[0] for name in ("adapter", "merged"))
    assert ours == pytest.approx(theirs, abs=1e-2)


def test_the_adapter_of_a_quantized_base_names_the_command_that_works(tmp_path):
    expected = likelihood_in(tune(tmp_path))
    quantized = shutil.copytree(tmp_path / "base", tmp_path / "base-bnb-4bit")
    file = tmp_path / "adapter" / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": str(quantized)}))
    for config in ({"quant_method": "bitsandbytes", "load_in_4bit": True}, GPTQ):
        edit(quantized, quantization_config=config)
        with pytest.raises(StartupError, match=f"unquantized model .* --target-adapter {tmp_path / 'adapter'}$"):
            likelihood(tmp_path / "adapter")
    beside, _ = likelihood(tmp_path / "base", target_adapter=str(tmp_path / "adapter"))
    assert beside == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("model_type", "base_kind"), [("llama", None), ("qwen3", AutoModelForCausalLM), ("bert", AutoModelForPreTraining)]
)
def test_a_classifiers_adapter_brings_its_head_and_its_labels(tmp_path, model_type, base_kind):
    merged = tune(tmp_path, model_type, AutoModelForSequenceClassification, base_kind, task_type="SEQ_CLS")
    with Worker(str(tmp_path / "adapter")) as worker:
        (result,) = worker.score({"_kind": "classify", "input": WORDS})["K"]["results"]
    assert result["logits"] == pytest.approx(merged(IDS).logits[0].tolist(), abs=1e-4)


def test_what_cannot_be_merged_is_refused_by_name(tmp_path):
    tune(tmp_path)
    file = tmp_path / "adapter" / "adapter_config.json"
    config = json.loads(file.read_text())
    for change, cause in [
        ({"peft_type": "IA3"}, "peft_type IA3"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"alora_invocation_tokens": [3]}, "alora_invocation_tokens"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights pissa"),
        ({"an_option_of_a_later_peft": 1}, "an_option_of_a_later_peft"),
        ({"base_model_name_or_path": None}, "names no base"),
    ]:
        file.write_text(json.dumps(config | change))
        with pytest.raises(StartupError, match=cause):
            likelihood(tmp_path / "adapter")


@pytest.mark.parametrize("change", [dict(num_hidden_layers=1), dict(intermediate_size=192)], ids=str)
def test_an_adapter_for_another_base_is_refused(tmp_path, change):
    tune(tmp_path)
    shutil.rmtree(tmp_path / "base")
    AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **BASES["llama"] | change)).save_pretrained(
        tmp_path / "base"
    )
    tiny.save_word_tokenizer(tmp_path / "base", WORDS.split())
    with pytest.raises(StartupError, match="name the base that it was trained on"):
        likelihood(tmp_path / "adapter")
