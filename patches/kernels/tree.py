"""How a tile of queries finds its keys in the tree: the part that the attention kernels have in common.

A tile holds consecutive rows, whatever segments they belong to. It reads its own keys under a mask, then walks up the
ancestors of its first row and reads their keys in place, in the pass or in the cache.
"""

import triton
import triton.language as tl

from .kv_cache import find, has_block

# Which mask a run of keys needs.
_NONE, _ANCESTOR, _OWN = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
# The fewest keys of a cached segment that are worth a program of their own.
_LEAST_KEYS = tl.constexpr(128)


@triton.jit
def fold(acc, peak, total, scores, values, first, column, scale):
    """Folds the keys from `first` on, which have these `scores`, into the running softmax."""
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - new_peak[:, None])
    shrink = tl.exp2(peak - new_peak)
    total = total * shrink + tl.sum(weights, 1)
    return tl.dot(weights.to(values.dtype), values.load([first, column]), acc * shrink[:, None]), new_peak, total


@triton.jit
def _attend(
    acc, peak, total, q, keys, values, k_column, v_column, start, end, scale, rows, positions, facts,
    MASK: tl.constexpr, WINDOW: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """Folds the keys from `start` to `end` into the running softmax. `facts` is what their mask needs."""
    for first in range(start, end, N):
        scores = tl.dot(q, keys.load([first, k_column]).T)
        if MASK != _NONE:
            columns = first + tl.arange(0, N)
            if MASK == _OWN:
                seen_from = tl.load(facts[0] + columns, mask=columns < end, other=0)
                seen_until = tl.load(facts[1] + columns, mask=columns < end, other=0)
                visible = (seen_from[None, :] <= rows[:, None]) & (rows[:, None] < seen_until[None, :])
                if WINDOW:
                    key_positions = tl.load(facts[2] + columns, mask=columns < end, other=0)
                    visible &= positions[:, None] - WINDOW < key_positions[None, :]
            else:
                visible = facts[0][:, None] & (columns < end)[None, :]
                if WINDOW:
                    visible &= (positions - WINDOW - facts[1])[:, None] < columns[None, :]
            scores = tl.where(visible, scores, -float("inf"))
        acc, peak, total = fold(acc, peak, total, scores, values, first, v_column, scale)
    return acc, peak, total


@triton.jit
def _attend_ancestor(
    acc, peak, total, q, keys, values, k_column, v_column, start, end, scale, rows, positions, first_position,
    below, all_below, lowest, highest, WINDOW: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """The keys of an ancestor of the rows `below`. Whole blocks that every row sees go unmasked."""
    to_position = first_position - start
    clear = start
    if WINDOW:
        clear = tl.maximum(start, highest - WINDOW + 1 - to_position)
        start = tl.maximum(start, lowest - WINDOW + 1 - to_position)
    middle = tl.where(all_below, end - tl.maximum(end - clear, 0) // N * N, end)
    facts = (below, to_position)
    acc, peak, total = _attend(
        acc, peak, total, q, keys, values, k_column, v_column, start, middle, scale, rows, positions, facts,
        _ANCESTOR, WINDOW, N,
    )  # fmt: skip
    return _attend(
        acc, peak, total, q, keys, values, k_column, v_column, middle, end, scale, rows, positions, facts,
        _NONE, WINDOW, N,
    )  # fmt: skip


@triton.jit
def walk(
    q, keys, values, k_column, v_column, rows, first_row, last_row, tables, pages, kind, layer, tokens, scale, split,
    splits, WIDTH: tl.constexpr, WINDOW: tl.constexpr, N: tl.constexpr, V: tl.constexpr,
):  # fmt: skip
    """For the queries `q` of `rows`: the weighted sum of `V` values, the highest score and the sum of the weights.

    With `splits`, it takes one share of the cached keys, and only split 0 takes the keys of the pass.
    """
    row_positions, segment_of, seen_from, seen_until, parents, first_positions, subtree_ends, bounds, cached = tables
    positions = tl.load(row_positions + rows)
    lowest, highest = tl.min(positions), tl.max(positions)
    acc = tl.zeros((q.shape[0], V), tl.float32)
    peak = tl.full((q.shape[0],), -1e30, tl.float32)  # Finite, so that a row which sees no key of a block gets no NaN.
    total = tl.zeros((q.shape[0],), tl.float32)

    # A bidirectional segment that reaches out of the tile is seen whole. As the first row's, it is read as
    # an ancestor; as the last row's, it stretches the tile's own keys.
    first_segment, last_segment = tl.load(segment_of + first_row), tl.load(segment_of + last_row)
    own_start = tl.where(tl.load(seen_from + first_row) < first_row, tl.load(bounds + first_segment + 1), first_row)
    ahead = tl.load(seen_from + tl.minimum(last_row + 1, tokens - 1)) <= last_row
    own_end = tl.where(ahead, tl.load(bounds + last_segment + 1), last_row + 1)
    if splits is not None:
        own_end = tl.where(split == 0, own_end, own_start)
    acc, peak, total = _attend(
        acc, peak, total, q, keys, values, k_column, v_column, own_start, own_end, scale, rows, positions,
        (seen_from, seen_until, row_positions), _OWN, WINDOW, N,
    )  # fmt: skip

    # A cached segment has no rows, so it can also be the ancestor of a later row alone.
    segment = first_segment if pages is None else last_segment
    while segment >= 0:
        first_position, subtree_end = tl.load(first_positions + segment), tl.load(subtree_ends + segment)
        start, end = tl.load(bounds + segment), tl.minimum(tl.load(bounds + segment + 1), own_start)
        below, all_below = (start <= rows) & (rows < subtree_end), (start <= first_row) & (last_row < subtree_end)
        if splits is not None:
            end = tl.where(split == 0, end, start)
        acc, peak, total = _attend_ancestor(
            acc, peak, total, q, keys, values, k_column, v_column, start, end, scale, rows, positions,
            first_position, below, all_below, lowest, highest, WINDOW, N,
        )  # fmt: skip
        if pages is not None:
            length = tl.load(cached + segment)
            # A sliding layer has no block for a segment that lies before its window.
            if (length > 0) & has_block(pages, segment, kind):
                part_start, size, first = find(pages, segment, kind, layer, q.dtype)
                count = first_position + length - first
                low, high = count * 0, count
                if splits is not None:
                    # Short segments are not cut. Each goes to another split than its neighbour.
                    share = tl.maximum(tl.cdiv(count, splits * N) * N, _LEAST_KEYS)
                    low = tl.minimum((split + segment) % splits * share, count)
                    high = tl.minimum(low + share, count)
                if splits is None or low < high:
                    DIM: tl.constexpr = q.shape[1]
                    past_keys = tl.make_tensor_descriptor(part_start, [count, WIDTH], [WIDTH, 1], [N, DIM])
                    past_values = tl.make_tensor_descriptor(part_start + size // 2, [count, WIDTH], [WIDTH, 1], [N, V])
                    acc, peak, total = _attend_ancestor(
                        acc, peak, total, q, past_keys, past_values, k_column, v_column, low, high, scale, rows,
                        positions, first + low, below, all_below, lowest, highest, WINDOW, N,
                    )  # fmt: skip
        segment = tl.where(segment > first_segment, segment - 1, tl.load(parents + segment))

    return acc, peak, total
