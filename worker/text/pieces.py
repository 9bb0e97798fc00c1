"""Tokenizes text in pieces, so that a long text is tokenized in parallel, and a piece that repeats only once.

A cut is safe between the end of a word and the space after it, provided that no token spans such a place, and at a
control token, provided that none takes the spaces beside it. With any other tokenizer, texts stay whole.
"""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate, chain, pairwise
from string import ascii_letters, digits
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from ...patches.layout import Tokens
from .controls import Controls
from .fast_bpe import Divided, FastBpe, Piece

# What a word may end with, unless some token has a space after it.
_ENDS = ascii_letters + digits + ".,:;?!"
# A character before a space, as byte-level and SentencePiece vocabularies spell one.
_SPANNED = re.compile(".(?=[ Ġ▁])")
_NOWHERE = re.compile("$^x")
_SAMPLE = "An order  of 12 trays\n was late , wasn't it \n\nSo, é it is. Why: 1 "
# About how long a piece is: short enough to share one request among threads. `FastBpe` uses fewer of them.
_PIECE, _FAST_PIECE = 256, 2048
# How far back from a given place a cut is looked for.
_WORD = 160
# A prefix whose last word is longer than `_SEAM` is tokenized once. Each tail then gets its last `OVERLAP` characters.
_SEAM, OVERLAP = 256, 32
# Less new text than this is tokenized sooner than the tokenizer's threads wake.
_PARALLEL_CHARACTERS = 512
# This many texts keep the tokenizer's threads busy without being cut.
_MANY_TEXTS = 32
# The cache is emptied once it holds this much text. Each piece also counts a fixed overhead.
_KEPT_CHARACTERS, _OVERHEAD = 2**23, 64


class PromptPrefix(NamedTuple):
    """The start of a prompt, up to about the end of its state."""

    text: str
    # The state is the tokens that end at or before this character; by default the last.
    state_end: int | None = None
    # How many of its first characters other requests are likely to have too.
    repeated: int = 0


class _Cut(NamedTuple):
    """Prompts with one prefix. Each is `body`, then `end` and its own lead as one piece, then its own rest."""

    body: list[Piece]
    # The prefix from the state's last word on, and the character of it at which the state ends.
    end: str
    state_end: int
    # Each tail up to its first safe cut, and after it.
    leads: list[str]
    rests: list[list[Piece]]


class Pieces:
    def __init__(self, tokenizer: tokenizers.Tokenizer, ids: Tokens, controls: Controls) -> None:
        """`tokenizer` is that of `controls.spec`, and `ids` renumbers its tokens."""
        self._tokenizer, self._ids, self._fast = tokenizer, ids, FastBpe.of(tokenizer, controls.spec)
        self._known, self._characters = dict[Piece, Divided](), 0
        self._size, self._cut_repeated = _FAST_PIECE if self._fast else _PIECE, lru_cache(16)(self._cut)
        added = tokenizer.get_added_tokens_decoder().values()
        vocabulary = "\0".join([*dict(controls.spec["model"]["vocab"]), *(token.content for token in added)])
        spanned = _SPANNED.findall(vocabulary) + [token.content[-1] for token in added if token.rstrip]
        ends = "".join(set(_ENDS).difference(spanned))
        space = re.compile(f" (?<=[{ends}] )") if set(ascii_letters).issubset(ends) else _NOWHERE
        # SentencePiece adds a space to a text that is cut off after a control token, so there only `before` is safe.
        around, before = controls.alias, re.compile(f"(?={controls.prefix})")
        if any(token.lstrip or token.single_word or token.normalized for token in added):
            around = before = _NOWHERE
        aliases = [token.content for token in added if token.content.startswith(controls.prefix)]
        sample = _SAMPLE + "".join(f"{alias}a b{alias} c " for alias in aliases)
        for cuts in ((space, around), (space, before), (_NOWHERE, _NOWHERE)):
            self._space, self._control = cuts
            whole, in_words = self._encode_cut([[(sample, 0)], self._cut(sample, 1)])
            if np.array_equal(whole, in_words):
                break

    def encode_each(self, texts: Sequence[str]) -> list[Tokens]:
        """All new text is tokenized in one batch."""
        if len(texts) >= _MANY_TEXTS and not self._fast:
            return self.encode_whole(texts)
        return self._encode_cut(list(map(self._cut, texts)))

    def encode_whole(self, texts: Sequence[str]) -> list[Tokens]:
        """Without cuts or the cache, which cost more for each text than this does."""
        ids = [encoding.ids for encoding in self._tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)]
        tokens = self._ids[np.fromiter(chain.from_iterable(ids), np.intp)]
        return [tokens[start:end] for start, end in pairwise(accumulate(map(len, ids), initial=0))]

    def encode_prompts(self, groups: Sequence[tuple[PromptPrefix, Sequence[str]]]) -> list[list[tuple[Tokens, Tokens]]]:
        """For each prefix and each of its tails, the tokens of the two together, as a state and the rest.

        All new text is tokenized in one batch, and a prefix only once.
        """
        cuts = [self._cut_prompts(head, tails) for head, tails in groups]
        known = self._encode(
            chain.from_iterable(chain(cut.body, [(cut.end + cut.leads[0], cut.state_end)], *cut.rests) for cut in cuts)
        )
        prompts = []
        for cut in cuts:
            seams = self._seams(cut, known[cut.end + cut.leads[0], cut.state_end])
            # Equal states are one array, by which the engine knows them.
            states = {end: _array(*[known[piece][1] for piece in cut.body], end) for end in dict(seams.values())}
            own = zip(map(seams.__getitem__, cut.leads), cut.rests, strict=True)
            prompts.append([(states[end], _array(lead, *[known[x][1] for x in rest])) for (end, lead), rest in own])
        return prompts

    def _cut_prompts(self, head: PromptPrefix, tails: Sequence[str]) -> _Cut:
        text, state_end = head.text, len(head.text) - 1 if head.state_end is None else head.state_end
        leads = [self._lead(text[-1:], tail) for tail in tails]
        rests = [self._cut(tail[len(lead) :]) for tail, lead in zip(tails, leads, strict=True)]
        repeated = self._last_cut(text, head.repeated)
        at = state_end if state_end == len(text) and not any(leads) else max(repeated, self._last_cut(text, state_end))
        body = self._cut_repeated(text[:repeated]) + self._cut(text[repeated:at])
        return _Cut(body, text[at:], state_end - at, leads, rests)

    def _seams(self, cut: _Cut, first: Divided) -> dict[str, Divided]:
        """By lead, the tokens of `cut.end` and that lead, divided where the state ends. `first` is the first lead's."""
        seams, others = {cut.leads[0]: first}, set(cut.leads) - {cut.leads[0]}
        if others and len(cut.end) > _SEAM:
            seams |= self._spliced(cut, first)
        wanted = {lead: (cut.end + lead, cut.state_end) for lead in others - seams.keys()}
        known = self._encode(wanted.values()) if wanted else {}
        return seams | {lead: known[piece] for lead, piece in wanted.items()}

    def _spliced(self, cut: _Cut, first: Divided) -> dict[str, Divided]:
        """The seams that follow from tokenizing each lead after only the last few characters of a long `cut.end`.

        Two encodings that share two neighbouring tokens in one place can be spliced there: byte-pair encoding is
        right wherever each pair of neighbours is.
        """
        (state, after), join = first, OVERLAP - (cut.state_end < len(cut.end))
        pieces = {lead: (cut.end[-OVERLAP:] + lead, join) for lead in cut.leads}
        known = self._encode(pieces.values())
        shared, own = known[pieces[cut.leads[0]]]
        # A token takes 4 bytes.
        if not (len(shared) >= 8 and after.endswith(own) and (state + after).endswith(shared[-8:] + own)):
            return {}
        bridge = after.removesuffix(own)
        return {lead: (state, bridge + known[piece][1]) for lead, piece in pieces.items() if known[piece][0] == shared}

    def _last_cut(self, text: str, end: int) -> int:
        """A safe cut shortly before `end`, or 0."""
        at = end
        while (at := text.rfind(" ", max(0, end - _WORD), at)) > 0:
            if self._space.match(text, at):
                return at
        return 0

    def _lead(self, before: str, text: str) -> str:
        """`text`, which follows the character `before`, up to its first safe cut."""
        text = self._control.split(text, 1)[0]
        return text[: found.start() - len(before)] if (found := self._space.search(before + text)) else text

    def _cut(self, text: str, size: int | None = None) -> list[Piece]:
        """Texts that start alike are cut alike, so a chat with one more turn finds its earlier pieces."""
        pieces, size = [], size or self._size
        for part in filter(None, self._control.split(text)):
            start = 0
            while len(part) - start > size and (found := self._space.search(part, start + size)):
                pieces.append((part[start : found.start()], 0))
                start = found.start()
            pieces.append((part[start:], 0))
        return pieces

    def _encode_cut(self, texts: Sequence[Sequence[Piece]]) -> list[Tokens]:
        known = self._encode(chain.from_iterable(texts))
        return [_array(*[known[piece][1] for piece in pieces]) for pieces in texts]

    def _encode(self, pieces: Iterable[Piece]) -> dict[Piece, Divided]:
        if self._characters > _KEPT_CHARACTERS:
            self._known, self._characters = {}, 0
        known: dict[Piece, Any] = {piece: self._known.get(piece) for piece in pieces}
        new = [piece for piece, found in known.items() if not found]
        encoded = self._fast.encode_all(new) if self._fast else {}
        # Offsets take time, and only a piece that is divided needs them.
        encoded |= self._batch([piece for piece in new if not piece[1] and piece not in encoded], offsets=False)
        encoded |= self._batch([piece for piece in new if piece not in encoded], offsets=True)
        self._known |= encoded
        self._characters += sum(len(text) + _OVERHEAD for text, _ in new)
        return known | encoded

    def _batch(self, pieces: list[Piece], offsets: bool) -> dict[Piece, Divided]:
        texts, encoded = [text for text, _ in pieces], {}
        if sum(map(len, texts)) <= _PARALLEL_CHARACTERS:
            encodings = [self._tokenizer.encode(text, add_special_tokens=False) for text in texts]
        else:
            encode = self._tokenizer.encode_batch if offsets else self._tokenizer.encode_batch_fast
            encodings = encode(texts, add_special_tokens=False)
        for (text, character), encoding in zip(pieces, encodings, strict=True):
            tokens, count = self._ids[encoding.ids], encoding.char_to_token(character) if character else 0
            if count is None:  # No token holds that character.
                count = sum(end <= character for _, end in encoding.offsets)
            encoded[text, character] = tokens[:count].tobytes(), tokens[count:].tobytes()
        return encoded


def _array(*parts: bytes) -> Tokens:
    return np.frombuffer(bytearray().join(parts), np.int32)
