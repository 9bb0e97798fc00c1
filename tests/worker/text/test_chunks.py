"""Splitting a long text."""

from itertools import pairwise

import pytest
import shared_tokenizers
import tiny
from duoscore.protocol.checkpoints.folder import locate
from duoscore.worker.text.chunks import chunk_spans
from hypothesis import given, settings
from hypothesis import strategies as st


@pytest.fixture(scope="module", params=[tiny.SMOL, "cross-encoder/ms-marco-MiniLM-L6-v2"])
def tokenizer(request):
    return shared_tokenizers.tokenizer(locate(request.param, weights=False), 8192)


def test_chunks_cover_any_text_and_keep_to_their_size(tokenizer):
    parts = st.sampled_from(["word", " ", ". ", "\n", "\n\n", "語。", "🙂", "x" * 50, "\r\n\r\n", "12"])

    @settings(max_examples=150)
    @given(st.lists(parts, max_size=120).map("".join), st.integers(1, 60))
    def holds(text, most):
        spans, starts = list(chunk_spans(tokenizer, text, most)), tokenizer.token_starts(text).tolist()
        assert spans[0][0] == 0 and spans[-1][1] == len(text)
        assert all(start < later <= end for (start, end), (later, _) in pairwise(spans))
        assert all(sum(start <= at < end for at in starts) <= most or end - start == 1 for start, end in spans)

    holds()


@pytest.mark.parametrize(("separator", "ending"), [("\n\n", ".\n\n"), ("\r\n\r\n", ".\r\n\r\n"), (" ", ". ")])
def test_chunks_end_at_paragraphs_or_else_sentences_and_overlap_by_whole_sentences(tokenizer, separator, ending):
    text = separator.join(f"Tray {n} is late. It holds seeds. Nobody knows why." for n in range(3000))
    spans = list(chunk_spans(tokenizer, text, 64))
    assert all(text[:end].endswith(ending) for _, end in spans[:-1])
    assert all(later < end and text[:later].rstrip().endswith(".") for (_, end), (later, _) in pairwise(spans))
    assert max(len(tokenizer.encode(text[start:end])) for start, end in spans) <= 64 + 2
    assert len(spans) < 2.1 * len(tokenizer.encode(text)) / 64
