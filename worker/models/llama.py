"""Builds Llama, and the architectures that differ from it by their config's settings and by a few flags."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ...patches.rowwise import Activation, HeadNorms, Norm
from ..loading.weights import Weights
from .decoder import Decoder, FeedForward, Layer, Mixer
from .layers.attention import Attention
from .layers.mixture import Mixture
from .passes import Rotary

_ACTIVATIONS = ("silu", "gelu_pytorch_tanh")


@dataclass
class Llama:
    """The flags are the differences from Llama that a config does not state. A subclass replaces whole blocks."""

    # What it reads of a config, beyond the sizes that every architecture has.
    SETTINGS: ClassVar[str] = """
        attention_bias mlp_bias sliding_window no_rope_layers query_pre_attn_scalar final_logit_softcapping
        attention_multiplier embedding_multiplier residual_multiplier logits_scaling
        num_experts num_local_experts num_experts_per_tok moe_intermediate_size norm_topk_prob mlp_only_layers
        decoder_sparse_step
    """
    # The settings of which only some values are implemented, with those values.
    ONLY: ClassVar[dict[str, tuple[Any, ...]]] = {"hidden_act": _ACTIVATIONS, "hidden_activation": _ACTIVATIONS}

    config: Any
    qkv_bias: bool = False
    qk_norms: bool = False
    # Each query head is followed by a gate for its output.
    gated: bool = False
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
    # Layers share these, so that a pass computes their cosines and sines once.
    _rotaries: dict[tuple[str, bool], Rotary] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.hidden: int = self.config.hidden_size
        self.activation: Activation = self.setting("hidden_act") or self.config.hidden_activation
        # Granite multiplies each block's output by this. Dividing the residual stream by it instead changes no norm's
        # result, once `eps` is divided by its square.
        self.residual_factor: float = self.setting("residual_multiplier", 1.0)
        self.eps: float = self.config.rms_norm_eps / self.residual_factor**2

    def setting(self, key: str, default: Any = None) -> Any:
        """Like transformers, it ignores a key of config.json that belongs to another architecture."""
        return getattr(self.config, key) if hasattr(type(self.config), key) else default

    def build(self, weights: Weights) -> Decoder:
        config, count = self.config, self.config.num_hidden_layers
        embedding, head = weights.embedding_and_head(config, self.setting("final_logit_softcapping"))
        usual = "sliding_attention" if self.setting("sliding_window") else "full_attention"
        kinds = self.setting("layer_types") or [usual] * count
        layers = [self.layer(weights / f"layers.{number}", number, kinds[number]) for number in range(count)]
        final_norm = self.norm(weights, "norm")
        if not weights.readout:
            final_norm.weight.div_(self.setting("logits_scaling", 1.0))
        scale = self.hidden**0.5 if self.scales_embedding else self.setting("embedding_multiplier", 1.0)
        return Decoder(embedding, layers, final_norm, head, embedding_scale=scale / self.residual_factor)

    def layer(self, at: Weights, number: int, kind: str) -> Layer:
        after = self.norms_after
        mlp = self.hidden, self.setting("intermediate_size"), self.activation, self.setting("mlp_bias"), self.fused
        return Layer(
            mixer_norm=self.norm(at, "input_layernorm"),
            mixer=self.mixer(at, number, kind),
            after_mixer=self.norm(at, "post_attention_layernorm") if after else None,
            mlp_norm=self.norm(at, "pre_feedforward_layernorm" if after else "post_attention_layernorm"),
            mlp=(routed := self.mixture(at, number)) or (at / "mlp").mlp(*mlp),
            after_mlp=self.norm(at, "post_feedforward_layernorm") if after and not routed else None,
            kind=f"{kind} with experts" if routed else kind,
        )

    def norm(self, at: Weights, name: str, size: int | None = None) -> Norm:
        return at.norm(name, size or self.hidden, self.eps, self.norm_offset)

    def mixer(self, at: Weights, number: int, kind: str) -> Mixer:
        # Despite its name, SmolLM3's `no_rope_layers` has a 1 for each layer that has rotary positions.
        turns = not (listed := self.setting("no_rope_layers")) or bool(listed[number])
        return self.attention(at / "self_attn", self.config, kind, turns)

    def attention(self, at: Weights, config: Any, kind: str, turns: bool = True, v_proj: bool = True) -> Attention:
        """`config` has this layer's heads. Without `v_proj`, the values come from the keys' projection."""
        dim = getattr(config, "head_dim", None) or self.hidden // config.num_attention_heads
        q, kv, bias = config.num_attention_heads * dim, config.num_key_value_heads * dim, self.setting("attention_bias")
        sizes = {"q_proj": 2 * q if self.gated else q, "k_proj": kv} | ({"v_proj": kv} if v_proj else {})
        # The kernels have no tiles for heads between 64 and 128, such as Phi-3-mini's 96. Zeros would change a norm.
        padding = 128 - dim if 64 < dim < 128 and not self.qk_norms else 0
        if (kind, turns) not in self._rotaries:
            self._rotaries[kind, turns] = self._rotary(config, kind, dim, turns, at.device)
        return Attention(
            qkv=at.linear(self.hidden, sizes, bias or self.qkv_bias, "qkv_proj" if self.fused else None),
            out=at.linear(q, {"o_proj": self.hidden}, bias),
            dim=dim + padding,
            padding=padding,
            rotary=self._rotaries[kind, turns],
            scale=self.setting("attention_multiplier", self.setting("query_pre_attn_scalar", dim) ** -0.5),
            norms=HeadNorms(*(self.norm(at, name, dim) for name in ("q_norm", "k_norm") if self.qk_norms)),
            window=self.setting("sliding_window") if kind == "sliding_attention" else None,
            gated=self.gated,
        )

    def _rotary(self, config: Any, kind: str, dim: int, turns: bool, device: torch.device) -> Rotary:
        layer_type = kind if kind in config.rope_parameters else None
        rope = config.rope_parameters[kind] if layer_type else config.rope_parameters
        if rope["rope_type"] == "default":
            dim = int(dim * rope.get("partial_rotary_factor", 1.0)) if self.partial_rotary else dim
            frequencies, scaling = 1.0 / rope["rope_theta"] ** (torch.arange(0, dim, 2) / dim), 1.0
        else:
            frequencies, scaling = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, layer_type=layer_type)
        return Rotary(frequencies.to(device), scaling) if turns else Rotary(0 * frequencies.to(device), 1.0)

    def mixture(self, at: Weights, number: int) -> FeedForward | None:
        """What takes the place of a layer's MLP, and of any norm after that."""
        return None


class Qwen3Moe(Llama):
    def mixture(self, at: Weights, number: int) -> Mixture | None:
        config, count, at = self.config, self.config.num_experts, at / "mlp"
        if not count or number in config.mlp_only_layers or (number + 1) % config.decoder_sparse_step:
            return None
        sizes = self.hidden, config.moe_intermediate_size, count, config.num_experts_per_tok
        experts = replace(at.experts(*sizes, self.activation), normalises=config.norm_topk_prob)
        return Mixture(at.tensor("gate.weight", (count, self.hidden)), experts)


class GraniteMoe(Llama):
    def mixture(self, at: Weights, number: int) -> Mixture:
        config, count, at = self.config, self.config.num_local_experts, at / "block_sparse_moe"
        sizes = self.hidden, config.intermediate_size, count, config.num_experts_per_tok
        # The published checkpoints have the names that transformers once gave these tensors.
        if at.stores("input_linear.weight"):
            experts = at.experts(*sizes, self.activation, ("input_linear.weight", "output_linear.weight"))
            return Mixture(at.tensor("router.layer.weight", (count, self.hidden)), experts)
        return Mixture(at.tensor("router.weight", (count, self.hidden)), at.experts(*sizes, self.activation))
