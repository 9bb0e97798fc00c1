"""Control tokens, which a chat template may write and a user's text may not.

Control tokens are renamed: the tokenizer knows each only by a secret alias, and only what the template itself
wrote is turned into one. A whole prompt is then encoded as the checkpoint's tokenizer would encode it, with
the same rules for spaces beside control tokens.
"""

import re
import secrets
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...patches.layout import Tokens

# The tags that reasoning models put before and after a thought.
THOUGHT_TAGS = {
    "<think>": "</think>",
    "<|channel>": "<channel|>",
    "[THINK]": "[/THINK]",
    "<seed:think>": "</seed:think>",
    "<thought>": "</thought>",
    "<|START_THINKING|>": "<|END_THINKING|>",
}
# A lone surrogate, which no valid request holds. It breaks up a control token that a user spelt.
SHIELD = "\ud800"

# A format's own signs in a prompt, with the numbers that stand for them. Tokenization splits at both, and the token
# before a mark is read. They never reach the model.
READOUT, SPLIT = "<|mark|>", "<|split|>"
SIGNS = {READOUT: -1, SPLIT: -2}

_TAG = re.compile(r"[<\[].*[>\]]")
# Tokenizers often do not mark these as special: tags with a bar, such as <|fim_prefix|>, and those of tool calls.
_CONTROL_TAG = re.compile(".*([|\uff5c]|tool[_-]).*", re.IGNORECASE)
_PLAIN_TOKEN = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}


class Controls:
    def __init__(self, spec: dict[str, Any], written: str, every: bool = False) -> None:
        """`spec` is the tokenizer's JSON, and `written` holds all that its template can write.

        `self.spec` is the same tokenizer, with aliases for the control tokens in `written` and without the others.
        With `every`, all of them get an alias, and so do `SIGNS`.
        """
        # Every alias starts with this.
        self.prefix = f"<{secrets.token_hex(8)}"
        self._aliases: dict[str, str] = {}
        written += "".join(closing for opening, closing in THOUGHT_TAGS.items() if opening in written)
        added, controls, tokens = [], set[str](), spec["added_tokens"]
        if every:
            tokens = [token for token in tokens if token["content"] not in SIGNS]
            tokens += [_PLAIN_TOKEN | {"id": 0, "content": sign} for sign in SIGNS]
        for token in tokens:
            if not _is_control(token, written):
                added.append(token)
                continue
            controls.add(text := token["content"])
            if every or text in written:
                self._aliases[text] = f"{self.prefix}{len(self._aliases)}>"
                added.append(token | {"content": self._aliases[text]})
        self.spec = spec | {"added_tokens": added, "model": self._without(controls, spec["model"])}
        self.special = [token["content"] for token in spec["added_tokens"] if token["special"]]
        # Any control token as the checkpoint spells it, whether or not the template writes it.
        self.spelt = re.compile("|".join(map(re.escape, controls - SIGNS.keys())) or "$^x")
        self.alias = re.compile(f"({self.prefix}\\d+>)")
        self._spellings = {alias: "" if text in SIGNS else text for text, alias in self._aliases.items()}
        self._pattern = re.compile("|".join(map(re.escape, sorted(self._aliases, key=len, reverse=True))) or "$^x")

    def shield(self, value: Any) -> Any:
        """A JSON value whose strings spell no control token."""
        if isinstance(value, str):
            return self._pattern.sub(lambda match: SHIELD.join(match[0]), value)
        if isinstance(value, dict):
            return {self.shield(key): self.shield(item) for key, item in value.items()}
        return [self.shield(item) for item in value] if isinstance(value, list) else value

    def rename(self, text: str) -> str:
        """What a template made of shielded turns, with its own control tokens as aliases and without the shields."""
        return self._pattern.sub(lambda match: self._aliases[match[0]], text).replace(SHIELD, "")

    def reveal(self, text: str) -> str:
        """Renamed text as the checkpoint spells it."""
        return self.alias.sub(lambda match: self._spellings[match[0]], text)

    def _without(self, controls: set[str], model: dict[str, Any]) -> dict[str, Any]:
        """A Unigram model finds any token of its vocabulary in plain text, so there too control tokens are renamed."""
        if model["type"] != "Unigram":
            return model
        vocabulary = [
            [f"{self.prefix}:{number}" if text in controls else text, score]
            for number, (text, score) in enumerate(model["vocab"])
        ]
        return model | {"vocab": vocabulary}


def _is_control(token: dict[str, Any], written: str) -> bool:
    """Other added tokens are ordinary vocabulary, such as Gemma's runs of newlines and its HTML tags."""
    text = token["content"]
    if token["special"] or text in THOUGHT_TAGS or text in THOUGHT_TAGS.values():
        return True
    return bool(_TAG.fullmatch(text) and (text in written or _CONTROL_TAG.fullmatch(text)))


def without_signs(prompts: Sequence[tuple[Tokens, Tokens]]) -> Iterator[tuple[Tokens, Tokens, Tokens | None]]:
    """Each tokenized prompt's state and rest without `SIGNS`, and the position of the token before each mark.

    Equal states stay one array. A state comes from the cache without its hidden states, so it ends before the first
    token that is read.
    """
    states: dict[int, tuple[Tokens, list[int]]] = {}
    for state, rest in prompts:
        if id(state) not in states:
            states[id(state)] = _split(state, 0)
        state, early = states[id(state)]
        rest, late = _split(rest, len(state))
        if (positions := early + late) and (first := positions[0]) < len(state):
            state, rest = state[:first], np.concatenate([state[first:], rest])
        yield state, rest, np.array(positions, np.int32) if positions else None


def _split(tokens: Tokens, start: int) -> tuple[Tokens, list[int]]:
    (signs,) = (tokens < 0).nonzero()
    if not len(signs):
        return tokens, []
    places = enumerate(zip(signs.tolist(), tokens[signs].tolist(), strict=True), 1 - start)
    return tokens[tokens >= 0], [place - before for before, (place, sign) in places if sign == SIGNS[READOUT]]
