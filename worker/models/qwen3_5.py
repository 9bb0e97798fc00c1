"""Qwen3.5: Gated DeltaNet layers, with every fourth one gated attention. Its MLPs may be mixtures of experts."""

from typing import Any

import torch
import torch.nn.functional as F

from ...patches.delta import Projections
from ...patches.kv_cache import TAPS
from ...patches.rowwise import HeadNorms, Norm
from ..loading.weights import Weights
from .base import Unsupported
from .decoder import Decoder
from .layers.attention import Attention, rotary_of
from .layers.base import Layer
from .layers.delta_net import DeltaNet
from .layers.mixture import Mixture
from .mtp import MtpDecoder, Predictor

# What `build` reads of a config.
SETTINGS = """
    attention_bias linear_conv_kernel_dim linear_key_head_dim linear_value_head_dim linear_num_key_heads
    linear_num_value_heads num_experts num_experts_per_tok moe_intermediate_size shared_expert_intermediate_size
"""


def build(config: Any, weights: Weights, mtp: Weights | None = None) -> Decoder:
    """With `mtp`, the weights of its multi-token-prediction layer, the model also drafts."""
    if config.hidden_act != "silu":
        raise Unsupported(f"the activation {config.hidden_act!r}")
    if (width := config.linear_conv_kernel_dim) > TAPS + 1:
        raise Unsupported(f"a convolution over {width} tokens")
    hidden, eps, dim = config.hidden_size, config.rms_norm_eps, config.head_dim
    routed = config.model_type == "qwen3_5_moe_text"
    rotary = rotary_of(config, int(dim * config.rope_parameters.get("partial_rotary_factor", 1.0)), weights.device)

    def norm(at: Weights, name: str, size: int = hidden) -> Norm:
        return at.norm(name, size, eps, offset=1.0)

    def attention(at: Weights) -> Attention:
        q, kv = config.num_attention_heads * dim, config.num_key_value_heads * dim
        return Attention(
            qkv=at.linear(hidden, {"q_proj": 2 * q, "k_proj": kv, "v_proj": kv}, bias=config.attention_bias),
            out=at.linear(q, {"o_proj": hidden}, bias=config.attention_bias),
            dim=dim,
            rotary=rotary,
            scale=dim**-0.5,
            norms=HeadNorms(norm(at, "q_norm", dim), norm(at, "k_norm", dim)),
            gated=True,
        )

    def delta_net(at: Weights) -> DeltaNet:
        heads, key_heads = config.linear_num_value_heads, config.linear_num_key_heads
        key_dim, value_dim = config.linear_key_head_dim, config.linear_value_head_dim
        channels = 2 * key_heads * key_dim + heads * value_dim
        conv = at.tensor("conv1d.weight", (channels, 1, width))[:, 0]
        return DeltaNet(
            inputs=Projections(
                at.linear(hidden, {"in_proj_qkv": channels, "in_proj_z": heads * value_dim}),
                torch.cat([at.tensor(f"in_proj_{gate}.weight", (heads, hidden)) for gate in "ba"]),
            ),
            conv_weight=F.pad(conv, (TAPS + 1 - width, 0)).T.contiguous(),
            a_log=at.tensor("A_log", (heads,), torch.float32),
            dt_bias=at.tensor("dt_bias", (heads,), torch.float32),
            norm=at.norm("norm", value_dim, eps),
            out=at.linear(heads * value_dim, {"out_proj": hidden}),
            key_heads=key_heads,
            key_dim=key_dim,
            value_dim=value_dim,
        )

    def mixture(at: Weights) -> Mixture:
        count = config.num_experts
        experts = at.experts(hidden, config.moe_intermediate_size, count, config.num_experts_per_tok, "silu")
        rows = torch.cat(
            [at.tensor("gate.weight", (count, hidden)), at.tensor("shared_expert_gate.weight", (1, hidden))]
        )
        shared = (at / "shared_expert").mlp(hidden, config.shared_expert_intermediate_size, "silu")
        # cuBLAS is slow unless the logits' rows are aligned.
        return Mixture(F.pad(rows, (0, 0, 0, -len(rows) % 16)), experts, shared)

    def layer(at: Weights, kind: str) -> Layer:
        return Layer(
            kind,
            mixer_norm=norm(at, "input_layernorm"),
            mixer=delta_net(at / "linear_attn") if kind == "linear_attention" else attention(at / "self_attn"),
            mlp_norm=norm(at, "post_attention_layernorm"),
            mlp=mixture(at / "mlp") if routed else (at / "mlp").mlp(hidden, config.intermediate_size, "silu"),
        )

    embedding, head = weights.embedding_and_head(config)
    layers = [layer(weights / f"layers.{number}", kind) for number, kind in enumerate(config.layer_types)]
    if not mtp:
        return Decoder(embedding, layers, norm(weights, "norm"), head)
    predictor = Predictor(
        embedding_norm=norm(mtp, "pre_fc_norm_embedding"),
        hidden_norm=norm(mtp, "pre_fc_norm_hidden"),
        fc=mtp.linear(2 * hidden, {"fc": hidden}),
        layer=layer(mtp / "layers.0", "full_attention"),
        norm=norm(mtp, "norm"),
    )
    return MtpDecoder(embedding, layers, norm(weights, "norm"), head, predictor=predictor)
