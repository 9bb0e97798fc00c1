"""The INT4 kernels against their reference: in fp32 in the interpreter, and on a GPU also at the real shapes."""

import pytest
import torch
from duoscore.patches import int4
from duoscore.patches.linear import Int4Linear

triton = pytest.importorskip("triton")
from duoscore.patches.kernels import int4 as kernels  # noqa: E402

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
DTYPE, TOLERANCE = (torch.bfloat16, 0.008) if GPU else (torch.float32, 1e-5)
pytestmark = [pytest.mark.gpu] if GPU else []

# Qwen3.5-27B, Gemma-4-31B, Qwen3.5-0.8B and SmolLM2-135M.
REAL = [
    (5120, 16384),
    (6144, 5120),
    (5120, 14336),
    (5120, 34816),
    (17408, 5120),
    (21504, 5376),
    (1024, 7168),
    (576, 960),
]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def packed(inputs, outputs, ordered=False, group=128):
    """Groups of very different sizes and zero points, so that a grid taken from the wrong one shows."""
    size = (outputs, -(-inputs // group))
    codes = torch.randint(16, (outputs, inputs), dtype=torch.uint8, device=DEVICE)
    scales, zeros = (4 * torch.rand(size, device=DEVICE) - 10).exp2().half(), torch.randint(16, size, device=DEVICE)
    return int4.pack(codes, scales, zeros, torch.randperm(inputs, device=DEVICE) if ordered else None, group)


def noise(*shape):
    return torch.randn(shape, device=DEVICE).to(DTYPE)


def assert_close(result, expected):
    assert ((result.float() - expected).norm(dim=1) / expected.norm(dim=1)).max() < TOLERANCE


@pytest.mark.parametrize("tokens", [1, 16, 20, 48, 144, 1040])
@pytest.mark.parametrize(
    ("inputs", "outputs", "ordered", "group"), [(576, 300, True, 128), (100, 70, False, 32), (192, 70, False, 64)]
)
def test_each_route_at_widths_that_fill_no_tile(inputs, outputs, ordered, group, tokens, monkeypatch):
    monkeypatch.setattr(kernels, "_SLAB_WEIGHTS", 100_000)
    monkeypatch.setattr(kernels, "_SLAB_TOKENS", 1024)
    if not torch.cuda.is_available():  # With few SMs, some of these sizes are split along the inputs and some are not.
        monkeypatch.setattr(kernels, "count_sms", lambda _: 4)
    weight, x = packed(inputs, outputs, ordered, group), noise(tokens, inputs + 16)[:, :inputs]
    out = x.new_zeros(tokens + 1, outputs + 16)
    kernels.matmul(x, weight, out[:tokens, :outputs])
    assert_close(out[:tokens, :outputs], x.float() @ int4.dequantize(weight).T)
    assert not out[tokens:].any() and not out[:, outputs:].any()


@pytest.mark.gpu
@pytest.mark.parametrize(("inputs", "outputs"), REAL)
def test_real_shapes_are_right_repeatable_and_compile_nothing_after_start_up(inputs, outputs, monkeypatch):
    weight = packed(inputs, outputs)
    layer, exact = Int4Linear([weight], inputs, [outputs], None, DEVICE), int4.dequantize(weight)
    for tokens in (16, 32, 48, 80, 144, 272, 3072):
        layer(noise(tokens, inputs))
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
    for tokens in (1, 4, *range(16, 640, 16), 1024, 5000):
        x = noise(tokens, inputs)
        result = layer.matmul(x)
        assert_close(result, x.float() @ exact.T)
        assert all(torch.equal(layer.matmul(x), result) for _ in range(3))
    assert not compiled


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [16, 64, 256, 1024, 9000])
def test_parts_of_each_kind_replay_in_a_graph_and_keep_within_the_stated_workspace(tokens):
    parts = [packed(5120, 2048, ordered=True), noise(1024, 5120) / 70, packed(5120, 34816, ordered=True)]
    layer, x = Int4Linear(parts, 5120, [*map(len, parts)], None, DEVICE, quantizes=False), noise(tokens, 5120)
    layer.matmul(x)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    result = layer.matmul(x)
    assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - result.nbytes <= layer.workspace_bytes
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = layer(x)
    for _ in range(2):
        x.normal_()
        graph.replay()
        for result, part in zip(results, parts, strict=True):
            assert_close(result, x.float() @ (part.float() if torch.is_tensor(part) else int4.dequantize(part)).T)
