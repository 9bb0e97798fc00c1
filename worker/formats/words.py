"""Encoding word by word from a table, which is many times faster than the tokenizer and gives the same tokens.

That holds where no token spans the end of a word and the space after it. Any other tokenizer gets whole texts.
"""

import re
from collections.abc import Sequence

import numpy as np
import tokenizers

from ...patches.layout import Tokens

_BOUNDARY = re.compile(r"(?<=[A-Za-z])(?= )")
_INNER_SPACE = re.compile(r" (?<![A-Za-z] )")
# Lone surrogates, which no valid request holds: for a text's start, and for a space that is no boundary.
_START, _INNER = "\ud802", "\ud803"
# A letter before a space, as byte-level and SentencePiece vocabularies spell one.
_SPANNING = re.compile("[A-Za-z][ Ġ▁]")
_SAMPLE = "An order  of 12 trays\n was late , wasn't it \n\nSo é it is. "
# How many words the table holds, and how long they may be.
_WORDS, _CHARACTERS = 2**17, 160
# Less new text than this is encoded sooner than the tokenizer's threads wake.
_PARALLEL_CHARACTERS = 512


class Words:
    def __init__(self, tokenizer: tokenizers.Tokenizer, ids: Tokens) -> None:
        """`ids` renumbers the tokenizer's own."""
        self._tokenizer, self._ids = tokenizer, ids
        self._known: dict[str, bytes] = {}
        self._splits = not _SPANNING.search("\0".join(tokenizer.get_vocab()))
        self._splits &= not any(
            added.rstrip and added.content[-1].isalpha() for added in tokenizer.get_added_tokens_decoder().values()
        )
        whole = ids[tokenizer.encode(_SAMPLE, add_special_tokens=False).ids]
        self._splits &= np.array_equal(self.encode([_SAMPLE])[0], whole)

    def last_boundary(self, text: str, end: int) -> int:
        """A place shortly before `end` at which `text` can be cut without changing its tokens, or 0."""
        if not self._splits:
            return 0
        return max((found.start() for found in _BOUNDARY.finditer(text, max(0, end - _CHARACTERS), end)), default=0)

    def first_boundary(self, text: str) -> int:
        found = _BOUNDARY.search(text) if self._splits else None
        return found.start() if found else len(text)

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        split = [self._words(text) for text in texts]
        try:
            return self._joined(split)
        except KeyError:
            pass
        if len(self._known) > _WORDS:
            self._known = {}
        new = list(set().union(*split).difference(self._known))
        spelt = [f" {word}".removeprefix(f" {_START}").replace(_INNER, " ") for word in new]
        if sum(map(len, spelt)) > _PARALLEL_CHARACTERS:
            encodings = self._tokenizer.encode_batch_fast(spelt, add_special_tokens=False)
        else:
            encodings = [self._tokenizer.encode(word, add_special_tokens=False) for word in spelt]
        self._known.update(zip(new, (self._ids[encoding.ids].tobytes() for encoding in encodings), strict=True))
        encoded = self._joined(split)
        for word in new:
            if len(word) > _CHARACTERS:
                del self._known[word]
        return encoded

    def _words(self, text: str) -> list[str]:
        """Each without the space before it. `str.split` is much faster than a pattern."""
        if not self._splits:
            return [_START + text]
        return (_START + _INNER_SPACE.sub(_INNER, text)).split(" ")

    def _joined(self, split: Sequence[Sequence[str]]) -> list[Tokens]:
        return [np.frombuffer(bytearray().join(map(self._known.__getitem__, words)), np.int32) for words in split]
