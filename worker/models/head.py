"""From hidden states to the scores of the few tokens that an answer reads."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...patches.layout import upload
from ...patches.linear import multiply
from .base import Reads

# Reads, and rows of the whole vocabulary's logits, are taken so many at a time to bound their memory.
_READS, _ROWS = 2048, 256


@dataclass(frozen=True)
class Head:
    """`weight` is `[tokens it can score, hidden]`: a language model's head, or a checkpoint's own readout."""

    weight: Tensor
    soft_cap: float | None = None

    def read(self, hidden: Tensor, reads: Reads) -> Tensor:
        """`hidden` is `[readouts, hidden]`. Each read multiplies by its token's row alone, in fp32."""
        pairs = upload(np.stack([reads.readouts, reads.tokens]), hidden.device)
        logits = [
            (hidden.index_select(0, readouts).float() * self.weight.index_select(0, tokens)).sum(1)
            for readouts, tokens in pairs.split(_READS, 1)
        ]
        scores = self._capped(torch.cat(logits))
        if reads.normalised:
            totals = [self._capped(self._all_logits(rows)).logsumexp(1) for rows in hidden.split(_ROWS)]
            scores -= torch.cat(totals).index_select(0, pairs[0])
        return scores

    def _all_logits(self, hidden: Tensor) -> Tensor:
        if hidden.is_cuda and hidden.dtype == torch.bfloat16:
            return torch.mm(hidden, self.weight.T, out_dtype=torch.float32)
        return multiply(hidden, self.weight).float()

    def _capped(self, logits: Tensor) -> Tensor:
        return logits.div_(self.soft_cap).tanh_().mul_(self.soft_cap) if self.soft_cap else logits
