"""The FP8 GEMM with block scales on Hopper, for dense layers and for experts, with an MLP's gate in its epilogue.

One program for each SM loops over tiles of 128 rows by two blocks of 128 outputs. Each of two warpgroups takes 64 of
the rows. One scales and adds a block's result in fp32 while the tensor cores work for the other. The loading warps run
ahead into the next tile, so the weights stream without a pause, which is all that limits experts.

With an activation, the two blocks are a gate and its up, and their result is quantized for the next GEMM.
"""

from typing import NamedTuple

import torch
import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from .. import quantized
from ..card import count_sms
from ..quantized import Feed, QuantizedRows, Rows
from ..rowwise import Activation
from ..scaled import ScaledLinear
from .hopper import blocks, claim, gather_load, release, ring, take, tma_load
from .rowwise import outputs, quantize

BLOCK = 128
_B, _STAGES = gl.constexpr(BLOCK), gl.constexpr(4)
_FP8_MAX, _MIN_PEAK = gl.constexpr(quantized.FP8_MAX), gl.constexpr(quantized.MIN_PEAK)
# About this many tiles of rows run side by side, so that a tile of weights is read from memory once for all of them.
_BAND = 16


class Routing(NamedTuple):
    """`tiles` has their number and then, for each, its start and end in `picks` and its expert."""

    picks: Tensor
    tiles: Tensor
    # The router's weight for each pick.
    weights: Tensor


@gluon.jit
def _tile(number, schedule, GATED: gl.constexpr):
    """A tile's first row and the end of its rows, its first output, and the first rows of its two blocks of weights."""
    tiles, down, across, band, rows, part = schedule
    if tiles is None:
        top, place = number // (band * across) * band, number % (band * across)
        height = gl.minimum(down - top, band)
        first, end, column, base = (top + place % height) * _B, rows, place // height, 0
    else:
        entry, column = tiles + 1 + number // across * 3, number % across
        first, end, base = gl.load(entry), gl.load(entry + 1), gl.load(entry + 2) * part
    if GATED:
        return first, end, column * _B, 2 * base + column * _B, 2 * base + column * _B + part
    else:  # After an odd number of blocks, the last tile computes its first one twice.
        return first, end, column * 2 * _B, base + column * 2 * _B, base + gl.minimum((column * 2 + 1) * _B, part - _B)


@gluon.jit
def _load(x, w, buffers, schedule, picks, per_row, groups, GATED: gl.constexpr):
    """Dense rows come by TMA. An expert's are gathered, 16 bytes to a thread."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 16], [4, 8], [gl.num_warps(), 1], [1, 0])
    lefts, rights, xs = buffers
    step = 0
    for number in range(gl.program_id(0), schedule[1] * schedule[2], gl.num_programs(0)):
        first, end, _, left, right = _tile(number, schedule, GATED)
        if picks is not None:
            rows = first + gl.arange(0, _B, gl.SliceLayout(1, LAYOUT))
            sources = gl.load(picks + rows, mask=rows < end, other=0) // per_row * groups
        for group in range(groups):
            buffer, arrived = claim(lefts, step)
            mbarrier.expect(arrived, (3 if picks is None else 2) * _B * _B)
            tma_load(w, [left, group * _B], arrived, buffer)
            tma_load(w, [right, group * _B], arrived, rights.index(step % _STAGES))
            if picks is None:
                tma_load(x, [first, group * _B], arrived, xs.index(step % _STAGES))
            else:
                starts = x + (sources + group).to(gl.int64) * _B
                places = starts[:, None] + gl.arange(0, _B, gl.SliceLayout(0, LAYOUT))[None, :]
                gather_load(xs.index(step % _STAGES), places, (rows < end)[:, None])
                async_copy.mbarrier_arrive(arrived, increment_count=False)
            step += 1


@gluon.jit
def _activate(x, ACTIVATION: gl.constexpr):
    """Both are `x / 2 * (1 + tanh(u))`. The hardware's tanh errs by 2^-11, far below the FP8 of the result."""
    half = x * 0.5
    u = half if ACTIVATION == "silu" else x * (0.7978845608028654 + 0.035677408136300125 * x * x)
    return half + half * gl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [u], gl.float32, True, 1)


@gluon.jit
def _store(out, y, rows, inside, column, width):
    """Through shared memory, so that each thread writes 16 bytes."""
    EACH: gl.constexpr = 128 // y.dtype.primitive_bitwidth
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, EACH], [EACH // 4, _B // EACH], [4, 1], [1, 0])
    rows = gl.convert_layout(gl.where(inside, rows, -1), gl.SliceLayout(1, LAYOUT))[:, None]
    columns = column + gl.arange(0, _B, gl.SliceLayout(0, LAYOUT))[None, :]
    gl.store(out + rows.to(gl.int64) * width + columns, gl.convert_layout(y, LAYOUT), (rows >= 0) & (columns < width))


@gluon.jit
def _multiply(buffers, schedule, picks, per_row, groups, scales, results, HALF: gl.constexpr, ACTIVATION: gl.constexpr):
    """A warpgroup takes one `HALF` of each tile's rows."""
    R: gl.constexpr = _B // 2
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, _B, 32])
    lefts, rights, xs = buffers
    x_scales, x_rows, w_scales, w_stride = scales
    out, out_scales, weights, width, out_rows = results
    step = 0
    for number in range(gl.program_id(0), schedule[1] * schedule[2], gl.num_programs(0)):
        first, end, column, left_row, right_row = _tile(number, schedule, ACTIVATION is not None)
        if first + HALF * R >= end:
            for idle in range(step, step + groups):
                take(lefts, idle)
                release(lefts, idle)
        else:
            rows = first + HALF * R + gl.arange(0, R, gl.SliceLayout(1, SUMS))
            inside, own = rows < end, gl.minimum(rows, end - 1)
            own = own if picks is None else gl.load(picks + own)
            by_row = x_scales + own // per_row
            by_left, by_right = w_scales + left_row // _B * w_stride, w_scales + right_row // _B * w_stride
            row_scale, left_scale, right_scale = gl.load(by_row), gl.load(by_left), gl.load(by_right)
            left = gl.zeros([R, _B], gl.float32, SUMS)
            right, zeros = left, left
            for group in range(groups):
                # The next group's scales load while this one is multiplied.
                left_factor, right_factor = row_scale * left_scale, row_scale * right_scale
                following, stage = gl.minimum(group + 1, groups - 1), (step + group) % _STAGES
                row_scale = gl.load(by_row + following * x_rows)
                left_scale, right_scale = gl.load(by_left + following), gl.load(by_right + following)
                w, x = take(lefts, step + group), xs.index(stage).slice(HALF * R, R)
                dot = hopper.warpgroup_mma(x, w.permute((1, 0)), zeros, use_acc=False)
                left += dot * left_factor[:, None]
                dot = hopper.warpgroup_mma(x, rights.index(stage).permute((1, 0)), zeros, use_acc=False)
                release(lefts, step + group)
                right += dot * right_factor[:, None]
            if ACTIVATION is None:
                if weights is not None:
                    shares = gl.load(weights + own)[:, None]
                    left, right = left * shares, right * shares
                _store(out, left.to(gl.bfloat16), own, inside, column, width)
                _store(out, right.to(gl.bfloat16), own, inside, column + _B, width)
            else:
                y = _activate(left, ACTIVATION) * right
                scale = gl.maximum(gl.max(gl.abs(y), 1), _MIN_PEAK) / _FP8_MAX
                gl.store(out_scales + column // _B * out_rows + own, scale, inside)
                _store(out, (y * (1 / scale)[:, None]).to(gl.float8e4nv), own, inside, column, width)
        step += groups


@gluon.jit(do_not_specialize=["x_rows", "out_rows", "w_stride", "groups", "part", "across", "band", "per_row"])
def _matmul_hopper(
    x, x_scales, w, w_scales, out, out_scales, picks, tiles, weights, x_rows, out_rows, width, w_stride, groups, part,
    across, band, per_row, ACTIVATION: gl.constexpr,
):  # fmt: skip
    """A layer's, or an expert's, parts start `part` rows of `w` apart. `per_row` picks share a row of `x`."""
    LOADERS: gl.constexpr = 1 if picks is None else 4
    lefts = ring(w, _STAGES, 1 if picks is None else 1 + 32 * LOADERS)
    rights = gl.allocate_shared_memory(w.dtype, [_STAGES, _B, _B], w.layout)
    buffers = lefts, rights, gl.allocate_shared_memory(w.dtype, [_STAGES, _B, _B], w.layout)
    hopper.fence_async_shared()
    schedule = tiles, gl.cdiv(x_rows, _B) if tiles is None else gl.load(tiles), across, band, x_rows, part
    scales, results = (x_scales, x_rows, w_scales, w_stride), (out, out_scales, weights, width, out_rows)
    gl.warp_specialize(
        [
            (_multiply, (buffers, schedule, picks, per_row, groups, scales, results, 0, ACTIVATION)),
            (_multiply, (buffers, schedule, picks, per_row, groups, scales, results, 1, ACTIVATION)),
            (_load, (x, w, buffers, schedule, picks, per_row, groups, ACTIVATION is not None)),
        ],
        worker_num_warps=[4, LOADERS],
        worker_num_regs=[232, 40],
    )


def matmul(x: Rows, layer: ScaledLinear, activation: Activation | None = None, routing: Routing | None = None) -> Rows:
    """In bf16 or, with an `activation`, quantized. With `routing`, `layer` stacks experts and each pick has a row."""
    x = x if isinstance(x, QuantizedRows) else quantize(x, BLOCK)
    rows = len(routing.weights) if routing else len(x.values)
    part = layer.rows // len(layer.parts) if activation or routing else layer.rows
    if activation:
        out, (_, values, scales) = outputs(x.values.new_empty(rows, 0), part, Feed(BLOCK))
    else:
        out = values = x.values.new_empty((rows, layer.parts[0].stop if routing else part), dtype=torch.bfloat16)
        scales = None
    assert values is not None
    tables = (routing.picks, routing.tiles, None if activation else routing.weights) if routing else (None,) * 3
    down = triton.cdiv(rows, BLOCK)
    band = triton.cdiv(down, max(1, round(down / _BAND)))
    # With one for every SM, the same programs would get every expert's partial tile, run ahead, and miss L2.
    programs = count_sms(layer.weight.device) - bool(routing)
    _matmul_hopper[(programs,)](
        x.values if routing else blocks(x.values, BLOCK, BLOCK), x.scales, blocks(layer.weight, BLOCK, BLOCK),
        layer.scales, values, scales, *tables, len(x.values), rows, values.shape[1], layer.scales.stride(0),
        len(x.scales), part, triton.cdiv(part, BLOCK if activation else 2 * BLOCK), band, rows // len(x.values),
        activation, num_warps=4,
    )  # fmt: skip
    return out
