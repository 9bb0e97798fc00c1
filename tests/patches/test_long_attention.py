"""Attention for long segments: its kernels against torch's attention, and whole passes against tree attention."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from duoscore.patches import long_attention
from duoscore.patches.attention import KeysValues
from duoscore.patches.long_attention import long_attention_reference
from duoscore.patches.ops import PATCHES, Ops
from duoscore.worker.startup.checks import run, sample_prompts
from harness import Worker

pytest.importorskip("triton")
from duoscore.patches.kernels import wide_heads

GPU = torch.cuda.is_available()
DEVICE, DTYPE, TOLERANCE = ("cuda", torch.bfloat16, 0.012) if GPU else ("cpu", torch.float32, 1e-4)


def check(attend, rows, before, heads, kv_heads, dim, causal, sink=0):
    """`before` keys precede the rows' own. With a `sink`, one key outscores all others by about that much."""
    torch.manual_seed(0)
    count, scale = before + rows, 2 * dim**-0.5
    around = torch.randn(rows + 2, heads, dim, device=DEVICE)
    keys, values, _ = torch.randn(count, 3 * kv_heads, dim, device=DEVICE).chunk(3, 1)
    if sink:
        around[..., 0], keys[count // 2, :, 0] = 4, sink / 4 / scale
    around, keys, values = around.to(DTYPE), keys.to(DTYPE), values.to(DTYPE).repeat(1, 2, 1)[:, :kv_heads]
    visible = torch.ones(rows, count, dtype=torch.bool, device=DEVICE).tril(before if causal else count)
    inputs = (x.transpose(0, 1).float() for x in (around[1:-1], keys, values))
    expected = F.scaled_dot_product_attention(*inputs, visible, scale=scale, enable_gqa=True).transpose(0, 1)
    edges = around[[0, -1]].clone()
    attend(around[1:-1], KeysValues(keys, values), scale, causal)
    assert ((around[1:-1] - expected).norm(dim=2) / expected.norm(dim=2)).max() < TOLERANCE
    assert torch.equal(around[[0, -1]], edges)


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(32, 8, 128), (24, 4, 256), (32, 4, 512)])
def test_the_kernels(heads, kv_heads, dim, causal):
    if not (kernel := PATCHES["long_attention"].version(torch.device(DEVICE), DTYPE)):
        pytest.skip("needs a Hopper card")
    for rows, before, sink in ((1, 0, 0), (20, 70, 0), (129, 63, 0), (2048, 0, 0), (2501, 333, 0), (1500, 7, 300)):
        check(kernel, rows, before, heads, kv_heads, dim, causal, sink)


@pytest.mark.skipif(GPU, reason="it is for the interpreter")
@pytest.mark.parametrize(("causal", "sink"), [(True, 0), (False, 0), (True, 300)])
def test_two_gemms_over_several_strips_and_tiles(causal, sink, monkeypatch):
    def attend(q, seen, scale, causal):
        count = len(seen.keys)
        wide_heads.attend(q, seen, scale * math.log2(math.e), count - len(q) + 1 if causal else count)

    monkeypatch.setattr(wide_heads, "count_sms", lambda _: 6)
    check(attend, 140, 390, 2, 1, 512, causal, sink)


@pytest.mark.parametrize("causal", [True, False])
def test_the_reference(causal):
    check(long_attention_reference, 300, 45, 4, 2, 128, causal)


@pytest.mark.parametrize(
    ("attention", "options", "calls"),
    [
        ("causal", {}, [(100, 100)]),
        ("prefix_bidir", {}, [(100, 100)]),
        ("causal", dict(share=False), [(101, 101), (130, 130)]),
        ("causal", dict(kept=True, cuts=[20]), [(20, 20), (80, 100)]),
        # The longest segment is shorter than its prefix.
        ("causal", dict(kept=True, cuts=[25, 50, 55]), []),
    ],
)
def test_a_pass_gives_what_tree_attention_alone_gives(checkpoints, monkeypatch, attention, options, calls):
    seen = []

    def counted(q, keys_values, scale, causal):
        seen.append((len(q), len(keys_values.keys)))
        return long_attention_reference(q, keys_values, scale, causal)

    monkeypatch.setattr(long_attention, "LEAST_ROWS", 40)
    monkeypatch.setattr("duoscore.worker.models.layers.attention.HEAD_SIZES", [64])
    with Worker(checkpoints("llama")) as worker:
        model = worker.service.runners[0].model
    prompts, seen[:] = sample_prompts(model, 100, [1, 30], attention), []
    result = run(model, replace(Ops(), long_attention=counted), prompts, **options)
    torch.testing.assert_close(result, run(model, Ops(), prompts, **options), atol=1e-4, rtol=0)
    assert seen == calls
