"""Encoding word by word from a table, which is many times faster than the tokenizer and gives the same tokens.

That holds where no token spans the end of a word and the space after it. Any other tokenizer gets whole texts.
"""

import re
from collections.abc import Sequence
from string import ascii_letters, digits

import numpy as np
import tokenizers

from ...patches.layout import Tokens

# What a word may end with, unless some token has a space after it.
_ENDS = ascii_letters + digits + ".,:;?!"
# Lone surrogates, which no valid request holds: for a text's start, and for a space that is no boundary.
_START, _INNER = "\ud802", "\ud803"
# A character before a space, as byte-level and SentencePiece vocabularies spell one.
_SPANNED = re.compile(".(?=[ Ġ▁])")
_SAMPLE = "An order  of 12 trays\n was late , wasn't it \n\nSo, é it is. Why: 1 "
# How many words the table holds, and how long they may be.
_WORDS, _CHARACTERS = 2**17, 160
# Less new text than this is encoded sooner than the tokenizer's threads wake.
_PARALLEL_CHARACTERS = 512


class Words:
    def __init__(self, tokenizer: tokenizers.Tokenizer, ids: Tokens) -> None:
        """`ids` renumbers the tokenizer's own."""
        self._tokenizer, self._ids = tokenizer, ids
        self._known: dict[str, bytes] = {}
        added = tokenizer.get_added_tokens_decoder().values()
        spanned = _SPANNED.findall("\0".join(tokenizer.get_vocab())) + [a.content[-1] for a in added if a.rstrip]
        ends = "".join(set(_ENDS).difference(spanned))
        self._splits = set(ascii_letters).issubset(ends)
        if self._splits:
            self._boundary, self._inner_space = re.compile(f" (?<=[{ends}] )"), re.compile(f" (?<![{ends}] )")
            whole = ids[tokenizer.encode(_SAMPLE, add_special_tokens=False).ids]
            self._splits = np.array_equal(self.encode([_SAMPLE])[0], whole)

    def last_boundary(self, text: str, end: int) -> int:
        """A place shortly before `end` at which `text` can be cut without changing its tokens, or 0."""
        found = self._boundary.finditer(text, max(0, end - _CHARACTERS), end) if self._splits else ()
        return max((each.start() for each in found), default=0)

    def first_boundary(self, before: str, text: str) -> int:
        """The first place at which `text`, following `before`, can be cut without changing its tokens, or its end."""
        last = before[-1:]
        found = self._boundary.search(last + text) if self._splits else None
        return found.start() - len(last) if found else len(text)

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
        return (_START + self._inner_space.sub(_INNER, text)).split(" ")

    def _joined(self, split: Sequence[Sequence[str]]) -> list[Tokens]:
        return [np.frombuffer(bytearray().join(map(self._known.__getitem__, words)), np.int32) for words in split]
