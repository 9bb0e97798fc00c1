"""Attention over one run of keys on Hopper, scheduled as in FlashAttention-3.

One warp loads keys and values, and two warpgroups of 64 queries each work through them at their own pace. A
warpgroup computes one tile's softmax while its tensor cores multiply the previous tile's weights by the values.
"""

import math

import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ..attention import KeysValues
from ..long_attention import WIDE
from . import wide_heads
from .hopper import barriers, blocks, claim, release, ring, take, tma_load, tma_store

# A warpgroup's queries; and the elements in a tile of keys, of which shared memory holds two, and two of values.
_ROWS, _TILE = gl.constexpr(64), 64 * 256


@gluon.jit
def _fill(buffers, source, step, column):
    tile, arrived = claim(buffers, step)
    mbarrier.expect(arrived, source.block_type.nbytes)
    tma_load(source, [step * tile.shape[0], column], arrived, tile)


@gluon.jit
def _load(keys, values, k, v, steps, column):
    for step in range(steps):
        _fill(k, keys, step, column)
        _fill(v, values, step, column)


@gluon.jit
def _softmax(scores, peak, total, step, ends, scale):
    """A tile's weights, the factor for the earlier sums, and the new peak and total. A row's keys end at `ends`."""
    if ends is not None:
        columns = step * scores.shape[1] + gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))
        scores = gl.where(columns[None, :] < ends[:, None], scores, -float("inf"))
    new_peak = gl.maximum(peak, gl.max(scores, 1) * scale)
    weights, shrink = gl.exp2(scores * scale - new_peak[:, None]), gl.exp2(peak - new_peak)
    return weights, shrink, new_peak, total * shrink + gl.sum(weights, 1)


@gluon.jit
def _scaled(acc, factors):
    return acc * gl.convert_layout(factors, gl.SliceLayout(1, acc.type.layout))[:, None]


@gluon.jit
def _fold(state, q, k, v, zeros, start, end, ends, scale):
    """Each step scores one tile of keys, and adds the values of the tile before it."""
    acc, previous, shrink, peak, total = state
    for step in range(start, end):
        scoring = hopper.warpgroup_mma(q, take(k, step).permute((1, 0)), zeros, use_acc=False, is_async=True)
        acc = _scaled(acc, shrink)
        adding = hopper.warpgroup_mma(previous, take(v, step - 1), acc, is_async=True)
        scores = hopper.warpgroup_mma_wait(1, deps=[scoring])
        release(k, step)
        weights, shrink, peak, total = _softmax(scores, peak, total, step, ends, scale)
        acc, previous = hopper.warpgroup_mma_wait(0, deps=[adding, previous])
        release(v, step - 1)
        previous = gl.convert_layout(weights.to(q.dtype), previous.type.layout)
    return acc, previous, shrink, peak, total


@gluon.jit
def _attend(queries, q, arrived, k, v, steps, row, column, reach, count, scale):
    N: gl.constexpr = k[0].shape[1]
    DIM: gl.constexpr = q.shape[1]
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, N, 16])
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, DIM, 16])
    BY_ROW: gl.constexpr = gl.SliceLayout(1, SCORES)
    mbarrier.expect(arrived, queries.block_type.nbytes)
    tma_load(queries, [row, column], arrived, q)
    ends, zeros = gl.minimum(row + gl.arange(0, _ROWS, BY_ROW) + reach, count), gl.zeros([_ROWS, N], gl.float32, SCORES)
    peak, total = gl.full([_ROWS], -1e30, gl.float32, BY_ROW), gl.zeros([_ROWS], gl.float32, BY_ROW)
    mbarrier.wait(arrived, 0)
    scores = hopper.warpgroup_mma(q, take(k, 0).permute((1, 0)), zeros, use_acc=False)
    release(k, 0)
    weights, shrink, peak, total = _softmax(scores, peak, total, 0, ends, scale)
    weights = gl.convert_layout(weights.to(q.dtype), gl.DotOperandLayout(0, SUMS, 2))
    state = gl.zeros([_ROWS, DIM], gl.float32, SUMS), weights, shrink, peak, total
    # Tiles that every row sees whole need no mask.
    clear = gl.maximum(gl.minimum(row + reach, count) // N, 1)
    state = _fold(state, q, k, v, zeros, 1, clear, None, scale)
    acc, weights, shrink, _, total = _fold(state, q, k, v, zeros, clear, steps, ends, scale)
    acc = hopper.warpgroup_mma(weights, take(v, steps - 1), _scaled(acc, shrink))
    q.store(_scaled(acc, 1 / total).to(q.dtype))
    hopper.fence_async_shared()
    tma_store(queries, [row, column], q)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["reach", "count"])
def _attention_long(queries, keys, values, reach, count, scale, HEADS: gl.constexpr, GROUP: gl.constexpr):
    """A program takes 128 rows of one head. Row `r` sees the first `r + reach` of the `count` keys."""
    DIM: gl.constexpr = queries.block_type.shape[1]
    # Late rows see the most keys, so they start first.
    head, row = gl.program_id(0) % HEADS, (gl.num_programs(0) - 1 - gl.program_id(0)) // HEADS * 2 * _ROWS
    steps = gl.cdiv(gl.minimum(row + 2 * _ROWS - 1 + reach, count), keys.block_type.shape[0])
    q, arrived = gl.allocate_shared_memory(queries.dtype, [2, _ROWS, DIM], queries.layout), barriers(2, 1)
    k, v = ring(keys, 2, 1), ring(values, 2, 1)
    hopper.fence_async_shared()
    column = head * DIM
    gl.warp_specialize(
        [
            (_attend, (queries, q.index(0), arrived.index(0), k, v, steps, row, column, reach, count, scale)),
            (_attend, (queries, q.index(1), arrived.index(1), k, v, steps, row + _ROWS, column, reach, count, scale)),
            (_load, (keys, values, k, v, steps, head // GROUP * DIM)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[240, 24],
    )


def long_attention(q: Tensor, seen: KeysValues, scale: float, causal: bool) -> Tensor:
    (rows, heads, dim), (count, kv_heads, _) = q.shape, seen.keys.shape
    reach, scale = count - rows + 1 if causal else count, scale * math.log2(math.e)
    if dim == WIDE:
        wide_heads.attend(q, seen, scale, reach)
    else:
        _attention_long[(triton.cdiv(rows, 2 * _ROWS.value) * heads,)](
            blocks(q, _ROWS.value, dim), *(blocks(x, _TILE // dim, dim) for x in (seen.keys, seen.values)),
            reach, count, scale, heads, heads // kv_heads, num_warps=4,
        )  # fmt: skip
    return q
