"""The floor: a request's bare GEMMs, by torch's own kernels, plus its attention and its experts at fixed rates.

It leaves out what need not run: a prefix that every request has and, in the last layer, all that follows the input
projections for the rows that no answer reads.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from os.path import commonprefix
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from transformers.pytorch_utils import Conv1D

from ..patches import quantized
from ..patches.layout import Tokens
from ..patches.linear import Int4Linear, Linear, multiply
from ..patches.ops import row_alignment
from ..patches.scaled import Fp8Linear, cublas_matmul
from ..worker.engine.prompt import Prompt
from ..worker.models.base import Model
from ..worker.models.decoder import Decoder, parts_of
from ..worker.models.layers.attention import Attention

ATTENTION_FLOPS = 600e12
# An H100's memory, and its GEMMs on weights of one byte. Those on weights of two bytes have half that rate.
EXPERT_BYTES, EXPERT_FLOPS = 3e12, 1100e12
# A shorter replay is repeated, so that the clock is the one the card keeps under load.
_MIN_SECONDS = 0.25
# The first calls, which hold one GEMM of each shape.
_WARMED = 24


@dataclass(frozen=True)
class Necessary:
    """For each distinct token of a request, its position, and how many keys it sees where there is no window."""

    positions: Tokens
    keys: Tokens
    # The positions of the rows that are read.
    read: Tokens

    @classmethod
    def of(cls, prompts: Sequence[Prompt], opening: int = 0) -> "Necessary":
        """The first `opening` tokens of a causal prompt are cached."""
        runs = [(start if whole else max(start, opening), end, whole) for start, end, whole in _distinct_runs(prompts)]
        positions = [np.arange(start, end) for start, end, _ in runs]
        keys = [
            np.full(len(own), end) if whole else own + 1 for own, (_, end, whole) in zip(positions, runs, strict=True)
        ]
        read = [
            prompt.tokens - 1 + len(lead)
            for prompt in prompts
            for lead in {tuple(label[:end]) for label in prompt.labels for end in range(len(label))}
        ]
        return cls(np.concatenate(positions), np.concatenate(keys), np.array(read))

    def attention_ms(self, model: Model) -> float:
        flops, last = 0, model.layers[-1].mixer if isinstance(model, Decoder) else None
        for layer in (part for part in model.parts() if isinstance(part, Attention)):
            positions, keys = (self.read, self.read + 1) if layer is last else (self.positions, self.keys)
            behind = np.maximum(positions + 1 - layer.window, 0) if layer.window else 0
            flops += 4 * layer.heads * layer.dim * int((keys - behind).sum())
        return 1e3 * flops / ATTENTION_FLOPS


def _distinct_runs(prompts: Sequence[Prompt]) -> Iterator[tuple[int, int, bool]]:
    """From where to where tokens are new, and whether they are a bidirectional block."""
    causal = []
    for prompt in prompts:
        if prompt.attention == "causal":
            whole = (*prompt.state.tolist(), *prompt.rest.tolist())
            causal += {whole + tuple(label[:-1]) for label in prompt.labels}
        else:
            yield len(prompt.state) if prompt.attention == "prefix_bidir" else 0, prompt.tokens, True
    for state in {
        prompt.state.tobytes(): prompt.state for prompt in prompts if prompt.attention == "prefix_bidir"
    }.values():
        yield 0, len(state), True
    causal.sort()
    for before, tokens in zip([(), *causal], causal, strict=False):
        yield len(commonprefix([before, tokens])), len(tokens), False


def gemms_ms(model: Model, sizes: Sequence[tuple[int, int]], idle_s: float = 0) -> list[float]:
    """For each pair of computed and read rows, the time of every linear layer on random rows, with nothing between.

    They run in turn with a pause of `idle_s` after each, as the requests did, since a card slows under steady load.
    """
    runs = _gemms(model, sizes)
    if model.device.type == "cuda":
        pool = torch.cuda.graph_pool_handle()
        graphs = [_captured(calls, pool) for calls in runs]
        times = [_timed([graph.replay], idle_s) for graph in graphs + graphs][len(graphs) :]
    else:
        times = [_timed(calls) for calls in runs]
    return [ms + experts_ms(model, *size) for ms, size in zip(times, sizes, strict=True)]


def experts_ms(model: Model, tokens: int, reads: int) -> float:
    """For each layer, the longer of its arithmetic and of reading the experts that uniform routing would reach."""
    seconds, narrow = 0.0, _narrow(model)
    for layer in (part for part in model.parts() if isinstance(part, Linear) and part.share < 1):
        rows, size = reads if layer in narrow else tokens, layer.weight.nbytes
        reached = 1 - (1 - layer.share) ** rows
        seconds += max(reached * size / EXPERT_BYTES, 2 * rows * layer.share * size / EXPERT_FLOPS)
    return 1e3 * seconds


def _narrow(model: Model) -> list[Linear]:
    """The linear layers of the last layer that run on the rows that are read alone."""
    last: Any = model.layers[-1] if isinstance(model, Decoder) else None
    return [last.mixer.out, *(part for part in parts_of(last.mlp) if isinstance(part, Linear))] if last else []


def _whole_layers(model: Model) -> list[Linear]:
    """The linear layers that every token goes through."""
    return [part for part in model.parts() if isinstance(part, Linear) and part.share == 1]


def _gemms(model: Model, sizes: Sequence[tuple[int, int]]) -> list[list[Callable[[], object]]]:
    """The calls of each pass. All passes share their random inputs, or many requests would not fit in memory."""
    layers: list[Any] = _whole_layers(model)
    if not layers:  # Unquantized, the stock backend keeps transformers' own layers. GPT-2's are stored transposed.
        weights = [part.weight for part in model.parts() if isinstance(part, torch.nn.Linear)]
        weights += [part.weight.T for part in model.parts() if isinstance(part, Conv1D)]
        layers = [SimpleNamespace(weight=weight.detach()) for weight in weights if len(weight) != model.vocabulary]
    narrow, align, runs = _narrow(model), row_alignment(model.device), []
    random, most = cache(partial(torch.randn, device=model.device, dtype=model.dtype)), max(map(max, sizes)) + align
    for tokens, reads in sizes:
        sized = [((_inputs(each), -(-(reads if each in narrow else tokens) // align) * align), each) for each in layers]
        matmuls = {
            (width, rows): _matmul(layer, random(most, width)[:rows], model, random)
            for (width, rows), layer in dict(sized).items()
        }
        runs.append([partial(matmuls[size], layer) for size, layer in sized])
    return runs


def _captured(calls: Sequence[Callable[[], object]], pool: Any = None) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(_stream()):
        for call in calls[:_WARMED]:
            call()
        torch.cuda.synchronize()
        graph.capture_begin(pool)
        for call in calls:
            call()
        graph.capture_end()
    return graph


@cache
def _stream() -> torch.cuda.Stream:
    """One for all graphs, since torch pools memory by stream."""
    return torch.cuda.Stream()


def _timed(calls: Sequence[Callable[[], object]], idle_s: float = 0) -> float:
    start = time.perf_counter()
    for call in calls:
        call()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    ms = 1e3 * (time.perf_counter() - start)
    time.sleep(idle_s)
    return ms


def replay_ms(calls: Sequence[Callable[[], object]]) -> float:
    """The median time of a graph of these calls, under steady load."""
    graph, times = _captured(calls), list[float]()
    while sum(times) < 1e3 * _MIN_SECONDS:
        times.append(_timed([graph.replay]))
    return float(np.median(times))


def _inputs(layer: Linear) -> int:
    return layer.inputs if isinstance(layer, Int4Linear) else layer.weight.shape[1]


def _matmul(like: Linear, x: torch.Tensor, model: Model, random: Callable[..., Any]) -> Callable[[Linear], object]:
    """torch's GEMM for layers of this one's scheme and input width, with the input `x` made ready."""
    if like.weight.dtype == torch.int8:
        if x.is_cpu and not torch.cpu._is_vnni_supported():  # There torch's integer GEMM is a plain loop.
            return lambda layer: layer.matmul(x)
        # On a GPU torch's integer GEMM takes no fewer than 17 rows.
        x = (32 * x).to(torch.int8).repeat(2 if x.is_cuda and len(x) <= 16 else 1, 1)
        return lambda layer: torch.ops.aten._int_mm(x, layer.weight.T)
    if isinstance(like, Int4Linear):  # torch has no GEMM for these weights, so that in bf16 stands in.
        weight = random(max(part.rows for part in _whole_layers(model)), x.shape[1])
        return lambda layer: multiply(x, weight[: layer.rows])
    if not isinstance(like, Fp8Linear):
        return lambda layer: multiply(x, layer.weight)
    if not x.is_cuda:
        return lambda layer: layer.matmul(x)
    # For blocks that torch has no GEMM for, that with a scale for each row stands in. It is the faster one.
    block = like.feed.block if like.cublas else None
    pieces = [quantized.quantize_reference(piece, block or x.shape[1]) for piece in x.split(4096)]
    fed = quantized.QuantizedRows(torch.cat([p.values for p in pieces]), torch.cat([p.scales for p in pieces], 1))
    ones = torch.ones(max(part.rows for part in _whole_layers(model)), 1, device=x.device)

    def matmul(layer: Linear) -> object:
        assert isinstance(layer, Fp8Linear)
        return cublas_matmul(fed, layer.weight, layer.scales if block else ones[: layer.rows], block)

    return matmul
