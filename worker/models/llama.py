"""Llama, and the architectures that differ from it by their config's settings and by a `Variant`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from ...patches.rowwise import HeadNorms, Norm
from ..loading.weights import Weights
from .decoder import Decoder
from .layers.attention import Attention, rotary_of
from .layers.base import Layer
from .layers.mixture import Mixture
from .layers.mlp import activation

# What `build` reads of a config, beyond the sizes that every architecture has.
SETTINGS = """
    attention_bias mlp_bias sliding_window no_rope_layers query_pre_attn_scalar final_logit_softcapping
    attention_multiplier embedding_multiplier residual_multiplier logits_scaling
    num_experts num_local_experts num_experts_per_tok moe_intermediate_size norm_topk_prob mlp_only_layers
    decoder_sparse_step
"""


@dataclass(frozen=True)
class Variant:
    """The differences from Llama that an architecture's config does not state."""

    qkv_bias: bool = False
    qk_norms: bool = False
    # q, k and v are stored as one tensor, and so are the MLP's gate and up.
    fused: bool = False
    # Only the share `partial_rotary_factor` of each head's dimensions turns.
    partial_rotary: bool = False
    # A norm multiplies by `norm_offset + weight`.
    norm_offset: float = 0.0
    # Each block has a norm after it as well as before it.
    norms_after: bool = False
    # The embedding is multiplied by `sqrt(hidden_size)`.
    scales_embedding: bool = False
    # From the config and a layer's weights and number, builds what takes the place of its MLP, if anything does.
    mixture: Callable[[Any, Weights, int], Mixture | None] = lambda *_: None


def _qwen3_mixture(config: Any, layer: Weights, number: int) -> Mixture | None:
    hidden, count, act = config.hidden_size, config.num_experts, activation(config.hidden_act)
    if not count or number in config.mlp_only_layers or (number + 1) % config.decoder_sparse_step:
        return None
    at = layer / "mlp"
    experts = at.experts(hidden, config.moe_intermediate_size, count, config.num_experts_per_tok, act)
    return Mixture(at.tensor("gate.weight", (count, hidden)), replace(experts, normalises=config.norm_topk_prob))


def _granite_mixture(config: Any, layer: Weights, number: int) -> Mixture:
    hidden, count, act = config.hidden_size, config.num_local_experts, activation(config.hidden_act)
    at, sizes = layer / "block_sparse_moe", (hidden, config.intermediate_size, count, config.num_experts_per_tok)
    # The published checkpoints have the names that transformers once gave these tensors.
    if at.source.stores(f"{at.prefix}input_linear.weight"):
        experts = at.experts(*sizes, act, ("input_linear.weight", "output_linear.weight"))
        return Mixture(at.tensor("router.layer.weight", (count, hidden)), experts)
    return Mixture(at.tensor("router.weight", (count, hidden)), at.experts(*sizes, act))


# By `model_type`. Phi-4 is a `phi3`.
VARIANTS = {
    "llama": Variant(),
    "mistral": Variant(),
    "ministral": Variant(),
    "smollm3": Variant(),
    "granite": Variant(),
    "granitemoe": Variant(mixture=_granite_mixture),
    "qwen2": Variant(qkv_bias=True),
    "qwen3": Variant(qk_norms=True),
    "qwen3_moe": Variant(qk_norms=True, mixture=_qwen3_mixture),
    "phi3": Variant(fused=True, partial_rotary=True),
    "gemma3_text": Variant(qk_norms=True, norm_offset=1.0, norms_after=True, scales_embedding=True),
}


def build(config: Any, weights: Weights) -> Decoder:
    def setting(key: str, default: Any = None) -> Any:
        """Like transformers, it ignores a key of config.json that belongs to another architecture."""
        return getattr(config, key) if hasattr(type(config), key) else default

    variant, hidden, count = VARIANTS[config.model_type], config.hidden_size, config.num_hidden_layers
    dim = getattr(config, "head_dim", None) or hidden // config.num_attention_heads
    q, kv = config.num_attention_heads * dim, config.num_key_value_heads * dim
    bias, window = setting("attention_bias", False), setting("sliding_window")
    act = activation(setting("hidden_act") or config.hidden_activation)
    # The kernels have no tiles for heads between 64 and 128, such as Phi-3-mini's 96. Zeros would change a head's norm.
    padding = 128 - dim if 64 < dim < 128 and not variant.qk_norms else 0
    # Granite multiplies each block's output by `factor`. Dividing the residual stream by it instead changes no norm's
    # result, once `eps` is divided by its square.
    factor = setting("residual_multiplier", 1.0)

    def norm(at: Weights, name: str, size: int = hidden) -> Norm:
        return at.norm(name, size, config.rms_norm_eps / factor**2, variant.norm_offset)

    @cache
    def rotary(kind: str, turns: bool) -> Any:
        share = config.rope_parameters.get("partial_rotary_factor", 1.0) if variant.partial_rotary else 1.0
        own = rotary_of(config, int(dim * share), weights.device, kind if kind in config.rope_parameters else None)
        return own if turns else replace(own, frequencies=0 * own.frequencies, scaling=1.0)

    def attention(at: Weights, kind: str, turns: bool) -> Attention:
        sizes = {"q_proj": q, "k_proj": kv, "v_proj": kv}
        return Attention(
            qkv=at.linear(hidden, sizes, bias or variant.qkv_bias, "qkv_proj" if variant.fused else None),
            out=at.linear(q, {"o_proj": hidden}, bias),
            dim=dim + padding,
            padding=padding,
            rotary=rotary(kind, turns),
            scale=setting("attention_multiplier", setting("query_pre_attn_scalar", dim) ** -0.5),
            norms=HeadNorms(norm(at, "q_norm", dim), norm(at, "k_norm", dim)) if variant.qk_norms else HeadNorms(),
            window=window if kind == "sliding_attention" else None,
        )

    def layer(at: Weights, number: int, kind: str, turns: bool) -> Layer:
        routed, after = variant.mixture(config, at, number), variant.norms_after
        mlp = hidden, config.intermediate_size, act, setting("mlp_bias", False), variant.fused
        return Layer(
            f"{kind} with experts" if routed else kind,
            mixer_norm=norm(at, "input_layernorm"),
            mixer=attention(at / "self_attn", kind, turns),
            after_mixer=norm(at, "post_attention_layernorm") if after else None,
            mlp_norm=norm(at, "pre_feedforward_layernorm" if after else "post_attention_layernorm"),
            mlp=routed or (at / "mlp").mlp(*mlp),
            after_mlp=norm(at, "post_feedforward_layernorm") if after else None,
        )

    embedding, head = weights.embedding_and_head(config, setting("final_logit_softcapping"))
    kinds = setting("layer_types") or ["sliding_attention" if window else "full_attention"] * count
    # Despite its name, SmolLM3's `no_rope_layers` has a 1 for each layer that has rotary positions.
    turns = setting("no_rope_layers", [1] * count)
    layers = [layer(weights / f"layers.{number}", number, kinds[number], turns[number]) for number in range(count)]
    final_norm = norm(weights, "norm")
    if not weights.readout:
        final_norm.weight.div_(setting("logits_scaling", 1.0))
    scale = hidden**0.5 if variant.scales_embedding else setting("embedding_multiplier", 1.0)
    return Decoder(embedding, layers, final_norm, head, embedding_scale=scale / factor)
