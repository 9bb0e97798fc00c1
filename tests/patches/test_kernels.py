"""Each kernel against its reference: in fp32 in the interpreter at small shapes, and on a GPU at the real ones."""

from functools import partial

import numpy as np
import pytest
import torch
from duoscore.patches import attention, card, delta, linear, quantized, rowwise, scaled
from duoscore.patches.kv_cache import TAPS, KeysKind, Place, RecurrentKind
from duoscore.patches.layout import Capacity, Segment, Shape
from duoscore.patches.packing import lay_out
from duoscore.patches.quantized import Feed
from duoscore.worker.cache.spans import new_blocks

pytest.importorskip("triton")
from duoscore.patches.kernels import attention as attention_kernel
from duoscore.patches.kernels import conv as conv_kernel
from duoscore.patches.kernels import delta as delta_kernel
from duoscore.patches.kernels import expand as expand_kernel
from duoscore.patches.kernels import gemm as gemm_kernel
from duoscore.patches.kernels import rowwise as rowwise_kernel

GPU = torch.cuda.is_available()
DEVICE, DTYPE, TOLERANCE = ("cuda", torch.bfloat16, 0.012) if GPU else ("cpu", torch.float32, 1e-5)
pytestmark = [pytest.mark.gpu] if GPU else []


def shapes(small, real):
    return real if GPU else small


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def noise(*shape, dtype=DTYPE):
    return torch.randn(shape, device=DEVICE).to(dtype)


def assert_close(result, expected, tolerance=TOLERANCE):
    """Row by row, so that one wrong token cannot hide among many."""
    if isinstance(result, quantized.QuantizedRows):
        assert not result.values.float()[:, expected.shape[1] :].any()
        result, tolerance = result.dequantized()[:, : expected.shape[1]], 0.05 if GPU else 0.2
    result, expected = result.float().flatten(1), expected.float().flatten(1)
    assert ((result - expected).norm(dim=1) / expected.norm(dim=1)).max() < tolerance


def norm_of(size):
    return rowwise.Norm(1 + noise(size, dtype=torch.float32) / 5, 1e-6)


def forest(*specs, kind=None, fixed=False):
    """Each spec is a length, a parent and flags. With `fixed`, the layout has room to spare, as in a graph.

    Blocks hold noise for two layers of `kind`.
    """
    segments = []
    for length, parent, *flags in specs:
        position, blocks = segments[parent].end if parent >= 0 else 0, []
        if "cached" in flags or "keep" in flags:
            end = position + length
            blocks = list(new_blocks({RecurrentKind(16, 16): 1, kind: 2}, position, end, end, 64))
        for block in blocks:
            block.allocate(torch.device(DEVICE))
            block.data.copy_(noise(*block.shape) / (1 if isinstance(kind, KeysKind) else 4))
        if "far" in flags and getattr(kind, "window", 1):
            blocks[1] = None
        cached = length * ("cached" in flags)
        segments.append(
            Segment(np.zeros(length - cached, np.int32), parent, position, BI in flags, False, cached, blocks)
        )
        segments[-1].shift = -40 if "shifted" in flags and not getattr(kind, "window", None) else 0
    shape = Shape(segments, np.array([2, sum(segment.rows for segment in segments) - 1], np.int32), 16)
    capacity = Capacity(shape.capacity.rows + 48, 32, 16, 8, 5, 16) if fixed else None
    return lay_out(shape, torch.device(DEVICE), capacity)


def with_kept(operation, arguments, layout):
    """An operation's result, and every block of the layout's segments after it. They are then put back."""
    blocks = [block.data for segment in layout.shape.segments for block in segment.blocks if block]
    before = [data.clone() for data in blocks]
    result, after = operation(*arguments), [data.clone() for data in blocks]
    for data, saved in zip(blocks, before, strict=True):
        data.copy_(saved)
    assert any(not torch.equal(*pair) for pair in zip(before, after, strict=True)) == bool(layout.shape.kept)
    return result, after


LONG = 2500 if GPU else 150
BI, PLACE = "bidirectional", Place(1, 1)
FORESTS = {
    "causal": partial(
        forest, (LONG, -1, "keep"), (1, 0), (2, 1), (1, 2), (70, 1), (9, 0), (5, -1, "keep"), (131, 6), fixed=True
    ),
    "bidirectional": partial(forest, (3, -1, BI), (LONG, -1, BI), (2, 1, BI), (140, 1, BI), (7, 1), (20, -1, BI)),
    # A chain of cached segments that branches, of which the first is too far back for a window or a snapshot.
    "cached": partial(
        forest,
        *[
            (70, -1, "cached", "far"),
            (LONG, 0, "cached"),
            (1, 1, "cached"),
            (1, 2),
            (3, 3),
            (140, 2, "keep"),
            (2, 5, "keep"),
        ],
        *[(9, 1, "cached"), (5, 7), (20, 1), (2, -1, "cached"), (1, 10, "keep"), (4, 11)],
    ),
    # Bidirectional blocks between runs of causal text, and rotary positions that an earlier image has moved back.
    "images": partial(
        forest,
        *[(70, -1, "cached"), (5, 0, "shifted", "keep"), (LONG, 1, BI, "keep"), (2, 2), (30, 3, BI), (9, 4, "shifted")],
    ),
}


@pytest.mark.parametrize("feed", [Feed(), Feed(128), Feed(64, exact=True)], ids=str)
@pytest.mark.parametrize(("width", "sandwich"), shapes([(192, False), (320, True)], [(576, False), (5376, True)]))
def test_norm(width, sandwich, feed):
    residual, norm = noise(32, width), norm_of(width)
    added = rowwise.Branch(noise(32, width + 64)[:, :width], *((norm_of(width), 0.7) if sandwich else ()))
    for branch in (None, added):
        results = rowwise_kernel.norm(residual, branch, norm, feed)
        total, rows = rowwise.norm_reference(residual, branch, norm, feed)
        assert_close(results[0], total)
        assert_close(results[1], rows)
        if feed.exact:
            assert_close(results[1].exact, rows)


@pytest.mark.parametrize("feed", [Feed(), Feed(128), Feed(64)], ids=str)
@pytest.mark.parametrize(
    ("heads", "dim", "activation", "normed"),
    shapes(
        [(1, 320, "gelu_pytorch_tanh", False), (3, 64, "sigmoid", False), (3, 64, "silu", True)],
        [(1, 21504, "gelu_pytorch_tanh", False), (24, 256, "sigmoid", False), (48, 128, "silu", True)],
    ),
)
def test_gate(heads, dim, activation, normed, feed):
    arguments = noise(32, heads, dim), 3 * noise(32, 2 * heads, dim), activation, norm_of(dim) if normed else None, feed
    arguments = (arguments[0], arguments[1][:, 1::2], *arguments[2:])
    assert_close(rowwise_kernel.gate(*arguments), rowwise.gate_reference(*arguments))


@pytest.mark.parametrize(
    ("tokens", "hidden", "inner", "activation"),
    shapes([(1040, 96, 160, "silu")], [(1040, 960, 2560, "silu"), (3344, 5376, 21504, "gelu_pytorch_tanh")]),
)
def test_expand(tokens, hidden, inner, activation, monkeypatch):
    if not card.is_roomy(torch.device(DEVICE)):
        pytest.skip("it has no small tiles")
    if not GPU:  # So that each program loops over several tiles.
        monkeypatch.setattr(expand_kernel, "count_sms", lambda _: 2)
    weights = noise(2, inner, hidden) * hidden**-0.5
    layer = linear.DenseLinear(weights, hidden, [inner, inner], None, torch.device(DEVICE), DTYPE)
    arguments = noise(tokens, hidden), layer, activation, Feed()
    assert_close(expand_kernel.expand(*arguments, None), rowwise.expand_reference(*arguments, rowwise.gate_reference))


@pytest.mark.parametrize(("width", "group"), [(576, 128), (576, 64), (570, 576), (8192, 128), (21504, 21504)])
def test_quantize(width, group):
    x = noise(16, width)
    x[3] = 0
    result, expected = rowwise_kernel.quantize(x, group), quantized.quantize_reference(x, group)
    torch.testing.assert_close(result.scales, expected.scales)
    assert not result.dequantized()[3].any()
    if GPU:  # The interpreter's conversion to FP8 does not round to the nearest.
        assert (result.values.float() != expected.values.float()).float().mean() < 0.01


@pytest.mark.parametrize("width", [100, 576])
def test_quantize_to_int8_rounds_to_the_nearest(width):
    x = noise(16, width)
    result, expected = rowwise_kernel.quantize(x, 128, torch.int8), quantized.quantize_reference(x, 128, torch.int8)
    torch.testing.assert_close(result.scales, expected.scales)
    apart = (result.values.float() - expected.values.float()).abs()
    assert apart.max() <= 1 and apart.mean() < 0.01


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "pairs", "normed"),
    shapes(
        [(3, 1, 64, 32, ""), (20, 2, 128, 16, "qk"), (2, 1, 64, 32, "qkv"), (2, 1, 128, 48, "")],
        [
            (9, 3, 128, 48, ""),
            (9, 3, 64, 32, ""),
            (24, 4, 256, 32, "qk"),
            (32, 16, 256, 128, "qkv"),
            (32, 4, 512, 256, "qkv"),
        ],
    ),
)
def test_rope(heads, kv_heads, dim, pairs, normed):
    q, k, v = noise(16, 2 * heads + 2 * kv_heads, dim).split([2 * heads, kv_heads, kv_heads], 1)
    angles = 3 * noise(16, pairs, dtype=torch.float32)
    norms = rowwise.HeadNorms(**{name: norm_of(dim) for name in normed})
    arguments = q[:, ::2], k, v, norms, angles.cos(), angles.sin()
    for result, expected in zip(rowwise_kernel.rope(*arguments), rowwise.rope_reference(*arguments), strict=True):
        assert_close(result, expected)


@pytest.mark.parametrize("tree", FORESTS)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "window"),
    shapes(
        [(2, 1, 64, None), (1, 1, 64, 100), (1, 1, 512, 5)],
        [(9, 3, 64, None), (32, 8, 128, None), (24, 4, 256, None), (32, 16, 256, 1024), (32, 4, 512, None)],
    ),
)
def test_attention(heads, kv_heads, dim, window, tree):
    layout = FORESTS[tree](kind=KeysKind(kv_heads, dim, window, DTYPE))
    rows, real = layout.capacity.rows, layout.shape.bounds[-1]
    own = attention.KeysValues(noise(rows, kv_heads, dim), noise(rows, 3 * kv_heads, dim)[:, :kv_heads])
    arguments = noise(rows, heads, dim), own, PLACE, layout, 2 * dim**-0.5, window
    expected, expected_kept = with_kept(attention.attention_reference, (*arguments, False), layout)
    result, kept = with_kept(attention_kernel.attention, (*arguments, False), layout)
    assert result.isfinite().all()
    assert all(map(torch.equal, kept, expected_kept))
    assert_close(result[:real], expected[:real])
    assert_close(attention.attention_sdpa(*arguments, False)[:real], expected[:real])
    assert_close(attention_kernel.attention(*arguments, True), expected[layout.readouts])


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim"),
    shapes([(6, 1, 64), (2, 2, 512)], [(9, 3, 64), (32, 8, 128), (24, 4, 256), (32, 4, 512)]),
)
def test_attention_of_few_rows_splits_the_cached_keys(heads, kv_heads, dim, monkeypatch):
    """Steps of generations under long and short prefixes, a bidirectional prompt across two tiles, and a question."""
    if not GPU:
        monkeypatch.setattr(attention_kernel, "count_sms", lambda _: 24)
    layout = forest(
        *[(70, -1, "cached"), (2 * LONG, 0, "cached"), (1, 1, "keep"), (4, 1), (3, 3), (5, -1, "cached"), (1, 5)],
        *[(14, -1, BI), (2, 7)],
        kind=KeysKind(kv_heads, dim, None, DTYPE),
    )
    rows, real = layout.capacity.rows, layout.shape.bounds[-1]
    own = attention.KeysValues(noise(rows, kv_heads, dim), noise(rows, 3 * kv_heads, dim)[:, :kv_heads])
    arguments = noise(rows, heads, dim), own, PLACE, layout, 2 * dim**-0.5, None, False
    monkeypatch.setattr(attention_kernel, "_attention", None)
    result = attention_kernel.attention(*arguments)
    assert result.isfinite().all()
    assert_close(result[:real], attention.attention_reference(*arguments)[:real])


def test_attention_in_chunks_of_keys_equals_the_whole(monkeypatch):
    layout = FORESTS["bidirectional"]()
    q, *own = noise(3, layout.capacity.rows, 2, 64, dtype=torch.float32)
    for window in (None, 9):
        arguments = q, attention.KeysValues(*own), PLACE, layout, 0.3, window, False
        whole = attention.attention_sdpa(*arguments)
        with monkeypatch.context() as patched:
            patched.setattr(attention, "KEYS", 50)
            torch.testing.assert_close(attention.attention_reference(*arguments), whole)


@pytest.mark.parametrize("tree", ["causal", "cached"])
@pytest.mark.parametrize("channels", shapes([192], [10240]))
def test_conv(channels, tree):
    layout = FORESTS[tree](kind=RecurrentKind(64, channels))
    arguments = noise(layout.capacity.rows, channels + 64)[:, :channels], noise(TAPS + 1, channels), PLACE, layout
    result, kept = with_kept(conv_kernel.conv, arguments, layout)
    expected, expected_kept = with_kept(delta.conv_reference, arguments, layout)
    assert_close(result, expected)
    assert all(map(torch.equal, kept, expected_kept))


@pytest.mark.gpu
def test_causal_conv1d_serves_passes_in_which_no_segment_has_a_parent(monkeypatch):
    pytest.importorskip("causal_conv1d")
    monkeypatch.delattr(conv_kernel, "conv_triton")
    layout = forest((700, -1), (1, -1), (2, -1), (130, -1))
    arguments = noise(layout.capacity.rows, 16384)[:, :10240], noise(TAPS + 1, 10240), PLACE, layout
    result = conv_kernel.conv(*arguments)
    assert result.is_contiguous()
    assert_close(result, delta.conv_reference(*arguments))


@pytest.mark.parametrize("tree", ["causal", "cached"])
@pytest.mark.parametrize(
    ("key_heads", "heads", "dim"), shapes([(1, 2, 64)], [(16, 16, 128), (16, 32, 128), (16, 48, 128)])
)
def test_delta(key_heads, heads, dim, tree):
    layout = FORESTS[tree](kind=RecurrentKind(heads * dim * dim, 16))
    rows, real = layout.capacity.rows, layout.shape.bounds[-1]
    q, k, v = torch.nn.functional.silu(noise(rows, 2 * key_heads + heads, dim)).split([key_heads, key_heads, heads], 1)
    a_log, dt_bias = noise(2, heads, dtype=torch.float32)
    gates = delta.Gates(*(2 * noise(rows, 2 * heads)).chunk(2, 1), 2 * a_log - 3, dt_bias)
    result, kept = with_kept(delta_kernel.delta, (q, k, v, gates, PLACE, layout), layout)
    expected, expected_kept = with_kept(delta.delta_reference, (q, k, v, gates, PLACE, layout), layout)
    assert result.isfinite().all()
    assert_close(result[:real], expected[:real], 2 * TOLERANCE)
    for states, expected_states in zip(kept, expected_kept, strict=True):
        assert_close(states, expected_states, 2 * TOLERANCE)


@pytest.mark.parametrize(
    "kind", [partial(scaled.Fp8Linear, block=64), partial(scaled.Fp8Linear, block=128), scaled.Int8BlockLinear]
)
def test_the_triton_gemm(kind):
    inputs, outputs = shapes((192, 320), (5376, 8192))
    # Rows of very different sizes, so that a scale taken from the wrong one shows.
    weight = noise(outputs, inputs) * (torch.arange(outputs, device=DEVICE)[:, None] / 64 % 4).exp2()
    layer = kind([weight], inputs, [outputs], None, torch.device(DEVICE))
    x = quantized.quantize_reference(noise(shapes(80, 1104), inputs), layer.width, layer.weight.dtype)
    assert_close(gemm_kernel.matmul(x, layer), x.dequantized() @ layer.dequantized().T, 0.012)


# Gemma-4-31B, Qwen3.5-27B, Qwen3.5-4B and SmolLM2-135M.
REAL_GEMMS = [
    (5376, [8192, 4096, 4096]), (5376, [16384, 2048]), (8192, [5376]), (16384, [5376]), (5376, [21504] * 2),
    (21504, [5376]), (5120, [12288, 1024, 1024]), (5120, [10240, 6144]), (6144, [5120]), (5120, [17408] * 2),
    (17408, [5120]), (2560, [9216] * 2), (9216, [2560]), (576, [576, 192, 192]), (1536, [576]),
]  # fmt: skip


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["fp8", "fp8-64", "fp8-row", "int8", "int8-block"])
def test_each_scheme_at_every_real_shape_against_fp32(scheme):
    from duoscore.worker.loading.schemes import SCHEMES

    for inputs, outputs in REAL_GEMMS:
        # Blocks of very different sizes, so that a scale taken from the wrong one shows.
        sizes = (4 * torch.rand(inputs // 64, device=DEVICE)).exp2().repeat_interleave(64) / 16
        weights = [(noise(size, inputs) * sizes * inputs**-0.5).bfloat16() for size in outputs]
        layer = SCHEMES[scheme].linear(weights, inputs, outputs, None, torch.device(DEVICE))
        for tokens in (16, 272):
            x = noise(tokens, inputs)
            x[0, 5] = 20
            for result, weight in zip(layer(x), weights, strict=True):
                assert_close(result, x.float() @ weight.float().T, 0.06)
