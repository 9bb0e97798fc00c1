"""Mixtures of experts, alone or beside an MLP that every token goes through."""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from ....patches.experts import Experts, Shared
from ....patches.ops import Ops
from ....patches.quantized import PLAIN, Feed, Rows, exact
from ....patches.rowwise import Branch, Norm
from .mlp import Mlp


def _logits(x: Rows, router: Tensor) -> Tensor:
    """In fp32, since logits rounded to bf16 would often tie."""
    x = exact(x)
    if x.is_cuda and x.dtype != torch.float32:
        return torch.mm(x, router.T, out_dtype=torch.float32)
    return F.linear(x.float(), router.float())


@cache
def _stream_beside(stream: torch.cuda.Stream) -> torch.cuda.Stream:
    """One for each model, as cuBLAS has a workspace for each stream. The high priority sets it apart from a model's."""
    return torch.cuda.Stream(stream.device, priority=-1)


def _branch_of_graph(x: Tensor) -> torch.cuda.Stream | None:
    """While a CUDA graph is captured, a stream that branches off here. Routing leaves most SMs free for its work."""
    if not (x.is_cuda and torch.cuda.is_current_stream_capturing()):
        return None
    branch = _stream_beside(torch.cuda.current_stream())
    branch.wait_stream(torch.cuda.current_stream())
    return branch


def _width(experts: Experts) -> float:
    """A row for each pick after each GEMM, and their sum; and the logits and picks, of 4 bytes each."""
    return (
        experts.chosen * (experts.inner * experts.down.feed.size + experts.hidden) + experts.hidden + 4 * experts.count
    )


@dataclass(frozen=True)
class Mixture:
    """`router` is `[experts, hidden]`. With a `shared` expert, the next row of `router` is that one's gate."""

    router: Tensor
    experts: Experts
    shared: Mlp | None = None

    @property
    def feed(self) -> Feed:
        return replace(self.experts.gate_up.feed, exact=True)

    @property
    def operations(self) -> set[str]:
        return {"experts"} | (self.shared.operations if self.shared else set())

    def width(self, fused: bool) -> float:
        routed, hidden = _width(self.experts), self.experts.hidden
        return self.feed.size * hidden + (max(routed + hidden, self.shared.width(False)) if self.shared else routed)

    def __call__(self, x: Rows, residual: Tensor, ops: Ops) -> Tensor:
        stream = _branch_of_graph(residual) if self.shared else None
        with torch.cuda.stream(stream) if stream else nullcontext():
            rows = self.shared(x, residual, ops) if self.shared else None
        logits, count = _logits(x, self.router), self.experts.count
        shared = None if rows is None else Shared(rows, logits[:, count], stream)
        return ops.experts(x, logits[:, :count], self.experts, shared)


@dataclass(frozen=True)
class SideBySide:
    """Gemma-4's block. The MLP, the router and the experts each have a norm of the residual stream for their input."""

    mlp: Mlp
    after_mlp: Norm
    before_router: Norm
    router: Tensor
    before_experts: Norm
    experts: Experts
    after_experts: Norm
    after_both: Norm

    @property
    def feed(self) -> Feed:
        return self.mlp.feed

    @property
    def operations(self) -> set[str]:
        return {"experts"} | self.mlp.operations

    def width(self, fused: bool) -> float:
        hidden = self.experts.hidden
        return max(2 * self.feed.size * hidden + _width(self.experts), self.mlp.width(fused) + 2 * hidden)

    def __call__(self, x: Rows, residual: Tensor, ops: Ops) -> Tensor:
        def normed(rows: Tensor, norm: Norm, feed: Feed = PLAIN, plus: Branch | None = None) -> Rows:
            return ops.norm(rows, plus, norm, feed)[1]

        logits = _logits(normed(residual, self.before_router), self.router)
        experts = self.experts
        routed = ops.experts(normed(residual, self.before_experts, experts.gate_up.feed), logits, experts, None)
        routed = exact(normed(routed, self.after_experts))
        return exact(normed(routed, self.after_both, plus=Branch(self.mlp(x, residual, ops), self.after_mlp)))
