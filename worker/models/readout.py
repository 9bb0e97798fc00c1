"""Readouts: from the final hidden states at a prompt's marks to the score of each of its labels."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from ...patches.kv_cache import KeysKind, Place
from ...patches.layout import Shape, upload
from ...patches.linear import multiply
from ...protocol.checkpoints.modules import PoolingMode
from .base import Layers, Reads
from .sampling import SamplingParams, columns, summary, tops

# The reads, and the rows of the whole vocabulary's logits, that are taken at a time to bound their memory.
_READS, _ROWS = 2048, 128
# So few rows are bound by memory, and take about four times as long as their arithmetic.
_FLOPS_A_WEIGHT = 4 * 2 * _ROWS
_EXACT_LOGITS = 8


class Readout(ABC):
    @property
    def stores(self) -> KeysKind | None:
        """For one that reads every token: what the cache must keep of each, beside the layers' keys and values."""
        return None

    @abstractmethod
    def read(self, hidden: Tensor, reads: Reads, shape: Shape, place: Place | None = None) -> Layers[Tensor]:
        """What `Model.score` returns. `hidden` starts with the readout rows or, if it `stores`, with all rows.

        It then reads and fills the segments' blocks at `place`.
        """

    @abstractmethod
    def read_bytes(self, shape: Shape, reads: Reads) -> int:
        """The most memory that `read` takes."""


@dataclass(frozen=True)
class Pointer(Readout):
    """Kev's: an option's score is the dot product of a key at its mark and a query at the prompt's last token."""

    query: nn.Module
    key: nn.Module
    scale: float

    def read(self, hidden: Tensor, reads: Reads, shape: Shape, place: Place | None = None) -> Layers[Tensor]:
        yield from ()  # It is too quick to pause.
        lasts = np.repeat([each.last for each in reads.marked], [len(each.marks) for each in reads.marked])
        options, questions = hidden[upload(np.stack([reads.readouts, lasts]), hidden.device)].float()
        return (self.key(options) * self.query(questions)).sum(1, keepdim=True).mul_(self.scale)

    def read_bytes(self, shape: Shape, reads: Reads) -> int:
        return 16 * len(reads.tokens) * sum(next(self.key.parameters()).shape)


@dataclass(frozen=True)
class Head(Readout):
    """`weight` is `[labels it can score, hidden]`: a language model's head, a classifier's, or a table of codes."""

    weight: Tensor
    soft_cap: float | None = None

    def read(self, hidden: Tensor, reads: Reads, shape: Shape, place: Place | None = None) -> Layers[Tensor]:
        """Each read multiplies by its token's row alone, in fp32."""
        hidden = hidden[: len(shape.readouts)]
        pairs = upload(np.stack([reads.readouts, reads.tokens]), hidden.device)
        logits = [
            (hidden.index_select(0, readouts).float() * self.weight.index_select(0, tokens)).sum(1)
            for readouts, tokens in pairs.split(_READS, 1)
        ]
        scores = self._capped(torch.cat(logits))
        if reads.reading == "logits":
            return scores[:, None]
        # One result is filled in place. Small results that outlive the logits between them would fragment the heap.
        by_row = scores.new_empty(len(hidden), columns(reads.alternatives) if reads.reading == "tops" else 1)
        for first in range(0, len(hidden), _ROWS):
            if first:
                yield _FLOPS_A_WEIGHT * self.weight.numel()
            by_row[first : first + _ROWS] = self._summary(hidden, first, reads)
        values = by_row.index_select(0, pairs[0])
        values[:, 0] = scores - values[:, 0]
        return values

    def read_bytes(self, shape: Shape, reads: Reads) -> int:
        (vocabulary, hidden), readouts = self.weight.shape, len(shape.readouts)
        by_label = min(len(reads.tokens), _READS) * hidden * 14
        # Logits, and the temporary of their log-sum-exp. Sampling copies them on a GPU, and sorts a row on a CPU.
        draws, rows = reads.draws or (reads.chains and reads.chains.draws), min(readouts, _ROWS)
        sampling = (128 if self.weight.is_cpu else 20 * rows) if draws else 0
        by_row = 8 * rows + sampling if reads.reading != "logits" else 0
        return max(by_label, by_row * vocabulary) + 12 * len(reads.tokens) * columns(reads.alternatives)

    def _summary(self, hidden: Tensor, first: int, reads: Reads) -> Tensor:
        """For a chunk of readouts, the log-sum-exp over the vocabulary and, if asked for, the top tokens."""
        logits = self._logits(hidden[first : first + _ROWS])
        if reads.reading == "normalised":
            return logits.logsumexp(1, keepdim=True)
        return summary(logits, reads.draws, reads.alternatives, first)

    def top(self, hidden: Tensor, draws: Mapping[int, SamplingParams]) -> Tensor:
        """Each row's likeliest token or, at a row in `draws`, the one that is drawn. The ids are in fp32."""
        firsts = range(0, len(hidden), _ROWS)
        return torch.cat([tops(self._logits(hidden[at : at + _ROWS]), draws, at) for at in firsts])[:, 0]

    def _logits(self, rows: Tensor) -> Tensor:
        if rows.is_cuda and rows.dtype == torch.bfloat16:
            return self._capped(torch.mm(rows, self.weight.T, out_dtype=torch.float32))
        logits = multiply(rows, self.weight).float()
        if rows.dtype == torch.bfloat16:
            # A CPU rounds these to bf16, by up to 0.1. A label's own logit is in fp32, so the largest must be too.
            largest = logits.topk(min(_EXACT_LOGITS, len(self.weight))).indices
            logits.scatter_(1, largest, (rows[:, None].float() * self.weight[largest]).sum(2))
        return self._capped(logits)

    def _capped(self, logits: Tensor) -> Tensor:
        return logits.div_(self.soft_cap).tanh_().mul_(self.soft_cap) if self.soft_cap else logits


def for_any_token(readout: Readout, embedding: Tensor) -> Readout:
    """An LM head itself, and for any other readout a stand-in, with which start-up can check the layers."""
    return readout if isinstance(readout, Head) and len(readout.weight) == len(embedding) else Head(embedding)


def _weighted(hidden: Tensor, weights: Tensor, power: float = 1.0) -> Tensor:
    weights = weights.float()
    return (weights[:, None] @ hidden)[:, 0] / weights.sum(1, keepdim=True).clamp(min=1e-9) ** power


def _positions(mask: Tensor) -> Tensor:
    """From 1 on, and 0 where masked."""
    return mask * torch.arange(1, mask.shape[1] + 1, device=mask.device)


def _at(hidden: Tensor, positions: Tensor) -> Tensor:
    return hidden[torch.arange(len(hidden), device=hidden.device), positions]


# From `[texts, tokens, hidden]`, and a mask `[texts, tokens]` of the tokens that count, to `[texts, hidden]`.
_POOLINGS: dict[PoolingMode, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda hidden, mask: _at(hidden, mask.argmax(1)),
    "lasttoken": lambda hidden, mask: _at(hidden, _positions(mask).argmax(1)),
    "max": lambda hidden, mask: hidden.masked_fill(mask[..., None] == 0, -1e9).amax(1),
    "mean": _weighted,
    "mean_sqrt_len_tokens": lambda hidden, mask: _weighted(hidden, mask, 0.5),
    "weightedmean": lambda hidden, mask: _weighted(hidden, _positions(mask)),
}


class UnitLength(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.normalize(vectors, dim=-1)


@dataclass(frozen=True)
class Pooled(Readout):
    """sentence-transformers': a text's hidden states become one vector in fp32, which `layers` then change."""

    modes: Sequence[PoolingMode]
    layers: nn.Module
    # The widest vector on the way.
    width: int

    def pool(self, hidden: Tensor, mask: Tensor) -> Tensor:
        hidden = hidden.float()
        return self.layers(torch.cat([_POOLINGS[mode](hidden, mask) for mode in self.modes], 1))

    def read(self, hidden: Tensor, reads: Reads, shape: Shape, place: Place | None = None) -> Layers[Tensor]:
        """Our backend keeps only the rows that are read, so it runs the models that pool by their last token."""
        yield from ()
        return self.layers(hidden[upload(reads.readouts, hidden.device)].float())

    def read_bytes(self, shape: Shape, reads: Reads) -> int:
        return 12 * len(reads.tokens) * self.width
