"""Tiny random checkpoints, saved by transformers."""

import copy
import json
import shutil

import tokenizers
import torch
import transformers
from duoscore.protocol.checkpoints.folder import locate
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Widths of 192 and 320 are no multiple of an FP8 block.
BASE = dict(
    vocab_size=49152, hidden_size=192, intermediate_size=320, num_hidden_layers=2, num_attention_heads=4,
    num_key_value_heads=2, head_dim=64, max_position_embeddings=8192, tie_word_embeddings=True,
)  # fmt: skip
QWEN3_5 = BASE | dict(
    num_hidden_layers=4, layer_types=["linear_attention", "full_attention"] * 2, linear_num_key_heads=2,
    linear_num_value_heads=4, linear_key_head_dim=64, linear_value_head_dim=64,
)  # fmt: skip
GEMMA4 = BASE | dict(
    num_hidden_layers=3, layer_types=["sliding_attention", "sliding_attention", "full_attention"], sliding_window=24,
    global_head_dim=128, num_global_key_value_heads=1, attention_k_eq_v=True, final_logit_softcapping=4.0,
)  # fmt: skip
LLAMA3_ROPE = dict(
    rope_type="llama3", rope_theta=5e5, factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0,
    original_max_position_embeddings=64,
)  # fmt: skip
YARN_ROPE = dict(rope_type="yarn", rope_theta=1e4, factor=4.0, original_max_position_embeddings=2048)
DYNAMIC_ROPE = dict(rope_type="dynamic", rope_theta=1e4, factor=4.0)
OURS = {
    "llama": ("llama", BASE),
    "llama3": ("llama", BASE | dict(rope_parameters=LLAMA3_ROPE, attention_bias=True, mlp_bias=True)),
    "qwen2": ("qwen2", BASE | dict(use_sliding_window=True, sliding_window=16, max_window_layers=1)),
    "qwen3": ("qwen3", BASE | dict(rope_parameters=YARN_ROPE, tie_word_embeddings=False)),
    "qwen3_5": ("qwen3_5_text", QWEN3_5),
    "gemma4": ("gemma4_text", GEMMA4 | dict(hidden_size_per_layer_input=0)),
    "gemma4_unified": ("gemma4_unified_text", GEMMA4 | dict(attention_k_eq_v=False)),
}
MULTIPLIERS = dict(
    embedding_multiplier=12.0, residual_multiplier=0.22, attention_multiplier=0.2, logits_scaling=3.0, rms_norm_eps=0.1
)
ALTERNATING = dict(layer_types=["sliding_attention", "full_attention"], sliding_window=16)
GEMMA3 = ALTERNATING | dict(
    query_pre_attn_scalar=200, final_logit_softcapping=4.0, rope_scaling=dict(rope_type="linear", factor=8.0)
)
# These share Llama's code, so the tests run them in fewer formats.
VARIANTS = {
    "mistral": ("mistral", BASE | dict(sliding_window=16)),
    "ministral": ("ministral", BASE | ALTERNATING),
    "gemma3": ("gemma3_text", BASE | GEMMA3),
    "granite": ("granite", BASE | MULTIPLIERS | dict(attention_bias=True, mlp_bias=True)),
    "smollm3": ("smollm3", BASE | dict(no_rope_layers=[0, 1], rope_parameters=YARN_ROPE, pad_token_id=0)),
    "phi3": ("phi3", BASE | dict(head_dim=96, sliding_window=16, tie_word_embeddings=False)),
    "phi4": ("phi3", BASE | dict(head_dim=128, partial_rotary_factor=0.75)),
}
ROUTED = dict(num_experts=6, num_experts_per_tok=2, moe_intermediate_size=80)
GRANITE = MULTIPLIERS | dict(num_local_experts=6, num_experts_per_tok=2, intermediate_size=80)
MIXTURES = {
    "qwen3_5_moe": ("qwen3_5_moe_text", QWEN3_5 | ROUTED | dict(shared_expert_intermediate_size=96)),
    "qwen3_moe": ("qwen3_moe", BASE | ROUTED | dict(mlp_only_layers=[0], use_sliding_window=True, sliding_window=16)),
    "gemma4_moe": ("gemma4_text", OURS["gemma4"][1] | ROUTED | dict(enable_moe_block=True, top_k_experts=2)),
    "granitemoe": ("granitemoe", BASE | GRANITE),
}
STOCK = {
    "gpt2": ("gpt2", dict(vocab_size=49152, n_embd=64, n_layer=2, n_head=2, n_positions=8192)),
    "dynamic_rope": ("mistral", BASE | dict(sliding_window=16, rope_parameters=DYNAMIC_ROPE)),
    "gemma4_shared_kv": ("gemma4_text", GEMMA4 | dict(hidden_size_per_layer_input=8, vocab_size_per_layer_input=49152)),
}
VISION = dict(depth=1, hidden_size=32, intermediate_size=32, num_heads=2, out_hidden_size=192)


@torch.no_grad()
def randomise(model):
    """Default initialisation leaves norms at one, biases at zero and logits flat, which hides mistakes."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        # Tables of indices, and MiniMax's decays, which hold its causal mask.
        if not tensor.is_floating_point() or name.endswith(("_decay", "slope_rate")):
            continue
        if "conv1d" in name:
            tensor.copy_(noise / 2)
        elif "A_log" in name:
            tensor.copy_(noise - 3)
        elif tensor.dim() > 1:
            tensor.copy_(noise * tensor.shape[-1] ** -0.5)
        elif "k_norm" in name and "gemma" in model.config.model_type:
            tensor.copy_(0.2 + noise / 20)
        else:
            tensor.add_(noise / 5)
    return model


def save(model, folder, **options):
    randomise(model).save_pretrained(folder, **options)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(locate(SMOL, weights=False) / name, folder)


def word_ids(words):
    return {word: number for number, word in enumerate(dict.fromkeys(["<unk>", *words]))}


def save_word_tokenizer(folder, words, pattern=r"\w+"):
    """A token for each word. It opens far sooner than a real tokenizer."""
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(word_ids(words), unk_token="<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(pattern), "removed", invert=True)
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<unk>").save_pretrained(folder)


def make(name, folder):
    """`name` is a key of a table above, `multimodal`, or `d3` with an attention mode and layout after colons."""
    if name in (every := OURS | VARIANTS | MIXTURES | STOCK):
        model_type, options = copy.deepcopy(every[name])
        return save(AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **options)), folder)
    config = AutoConfig.for_model("qwen3_5", text_config=QWEN3_5, vision_config=VISION, tie_word_embeddings=True)
    if name == "multimodal":
        return save(AutoModelForImageTextToText.from_config(config), folder, max_shard_size="1MB")
    save(AutoModel.from_config(config), folder)
    add_readout(folder, *name.split(":")[1:])


def add_readout(folder, attention, layout=None):
    """Makes a checkpoint a `d3` one."""
    readout = torch.randn(255, 192, generator=torch.Generator().manual_seed(1)) / 8
    save_file({"weight": readout}, folder / "readout.safetensors")
    decision = dict(format_version=1, prompt="d3", pooling="last", attention_mode=attention, temperature=1.3)
    (folder / "decision_config.json").write_text(json.dumps(decision | dict(prompt_layout=layout)))
