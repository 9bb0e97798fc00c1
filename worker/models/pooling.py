"""The readout of sentence-transformers: a text's hidden states are pooled into one vector, which layers then change."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ...patches.kv_cache import Place
from ...patches.layout import Shape, upload
from ...protocol.checkpoints.modules import PoolingMode
from .base import Layers, Reads
from .readout import Readout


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
    """Each read gives a whole vector, in fp32."""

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
