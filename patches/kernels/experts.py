"""A mixture of experts in five launches, none of which the host waits for: route, sort, two grouped GEMMs, combine.

A pick is one token's use of one expert, numbered `token * chosen + rank`. The first GEMM gathers an expert's tokens and
applies the gated activation, and the second applies the router's weight. Both write a row for each pick, and a token's
rows are then summed in a fixed order, so a result never depends on timing.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..card import is_roomy
from ..experts import Experts, Shared
from ..int4 import Packed
from ..linear import Int4Linear, Linear
from ..quantized import QuantizedRows, Rows
from ..scaled import ScaledLinear
from .int4 import dequantize
from .rowwise import activate, outputs, quantize, store

# A tile's outputs and the inputs that it takes at a time, in bf16. In 8 bits, both are the size of a block of scales.
_COLUMNS, _INNER = 128, 64
# A tile's picks: the first of these that is at least twice an expert's average number of picks, or else the last.
_HEIGHTS = (16, 32, 64)
# The tokens that `_sort` takes at a time.
_SCAN = 2048
# The tokens of a program of `_route`, and the outputs of one of `_combine`.
_ROUTED, _COMBINED = 4, 1024
# The picks in a tile of `hopper_gemm`, and the average for an expert from which it is faster than the tiles above.
_TILE, _HOPPER_PICKS = tl.constexpr(128), 48


@triton.jit
def _route(
    logits, scales, choices, weights, tiles, stride, EXPERTS: tl.constexpr, CHOSEN: tl.constexpr,
    NORMALISES: tl.constexpr, R: tl.constexpr, C: tl.constexpr,
):  # fmt: skip
    """Writes each pick's weight, and its expert to `choices`."""
    rows, numbers = tl.program_id(0) * R + tl.arange(0, R)[:, None], tl.arange(0, C)[None, :]
    inside = numbers < EXPERTS
    x = tl.load(logits + rows * stride + numbers, mask=inside, other=0)
    # A padding row may hold anything. It must still choose distinct experts that exist.
    x = tl.where(inside, tl.where(x > -1e30, x, -1e30), -float("inf"))
    shares = tl.exp(x - tl.max(x, 1)[:, None])
    rank = tl.full((R, C), -1, tl.int32)
    for place in range(CHOSEN):
        best = numbers == tl.argmax(x, 1)[:, None]
        rank, x = tl.where(best, place, rank), tl.where(best, -float("inf"), x)
    if NORMALISES:
        shares = tl.where(rank >= 0, shares, 0)
    shares /= tl.sum(shares, 1)[:, None]
    if scales is not None:
        shares *= tl.load(scales + numbers, mask=inside, other=0)
    tl.store(weights + rows * CHOSEN + rank, shares, mask=rank >= 0)
    tl.store(choices + rows * CHOSEN + rank, numbers, mask=rank >= 0)
    if tiles is not None:
        tl.store(tiles, 0)


@triton.jit
def _sort(choices, picks, counts, tiles, tokens, CHOSEN: tl.constexpr, C: tl.constexpr, SCAN: tl.constexpr):
    """One program for each expert lists its picks in `picks[expert]`, in the order of their tokens."""
    start, count = tl.program_id(0) * tokens, 0
    for first in range(0, tokens, SCAN):
        rows, ranks = first + tl.arange(0, SCAN), tl.arange(0, C)[None, :]
        chosen = tl.load(choices + rows[:, None] * CHOSEN + ranks, (rows < tokens)[:, None] & (ranks < CHOSEN), -1)
        rank = tl.max(tl.where(chosen == tl.program_id(0), ranks, -1), 1)
        own = (rank >= 0).to(tl.int32)
        tl.store(picks + start + count + tl.cumsum(own, 0) - 1, rows * CHOSEN + rank, mask=rank >= 0)
        count += tl.sum(own)
    tl.store(counts + tl.program_id(0), count)
    if tiles is not None:  # `Routing.tiles`. Their order depends on timing, and changes no result.
        entries, field = tiles + 1 + 3 * tl.atomic_add(tiles, tl.cdiv(count, _TILE), sem="relaxed"), tl.arange(0, 4)
        for first in range(0, count, _TILE):
            entry = tl.where(field == 0, start + first, tl.where(field == 1, start + count, tl.program_id(0)))
            tl.store(entries + first // _TILE * 3 + field, entry, mask=field < 3)


@triton.jit
def _find_tile(counts, tile, EXPERTS: tl.constexpr, E: tl.constexpr, R: tl.constexpr):
    """The expert that a tile of `R` picks belongs to, the tile's first place in its list, and the list's length.

    The grid is large enough for any routing. The length is 0 for the tiles that this one leaves over.
    """
    numbers = tl.arange(0, E)
    sizes = tl.load(counts + numbers, mask=numbers < EXPERTS, other=0)
    tiles = (sizes + R - 1) // R
    before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(before.to(tl.int32))
    return expert, (tile - tl.sum(tl.where(before, tiles, 0))) * R, tl.sum(tl.where(numbers == expert, sizes, 0))


@triton.jit
def _zeros(w, R: tl.constexpr, C: tl.constexpr):
    """An accumulator. Hopper's tensor cores take 64 rows on the left, so for fewer picks it is transposed.

    It is for 4-bit weights (in int16) too, since only the left operand can come from registers.
    """
    return tl.zeros((C, R) if R < 64 or w.dtype == tl.int16 else (R, C), tl.float32)


@triton.jit
def _result(acc, w, row_scales, w_row, R: tl.constexpr):
    """An accumulator as `[picks, outputs]`, times the scales of the weight's rows from `w_row` on, if it has those."""
    y = acc.T if R < 64 or w.dtype == tl.int16 else acc
    if row_scales is not None:
        y *= tl.load(row_scales + w_row + tl.arange(0, y.shape[1]))[None, :]
    return y


@triton.jit
def _add(acc, operands, x_rows, x_count, w_row, group, K: tl.constexpr, SCALE_STRIDE: tl.constexpr):
    """Adds one group of inputs to `x[x_rows] @ w[w_row:].T`. Operands that are not quantized have no scales."""
    x, x_scales, w, w_scales = operands
    R: tl.constexpr = x_rows.shape[0]
    INNER: tl.constexpr = w.block_shape[1] * (4 if w.dtype == tl.int16 else 1)
    inner = group * INNER + tl.arange(0, INNER)[None, :]
    places = x + x_rows.to(tl.int64)[:, None] * K + inner
    rows = tl.load(places) if K % INNER == 0 else tl.load(places, mask=inner < K, other=0)
    if w.dtype == tl.int16:  # 4-bit weights. `w_scales` is their grids, and `SCALE_STRIDE` a block's shape in it.
        OUTPUTS: tl.constexpr = SCALE_STRIDE[0]
        GROUPS: tl.constexpr = SCALE_STRIDE[1]
        halves, columns = w.load([group * OUTPUTS + w_row, 0]), w_row + tl.arange(0, w.block_shape[0])
        weights = dequantize(halves, w_scales + group * OUTPUTS * GROUPS, columns, OUTPUTS, GROUPS, rows.dtype)
    else:
        weights = w.load([w_row, group * INNER])
    left, right = (weights, rows.T) if R < 64 or w.dtype == tl.int16 else (rows, weights.T)
    if x_scales is None:
        return tl.dot(left, right, acc)
    else:
        w_scale = tl.load(w_scales + w_row // INNER * SCALE_STRIDE + group)
        scales = tl.load(x_scales + group * x_count + x_rows) * w_scale
        return acc + tl.dot(left, right).to(tl.float32) * (scales[None, :] if R < 64 else scales[:, None])


@triton.jit
def _expand(
    x, x_scales, w, w_scales, row_scales, picks, counts, plain, values, scales, tokens, N: tl.constexpr,
    PART: tl.constexpr, K: tl.constexpr, SCALE_STRIDE: tl.constexpr, EXPERTS: tl.constexpr, E: tl.constexpr,
    CHOSEN: tl.constexpr, R: tl.constexpr, STAGES: tl.constexpr, ACTIVATION: tl.constexpr,
):  # fmt: skip
    """An expert's gate and its up are each `N` rows of `w`, and start `PART` rows apart."""
    C: tl.constexpr = w.block_shape[0]
    ACROSS: tl.constexpr = (N + C - 1) // C
    GROUPS: tl.constexpr = (K - 1) // (w.block_shape[1] * (4 if w.dtype == tl.int16 else 1)) + 1
    expert, first, count = _find_tile(counts, tl.program_id(0) // ACROSS, EXPERTS, E, R)
    if count == 0:
        return
    # Rows past the expert's last pick repeat it, and store the same values again.
    own = tl.load(picks + expert * tokens + tl.minimum(first + tl.arange(0, R), count - 1))
    operands, column = (x, x_scales, w, w_scales), tl.program_id(0) % ACROSS * C
    gate, up = _zeros(w, R, C), _zeros(w, R, C)
    w_row = 2 * expert * PART + column
    for group in tl.range(GROUPS, num_stages=STAGES):
        gate = _add(gate, operands, own // CHOSEN, tokens, w_row, group, K, SCALE_STRIDE)
    for group in tl.range(GROUPS, num_stages=STAGES):
        up = _add(up, operands, own // CHOSEN, tokens, w_row + PART, group, K, SCALE_STRIDE)
    # Quantized weights are padded with zeros, so `y` is zero past `N` without a mask. It must not have one:
    # ptxas 12.8 writes garbage where it converts columns to FP8 that it knows to be zero.
    y = activate(_result(gate, w, row_scales, w_row, R), ACTIVATION) * _result(up, w, row_scales, w_row + PART, R)
    store(y, own.to(tl.int64), column, plain, values, scales, tokens * CHOSEN, N, C)


@triton.jit
def _contract(
    x, x_scales, w, w_scales, row_scales, picks, counts, weights, out, tokens, N: tl.constexpr, PART: tl.constexpr,
    K: tl.constexpr, SCALE_STRIDE: tl.constexpr, EXPERTS: tl.constexpr, E: tl.constexpr, CHOSEN: tl.constexpr,
    R: tl.constexpr, STAGES: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    """A program takes `SPAN` tiles of outputs in one loop, since an expert has too few inputs to fill a pipeline."""
    C: tl.constexpr = w.block_shape[0]
    ACROSS: tl.constexpr = (N + SPAN * C - 1) // (SPAN * C)
    GROUPS: tl.constexpr = (K - 1) // (w.block_shape[1] * (4 if w.dtype == tl.int16 else 1)) + 1
    expert, first, count = _find_tile(counts, tl.program_id(0) // ACROSS, EXPERTS, E, R)
    if count == 0:
        return
    places, start = first + tl.arange(0, R), tl.program_id(0) % ACROSS * SPAN * C
    own = tl.load(picks + expert * tokens + tl.minimum(places, count - 1))
    operands, shares, acc = (x, x_scales, w, w_scales), tl.load(weights + own), _zeros(w, R, C)
    for step in tl.range(tl.minimum(tl.cdiv(N - start, C), SPAN) * GROUPS, num_stages=STAGES):
        column, group = start + step // GROUPS * C, step % GROUPS
        acc = _add(acc, operands, own, tokens * CHOSEN, expert * PART + column, group, K, SCALE_STRIDE)
        if group == GROUPS - 1:
            columns = column + tl.arange(0, C)[None, :]
            inside = (places < count)[:, None] & (columns < N)
            y = _result(acc, w, row_scales, expert * PART + column, R) * shares[:, None]
            tl.store(out + own.to(tl.int64)[:, None] * N + columns, y, mask=inside)
            acc = _zeros(w, R, C)


def _operands(x: Rows, layer: Linear) -> tuple[tuple[Any, ...], tuple[Any, ...], int]:
    """A grouped GEMM's first five arguments, those from `N` to `SCALE_STRIDE`, and an expert's tiles of outputs."""
    size = layer.parts[0].stop
    held = layer.pieces[0] if isinstance(layer, Int4Linear) else layer.weight
    sizes = size, layer.rows // len(layer.parts), held.inputs if isinstance(held, Packed) else held.shape[1]
    if isinstance(held, Packed):
        weight = TensorDescriptor.from_tensor(held.codes.view(torch.int16).flatten(0, 1), [_COLUMNS, 32])
        return (x, None, weight, held.grids, None), (*sizes, tuple(held.grids.shape[1:])), -(-size // _COLUMNS)
    if not isinstance(layer, ScaledLinear):
        weight = TensorDescriptor.from_tensor(held, [_COLUMNS, _INNER])
        return (x, None, weight, None, None), (*sizes, 0), -(-size // _COLUMNS)
    x = x if isinstance(x, QuantizedRows) else quantize(x, layer.width, layer.weight.dtype)
    weight = TensorDescriptor.from_tensor(layer.weight, [layer.height, layer.width])
    tensors = x.values, x.scales, weight, layer.scales, layer.row_scales
    return tensors, (*sizes, layer.scales.stride(0)), -(-size // layer.height)


def _in_tiles(x: Rows, experts: Experts, picks: Tensor, counts: Tensor, weights: Tensor) -> Tensor:
    """Both grouped GEMMs, in any scheme and on any card: `[picks, hidden]`."""
    (count, tokens), total = picks.shape, len(weights)
    height = next((height for height in _HEIGHTS if height * count >= 2 * total), _HEIGHTS[-1])
    # Each expert that has picks may end in a partial tile.
    most, shared = total // height + min(count, total), (count, triton.next_power_of_2(count), experts.chosen, height)
    out = weights.new_empty((total, experts.hidden), dtype=x.dtype if isinstance(x, Tensor) else torch.bfloat16)
    inner, pointers = outputs(out, experts.inner, experts.down.feed)
    tensors, sizes, across = _operands(x, experts.gate_up)
    _expand[(most * across,)](
        *tensors, picks, counts, *pointers, tokens, *sizes, *shared, 3, experts.activation, num_warps=4, num_stages=3
    )
    tensors, sizes, across = _operands(inner, experts.down)
    # With the fewest picks, programs are too few to fill the SMs unless each takes just one tile of outputs.
    span, stages = (1, 3) if height == _HEIGHTS[0] else (triton.cdiv(across, 2), 4 if is_roomy(out.device) else 3)
    _contract[(most * triton.cdiv(across, span),)](
        *tensors, picks, counts, weights, out, tokens, *sizes, *shared, stages, span, num_warps=4, num_stages=stages
    )
    return out


@triton.jit
def _combine(rows, out, shared, stride, gates, gate_stride, WIDTH: tl.constexpr, CHOSEN: tl.constexpr, C: tl.constexpr):
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * C + tl.arange(0, C)
    inside, total = columns < WIDTH, tl.zeros((C,), tl.float32)
    for rank in tl.static_range(CHOSEN):
        total += tl.load(rows + (token * CHOSEN + rank) * WIDTH + columns, mask=inside)
    if shared is not None:
        weight = tl.sigmoid(tl.load(gates + token * gate_stride))
        total += tl.load(shared + token * stride + columns, mask=inside) * weight
    tl.store(out + token * WIDTH + columns, total, mask=inside)


def experts(x: Rows, logits: Tensor, experts: Experts, shared: Shared | None = None) -> Tensor:
    tokens, count, chosen, hidden = len(logits), experts.count, experts.chosen, experts.hidden
    picks, weights = logits.new_empty((count, tokens), dtype=torch.int32), logits.new_empty(tokens * chosen)
    choices, counts = torch.empty_like(weights, dtype=torch.int16), picks.new_empty(count)
    hopper = isinstance(experts.down, ScaledLinear) and experts.down.hopper and tokens * chosen >= _HOPPER_PICKS * count
    tiles = picks.new_empty(1 + 3 * (len(weights) // _TILE.value + count)) if hopper else None
    _route[(tokens // _ROUTED,)](
        logits, experts.scales, choices, weights, tiles, logits.stride(0), count, chosen, experts.normalises,
        _ROUTED, triton.next_power_of_2(count), num_warps=4,
    )  # fmt: skip
    _sort[(count,)](choices, picks, counts, tiles, tokens, chosen, triton.next_power_of_2(chosen), _SCAN, num_warps=8)
    if tiles is None:
        rows = _in_tiles(x, experts, picks, counts, weights)
    else:
        from .hopper_gemm import Routing, matmul

        routing = Routing(picks, tiles, weights)
        rows = matmul(matmul(x, experts.gate_up, experts.activation, routing), experts.down, None, routing)
    out, added = rows.new_empty((tokens, hidden)), (None, 0, None, 0)
    if shared:
        added = shared.wait(), shared.rows.stride(0), shared.gates, shared.gates.stride(0)
    _combine[tokens, triton.cdiv(hidden, _COMBINED)](rows, out, *added, hidden, chosen, _COMBINED, num_warps=4)
    return out
