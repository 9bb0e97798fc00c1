"""What start-up verifies on a model before it answers anything."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..patches.fp8 import Fp8Rows
from ..patches.layout import Layout, Shape
from ..patches.linear import Fp8Linear, Linear
from ..patches.ops import PATCHES, Ops, row_alignment, runs_kernels
from ..protocol.replies import Difference
from .graphs import Graphs
from .models.base import Model, Reads, Resident
from .models.blocks import Decoder, Pass
from .models.schemes import Scheme
from .plan import Attention, Prompt, plan

# The relative error allowed to an operation, by the type of its result.
_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 0.03}
_FP8_TOLERANCE = 0.06
# Tokens of any vocabulary, and rows of any readout.
LABELS = range(0, 255, 8)


def sample_prompts(model: Model, state: int, rests: list[int], attention: Attention = "causal") -> list[Prompt]:
    """Prompts of seeded random tokens that share a state."""
    random = np.random.default_rng(0)
    shared, *own = (random.integers(model.vocabulary, size=size, dtype=np.int32) for size in (state, *rests))
    labels = [[token] for token in LABELS]
    return [Prompt(str(number), shared, rest, labels, attention) for number, rest in enumerate(own)]


def _logits(model: Model, ops: Ops, share: bool, ubatch: int | None = None) -> Tensor:
    """`[prompts, labels]`, for questions shorter than the convolution and, for kernels, sizes that reach each tile."""
    sizes = (1100, [1, 2, 70]) if model.operations and runs_kernels(model.device, model.dtype) else (12, [1, 2, 5])
    past: Resident = {}
    scores = []
    for tree in plan(sample_prompts(model, *sizes), share, ubatch):
        rows, reads = Reads.of(tree.rows, tree.tokens, normalised=False)
        logits, kept = model.score(Shape(tree.segments, rows, row_alignment(model.device)), reads, ops, past)
        scores.append(logits)
        past = kept or past
    return torch.cat(scores).view(-1, len(LABELS))


def _relative(result: Tensor, expected: Tensor) -> float:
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

    def __call__(self, *arguments: Any) -> Any:
        expected = getattr(Ops(), self.op)(*arguments)
        try:
            self.failure = self.failure or self._compare(self.version(*arguments), expected, arguments)
        except Exception as error:  # A kernel that cannot be built for this card, or these sizes.
            self.failure = f"it fails here: {str(error).strip().splitlines()[-1:] or error!r}"
        return expected

    def _compare(self, results: Any, expected: Any, arguments: tuple[Any, ...]) -> str | None:
        results, expected = (value if isinstance(value, tuple) else (value,) for value in (results, expected))
        # Rows past the last segment are padding, on which the versions need not agree.
        rows = next((argument.shape.bounds[-1] for argument in arguments if hasattr(argument, "capacity")), None)
        for result, reference in zip(results[: 1 if rows else None], expected, strict=False):
            tolerance = _TOLERANCE[reference.dtype]
            if isinstance(result, Fp8Rows):
                result, tolerance = result.dequantized()[:, : reference.shape[1]], _FP8_TOLERANCE
            apart = (result[:rows].float() - reference[:rows].float()).abs()
            self.difference = Difference(max_abs=apart.max().item(), mean_abs=apart.mean().item())
            if (error := _relative(result[:rows], reference[:rows])) > tolerance:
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
            trials[name] = Trial(patch.op, version) if version else "it needs a GPU and bf16 activations"
        except ImportError as error:
            trials[name] = str(error)
    _run(model, trials.values())
    # Where a kernel does not serve these sizes, the version in torch still beats the reference.
    others = {
        name: Trial(trial.op, portable)
        for name, trial in trials.items()
        if isinstance(trial, Trial) and trial.failure and (portable := PATCHES[name].portable)
    }
    _run(model, others.values())
    return trials | others


def _run(model: Model, trials: Iterable[Trial | str]) -> None:
    if tried := {trial.op: trial for trial in trials if isinstance(trial, Trial)}:
        # Unshared, shared and with a resident state: between them, every route that a fast version has.
        for share, ubatch in ((False, None), (True, None), (True, 2)):
            _logits(model.shallow(), replace(Ops(), **tried), share, ubatch)


def replay_failure(model: Decoder, graphs: Graphs) -> str | None:
    """What is wrong, if a graph does not give the eager result for a tree other than the one it was captured with."""
    (tree,) = plan(sample_prompts(model, graphs.most - 12, [1, 2, 9]), share=True)
    shape = Shape(tree.segments, np.unique(tree.rows), row_alignment(model.device))
    eager = model.forward(Pass(Layout.of(shape, model.device), graphs.ops, {}))[:3]
    replayed = graphs.replay(shape)
    error = torch.inf if replayed is None else _relative(replayed[:3], eager)
    return f"a replay differs from an eager pass by {error:.1%}" if error > _FP8_TOLERANCE else None


def sharing_error(model: Model, ops: Ops, scheme: Scheme) -> tuple[float, str | None]:
    """The largest difference in probability between unshared and shared passes, and what is wrong if it is large."""
    alone = _logits(model.shallow(), ops, share=False)
    try:
        shared = torch.stack([_logits(model.shallow(), ops, True, ubatch) for ubatch in (None, 2)])
    except Exception as error:  # A stock model whose cache cannot be copied or continued.
        return 1.0, f"a shared pass fails: {error}"
    error = _relative(shared - shared.mean(-1, True), (alone - alone.mean(-1, True)).expand_as(shared))
    # Quantized activations turn a last-bit difference into a whole step of theirs; wrong sharing errs by 100%.
    tolerance = 0.3 if scheme.quantized else 0.1 if model.dtype == torch.bfloat16 else 1e-3
    largest = (shared.softmax(-1) - alone.softmax(-1)).abs().max().nan_to_num(1.0).item()
    return largest, f"a shared pass differs from an unshared one by {error:.1%}" if error > tolerance else None


def check_weights(model: Model, scheme: Scheme) -> None:
    """Raises unless the linear layers hold the scheme's type, and an FP8 product equals the same one in fp32."""
    layers = [part for part in model.parts() if isinstance(part, Linear)]
    if (scheme.quantized and not layers) or any(layer.weight.dtype != scheme.weights for layer in layers):
        raise ValueError(f"its linear layers could not be converted to {scheme.name}")
    # cuBLAS has returned wrong block products for some widths without an error, so each shape is tried.
    for layer in {layer.weight.shape: layer for layer in layers if isinstance(layer, Fp8Linear)}.values():
        x = torch.randn(16, layer.weight.shape[1], device=model.device).to(model.dtype)
        last = layer.dequantized(first_row=max(0, layer.rows - 256))
        if _relative(layer.product(x)[:, -len(last) :], x.float() @ last.T) > _FP8_TOLERANCE:
            raise ValueError(f"this device's {scheme.name} product is wrong at {tuple(layer.weight.shape)}")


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
