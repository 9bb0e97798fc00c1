"""The architectures of our backend, and the check that they implement all that a config asks for."""

from collections.abc import Callable
from functools import partial
from typing import Any

from transformers import PreTrainedConfig

from .gemma4 import Gemma4
from .llama import GraniteMoe, Llama, Qwen3Moe
from .qwen3_5 import Qwen3_5

_GEMMA: dict[str, Any] = {"qk_norms": True, "norms_after": True, "scales_embedding": True}
_QWEN3_5 = partial(Qwen3_5, qk_norms=True, gated=True, partial_rotary=True, norm_offset=1.0)
# By the `model_type` of the text model, what makes its builder from its config. Phi-4 is a `phi3`.
ARCHITECTURES: dict[str, Callable[[Any], Llama]] = {
    **dict.fromkeys(("llama", "mistral", "ministral", "smollm3", "granite"), Llama),
    "granitemoe": GraniteMoe,
    "qwen2": partial(Llama, qkv_bias=True),
    "qwen3": partial(Llama, qk_norms=True),
    "qwen3_moe": partial(Qwen3Moe, qk_norms=True),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text"), _QWEN3_5),
    "phi3": partial(Llama, fused=True, partial_rotary=True),
    "gemma3_text": partial(Llama, **_GEMMA, norm_offset=1.0),
    **dict.fromkeys(("gemma4_text", "gemma4_unified_text"), partial(Gemma4, **_GEMMA)),
}

# The other types change their frequencies with the length of the prompt.
STATIC_ROPE_TYPES = {"default", "linear", "llama3", "yarn", "proportional"}
_READ_BY_ALL = """
    vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim
    rms_norm_eps rope_parameters layer_types tie_word_embeddings max_position_embeddings per_layer_config
"""
# These concern only training, tokenizing or transformers' own outputs, or transformers turns them into other settings.
_WITHOUT_EFFECT = """
    initializer_range attention_dropout resid_pdrop embd_pdrop pretraining_tp router_aux_loss_coef
    pad_token_id bos_token_id eos_token_id use_cache output_router_logits ignore_keys_at_rope_validation
    use_sliding_window max_window_layers no_rope_layer_interval original_max_position_embeddings
"""


def ropes(config: Any) -> list[dict[str, Any]]:
    """The parameters of its rotary embedding, or of each kind of layer's."""
    parameters = getattr(config, "rope_parameters", None) or {}
    return [each for each in parameters.values() if isinstance(each, dict)] or [parameters]


def unimplemented(config: Any) -> str | None:
    """What keeps a text model off our backend: its architecture, or a setting that transformers reads and we do not.

    That includes the settings which later versions of transformers add, unless they have their default.
    """
    if config.model_type not in ARCHITECTURES:
        return f"the architecture {config.model_type}"
    if not getattr(config, "is_causal", True):
        return "is_causal false"
    stated = config.to_dict()
    by_layer = {key for layer in (stated.get("per_layer_config") or {}).values() for key in layer}
    if unread := by_layer - ({"head_dim", "num_key_value_heads"} if config.model_type.startswith("gemma4") else set()):
        return f"{min(unread)} in per_layer_config"
    if unread := {rope.get("rope_type", "default") for rope in ropes(config)} - STATIC_ROPE_TYPES:
        return f"rope_type {min(unread)}"
    architecture = ARCHITECTURES[config.model_type](config)
    known = {*f"{_READ_BY_ALL} {_WITHOUT_EFFECT} {architecture.SETTINGS}".split(), *PreTrainedConfig().to_dict()}
    for key, default in type(config)().to_dict().items():
        implemented = architecture.ONLY.get(key, [default])
        if key not in known and not key.startswith("_") and stated.get(key) not in (None, *implemented):
            return f"{key} {stated[key]}"
    return None
