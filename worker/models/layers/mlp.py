"""The gated MLP."""

from dataclasses import dataclass

from torch import Tensor

from ....patches.linear import DenseLinear, Linear
from ....patches.ops import Ops
from ....patches.quantized import Feed, Rows
from ....patches.rowwise import Activation
from ....patches.scaled import ScaledLinear


@dataclass(frozen=True)
class Mlp:
    gate_up: Linear
    down: Linear
    activation: Activation

    @property
    def feed(self) -> Feed:
        return self.gate_up.feed

    @property
    def operations(self) -> set[str]:
        """Only our own GEMMs, in bf16 and in FP8 on Hopper, take the gate into their epilogue."""
        layer = self.gate_up
        ours = isinstance(layer, DenseLinear) or (isinstance(layer, ScaledLinear) and layer.hopper)
        return {"gate", "expand"} if ours and layer.bias is None else {"gate"}

    def width(self, fused: bool) -> float:
        hidden, inner, fed = self.down.parts[0].stop, self.gate_up.rows // 2, self.down.feed.size
        return fed * hidden + (fed * inner + hidden if fused and "expand" in self.operations else (2 + fed) * inner)

    def __call__(self, x: Rows, residual: Tensor, ops: Ops) -> Tensor:
        return self.down(ops.expand(x, self.gate_up, self.activation, self.down.feed, ops.gate))[0]
