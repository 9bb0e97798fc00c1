"""Tree attention in torch: a segment sees its ancestors and itself."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from .kv_cache import Place
from .layout import Layout, Shape

# The queries, and in the reference the keys, taken at a time, so that all scores of a long state never exist at once.
QUERIES, KEYS = 256, 4096


@dataclass(frozen=True)
class KeysValues:
    """Each `[tokens, kv heads, dim]`."""

    keys: Tensor
    values: Tensor


def attention_reference(
    q: Tensor,
    own: KeysValues,
    place: Place,
    layout: Layout,
    scale: float,
    window: int | None,
    last: bool,
    skip: int = 0,
) -> Tensor:
    """`q` and the result are `[tokens, heads, dim]`. With a `window`, a token sees that many, itself included.

    In a model's `last` layer only the readout rows are needed, and the result has those alone. The result's first
    `skip` rows are left to the caller. It also stores the keys and values of the segments that the pass keeps.
    """
    return _by_segment(merged, q, own, place, layout, scale, window, last, skip)


def attention_sdpa(
    q: Tensor,
    own: KeysValues,
    place: Place,
    layout: Layout,
    scale: float,
    window: int | None,
    last: bool,
    skip: int = 0,
) -> Tensor:
    """The fast version where the Triton kernel does not run: on the CPU, and in fp32."""
    return _by_segment(_fused, q, own, place, layout, scale, window, last, skip)


def merged(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: float) -> Tensor:
    """Attends to each chunk of keys alone, and weighs the results by their log-sum-exp."""
    grouped = q.float().unflatten(0, (len(k), -1)) * scale
    out, total = torch.zeros_like(grouped), grouped.new_tensor(-torch.inf)
    for keys, values, seen in zip(k.split(KEYS, 1), v.split(KEYS, 1), visible.split(KEYS, 1), strict=True):
        # Finite, so that a row which sees no key of a chunk gets no NaN.
        scores = (grouped @ keys.float().mT[:, None]).masked_fill_(~seen, -1e30)
        own = scores.logsumexp(-1, keepdim=True)
        total = torch.logaddexp(total, own)
        out.lerp_(scores.softmax(-1) @ values.float()[:, None], (own - total).exp())
    return out.flatten(0, 1)


def _fused(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: float) -> Tensor:
    if q.is_cuda and k.shape[1] > KEYS:  # There torch would hold all the scores.
        return merged(q, k, v, visible, scale)
    q, k, v = (x[None].float() for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True)[0]


def _by_segment(
    attend: Callable[[Tensor, Tensor, Tensor, Tensor, float], Tensor],
    q: Tensor,
    own: KeysValues,
    place: Place,
    layout: Layout,
    scale: float,
    window: int | None,
    last: bool,
    skip: int,
) -> Tensor:
    """Calls `attend` with `[heads, tokens, dim]` tensors and a mask, for each run of a segment's queries."""
    shape = layout.shape
    _keep(own, place, shape)
    out = torch.zeros_like(q)
    for index, segment in enumerate(shape.segments):
        if segment.cached or shape.bounds[index + 1] <= skip:
            continue
        seen = seen_by(own, place, shape, index)
        keys, values = seen.keys.transpose(0, 1), seen.values.transpose(0, 1)
        total = keys.shape[1]
        to_row = shape.bounds[index + 1] - total
        for first in range(total - segment.rows, total, QUERIES):
            after = min(first + QUERIES, total)
            rows = slice(first + to_row, after + to_row)
            if last and not ((rows.start <= shape.readouts) & (shape.readouts < rows.stop)).any():
                continue
            start, end = max(0, first - window + 1) if window else 0, total if segment.bidirectional else after
            queries, columns = torch.arange(first, after, device=q.device), torch.arange(start, end, device=q.device)
            visible = (queries[:, None] - (window or total) < columns) & (
                (columns <= queries[:, None]) | segment.bidirectional
            )
            heads = attend(q[rows].transpose(0, 1), keys[:, start:end], values[:, start:end], visible, scale)
            out[rows] = heads.transpose(0, 1)
    return out[layout.readouts] if last else out


def seen_by(own: KeysValues, place: Place, shape: Shape, index: int) -> KeysValues:
    """The keys and values of a segment's ancestors, followed by its own."""
    parts = [part for ancestor in shape.path(index) for part in _parts(own, place, shape, ancestor)]
    if len(parts) == 1:
        return parts[0]
    return KeysValues(torch.cat([part.keys for part in parts]), torch.cat([part.values for part in parts]))


def _parts(own: KeysValues, place: Place, shape: Shape, index: int) -> list[KeysValues]:
    """A segment's keys and values. A sliding layer has only those of a cached segment that reach into its window."""
    segment, rows = shape.segments[index], shape.rows(index)
    if not segment.cached:
        return [KeysValues(own.keys[rows], own.values[rows])]
    block = segment.blocks[place.kind]
    return [KeysValues(*block.keys_values(place.layer, block.first, segment.end))] if block else []


def _keep(own: KeysValues, place: Place, shape: Shape) -> None:
    for index in shape.kept:
        segment = shape.segments[index]
        block = segment.block(place.kind)
        first = min(max(block.first, segment.position), segment.end)
        rows = slice(shape.bounds[index + 1] - (segment.end - first), shape.bounds[index + 1])
        keys, values = block.keys_values(place.layer, first, segment.end)
        keys.copy_(own.keys[rows])
        values.copy_(own.values[rows])
