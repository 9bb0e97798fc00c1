"""GEMMs with weights of 4 bits: unpacked in registers for few rows, and into a workspace for cuBLAS for many."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..card import count_sms, is_roomy
from ..int4 import BLOCK, Packed

_BLOCK = tl.constexpr(BLOCK)
# Under the bits of bf16's 128, a code reads as 128 + code. So two weights cost a shift, a mask, an add and a multiply.
# The last two are written as `fma`, the only form that cards before Hopper have.
_DEQUANTIZE = tl.constexpr(
    "{ .reg .b32 pair, one, nil; mov.b32 one, 0x3f803f80; mov.b32 nil, 0x80008000;"
    + "".join(
        f"shr.b32 pair, $4, {4 * nibble}; lop3.b32 pair, pair, 0x000f000f, 0x43004300, 0xea;"
        f"fma.rn.bf16x2 pair, pair, one, $5; fma.rn.bf16x2 ${nibble}, pair, $6, nil;"
        for nibble in range(4)
    )
    + "}"
)


@dataclass(frozen=True)
class _Tile:
    rows: int
    columns: int
    warps: int
    stages: int
    # How many programs fill an SM. Where the tiles are fewer, each is split along the inputs.
    per_sm: int


# By the most tokens that each serves.
_TILES = {
    16: _Tile(16, 128, 4, 4, 2),
    32: _Tile(32, 128, 4, 4, 2),
    64: _Tile(64, 128, 4, 4, 2),
    512: _Tile(128, 128, 4, 3, 2),
}
# The taller tiles do not fit in a smaller card's shared memory.
_SMALL_TILES = {16: _TILES[16], 128: _TILES[32]}
_MOST_SPLITS = 16
# For cuBLAS: the weights that are unpacked at a time and, under activation order, the tokens reordered at a time.
_SLAB_WEIGHTS, _SLAB_TOKENS = 96 << 20, 4096


@triton.jit
def dequantize(halves, grids, columns, outputs, GROUPS: tl.constexpr, DTYPE: tl.constexpr):
    """One block of C outputs, `[C, BLOCK]`, which has `GROUPS` groups. Each of `halves` `[C, 32]` holds four codes."""
    C: tl.constexpr = halves.shape[0]
    grid = tl.load(grids + (columns[:, None] * GROUPS + tl.arange(0, GROUPS)[None, :]), (columns < outputs)[:, None], 0)
    if GROUPS > 1:  # Each of a row's four threads has eight halves, which go through the groups in order.
        grid = grid[:, None, :, None].broadcast_to(C, 4, GROUPS, 8 // GROUPS).reshape(C, 32)
    zeros, scales = grid & 15, (grid & -16).to(tl.float32, bitcast=True).to(DTYPE)
    if tl.bfloat16 == DTYPE:
        offsets = (zeros | 0xC300).to(tl.int16).to(DTYPE, bitcast=True)  # -(128 + zero)
        a, b, c, d = tl.inline_asm_elementwise(
            _DEQUANTIZE, "=r,=r,=r,=r,r,r,r", [halves, offsets, scales], (tl.bfloat16,) * 4, is_pure=True, pack=2
        )
    else:
        a, b = ((halves & 15) - zeros) * scales, ((halves >> 4 & 15) - zeros) * scales
        c, d = ((halves >> 8 & 15) - zeros) * scales, ((halves >> 12 & 15) - zeros) * scales
    # This undoes `int4.pack` and moves nothing: each thread already holds what a tensor core expects of it.
    return tl.join(tl.join(a, c), tl.join(b, d)).reshape(C, 4, 4, 2, 4).permute(0, 2, 4, 1, 3).reshape(C, _BLOCK)


@triton.jit
def _weights(codes, grids, at, columns, outputs, GROUPS: tl.constexpr, DTYPE: tl.constexpr):
    """Loads and dequantizes a block, whose first output is `at` outputs into `codes` and `grids`."""
    halves = tl.load(
        codes + at * 32 + (columns[:, None] * 32 + tl.arange(0, 32)[None, :]), (columns < outputs)[:, None]
    )
    return dequantize(halves, grids + at * GROUPS, columns, outputs, GROUPS, DTYPE)


@triton.jit(do_not_specialize=["tokens"])
def _matmul(
    x, codes, grids, out, sums, tokens, outputs, inputs, block_stride, GROUPS: tl.constexpr, out_stride,
    R: tl.constexpr, C: tl.constexpr, STAGES: tl.constexpr, RAGGED: tl.constexpr,
):  # fmt: skip
    """Computes the transpose, since only a tensor core's left operand can come from registers."""
    rows, columns = tl.program_id(0) * R + tl.arange(0, R), tl.program_id(1) * C + tl.arange(0, C)
    split, splits, blocks = tl.program_id(2), tl.num_programs(2), tl.cdiv(inputs, _BLOCK)
    inner, live = tl.arange(0, _BLOCK)[None, :], (rows < tokens)[:, None]
    acc = tl.zeros((C, R), tl.float32)
    for block in tl.range(split * blocks // splits, (split + 1) * blocks // splits, num_stages=STAGES):
        first, at = block * _BLOCK, block * block_stride
        present = live & (inner < inputs - first) if RAGGED else live
        xs = tl.load(x + first + (rows[:, None] * inputs + inner), present, 0.0)
        acc = tl.dot(_weights(codes, grids, at, columns, outputs, GROUPS, xs.dtype), xs.T, acc)
    inside = live & (columns < outputs)[None, :]
    if splits == 1:
        tl.store(out + rows[:, None] * out_stride + columns[None, :], acc.T, inside)
    else:
        tl.store(sums + (split * tokens + rows[:, None]) * outputs + columns[None, :], acc.T, inside)


@triton.jit(do_not_specialize=["splits"])
def _add(sums, out, splits, outputs, out_stride, C: tl.constexpr, MOST: tl.constexpr):
    """Adds the splits in one order, so that the result does not depend on which ended first."""
    row, tokens, columns = tl.program_id(1), tl.num_programs(1), tl.program_id(0) * C + tl.arange(0, C)
    total = tl.zeros((C,), tl.float32)
    for split in tl.static_range(MOST):
        total += tl.load(sums + (split * tokens + row) * outputs + columns, (columns < outputs) & (split < splits), 0.0)
    tl.store(out + row * out_stride + columns, total, columns < outputs)


@triton.jit
def _unpack(codes, grids, out, outputs, inputs, block_stride, GROUPS: tl.constexpr, C: tl.constexpr):
    at, columns = tl.program_id(0) * block_stride, tl.program_id(1) * C + tl.arange(0, C)
    weights = _weights(codes, grids, at, columns, outputs, GROUPS, out.dtype.element_ty)
    inner = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    inside = (columns < outputs)[:, None] & (inner < inputs)
    tl.store(out + columns[:, None] * inputs + inner, weights, inside)


def _ordered(x: Tensor, weight: Packed) -> Tensor:
    return x.contiguous() if weight.order is None else x.index_select(1, weight.order)


def _operands(weight: Packed) -> tuple[Tensor, Tensor]:
    return weight.codes.view(torch.int16), weight.grids


def _sizes(weight: Packed) -> tuple[int, ...]:
    """The kernels' arguments from `outputs` to `GROUPS`."""
    return len(weight), weight.inputs, weight.codes.stride(0) // 64, weight.grids.shape[2]


def _few(x: Tensor, weight: Packed, out: Tensor, tile: _Tile) -> None:
    (tokens, outputs), blocks = out.shape, len(weight.grids)
    down, across = -(-tokens // tile.rows), -(-outputs // tile.columns)
    splits = max(1, min(tile.per_sm * count_sms(x.device) // (down * across), blocks // 2, _MOST_SPLITS))
    sums = x.new_empty((splits, tokens, outputs) if splits > 1 else 1, dtype=torch.float32)
    _matmul[down, across, splits](
        _ordered(x, weight), *_operands(weight), out, sums, tokens, *_sizes(weight), out.stride(0), tile.rows,
        tile.columns, tile.stages, weight.inputs % BLOCK > 0, num_warps=tile.warps,
    )  # fmt: skip
    if splits > 1:
        _add[-(-outputs // 512), tokens](sums, out, splits, outputs, out.stride(0), 512, _MOST_SPLITS)


def _slab_height(weight: Packed) -> int:
    slabs = -(-len(weight) * weight.inputs // _SLAB_WEIGHTS)
    return -(-len(weight) // (256 * slabs)) * 256


def _many(x: Tensor, weight: Packed, out: Tensor) -> None:
    height = _slab_height(weight)
    workspace = x.new_empty(height, weight.inputs)
    for span, slab in weight.slabs(height):
        _unpack[len(slab.grids), -(-len(slab) // 64)](*_operands(slab), workspace, *_sizes(slab), 64)
        torch.mm(x, workspace[: len(slab)].T, out=out[:, span])


def matmul(x: Tensor, weight: Packed, out: Tensor) -> None:
    """Writes `x @ weight.T` to `out`, `[tokens, outputs]`."""
    tiles = _TILES if is_roomy(x.device) else _SMALL_TILES
    if tile := next((tile for most, tile in tiles.items() if len(x) <= most), None):
        _few(x, weight, out, tile)
    elif weight.order is None:
        _many(x, weight, out)
    else:
        for rows, results in zip(x.split(_SLAB_TOKENS), out.split(_SLAB_TOKENS), strict=True):
            _many(_ordered(rows, weight), weight, results)


def workspace_bytes(weight: Packed) -> int:
    """The most that `matmul` allocates, over all numbers of tokens."""
    sums = 4 * count_sms(weight.codes.device) * max(t.per_sm * t.rows * t.columns for t in _TILES.values())
    ordered = 0 if weight.order is None else 2 * _SLAB_TOKENS * weight.inputs
    return max(sums, 2 * _slab_height(weight) * weight.inputs) + ordered
