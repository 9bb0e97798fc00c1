"""The MLP's first GEMM with the gated activation in its epilogue: here in bf16, and in `hopper_gemm.py` in FP8."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..card import count_sms, is_roomy
from ..linear import Linear
from ..quantized import Feed, Rows, exact
from ..rowwise import Activation, Gate, expand_reference
from ..scaled import ScaledLinear
from .rowwise import activate

# Below this cuBLAS, which has tiles for every height, wins by more than the separate gate costs.
_MIN_TOKENS = 1024
_ROWS, _COLUMNS, _INNER = 128, 128, 64
# The row tiles that run side by side, so that a tile of weights is read from memory once for all of them.
_BAND = 24


@triton.jit
def _expand(
    x, weight, out, tokens, N: tl.constexpr, K: tl.constexpr, ACTIVATION: tl.constexpr, R: tl.constexpr,
    C: tl.constexpr, INNER: tl.constexpr, BAND: tl.constexpr,
):  # fmt: skip
    """One program for each SM, looping over tiles. A tile's gate and up columns are one GEMM of width 2C."""
    ACROSS: tl.constexpr = (N + C - 1) // C
    down = tl.cdiv(tokens, R)
    for tile in tl.range(tl.program_id(0), down * ACROSS, tl.num_programs(0), flatten=True):
        band, place = tile // (BAND * ACROSS), tile % (BAND * ACROSS)
        height = tl.minimum(down - band * BAND, BAND)
        row, column = (band * BAND + place % height) * R, place // height * C
        acc = tl.zeros((R, 2 * C), tl.float32)
        for inner in range(0, K, INNER):
            acc = tl.dot(x.load([row, inner]), weight.load([0, column, inner]).reshape(2 * C, INNER).T, acc)
        gate, up = acc.reshape(R, 2, C).permute(0, 2, 1).split()
        out.store([row, column], (up * activate(gate, ACTIVATION)).to(out.dtype))


def expand(x: Rows, gate_up: Linear, activation: Activation, feed: Feed, gate: Gate) -> Rows:
    tokens, device = len(x if isinstance(x, Tensor) else x.values), gate_up.weight.device
    if isinstance(gate_up, ScaledLinear):
        from .hopper_gemm import BLOCK, matmul

        # cuBLAS has smaller tiles for passes that would leave half of the SMs, or of a tile, without work.
        tiles = triton.cdiv(tokens, BLOCK) * gate_up.rows // (2 * BLOCK)
        if 2 * tokens > BLOCK and 2 * tiles >= count_sms(device):
            return matmul(x, gate_up, activation)
    if isinstance(gate_up, ScaledLinear) or tokens < _MIN_TOKENS or not is_roomy(device):
        return expand_reference(x, gate_up, activation, feed, gate)
    x = exact(x)
    weight = gate_up.weight.unflatten(0, (2, -1))
    out = x.new_empty((len(x), weight.shape[1]))
    _expand[(count_sms(x.device),)](
        TensorDescriptor.from_tensor(x, [_ROWS, _INNER]), TensorDescriptor.from_tensor(weight, [2, _COLUMNS, _INNER]),
        TensorDescriptor.from_tensor(out, [_ROWS, _COLUMNS]), len(x), *weight.shape[1:], activation,
        _ROWS, _COLUMNS, _INNER, _BAND, num_warps=8, num_stages=3,
    )  # fmt: skip
    return out
