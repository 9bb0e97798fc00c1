"""Tree attention. A pass takes one launch, unless it has so few rows that the cached keys are split among the SMs."""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..attention import KeysValues
from ..card import count_sms, is_roomy
from ..kv_cache import Place
from ..layout import Layout
from .kv_cache import keep, scratch
from .rowwise import ROW_TILE
from .tiles import blocks, fitted
from .tree import walk


@dataclass(frozen=True)
class Tiles:
    queries: int
    keys: int
    # A head of 512 has no room for its whole output in registers, so two programs each compute half.
    values: int
    warps: int
    stages: int
    # A cap that lets two programs share an SM, so that one's softmax overlaps the other's matmuls.
    registers: int | None = None


# By head size. The first are tuned on an H100; the second fit the 99 KiB of shared memory of smaller cards.
ROOMY = {64: Tiles(128, 64, 64, 4, 3), 128: Tiles(128, 64, 128, 8, 3), 256: Tiles(128, 64, 256, 8, 2),
         512: Tiles(128, 32, 256, 8, 2)}  # fmt: skip
TIGHT = {64: Tiles(64, 64, 64, 4, 2), 128: Tiles(64, 32, 128, 4, 2), 256: Tiles(64, 16, 256, 4, 2),
         512: Tiles(32, 16, 256, 4, 1)}  # fmt: skip
# Where a tile meets few keys, two small programs on an SM hide each other's start and end.
_FEW_KEYS, _SHORT_PASS = Tiles(64, 64, 256, 4, 1), 2048
# A few rows under a long cached prefix leave SMs idle, so each program gets a deep pipeline and, if there are SMs for
# that, half of the output.
_LONE, _HALVED = Tiles(64, 64, 256, 4, 3), Tiles(64, 64, 128, 4, 3)
# Up to this many rows, as in a step of generation, `_split` takes the pass.
_SPLIT_ROWS, _MOST_SPLITS = 64, 32
_SPLIT = {64: Tiles(64, 64, 64, 4, 3), 128: Tiles(64, 64, 128, 4, 3), 256: _LONE, 512: Tiles(64, 32, 256, 4, 2)}


@triton.jit(do_not_specialize=["last", "skip", "kind", "layer"])
def _attention(
    queries, keys, values, out, positions, segment_of, seen_from, seen_until, parents, first_positions, subtree_ends,
    bounds, cached, next_readout, pages, kind, layer, tokens, last, skip, scale, HEADS: tl.constexpr,
    GROUP: tl.constexpr, DIM: tl.constexpr, WINDOW: tl.constexpr, M: tl.constexpr, N: tl.constexpr, V: tl.constexpr,
):  # fmt: skip
    """A program takes `M` rows of one head."""
    PARTS: tl.constexpr = DIM // V
    program = tl.program_id(0)
    head, part = program // PARTS % HEADS, program % PARTS
    # Late rows see the most keys, so they start first.
    first_row = (tl.cdiv(tokens, M) - 1 - program // (PARTS * HEADS)) * M
    last_row = tl.minimum(first_row + M, tokens) - 1
    if (last_row < skip) | ((last != 0) & (tl.load(next_readout + first_row) > last_row)):
        return
    rows, k_column = tl.minimum(first_row + tl.arange(0, M), last_row), head // GROUP * DIM
    q = queries.load([first_row, head * DIM])
    tables = positions, segment_of, seen_from, seen_until, parents, first_positions, subtree_ends, bounds, cached
    acc, _, total = walk(
        q, keys, values, k_column, k_column + part * V, rows, first_row, last_row, tables, pages, kind, layer, tokens,
        scale, 0, None, HEADS // GROUP * DIM, WINDOW, N, V,
    )  # fmt: skip
    out.store([first_row, head * DIM + part * V], (acc * (1 / total)[:, None]).to(q.dtype))


@triton.jit(do_not_specialize=["kind", "layer"])
def _split(
    queries, keys, values, sums, logs, positions, segment_of, seen_from, seen_until, parents, first_positions,
    subtree_ends, bounds, cached, pages, kind, layer, tokens, stride, scale, HEADS: tl.constexpr,
    GROUP: tl.constexpr, DIM: tl.constexpr, R: tl.constexpr, M: tl.constexpr, N: tl.constexpr, V: tl.constexpr,
):  # fmt: skip
    """A program takes `R` rows of `M // R` heads that share their keys, and one split of those keys.

    It writes its result to `sums[row, head, split]`, and the logarithm of that result's weight to `logs`.
    """
    PARTS: tl.constexpr = DIM // V
    BUNDLES: tl.constexpr = (GROUP * R + M - 1) // M
    program, first_row, split, splits = tl.program_id(0), tl.program_id(1) * R, tl.program_id(2), tl.num_programs(2)
    kv_head, bundle, part = program // (PARTS * BUNDLES), program // PARTS % BUNDLES, program % PARTS
    rows, in_group = first_row + tl.arange(0, M) % R, (bundle * M + tl.arange(0, M)) // R
    heads = kv_head * GROUP + tl.minimum(in_group, GROUP - 1)
    q = tl.load(queries + (rows * stride + heads * DIM)[:, None] + tl.arange(0, DIM)[None, :])
    tables = positions, segment_of, seen_from, seen_until, parents, first_positions, subtree_ends, bounds, cached
    acc, peak, total = walk(
        q, keys, values, kv_head * DIM, kv_head * DIM + part * V, rows, first_row, first_row + R - 1, tables, pages,
        kind, layer, tokens, scale, split, splits, HEADS // GROUP * DIM, 0, N, V,
    )  # fmt: skip
    places, real, saw_keys = (rows * HEADS + heads) * splits + split, in_group < GROUP, total > 0
    total = tl.where(saw_keys, total, 1)
    tl.store(logs + places, tl.where(saw_keys, peak + tl.log2(total), -float("inf")), mask=real & (part == 0))
    columns = part * V + tl.arange(0, V)[None, :]
    tl.store(sums + places[:, None] * DIM + columns, acc * (1 / total)[:, None], mask=(real & saw_keys)[:, None])


@triton.jit(do_not_specialize=["splits"])
def _merge(sums, logs, out, splits, DIM: tl.constexpr, S: tl.constexpr):
    """A program adds up the splits of one head of one row."""
    places, columns = tl.program_id(0) * splits + tl.arange(0, S), tl.arange(0, DIM)
    log = tl.load(logs + places, mask=tl.arange(0, S) < splits, other=-float("inf"))
    weights = tl.exp2(log - tl.max(log))
    parts = tl.load(sums + places[:, None] * DIM + columns[None, :], mask=(weights > 0)[:, None], other=0)
    tl.store(out + tl.program_id(0) * DIM + columns, tl.sum(parts * weights[:, None], 0) / tl.sum(weights))


def _tiles(q: Tensor, window: int | None, cached: bool) -> Tiles:
    tokens, heads, dim = q.shape
    if not is_roomy(q.device):
        return TIGHT[dim]
    if dim == 256 and cached and (programs := -(-tokens // _LONE.queries) * heads) <= count_sms(q.device):
        return _HALVED if 2 * programs <= count_sms(q.device) else _LONE
    return _FEW_KEYS if dim == 256 and (window or tokens <= _SHORT_PASS) else ROOMY[dim]


def _tables(layout: Layout) -> tuple[Tensor, ...]:
    return (
        layout.positions, layout.segment_of, layout.seen_from, layout.seen_until, layout.parents,
        layout.first_positions, layout.subtree_ends, layout.bounds, layout.cached,
    )  # fmt: skip


def _in_splits(q: Tensor, own: KeysValues, out: Tensor, place: Place, layout: Layout, scale: float) -> None:
    (tokens, heads, dim), kv_heads = q.shape, own.keys.shape[1]
    assert tokens % ROW_TILE == 0
    tiles, group = (_SPLIT if is_roomy(q.device) else TIGHT)[dim], heads // kv_heads
    across, down = kv_heads * -(-group * ROW_TILE // tiles.queries) * (dim // tiles.values), tokens // ROW_TILE
    splits = min(max(count_sms(q.device) // (across * down), 1), _MOST_SPLITS)
    logs = q.new_empty((tokens, heads, splits), dtype=torch.float32)
    sums = logs.new_empty((*logs.shape, dim))
    fitted(_split[across, down, splits])(
        q, blocks(own.keys, tiles.keys, dim), blocks(own.values, tiles.keys, tiles.values), sums, logs,
        *_tables(layout), layout.blocks, place.kind, place.layer, tokens, q.stride(0), scale, heads, group, dim,
        ROW_TILE, tiles.queries, tiles.keys, tiles.values, num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    _merge[(tokens * heads,)](sums, logs, out, splits, dim, _MOST_SPLITS)


def attention(
    q: Tensor,
    own: KeysValues,
    place: Place,
    layout: Layout,
    scale: float,
    window: int | None,
    last: bool,
    skip: int = 0,
) -> Tensor:
    tokens, heads, dim = q.shape
    if dim not in ROOMY:
        raise ValueError(f"no kernel for heads of size {dim}")
    out, scale = q.new_empty(q.shape), scale * math.log2(math.e)
    if layout.keeps:
        keep(own, place, layout)
    if layout.reads_cache:
        triton.set_allocator(scratch)
    if layout.reads_cache and tokens <= _SPLIT_ROWS and not window:
        _in_splits(q, own, out, place, layout, scale)
    else:
        tiles = _tiles(q, window, layout.reads_cache)
        cache = (layout.blocks, place.kind, place.layer) if layout.reads_cache else (None, 0, 0)
        fitted(_attention[(-(-tokens // tiles.queries) * heads * (dim // tiles.values),)])(
            blocks(q, tiles.queries, dim), blocks(own.keys, tiles.keys, dim),
            blocks(own.values, tiles.keys, tiles.values), blocks(out, tiles.queries, tiles.values), *_tables(layout),
            layout.next_readout, *cache, tokens, int(last), skip, scale, heads, heads // own.keys.shape[1], dim,
            window or 0, tiles.queries, tiles.keys, tiles.values, num_warps=tiles.warps, num_stages=tiles.stages,
        )  # fmt: skip
    return out[layout.readouts] if last else out
