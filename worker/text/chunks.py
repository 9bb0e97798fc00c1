"""Splits a long text into overlapping chunks, at paragraphs where it can, and otherwise at sentences or words."""

import re
from collections.abc import Iterator

from .tokenizer import Tokenizer

# Where a chunk may end, best first: after a blank line, a sentence, a line or a word.
_PARAGRAPH, _SENTENCE, _LINE, _WORD = (
    re.compile(pattern) for pattern in (r"\n[ \t\r]*\n", r"[.!?][\"')\u201d]?\s|[\u3002\uff01\uff1f]", r"\n", r"\s")
)
# A chunk repeats at most this share of a full chunk from the one before it.
_OVERLAP = 1 / 4


def chunk_spans(tokenizer: Tokenizer, text: str, most: int) -> Iterator[tuple[int, int]]:
    """The start and end, in characters, of chunks of at most `most` tokens that together cover the text.

    Tokens are counted in the whole text, so a chunk that is tokenized alone may have one or two more. All chunks but
    the last have about half of `most` or more. A text that fits is one chunk.
    """
    starts = tokenizer.token_starts(text)

    def token_at(character: int) -> int:
        """The first token that starts there, or at the space before it."""
        return int(starts.searchsorted(starts.dtype.type(character - 1)))

    start = first = 0
    while first + most < len(starts):
        # Several tokens may share a character, and a chunk has at least one character.
        half, full = (max(start + 1, int(starts[first + tokens])) for tokens in ((most + 1) // 2, most))
        breaks = (_ends(pattern, text, half, full) for pattern in (_PARAGRAPH, _SENTENCE, _LINE, _WORD))
        end = next(filter(None, breaks), [full])[-1]
        yield start, end
        if end == len(text):
            return
        earliest = max(start + 1, min(end, int(starts[max(0, token_at(end) - int(most * _OVERLAP))])))
        breaks = (_ends(pattern, text, earliest, end - 2) for pattern in (_SENTENCE, _LINE, _WORD))
        start = next(filter(None, breaks), [earliest])[0]
        first = token_at(start)
    yield start, len(text)


def _ends(pattern: re.Pattern[str], text: str, start: int, end: int) -> list[int]:
    return [match.end() for match in pattern.finditer(text, start, end)]
