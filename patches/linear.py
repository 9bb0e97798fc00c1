"""Linear layers, one kind for each scheme. A layer merges the projections that share an input."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate, chain
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from . import int4, quantized
from .int4 import Packed
from .quantized import PLAIN, Feed, Rows

# The rows of a weight that are converted at a time, which bounds what loading needs above the weights.
SLAB = 2048
# On a CPU, a GEMM of at most this many rows takes less time than converting its weight would.
FEW_ROWS = 16


@dataclass(frozen=True)
class StoredFp8:
    """A weight that its checkpoint holds as FP8 or INT8, with a scale for each block of `height` by `width`."""

    values: Tensor
    scales: Tensor
    height: int
    width: int


Weight = Tensor | StoredFp8 | Packed


def dense(weight: Weight) -> Tensor:
    if isinstance(weight, StoredFp8):
        return quantized.dequantize_blocks(weight.values, weight.scales, weight.height, weight.width)
    if isinstance(weight, Packed):
        whole = torch.empty(len(weight), weight.inputs, device=weight.codes.device)
        for span, slab in weight.slabs(SLAB):
            whole[span] = int4.dequantize(slab)
        return whole
    return weight


def shape_of(weight: Weight) -> tuple[int, ...]:
    if isinstance(weight, Packed):
        return len(weight), weight.inputs
    return tuple((weight.values if isinstance(weight, StoredFp8) else weight).shape)


def split(weight: Weight, outputs: Sequence[int]) -> Sequence[Weight]:
    """The projections that a checkpoint stores as one. They stay quantized, unless a block of scales spans two."""
    if isinstance(weight, Packed):
        return [weight[end - size : end] for size, end in zip(outputs, accumulate(outputs), strict=True)]
    if not isinstance(weight, StoredFp8) or any(size % weight.height for size in outputs[:-1]):
        return dense(weight).split(list(outputs))
    scales = weight.scales.split([-(-size // weight.height) for size in outputs])
    pairs = zip(weight.values.split(list(outputs)), scales, strict=True)
    return [replace(weight, values=values, scales=scales) for values, scales in pairs]


@cache
def _cpu_multiplies_bf16() -> bool:
    return torch.ops.mkldnn._is_mkldnn_bf16_supported() if torch.backends.mkldnn.is_available() else False


def multiply(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`. A CPU without bf16 units gets the same sums much sooner in fp32."""
    if x.is_cpu and len(x) > FEW_ROWS and not _cpu_multiplies_bf16():
        return F.linear(x.float(), weight.float()).to(x.dtype)
    return F.linear(x, weight)


class Linear(ABC):
    """Takes its weights one at a time, so that no more than one is ever held unconverted."""

    weight: Tensor
    feed: Feed = PLAIN
    # Whether its GEMM can be captured in a CUDA graph.
    replays = True
    # The most temporary memory that its GEMM takes, whatever the number of rows.
    workspace_bytes = 0
    # The share of its outputs that a token computes: under 1 in a stack of experts.
    share = 1.0

    def __init__(self, outputs: Sequence[int], bias: Tensor | None, align: int = 1) -> None:
        """Each part starts at a multiple of `align`, so that no block of scales spans two."""
        self.parts: list[slice] = []
        self.rows = 0
        for size in outputs:
            self.parts.append(slice(self.rows, self.rows + size))
            self.rows += -(-size // align) * align
        self.bias = None
        if bias is not None:
            self.bias = bias.new_zeros(self.rows)
            for part, values in zip(self.parts, bias.split(list(outputs)), strict=True):
                self.bias[part] = values

    @abstractmethod
    def matmul(self, x: Rows) -> Tensor: ...

    def _with_parts(self, weights: Iterable[Weight]) -> Iterator[tuple[slice, Weight]]:
        """On the `meta` device there is nothing to fill in."""
        return iter(()) if self.weight.is_meta else zip(self.parts, weights, strict=True)

    def section(self, number: int, count: int) -> Self:
        """A view of one of the `count` equal layers, without biases, that this one stacks."""
        section = copy(self)
        section.rows, section.parts = self.rows // count, self.parts[: len(self.parts) // count]
        for name, value in vars(self).items():
            if isinstance(value, Tensor):
                setattr(section, name, value.unflatten(0, (count, -1))[number])
        return section

    def tensors(self) -> list[Tensor]:
        return [value for value in vars(self).values() if isinstance(value, Tensor)]

    def __call__(self, x: Rows) -> list[Tensor]:
        """`[tokens, outputs]` for each part, as views of one GEMM."""
        y = self.matmul(x)
        if self.bias is not None:
            y += self.bias
        return [y[:, part] for part in self.parts]


class DenseLinear(Linear):
    def __init__(
        self,
        weights: Iterable[Weight],
        inputs: int,
        outputs: Sequence[int],
        bias: Tensor | None,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(outputs, bias)
        self.weight = torch.empty(self.rows, inputs, device=device, dtype=dtype)
        for part, weight in self._with_parts(weights):
            self.weight[part] = dense(weight)

    def matmul(self, x: Rows) -> Tensor:
        return multiply(quantized.exact(x), self.weight)


class Int8Linear(Linear):
    """LLM.int8() through bitsandbytes. Outlier columns are chosen for the whole pass, and multiplied in bf16."""

    # Finding the outliers makes the host wait for the device.
    replays = False
    _OUTLIER = 6.0

    def __init__(
        self, weights: Iterable[Weight], inputs: int, outputs: Sequence[int], bias: Tensor | None, device: torch.device
    ) -> None:
        from bitsandbytes.functional import int8_vectorwise_quant

        super().__init__(outputs, bias)
        self.weight = torch.empty(self.rows, inputs, device=device, dtype=torch.int8)
        self.scales = torch.empty(self.rows, device=device)
        for part, weight in zip(self.parts, weights, strict=True):
            self.weight[part], self.scales[part], _ = int8_vectorwise_quant(dense(weight).half().contiguous())

    def matmul(self, x: Rows) -> Tensor:
        x, ops = quantized.exact(x), torch.ops.bitsandbytes
        values, scales, outliers = ops.int8_vectorwise_quant(x.half().contiguous(), self._OUTLIER)
        return ops.int8_mixed_scaled_mm(x, values, self.weight, scales, self.scales, outliers)[0]


class Int4Linear(Linear):
    """Weights of 4 bits, against bf16 activations. Without `quantizes`, unpacked weights stay in bf16."""

    def __init__(
        self,
        weights: Iterable[Weight],
        inputs: int,
        outputs: Sequence[int],
        bias: Tensor | None,
        device: torch.device,
        quantizes: bool = True,
    ) -> None:
        super().__init__(outputs, bias)
        self.inputs = inputs
        # Neighbouring parts are one GEMM, unless they differ in kind, in their groups or in their inputs' order.
        runs: list[list[Any]] = []
        for weight in weights:
            piece = weight if isinstance(weight, Packed) else dense(weight)
            if isinstance(piece, Tensor):
                piece = int4.join([*map(int4.quantize, piece.split(SLAB))]) if quantizes else piece.bfloat16()
            last = runs[-1][-1] if runs else None
            differs = isinstance(last, Packed) and isinstance(piece, Packed) and not last.joins(piece)
            if differs or type(last) is not type(piece):
                runs.append([])
            runs[-1].append(piece)
        self.pieces = [int4.join(run) if isinstance(run[0], Packed) else torch.cat(run) for run in runs]
        packed = [piece for piece in self.pieces if isinstance(piece, Packed)]
        self.weight = packed[0].codes if packed else torch.empty(0, 0, dtype=torch.uint8, device=device)
        self._multiply, workspace = int4.matmul, int4.workspace_bytes
        if device.type == "cuda":
            from .kernels import int4 as kernels

            self._multiply, workspace = kernels.matmul, kernels.workspace_bytes
        self.workspace_bytes = max(map(workspace, packed), default=0)
        # A CPU would unpack the whole weight for each step of a generation, so it holds a copy for torch's own GEMM.
        # A stack of experts has more parts than q, k and v, and gets no copy: torch cannot multiply a section of one.
        self.for_few_rows = {
            number: int4.ForCpu.of(piece)
            for number, piece in enumerate(self.pieces)
            if isinstance(piece, Packed) and device.type == "cpu" and len(outputs) <= 3
        }

    @property
    def is_uniform(self) -> bool:
        """Whether it is one piece with its inputs in their own order, as the grouped GEMMs of experts need."""
        return len(self.pieces) == 1 and getattr(self.pieces[0], "order", None) is None

    def section(self, number: int, count: int) -> Self:
        section, (piece,) = copy(self), self.pieces
        section.rows, section.parts = self.rows // count, self.parts[: len(self.parts) // count]
        section.pieces, section.for_few_rows = [piece[number * section.rows : (number + 1) * section.rows]], {}
        return section

    def tensors(self) -> list[Tensor]:
        held = [vars(piece).values() if isinstance(piece, Packed) else [piece] for piece in self.pieces]
        held += [(each.codes, each.grids) for each in self.for_few_rows.values()]
        return [value for value in chain(*held, [self.bias]) if isinstance(value, Tensor)]

    def matmul(self, x: Rows) -> Tensor:
        x = quantized.exact(x)
        y = x.new_empty(len(x), self.rows)
        outs = y.split([len(piece) for piece in self.pieces], 1)
        for number, (piece, out) in enumerate(zip(self.pieces, outs, strict=True)):
            if len(x) <= FEW_ROWS and number in self.for_few_rows:
                self.for_few_rows[number].matmul(x, out)
            elif isinstance(piece, Packed):
                self._multiply(x, piece, out)
            elif x.is_cuda:
                torch.mm(x, piece.T, out=out)
            else:
                out.copy_(multiply(x, piece))
        return y
