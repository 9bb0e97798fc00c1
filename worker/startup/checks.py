"""What start-up verifies on a model before it answers anything."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...patches.attention import KeysValues
from ...patches.layout import CHUNK, Layout
from ...patches.linear import Linear
from ...patches.long_attention import LEAST_ROWS, long_attention_reference
from ...patches.ops import PATCHES, Ops, row_alignment, runs_kernels
from ...patches.packing import lay_out
from ...patches.quantized import QuantizedRows
from ...patches.scaled import ScaledLinear
from ...patches.sparse import Sparsity, sparse_reference
from ...protocol.replies import Difference
from ..cache.spans import Prefix
from ..engine.graphs import Graphs
from ..engine.planner import Group, Plan, Start
from ..engine.prompt import Attention, Prompt
from ..loading.schemes import Scheme
from ..models.base import Model, Reading, complete
from ..models.decoder import Decoder
from ..models.passes import CHUNK_ROWS, Pass

# The relative error allowed to an operation, by the type of its result.
_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 0.03}
_FP8_TOLERANCE = 0.06
# Tokens of any vocabulary, and rows of any readout.
LABELS = range(0, 255, 8)
ALL_BLOCKS = Sparsity(1, 8)
NEEDS_KERNELS = "it needs a GPU and bf16 activations"
_NEEDS_HOPPER = "it needs a Hopper card, such as an H100, with its large tiles"


def sample_prompts(model: Model, state: int, rests: list[int], attention: Attention = "causal") -> list[Prompt]:
    """Prompts of seeded random tokens that share a state."""
    random = np.random.default_rng(0)
    shared, *own = (random.integers(model.vocabulary, size=size, dtype=np.int32) for size in (state, *rests))
    labels = [[token] for token in LABELS]
    return [Prompt(str(number), shared, rest, labels, attention) for number, rest in enumerate(own)]


def readable(prompts: Sequence[Prompt]) -> list[Prompt]:
    """The prompts with one label, and marks at their last token, which any readout can read."""
    return [replace(each, labels=[[0]], marks=np.full((1, 4), each.tokens - 1, np.int32)) for each in prompts]


def run(
    model: Model,
    ops: Ops,
    prompts: Sequence[Prompt],
    share: bool = True,
    kept: bool = False,
    chunk: int = CHUNK_ROWS,
    reading: Reading = "logits",
    cuts: Sequence[int] = (),
) -> Tensor:
    """`[prompts, labels]`. With `kept`, the first prompt's pass stores the state, and the others resume from it.

    That pass starts a new segment of the state at each of `cuts`.
    """

    def score(plan: Plan) -> Tensor:
        for block in plan.blocks:
            if block.data is None:
                block.allocate(model.device)
        values = complete(model.score(Pass(lay_out(plan.shape, model.device), ops, chunk), plan.reads))
        return values[:, 0].view(-1, len(LABELS))

    state = prompts[0].state
    if not kept:
        # `sparse` runs only on a state that is one segment.
        starts = {id(state): Start(whole=ops.sparse is not None)}
        return score(plan_of(model, Group(prompts, "prefixes" if share else "nothing", starts=starts), reading))
    start = Start(cuts=[*cuts, len(state)])
    first = plan_of(model, Group(prompts[:1], starts={id(state): start}), reading)
    resumed = Start(Prefix(first.stored(start)[-1], len(state)))
    return torch.cat([score(first), score(plan_of(model, Group(prompts[1:], starts={id(state): resumed}), reading))])


def plan_of(model: Model, group: Group, reading: Reading = "logits") -> Plan:
    return Plan([group], model.kinds, CHUNK, row_alignment(model.device), reading)


def trial_prompts(model: Model, attention: Attention = "causal") -> list[Prompt]:
    """Questions shorter than the convolution and, for kernels, sizes that reach each tile."""
    sizes = (1100, [1, 2, 70]) if model.operations and runs_kernels(model.device, model.dtype) else (12, [1, 2, 5])
    return sample_prompts(model, *sizes, attention)


def relative_error(result: Tensor, expected: Tensor) -> float:
    """NaN counts as infinitely wrong."""
    error = (result.float() - expected.float()).norm() / expected.float().norm().clamp(min=1e-20)
    return error.nan_to_num(torch.inf, torch.inf).item()


@dataclass
class Trial:
    """Stands in for an operation: runs the fast version beside the reference, and passes on the reference's result."""

    op: str
    version: Callable[..., Any]
    failure: str | None = None
    difference: Difference | None = None
    # If `version` is the one in torch because the kernel failed: how the kernel failed.
    kernel_failure: str | None = None

    def __call__(self, *arguments: Any) -> Any:
        if self.op == "sparse":
            return self._sparse(*arguments)
        if self.op == "long_attention":  # It overwrites its first argument.
            copied = arguments[0].clone(), *arguments[1:]
            expected, arguments = long_attention_reference(*arguments), copied
        else:
            expected = getattr(Ops(), self.op)(*arguments)
        self._try(lambda: self.version(*arguments), expected, arguments)
        return expected

    def _sparse(self, q: Tensor, own: KeysValues, out: Tensor, scale: float, causal: bool) -> Tensor:
        """With every block kept, since rounding may tip the choice between two."""
        arguments, result = (scale, causal, ALL_BLOCKS), torch.zeros_like(out)
        share = sparse_reference(q, own, out, *arguments)
        self._try(lambda: (self.version(q, own, result, *arguments), result)[1], out, ())
        return share

    def _try(self, version: Callable[[], Any], expected: Any, arguments: tuple[Any, ...]) -> None:
        try:
            self.failure = self.failure or self._compare(version(), expected, arguments)
        except Exception as error:  # A kernel that cannot be built for this card, or these sizes.
            self.failure = f"it fails here: {(str(error).strip() or repr(error)).splitlines()[-1]}"

    def _compare(self, results: Any, expected: Any, arguments: tuple[Any, ...]) -> str | None:
        results, expected = (value if isinstance(value, tuple) else (value,) for value in (results, expected))
        # Rows past the last segment are padding, on which the versions need not agree.
        # Nor need they on those that attention was told to skip.
        end = next((argument.shape.bounds[-1] for argument in arguments if isinstance(argument, Layout)), None)
        rows = slice(arguments[-1] if self.op == "attention" else 0, end)
        for result, reference in zip(results, expected, strict=True):
            # Experts quantize the rows between their two GEMMs.
            requantized = self.op == "experts" and arguments[2].down.feed.block
            tolerance = _FP8_TOLERANCE if requantized else _TOLERANCE[reference.dtype]
            if isinstance(result, QuantizedRows):
                result, tolerance = result.dequantized()[:, : reference.shape[1]], _FP8_TOLERANCE
            apart = (result[rows].float() - reference[rows].float()).abs()
            self.difference = Difference(max_abs=apart.max().item(), mean_abs=apart.mean().item())
            if (error := relative_error(result[rows], reference[rows])) > tolerance:
                return f"it differs from its reference by {error:.1%}"
        return None


def try_patches(model: Model) -> dict[str, Trial | str]:
    """For each patch of an operation, the trial of its best version on the model's activations, or why it has none."""
    trials: dict[str, Trial | str] = {}
    for name, patch in PATCHES.items():
        if patch.op not in model.operations:
            trials[name] = "the model does not use its operation" if model.operations else "the backend is stock"
            continue
        try:
            version = patch.version(model.device, model.dtype)
            lack = _NEEDS_HOPPER if patch.needs_hopper and runs_kernels(model.device, model.dtype) else NEEDS_KERNELS
            trials[name] = Trial(patch.op, version) if version else lack
        except ImportError as error:
            trials[name] = Trial(patch.op, lambda *_: None, f"it cannot be imported: {error}")
    _run(model, trials.values())
    # Where a kernel does not serve these sizes, the version in torch still beats the reference.
    others = {
        name: Trial(trial.op, portable, kernel_failure=trial.failure)
        for name, trial in trials.items()
        if isinstance(trial, Trial) and trial.failure and (portable := PATCHES[name].portable)
    }
    _run(model, others.values())
    return trials | others


def _run(model: Model, trials: Iterable[Trial | str]) -> None:
    if tried := {trial.op: trial for trial in trials if isinstance(trial, Trial)}:
        run_every_route(model.shallow(), replace(Ops(), **tried))


def run_every_route(model: Model, ops: Ops) -> None:
    """Passes that between them reach every route of each fast version."""
    prompts = trial_prompts(model)
    # Unshared, shared and with a cached state.
    for share, kept in ((False, False), (True, False), (True, True)):
        run(model, ops, prompts, share, kept)
    if runs_kernels(model.device, model.dtype):  # Attention splits the cached keys for a pass of few rows.
        run(model, ops, prompts[:2], kept=True)
    if ops.long_attention:  # Without `sparse`, which would take the state first.
        run(model, replace(ops, sparse=None), sample_prompts(model, LEAST_ROWS + 30, [1, 2]), cuts=[20], kept=True)


def replay_failure(model: Decoder, graphs: Graphs) -> str | None:
    """What is wrong, if a graph does not give the eager result for a tree other than the one it was captured with."""
    shape = plan_of(model, Group(sample_prompts(model, graphs.most - 12, [1, 2, 9]))).shape
    rows = shape.bounds[-1] if model.also_stores else len(shape.readouts)
    # A graph has only tree attention, and in FP8 a deep model turns another kernel's rounding into a large difference.
    ops = replace(graphs.ops, long_attention=None)
    eager = complete(model.forward(Pass(lay_out(shape, model.device), ops)))[:rows]
    graph = graphs.find(shape)
    error = relative_error(graph.replay(shape)[:rows], eager) if graph else torch.inf
    return f"a replay differs from an eager pass by {error:.1%}" if error > _FP8_TOLERANCE else None


def check_weights(model: Model, scheme: Scheme) -> None:
    """Raises unless the linear layers hold the scheme's type, and a GEMM with scales equals the same one in fp32."""
    layers = [part for part in model.parts() if isinstance(part, Linear)]
    if (scheme.quantized and not layers) or any(layer.weight.dtype != scheme.weights for layer in layers):
        raise ValueError(f"its linear layers could not be converted to {scheme.name}")
    # cuBLAS has returned wrong block GEMMs for some widths without an error, so each shape is tried.
    for layer in {layer.weight.shape: layer for layer in layers if isinstance(layer, ScaledLinear)}.values():
        x = torch.randn(16, layer.weight.shape[1], device=model.device).to(model.dtype)
        last = layer.dequantized(first_row=max(0, layer.rows - 256))
        if relative_error(layer.matmul(x)[:, -len(last) :], x.float() @ last.T) > _FP8_TOLERANCE:
            raise ValueError(f"this device's {scheme.name} GEMM is wrong at {tuple(layer.weight.shape)}")


def census(model: Model) -> tuple[Mapping[str, int], Mapping[str, int], int]:
    """How many parts it has of each class, how many weights of each type, and their bytes."""
    parts = list(model.parts())
    tensors = [part for part in parts if isinstance(part, Tensor)]
    tensors += [tensor for part in parts if isinstance(part, Linear) for tensor in part.tensors()]
    tensors = list({id(tensor): tensor for tensor in tensors}.values())
    dtypes = Counter[str]()
    for tensor in tensors:
        dtypes[str(tensor.dtype)] += tensor.numel()
    classes = Counter(type(part).__name__ for part in parts if not isinstance(part, Tensor))
    return dict(classes), dict(dtypes), sum(tensor.nbytes for tensor in tensors)
