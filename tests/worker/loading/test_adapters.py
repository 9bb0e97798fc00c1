"""LoRA adapters, against peft's own merge."""

import json
import shutil

import peft
import pytest
import tiny
import torch
from duoscore.protocol.errors import StartupError
from harness import Worker
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

WORDS = "red fish blue fish one two"
IDS = torch.tensor([[tiny.word_ids(WORDS.split())[word] for word in WORDS.split()]])
SMALL = dict(vocab_size=1024, tie_word_embeddings=False)
BASES = {
    "llama": tiny.BASE | SMALL | dict(attention_bias=True),
    "qwen3_5_text": tiny.QWEN3_5 | SMALL,
    "gpt2": dict(vocab_size=1024, n_embd=64, n_layer=2, n_head=2),
}


def tune(folder, model_type="llama", kind=AutoModelForCausalLM, **options):
    """Saves a base and its adapter, and returns peft's merge."""
    base = tiny.randomise(kind.from_config(AutoConfig.for_model(model_type, **BASES[model_type])))
    base.save_pretrained(folder / "base")
    tiny.save_word_tokenizer(folder / "base", WORDS.split())
    config = peft.LoraConfig(**dict(r=4, lora_alpha=6, target_modules="all-linear") | options)
    tuned, generator = (
        peft.get_peft_model(kind.from_pretrained(folder / "base"), config),
        torch.Generator().manual_seed(1),
    )
    with torch.no_grad():
        for tensor in (tensor for tensor in tuned.parameters() if tensor.requires_grad):
            tensor += torch.randn(tensor.shape, generator=generator) / 20
    tuned.save_pretrained(folder / "adapter")
    return tuned.merge_and_unload().eval()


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
    ],
    ids=str,
)
def test_an_adapter_equals_pefts_merge(tmp_path, model_type, options, backend):
    with torch.no_grad():
        logits = tune(tmp_path, model_type, **options)(IDS).logits
    expected = logits[0, :-1].log_softmax(1).gather(1, IDS[0, 1:, None]).sum().item()
    named, info = likelihood(tmp_path / "adapter", backend=backend)
    beside, _ = likelihood(tmp_path / "base", backend=backend, target_adapter=str(tmp_path / "adapter"))
    assert [named, beside] == pytest.approx([expected] * 2, abs=1e-4)
    assert "adapter" in info.additions


def test_an_adapter_is_merged_before_quantizing(tmp_path):
    tune(tmp_path).save_pretrained(tmp_path / "merged")
    tiny.save_word_tokenizer(tmp_path / "merged", WORDS.split())
    ours, theirs = (likelihood(tmp_path / name, scheme="int4")[0] for name in ("adapter", "merged"))
    assert ours == pytest.approx(theirs, abs=1e-2)


def test_a_classifiers_adapter_brings_its_head(tmp_path):
    merged = tune(tmp_path, kind=AutoModelForSequenceClassification, task_type="SEQ_CLS")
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
        ({"task_type": "SEQ_CLS"}, "SEQ_CLS"),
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
