"""A question as a format writes it, and the labels that stand for its options."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from string import ascii_uppercase
from typing import Any

from ...protocol.errors import InvalidRequest
from ...protocol.questions import MAX_OPTIONS
from ..text.tokenizer import Tokenizer

_LETTERS = [*ascii_uppercase, *map("".join, product(ascii_uppercase, repeat=2))]


@dataclass(frozen=True)
class Wording:
    """A question as a format writes it, whatever the state."""

    text: str
    # For each label: the option that it stands for, its text, and what the readout gets for it. That is its token ids
    # for an LM head, its row for a table of codes, and its question's type for Clef.
    options: Sequence[str]
    labels: Sequence[str]
    tokens: Sequence[Sequence[int]]


@dataclass(frozen=True)
class Labels:
    """Texts that are each one token at the end of a prompt."""

    texts: list[str]
    ids: list[int]

    @classmethod
    def of(cls, tokenizer: Tokenizer, prompt: str, lead: str, candidates: Sequence[str] = _LETTERS) -> "Labels":
        """The first candidates that, after `lead`, are one further and distinct token of `prompt`."""
        added = tokenizer.continuations(prompt, [lead + label for label in candidates])
        found: dict[int, str] = {}
        for label, tokens in zip(candidates, added, strict=True):
            if tokens and len(tokens) == 1 and len(found) < MAX_OPTIONS:
                found.setdefault(tokens[0], label)
        if len(found) < 2:
            raise ValueError(f"its tokenizer does not make labels such as {lead + candidates[0]!r} one token")
        return cls(list(found.values()), list(found))

    def first(self, count: int, question: str) -> "Labels":
        if count > len(self.ids):
            raise InvalidRequest(
                f"this model has labels for {len(self.ids)} options", "questions", question, "criteria"
            )
        return Labels(self.texts[:count], self.ids[:count])

    def wording(self, text: str, options: Sequence[str]) -> Wording:
        return Wording(text, options, self.texts, [[id] for id in self.ids])


def as_text(value: Any) -> str:
    """A string as itself, and anything else as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
