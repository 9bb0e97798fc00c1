"""Studies of single kernels, on synthetic inputs."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from statistics import median

import numpy as np
import torch
from torch import Tensor

from ..patches.attention import KeysValues
from ..patches.kv_cache import Place
from ..patches.layout import Segment, Shape
from ..patches.linear import Int4Linear
from ..patches.ops import PATCHES, runs_kernels
from ..patches.packing import lay_out
from ..patches.sparse import BLOCK, STRIDES, Sparsity, count_blocks
from ..protocol.errors import StartupError
from ..worker.startup.start import choose_device
from .floor import replay_ms
from .report import Row
from .studies import Study

TOKENS, THRESHOLD = 65536, 0.9
# Heads, kv heads and their size.
HEADS = {"llama-3.1-8b": (32, 8, 128), "qwen3.5-27b": (24, 4, 256), "gemma-4-31b global": (32, 4, 512)}
# The deviation of the blocks' scores at which `THRESHOLD` of the mass lies in a fifth of them, at `TOKENS`.
_SPREAD = 2.2
_GEMM_ROWS = (1, 4, 16, 32, 64, 128, 256, 384, 1024, 8192)


def inputs(tokens: int, heads: int, kv_heads: int, dim: int, device: torch.device) -> tuple[Tensor, KeysValues]:
    """Each block of queries or keys is noise around a direction of its own.

    So every head and block of queries wants other keys, scattered over the state: the worst case for the caches.
    """
    generator = torch.Generator(device).manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=torch.bfloat16)

    def topical(heads: int) -> Tensor:
        topics = noise(count_blocks(tokens), 1, heads, dim) * _SPREAD**0.5
        return noise(len(topics), BLOCK, heads, dim).mul_(0.5).add_(topics).flatten(0, 1)[:tokens]

    return topical(heads), KeysValues(topical(kv_heads), noise(tokens, kv_heads, dim))


def _median_ms(run: Callable[[], object], repeats: int = 5) -> float:
    run()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    marks[0].record()
    for mark in marks[1:]:
        run()
        mark.record()
    torch.cuda.synchronize()
    return median(marks[i].elapsed_time(marks[i + 1]) for i in range(repeats))


def _gpu(study: Study) -> torch.device:
    if not runs_kernels(device := choose_device(study.settings.device), torch.bfloat16):
        raise StartupError(f"kernels are timed on a CUDA device, not on {device}")
    torch.cuda.set_device(device)
    return device


def attention(study: Study) -> Iterator[Row]:
    """TFLOP/s of `long_attention` on one layer. It overwrites its queries, so the time includes a copy of them."""
    if not (kernel := PATCHES["long_attention"].version(device := _gpu(study), torch.bfloat16)):
        raise StartupError("--study attention needs a Hopper card")
    for tokens, (name, (heads, kv_heads, dim)) in product(study.lengths, HEADS.items()):
        q, *own = (torch.randn(tokens, n, dim, device=device).bfloat16() for n in (heads, kv_heads, kv_heads))
        row: Row = {"tokens": tokens, "heads": name}
        for mask, share in (("causal", 0.5), ("bidirectional", 1)):
            attend = partial(lambda q, *rest: kernel(q.clone(), *rest), q, KeysValues(*own), dim**-0.5, share < 1)
            row[mask] = 4 * share * tokens**2 * heads * dim / replay_ms([attend]) / 1e9
        yield row


def sparse(study: Study) -> Iterator[Row]:
    """One causal layer against tree attention. `sparse_ms` includes `estimate_ms`, the choice of blocks."""
    device = _gpu(study)
    from ..patches.kernels import attention, estimate, sparse

    layout = lay_out(Shape([Segment(np.zeros(TOKENS, np.int32))], np.zeros(1, np.int32)), device)
    for name, sizes in HEADS.items():
        q, own = inputs(TOKENS, *sizes, device)
        out, scale = torch.empty_like(q), q.shape[2] ** -0.5
        dense_ms = _median_ms(partial(attention.attention, q, own, Place(0, 0), layout, scale, None, False))
        for sparsity in (Sparsity(THRESHOLD, stride) for stride in STRIDES):
            attend = partial(sparse.sparse, q, own, out, scale, True, sparsity)
            yield {
                "heads": name,
                "tokens": TOKENS,
                "stride": sparsity.stride,
                "kept": attend().item(),
                "dense_ms": dense_ms,
                "sparse_ms": (ms := _median_ms(attend)),
                "estimate_ms": _median_ms(partial(estimate.choose, q, own.keys, scale, True, sparsity)),
                "speedup": dense_ms / ms,
            }


def products(study: Study) -> Iterator[Row]:
    """One GEMM at each of the target's shapes, in `int4` and in bf16. Layers take turns, to defeat the L2 cache."""
    device, by_shape = _gpu(study), dict[tuple[int, int], list[Int4Linear]]()
    for layer in (part for part in study.session.runners[0].model.parts() if isinstance(part, Int4Linear)):
        by_shape.setdefault((layer.inputs, layer.rows), []).append(layer)
    if not by_shape:
        raise StartupError("--study products needs --scheme int4")
    for rows in _GEMM_ROWS:
        ours = theirs = 0.0
        for (width, outputs), layers in by_shape.items():
            plain = torch.randn(4, outputs, width, device=device, dtype=torch.bfloat16)
            x = plain.new_empty(rows, width).normal_()
            ours += replay_ms([partial(layer.matmul, x) for layer in layers]) / len(layers)
            theirs += replay_ms([partial(torch.mm, x, weight.T) for weight in plain] * 8) / 32
        yield {"rows": rows, "int4 us": 1e3 * ours, "bf16 us": 1e3 * theirs, "speedup": theirs / ours}
