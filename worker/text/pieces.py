"""Cutting text into pieces that can be tokenized apart, in parallel, and only once if they repeat.

A cut is safe between the end of a word and the space after it, provided that no token spans such a place, and before
a control token, provided that none takes the spaces before it. With any other tokenizer, texts stay whole.
"""

import re
from collections.abc import Collection
from string import ascii_letters, digits
from typing import Any

import tokenizers

from ...patches.layout import Tokens
from .controls import Controls
from .fast_bpe import FastBpe

# What a word may end with, unless some token has a space after it.
_ENDS = ascii_letters + digits + ".,:;?!"
# A character before a space, as byte-level and SentencePiece vocabularies spell one.
_SPANNED = re.compile(".(?=[ Ġ▁])")
_SAMPLE = "An order  of 12 trays\n was late , wasn't it \n\nSo, é it is. Why: 1 "
# About how long a piece is: short enough to share one request among threads. `FastBpe` uses fewer of them.
_PIECE, _FAST_PIECE = 256, 2048
# How far back from a given place a cut is looked for.
_WORD = 160
# Less new text than this is tokenized sooner than the tokenizer's threads wake.
_PARALLEL_CHARACTERS = 512
# Pieces are remembered until about this much other text has been tokenized. Each also counts a fixed overhead.
_KEPT_CHARACTERS, _OVERHEAD = 2**22, 64

# A text; or a seam, which is a text and the character at which to divide its tokens.
Piece = str | tuple[str, int]
# The bytes of its int32 token ids; of a seam, those that end at or before its character, and the others.
Encoded = tuple[bytes, bytes]


class Pieces:
    def __init__(
        self, spec: dict[str, Any], ids: Tokens, tokenizer: tokenizers.Tokenizer, controls: Controls, apart: bool
    ) -> None:
        """`spec` is the tokenizer's JSON, and `ids` renumbers its tokens.

        With `apart`, each control token is a piece, for prompts that have them between short runs of text.
        """
        control, self._alias = controls.prefix, controls.alias if apart else None
        self._tokenizer, self._ids, self._fast = tokenizer, ids, FastBpe.of(tokenizer, spec)
        self._recent, self._older, self._characters = dict[Piece, Encoded](), dict[Piece, Encoded](), 0
        added = tokenizer.get_added_tokens_decoder().values()
        vocabulary = "\0".join([*dict(spec["model"]["vocab"]), *(a.content for a in added)])
        spanned = _SPANNED.findall(vocabulary) + [a.content[-1] for a in added if a.rstrip]
        ends = "".join(set(_ENDS).difference(spanned))
        self._boundary = re.compile(f" (?<=[{ends}] )") if set(ascii_letters).issubset(ends) else None
        self._control = "" if any(a.lstrip or a.single_word or a.normalized for a in added) else control
        marks = "".join(f"{a.content}a b{a.content} c " for a in added if a.content.startswith(control))
        words = self.cut(_SAMPLE + marks, 1)
        encoded = self.encode([_SAMPLE + marks, *words])
        if b"".join(encoded[word][0] for word in words) != encoded[_SAMPLE + marks][0]:
            self._boundary, self._control = None, ""

    def last_boundary(self, text: str, end: int) -> int:
        """A safe cut shortly before `end`, or 0."""
        at = end
        while self._boundary and (at := text.rfind(" ", max(0, end - _WORD), at)) > 0:
            if self._boundary.match(text, at):
                return at
        return 0

    def first_boundary(self, before: str, text: str) -> int:
        """The first safe cut in `text`, which follows `before`, or its end."""
        last, text = before[-1:], text[: self._first_control(text)]
        found = self._boundary and self._boundary.search(last + text)
        return found.start() - len(last) if found else len(text)

    def cut(self, text: str, size: int | None = None) -> list[str]:
        """Texts that start alike are cut alike, so a chat with one more turn finds its earlier pieces."""
        size = size or (_FAST_PIECE if self._fast else _PIECE)
        if not (self._alias and self._control):
            return self._cut(text, size)
        parts = filter(None, self._alias.split(text))
        return [piece for part in parts for piece in (self._cut(part, size) if len(part) > size else (part,))]

    def _cut(self, text: str, size: int) -> list[str]:
        pieces, start = [], 0
        # A template's opening text is a piece of its own, since `FastBpe` takes no control token.
        opening = text.rfind(self._control, 0, size) if self._control and self._fast else -1
        if self._boundary and opening >= 0 and (found := self._boundary.search(text, opening)):
            pieces, start = [text[: found.start()]], found.start()
        while self._boundary and len(text) - start > size and (found := self._boundary.search(text, start + size)):
            pieces.append(text[start : found.start()])
            start = found.start()
        # The template's closing text is the same for every question.
        closing = start + self._first_control(text[start:])
        return pieces + [piece for piece in (text[start:closing], text[closing:]) if piece]

    def _first_control(self, text: str) -> int:
        return at if self._control and (at := text.find(self._control)) >= 0 else len(text)

    def encode(self, pieces: Collection[Piece]) -> dict[Piece, Encoded]:
        """The tokenizer gets those that are new in one batch of texts and one of seams."""
        if self._characters > _KEPT_CHARACTERS:
            self._older, self._recent, self._characters = self._recent, {}, 0
        recent, older = self._recent, self._older
        known, plain, texts, seams = dict[Piece, Encoded](), list[str](), list[str](), list[tuple[str, int]]()
        for piece in dict.fromkeys(pieces):
            if found := recent.get(piece):
                known[piece] = found
                continue
            text, character = (piece, 0) if isinstance(piece, str) else piece
            self._characters += len(text) + _OVERHEAD
            if found := older.get(piece):
                known[piece] = found
            elif isinstance(piece, str):
                (plain if self._fast and self._fast.takes(text) else texts).append(piece)
            elif self._fast and self._fast.takes(text):
                known[piece] = _divided(*self._fast.encode(text, character))
            else:
                seams.append(piece)
        for text, tokens in zip(plain, self._fast.encode_all(plain) if plain and self._fast else (), strict=True):
            known[text] = tokens, b""
        for text, encoding in zip(texts, self._batch(texts, offsets=False), strict=True):
            known[text] = self._ids[encoding.ids].tobytes(), b""
        for seam, encoding in zip(seams, self._batch([text for text, _ in seams], offsets=True), strict=True):
            known[seam] = _divided(self._ids[encoding.ids], token_at(encoding, seam[1]))
        recent.update(known)
        return known

    def _batch(self, texts: list[str], offsets: bool) -> list[tokenizers.Encoding]:
        if sum(map(len, texts)) <= _PARALLEL_CHARACTERS:
            return [self._tokenizer.encode(text, add_special_tokens=False) for text in texts]
        encode = self._tokenizer.encode_batch if offsets else self._tokenizer.encode_batch_fast
        return encode(texts, add_special_tokens=False)


def _divided(tokens: Tokens, count: int) -> Encoded:
    return tokens[:count].tobytes(), tokens[count:].tobytes()


def token_at(encoding: tokenizers.Encoding, character: int) -> int:
    """The first token that ends after `character` starts."""
    token = encoding.char_to_token(character)
    return sum(end <= character for _, end in encoding.offsets) if token is None else token
