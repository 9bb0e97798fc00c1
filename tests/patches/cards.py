"""Compiles the kernels for a card that is not there, by running real shapes on tensors that have no storage.

`python cards.py 100 gemma-4-31b:fp8` prints each kernel's shared memory on sm_100, and fails if one does not fit.
It needs a process of its own, in which Triton's interpreter is off.
"""

import sys
from dataclasses import replace

import torch
from duoscore.patches import card
from duoscore.patches.kernels import int4
from duoscore.patches.linear import Int4Linear
from duoscore.patches.ops import PATCHES, Ops
from duoscore.patches.sparse import Sparsity
from duoscore.worker.loading.checkpoint import Checkpoint
from duoscore.worker.loading.model import build
from duoscore.worker.loading.schemes import SCHEMES
from duoscore.worker.loading.shapes import SHAPES, config_of
from duoscore.worker.models.sampling import SamplingParams, sample_batch
from duoscore.worker.startup.checks import run, sample_prompts
from triton import OutOfResources
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

# By compute capability, the KiB of shared memory that one program may have.
LIMITS = {80: 163, 89: 99, 90: 227, 100: 227, 120: 99}
# Blackwell's tensor memory, in columns.
TENSOR_MEMORY = 512
META = torch.device("meta")
SHAPES["smollm2-360m"] = dict(
    model_type="llama", hidden_size=960, intermediate_size=2560, num_attention_heads=15, num_key_value_heads=5
)


class AbsentCard:
    def __init__(self, capability):
        self.target = GPUTarget("cuda", capability, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def pretend(capability):
    """From here on a launch compiles its kernel, and raises what the card would."""
    limit, compile_only, seen = 1024 * LIMITS[capability], JITFunction.run, set()

    def launch(self, *arguments, warmup, **options):
        kernel = compile_only(self, *arguments, warmup=True, **options)
        shared, columns = kernel.metadata.shared, kernel.metadata.tmem_size or 0
        if shared > limit:
            raise OutOfResources(shared, limit, f"shared memory in {kernel.name}")
        if columns > TENSOR_MEMORY:
            raise OutOfResources(columns, TENSOR_MEMORY, f"tensor memory in {kernel.name}")
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            print(self.fn.__module__.rpartition(".")[2], kernel.name, shared, kernel.metadata.num_stages, flush=True)

    driver.set_active(AbsentCard(capability))
    JITFunction.run, card.shared_memory = launch, lambda device: limit
    card.is_hopper = lambda device: capability == 90


def compile_model(shape, scheme):
    config = config_of(shape)
    model = build(Checkpoint(shape, None, None, config, config), SCHEMES[scheme], META, None).shallow()
    for layer in (part for part in model.parts() if isinstance(part, Int4Linear)):
        layer._multiply = int4.matmul  # It chooses its kernel only on a real GPU.
    kernels = {patch.op: patch.version(META, model.dtype) for patch in PATCHES.values() if patch.op in model.operations}
    sparse = kernels.pop("sparse")
    ops = Ops(**kernels)
    # Between them, the sizes that reach every tile.
    for rows in (8, 30, 60, 120, 250, 500, 1000, 2500):
        run(model, ops, sample_prompts(model, rows, [1, rows]), kept=True)
    run(model, ops, sample_prompts(model, 300, [4] * 3), share=False)
    for rows in (300, 2500, 3100):
        run(model, ops, sample_prompts(model, rows, [4] * 3))
    ops = replace(ops, sparse=lambda *arguments: sparse(*arguments, Sparsity(0.9, 8)))
    run(model, ops, sample_prompts(model, 4096, [4] * 3))


if __name__ == "__main__":
    pretend(int(sys.argv[1]))
    sample_batch(torch.empty(1, 49152, device=META), [SamplingParams(1, 1, 0)])
    for name in sys.argv[2:]:
        compile_model(*name.split(":"))
