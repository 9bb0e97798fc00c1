"""Tree attention in torch: a segment sees its ancestors and itself."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from .layout import Layout

# Queries are taken so many at a time, so that a long state's scores never exist all at once.
_QUERIES = 256


@dataclass(frozen=True)
class KeysValues:
    """Each `[tokens, kv heads, dim]`."""

    keys: Tensor
    values: Tensor


def attention_reference(
    q: Tensor, own: KeysValues, past: KeysValues | None, layout: Layout, scale: float, window: int | None, last: bool
) -> Tensor:
    """`q` and the result are `[tokens, heads, dim]`. With a `window`, a token sees that many, itself included.

    In a model's `last` layer only the readout rows are needed, and the result has those alone.
    """

    def attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
        grouped = q.float().unflatten(0, (len(k), -1))
        scores = (grouped @ k.float().mT[:, None] * scale).masked_fill_(~visible, -torch.inf)
        return (scores.softmax(-1) @ v.float()[:, None]).flatten(0, 1)

    return _by_segment(attend, q, own, past, layout, window, last)


def attention_sdpa(
    q: Tensor, own: KeysValues, past: KeysValues | None, layout: Layout, scale: float, window: int | None, last: bool
) -> Tensor:
    """The fast version where the Triton kernel does not run: on the CPU, and in fp32."""

    def attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
        q, k, v = (x[None].float() for x in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True)[0]

    return _by_segment(attend, q, own, past, layout, window, last)


def _by_segment(
    attend: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor],
    q: Tensor,
    own: KeysValues,
    past: KeysValues | None,
    layout: Layout,
    window: int | None,
    last: bool,
) -> Tensor:
    """Calls `attend` with `[heads, tokens, dim]` tensors and a mask, for each run of a segment's queries."""
    shape = layout.shape
    out = torch.zeros_like(q)
    for index, segment in enumerate(shape.segments):
        if segment.resident:
            continue
        seen = [(past if past and shape.segments[i].resident else own, shape.rows(i)) for i in shape.path(index)]
        keys = torch.cat([source.keys[rows] for source, rows in seen]).transpose(0, 1)
        values = torch.cat([source.values[rows] for source, rows in seen]).transpose(0, 1)
        total = keys.shape[1]
        to_row = shape.bounds[index + 1] - total
        for first in range(total - segment.rows, total, _QUERIES):
            after = min(first + _QUERIES, total)
            rows = slice(first + to_row, after + to_row)
            if last and not ((rows.start <= shape.readouts) & (shape.readouts < rows.stop)).any():
                continue
            start, end = max(0, first - window + 1) if window else 0, total if segment.bidirectional else after
            behind = torch.arange(first, after, device=q.device)[:, None] - torch.arange(start, end, device=q.device)
            visible = (behind < (window or total)) & ((behind >= 0) | segment.bidirectional)
            heads = attend(q[rows].transpose(0, 1), keys[:, start:end], values[:, start:end], visible)
            out[rows] = heads.transpose(0, 1)
    return out[layout.readouts] if last else out
