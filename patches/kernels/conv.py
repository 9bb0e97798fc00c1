"""The causal convolution of all segments in one launch."""

from importlib.util import find_spec

import triton
import triton.language as tl
from torch import Tensor

from ..layout import Layout

_ROWS, _CHANNELS, _WARPS = 8, 256, 2
_HAS_LIBRARY = find_spec("causal_conv1d") is not None


@triton.jit
def _tap(x, past, taps, place, stride, channels, CHANNELS: tl.constexpr):
    source = tl.load(taps + place).to(tl.int64)
    row = tl.load(x + source * stride + channels, mask=(channels < CHANNELS) & (source >= 0), other=0)
    if past is not None:
        row += tl.load(past + (-2 - source) * CHANNELS + channels, mask=(channels < CHANNELS) & (source < -1), other=0)
    return row.to(tl.float32)


@triton.jit
def _conv(x, weight, past, taps, out, stride, CHANNELS: tl.constexpr, R: tl.constexpr, C: tl.constexpr):
    """Slides down `R` rows with its three taps in registers, and looks them up only where a branch starts."""
    ACROSS: tl.constexpr = (CHANNELS + C - 1) // C
    first = (tl.program_id(0) // ACROSS).to(tl.int64) * R
    channels = tl.program_id(0) % ACROSS * C + tl.arange(0, C)
    inside = channels < CHANNELS
    rows, weights = (), ()
    for step in tl.static_range(R):
        rows += (tl.load(x + (first + step) * stride + channels, mask=inside),)
    for tap in tl.static_range(4):
        weights += (tl.load(weight + tap * CHANNELS + channels, mask=inside).to(tl.float32),)
    a, b, c = weights[0], weights[1], weights[2]  # Placeholders of the right type: step 0 looks its taps up.
    for step in tl.static_range(R):
        row = first + step
        if step == 0 or tl.load(taps + 3 * row + 2) != row - 1:
            a = _tap(x, past, taps, 3 * row, stride, channels, CHANNELS)
            b = _tap(x, past, taps, 3 * row + 1, stride, channels, CHANNELS)
            c = _tap(x, past, taps, 3 * row + 2, stride, channels, CHANNELS)
        d = rows[step].to(tl.float32)
        y = a * weights[0] + b * weights[1] + c * weights[2] + d * weights[3]
        tl.store(out + row * CHANNELS + channels, y * tl.sigmoid(y), mask=inside)
        a, b, c = b, c, d


def conv_triton(x: Tensor, weight: Tensor, past: Tensor | None, layout: Layout) -> Tensor:
    tokens, channels = x.shape
    out = x.new_empty(x.shape)
    _conv[(tokens // _ROWS * -(-channels // _CHANNELS),)](
        x, weight, past, layout.taps, out, x.stride(0), channels, _ROWS, _CHANNELS, num_warps=_WARPS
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
