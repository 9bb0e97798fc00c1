"""What `chat` and `cloze` share."""

from contextlib import suppress
from functools import lru_cache
from typing import Any

from ...protocol.errors import InvalidRequest
from ...protocol.questions import Noul, Question
from ...protocol.requests import State
from ..text.chat_template import SLOT
from ..text.tokenizer import Tokenizer
from ..text.turns import user
from .base import Format, Source
from .wording import flatten


class Untrained(Format):
    """A format for any language model: one user turn, after a system turn if the request has `_system`."""

    reading = "normalised"
    trained = False

    def __init__(self, tokenizer: Tokenizer, source: Source) -> None:
        super().__init__(tokenizer, source)
        self._opening, self._closing = tokenizer.render([user(SLOT)])
        self.after = self._closing
        self._before = lru_cache(16)(self._render_opening)

    def _render_opening(self, system: str | None) -> str:
        """The prompt up to the user's text. Unless the template shows it there unchanged, `system` starts that text."""
        if not system:
            return self._opening
        self.tokenizer.refuse_endless(system, "_system")
        if self.tokenizer.has_template:
            with suppress(InvalidRequest):
                before, after = self.tokenizer.render([{"role": "system", "content": system}, user(SLOT)])
                if after == self._closing:
                    return before
        return f"{self._opening}{system}\n\n"


def about(description: Any) -> str:
    """Instructions or a description as text; empty where there are none."""
    return "" if description is None else flatten(description)


def opening(state: State) -> str:
    return f'Text: "{flatten(state)}"\n\nQuestion:'


def stem(question: Question) -> str:
    """What follows the opening. A noul's descriptions belong to it, since its labels stay Yes and No."""
    instructions = about(question.instructions)
    if not isinstance(question, Noul):
        return f" {instructions or 'Which option fits the text?'}"
    sides = {"Yes": about(question.sides.get("true")), "No": about(question.sides.get("false"))}
    meanings = "".join(f"\n{word}: {text}" for word, text in sides.items() if text)
    return f" {instructions or 'Is this true of the text?'}{meanings}"
