"""A question as a format writes it: its values as text, and the labels that stand for its options."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from string import ascii_uppercase
from typing import Any

from ...protocol.errors import InvalidRequest
from ...protocol.questions import MAX_OPTIONS, Noul, Question, Score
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
    # The labels' token ids, as `explain` shows them.
    ids: Any = ()


@dataclass(frozen=True)
class Labels:
    """Texts that are each one token at the end of a prompt."""

    texts: list[str]
    ids: list[int]

    @classmethod
    def of(cls, tokenizer: Tokenizer, prompt: str, lead: str, given: Sequence[str] | None = None) -> "Labels":
        """The first letters, or `given` texts, that after `lead` are one further and distinct token of `prompt`."""
        candidates = given or _LETTERS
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
            cause = f"this model has labels for {len(self.ids)} options"
            raise InvalidRequest(cause, "questions", question, "criteria")
        return Labels(self.texts[:count], self.ids[:count])

    def wording(self, text: str, options: Sequence[str]) -> Wording:
        return Wording(text, options, self.texts, [[id] for id in self.ids], self.ids)

    def lines(self, options: Sequence[str], separator: str = ".") -> str:
        """Each option's text on a new line, after its label."""
        return "".join(f"\n{label}{separator} {text}" for label, text in zip(self.texts, options, strict=True))


def descriptions(question: Question) -> dict[str, Any]:
    """By option. A noul has only those that were given."""
    if isinstance(question, Score):
        return dict(zip(question.options, question.criteria, strict=True))
    return question.sides if isinstance(question, Noul) else question.criteria


def as_text(value: Any) -> str:
    """A string as itself, and anything else as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def flatten(value: Any) -> str:
    """A JSON value as indented text, the way KnowLine checkpoints saw it in training."""
    if isinstance(value, str):
        return value
    lines: list[str] = []
    _write(value, "", lines)
    return "\n".join(lines)


def _write(value: Any, indent: str, lines: list[str]) -> None:
    """Adds at least one entry to `lines`. They are joined once, so deep text is not copied at every level."""
    if isinstance(value, str | dict | list) and not value:
        lines.append("")
    elif isinstance(value, str):
        lines.append(indent + f"\n{indent}".join(value.splitlines()))
    elif isinstance(value, dict):
        for key, item in value.items():
            if isinstance(item, dict | list) or (isinstance(item, str) and "\n" in item):
                lines.append(f"{indent}{key}:")
                _write(item, indent + "  ", lines)
            else:
                lines.append(f"{indent}{key}: {item}")
    elif isinstance(value, list):
        for item in value:
            lines.append(f"{indent}-")
            start = len(lines)
            _write(item, indent + "  ", lines)
            if len(lines) == start + 1 and "\n" not in lines[start]:
                lines[start - 1 :] = [f"{indent}- {lines[start].strip()}"]
    else:
        lines.append(f"{indent}{value}")
