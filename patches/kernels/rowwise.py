"""Fused norms, gates and rotary positions. Norms and gates quantize on their way out, if asked to."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import quantized
from ..quantized import Feed, QuantizedRows, Rows
from ..rowwise import Activation, Branch, HeadNorms, Norm

_FP8_MAX, _INT8_MAX = tl.constexpr(quantized.FP8_MAX), tl.constexpr(quantized.INT8_MAX)
_MIN_PEAK = tl.constexpr(quantized.MIN_PEAK)
# A pass has a multiple of this many rows (`Shape`'s `align`), so no kernel masks rows.
ROW_TILE = 16


def outputs(like: Tensor, width: int, feed: Feed) -> tuple[Rows, tuple[Tensor | None, ...]]:
    """An operation's result, and the three pointers that `store` takes."""
    tokens = len(like)
    plain = like.new_empty((tokens, width)) if feed.exact or not feed.block else None
    if not feed.block:
        assert plain is not None
        return plain, (plain, None, None)
    groups = -(-width // feed.block)
    values = like.new_empty((tokens, groups * feed.block), dtype=feed.dtype)
    scales = like.new_empty((groups, tokens), dtype=torch.float32)
    return QuantizedRows(values, scales, plain), (plain, values, scales)


@triton.jit
def _scale_of(peak, values):
    return tl.maximum(peak, _MIN_PEAK) / (_INT8_MAX if values.dtype.element_ty.is_int() else _FP8_MAX)


@triton.jit
def _rounded(y, values):
    """`y` in the type that `values` points to. A conversion to an integer alone would round toward zero."""
    if values.dtype.element_ty.is_int():
        y += tl.where(y < 0, -0.5, 0.5)
    return y.to(values.dtype.element_ty)


@triton.jit
def store(y, rows, column, plain, values, scales, tokens, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Writes the fp32 tile `y`, which starts at `column` and is zero past `WIDTH`."""
    R: tl.constexpr = y.shape[0]
    C: tl.constexpr = y.shape[1]
    columns = column + tl.arange(0, C)[None, :]
    if plain is not None:
        tl.store(plain + rows[:, None] * WIDTH + columns, y, mask=columns < WIDTH)
    if values is not None:
        GROUPS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
        grouped = tl.reshape(y, (R, C // BLOCK, BLOCK))
        scale = _scale_of(tl.max(tl.abs(grouped), 2), values)
        codes = _rounded(tl.reshape(grouped * (1 / scale)[:, :, None], (R, C)), values)
        tl.store(values + rows[:, None] * (GROUPS * BLOCK) + columns, codes, mask=columns < GROUPS * BLOCK)
        groups = column // BLOCK + tl.arange(0, C // BLOCK)[None, :]
        tl.store(scales + groups * tokens + rows[:, None], scale, mask=groups < GROUPS)


@triton.jit
def _norm(
    residual, branch, branch_weight, weight, total, plain, values, scales, tokens, branch_stride, branch_eps, scale,
    eps, WIDTH: tl.constexpr, C: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, C)[None, :]
    inside = columns < WIDTH
    x = tl.load(residual + row * WIDTH + columns, mask=inside, other=0)
    if branch is not None:
        added = tl.load(branch + row * branch_stride + columns, mask=inside, other=0).to(tl.float32)
        if branch_weight is not None:
            added *= tl.rsqrt(tl.sum(added * added) / WIDTH + branch_eps)
            added *= tl.load(branch_weight + columns, mask=inside, other=0)
        x = ((x + added) * scale).to(x.dtype)
        tl.store(total + row * WIDTH + columns, x, mask=inside)
    y = x.to(tl.float32)
    y *= tl.rsqrt(tl.sum(y * y) / WIDTH + eps)
    y *= tl.load(weight + columns, mask=inside, other=0)
    store(y, row + tl.arange(0, 1), 0, plain, values, scales, tokens, WIDTH, BLOCK)


def norm(residual: Tensor, branch: Branch | None, norm: Norm, feed: Feed) -> tuple[Tensor, Rows]:
    tokens, width = residual.shape
    out, pointers = outputs(residual, width, feed)
    total = torch.empty_like(residual) if branch else residual
    rows, inner, scale = (branch.rows, branch.norm, branch.scale) if branch else (None, None, 1.0)
    columns = max(triton.next_power_of_2(width), 128)
    _norm[(tokens,)](
        residual, rows, inner.weight if inner else None, norm.weight, total, *pointers, tokens,
        0 if rows is None else rows.stride(0), inner.eps if inner else 0.0, scale, norm.eps,
        width, columns, feed.block, num_warps=8 if columns > 4096 else 4,
    )  # fmt: skip
    return total, out


@triton.jit
def activate(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "sigmoid":
        return tl.sigmoid(x)
    elif ACTIVATION == "silu":
        return x * tl.sigmoid(x)
    else:  # GELU: (1 + tanh(u)) / 2 is sigmoid(2u).
        return x * tl.sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))


@triton.jit
def _gate(
    x, gate, weight, plain, values, scales, tokens, x_stride, gate_stride, eps, GATE_HEAD: tl.constexpr,
    ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, DIM: tl.constexpr, R: tl.constexpr, C: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    ACROSS: tl.constexpr = (WIDTH + C - 1) // C
    rows = (tl.program_id(0) // ACROSS).to(tl.int64) * R + tl.arange(0, R)
    column = tl.program_id(0) % ACROSS * C
    columns = column + tl.arange(0, C)[None, :]
    inside = columns < WIDTH
    y = tl.load(x + rows[:, None] * x_stride + columns, mask=inside, other=0).to(tl.float32)
    if gate is not None:
        places = columns if GATE_HEAD == DIM else columns // DIM * GATE_HEAD + columns % DIM
        g = tl.load(gate + rows[:, None] * gate_stride + places, mask=inside, other=0).to(tl.float32)
        if weight is not None:
            heads = y if C == DIM else tl.reshape(y, (R * C // DIM, DIM))
            heads *= tl.rsqrt(tl.sum(heads * heads, 1) / DIM + eps)[:, None] * tl.load(weight + tl.arange(0, DIM))
            y = heads if C == DIM else tl.reshape(heads, (R, C))
        y *= activate(g, ACTIVATION)
    store(y, rows, column, plain, values, scales, tokens, WIDTH, BLOCK)


def gate(x: Tensor, gate: Tensor | None, activation: Activation | None, norm: Norm | None, feed: Feed) -> Rows:
    tokens, heads, dim = x.shape
    width = heads * dim
    out, pointers = outputs(x, width, feed)
    columns = max(dim, 128) if norm else 128
    gate_stride, gate_head = (0, dim) if gate is None else (gate.stride(0), gate.stride(1) if heads > 1 else dim)
    _gate[(tokens // ROW_TILE * -(-width // columns),)](
        x, gate, norm.weight if norm else None, *pointers, tokens, x.stride(0), gate_stride,
        norm.eps if norm else 0.0, gate_head, activation, width, dim, ROW_TILE, columns, feed.block, num_warps=4,
    )  # fmt: skip
    return out


@triton.jit
def _quantize_whole_rows(x, values, scales, stride, WIDTH: tl.constexpr, PADDED: tl.constexpr, C: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, C)
    y = tl.load(x + row * stride + columns, mask=columns < WIDTH, other=0).to(tl.float32)
    scale = _scale_of(tl.max(tl.abs(y)), values)
    tl.store(values + row * PADDED + columns, _rounded(y * (1 / scale), values), mask=columns < PADDED)
    tl.store(scales + row, scale)


def quantize(x: Tensor, group: int, dtype: torch.dtype = quantized.FP8) -> QuantizedRows:
    """`x` is `[tokens, width]`. A group is 64 or 128 wide, or else the whole row."""
    tokens, width = x.shape
    if group >= width:
        out, (_, values, scales) = outputs(x, width, Feed(group, dtype=dtype))
        columns = triton.next_power_of_2(group)
        warps = min(max(columns // 1024, 4), 16)
        _quantize_whole_rows[(tokens,)](x, values, scales, x.stride(0), width, group, columns, num_warps=warps)
    else:
        out = gate(x[:, None], None, None, None, Feed(group, dtype=dtype))
    assert isinstance(out, QuantizedRows)
    return out


@triton.jit
def _turn_heads(
    x, weight, out, cos, sin, row, tile, stride, eps, HEAD_STRIDE: tl.constexpr, HEADS: tl.constexpr,
    DIM: tl.constexpr, PAIRS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    heads = tile * TILE + tl.arange(0, TILE)[:, None]
    dims = tl.arange(0, DIM)
    x += row * stride + heads * HEAD_STRIDE
    y = tl.load(x + dims[None, :], mask=heads < HEADS, other=0).to(tl.float32)
    if weight is not None:
        inverse = tl.rsqrt(tl.sum(y * y, 1) / DIM + eps)[:, None]
        y *= tl.load(weight + dims)[None, :]
    if PAIRS > 0:
        turns = dims < 2 * PAIRS
        RUN: tl.constexpr = PAIRS & -PAIRS  # The largest power of two that divides it.
        partners = tl.max_contiguous(tl.multiple_of((dims + PAIRS) % (2 * PAIRS), RUN), RUN)
        other = tl.load(x + partners[None, :], mask=(heads < HEADS) & turns[None, :], other=0).to(tl.float32)
        along = tl.load(cos + row * PAIRS + dims % PAIRS, mask=turns, other=1)
        across = tl.load(sin + row * PAIRS + dims % PAIRS, mask=turns, other=0) * tl.where(dims < PAIRS, -1, 1)
        if weight is not None:
            across *= tl.load(weight + partners)
        y = y * along[None, :] + other * across[None, :]
    if weight is not None:
        y *= inverse
    tl.store(out + (row * HEADS + heads) * DIM + dims[None, :], y, mask=heads < HEADS)


@triton.jit
def _rope(
    q, k, v, q_weight, k_weight, v_weight, q_out, k_out, v_out, cos, sin, stride, eps, Q_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAIRS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    Q_TILES: tl.constexpr = (HEADS + TILE - 1) // TILE
    TILES: tl.constexpr = Q_TILES + (KV_HEADS + TILE - 1) // TILE
    row, tile = (tl.program_id(0) // TILES).to(tl.int64), tl.program_id(0) % TILES
    if tile < Q_TILES:
        _turn_heads(q, q_weight, q_out, cos, sin, row, tile, stride, eps, Q_STRIDE, HEADS, DIM, PAIRS, TILE)
    else:
        _turn_heads(k, k_weight, k_out, cos, sin, row, tile - Q_TILES, stride, eps, DIM, KV_HEADS, DIM, PAIRS, TILE)
        if v_weight is not None:
            _turn_heads(v, v_weight, v_out, cos, sin, row, tile - Q_TILES, stride, eps, DIM, KV_HEADS, DIM, 0, TILE)


def rope(q: Tensor, k: Tensor, v: Tensor, norms: HeadNorms, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`q`, `k` and `v` are parts of one GEMM, so they have one row stride; their norms have one `eps`."""
    (tokens, heads, dim), kv_heads, pairs = q.shape, k.shape[1], cos.shape[1]
    if dim != triton.next_power_of_2(dim):
        raise ValueError(f"no kernel for heads of size {dim}")
    outs = q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape) if norms.v else v
    weights = [norm.weight if norm else None for norm in (norms.q, norms.k, norms.v)]
    tile = min(max(2048 // dim, 1), 16)
    _rope[(tokens * (-(-heads // tile) + -(-kv_heads // tile)),)](
        q, k, v, *weights, *outs, cos, sin, q.stride(0), norms.q.eps if norms.q else 0.0,
        q.stride(1), heads, kv_heads, dim, pairs, tile, num_warps=2,
    )  # fmt: skip
    return outs
