"""Gemma-4: sliding layers, with every sixth a global one that has fewer and larger heads. It may have experts."""

from dataclasses import replace
from typing import Any

import torch

from ...patches.rowwise import HeadNorms, Norm
from ..loading.weights import Weights
from .base import Unsupported
from .decoder import Decoder
from .layers.attention import Attention, rotary_of
from .layers.base import Layer
from .layers.mixture import SideBySide
from .layers.mlp import Mlp, activation

# What `build` reads of a config. The last two have an effect only beside settings that it refuses.
SETTINGS = """
    attention_bias attention_k_eq_v sliding_window final_logit_softcapping use_bidirectional_attention
    global_head_dim num_global_key_value_heads enable_moe_block num_experts top_k_experts moe_intermediate_size
    hidden_size_per_layer_input num_kv_shared_layers vocab_size_per_layer_input use_double_wide_mlp
"""


def build(config: Any, weights: Weights) -> Decoder:
    for option in ("hidden_size_per_layer_input", "num_kv_shared_layers"):
        if getattr(config, option, None):
            raise Unsupported(option)
    if config.use_bidirectional_attention == "all":
        raise Unsupported("use_bidirectional_attention 'all'")
    hidden, eps, act = config.hidden_size, config.rms_norm_eps, activation(config.hidden_activation)
    by_kind = {kind: config.per_layer_config[kind] for kind in set(config.layer_types)}
    rotaries = {kind: rotary_of(own, own.head_dim, weights.device, kind) for kind, own in by_kind.items()}

    def attention(at: Weights, kind: str) -> Attention:
        dim, sliding = by_kind[kind].head_dim, kind == "sliding_attention"
        q, kv = config.num_attention_heads * dim, by_kind[kind].num_key_value_heads * dim
        parts = {"q_proj": q, "k_proj": kv}
        if sliding or not config.attention_k_eq_v:
            parts["v_proj"] = kv
        v_norm = Norm(torch.ones(dim, device=weights.device), eps)
        return Attention(
            qkv=at.linear(hidden, parts, bias=config.attention_bias),
            out=at.linear(q, {"o_proj": hidden}, bias=config.attention_bias),
            dim=dim,
            rotary=rotaries[kind],
            scale=1.0,
            norms=HeadNorms(at.norm("q_norm", dim, eps), at.norm("k_norm", dim, eps), v_norm),
            window=config.sliding_window if sliding else None,
        )

    def side_by_side(at: Weights, mlp: Mlp, after_both: Norm) -> SideBySide:
        count, router = config.num_experts, at / "router"
        experts = at.experts(hidden, config.moe_intermediate_size, count, config.top_k_experts, act)
        return SideBySide(
            mlp,
            after_mlp=at.norm("post_feedforward_layernorm_1", hidden, eps),
            before_router=Norm(router.tensor("scale", (hidden,), torch.float32) * hidden**-0.5, eps),
            router=router.tensor("proj.weight", (count, hidden)),
            before_experts=at.norm("pre_feedforward_layernorm_2", hidden, eps),
            experts=replace(experts, scales=router.tensor("per_expert_scale", (count,), torch.float32)),
            after_experts=at.norm("post_feedforward_layernorm_2", hidden, eps),
            after_both=after_both,
        )

    def layer(at: Weights, kind: str) -> Layer:
        mlp = (at / "mlp").mlp(hidden, config.intermediate_size, act)
        after, routed = at.norm("post_feedforward_layernorm", hidden, eps), getattr(config, "enable_moe_block", False)
        return Layer(
            kind,
            mixer_norm=at.norm("input_layernorm", hidden, eps),
            mixer=attention(at / "self_attn", kind),
            after_mixer=at.norm("post_attention_layernorm", hidden, eps),
            mlp_norm=at.norm("pre_feedforward_layernorm", hidden, eps),
            mlp=side_by_side(at, mlp, after) if routed else mlp,
            after_mlp=None if routed else after,
            scale=at.tensor("layer_scalar", (1,), torch.float32).item(),
        )

    embedding, head = weights.embedding_and_head(config, config.final_logit_softcapping)
    layers = [layer(weights / f"layers.{number}", kind) for number, kind in enumerate(config.layer_types)]
    return Decoder(embedding, layers, weights.norm("norm", hidden, eps), head, embedding_scale=hidden**0.5)
