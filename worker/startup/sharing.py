"""The check that a model gives the same answers with shared prefixes as on whole prompts."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ...patches.experts import Experts, Shared
from ...patches.ops import Ops
from ...patches.quantized import Rows
from ..engine.prompt import Attention
from ..loading.schemes import Scheme
from ..models.base import Model
from .checks import relative_error, run, trial_prompts

# With these a state starts with one token, and segments of one token and of several each follow both kinds.
_CUTS = (1, 2, 5, 6)


def sharing_error(model: Model, ops: Ops, scheme: Scheme, attention: Attention) -> tuple[float, str | None]:
    """The largest difference in probability between whole and shared passes, and why sharing is wrong, if it is."""
    model, ops = model.shallow(), replace(ops, experts=partial(_with_fixed_routing, ops))
    causal = trial_prompts(model)
    whole = run(model, ops, causal, share=False)
    try:
        if obstacle := model.obstacle_to_sharing():
            return 1.0, obstacle
        pairs = [(run(model, ops, causal, kept=kept, cuts=_CUTS), whole) for kept in (False, True)]
        if attention == "prefix_bidir":
            blocks = trial_prompts(model, attention)
            pairs.append((run(model, ops, blocks), run(model, ops, blocks, share=False)))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # A stock model whose cache cannot be copied or continued.
        return 1.0, f"a shared pass fails: {error}"
    error = max(relative_error(_centred(shared), _centred(alone)) for shared, alone in pairs)
    # Quantized activations turn a last-bit difference into a whole step of theirs.
    tolerance = 0.3 if scheme.quantized else 0.1 if model.dtype == torch.bfloat16 else 1e-3
    largest = max((shared.softmax(1) - alone.softmax(1)).abs().max().nan_to_num(1.0).item() for shared, alone in pairs)
    return largest, f"a shared pass differs from an unshared one by {error:.1%}" if error > tolerance else None


def _with_fixed_routing(ops: Ops, x: Rows, logits: Tensor, experts: Experts, shared: Shared | None) -> Tensor:
    """Every token takes the same experts. A last-bit difference could tip a router's choice, and look like a fault."""
    fixed = torch.linspace(0, 1, experts.count, device=logits.device).expand_as(logits)
    return ops.experts(x, fixed, experts, shared)


def _centred(logits: Tensor) -> Tensor:
    return logits - logits.mean(1, keepdim=True)
