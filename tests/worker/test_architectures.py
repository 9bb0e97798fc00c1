"""Tiny checkpoints of many architectures give transformers' fp32 answers for each whole prompt alone, or refuse."""

import re

import pytest
import torch
from architectures import STATES, WINDOW, config_of, generations, likelihoods, save, scores, text
from duoscore.protocol.errors import StartupError
from duoscore.protocol.presets import EXACT
from duoscore.worker.startup.checks import LABELS, sample_prompts
from harness import REQUEST, Oracle, Worker

LONGROPE = dict(
    rope_type="longrope", rope_theta=1e4, factor=8.0, short_factor=[1.0, 1.1, 1.2, 1.3],
    long_factor=[2.0, 4.0, 6.0, 8.0], original_max_position_embeddings=WINDOW,
)  # fmt: skip
PHI3_LONGROPE = dict(rope_parameters=LONGROPE, original_max_position_embeddings=WINDOW)
JAMBA = dict(attn_layer_period=2, attn_layer_offset=1)
MINIMAX = dict(layer_types=["linear_attention", "full_attention"] * 2)
TOO_LONG = f"each prompt of over {WINDOW} tokens whole"

# The architecture, its options, and what start-up must say of its sharing. None means that it shares at any length.
ARCHITECTURES = [
    ("bamba", dict(attn_layer_indices=[1, 3]), None),
    ("bloom", {}, None),
    ("cohere2", {}, None),
    ("deepseek_v3", {}, None),
    ("falcon", {}, None),
    ("gemma2", dict(attn_logit_softcapping=0.5), None),
    ("gpt_neox", {}, None),
    ("gpt_oss", {}, None),
    ("inkling_text", {}, None),
    ("lfm2", dict(layer_types=["conv", "full_attention"] * 2), None),
    ("llama", dict(rope_parameters=dict(rope_type="dynamic", rope_theta=1e4, factor=4.0)), None),
    ("llama4_text", {}, None),
    ("mixtral", dict(sliding_window=WINDOW), None),
    ("opt", {}, None),
    ("qwen3_next", {}, None),
    ("roberta", dict(is_decoder=True), None),
    ("doge", dict(keep_window_size=WINDOW), TOO_LONG),
    ("moshi", {}, TOO_LONG),
    ("phi3", PHI3_LONGROPE, TOO_LONG),
    ("jamba", JAMBA, "ignores the recurrent_states"),
    ("mamba", {}, "ignores the recurrent_states|returns no cache"),
    ("minimax", MINIMAX, "miscounts its tokens"),
    ("rwkv", {}, "returns no cache"),
]


def start(folder, model_type, options, **settings):
    save(config_of(model_type, **options), folder)
    return Worker(folder, **dict(target_format="chat", batch_tokens=4096) | settings)


def assert_equal(ours, expected):
    assert ours == pytest.approx(expected, abs=1e-4)


def weigh(worker, context, continuation):
    return worker.ask({"_kind": "loglikelihood", "context": context, "continuations": [f" {continuation}"]})


@pytest.mark.parametrize(("model_type", "options", "unshared"), ARCHITECTURES, ids=[row[0] for row in ARCHITECTURES])
def test_scores_likelihoods_and_greedy_tokens(tmp_path, model_type, options, unshared):
    with start(tmp_path, model_type, options) as worker:
        oracle = Oracle(tmp_path)
        for compared in (scores, likelihoods, generations):
            assert_equal(*compared(worker, oracle))
        said = worker.ready.k.fallbacks.get("sharing")
        assert re.search(unshared, said) if unshared else not said
        second = worker.together([REQUEST | {"state": state} for state in STATES[:2]])[1]
        assert (second["optimization"]["k_route"]["cached_tokens"] >= 70) == (not unshared)


def test_longrope_shares_until_a_prompt_with_its_label_passes_the_original_length(tmp_path):
    with start(tmp_path, "phi3", PHI3_LONGROPE) as worker:
        oracle, context = Oracle(tmp_path), text(0, WINDOW - 3)
        assert_equal(*scores(worker, oracle, [context]))
        # No forward holds a label's last token.
        for tokens, shared in ((4, True), (5, False)):
            assert_equal(*likelihoods(worker, oracle, [context], [text(1, tokens), text(2, 2)]))
            assert weigh(worker, context, text(1, tokens))["optimization"]["k_route"]["state_once"] == shared


@pytest.mark.parametrize(("model_type", "options"), [("phi3", PHI3_LONGROPE), ("jamba", JAMBA)])
def test_drafts_change_no_token_of_a_generation_in_whole_passes(tmp_path, model_type, options):
    with start(tmp_path, model_type, options, drafter=str(tmp_path)) as worker:
        oracle = Oracle(tmp_path)
        for length in range(WINDOW - 5, WINDOW + 1):
            assert_equal(*generations(worker, oracle, text(length, length), 8))
        assert worker.score({"_kind": "generate", "prompt": text(0, 9), "max_tokens": 8})["accepted"]


@pytest.mark.parametrize(
    ("model_type", "options", "shares"),
    [("mamba", {}, False), ("minimax", MINIMAX, False), ("bamba", dict(attn_layer_indices=[1, 3]), True)],
)
def test_the_rounding_of_fp8_hides_no_fault_of_a_cache(tmp_path, model_type, options, shares):
    with start(tmp_path, model_type, options, scheme="fp8") as worker:
        assert ("state_once" in worker.ready.patches) == shares


@pytest.mark.parametrize("scheme", ["fp32", "fp8"])
@pytest.mark.parametrize(("model_type", "options"), [("bert", {}), ("llama", dict(is_causal=False))])
def test_a_model_with_no_causal_mask_reads_only_labels_of_one_token(tmp_path, model_type, options, scheme):
    with start(tmp_path, model_type, options, scheme=scheme) as worker:
        if scheme == "fp32":
            assert_equal(*scores(worker, Oracle(tmp_path)))
        assert weigh(worker, STATES[0], text(1, 1))["status"] == "ok"
        assert "no causal mask" in weigh(worker, STATES[0], text(1, 2))["error"]
        assert "no causal mask" in worker.ask({"_kind": "generate", "prompt": "w1"})["error"]


def start_as_d3(folder, model_type, options, attention):
    save(config_of(model_type, **options), folder)
    (folder / "chat_template.jinja").write_text("{% for turn in messages %}{{ turn.content }} {% endfor %}Answer: ")
    return Worker(folder, backend="stock", target_format="d3", d3_attention=attention)


@pytest.mark.parametrize("attention", ["prefix_bidir", "noncausal_full_attention"])
@pytest.mark.parametrize(
    ("model_type", "cause"),
    [
        ("gemma4_text", "it has sliding_attention layers"),
        ("mistral", "it has sliding_attention layers"),
        ("rwkv", "its layers ignore the mask"),
        ("bloom", "its layers reject the mask"),
    ],
)
def test_the_stock_backend_refuses_a_bidirectional_mask_that_it_cannot_apply(tmp_path, model_type, cause, attention):
    with pytest.raises(StartupError, match=f"cannot run it with {attention}, since {cause}"):
        start_as_d3(tmp_path, model_type, {}, attention)


@pytest.mark.parametrize(("model_type", "options"), [("phi3", PHI3_LONGROPE), ("jamba", JAMBA)])
def test_a_bidirectional_state_that_cannot_be_shared_runs_with_its_question(tmp_path, model_type, options):
    with start_as_d3(tmp_path, model_type, options, "prefix_bidir") as worker:
        prompts = sample_prompts(worker.service.runners[0].model, WINDOW - 2, [1, 9], "prefix_bidir")
        (read,) = worker.reads([prompts], EXACT)
    oracle = Oracle(tmp_path)
    logits = [oracle.logits([*each.state, *each.rest], 1, each.attention, len(each.state)) for each in prompts]
    assert_equal(read.values[:, 0].tolist(), torch.cat(logits)[:, list(LABELS)].flatten().tolist())
