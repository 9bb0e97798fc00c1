"""How many of a mixture's experts a request reaches. A pass that reaches few reads few weights, and is faster."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from torch import Tensor

from ..patches.experts import Experts, Shared, route_reference
from ..patches.packing import lay_out
from ..patches.quantized import Rows
from ..protocol import presets
from ..worker.engine.planner import Group
from ..worker.engine.prompt import Prompt
from ..worker.engine.runner import Runner
from ..worker.models.base import complete
from ..worker.models.decoder import Decoder
from ..worker.models.passes import Pass
from ..worker.startup.checks import plan_of


def experts_reached(runner: Runner, prompts: Sequence[Prompt]) -> float:
    """The mean share of a layer's experts that some token goes through. It leaves out the last layer's few rows."""
    model = runner.model
    assert isinstance(model, Decoder)
    ops, shape = runner.table(presets.EXACT), plan_of(model, Group(prompts)).shape
    # A flag for each expert, by layer, since a long pass reaches a layer once for each chunk of rows.
    reached = dict[int, Tensor]()

    def counted(x: Rows, logits: Tensor, experts: Experts, shared: Shared | None) -> Tensor:
        flags = reached.setdefault(id(experts), logits.new_zeros(experts.count))
        flags[route_reference(logits[: shape.bounds[-1]], experts)[0]] = 1
        return ops.experts(x, logits, experts, shared)

    complete(model.forward(Pass(lay_out(shape, model.device), replace(ops, experts=counted))))
    shares = [flags.sum().item() / len(flags) for flags in reached.values()]
    return fmean(shares[:-1] or shares)
