"""The FP8 GEMM for Hopper against fp32. It is written in Gluon, which Triton's interpreter cannot run."""

import pytest
import torch
from duoscore.patches.quantized import Feed, quantize_reference
from duoscore.patches.rowwise import gate_reference
from duoscore.patches.scaled import Fp8Linear

pytestmark = pytest.mark.gpu


def operands(tokens, inputs, outputs):
    """Rows and blocks of weights differ in size, so that a scale taken from the wrong one shows."""
    torch.manual_seed(0)

    def uneven(rows, step):
        sizes = (torch.arange(rows, device="cuda")[:, None] // step + torch.arange(inputs, device="cuda") // 128) % 3
        return torch.randn(rows, inputs, device="cuda") * (1 + sizes) / 2

    weights = [uneven(size, 128) * inputs**-0.5 for size in outputs]
    layer = Fp8Linear(weights, inputs, outputs, None, torch.device("cuda"), 128)
    if not layer.hopper:
        pytest.skip("needs a Hopper card")
    x = quantize_reference(uneven(tokens, 1), 128)
    return x, layer, x.dequantized() @ layer.dequantized().T


def worst_row(result, expected):
    return ((result.float() - expected).norm(dim=1) / expected.norm(dim=1)).max()


@pytest.mark.parametrize(
    ("tokens", "hidden", "inner", "activation"),
    [(16, 192, 320, "silu"), (208, 2560, 9216, "silu"), (4304, 5376, 21504, "gelu_pytorch_tanh")],
)
def test_the_fused_gate_errs_no_more_than_quantizing_the_exact_result(tokens, hidden, inner, activation):
    from duoscore.patches.kernels.hopper_gemm import matmul

    x, layer, y = operands(tokens, hidden, [inner, inner])
    gate, up = (y[:, None, part] for part in layer.parts)
    expected = gate_reference(up, gate, activation, None, Feed())
    result, quantized = matmul(x, layer, activation).dequantized(), quantize_reference(expected, 128).dequantized()
    assert not result[:, inner:].any()
    assert worst_row(result[:, :inner], expected) < 1.1 * worst_row(quantized[:, :inner], expected)


@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [(80, 128, 128), (2608, 704, 2816 + 128)])
def test_without_a_gate(tokens, inputs, outputs):
    from duoscore.patches.kernels.hopper_gemm import matmul

    x, layer, expected = operands(tokens, inputs, [outputs])
    assert worst_row(matmul(x, layer), expected) < 0.003
