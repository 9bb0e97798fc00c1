"""The experts of one layer, and the reference of routing tokens through them."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .linear import Linear
from .quantized import PLAIN, QuantizedRows, Rows
from .rowwise import Activation, expand_reference, gate_reference


@dataclass(frozen=True)
class Experts:
    """Gated MLPs of one size, stacked: the parts of `gate_up` are the first one's gate and up, the second's, …"""

    gate_up: Linear
    down: Linear
    activation: Activation
    # How many experts each token goes through.
    chosen: int
    # Whether a token's weights are a softmax over its chosen experts, or else their part of a softmax over all.
    normalises: bool = True
    # A factor for each expert's weight, in fp32.
    scales: Tensor | None = None

    def __post_init__(self) -> None:
        self.gate_up.share = self.down.share = self.chosen / self.count

    @property
    def count(self) -> int:
        return len(self.down.parts)

    @property
    def hidden(self) -> int:
        return self.down.parts[0].stop

    @property
    def inner(self) -> int:
        return self.gate_up.parts[0].stop


class Shared(NamedTuple):
    """The result of an expert that every token goes through, `[tokens, hidden]`, and the logit of its weight."""

    rows: Tensor
    gates: Tensor
    # The stream that computes `rows`, if it is not the current one.
    stream: torch.cuda.Stream | None = None

    def wait(self) -> Tensor:
        """`rows`, once the current stream may read them."""
        if self.stream:
            torch.cuda.current_stream().wait_stream(self.stream)
        return self.rows


def route_reference(logits: Tensor, experts: Experts) -> tuple[Tensor, Tensor]:
    """Each token's experts and their weights, both `[tokens, chosen]`."""
    best, numbers = logits.topk(experts.chosen)
    weights = best.softmax(1) if experts.normalises else logits.softmax(1).gather(1, numbers)
    return numbers, weights if experts.scales is None else weights * experts.scales[numbers]


def experts_reference(x: Rows, logits: Tensor, experts: Experts, shared: Shared | None = None) -> Tensor:
    """The weighted sum of each token's experts, `[tokens, hidden]`. `logits` is `[tokens, experts]`, in fp32."""
    numbers, weights = route_reference(logits, experts)
    # A pick is one token's use of one expert, and an index into the flattened `numbers`.
    picks = numbers.flatten().argsort(stable=True)
    counts = numbers.flatten().bincount(minlength=experts.count).tolist()
    total = logits.new_zeros(len(logits), experts.hidden)
    if shared:
        total.addcmul_(shared.wait(), shared.gates.sigmoid()[:, None])
    for number, own in enumerate(picks.split(counts)):
        if not len(own):
            continue
        tokens = own // experts.chosen
        # A GPU's quantized GEMMs take rows in sixteens.
        rows = _select(x, F.pad(tokens, (0, -len(own) % 16)) if logits.is_cuda else tokens)
        gate_up, down = (layer.section(number, experts.count) for layer in (experts.gate_up, experts.down))
        y = down(expand_reference(rows, gate_up, experts.activation, PLAIN, gate_reference))[0]
        # An expert sees a token once, so no two of these rows are added to the same one.
        total.index_add_(0, tokens, y[: len(own)] * weights.flatten()[own, None])
    return total.to(x.dtype if isinstance(x, Tensor) else torch.bfloat16)


def _select(x: Rows, tokens: Tensor) -> Rows:
    return x[tokens] if isinstance(x, Tensor) else QuantizedRows(x.values[tokens], x.scales[:, tokens].contiguous())
