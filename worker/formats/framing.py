"""Turns a text, or a pair of texts, into the tokens that transformers or sentence-transformers gives a model."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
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

    def _frame(self, texts: int, typed: bool) -> tuple[list[Tokens], list[int]]:
        """The tokens that transformers puts before, between and after one text or a pair; and each text's type bits."""
        encoded, around, own = self._tokenizer.stock(*"ab"[:texts]), [[] for _ in range(texts + 1)], dict[int, int]()
        types = encoded.get("token_type_ids") if typed else None
        for number, text in enumerate(encoded.sequence_ids()):
            # Types count from 1, and are 0 if the tokenizer gives none.
            bits = (types[number] + 1) << TYPE_SHIFT if types else 0
            if text is None:
                around[len(own)].append(encoded.input_ids[number] + bits)
            else:
                own[text] = bits
        return [np.array(part, np.int32) for part in around], list(own.values())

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
        framed = []
        for texts in inputs:
            (before, *afters), types = self._frames[len(texts)]
            parts = [part for type, after in zip(types, afters, strict=True) for part in (next(encoded) + type, after)]
            framed.append(np.concatenate([before, *parts]))
        return framed

    def _encode_each(self, texts: list[str]) -> list[Tokens]:
        return self._tokenizer.pieces.encode_each(list(map(str.lower, texts)) if self._saved.do_lower_case else texts)

    def encode_cut(
        self, inputs: Sequence[Sequence[str]], tokens_per_text: Callable[[int, int], int], prompt: str = ""
    ) -> tuple[list[Tokens], list[bool]]:
        """As `encode`, and which inputs were cut. Of a pair, the longer text is cut first.

        `tokens_per_text` says how many to keep, from the context and the number of tokens around the text.
        """
        tokenizer, sizes = self._tokenizer, {len(texts) for texts in inputs}
        empty, one, other = ({n: self.encode([[text] * n], prompt)[0] for n in sizes} for text in ("", "a", "b"))
        longest = {n: len(tokens) + tokens_per_text(tokenizer.context, len(tokens)) for n, tokens in empty.items()}
        shortened, cut = [], []
        for given in inputs:
            most = longest[len(given)] - len(empty[len(given)])
            own = [tokenizer.truncate(text, most + _SPARE_TOKENS) if len(text) > 8 * most else text for text in given]
            if len(own) == 2:
                first, second = map(len, tokenizer.pieces.encode_each(own))
                is_longer = (first, len(given[0])) > (second, len(given[1]))
                first = min(first, max((most + is_longer) // 2, most - second))
                own = list(map(tokenizer.truncate, own, (first, most - first)))
            shortened.append(own)
            cut.append(own != list(given))
        encoded = self.encode(shortened, prompt)
        for number, (given, tokens) in enumerate(zip(inputs, encoded, strict=True)):
            if len(tokens) > (length := longest[len(given)]):
                closing = common_length(one[len(given)][::-1], other[len(given)][::-1])
                encoded[number] = np.concatenate([tokens[: length - closing], tokens[len(tokens) - closing :]])
                cut[number] = True
        return encoded, cut

    def prompt_length(self, prompt: str) -> int:
        """How many first tokens a pooling leaves out to exclude the prompt, as sentence-transformers counts them."""
        (_, after), _ = self._frames[1]
        return len(self.encode([[prompt]])[0]) - bool(len(after)) if prompt and not self.is_chat else 0


def common_length(one: Tokens, other: Tokens) -> int:
    """How many first tokens are equal."""
    length = min(len(one), len(other))
    return int(np.flatnonzero(one[:length] != other[:length]).min(initial=length))
