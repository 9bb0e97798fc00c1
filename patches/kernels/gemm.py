"""The GEMM with block scales: in INT8, and in FP8 for the block sizes and cards that cuBLAS does not serve.

A program waits for each block's dot before it scales the result, so its tensor cores idle meanwhile. Tiles are
therefore small enough for three programs to share an SM and fill each other's gaps.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..quantized import QuantizedRows
from ..scaled import ScaledLinear

# A tile's results. It is as wide as a block of weights, so one scale serves all its columns.
_TILE, _STAGES = 64 * 128, 3
# The rows whose tiles run side by side, so that a tile of weights is read from memory once for all of them.
_BAND_ROWS = 3072


@triton.jit
def _matmul(
    x, x_scales, w, w_scales, row_scales, out, tokens, N: tl.constexpr, K: tl.constexpr, SCALE_STRIDE: tl.constexpr,
    R: tl.constexpr, BLOCK: tl.constexpr, BAND: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    ACROSS: tl.constexpr = N // BLOCK
    band, place = tl.program_id(0) // (BAND * ACROSS), tl.program_id(0) % (BAND * ACROSS)
    height = tl.minimum(tl.cdiv(tokens, R) - band * BAND, BAND)
    row, block = (band * BAND + place % height) * R, place // height
    # The last tile reads wrapped scales for its rows past the end, which are not stored.
    x_scales, w_scales = x_scales + (row + tl.arange(0, R)) % tokens, w_scales + block * SCALE_STRIDE
    acc = tl.zeros((R, BLOCK), tl.float32)
    # With `num_stages` on the loop, the scales are loaded ahead too.
    for group in tl.range(K // BLOCK, num_stages=STAGES):
        scales = tl.load(x_scales + group * tokens) * tl.load(w_scales + group)
        dot = tl.dot(x.load([row, group * BLOCK]), w.load([block * BLOCK, group * BLOCK]).T)
        acc += dot.to(tl.float32) * scales[:, None]
    if row_scales is not None:
        acc *= tl.load(row_scales + block * BLOCK + tl.arange(0, BLOCK))[None, :]
    out.store([row, block * BLOCK], acc.to(out.dtype))


def matmul(x: QuantizedRows, layer: ScaledLinear) -> Tensor:
    """`[tokens, outputs]` in bf16."""
    tokens, (outputs, inputs), block = len(x.values), layer.weight.shape, layer.width
    out, rows = layer.weight.new_empty((tokens, outputs), dtype=torch.bfloat16), _TILE // block
    _matmul[(triton.cdiv(tokens, rows) * outputs // block,)](
        TensorDescriptor.from_tensor(x.values, [rows, block]), x.scales,
        TensorDescriptor.from_tensor(layer.weight, [block, block]), layer.scales, layer.row_scales,
        TensorDescriptor.from_tensor(out, [rows, block]), tokens, outputs, inputs, layer.scales.stride(0),
        rows, block, _BAND_ROWS // rows, _STAGES, num_warps=4, num_stages=_STAGES,
    )  # fmt: skip
    return out
