"""The blocks that architectures are assembled from. They work on one flat `[tokens, hidden]` tensor."""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ...patches.attention import KeysValues
from ...patches.fp8 import PLAIN, Feed, Rows
from ...patches.layout import Layout, Shape
from ...patches.linear import DenseLinear, Linear
from ...patches.ops import Ops
from ...patches.rowwise import Activation, Branch, HeadNorms, Norm
from .base import Model, Reads, Resident, Unsupported
from .head import Head


@dataclass(frozen=True, eq=False)
class Rotary:
    frequencies: Tensor
    scaling: float

    @classmethod
    def of(cls, config: Any, dim: int, device: torch.device, layer_type: str | None = None) -> "Rotary":
        """`dim` is how many of a head's dimensions turn."""
        parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
        kind = parameters["rope_type"]
        if kind == "default":
            return cls((1.0 / parameters["rope_theta"] ** (torch.arange(0, dim, 2) / dim)).to(device), 1.0)
        # The other types change their frequencies with the length of the prompt, so a state cannot be shared.
        if kind not in ("linear", "llama3", "yarn", "proportional"):
            raise Unsupported(f"rope_type {kind!r}")
        frequencies, scaling = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
        return cls(frequencies.to(device), scaling)


def activation(name: str) -> Activation:
    if name not in ("silu", "gelu_pytorch_tanh"):
        raise Unsupported(f"the activation {name!r}")
    return name


@dataclass(frozen=True)
class Pass:
    """What each layer is handed. `past` and `kept` are by layer number."""

    layout: Layout
    ops: Ops
    past: Resident
    kept: Resident = field(default_factory=dict)
    _rotations: dict[Rotary, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def narrow(self, x: Tensor, last: bool) -> Tensor:
        """Past the `last` layer's mixing of tokens, only the rows that are read out continue."""
        return x[self.layout.readouts] if last else x

    def rotation(self, rotary: Rotary) -> tuple[Tensor, Tensor]:
        """Cosines and sines, `[tokens, pairs]`, worked out once for all layers."""
        if rotary not in self._rotations:
            angles = self.layout.positions[:, None] * rotary.frequencies
            self._rotations[rotary] = angles.cos() * rotary.scaling, angles.sin() * rotary.scaling
        return self._rotations[rotary]


class Mixer(Protocol):
    """The block of a layer through which tokens see each other."""

    @property
    def feed(self) -> Feed: ...

    @property
    def operations(self) -> set[str]: ...

    def __call__(self, x: Rows, run: Pass, layer: int, last: bool) -> Tensor:
        """From `[tokens, hidden]` to the same or, in the `last` layer, to the readout rows."""
        ...


@dataclass(frozen=True)
class Attention:
    # Gives q, k and v, or only q and k where the values come from the keys' projection.
    qkv: Linear
    out: Linear
    dim: int
    rotary: Rotary
    scale: float
    norms: HeadNorms = field(default_factory=HeadNorms)
    window: int | None = None
    # Each query head is followed by a gate for its output.
    gated: bool = False

    @property
    def feed(self) -> Feed:
        return self.qkv.feed

    @property
    def operations(self) -> set[str]:
        return {"rope", "attention"}

    def __call__(self, x: Rows, run: Pass, layer: int, last: bool) -> Tensor:
        q, *kv = (part.unflatten(1, (-1, self.dim)) for part in self.qkv(x))
        q, gate = (q[:, 0::2], q[:, 1::2]) if self.gated else (q, None)
        q, k, v = run.ops.rope(q, kv[0], kv[-1], self.norms, *run.rotation(self.rotary))
        if kept := [run.layout.shape.rows(index) for index in run.layout.shape.kept]:
            run.kept[layer] = KeysValues(*(torch.cat([x[span] for span in kept]) for x in (k, v)))
        y = run.ops.attention(q, KeysValues(k, v), run.past.get(layer), run.layout, self.scale, self.window, last)
        if gate is None:
            return self.out(y.flatten(1))[0]
        return self.out(run.ops.gate(y, run.narrow(gate, last), "sigmoid", None, self.out.feed))[0]


@dataclass(frozen=True)
class Mlp:
    gate_up: Linear
    down: Linear
    activation: Activation

    @property
    def operations(self) -> set[str]:
        """Only a plain product can take the gate into its epilogue."""
        plain = isinstance(self.gate_up, DenseLinear) and self.gate_up.bias is None
        return {"gate", "expand"} if plain else {"gate"}

    def __call__(self, x: Rows, ops: Ops) -> Tensor:
        return self.down(ops.expand(x, self.gate_up, self.activation, self.down.feed, ops.gate))[0]


@dataclass(frozen=True)
class Layer:
    kind: str
    mixer_norm: Norm
    mixer: Mixer
    mlp_norm: Norm
    mlp: Mlp
    after_mixer: Norm | None = None
    after_mlp: Norm | None = None
    scale: float = 1.0


@dataclass
class Decoder(Model):
    embedding: Tensor
    layers: list[Layer]
    final_norm: Norm
    head: Head
    embedding_scale: float = 1.0

    def __post_init__(self) -> None:
        self.device, self.dtype, self.vocabulary = self.embedding.device, self.embedding.dtype, len(self.embedding)
        self.operations = frozenset({"norm"}).union(
            *(layer.mixer.operations | layer.mlp.operations for layer in self.layers)
        )

    def forward(self, run: Pass) -> Tensor:
        """The final hidden state of the readout rows, `[readouts, hidden]`.

        A block's output joins the residual stream inside the next block's norm, where a patch can fuse the two.
        """
        residual = self.embedding.index_select(0, run.layout.tokens)
        if self.embedding_scale != 1:
            residual *= self._rounded_scale
        branch = None
        for number, layer in enumerate(self.layers):
            last = layer is self.layers[-1]
            residual, x = run.ops.norm(residual, branch, layer.mixer_norm, layer.mixer.feed)
            branch = Branch(layer.mixer(x, run, number, last), layer.after_mixer)
            residual, x = run.ops.norm(run.narrow(residual, last), branch, layer.mlp_norm, layer.mlp.gate_up.feed)
            branch = Branch(layer.mlp(x, run.ops), layer.after_mlp, layer.scale)
        hidden = run.ops.norm(residual, branch, self.final_norm, PLAIN)[1]
        assert isinstance(hidden, Tensor)
        return hidden

    @cached_property
    def _rounded_scale(self) -> float:
        """Checkpoints are trained with the scale rounded to the embedding's type."""
        return torch.tensor(self.embedding_scale, dtype=self.dtype).item()

    def score(self, shape: Shape, reads: Reads, ops: Ops, past: Resident) -> tuple[Tensor, Resident]:
        run = Pass(Layout.of(shape, self.device), ops, past)
        return self.head.read(self.forward(run)[: len(shape.readouts)], reads), run.kept

    def shallow(self) -> "Decoder":
        kinds = [layer.kind for layer in self.layers]
        return replace(self, layers=self.layers[: max(1, *map(kinds.index, kinds)) + 1])

    def parts(self) -> Iterator[Any]:
        pending: list[Any] = [self]
        while pending:
            part = pending.pop()
            if isinstance(part, list):
                pending += part
            elif isinstance(part, Tensor | Linear):
                yield part
            elif is_dataclass(part):
                yield part
                pending += [getattr(part, member.name) for member in fields(part)]
