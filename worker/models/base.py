"""What a runner needs of a model, whether its code is ours or transformers'."""

import math
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from ...patches.kv_cache import Kind, Place
from ...patches.layout import NO_TOKENS, Shape, Tokens
from ...patches.ops import Ops
from .passes import Pass
from .sampling import SamplingParams

if TYPE_CHECKING:
    from .footprint import Footprint

# What a read gives: its token's logit; its log-probability; or that and, beside it, the top token of its row.
Reading = Literal["logits", "normalised", "tops"]

T = TypeVar("T")
# A pass in progress. It pauses after each layer, and between the chunks of a long readout, so that other work can be
# launched in between. A pause that does not follow a layer gives the FLOPs since the last pause.
Layers = Generator[float | None, None, T]


def complete(layers: Layers[T]) -> T:
    """Runs a pass to its end without pausing."""
    try:
        while True:
            next(layers)
    except StopIteration as end:
        return end.value


class Marked(NamedTuple):
    """A prompt that has marks (see `Prompt`), with the segment at which it ends and the readout of its last token."""

    marks: Tokens
    segment: int
    last: int


class Branches(NamedTuple):
    """An MTP layer drafts `length` tokens after the pick of each of these `reads`."""

    reads: Tokens
    length: int
    # The pass of each step but the first. In place of a token, a row has `step * len(reads) + branch`: it takes the
    # token and the hidden state that this step of that branch gave. Those of step 0 are the target's own.
    shape: Shape | None = None
    # `[length - 1, len(reads)]`: where each of those steps reads each branch.
    readouts: Tokens = NO_TOKENS


class Chains(NamedTuple):
    """A second model drafts a chain of tokens after the pick of each of these `reads`, by repeating one pass."""

    reads: Tokens
    shape: Shape
    # `[drafts, len(reads)]`: where each repetition reads each chain. At a readout in `draws`, the token is drawn.
    readouts: Tokens
    draws: Mapping[int, SamplingParams]


@dataclass(frozen=True)
class Reads:
    """Read `i` is of `tokens[i]` at readout `readouts[i]`. At a readout in `draws`, the top token is drawn."""

    readouts: Tokens
    tokens: Tokens
    reading: Reading = "logits"
    draws: Mapping[int, SamplingParams] = field(default_factory=dict)
    marked: Sequence[Marked] = ()
    # Under `tops`, how many of the likeliest tokens each read also gives.
    alternatives: int | None = None
    branches: Branches | None = None
    chains: Chains | None = None


class Model(ABC):
    # Only our own backend has a prefix cache, CUDA graphs, images and drafts.
    backend: Literal["duoscore", "stock"] = "stock"
    # Whether it has a multi-token-prediction layer, with which it drafts for itself.
    has_mtp = False
    device: torch.device
    dtype: torch.dtype
    vocabulary: int
    # The fields of `Ops` that its pass calls.
    operations: frozenset[str] = frozenset()
    # How many of its layers store each kind of block in the cache.
    kinds: Mapping[Kind, int]
    # Where each layer's keys and values, or its recurrent state, lie in those blocks.
    places: Sequence[Place] = ()
    # In a longer prompt, a token's values depend on the prompt's length, so no prefix of it can be shared.
    shareable_tokens: float = math.inf
    # False once start-up has found that a segment cannot continue from another.
    continues = True
    # False if its tokens see later ones even in a segment that is not bidirectional.
    causal = True
    # The most tokens that it takes, where that is fewer than its config says.
    context = 2**31

    @abstractmethod
    def score(self, run: Pass, reads: Reads) -> Layers[Tensor]:
        """Runs one pass. Returns `[reads, 1]`, or with tops `[reads, sampling.columns]`, in fp32 on the device."""

    @abstractmethod
    def parts(self) -> Iterator[Any]:
        """Every layer and tensor that it is made of."""

    def forward(self, run: Pass) -> Layers[Tensor]:
        """On our backend, the first half of `score`: the final hidden states. A CUDA graph holds this half."""
        raise NotImplementedError

    def read(self, hidden: Tensor, reads: Reads, shape: Shape, ops: Ops, chunk: int) -> Layers[Tensor]:
        """On our backend, the second half of `score`."""
        raise NotImplementedError

    def top(self, hidden: Tensor, draws: Mapping[int, SamplingParams]) -> Tensor:
        """On our backend, each row's likeliest token or, at a row in `draws`, the one that is drawn; in fp32."""
        raise NotImplementedError

    def footprint(self) -> "Footprint | None":
        """What predicts the memory of its passes, if they can be predicted."""
        return None

    def shallow(self) -> "Model":
        """As few of its first layers as hold one of each kind: quick to check, and not swamped by rounding.

        Its head can score any token.
        """
        return self

    def obstacle_to_sharing(self) -> str | None:
        """Why no segment can continue from another, even if a shared pass is within rounding of a whole one."""
        return None

    def obstacle_to_bidirectional(self) -> str | None:
        """Why it cannot run a bidirectional segment."""
        return None
