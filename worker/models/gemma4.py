"""Gemma-4: sliding layers, with every sixth a global one that has fewer and larger heads. It may have experts."""

from dataclasses import replace

import torch

from ...patches.rowwise import Norm
from ..loading.weights import Weights
from .decoder import Layer
from .layers.attention import Attention
from .layers.mixture import SideBySide
from .llama import Llama


class Gemma4(Llama):
    # The last two have an effect only beside settings that `ONLY` rules out.
    SETTINGS = """
        attention_bias attention_k_eq_v sliding_window final_logit_softcapping global_head_dim
        num_global_key_value_heads enable_moe_block num_experts top_k_experts moe_intermediate_size
        vocab_size_per_layer_input use_double_wide_mlp
    """
    ONLY = Llama.ONLY | {"hidden_size_per_layer_input": (0,), "use_bidirectional_attention": ("vision",)}

    def layer(self, at: Weights, number: int, kind: str) -> Layer:
        return replace(super().layer(at, number, kind), scale=at.tensor("layer_scalar", (1,), torch.float32).item())

    def mixer(self, at: Weights, number: int, kind: str) -> Attention:
        v_proj = kind == "sliding_attention" or not self.config.attention_k_eq_v
        attention = self.attention(at / "self_attn", self.config.per_layer_config[kind], kind, v_proj=v_proj)
        v_norm = Norm(torch.ones(attention.dim, device=at.device), self.eps)
        return replace(attention, scale=1.0, norms=replace(attention.norms, v=v_norm))

    def mixture(self, at: Weights, number: int) -> SideBySide | None:
        if not self.setting("enable_moe_block"):
            return None
        config, hidden, count, router = self.config, self.hidden, self.config.num_experts, at / "router"
        experts = at.experts(hidden, config.moe_intermediate_size, count, config.top_k_experts, self.activation)
        return SideBySide(
            (at / "mlp").mlp(hidden, config.intermediate_size, self.activation),
            after_mlp=self.norm(at, "post_feedforward_layernorm_1"),
            before_router=Norm(router.tensor("scale", (hidden,), torch.float32) * hidden**-0.5, self.eps),
            router=router.tensor("proj.weight", (count, hidden)),
            before_experts=self.norm(at, "pre_feedforward_layernorm_2"),
            experts=replace(experts, scales=router.tensor("per_expert_scale", (count,), torch.float32)),
            after_experts=self.norm(at, "post_feedforward_layernorm_2"),
            after_both=self.norm(at, "post_feedforward_layernorm"),
        )
