"""Both samplers against transformers' warpers. Without a GPU, the kernels run in Triton's interpreter."""

import pytest
import torch
from duoscore.worker.models.sampling import SamplingParams, sample_batch, tops
from scipy.stats import chisquare
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

pytest.importorskip("triton")
from duoscore.patches.kernels import sampling as kernels

GPU = torch.cuda.is_available()
DEVICE, ROWS, SIZE = ("cuda", 4000, 20_011) if GPU else ("cpu", 60, 40)
WARPERS = {"top_k": TopKLogitsWarper, "top_p": TopPLogitsWarper, "min_p": MinPLogitsWarper}
pytestmark = [pytest.mark.gpu] if GPU else []


@pytest.fixture(autouse=True)
def several_tiles(monkeypatch):
    if not GPU:
        monkeypatch.setattr(kernels, "_NOISE_TILE", 64)
        monkeypatch.setattr(kernels, "_PICK_TILE", 32)


def logits_of(size):
    """As in a trained model, a few tokens hold most of the mass."""
    ranks = torch.randperm(size, generator=torch.Generator().manual_seed(0)) + 3.0
    return (-1.3 * ranks.log()).to(DEVICE)[None]


@pytest.mark.parametrize(
    "cuts", [{}, {"top_k": 5}, {"top_p": 0.5}, {"min_p": 0.3}, {"top_k": 9, "top_p": 0.8, "min_p": 0.1}], ids=str
)
def test_a_batch_follows_the_distribution_that_transformers_samples_from(cuts):
    logits = logits_of(SIZE)
    kept = logits / 0.8
    for name, warper in WARPERS.items():
        kept = warper(cuts[name])(None, kept) if name in cuts else kept
    draws = [SamplingParams(**{"temperature": 0.8, "top_p": 1, "seed": row << 40} | cuts) for row in range(ROWS)]
    seen = sample_batch(logits.repeat(ROWS, 1), draws).bincount(minlength=SIZE).cpu()
    wanted = ROWS * kept[0].double().softmax(0).cpu()
    assert not seen[wanted == 0].any()
    # The tokens that are too rare to count alone go with the rarest of the others.
    bins = torch.empty_like(seen).scatter_(0, wanted.argsort(descending=True), torch.arange(SIZE))
    bins.clamp_(max=(wanted >= 5).sum() - 1)
    assert chisquare(bins.bincount(seen.double()), bins.bincount(wanted)).pvalue > 0.001


def test_each_row_has_its_own_settings():
    logits = logits_of(SIZE)
    first, second, third = logits[0].topk(3).indices.tolist()
    draws = [
        SamplingParams(0, 1, 1, banned=[first, SIZE + 5]),
        SamplingParams(5, 1, 2, top_k=1),
        SamplingParams(5, 1e-60, 3, banned=[first, second]),
        SamplingParams(1e-300, 0.9, 4, top_k=7),
        SamplingParams(1e300, 1, 5, top_k=10**12, min_p=1),
    ]
    expected = [second, first, third, first, first]
    assert sample_batch(logits.repeat(5, 1), draws).tolist() == expected
    assert tops(logits.repeat(6, 1), dict(enumerate(draws, 8)), 7).flatten().tolist()[:5] == [first, *expected[:4]]


def test_a_sample_depends_on_its_seed_and_not_on_its_neighbours_or_the_padding():
    logits, draws = logits_of(SIZE), [SamplingParams(1.5, 0.95, seed) for seed in range(8)]
    picks = sample_batch(logits.repeat(8, 1), draws).tolist()
    padded = torch.nn.functional.pad(logits, (0, 37), value=-torch.inf)
    assert sample_batch(padded.repeat(5, 1), draws[:2:-1]).tolist() == picks[:2:-1]
    assert len(set(picks)) > 3


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_logits_that_are_no_numbers_still_give_a_token():
    (pick,) = sample_batch(logits_of(SIZE) * torch.nan, [SamplingParams(1, 0.5, 0)]).tolist()
    assert 0 <= pick < SIZE
