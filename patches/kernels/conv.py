"""The causal convolution of all segments in one launch."""

from importlib.util import find_spec

import triton
import triton.language as tl
from torch import Tensor

from ..layout import TAPS, Layout
from .rowwise import ROW_TILE

_CHANNEL_TILE = 128
_HAS_LIBRARY = find_spec("causal_conv1d") is not None


@triton.jit
def _conv(
    x, weight, past, taps, out, stride, CHANNELS: tl.constexpr, TAPS: tl.constexpr, R: tl.constexpr, C: tl.constexpr
):
    ACROSS: tl.constexpr = (CHANNELS + C - 1) // C
    rows = (tl.program_id(0) // ACROSS).to(tl.int64) * R + tl.arange(0, R)[:, None]
    channels = tl.program_id(0) % ACROSS * C + tl.arange(0, C)[None, :]
    inside = channels < CHANNELS
    y = tl.load(x + rows * stride + channels, mask=inside).to(tl.float32)
    y *= tl.load(weight + TAPS * CHANNELS + channels, mask=inside).to(tl.float32)
    for tap in tl.static_range(TAPS):
        source = tl.load(taps + rows * TAPS + tap).to(tl.int64)
        earlier = tl.load(x + source * stride + channels, mask=inside & (source >= 0), other=0)
        if past is not None:
            earlier += tl.load(past + (-2 - source) * CHANNELS + channels, mask=inside & (source < -1), other=0)
        y += earlier.to(tl.float32) * tl.load(weight + tap * CHANNELS + channels, mask=inside).to(tl.float32)
    tl.store(out + rows * CHANNELS + channels, y * tl.sigmoid(y), mask=inside)


def conv_triton(x: Tensor, weight: Tensor, past: Tensor | None, layout: Layout) -> Tensor:
    tokens, channels = x.shape
    out = x.new_empty(x.shape)
    _conv[(tokens // ROW_TILE * -(-channels // _CHANNEL_TILE),)](
        x, weight, past, layout.taps, out, x.stride(0), channels, TAPS, ROW_TILE, _CHANNEL_TILE, num_warps=2
    )
    return out


def conv_library(x: Tensor, weight: Tensor, layout: Layout) -> Tensor:
    """causal-conv1d starts afresh at each segment, so it serves only passes in which none has a parent."""
    from causal_conv1d import causal_conv1d_fn  # pyright: ignore[reportMissingImports]

    return causal_conv1d_fn(x.T[None], weight.T, seq_idx=layout.segment_of[None], activation="silu")[0].T


def conv(x: Tensor, weight: Tensor, past: Tensor | None, layout: Layout) -> Tensor:
    if _HAS_LIBRARY and layout.capacity.levels == 1 and past is None and not layout.in_graph:
        return conv_library(x, weight, layout)
    return conv_triton(x, weight, past, layout)
