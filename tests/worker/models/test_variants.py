"""The variants of Llama against transformers, and the check that no setting of a config is dropped."""

import inspect
import re

import pytest
import tiny
import torch
from architectures import STATES, WORDS, generations, likelihoods, save, scores, text
from duoscore.worker.models import architectures
from duoscore.worker.models.architectures import ARCHITECTURES, unimplemented
from harness import QUESTIONS, Oracle, Worker
from transformers import MODEL_MAPPING, AutoConfig

SMALL = dict(vocab_size=256, pad_token_id=0, bos_token_id=0, eos_token_id=0)


def start(folder, model_type, options):
    save(AutoConfig.for_model(model_type, **options | SMALL), folder)
    return Worker(folder, target_format="chat", batch_tokens=4096)


@pytest.mark.parametrize("name", tiny.VARIANTS)
def test_a_variant_equals_transformers_cold_cached_and_beside_other_requests(tmp_path, name):
    with start(tmp_path, *tiny.VARIANTS[name]) as worker:
        assert worker.ready.k.backend == "duoscore" and not worker.ready.k.fallbacks
        oracle = Oracle(tmp_path)
        runs = [scores(worker, oracle, STATES[:1]), scores(worker, oracle), scores(worker, oracle, STATES[:1])]
        for ours, expected in [*runs, likelihoods(worker, oracle, STATES[2:]), generations(worker, oracle)]:
            assert ours == pytest.approx(expected, abs=1e-4)
        reply = worker.score({"state": STATES[0], "questions": QUESTIONS})
        assert reply["optimization"]["k_route"]["cached_tokens"] >= 70


def test_settings_of_other_architectures_are_ignored_as_transformers_ignores_them(tmp_path):
    foreign = dict(logits_scaling=3.0, query_pre_attn_scalar=7, no_rope_layers=[0, 0], partial_rotary_factor=0.5)
    with start(tmp_path, "llama", tiny.BASE | foreign) as worker:
        assert worker.ready.k.backend == "duoscore"
        ours, expected = scores(worker, Oracle(tmp_path), STATES[2:])
    assert ours == pytest.approx(expected, abs=1e-4)


def test_yarn_answers_past_an_unchanged_max_position_embeddings(tmp_path):
    rope = dict(rope_type="yarn", rope_theta=1e4, factor=4.0, original_max_position_embeddings=64)
    with start(tmp_path, "qwen3", tiny.BASE | dict(max_position_embeddings=80, rope_parameters=rope)) as worker:
        assert worker.ready.k.context == 256
        ours, expected = scores(worker, Oracle(tmp_path), [text(0, len(WORDS))])
    assert ours == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("model_type", "options", "cause"),
    [
        ("gemma3_text", dict(use_bidirectional_attention=True), "use_bidirectional_attention True"),
        ("gemma3_text", dict(attn_logit_softcapping=50.0), "attn_logit_softcapping 50.0"),
        ("llama", dict(hidden_act="relu"), "hidden_act relu"),
        ("llama", dict(rope_parameters=tiny.DYNAMIC_ROPE), "rope_type dynamic"),
        ("qwen3_5_text", dict(hidden_act="gelu_pytorch_tanh"), "hidden_act gelu_pytorch_tanh"),
        ("qwen3_5_text", dict(linear_conv_kernel_dim=5), "linear_conv_kernel_dim 5"),
        ("gemma4_text", {}, "hidden_size_per_layer_input 256"),
        ("gemma4_text", dict(hidden_size_per_layer_input=0, num_kv_shared_layers=6), "num_kv_shared_layers 6"),
        ("mistral", dict(is_causal=False), "is_causal false"),
        ("llama", dict(per_layer_config={1: {"rms_norm_eps": 0.1}}), "rms_norm_eps in per_layer_config"),
        ("qwen3", dict(per_layer_config={1: {"skip": ["mlp"]}}), "skip in per_layer_config"),
    ],
)
def test_a_setting_that_is_not_implemented_is_named(model_type, options, cause):
    assert unimplemented(AutoConfig.for_model(model_type, **options)) == cause


def test_so_is_a_setting_that_a_later_transformers_adds(monkeypatch):
    monkeypatch.setattr(architectures.Llama, "SETTINGS", "")
    assert unimplemented(AutoConfig.for_model("llama")) is None
    assert unimplemented(AutoConfig.for_model("llama", mlp_bias=True)) == "mlp_bias True"


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_the_check_sees_every_setting_that_transformers_reads(model_type):
    """It compares the settings that a config declares, so transformers' code must read no others."""
    config = AutoConfig.for_model(model_type, hidden_size_per_layer_input=0)  # Gemma-4's default is not implemented.
    assert unimplemented(config) is None
    with torch.device("meta"):
        model = MODEL_MAPPING[type(config)](AutoConfig.for_model(model_type, num_hidden_layers=4, head_dim=64))
    own = {kind for kind in map(type, model.modules()) if kind.__module__ == type(model).__module__}
    read = set(re.findall(r'config(?:\.|, ")(\w+)', "".join(map(inspect.getsource, own))))
    assert "rms_norm_eps" in read
    undeclared = {key for key in read if not hasattr(type(config), key) and key not in vars(config)}
    assert undeclared <= {"head_dim", "num_experts"}
