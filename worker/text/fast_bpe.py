"""Qwen's kind of tokenizer through tiktoken, which gives the same tokens several times as fast.

That kind cuts text with one pattern, and merges the bytes of each part by a ranked list of pairs. tiktoken ranks
tokens and not pairs, and merges any two neighbours that spell one. The two agree if the pairs that make one token are
listed together, and tiktoken is given only tokens that the list makes of their own bytes.
"""

import os
import re
from bisect import bisect_right
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, chain, groupby
from typing import Any

import numpy as np
import tiktoken
import tokenizers

# A text, and the character at which to divide its tokens.
Piece = tuple[str, int]
# The bytes of the int32 ids of those tokens that end at or before that character, and of the others.
Divided = tuple[bytes, bytes]

# Text of these characters is its own NFC, and both libraries' pattern engines class them alike.
_PLAIN = "".join(map(chr, [*b"\t\n\r", *range(0x20, 0x7F), *range(0xA1, 0x100), *range(0x2010, 0x2028), 0x20AC]))
_OTHER = re.compile(f"[^{re.escape(_PLAIN)}]")
# tiktoken's time can grow with the square of a word's length.
_MOST_CHARACTERS = 4096
# Waking a thread pays from this much text for each, in pieces of this mean length.
_THREAD_CHARACTERS, _LONG_PIECE = 4000, 256
# The usual pattern leaves the last of several blanks to the next word, by a lookahead. Without that it runs as a DFA,
# much faster, and cutting the text at those places does the same.
_LOOKAHEAD, _WITHOUT_LOOKAHEAD = r"|\s*[\r\n]+|\s+(?!\S)|\s+", r"|\s*[\r\n]+|\s+"
_LAST_BLANK = re.compile(r"(?<=[ \t])(?=[ \t]\S)")
_THREADS = min(6, os.cpu_count() or 1)
# A byte-level vocabulary spells each byte that is not printable as a character from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
TO_BYTE = {byte: byte for byte in _PRINTABLE} | dict(enumerate(sorted(set(range(256)).difference(_PRINTABLE)), 256))


class FastBpe:
    def __init__(self, tokenizer: tokenizers.Tokenizer, spec: dict[str, Any], pattern: str, merged: list[str]) -> None:
        """`merged` has the tokens that the merges make, in their order."""
        used = set(_PLAIN.encode())
        alphabet = [chr(spelt) for spelt, byte in TO_BYTE.items() if byte in used]
        is_plain, tokenize = set(alphabet).issuperset, tokenizer.model.tokenize
        tokens = alphabet + [token for token in merged if is_plain(token) and len(tokenize(token)) == 1]
        ranks = {token.translate(TO_BYTE).encode("latin-1"): rank for rank, token in enumerate(tokens)}
        self._cuts = pattern.endswith(_LOOKAHEAD)
        pattern = pattern.removesuffix(_LOOKAHEAD) + _WITHOUT_LOOKAHEAD * self._cuts
        self._encoding = tiktoken.Encoding("", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
        self._ids = np.array([spec["model"]["vocab"][token] for token in tokens], np.int32)
        self._pool = ThreadPoolExecutor(max(1, _THREADS - 1), "tokenize")
        self._sizes = [len(token) for token in tokens]
        self._added = re.compile("|".join(re.escape(token["content"]) for token in spec["added_tokens"]) or "$^x")

    @classmethod
    def of(cls, tokenizer: tokenizers.Tokenizer, spec: dict[str, Any]) -> "FastBpe | None":
        """None for any other kind of tokenizer. `spec` is its JSON."""
        match spec:
            case {
                "normalizer": None | {"type": "NFC"},
                "pre_tokenizer": {
                    "pretokenizers": [
                        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False},
                        {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
                    ]
                },
                "model": {"type": "BPE", "dropout": None, "ignore_merges": False, "merges": merges},
            }:
                merged = [token for token, _ in groupby(left + right for left, right in merges)]
                if len(set(merged)) < len(merged):
                    return None
                try:
                    fast = cls(tokenizer, spec, pattern, merged)
                except (KeyError, ValueError):  # A byte has no token, or tiktoken cannot read the pattern.
                    return None
                # The pattern must leave no character out.
                samples = [_PLAIN, " ".join(_PLAIN), "  a\n\n 'S I'LL 12345 x.\r\n\t", *_PLAIN]
                expected = tokenizer.encode_batch_fast(samples, add_special_tokens=False)
                ours = [
                    np.frombuffer(tokens, np.int32).tolist()
                    for _, tokens in fast._encode_each([(x, 0) for x in samples])
                ]
                return fast if ours == [own.ids for own in expected] else None
        return None

    def encode_all(self, pieces: Sequence[Piece]) -> dict[Piece, Divided]:
        """Those pieces that it can take. tiktoken releases the GIL, so a few threads share a long state's."""
        taken = [piece for piece in pieces if self._takes(piece[0])]
        size = sum(len(text) for text, _ in taken)
        threads = min(_THREADS, size // _THREAD_CHARACTERS) if size >= _LONG_PIECE * len(taken) else 1
        own, *others = (taken[first :: threads or 1] for first in range(threads or 1))
        encoded = self._pool.map(self._encode_each, others)
        return dict(zip(chain(own, *others), chain(self._encode_each(own), *encoded), strict=True))

    def _takes(self, text: str) -> bool:
        return len(text) <= _MOST_CHARACTERS and not (_OTHER.search(text) or self._added.search(text))

    def _encode_each(self, pieces: Sequence[Piece]) -> list[Divided]:
        ranks = [self._ranks(text) for text, _ in pieces]
        tokens = self._ids.take(np.fromiter(chain.from_iterable(ranks), np.intp)).tobytes()
        encoded, end = [], 0
        for (text, character), own in zip(pieces, ranks, strict=True):
            ends = list(accumulate(self._sizes[rank] for rank in own)) if character else []
            start, middle, end = end, end + 4 * bisect_right(ends, len(text[:character].encode())), end + 4 * len(own)
            encoded.append((tokens[start:middle], tokens[middle:end]))
        return encoded

    def _ranks(self, text: str) -> list[int]:
        if self._cuts and ("  " in text or "\t" in text):
            return [rank for part in _LAST_BLANK.split(text) for rank in self._encoding.encode_ordinary(part)]
        return self._encoding.encode_ordinary(text)
