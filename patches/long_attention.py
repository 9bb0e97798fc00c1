"""Attention for a long segment, which needs no tree: its queries see one run of keys, causally or in full."""

from itertools import islice

import torch
from torch import Tensor

from .attention import QUERIES, KeysValues, merged
from .layout import Shape

HEAD_SIZES = (128, 256, 512)
# A shorter pass usually replays as a CUDA graph, and leaves the two GEMMs of wide heads too few tiles.
LEAST_ROWS = 3072
# Heads of this size pass their softmax weights through memory, for this many queries at a time.
WIDE, WIDE_QUERIES = 512, 66 * 128


def long_segments(shape: Shape) -> list[int]:
    """The segments that leave tree attention: a long one, and at most two that come before it in the pass.

    Tree attention can skip only a pass's first rows, and each segment costs its own launches. Two are enough for the
    opening of a prompt. Their keys are gathered into one tensor, so a segment that is shorter than its prefix stays.
    """
    first = list(islice((index for index, segment in enumerate(shape.segments) if segment.rows), 3))
    longest = max(first, key=lambda index: shape.segments[index].rows)
    rows = shape.segments[longest].rows
    taken = [index for index in first if index <= longest]
    return taken if rows >= max(LEAST_ROWS, *(shape.segments[index].position for index in taken)) else []


def workspace_bytes(shape: Shape, kv_heads: int, dim: int) -> int:
    """In bf16: the gathered keys and values and, for wide heads, the weights with their tiles' peaks and sums."""
    keys = max((shape.segments[index].end for index in long_segments(shape)), default=0)
    return keys * (4 * kv_heads * dim + round(2.05 * WIDE_QUERIES) * (dim == WIDE))


def long_attention_reference(q: Tensor, seen: KeysValues, scale: float, causal: bool) -> Tensor:
    """Overwrites `q`, `[rows, heads, dim]`, with its result. The last keys of `seen` are those of its own rows."""
    keys, values = seen.keys.transpose(0, 1), seen.values.transpose(0, 1)
    columns = torch.arange(len(seen.keys), device=q.device)
    for part, rows in zip(q.split(QUERIES), columns[-len(q) :].split(QUERIES), strict=True):
        visible = (columns <= rows[:, None]) | (not causal)
        part.copy_(merged(part.transpose(0, 1), keys, values, visible, scale).transpose(0, 1))
    return q
