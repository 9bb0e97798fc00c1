"""The experts' kernels with 4-bit weights, against the same experts dequantized."""

import pytest
import torch
from duoscore.patches import int4
from duoscore.patches.experts import Experts, experts_reference
from duoscore.patches.linear import DenseLinear, Int4Linear

pytest.importorskip("triton")
from duoscore.patches.kernels import experts as kernel

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
DTYPE, TOLERANCE = (torch.bfloat16, 0.015) if GPU else (torch.float32, 1e-5)
# Hidden width, expert width, experts and chosen experts. On a GPU, those of Qwen3.5-35B-A3B and Gemma-4-26B-A4B.
SIZES = [(2048, 512, 256, 8), (2816, 704, 128, 8)] if GPU else [(160, 144, 3, 2)]
pytestmark = [pytest.mark.gpu] if GPU else []


def make(group, hidden, inner, count, chosen):
    """Groups of different sizes and zero points, so that a grid taken from the wrong one shows."""

    def linears(inputs, outputs, parts):
        size = (outputs * parts, -(-inputs // group))
        codes = torch.randint(16, (outputs * parts, inputs), dtype=torch.uint8, device=DEVICE)
        scales = ((3 * torch.rand(size, device=DEVICE) - 5).exp2() * inputs**-0.5).bfloat16()
        weight = int4.pack(codes, scales, torch.randint(16, size, device=DEVICE), group=group)
        sizes = inputs, [outputs] * parts, None, DEVICE
        return Int4Linear([weight], *sizes), DenseLinear(int4.dequantize(weight).split(outputs), *sizes, torch.float32)

    torch.manual_seed(0)
    pairs = zip(linears(hidden, inner, 2 * count), linears(inner, hidden, count), strict=True)
    return [Experts(gate_up, down, "silu", chosen) for gate_up, down in pairs]


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("group", [32, 64, 128])
def test_each_group_size_at_each_tile_height(group, sizes):
    packed, exact = make(group, *sizes)
    for tokens in [16, 400, 2608] if GPU else [16, 32]:
        x = torch.randn(tokens, packed.hidden, device=DEVICE).to(DTYPE)
        logits = torch.randn(tokens, packed.count, device=DEVICE)
        expected = experts_reference(x.float(), logits, exact)
        for version in (kernel.experts, experts_reference):
            errors = (version(x, logits, packed) - expected).norm(dim=1) / expected.norm(dim=1)
            assert errors.max() < TOLERANCE, (version, tokens)
