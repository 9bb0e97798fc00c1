"""Turns a text, or a pair of texts, into the tokens that transformers or sentence-transformers gives a model."""

import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, cached_property, partial
from itertools import groupby, pairwise
from typing import Any

import numpy as np

from ...patches.layout import Tokens
from ...protocol.checkpoints.modules import Modules, Transformer
from ...protocol.errors import InvalidRequest
from ..models.padded import TYPE_SHIFT
from ..text.tokenizer import Tokenizer

# A long text is cut this far past the tokens to keep, since the word at the cut may be tokenized differently.
_SPARE_TOKENS = 32


class Framing:
    """Texts go between the tokenizer's special tokens or, if the checkpoint says so, through its chat template.

    A prompt, in sentence-transformers' sense, goes before the first text, or in a chat is the system's turn.
    """

    def __init__(self, tokenizer: Tokenizer, modules: Modules | None, typed: bool) -> None:
        """With `typed`, tokens hold their token types (see `TYPE_SHIFT`)."""
        self._tokenizer, self._saved = tokenizer, modules.transformer if modules else Transformer()
        self._message = self._saved.modality_config.get("message")
        self._variables = self._saved.processing_kwargs.chat_template.model_dump(exclude_none=True)
        # Without modules, only a template that is good for nothing else is taken for a cross-encoder's.
        wanted = tokenizer.has_template and (self._message if modules else not self._shows("user"))
        self.is_chat = bool(wanted and ((modules and modules.embeds) or self._shows("query", "document")))
        # The checkpoint's own prompts may spell control tokens.
        rename = str if self.is_chat else tokenizer.rename
        self.prompts = {name: rename(text or "") for name, text in (modules.model.prompts if modules else {}).items()}
        self.default_prompt = self.prompts.get(modules.model.default_prompt_name or "", "") if modules else ""
        if modules:
            tokenizer.context = min(
                tokenizer.context, self._saved.max_seq_length or int(tokenizer.stock.model_max_length)
            )
        self._frames = {texts: self._frame(texts, typed) for texts in (1, 2)}

    def _frame(self, texts: int, typed: bool) -> list[tuple[Tokens | None, int]]:
        """What transformers makes of one text or a pair: special tokens, or None for a text; each with type bits."""
        encoded = self._tokenizer.stock(*"ab"[:texts])
        # Types count from 1, and are 0 if the tokenizer gives none.
        types = (typed and encoded.get("token_type_ids")) or [-1] * len(encoded.input_ids)
        runs = groupby(zip(encoded.sequence_ids(), types, encoded.input_ids, strict=True), lambda token: token[:2])
        return [
            (np.array([id for *_, id in run], np.int32) if text is None else None, (type + 1) << TYPE_SHIFT)
            for (text, type), run in runs
        ]

    def _shows(self, *roles: str) -> bool:
        with suppress(InvalidRequest):
            return bool(self.chat(dict.fromkeys(roles, "x")))
        return False

    @cached_property
    def shows_prompt(self) -> bool:
        """Whether a prompt has a place before a pair."""
        return self._shows("system", "query", "document") if self.is_chat else bool(self.default_prompt)

    def chat(self, by_role: dict[str, str]) -> tuple[str, bool]:
        """The text that the template makes of these turns, and whether it rewrote one."""
        turns: list[dict[str, Any]] = [{"role": role, "content": text} for role, text in by_role.items()]
        if self._message and self._message.format == "structured":
            turns = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
        (text,), changed, _ = self._tokenizer.template.render(turns, may_think=True, variables=self._variables)
        return text, changed is not None

    def encode(self, inputs: Sequence[Sequence[str]], prompt: str = "") -> list[Tokens]:
        """Each input is one text or two."""
        if self.is_chat:
            system, roles = {"system": prompt} if prompt else {}, {1: ["user"], 2: ["query", "document"]}
            chats = [system | dict(zip(roles[len(texts)], texts, strict=True)) for texts in inputs]
            return self._encode_each([self.chat(turns)[0] for turns in chats])
        encoded = iter(self._encode_each([text for first, *rest in inputs for text in (prompt + first, *rest)]))
        frames = [self._frames[len(texts)] for texts in inputs]
        # One array for all, since a call of numpy for each short text takes about as long as a GPU does to embed it.
        parts = [next(encoded) if special is None else special for frame in frames for special, _ in frame]
        sizes, types = list(map(len, parts)), [bits for frame in frames for _, bits in frame]
        tokens = np.concatenate(parts) + np.array(types, np.int32).repeat(sizes)
        ends = np.cumsum(sizes)[np.cumsum(list(map(len, frames))) - 1]
        return [tokens[start:end] for start, end in pairwise([0, *ends.tolist()])]

    def _encode_each(self, texts: list[str]) -> list[Tokens]:
        return self._tokenizer.pieces.encode_each(list(map(str.lower, texts)) if self._saved.do_lower_case else texts)

    def encode_cut(
        self, inputs: Sequence[list[str]], tokens_per_text: Callable[[int, int], int], prompt: str = ""
    ) -> tuple[list[Tokens], list[bool]]:
        """As `encode`, and which inputs were cut. Of a pair, the longer text is cut first.

        `tokens_per_text` says how many to keep, from the context and the number of tokens around the text.
        """
        around = {count: len(self.encode([[""] * count], prompt)[0]) for count in set(map(len, inputs))}
        most = {count: tokens_per_text(self._tokenizer.context, tokens) for count, tokens in around.items()}
        shortened = [self._shortened(texts, most[len(texts)]) for texts in inputs]
        encoded, cut = self.encode(shortened, prompt), list(map(operator.ne, shortened, inputs))
        closing = cache(partial(self._closing, prompt))
        for number, (count, tokens) in enumerate(zip(map(len, inputs), encoded, strict=True)):
            if (over := len(tokens) - around[count] - most[count]) > 0:
                end = len(tokens) - closing(count)
                encoded[number], cut[number] = np.concatenate([tokens[: end - over], tokens[end:]]), True
        return encoded, cut

    def _shortened(self, texts: list[str], most: int) -> list[str]:
        """A pair with `most` tokens between its texts. One text only loses what is plainly beyond those."""
        tokenizer = self._tokenizer
        if len(texts) == 1:
            return [tokenizer.truncate(texts[0], most + _SPARE_TOKENS)] if len(texts[0]) > 8 * most else texts
        own = [self._shortened([text], most)[0] for text in texts]
        first, second = map(len, tokenizer.pieces.encode_each(own))
        is_longer = (first, len(texts[0])) > (second, len(texts[1]))
        first = min(first, max((most + is_longer) // 2, most - second))
        return list(map(tokenizer.truncate, own, (first, most - first)))

    def _closing(self, prompt: str, count: int) -> int:
        """How many tokens follow the last of `count` texts."""
        one, other = self.encode([["a"] * count, ["b"] * count], prompt)
        return common_length(one[::-1], other[::-1])

    def prompt_length(self, prompt: str) -> int:
        """How many first tokens a pooling leaves out to exclude the prompt, as sentence-transformers counts them."""
        ends_in_special = self._frames[1][-1][0] is not None
        return len(self.encode([[prompt]])[0]) - ends_in_special if prompt and not self.is_chat else 0


def common_length(one: Tokens, other: Tokens) -> int:
    """How many first tokens are equal."""
    length = min(len(one), len(other))
    return int(np.flatnonzero(one[:length] != other[:length]).min(initial=length))
