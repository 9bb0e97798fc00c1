"""XAttention: each tile of queries walks the list of key blocks that the estimate kept for it."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..attention import KeysValues
from ..card import is_roomy
from ..sparse import BLOCK, Sparsity, visible_blocks
from .attention import ROOMY, TIGHT, Tiles
from .estimate import Kept, choose
from .tiles import blocks, fitted
from .tree import fold

_BLOCK = tl.constexpr(BLOCK)

# Tree attention's tiles, but for smaller heads, which let two programs share an SM.
_ROOMY = ROOMY | {64: Tiles(64, 128, 64, 4, 2), 128: Tiles(128, 64, 128, 8, 2, registers=128)}


@triton.jit(do_not_specialize=["tokens", "causal"])
def _sparse(
    queries, keys, values, out, kept, counts, width, tokens, causal, scale, GROUP: tl.constexpr, DIM: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, V: tl.constexpr,
):  # fmt: skip
    PARTS: tl.constexpr = DIM // V
    # Programs that run together share a head of keys and values, for L2's sake. Late rows, which see most, go first.
    kv_head, part = tl.program_id(2), tl.program_id(0) % PARTS
    head = kv_head * GROUP + tl.program_id(0) // PARTS
    first_row = (tl.num_programs(1) - 1 - tl.program_id(1)) * M
    k_column, v_column = kv_head * DIM, kv_head * DIM + part * V
    row = head * tl.cdiv(tokens, _BLOCK) + first_row // _BLOCK
    kept += row.to(tl.int64) * width
    others = tl.load(counts + row) - 1

    q = queries.load([first_row, head * DIM])
    acc = tl.zeros((M, V), tl.float32)
    peak = tl.full((M,), -1e30, tl.float32)
    total = tl.zeros((M,), tl.float32)

    # Only the last of the list can be the causal diagonal, or reach past the end. It goes first, because in
    # the other order ptxas serializes the matmuls of large heads.
    last_seen = tl.where(causal != 0, first_row + tl.arange(0, M), tokens - 1)
    start = tl.load(kept + others).to(tl.int32) * _BLOCK
    for first in range(start, tl.minimum(start + _BLOCK, tokens), N):
        scores = tl.dot(q, keys.load([first, k_column]).T)
        scores = tl.where(first + tl.arange(0, N)[None, :] <= last_seen[:, None], scores, -float("inf"))
        acc, peak, total = fold(acc, peak, total, scores, values, first, v_column, scale)

    # Each index is loaded a step ahead. A load that waited for it would cost the pipeline half of its stages.
    block = tl.load(kept).to(tl.int32)
    for done in range(0, others * _BLOCK, N):
        first = block * _BLOCK + done - done // _BLOCK * _BLOCK
        block = tl.load(kept + (done + N) // _BLOCK).to(tl.int32)
        scores = tl.dot(q, keys.load([first, k_column]).T)
        acc, peak, total = fold(acc, peak, total, scores, values, first, v_column, scale)
    out.store([first_row, head * DIM + part * V], (acc * (1 / total)[:, None]).to(q.dtype))


def attend(q: Tensor, own: KeysValues, out: Tensor, scale: float, causal: bool, kept: Kept) -> None:
    tokens, heads, dim = q.shape
    kv_heads = own.keys.shape[1]
    tiles = (_ROOMY if is_roomy(q.device) else TIGHT)[dim]
    fitted(_sparse[heads // kv_heads * (dim // tiles.values), triton.cdiv(tokens, tiles.queries), kv_heads])(
        blocks(q, tiles.queries, dim), blocks(own.keys, tiles.keys, dim), blocks(own.values, tiles.keys, tiles.values),
        blocks(out, tiles.queries, tiles.values), kept.blocks, kept.counts, kept.blocks.shape[2], tokens, int(causal),
        scale * math.log2(math.e), heads // kv_heads, dim, tiles.queries, tiles.keys, tiles.values,
        num_warps=tiles.warps, num_stages=tiles.stages, maxnreg=tiles.registers,
    )  # fmt: skip


def sparse(q: Tensor, own: KeysValues, out: Tensor, scale: float, causal: bool, sparsity: Sparsity) -> Tensor:
    tokens, heads, dim = q.shape
    if dim not in _ROOMY:
        raise ValueError(f"no kernel for heads of size {dim}")
    kept = choose(q, own.keys, scale, causal, sparsity)
    attend(q, own, out, scale, causal, kept)
    return kept.counts.sum(dtype=torch.int32) / (heads * visible_blocks(tokens, causal))
