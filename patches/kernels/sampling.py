"""Sampling a batch of rows without sorting the vocabulary.

The sample is the kept token with the highest logit plus Gumbel noise. `top_p` keeps all tokens above some logit, so
`_pick` tries the best token, and if `top_p` drops that one, tries again among the tokens that are likelier than it.
"""

import triton
import triton.language as tl
from torch import Tensor

_NOISE_TILE, _PICK_TILE = 2048, 8192


@triton.jit
def _perturb(logits, noisy, seeds, settings, size, C: tl.constexpr):
    """A token's noise depends on the seed and its id alone."""
    row, tokens = tl.program_id(1), tl.program_id(0) * C + tl.arange(0, C)
    uniform = (tl.randint(tl.load(seeds + row), tokens).to(tl.uint32).to(tl.float32) + 0.5) * 2.0**-32
    # -log(1 - uniform). Its small values decide the sample, and 1 - uniform would round them away.
    exponential = tl.where(uniform < 1e-3, uniform * (1 + uniform / 2), -tl.log(tl.maximum(1 - uniform, 2.0**-25)))
    x = tl.load(logits + row * size + tokens, mask=tokens < size)
    tl.store(noisy + row * size + tokens, x - tl.load(settings + 3 * row) * tl.log(exponential), mask=tokens < size)


@triton.jit
def _pick(logits, noisy, settings, floors, picks, size, C: tl.constexpr):
    row = tl.program_id(0)
    logits, noisy, floor = logits + row * size, noisy + row * size, tl.load(floors + row)
    temperature, top_p, min_p = (
        tl.load(settings + 3 * row),
        tl.load(settings + 3 * row + 1),
        tl.load(settings + 3 * row + 2),
    )
    least = tl.maximum(floor, tl.where(min_p > 0, temperature * tl.log(tl.maximum(min_p, 1e-37)), -float("inf")))
    pick, dropped, searching = 0, -float("inf"), True
    while searching:
        best, best_tokens = tl.full((C,), -float("inf"), tl.float32), tl.zeros((C,), tl.int32)
        for first in range(0, size, C):
            tokens = first + tl.arange(0, C)
            x = tl.load(logits + tokens, mask=tokens < size, other=-float("inf"))
            score = tl.load(noisy + tokens, mask=tokens < size)
            better = (x >= least) & (x > dropped) & (score > best)
            best, best_tokens = tl.where(better, score, best), tl.where(better, tokens, best_tokens)
        pick = tl.min(tl.where(best == tl.max(best), best_tokens, size))
        dropped, searching = tl.load(logits + pick), top_p < 1
        if searching:
            likelier, total = tl.zeros((C,), tl.float32), tl.zeros((C,), tl.float32)
            for first in range(0, size, C):
                tokens = first + tl.arange(0, C)
                x = tl.load(logits + tokens, mask=tokens < size, other=-float("inf"))
                mass = tl.where(x >= floor, tl.exp(x * (1 / tl.maximum(temperature, 1e-30))), 0)
                likelier, total = likelier + tl.where(x > dropped, mass, 0), total + mass
            searching = (tl.sum(likelier) >= top_p * tl.sum(total)) & (dropped < 0)
    tl.store(picks + row, pick)


def sample(logits: Tensor, floors: Tensor, seeds: Tensor, settings: Tensor) -> Tensor:
    """A token for each row of `logits`, whose maximum must be 0. Tokens under a row's floor are left out first.

    `settings` is `[rows, 3]`: the temperature, `top_p` and `min_p`.
    """
    (rows, size), noisy, picks = logits.shape, logits.new_empty(logits.shape), seeds.new_empty(seeds.shape)
    _perturb[triton.cdiv(size, _NOISE_TILE), rows](logits, noisy, seeds, settings, size, _NOISE_TILE, num_warps=8)
    _pick[(rows,)](logits, noisy, settings, floors, picks, size, _PICK_TILE, num_warps=32)
    return picks
