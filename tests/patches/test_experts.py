"""The kernels for experts against the reference: in the interpreter at small shapes, and on a GPU at real ones."""

from dataclasses import replace

import pytest
import torch
from duoscore.patches import card
from duoscore.patches.experts import Experts, Shared, experts_reference
from duoscore.patches.quantized import quantize_reference
from duoscore.worker.loading.schemes import SCHEMES

pytest.importorskip("triton")
from duoscore.patches.kernels import experts as kernel

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
PLAIN = "bf16" if GPU else "fp32"
# The interpreter's conversion to FP8 does not round to the nearest.
TOLERANCE = {"fp32": 1e-5, "bf16": 0.015, "int8-block": 0.025, "fp8": 0.05 if GPU else 0.2}
# Hidden width, expert width, experts and chosen experts. On a GPU, those of Qwen3.5-35B-A3B and Gemma-4-26B-A4B.
SIZES = [(2048, 512, 256, 8), (2816, 704, 128, 8)] if GPU else [(160, 144, 5, 2)]
pytestmark = [pytest.mark.gpu] if GPU else []


def make(scheme, tokens, hidden, inner, count, chosen):
    """Weights whose size differs by expert and by row, so that a scale taken from the wrong one shows."""
    torch.manual_seed(0)

    def linear(inputs, outputs, parts):
        rows = (torch.arange(outputs, device=DEVICE)[:, None] / 128 % 2).exp2() * inputs**-0.5
        weights = (torch.randn(outputs, inputs, device=DEVICE) * rows * (1 + part % 3) / 3 for part in range(parts))
        return SCHEMES[scheme].linear(weights, inputs, [outputs] * parts, None, DEVICE)

    experts = Experts(linear(hidden, inner, 2 * count), linear(inner, hidden, count), "silu", chosen)
    x = torch.randn(tokens, hidden, device=DEVICE).to(SCHEMES[scheme].activations)
    if (feed := experts.gate_up.feed).block:
        x = quantize_reference(x, feed.block, feed.dtype)
    return x, torch.randn(tokens, count + 3, device=DEVICE)[:, :count], experts


def check(x, logits, experts, tolerance, rows=slice(None), shared=None):
    versions = kernel.experts, experts_reference
    result, expected = (version(x, logits, experts, shared)[rows].float() for version in versions)
    assert ((result - expected).norm(dim=1) / expected.norm(dim=1)).max() < tolerance


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("tokens", [16, 400, 1024, 2608] if GPU else [16])
@pytest.mark.parametrize("scheme", [PLAIN, "fp8", "fp8-64", "int8-block"])
def test_each_scheme(scheme, tokens, sizes):
    check(*make(scheme, tokens, *sizes), TOLERANCE[scheme.removesuffix("-64")])


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["bf16", "fp8", "fp8-64", "int8-block"])
def test_experts_that_are_narrower_than_a_tile(scheme):
    """Over all rows together, since FP8's rounding averages out too little within one of so few inputs."""
    arguments = make(scheme, 2608, 192, 80, 6, 2)
    result, expected = (version(*arguments).float() for version in (kernel.experts, experts_reference))
    assert (result - expected).norm() / expected.norm() < TOLERANCE[scheme.removesuffix("-64")]


@pytest.mark.parametrize("sizes", SIZES)
def test_all_tokens_on_the_same_experts_with_the_others_empty(sizes, monkeypatch):
    monkeypatch.setattr(card, "forced", card.Forced(small_tiles=True))
    monkeypatch.setattr(kernel, "_SCAN", 64)
    x, logits, experts = make(PLAIN, 80, *sizes)
    logits[:, 1 : 1 + experts.chosen] += 20
    scales = torch.rand(experts.count, device=DEVICE) + 0.5
    check(x, logits, replace(experts, activation="gelu_pytorch_tanh", scales=scales), TOLERANCE[PLAIN])


def test_a_shared_expert_is_added_with_its_gate():
    x, logits, experts = make(PLAIN, 16, *SIZES[0])
    shared = Shared(x.repeat(1, 2)[:, : experts.hidden], 3 * logits[:, 1])
    check(x, logits, experts, TOLERANCE[PLAIN], shared=shared)
    added = experts_reference(x, logits, experts, shared).float() - experts_reference(x, logits, experts)
    torch.testing.assert_close(added, x * shared.gates.sigmoid()[:, None], atol=4 * TOLERANCE[PLAIN], rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", SIZES)
def test_fp8_with_crowded_and_empty_experts_and_padding_that_holds_no_numbers(sizes):
    x, logits, experts = make("fp8", 2608, *sizes)
    logits[:, 3] += 20
    logits[:, 4:40] -= 20
    x.scales[:, 2600:], logits[2600:] = torch.nan, torch.nan
    check(x, logits, experts, TOLERANCE["fp8"], slice(2600))
    assert torch.equal(*(kernel.experts(x, logits, experts)[:2600] for _ in range(2)))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_padding_rows_that_hold_no_numbers_harm_no_other_row():
    x, logits, experts = make(PLAIN, 16, *SIZES[0])
    x[13:], logits[13], logits[14], logits[15] = torch.nan, torch.nan, -torch.inf, torch.inf
    check(x, logits, replace(experts, normalises=False), TOLERANCE[PLAIN], slice(13))
