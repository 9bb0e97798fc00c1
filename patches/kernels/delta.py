"""The gated delta rule over a tree.

What a chunk can work out alone runs once for all segments: `_prepare`, and the inverse of each chunk's triangular
system, which is fla's kernel in all but short passes. Only `_scan` runs level by level. It reads a parent's final
state in place and writes one only where it is needed, whereas fla's own scan copies one in and out for every segment.
"""

import math

import torch
import triton
import triton.language as tl
from fla.ops.gated_delta_rule.chunk_fwd import chunk_gated_delta_rule_fwd_kkt_solve_kernel
from torch import Tensor

from ..delta import L2_EPS, Gates
from ..layout import CHUNK, Layout
from ..resident import Place
from .resident import find
from .tiles import blocks, is_roomy

# Beneath fla's heuristics and autotuner, so that it runs with the configuration given here and no other.
_invert = chunk_gated_delta_rule_fwd_kkt_solve_kernel.fn.fn
# It writes only the blocks of this size that touch the lower triangle; `_prepare` zeroes the others.
_INVERSE_BLOCK = 16
# fla's kernel takes as long for one chunk as for a core's worth. Up to so many tokens, `_prepare` inverts instead.
_SHORT_PASS = 3072
_L2_EPS, _LOG2_E = tl.constexpr(L2_EPS), tl.constexpr(math.log2(math.e))
# The scan's programs loop over a level's work, so that a graph serves any number of segments.
_SCAN_PROGRAMS = 264


@triton.jit
def _inverse(lower, like, T: tl.constexpr):
    """Of the identity plus the strictly lower `lower`: from blocks of 2 on the diagonal, doubled by two products.

    Its entries are at most 1, so fp16 holds them as precisely as the TF32 that fla uses.
    """
    OPERAND: tl.constexpr = tl.float32 if like == tl.float32 else tl.float16
    apart = tl.arange(0, T)[:, None] ^ tl.arange(0, T)[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0)).to(OPERAND)
    negated = (-lower).to(OPERAND)
    for level in tl.static_range(1, 6):
        below = tl.where(apart >> level == 1, negated, 0).to(OPERAND)
        inverse = tl.dot(tl.dot(inverse, below).to(OPERAND), inverse, inverse.to(tl.float32)).to(OPERAND)
    return inverse


@triton.jit
def _prepare(
    q, k, b, a, a_log, dt_bias, unit_q, unit_k, betas, decays, inverses, overlaps, bounds, chunks, stride,
    gate_stride, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, T: tl.constexpr, BLOCK: tl.constexpr,
    INVERT: tl.constexpr,
):  # fmt: skip
    """For one chunk and key head: unit queries and keys, the gates, and the decayed products of the two.

    To `INVERT` as well, a program takes one value head.
    """
    MEMBERS: tl.constexpr = 1 if INVERT else HEADS // KEY_HEADS
    segment, chunk = tl.load(chunks + 2 * tl.program_id(0)), tl.load(chunks + 2 * tl.program_id(0) + 1)
    start, end = tl.load(bounds + segment) + chunk * T, tl.load(bounds + segment + 1)
    if start >= end:
        return
    key_head = tl.program_id(1) * MEMBERS // (HEADS // KEY_HEADS)
    steps, dims = tl.arange(0, T), tl.arange(0, K)[None, :]
    rows = (start + steps).to(tl.int64)
    inside = rows < end
    source, target = rows[:, None] * stride + key_head * K + dims, (rows[:, None] * KEY_HEADS + key_head) * K + dims
    queries = tl.load(q + source, mask=inside[:, None], other=0).to(tl.float32)
    keys = tl.load(k + source, mask=inside[:, None], other=0).to(tl.float32)
    queries = (queries * (tl.rsqrt(tl.sum(queries * queries, 1) + _L2_EPS) * K**-0.5)[:, None]).to(q.dtype.element_ty)
    keys = (keys * tl.rsqrt(tl.sum(keys * keys, 1) + _L2_EPS)[:, None]).to(k.dtype.element_ty)
    tl.store(unit_q + target, queries, mask=inside[:, None])
    tl.store(unit_k + target, keys, mask=inside[:, None])
    products = tl.dot(queries, keys.T)

    for member in tl.static_range(MEMBERS):
        head = tl.program_id(1) * MEMBERS + member
        beta = tl.sigmoid(tl.load(b + rows * gate_stride + head, mask=inside, other=0).to(tl.float32))
        rate = tl.load(a + rows * gate_stride + head, mask=inside, other=0).to(tl.float32) + tl.load(dt_bias + head)
        softplus = tl.where(rate < 20, tl.log(1 + tl.exp(tl.minimum(rate, 20))), rate)
        # The decay since the chunk's start, as a base-2 logarithm.
        decay = tl.cumsum(softplus, 0) * (-_LOG2_E * tl.exp(tl.load(a_log + head)))
        tl.store(betas + rows * HEADS + head, beta, mask=inside)
        tl.store(decays + rows * HEADS + head, decay, mask=inside)
        between = tl.where(steps[:, None] >= steps[None, :], decay[:, None] - decay[None, :], -float("inf"))
        places = (rows[:, None] * HEADS + head) * T + steps[None, :]
        tl.store(overlaps + places, products * tl.exp2(between), mask=inside[:, None])
        if INVERT:
            lower = tl.dot(keys, keys.T) * (beta[:, None] * tl.exp2(between))
            tl.store(inverses + places, _inverse(lower, keys.dtype, T).to(keys.dtype), mask=inside[:, None])
        else:
            above = steps[:, None] // BLOCK < steps[None, :] // BLOCK
            tl.store(inverses + places, 0.0, mask=inside[:, None] & above)


@triton.jit
def _tile(state, first, TILE: tl.constexpr, K: tl.constexpr):
    """Pointers to `TILE` rows of a state."""
    return state + first * K + tl.arange(0, TILE)[:, None] * K + tl.arange(0, K)[None, :]


@triton.jit(do_not_specialize=["level", "kind", "layer"])
def _scan(
    q, k, v, betas, decays, inverses, overlaps, states, out, bounds, parents, slots, by_level, level_bounds, level,
    first_positions, resident_of, past_lengths, snapshots, kind, layer, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr,
    K: tl.constexpr, V: tl.constexpr, T: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Carries `TILE` rows of one head's state through a segment.

    Everything is transposed, `[value dim, token]`, so that the state and what follows from it are the left
    operands of the products, which stay in registers.
    """
    PARTS: tl.constexpr = V // TILE
    first = tl.load(level_bounds + level)
    work = (tl.load(level_bounds + level + 1) - first) * (HEADS * PARTS)
    if tl.program_id(0) >= work:
        return
    steps = tl.arange(0, T)
    for item in range(tl.program_id(0), work, tl.num_programs(0)):
        segment = tl.load(by_level + first + item // (HEADS * PARTS))
        head, column = item // PARTS % HEADS, item % (HEADS * PARTS) * TILE
        columns, key_column = column + tl.arange(0, TILE), head // (HEADS // KEY_HEADS) * K
        start, end, parent = tl.load(bounds + segment), tl.load(bounds + segment + 1), tl.load(parents + segment)
        source = states + tl.load(slots + parent, mask=parent >= 0, other=0).to(tl.int64) * (HEADS * V * K)
        if tl.load(past_lengths + parent, mask=parent >= 0, other=0) > 0:
            source = find(snapshots, tl.load(resident_of + parent), kind, layer, 0, tl.float32)[0]
        state = tl.load(_tile(source, column, TILE, K), mask=parent >= 0, other=0)

        # A kept segment runs up to its snapshot 1, if that lies within it, and then up to snapshot 0 at its end.
        number, cut = tl.load(resident_of + segment), start
        if number >= 0:
            cut += find(snapshots, number, kind, layer, 1, tl.float32)[2] - tl.load(first_positions + segment)
        for stretch in range(tl.where(cut > start, 0, 1), 2):
            # Not carried from one stretch to the next: Triton 3.6 drops a carried value that only bounds a loop.
            begin, stop = tl.where(stretch == 0, start, tl.maximum(cut, start)), tl.where(stretch == 0, cut, end)
            for row in range(begin, stop, T):
                # A segment's last chunk also loads rows of the next segment, which `inside` keeps from writing.
                inside, rows = row + steps < end, row + steps
                keys, queries, values = k.load([row, key_column]), q.load([row, key_column]), v.load([row, column])
                inverse, overlap = inverses.load([row, head * T]), overlaps.load([row, head * T])
                beta = tl.load(betas + rows * HEADS + head, mask=inside, other=0)[None, :]
                decay = tl.load(decays + rows * HEADS + head, mask=inside, other=0)[None, :]
                final = tl.load(decays + (tl.minimum(row + T, end) - 1) * HEADS + head)

                rounded = state.to(keys.dtype)
                errors = beta * (values.T - tl.exp2(decay) * tl.dot(rounded, keys.T))
                read = tl.dot(rounded, queries.T) * tl.exp2(decay)
                writes = tl.dot(errors.to(keys.dtype), inverse.T)
                read = tl.dot(writes.to(keys.dtype), overlap.T, read)
                left = tl.where(inside[None, :], tl.exp2(final - decay), 0)
                state = tl.dot((writes * left).to(keys.dtype), keys, state * tl.exp2(final))
                places = tl.cast(row, tl.int64) * (HEADS * V) + (steps[:, None] * (HEADS * V) + columns[None, :])
                tl.store(out + places, read.to(keys.dtype).T, mask=inside[:, None])
            if number >= 0:
                tl.store(
                    _tile(find(snapshots, number, kind, layer, 1 - stretch, tl.float32)[0], column, TILE, K), state
                )

        slot = tl.load(slots + segment).to(tl.int64)
        if slot >= 0:
            tl.store(_tile(states + slot * (HEADS * V * K), column, TILE, K), state)


def delta(q: Tensor, k: Tensor, v: Tensor, gates: Gates, place: Place, layout: Layout) -> Tensor:
    (tokens, key_heads, key_dim), (heads, dim) = k.shape, v.shape[1:]
    unit_q, unit_k = k.new_empty((2, *k.shape))
    betas, decays = k.new_empty((2, tokens, heads), dtype=torch.float32)
    inverses, overlaps = k.new_empty((2, tokens, heads, CHUNK))
    states = v.new_empty((max(layout.capacity.slots, 1), heads, dim, key_dim), dtype=torch.float32)
    out = v.new_empty(v.shape)
    chunks, short = len(layout.chunks) // 2, tokens <= _SHORT_PASS
    _prepare[(chunks, heads if short else key_heads)](
        q, k, gates.b, gates.a, gates.a_log, gates.dt_bias, unit_q, unit_k, betas, decays, inverses, overlaps,
        layout.bounds, layout.chunks, k.stride(0), gates.b.stride(0), key_heads, heads, key_dim, CHUNK, _INVERSE_BLOCK,
        short, num_warps=4,
    )  # fmt: skip
    if not short:
        _invert[(chunks, heads)](
            k=unit_k, g=decays, beta=betas, A=inverses, cu_seqlens=layout.bounds, chunk_indices=layout.chunks, T=tokens,
            H=key_heads, HV=heads, K=key_dim, BT=CHUNK, BC=_INVERSE_BLOCK, BK=64, USE_G=True, IS_VARLEN=True,
            num_warps=1,
        )  # fmt: skip
    tile = math.gcd(dim, 64)
    q_blocks, k_blocks, v_blocks = (
        blocks(unit_q, CHUNK, key_dim),
        blocks(unit_k, CHUNK, key_dim),
        blocks(v, CHUNK, tile),
    )
    squares = blocks(inverses, CHUNK, CHUNK), blocks(overlaps, CHUNK, CHUNK)
    # States are few and long, and gain from a deep pipeline; questions are many, and from two programs to a core.
    for level in range(layout.capacity.levels):
        _scan[(_SCAN_PROGRAMS,)](
            q_blocks, k_blocks, v_blocks, betas, decays, *squares, states, out, layout.bounds, layout.parents,
            layout.slots, layout.by_level, layout.level_bounds, level, layout.first_positions, layout.resident_of,
            layout.past_lengths, layout.blocks, place.kind, place.layer, key_heads, heads, key_dim, dim, CHUNK, tile,
            num_warps=4, num_stages=(3 if level == 0 else 2) if is_roomy(k.device) else 1,
        )  # fmt: skip
    return out
