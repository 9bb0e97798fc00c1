"""Every kernel compiles for each generation of cards, at real shapes, within that card's shared memory.

It takes several minutes for each card, so it runs only with `make test-cards`. It needs no GPU.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(not os.environ.get("DUO_TEST_CARDS"), reason="run `make test-cards`")
KERNELS = Path(__file__).parents[2] / "patches" / "kernels"
# Between them: heads of 64, 128, 256 and 512, the delta rule, and both mixtures in each kind of GEMM.
MODELS = [
    "qwen3.5-35b-a3b:fp8", "qwen3.5-35b-a3b:bf16", "gemma-4-26b-a4b:int8-block", "gemma-4-26b-a4b:fp8-64",
    "gemma-4-31b:bf16", "qwen3-0.6b:int4", "smollm2-360m:int8-block", "gemma-4-26b-a4b:int4",
]  # fmt: skip


@pytest.mark.parametrize("capability", [80, 89, 90, 100, 120])
def test_every_kernel_fits(capability):
    models = [model for model in MODELS if capability >= 89 or "fp8" not in model]
    command = [sys.executable, Path(__file__).with_name("cards.py"), str(capability), *models]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    # `tree` is compiled into attention's kernels, `expand` has no small tiles, and long attention needs Hopper.
    modules = {path.stem for path in KERNELS.glob("*.py") if ".jit" in path.read_text()} - {"tree"}
    expected = modules - (set() if capability in (90, 100) else {"expand"})
    expected -= set() if capability == 90 else {"long_attention", "wide_heads"}
    assert {line.split()[0] for line in done.stdout.splitlines()} == expected
