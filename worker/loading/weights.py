"""Gives an architecture its layers, converted to the scheme, so that model code knows nothing of quantization."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ...patches.experts import Experts
from ...patches.linear import Int4Linear, Linear, Weight, dense, split
from ...patches.rowwise import Activation, Norm
from ..models.layers.mlp import Mlp
from ..models.readout import Head, Readout
from .schemes import Scheme
from .shapes import Random
from .tensors import LM_HEAD, Tensors

# Reads one of a checkpoint's tensors for a readout, by its name and shape.
Own = Callable[[str, tuple[int, ...]], Tensor]


@dataclass(frozen=True)
class Weights:
    """A source's tensors under `prefix`, read one at a time to the device. `weights / "mlp"` goes one module down."""

    source: Tensors | Random
    scheme: Scheme
    device: torch.device
    # Loads the readout that takes the place of the LM head, if one does.
    readout: Callable[[Own], Readout] | None
    prefix: str = ""
    # The LM head's whole name, since it lies outside the text model.
    head: str = LM_HEAD

    def __truediv__(self, module: str) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{module}.")

    def stores(self, name: str) -> bool:
        return self.prefix + name in self.source.names

    def _get(self, name: str, shape: tuple[int, ...], expert: int | None = None) -> Weight:
        return self.source.weight(self.prefix + name, shape, self.device, expert)

    def tensor(self, name: str, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
        """A tensor that stays in high precision: by default, the type of the activations."""
        return dense(self._get(name, shape)).to(dtype or self.scheme.activations)

    def norm(self, name: str, size: int, eps: float, offset: float = 0.0) -> Norm:
        return Norm(self.tensor(f"{name}.weight", (size,), torch.float32) + offset, eps)

    def linear(self, inputs: int, outputs: dict[str, int], bias: bool = False, fused: str | None = None) -> Linear:
        """The named projections of one input, as one layer. The checkpoint may store them as one module, `fused`."""
        sizes = list(outputs.values())
        stored = {fused: sum(sizes)} if fused else outputs
        weights = (self._get(f"{name}.weight", (size, inputs)) for name, size in stored.items())
        biases = torch.cat([self.tensor(f"{name}.bias", (size,)) for name, size in stored.items()]) if bias else None
        return self.scheme.linear(split(next(weights), sizes) if fused else weights, inputs, sizes, biases, self.device)

    def mlp(self, hidden: int, inner: int, activation: Activation, bias: bool = False, fused: bool = False) -> Mlp:
        gate_up = self.linear(hidden, {"gate_proj": inner, "up_proj": inner}, bias, "gate_up_proj" if fused else None)
        return Mlp(gate_up, self.linear(inner, {"down_proj": hidden}, bias), activation)

    def experts(
        self,
        hidden: int,
        inner: int,
        count: int,
        chosen: int,
        activation: Activation,
        stacks: tuple[str, str] = ("experts.gate_up_proj", "experts.down_proj"),
    ) -> Experts:
        """A checkpoint has them in the two tensors that `stacks` names, or as the MLPs `experts.0`, `experts.1`, …"""
        if not 0 < chosen <= count:
            raise ValueError(f"config.json sends each token to {chosen} of {count} experts")

        def read(stack: str, names: list[str], outputs: int, inputs: int) -> Iterator[Weight]:
            for number in range(count):
                if self.stores(stack):
                    weight = self._get(stack, (count, len(names) * outputs, inputs), number)
                    yield from split(weight, [outputs] * len(names))
                else:
                    yield from (self._get(f"experts.{number}.{name}.weight", (outputs, inputs)) for name in names)

        def linear(stack: str, names: list[str], outputs: int, inputs: int) -> Linear:
            sizes = [outputs] * len(names) * count
            layer = self.scheme.linear(read(stack, names, outputs, inputs), inputs, sizes, None, self.device)
            if isinstance(layer, Int4Linear) and not layer.is_uniform:
                raise ValueError(
                    "its experts have an activation order or are quantized unevenly, so they cannot stay in 4 bits; "
                    "name --scheme fp8, int8-block or bf16"
                )
            return layer

        gate_up = linear(stacks[0], ["gate_proj", "up_proj"], inner, hidden)
        return Experts(gate_up, linear(stacks[1], ["down_proj"], hidden, inner), activation, chosen)

    def embedding_and_head(self, config: Any, soft_cap: float | None = None) -> tuple[Tensor, Readout]:
        shape, root = (config.vocab_size, config.hidden_size), replace(self, prefix="")
        # A tied checkpoint may store the shared matrix under either name. If it stores both, each is read.
        names = f"{self.prefix}embed_tokens.weight", self.head
        stored = [name for name in names if root.stores(name)]
        tied = config.tie_word_embeddings and len(stored) < 2
        embedding = root.tensor(stored[0] if tied and stored else names[0], shape)

        def own(name: str, shape: tuple[int, ...]) -> Tensor:
            return root.tensor(name, shape) if name != LM_HEAD else embedding if tied else root.tensor(self.head, shape)

        return embedding, self.readout(own) if self.readout else Head(own(LM_HEAD, shape), soft_cap)
