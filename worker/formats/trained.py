"""Trained formats whose prompts are a state and then one question. Each gives its fixed strings as attributes."""

from collections.abc import Mapping
from typing import Any

from ...protocol.questions import Question
from ...protocol.requests import QuestionRequest
from ..text.chat_template import SLOT
from ..text.tokenizer import PromptPrefix, Tokenizer
from ..text.turns import user
from .base import Format, PromptText, Source
from .wording import as_text


class StateFirst(Format):
    """A prompt is `before`, images, a header, `opening`, the state, `closing`, `bridge`, and a question's wording."""

    needs_chat_template = True
    # The chat template makes `before` and `after` from `system`, unless the format `writes_controls` and has its own.
    system = before = after = ""
    # The state's block, which is bidirectional in some formats, ends after `closing`.
    opening = closing = bridge = ""

    def __init__(self, tokenizer: Tokenizer, source: Source) -> None:
        super().__init__(tokenizer, source)
        if self.writes_controls:
            self.before, self.closing, self.after = map(tokenizer.rename, (self.before, self.closing, self.after))
        else:
            self.before, self.after = tokenizer.render([{"role": "system", "content": self.system}, user(SLOT)])

    def _drafts(self, request: QuestionRequest, questions: Mapping[str, Question]) -> list[PromptText]:
        worded = self._worded(request, questions)
        opening = f"{self.before}{request.leading_images}{self._header(questions)}{self.opening}"
        block = f"{opening}{self._state_text(request.state)}{self.closing}"
        head = PromptPrefix(block + self.bridge, len(block), len(opening))
        return [PromptText(name, head, wording.text, wording) for name, wording in worded]

    def _header(self, questions: Mapping[str, Question]) -> str:
        return ""

    def _state_text(self, state: Any) -> str:
        return as_text(state)
