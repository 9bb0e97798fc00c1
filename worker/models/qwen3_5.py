"""Qwen3.5: Gated DeltaNet layers, with every fourth one gated attention."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...patches.delta import Gates, Projections
from ...patches.fp8 import Feed, Rows
from ...patches.layout import CHUNK
from ...patches.linear import Linear
from ...patches.ops import Ops
from ...patches.resident import TAPS, Kind, Place, RecurrentKind
from ...patches.rowwise import HeadNorms, Norm
from .base import Unsupported
from .blocks import Attention, Layer, Widths, rotary_of
from .decoder import Decoder
from .passes import Pass
from .weights import Weights


@dataclass(frozen=True)
class DeltaNet:
    inputs: Projections
    conv_weight: Tensor
    a_log: Tensor
    dt_bias: Tensor
    norm: Norm
    out: Linear
    key_heads: int
    key_dim: int
    value_dim: int

    @property
    def feed(self) -> Feed:
        return replace(self.inputs.qkv_z.feed, exact=True)

    @property
    def operations(self) -> set[str]:
        return {"project", "conv", "delta"}

    @property
    def widths(self) -> Widths:
        heads, channels = len(self.a_log), self.conv_weight.shape[1]
        inputs = self.inputs.qkv_z.rows + 2 * heads
        # The convolution's result and the output; a chunk's two squares, and four factors in fp32.
        mixing = channels + heads * (self.value_dim + 2 * CHUNK + 8)
        return Widths(inputs, inputs, mixing, 2 * heads * self.value_dim, inputs + heads * self.value_dim)

    def remembers(self, dtype: torch.dtype) -> Kind:
        return RecurrentKind(len(self.a_log) * self.value_dim * self.key_dim, self.conv_weight.shape[1])

    def project(self, x: Rows, run: Pass, rows: slice) -> Sequence[Tensor]:
        qkv, z, b, a = run.ops.project(x, self.inputs)
        return qkv, z.unflatten(1, (-1, self.value_dim)), b, a

    def mix(self, inputs: Sequence[Tensor], run: Pass, place: Place, last: bool) -> Sequence[Tensor]:
        (qkv, z, b, a), keys = inputs, self.key_heads * self.key_dim
        q, k, v = run.ops.conv(qkv, self.conv_weight, place, run.layout).tensor_split([keys, 2 * keys], 1)
        q, k, v = q.unflatten(1, (-1, self.key_dim)), k.unflatten(1, (-1, self.key_dim)), v.unflatten(1, z.shape[1:])
        y = run.ops.delta(q, k, v, Gates(b, a, self.a_log, self.dt_bias), place, run.layout)
        return run.narrow(y, last), run.narrow(z, last)

    def output(self, mixed: Sequence[Tensor], ops: Ops) -> Tensor:
        return self.out(ops.gate(mixed[0], mixed[1], "silu", self.norm, self.out.feed))[0]


def build(config: Any, weights: Weights) -> Decoder:
    if config.hidden_act != "silu":
        raise Unsupported(f"the activation {config.hidden_act!r}")
    if (width := config.linear_conv_kernel_dim) > TAPS + 1:
        raise Unsupported(f"a convolution over {width} tokens")
    hidden, eps, dim = config.hidden_size, config.rms_norm_eps, config.head_dim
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

    def layer(at: Weights, kind: str) -> Layer:
        return Layer(
            kind,
            mixer_norm=norm(at, "input_layernorm"),
            mixer=delta_net(at / "linear_attn") if kind == "linear_attention" else attention(at / "self_attn"),
            mlp_norm=norm(at, "post_attention_layernorm"),
            mlp=(at / "mlp").mlp(hidden, config.intermediate_size, "silu"),
        )

    embedding, head = weights.embedding_and_head(config)
    layers = [layer(weights / f"layers.{number}", kind) for number, kind in enumerate(config.layer_types)]
    return Decoder(embedding, layers, norm(weights, "norm"), head)
