"""What a runner needs of a model, whether its code is ours or transformers'."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...patches.layout import Shape, Tokens
from ...patches.ops import Ops

# What a pass keeps of its `keep` segments, and a later pass is given for its `resident` ones. Only the model
# that made it looks inside.
Resident = dict[int, Any]


@dataclass(frozen=True)
class Reads:
    """Read `i` is the logit of `tokens[i]` at readout `readouts[i]`; if `normalised`, its log-probability."""

    readouts: Tokens
    tokens: Tokens
    normalised: bool

    @classmethod
    def of(cls, rows: Tokens, tokens: Tokens, normalised: bool) -> tuple[Tokens, "Reads"]:
        """The distinct rows, which are the pass's readouts, and the reads in terms of them."""
        distinct, readouts = np.unique(rows, return_inverse=True)
        return distinct, cls(readouts.astype(np.int32), tokens, normalised)


class Unsupported(Exception):
    """The checkpoint sets an option that our code for its architecture does not implement."""


class Model(ABC):
    device: torch.device
    dtype: torch.dtype
    vocabulary: int
    # The fields of `Ops` that its pass calls.
    operations: frozenset[str] = frozenset()

    @abstractmethod
    def score(self, shape: Shape, reads: Reads, ops: Ops, past: Resident) -> tuple[Tensor, Resident]:
        """Runs one pass. Returns the reads in fp32, on the device, and what the pass was asked to keep."""

    @abstractmethod
    def parts(self) -> Iterator[Any]:
        """Every layer and tensor that it is made of."""

    def shallow(self) -> "Model":
        """As few of its first layers as hold one of each kind: quick to check, and not swamped by rounding."""
        return self
