"""Linear layers whose weights and activations both have 8 bits, with a scale for each block: FP8 and INT8."""

from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from . import card
from .linear import FEW_ROWS, SLAB, Linear, StoredFp8, Weight, dense, multiply
from .quantized import FP8, MIN_PEAK, Feed, QuantizedRows, Rows, dequantize_blocks, quantize_blocks, quantize_reference

# The rows and the elements of a tile of results that stays in a CPU's L2 cache while the groups are added up.
_CPU_ROWS, _CPU_TILE = 256, 2**18


class ScaledLinear(Linear):
    """`scales` has one entry for each block of `height` outputs by `width` inputs of `weight`."""

    scales: Tensor
    height: int
    width: int
    # If set, a further factor for each output, which a GEMM applies once at its end.
    row_scales: Tensor | None = None
    # Whether torch's own GEMM serves it on this card. If not, ours in Triton does.
    cublas = False
    # Whether `kernels/hopper_gemm.py` serves it.
    hopper = False

    def _fill(self, weights: Iterable[Weight]) -> None:
        for part, weight in self._with_parts(weights):
            if isinstance(weight, StoredFp8) and self._has_blocks_of(weight):
                self._put(part.start, weight.values, weight.scales)
                continue
            for index, slab in enumerate(dense(weight).split(SLAB)):
                row = part.start + index * SLAB
                if self.row_scales is not None:
                    self.row_scales[row:][: len(slab)] = peaks = slab.abs().amax(1).float().clamp_(min=MIN_PEAK)
                    slab = slab / peaks[:, None]
                self._put(row, *quantize_blocks(slab, self.height, self.width, self.weight.dtype))

    def _has_blocks_of(self, stored: StoredFp8) -> bool:
        return (stored.values.dtype, stored.height, stored.width) == (self.weight.dtype, self.height, self.width)

    def _put(self, row: int, values: Tensor, scales: Tensor) -> None:
        self.weight[row:][: len(values), : values.shape[1]] = values
        self.scales[row // self.height :][: len(scales), : scales.shape[1]] = scales

    def dequantized(self, first_row: int = 0, rows: int | None = None) -> Tensor:
        """The weight in fp32, from a row at which a block starts."""
        weight = self.weight[first_row:][:rows]
        scales = self.scales[first_row // self.height :][: -(-len(weight) // self.height)]
        weight = dequantize_blocks(weight, scales, self.height, self.width)
        return weight if self.row_scales is None else weight.mul_(self.row_scales[first_row:][: len(weight), None])

    def matmul(self, x: Rows) -> Tensor:
        if self.weight.is_cpu:
            return self._on_cpu(quantize_reference(x, self.width, self.weight.dtype) if isinstance(x, Tensor) else x)

        from .kernels import gemm, rowwise

        rows = rowwise.quantize(x, self.width, self.weight.dtype) if isinstance(x, Tensor) else x
        if self.cublas:
            return cublas_matmul(rows, self.weight, self.scales, self.feed.block)
        return gemm.matmul(rows, self)

    def _on_cpu(self, x: QuantizedRows) -> Tensor:
        rows = x.dequantized()
        slabs = [F.linear(rows, self.dequantized(first, SLAB)).bfloat16() for first in range(0, self.rows, SLAB)]
        return torch.cat(slabs, 1)


class Fp8Linear(ScaledLinear):
    """FP8 weights with a scale for each square `block`, or for each row; activations are quantized to match."""

    def __init__(
        self,
        weights: Iterable[Weight],
        inputs: int,
        outputs: Sequence[int],
        bias: Tensor | None,
        device: torch.device,
        block: int | None,
    ) -> None:
        align = block or 16
        super().__init__(outputs, bias, align)
        columns = -(-inputs // align) * align
        self.feed = Feed(block)
        self.height, self.width = (block, block) if block else (1, columns)
        self.cublas = not block or (block == 128 and card.has_block_gemm(device))
        self.hopper = block == 128 and card.runs_gluon(device) and not card.forced.triton_gemm
        self.weight = torch.zeros(self.rows, columns, device=device, dtype=FP8)
        # cuBLAS reads block scales four at a time along the inputs, and is silently wrong without the padding.
        groups = -(-columns // block // 4) * 4 if block else 1
        self.scales = torch.ones(self.rows // self.height, groups, device=device, dtype=torch.float32)
        self._fill(weights)
        if device.type == "cpu":  # A CPU has no FP8 GEMM, so it holds the same values in bf16 too.
            self.expanded = torch.empty_like(self.weight, dtype=torch.bfloat16)
            for first in range(0, self.rows, SLAB):
                self.expanded[first : first + SLAB] = self.dequantized(first, SLAB)

    def _on_cpu(self, x: QuantizedRows) -> Tensor:
        return multiply(x.dequantized().bfloat16(), self.expanded)


class Int8BlockLinear(ScaledLinear):
    """INT8 weights and activations. Activations have a scale for every 128 inputs of a row.

    Weights have one for each block of 128 by 128, and one for each output. A scale for each output in each block would
    be a little more precise, but the GEMM's inner loop would be over a tenth slower.
    """

    height, width = 128, 128
    feed = Feed(width, dtype=torch.int8)

    def __init__(
        self, weights: Iterable[Weight], inputs: int, outputs: Sequence[int], bias: Tensor | None, device: torch.device
    ) -> None:
        super().__init__(outputs, bias, align=self.height)
        groups = -(-inputs // self.width)
        self.weight = torch.zeros(self.rows, groups * self.width, device=device, dtype=torch.int8)
        self.scales = torch.ones(self.rows // self.height, groups, device=device, dtype=torch.float32)
        self.row_scales = self.scales.new_ones(self.rows)
        self._fill(weights)

    def _on_cpu(self, x: QuantizedRows) -> Tensor:
        """An integer GEMM for each group. Without AVX-512 VNNI, torch's is a plain loop that suits only a few rows."""
        if len(x.values) > FEW_ROWS and not torch.cpu._is_vnni_supported():
            return super()._on_cpu(x)
        out = torch.empty(len(x.values), self.rows, dtype=torch.bfloat16)
        height = -(-len(out) // -(-len(out) // _CPU_ROWS))
        width = _CPU_TILE * torch.get_num_threads() // height // 64 * 64
        assert self.row_scales is not None
        by_output = self.scales.T.repeat_interleave(self.height, 1) * self.row_scales
        for row in range(0, len(out), height):
            rows = slice(row, row + height)
            inputs = list(zip(x.values[rows].split(self.width, 1), x.scales[:, rows, None], strict=True))
            for column in range(0, self.rows, width):
                columns = slice(column, column + width)
                weights = zip(self.weight[columns].T.split(self.width), by_output[:, columns], strict=True)
                total = torch.zeros(out[rows, columns].shape)
                for (values, scales), (weight, weight_scales) in zip(inputs, weights, strict=True):
                    total.addcmul_(torch.ops.aten._int_mm(values, weight).float().mul_(weight_scales), scales)
                out[rows, columns] = total
        return out


def cublas_matmul(x: QuantizedRows, weight: Tensor, scales: Tensor, block: int | None) -> Tensor:
    """torch's own FP8 GEMM: blocks of 128 on Hopper, or with no `block` a scale for each row."""
    kind = F.ScalingType
    x_kind, weight_kind = (kind.BlockWise1x128, kind.BlockWise128x128) if block else (kind.RowWise, kind.RowWise)
    return F.scaled_mm(x.values, weight.T, x.scales.T, x_kind, scales.T, weight_kind, use_fast_accum=not block)
