"""Qwen3.5: Gated DeltaNet layers, with every fourth one gated attention. Its MLPs may be mixtures of experts."""

import torch
import torch.nn.functional as F

from ...patches.delta import Projections
from ...patches.kv_cache import TAPS
from ..loading.weights import Weights
from .decoder import Decoder, Mixer
from .layers.delta_net import DeltaNet
from .layers.mixture import Mixture
from .llama import Llama
from .mtp import MtpDecoder, Predictor


class Qwen3_5(Llama):
    SETTINGS = """
        attention_bias linear_key_head_dim linear_value_head_dim linear_num_key_heads linear_num_value_heads
        num_experts num_experts_per_tok moe_intermediate_size shared_expert_intermediate_size
    """
    ONLY = Llama.ONLY | {"hidden_act": ("silu",), "linear_conv_kernel_dim": tuple(range(1, TAPS + 2))}

    def mixer(self, at: Weights, number: int, kind: str) -> Mixer:
        if kind != "linear_attention":
            return super().mixer(at, number, kind)
        config, hidden, at = self.config, self.hidden, at / "linear_attn"
        heads, key_heads = config.linear_num_value_heads, config.linear_num_key_heads
        key_dim, value_dim = config.linear_key_head_dim, config.linear_value_head_dim
        channels, width = 2 * key_heads * key_dim + heads * value_dim, config.linear_conv_kernel_dim
        conv = at.tensor("conv1d.weight", (channels, 1, width))[:, 0]
        return DeltaNet(
            inputs=Projections(
                at.linear(hidden, {"in_proj_qkv": channels, "in_proj_z": heads * value_dim}),
                torch.cat([at.tensor(f"in_proj_{gate}.weight", (heads, hidden)) for gate in "ba"]),
            ),
            conv_weight=F.pad(conv, (TAPS + 1 - width, 0)).T.contiguous(),
            a_log=at.tensor("A_log", (heads,), torch.float32),
            dt_bias=at.tensor("dt_bias", (heads,), torch.float32),
            norm=at.norm("norm", value_dim, self.eps),
            out=at.linear(heads * value_dim, {"out_proj": hidden}),
            key_heads=key_heads,
            key_dim=key_dim,
            value_dim=value_dim,
        )

    def mixture(self, at: Weights, number: int) -> Mixture | None:
        if self.config.model_type != "qwen3_5_moe_text":
            return None
        config, hidden, count, at = self.config, self.hidden, self.config.num_experts, at / "mlp"
        experts = at.experts(hidden, config.moe_intermediate_size, count, config.num_experts_per_tok, "silu")
        gates = at.tensor("gate.weight", (count, hidden)), at.tensor("shared_expert_gate.weight", (1, hidden))
        shared = (at / "shared_expert").mlp(hidden, config.shared_expert_intermediate_size, "silu")
        # cuBLAS is slow unless the logits' rows are aligned.
        return Mixture(F.pad(torch.cat(gates), (0, 0, 0, -(count + 1) % 16)), experts, shared)

    def with_mtp(self, model: Decoder, at: Weights) -> MtpDecoder:
        """The model with its multi-token-prediction layer, whose tensors are `at`."""
        predictor = Predictor(
            embedding_norm=self.norm(at, "pre_fc_norm_embedding"),
            hidden_norm=self.norm(at, "pre_fc_norm_hidden"),
            fc=at.linear(2 * self.hidden, {"fc": self.hidden}),
            layer=self.layer(at / "layers.0", 0, "full_attention"),
            norm=self.norm(at, "norm"),
        )
        return MtpDecoder(model.embedding, model.layers, model.final_norm, model.head, predictor=predictor)
