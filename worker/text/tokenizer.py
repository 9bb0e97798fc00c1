"""A checkpoint's tokenizer, made so that a user's text stays text (see `controls.py`)."""

import json
import sys
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from ...patches.layout import NO_TOKENS, Tokens
from ...protocol.errors import InvalidRequest, TooLarge
from ...protocol.images import as_parts
from ...protocol.requests import Message
from ..loading.tokenizer import NO_TOKENIZER, open_tokenizer
from .chat_template import REPLY, SLOT, Template, has_thought, unshown_warning
from .controls import SIGNS
from .pieces import OVERLAP, Pieces
from .turns import Turn, texts_of

# Text this long is first counted slice by slice, which stops as soon as it is over the limit.
_SLICE = 2**16
# A slice ends at a space among its last this many characters.
_SLICE_END = 128
SPLIT_ADVICE = "; _chunk_tokens (--chunk-tokens) splits a long text"


class Tokenizer:
    def __init__(self, folder: Path, context: int, signs: bool = False) -> None:
        """`signs` is for a format that writes control tokens of its own, and may write `SIGNS`."""
        self.context, self.signs, self.stock = context, signs, open_tokenizer(folder)
        self.decoder, self.end_token = self.stock.backend_tokenizer, self.stock.eos_token_id
        spec = json.loads(self.decoder.to_str())
        if len(spec["model"]["vocab"]) <= len(spec["added_tokens"]):
            raise ValueError(NO_TOKENIZER)
        self.has_template, self.template = bool(self.stock.chat_template), Template(self.stock, spec, context, signs)
        controls = self.template.controls
        self.reveal, self.rename = controls.reveal, controls.rename
        self._plain = plain = _with_aliases(self.decoder, controls.spec)
        renumbered: dict[Any, int] = {plain.token_to_id(x["content"]): x["id"] for x in controls.spec["added_tokens"]}
        renumbered |= {plain.token_to_id(self.rename(sign)): id for sign, id in SIGNS.items() if signs}
        size = max(plain.get_vocab_size(with_added_tokens=False), max(renumbered, default=0) + 1)
        self._ids = np.arange(size, dtype=np.int32)
        self._ids[list(renumbered)] = list(renumbered.values())
        self.largest_id, self.pieces = int(self._ids.max()), Pieces(plain, self._ids, controls)
        # Stands for earlier text. SentencePiece adds a space to the start of a text, and drops it when decoding.
        self.anchor: list[int] = self.encode("a").tolist()
        self._adds_space = self.decoder.decode(self.anchor * 2) != "aa"

    @cached_property
    def vocabulary(self) -> int:
        """Equal for two tokenizers that give the same tokens the same ids."""
        return hash(frozenset(self.decoder.get_vocab(with_added_tokens=False).items()))

    @property
    def limit(self) -> str:
        return f"the limit of {self.context} tokens (the model's maximum context length, or --max-tokens)"

    def render(self, turns: Sequence[Turn]) -> list[str]:
        """The pieces of `Template.render`, for turns that the prompt must show unchanged, and each SLOT once."""
        pieces, changed, _ = self.template.render(turns)
        if changed is not None or len(pieces) != 1 + sum(text.count(SLOT) for turn in turns for text in texts_of(turn)):
            raise InvalidRequest("the model's chat template rewrites or repeats the text of a turn")
        return pieces

    def render_messages(
        self, messages: Sequence[Message], field: str, reply: bool = True, has_images: bool = False
    ) -> tuple[str, list[str]]:
        """The text of a request's `messages`, with the opening of a `reply`; and warnings."""
        in_parts = has_images and self.template.takes_parts
        turns = [{"role": x.role, "content": as_parts(x.content) if in_parts else x.content} for x in messages]
        self.refuse_endless_chat(turns, field)
        try:
            (text,), changed, _ = self.template.render(turns, may_think=True, variables=REPLY if reply else {})
        except InvalidRequest as error:
            advice = "change the roles or their order" + (", or send a `prompt`" if reply else "")
            raise InvalidRequest(f"{error}; {advice}", field) from None
        self.refuse_endless(text, field)
        extra = {name: None for message in messages for name, value in (message.model_extra or {}).items() if value}
        rewritten = (
            [] if changed is None else [f"{field}.{changed}: the model's chat template rewrote this turn's text"]
        )
        return text, unshown_warning(field, list(extra)) + rewritten

    def encode(self, text: str) -> Tokens:
        return self.pieces.encode_each([text])[0]

    def encode_text(self, text: str, field: str, controls: bool = False, start: bool = True) -> Tokens:
        """A text after the token that the tokenizer starts one with. An empty text is that token alone.

        With `controls`, a control token that the text spells is read as one, and a start token is not doubled.
        """
        self.refuse_endless(text, field)
        stock = self.stock
        if controls and self.template.controls.spelt.search(text):
            tokens = np.array(stock.encode(text, add_special_tokens=False, verbose=False), np.int32)
            start = start and tokens[0] != stock.bos_token_id
        else:
            self.refuse_rendered(text, field)
            tokens = self.encode(text)
        first = [token for token in stock.encode("")[:1] if start and token == stock.bos_token_id]
        if not (text or first):
            first = [token for token in (stock.bos_token_id, stock.eos_token_id) if token is not None][:1]
        return np.concatenate([np.array(first, np.int32), tokens])

    def encode_alone(self, text: str) -> list[int]:
        """Text from the middle of a document, which no token joins to what is before it."""
        (inside,) = self.continuations("\n", [text]) if self._adds_space else [None]
        return inside or self.encode(text).tolist()

    def continuations(self, prompt: str, texts: Sequence[str]) -> list[list[int] | None]:
        """The tokens that each text adds after `prompt`; None where it would change the prompt's own."""
        end = prompt[-2 * OVERLAP :]
        before, *after = (each.tolist() for each in self.pieces.encode_whole([end, *(end + text for text in texts)]))
        return [tokens[len(before) :] if tokens[: len(before)] == before else None for tokens in after]

    def token_starts(self, text: str, most: int = sys.maxsize) -> Tokens:
        """The character at which each token starts. It may stop once it has found more than `most` tokens.

        Long text is read in slices, each of which may give a few more tokens at its start than the whole text has.
        """
        starts, count, at, size = [NO_TOKENS], 0, 0, min(_SLICE, 8 * most + 2 * _SLICE_END)
        while at < len(text) and count <= most + OVERLAP * bool(at):
            end = at + size
            if end < len(text) and (space := text.rfind(" ", end - _SLICE_END, end)) > at:
                end = space
            # Unlike `encode`, this lets other threads run.
            (encoding,) = self._plain.encode_batch([text[at:end]], add_special_tokens=False)
            offsets = np.array(encoding.offsets, np.int32).reshape(-1, 2)
            starts.append(at + offsets[self._ids[encoding.ids] >= 0, 0])
            count, at = count + len(starts[-1]), end
        return np.concatenate(starts)

    def truncate(self, text: str, most: int) -> str:
        """The start of a text, up to the end of its first `most` tokens."""
        # No token is shorter than a byte.
        if len(text) * (1 if text.isascii() else 4) < most:
            return text
        starts = self.token_starts(text, most)
        return text[: starts[most]] if len(starts) > most else text

    def is_endless(self, text: str, among: int = 0) -> bool:
        """Whether a text is over the limit and, alone or `among` this many characters, too long to tokenize whole.

        This only saves time. Callers check each prompt's exact length afterwards.
        """
        # A likelihood's last token is predicted, and is not an input.
        most = self.context + 1 + OVERLAP * (len(text) // _SLICE)
        return max(among, len(text)) > max(_SLICE, 4 * self.context) and len(self.token_starts(text, most)) > most

    def refuse_endless(self, text: str, field: str) -> None:
        self.refuse_endless_prompts([(text, [""])], field, field)

    def refuse_endless_chat(self, turns: Sequence[Turn], field: str) -> None:
        """Call before the template runs, which may strip thoughts and the whitespace around a text."""
        self.template.refuse_many(turns, field)
        texts = [text.strip() for turn in turns for text in texts_of(turn) if not has_thought(text)]
        self.refuse_endless("\n".join(texts), field)

    def refuse_endless_prompts(
        self, groups: Sequence[tuple[str, Sequence[str]]], head_field: str = "state", tail_field: str = "questions"
    ) -> None:
        """Raises if the longest prompt, a head and one of its tails, `is_endless` among them all."""
        if (size := sum(len(head) + sum(map(len, tails)) for head, tails in groups)) <= _SLICE:
            return
        longest = ((head, max(tails, key=len, default="")) for head, tails in groups)
        head, tail = max(longest, key=lambda prompt: sum(map(len, prompt)))
        if self.is_endless(head + tail, size):
            field = tail_field if tail and not self.is_endless(head, size) else head_field
            raise TooLarge(f"the prompt is over {self.limit}" + SPLIT_ADVICE * (field == "state"), field)

    def refuse_rendered(self, text: str, *path: str | int) -> None:
        """Raises for a text that has plainly been through a chat template, whose tokens we would spell out."""
        if (found := self.template.controls.spelt.match(text[:256].lstrip())) and found[0] != self.stock.unk_token:
            cause = f"it starts with the control token {found[0]}, which the model would read as characters"
            raise InvalidRequest(f"{cause}; send the chat as `messages`, or send token ids", *path)


def checked_ids(ids: Sequence[int], vocabulary: int, field: str) -> Tokens:
    """Token ids from a request: the one way in which a caller sends control tokens."""
    if ids and not 0 <= min(ids) <= max(ids) < vocabulary:
        place = next(place for place, token in enumerate(ids) if not 0 <= token < vocabulary)
        raise InvalidRequest(f"the model's token ids go from 0 to {vocabulary - 1}", field, place)
    return np.array(ids, np.int32)


def _with_aliases(backend: Any, spec: dict[str, Any]) -> tokenizers.Tokenizer:
    """The tokenizer of `Controls.spec`, which adds nothing to a text. Sharing the model saves parsing it again."""
    model, saved = backend.model, spec["model"]
    if saved["type"] == "Unigram":
        model = tokenizers.models.Unigram(list(map(tuple, saved["vocab"])), saved["unk_id"], saved["byte_fallback"])
    plain: Any = tokenizers.Tokenizer(model)
    plain.normalizer, plain.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
    added = [{name: value for name, value in token.items() if name != "id"} for token in spec["added_tokens"]]
    plain.add_tokens([tokenizers.AddedToken(**token) for token in added])
    return plain
