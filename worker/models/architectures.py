"""The architectures of our backend, and the check that they implement all that a config asks for."""

from typing import Any

from transformers import PreTrainedConfig

from . import gemma4, llama, qwen3_5

# By the `model_type` of the text model. Each module has `build`, and the `SETTINGS` that it reads.
ARCHITECTURES = dict.fromkeys(llama.VARIANTS, llama) | {
    "qwen3_5_text": qwen3_5,
    "qwen3_5_moe_text": qwen3_5,
    "gemma4_text": gemma4,
    "gemma4_unified_text": gemma4,
}

_READ_BY_ALL = """
    vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim
    hidden_act hidden_activation rms_norm_eps rope_parameters layer_types tie_word_embeddings max_position_embeddings
    per_layer_config
"""
# These concern only training, tokenizing or transformers' own outputs, or transformers turns them into other settings.
_WITHOUT_EFFECT = """
    initializer_range attention_dropout resid_pdrop embd_pdrop pretraining_tp router_aux_loss_coef
    pad_token_id bos_token_id eos_token_id use_cache output_router_logits ignore_keys_at_rope_validation
    use_sliding_window max_window_layers no_rope_layer_interval original_max_position_embeddings
"""


def unimplemented(config: Any) -> str | None:
    """What keeps a text model off our backend: its architecture, or a setting that transformers reads and we do not.

    That includes the settings which later versions of transformers add, unless they have their default.
    """
    if config.model_type not in ARCHITECTURES:
        return f"the architecture {config.model_type}"
    if not getattr(config, "is_causal", True):
        return "is_causal false"
    architecture, stated = ARCHITECTURES[config.model_type], config.to_dict()
    by_layer = {key for layer in (stated.get("per_layer_config") or {}).values() for key in layer}
    if unread := by_layer - ({"head_dim", "num_key_value_heads"} if architecture is gemma4 else set()):
        return f"{min(unread)} in per_layer_config"
    known = {*f"{_READ_BY_ALL} {_WITHOUT_EFFECT} {architecture.SETTINGS}".split(), *PreTrainedConfig().to_dict()}
    for key, default in type(config)().to_dict().items():
        if key not in known and not key.startswith("_") and stated.get(key) not in (None, default):
            return f"{key} {stated[key]}"
    return None
