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
    check_kernels(capability)


@pytest.mark.parametrize("version", ["3.6.0", "3.9.0"])
def test_every_kernel_compiles_under_the_oldest_and_the_newest_triton(version, tmp_path):
    """Each torch brings its own Triton, and Gluon renames things between versions."""
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path, f"triton=={version}"]
    subprocess.run(install, check=True, capture_output=True)
    check_kernels(90, PYTHONPATH=str(tmp_path))


def check_kernels(capability, **variables):
    models = [model for model in MODELS if capability >= 89 or "fp8" not in model]
    command = [sys.executable, Path(__file__).with_name("cards.py"), str(capability), *models]
    environment = os.environ | {"TRITON_INTERPRET": "0"} | variables
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    # `tree` and `hopper` are compiled into other kernels, `expand` has no small tiles, and some need Hopper.
    modules = {path.stem for path in KERNELS.glob("*.py") if ".jit" in path.read_text()} - {"tree", "hopper"}
    expected = modules - (set() if capability in (90, 100) else {"expand"})
    expected -= set() if capability == 90 else {"long_attention", "wide_heads", "hopper_gemm"}
    assert {line.split()[0] for line in done.stdout.splitlines()} == expected
