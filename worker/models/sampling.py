"""Picking a token: the likeliest, or a draw by the Gumbel-max trick.

A draw's noise depends on its seed alone. A drafter that is given the same seed therefore tends to pick what the
target will, and the target's pick is a sample of its own distribution whatever was drafted.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...patches.layout import upload

# The columns of a read under `tops`: the log-probability of its token, and the pick. Where alternatives are asked for,
# the pick's log-probability follows, and then each of the likeliest tokens with its own.
LOGPROB, PICK, PICK_LOGPROB, ALTERNATIVES = range(4)


def columns(alternatives: int | None) -> int:
    return PICK_LOGPROB if alternatives is None else ALTERNATIVES + 2 * alternatives


@dataclass(frozen=True)
class SamplingParams:
    temperature: float
    top_p: float
    seed: int
    # Zero turns each of these off.
    top_k: int = 0
    min_p: float = 0.0
    # Tokens that must not be picked.
    banned: Collection[int] = ()


def tops(logits: Tensor, draws: Mapping[int, SamplingParams], first: int = 0) -> Tensor:
    """`[rows, 1]` in fp32, which holds any token exactly. `draws` is by row, and `logits` starts at row `first`."""
    picks = logits.argmax(1, keepdim=True)
    own = {row - first: draw for row, draw in draws.items() if 0 <= row - first < len(logits)}
    if own and logits.is_cuda:
        rows = upload(np.array([*own]), logits.device)
        picks[rows, 0] = sample_batch(logits.index_select(0, rows).float(), [*own.values()])
    else:
        for row, draw in own.items():
            picks[row] = sample_reference(logits[row].double(), draw)
    return picks.float()


def summary(logits: Tensor, draws: Mapping[int, SamplingParams], alternatives: int | None, first: int = 0) -> Tensor:
    """The columns of each row under `tops`, with the logits' log-sum-exp in place of `LOGPROB`."""
    totals, picks = logits.logsumexp(1, keepdim=True), tops(logits, draws, first)
    if alternatives is None:
        return torch.cat([totals, picks], 1)
    best, tokens = logits.topk(alternatives)
    pairs = torch.stack([tokens.float(), best - totals], 2).flatten(1)
    return torch.cat([totals, picks, logits.gather(1, picks.long()) - totals, pairs], 1)


def sample_batch(logits: Tensor, draws: Sequence[SamplingParams]) -> Tensor:
    """The same distribution as `sample_reference`, for each row of `logits` in fp32. `logits` is changed."""
    from ...patches.kernels.sampling import sample

    device, size = logits.device, logits.shape[1]
    if banned := [row * size + token for row, draw in enumerate(draws) for token in draw.banned if token < size]:
        logits.view(-1).index_fill_(0, upload(np.array(banned), device), -torch.inf)
    logits -= logits.amax(1, keepdim=True)
    floors = logits.new_full((len(draws),), -torch.inf)
    for count in {draw.top_k for draw in draws if 0 < draw.top_k < size}:
        rows = upload(np.flatnonzero([draw.top_k == count for draw in draws]), device)
        floors[rows] = logits.index_select(0, rows).topk(count, sorted=False).values.amin(1)
    settings = np.array([(min(draw.temperature, 1e30), draw.top_p, draw.min_p) for draw in draws], np.float32)
    seeds = upload(np.array([draw.seed for draw in draws], np.int64), device)
    return sample(logits, floors, seeds, upload(settings.view(np.int32), device).view(torch.float32))


def sample_reference(logits: Tensor, draw: SamplingParams) -> Tensor:
    """One row, which is changed. The cuts come in transformers' order: `top_k`, `top_p`, `min_p`."""
    for token in draw.banned:
        logits[token : token + 1] = -torch.inf
    if not draw.temperature:
        return logits.argmax()
    scaled = (logits - logits.max()) / draw.temperature
    if 0 < draw.top_k < len(scaled):
        scaled.masked_fill_(scaled < scaled.topk(draw.top_k).values[-1], -torch.inf)
    if draw.top_p < 1:
        shares, order = scaled.softmax(0).sort(descending=True)
        dropped = shares.cumsum(0) - shares >= draw.top_p
        scaled.masked_fill_(torch.empty_like(dropped).scatter_(0, order, dropped), -torch.inf)
    if draw.min_p:
        scaled.masked_fill_(scaled < math.log(draw.min_p), -torch.inf)
    # A power of two, so that two models get the same noise though they pad their vocabularies differently.
    noise = scaled.new_empty(1 << (len(scaled) - 1).bit_length())
    noise.exponential_(generator=torch.Generator(logits.device).manual_seed(draw.seed))
    return (scaled - noise[: len(scaled)].log()).argmax()
