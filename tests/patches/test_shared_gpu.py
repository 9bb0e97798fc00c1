"""The kernels that keep barriers in shared memory, while the GPU switches between them and another process."""

import subprocess
import sys

import pytest
import torch
from duoscore.patches import card
from duoscore.patches.attention import KeysValues
from duoscore.patches.scaled import Fp8Linear

pytestmark = pytest.mark.gpu
NEIGHBOUR = """
import torch
x = torch.randn(2048, 2048, device="cuda")
print(flush=True)
while True:
    (x @ x).sum().item()
"""


@pytest.fixture(scope="module")
def busy_gpu():
    if not card.runs_gluon(torch.device("cuda")):
        pytest.skip("needs a Hopper card")
    with subprocess.Popen([sys.executable, "-c", NEIGHBOUR], stdout=subprocess.PIPE) as neighbour:
        assert neighbour.stdout.readline()
        yield
        neighbour.kill()


def assert_repeats(compute):
    first = compute()
    assert first.isfinite().all()
    assert all(torch.equal(compute(), first) for _ in range(20))


@pytest.mark.parametrize("dim", [128, 256, 512])
def test_long_attention_gives_the_same_bits_each_time(busy_gpu, dim):
    from duoscore.patches.kernels.long_attention import long_attention

    torch.manual_seed(0)
    q, k, v = (torch.randn(16384, heads, dim, device="cuda").bfloat16() for heads in (4096 // dim, 4, 4))
    assert_repeats(lambda: long_attention(q.clone(), KeysValues(k, v), dim**-0.5, True))


def test_the_fp8_gemm_gives_the_same_bits_each_time(busy_gpu):
    from duoscore.patches.kernels.hopper_gemm import matmul

    torch.manual_seed(0)
    layer = Fp8Linear([torch.randn(16384, 4096, device="cuda")], 4096, [16384], None, torch.device("cuda"), 128)
    x = torch.randn(32768, 4096, device="cuda").bfloat16()
    assert_repeats(lambda: matmul(x, layer))
