"""Attention for heads of size 512, as two GEMMs with the softmax weights in memory between them.

A fused kernel has no room in registers for a whole head's output, so it computes every score twice. Here the first GEMM
writes the weights of each tile of keys, relative to that tile's highest score. The second multiplies them by the
values, and rescales its sums from one tile to the next. A strip is `M` rows of one head, numbered head first.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..attention import KeysValues
from ..card import count_sms
from ..long_attention import WIDE_QUERIES
from .tiles import blocks

# A tile's queries and keys, and the inputs that a GEMM takes at a time. Its values are as many as its keys.
_M, _N, _K = 128, 256, 64
# A tile whose peak is further below its row's than this, in powers of two, counts as only this far below.
# The error is far below rounding, and it keeps the rescaled sums finite.
_RANGE = tl.constexpr(60.0)


@triton.jit(do_not_specialize=["first", "strips", "tiles", "reach", "count"])
def _attention_weights(
    queries, keys, weights, peaks, totals, first, strips, tiles, reach, count, scale, HEADS: tl.constexpr,
    GROUP: tl.constexpr, DIM: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    """One program for each SM, looping over `tiles` tiles of keys for each of `strips` strips from `first` on."""
    # Tiles that every row sees whole need no mask. With a branch in one loop, ptxas would serialize the GEMM.
    clear = tl.minimum(first // HEADS * M + reach, count) // N * strips
    for MASKED in tl.static_range(2):
        start, end = clear if MASKED else 0, strips * tiles if MASKED else clear
        for number in tl.range(start + tl.program_id(0), end, tl.num_programs(0), flatten=True):
            strip, tile = number % strips, number // strips
            row, head = (first + strip) // HEADS * M, (first + strip) % HEADS
            scores = tl.zeros((M, N), tl.float32)
            for inner in range(0, DIM, K):
                q, k = queries.load([row, head * DIM + inner]), keys.load([tile * N, head // GROUP * DIM + inner])
                scores = tl.dot(q, k.T, scores)
            if MASKED:
                ends = tl.minimum(row + tl.arange(0, M) + reach, count) - tile * N
                scores = tl.where(tl.arange(0, N)[None, :] < ends[:, None], scores, -float("inf"))
            peak = tl.maximum(tl.max(scores, 1) * scale, -1e30)
            own = tl.exp2(scores * scale - peak[:, None])
            tl.store(peaks + number * M + tl.arange(0, M), peak)
            tl.store(totals + number * M + tl.arange(0, M), tl.sum(own, 1))
            weights.store([strip * M, tile * N], own.to(weights.dtype))


@triton.jit(do_not_specialize=["first", "strips", "tiles"])
def _attention_sums(
    weights, values, out, peaks, totals, first, strips, tiles, HEADS: tl.constexpr, GROUP: tl.constexpr,
    DIM: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    """A program takes `N` of a strip's outputs. `acc` and `total` are relative to `level`, the current tile's peak."""
    strip, column = tl.program_id(0) // (DIM // N), tl.program_id(0) % (DIM // N) * N
    row, head, places = (first + strip) // HEADS * M, (first + strip) % HEADS, strip * M + tl.arange(0, M)
    acc, total = tl.zeros((M, N), tl.float32), tl.zeros((M,), tl.float32)
    level = tl.load(peaks + places)
    highest = level
    for key in range(0, tiles * N, K):
        # Loaded ahead of the GEMM, which hides the wait for them.
        own_total = tl.load(totals + key // N * strips * M + places)
        next_peak = tl.load(peaks + tl.minimum(key // N + 1, tiles - 1) * strips * M + places)
        acc = tl.dot(weights.load([strip * M, key]), values.load([key, head // GROUP * DIM + column]), acc)
        if (key + K) % N == 0:
            highest = tl.maximum(highest, next_peak)
            next_level = tl.maximum(next_peak, highest - _RANGE)
            factor = tl.exp2(level - next_level)
            acc, total, level = acc * factor[:, None], (total + own_total) * factor, next_level
    out.store([row, head * DIM + column], (acc * (1 / total)[:, None]).to(out.dtype))


def attend(q: Tensor, seen: KeysValues, scale: float, reach: int) -> None:
    """Overwrites `q`. Row `r` sees the first `r + reach` keys, and `scale` gives scores in powers of two."""
    (rows, heads, dim), (count, kv_heads, _), sms = q.shape, seen.keys.shape, count_sms(q.device)
    every, most = triton.cdiv(rows, _M) * heads, min(WIDE_QUERIES // _M, sms * _N // dim)
    weights = q.new_empty((most * _M, triton.cdiv(count, _N) * _N))
    peaks, totals = q.new_empty((2, weights.numel() // _N), dtype=torch.float32)
    scoring = blocks(q, _M, _K), blocks(seen.keys, _N, _K), TensorDescriptor.from_tensor(weights, [_M, _N])
    adding = TensorDescriptor.from_tensor(weights, [_M, _K]), blocks(seen.values, _K, _N), blocks(q, _M, _N)
    sizes = heads, heads // kv_heads, dim, _M, _N, _K
    for first in range(0, every, most):
        strips = min(most, every - first)
        tiles = triton.cdiv(min(triton.cdiv(first + strips, heads) * _M - 1 + reach, count), _N)
        shared = peaks, totals, first, strips, tiles
        _attention_weights[(sms,)](*scoring, *shared, reach, count, scale, *sizes, num_warps=8, num_stages=3)
        _attention_sums[(strips * dim // _N,)](*adding, *shared, *sizes, num_warps=8, num_stages=4)
