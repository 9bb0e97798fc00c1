"""XAttention against its definition. The kernels run in fp32 in the interpreter, and on a GPU at the real shapes."""

from itertools import product

import pytest
import torch
from duoscore.bench.kernels import inputs
from duoscore.patches import sparse as reference
from duoscore.patches.attention import KeysValues
from duoscore.patches.sparse import BLOCK, STRIDES, Sparsity, workspace_bytes

pytest.importorskip("triton")
from duoscore.patches.kernels import estimate as estimate_kernel
from duoscore.patches.kernels import sparse as sparse_kernel

GPU = torch.cuda.is_available()
DEVICE, DTYPE, TOLERANCE = ("cuda", torch.bfloat16, 0.012) if GPU else ("cpu", torch.float32, 1e-4)
pytestmark = [pytest.mark.gpu] if GPU else []

HEADS = [(9, 3, 64), (32, 8, 128), (24, 4, 256), (32, 4, 512)] if GPU else [(2, 1, 64)]
# The last block ends inside a tile.
LONG = (20 if GPU else 4) * BLOCK + 21
each_mode = pytest.mark.parametrize(("causal", "stride"), [(True, 8), (False, 16)])


def sequence(tokens, heads=1, kv_heads=1, dim=64):
    """Strided views, with NaN in the rows past their end."""
    q, own = inputs(tokens + BLOCK, heads, kv_heads, dim, torch.device(DEVICE))
    fused = torch.cat([q, own.keys, own.values], 1).to(DTYPE)
    fused[tokens:] = torch.nan
    q, keys, values = fused[:tokens].split([heads, kv_heads, kv_heads], 1)
    return q, KeysValues(keys, values)


def chosen(q, own, causal, sparsity, chunk=None):
    """The kernel's lists, as a mask."""
    kept = estimate_kernel.choose(q, own.keys, q.shape[2] ** -0.5, causal, sparsity, chunk)
    blocks, counts = kept.blocks.cpu().long(), kept.counts.cpu()
    marks = torch.zeros(*counts.shape, counts.shape[1], dtype=torch.bool)
    for row in product(*map(range, counts.shape)):
        listed = blocks[row][: counts[row]]
        assert (listed.diff() > 0).all()
        marks[row][listed] = True
    return marks.to(DEVICE)


def selected(q, own, causal, sparsity, chunk=8):
    mass = reference.estimate(q, own.keys, q.shape[2] ** -0.5, causal, sparsity.stride, chunk)
    return reference.select(mass, causal, sparsity.threshold)


def by_definition(q, keys, causal, sparsity):
    """One head's mask, from all of its scores."""
    stride, side = sparsity.stride, BLOCK // sparsity.stride
    scores = q.double().cpu() @ keys.double().cpu().T * q.shape[1] ** -0.5
    scores = torch.nn.functional.pad(scores, (0, -len(q) % stride) * 2)
    tiles = sum(scores[stride - 1 - i :: stride, i::stride] for i in range(stride)) / stride
    if causal:
        tiles = tiles.masked_fill(torch.ones_like(tiles).triu(1).bool(), -torch.inf)
    mass = [[block.sum().item() for block in rows.split(side, 1)] for rows in tiles.softmax(1).split(side)]
    marks = torch.zeros(len(mass), len(mass), dtype=torch.bool)
    for block, row in enumerate(mass):
        kept = {0, block}
        while sum(row[i] for i in kept) < sparsity.threshold * sum(row):
            kept.add(max(set(range(len(row))) - kept, key=row.__getitem__))
        marks[block, list(kept)] = True
    return marks.to(DEVICE)


def assert_attends(attention, q, own, causal, sparsity, marks):
    """The result is dense attention under the mask of blocks, and nothing past its end is written."""
    tokens, heads, dim = q.shape
    out = q.new_full((tokens + BLOCK, heads, dim), 7)
    share = attention(q, own, out[:tokens], dim**-0.5, causal, sparsity)
    visible = marks.repeat_interleave(BLOCK, 1).repeat_interleave(BLOCK, 2)[:, :tokens, :tokens]
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(x.float().transpose(0, 1).contiguous() for x in (q, own.keys, own.values)),
        visible.tril() if causal else visible,
        enable_gqa=True,
    ).transpose(0, 1)
    assert ((out[:tokens] - expected).norm(dim=2) / expected.norm(dim=2)).max() < TOLERANCE
    assert (out[tokens:] == 7).all()
    assert share.shape == ()
    return share.item()


@pytest.mark.parametrize("stride", STRIDES)
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("threshold", [0.5, 0.9])
def test_the_reference_follows_the_definition(threshold, causal, stride):
    (q, own), sparsity = sequence(9 * BLOCK + 21, 4, 2), Sparsity(threshold, stride)
    marks = torch.stack([by_definition(q[:, head], own.keys[:, head // 2], causal, sparsity) for head in range(4)])
    for chunk in (3, 10):
        assert torch.equal(selected(q, own, causal, sparsity, chunk), marks)
    share = assert_attends(reference.sparse_reference, q, own, causal, sparsity, marks)
    assert share == pytest.approx(marks.sum().item() / (4 * (55 if causal else 100)))
    assert share < 0.8


@each_mode
@pytest.mark.parametrize("heads", HEADS, ids=str)
def test_the_kernels_match_the_reference(heads, causal, stride):
    (q, own), sparsity = sequence(LONG, *heads), Sparsity(0.8, stride)
    marks = selected(q, own, causal, sparsity)
    share = assert_attends(sparse_kernel.sparse, q, own, causal, sparsity, marks)
    assert share == pytest.approx(marks.sum().item() / (len(marks) * reference.visible_blocks(LONG, causal)))
    assert share < 1


@each_mode
def test_the_chunked_estimate_picks_the_same_blocks_as_the_whole_one(causal, stride, monkeypatch):
    if not GPU:  # So that short rows, too, are walked in several pieces.
        monkeypatch.setattr(estimate_kernel, "_POOLED", 8)
        monkeypatch.setattr(estimate_kernel, "_SEARCHED", 8)
    (q, own), sparsity = sequence((150 if GPU else 9) * BLOCK + 21), Sparsity(0.9, stride)
    whole = chosen(q, own, causal, sparsity)
    assert torch.equal(whole, selected(q, own, causal, sparsity))
    assert torch.equal(chosen(q, own, causal, sparsity, chunk=5), whole)


def test_a_chunk_leaves_the_lists_of_other_queries_alone():
    (q, own), sparsity = sequence(2 * BLOCK, 2), Sparsity(0.9, 16)
    assert torch.equal(chosen(q, own, True, sparsity, chunk=1), selected(q, own, True, sparsity))


@pytest.mark.parametrize("attention", [reference.sparse_reference, sparse_kernel.sparse])
@pytest.mark.parametrize(("tokens", "causal"), [(1, True), (BLOCK, False), (385, True), (383, False)])
def test_a_threshold_of_one_is_dense_attention(tokens, causal, attention):
    q, own = sequence(tokens)
    # So sharp that some blocks' mass rounds to zero.
    q, everything = 32 * q, torch.ones(1, 4, 4, dtype=torch.bool, device=DEVICE)
    assert assert_attends(attention, q, own, causal, Sparsity(1, 8), everything) == 1


@pytest.mark.parametrize("choose", [selected, chosen])
@each_mode
def test_the_first_and_the_diagonal_block_are_always_kept(choose, causal, stride):
    q, own = sequence(4 * BLOCK + 1)
    q[:], own.keys[BLOCK : 2 * BLOCK] = 1, 50
    expected = torch.eye(5, dtype=torch.bool, device=DEVICE)
    expected[:, :2] = True
    marks = choose(q, own, causal, Sparsity(0.5, stride))
    assert torch.equal(marks[0], expected.tril() if causal else expected)


@pytest.mark.parametrize("choose", [selected, chosen])
def test_of_equal_blocks_only_as_many_as_needed_are_kept(choose):
    q, own = sequence(8 * BLOCK)
    marks = choose(torch.zeros_like(q), own, False, Sparsity(0.55, 16))
    assert marks[0, 2].nonzero().flatten().tolist() == [0, 2, 5, 6, 7]


@pytest.mark.parametrize(("threshold", "stride"), [(0, 8), (1.1, 8), (float("nan"), 8), (0.9, 4)])
def test_bad_settings_are_refused(threshold, stride):
    with pytest.raises(ValueError, match=r"threshold|stride"):
        Sparsity(threshold, stride)


@pytest.mark.gpu
@pytest.mark.parametrize("stride", STRIDES)
def test_any_length_stays_in_the_workspace_and_neither_compiles_nor_waits(stride, monkeypatch):
    import triton

    q, own = inputs(131072, 32, 8, 128, torch.device(DEVICE))
    out, compiled = torch.empty_like(q), []

    def run(tokens, causal):
        first = KeysValues(own.keys[:tokens], own.values[:tokens])
        sparse_kernel.sparse(q[:tokens], first, out[:tokens], 128**-0.5, causal, Sparsity(0.9, stride))

    run(300, True)
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **kernel: compiled.append(kernel["repr"]))
    torch.cuda.set_sync_debug_mode("error")
    try:
        for tokens, causal in [(1, True), (2048, False), (33001, True), (131072, True)]:
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            run(tokens, causal)
            assert torch.cuda.max_memory_allocated() - before <= workspace_bytes(tokens, 32)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not compiled
