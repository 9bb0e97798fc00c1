"""From the values of a generation's reads to the `Logprobs` of its reply."""

import re
from collections.abc import Sequence

import numpy as np

from ...patches.layout import Tokens
from ...protocol.logprobs import Logprobs, spell
from ..models.sampling import ALTERNATIVES, LOGPROB, PICK, PICK_LOGPROB
from ..text.fast_bpe import TO_BYTE
from ..text.tokenizer import Tokenizer

# How SentencePiece spells a byte.
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def _begins_character(byte: int) -> bool:
    """In UTF-8, all further bytes of a character start with the bits 10."""
    return byte & 0xC0 != 0x80


class Recorder:
    def __init__(self, tokenizer: Tokenizer, start: int) -> None:
        self._tokenizer, self._start = tokenizer, start
        self._anchor_text = tokenizer.decoder.decode(tokenizer.anchor)
        self._bytes: dict[int, bytes] = {}
        self._ids, self._logprobs, self._offsets = list[int](), list[float | None](), list[int]()
        self._top_ids, self._top_logprobs = list[list[int]](), list[list[float]]()

    def __len__(self) -> int:
        return len(self._ids)

    def add_prompt(self, tokens: Tokens, text: str, values: np.ndarray) -> None:
        """`values` has a row for each token but the first."""
        ids = tokens.tolist()
        spelt = {token: self._bytes_of(token) for token in set(ids)}
        # How many characters each token begins, and whether it starts inside an earlier one.
        begun = {token: sum(map(_begins_character, own)) for token, own in spelt.items()}
        inside = np.array([not all(map(_begins_character, spelt[token][:1])) for token in ids])
        # Counted from the end, since a tokenizer may put a token or a space before the text.
        after = np.array([begun[token] for token in ids])[::-1].cumsum()[::-1]
        self._offsets += (len(text) - after - inside).clip(0).tolist()
        self._ids += ids
        self._logprobs.append(None)
        self._top_ids.append([])
        self._top_logprobs.append([])
        # A read's own value rounds differently. Callers compare it with the top one to tell if a token is greedy.
        listed = values[:, ALTERNATIVES::2] == tokens[1:, None]
        own = np.where(
            listed.any(1), (values[:, ALTERNATIVES + 1 :: 2] * listed).sum(1), values[:, LOGPROB].clip(max=0)
        )
        self._add(own, values)

    def add_picks(self, values: np.ndarray, offsets: Sequence[int]) -> None:
        self._ids += values[:, PICK].astype(int).tolist()
        self._offsets += offsets
        self._add(values[:, PICK_LOGPROB], values)

    def since(self, first: int) -> Logprobs:
        ids, top_ids = self._ids[first:], self._top_ids[first:]
        return Logprobs.model_construct(
            token_ids=ids,
            logprobs=self._logprobs[first:],
            offsets=self._offsets[first:],
            start=self._start,
            top_ids=top_ids,
            top_logprobs=self._top_logprobs[first:],
            texts={token: spell(self._bytes_of(token)) for token in set(ids).union(*top_ids)},
        )

    def _add(self, logprobs: np.ndarray, values: np.ndarray) -> None:
        self._logprobs += logprobs.tolist()
        self._top_ids += values[:, ALTERNATIVES::2].astype(int).tolist()
        self._top_logprobs += values[:, ALTERNATIVES + 1 :: 2].tolist()

    def _bytes_of(self, token: int) -> bytes:
        """What a token adds in the middle of a text. An id that only pads the vocabulary adds nothing."""
        if token not in self._bytes:
            decoder, anchor = self._tokenizer.decoder, self._tokenizer.anchor
            text = decoder.decode([*anchor, token], skip_special_tokens=False).removeprefix(self._anchor_text)
            self._bytes[token] = text.encode()
            # The decoder has replaced part of a character.
            if "\ufffd" in text and "\ufffd" not in (name := decoder.id_to_token(token)):
                byte = _BYTE_TOKEN.fullmatch(name)
                self._bytes[token] = bytes.fromhex(byte[1]) if byte else name.translate(TO_BYTE).encode("latin-1")
        return self._bytes[token]
