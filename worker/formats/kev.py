"""The format of Jared Palmer's Kev checkpoints. The quoted strings are the ones they were trained on."""

import re
from collections.abc import Mapping
from typing import Any

from ...protocol.questions import Noul, Question, Score
from ...protocol.requests import QuestionRequest
from ..text.controls import READOUT
from ..text.tokenizer import PromptPrefix, Tokenizer
from .base import Format, PromptText
from .wording import Wording

_TAG = re.compile(r"<\|([A-Za-z0-9_]+)\|>")


class Kev(Format):
    """No chat template and no letters: a pointer compares each option's last token with the prompt's."""

    name = "kev"
    readout = "pointer"
    closing_tokens = 0
    takes_images = False

    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__(tokenizer)
        signs = "<|fim_prefix|>", "<|fim_middle|>", "<|box_start|>", f"<|box_end|>{READOUT}", "<|fim_suffix|>"
        self._state, self._question, self._open, self._close, self._end = map(tokenizer.rename, signs)

    def _drafts(self, request: QuestionRequest, questions: Mapping[str, Question]) -> list[PromptText]:
        state = self._state + _text(request.state)
        head = PromptPrefix(state, len(state))
        return [PromptText(name, head, wording.text, wording) for name, wording in self._worded(request, questions)]

    def _word(self, name: str, question: Question) -> Wording:
        options = question.options
        if isinstance(question, Score):
            texts = [_text(level) for level in question.criteria]
        elif isinstance(question, Noul):
            options, sides = ["false", "true"], question.sides
            texts = [_option("no", sides.get("false")), _option("yes", sides.get("true"))]
        else:
            texts = [_option(key, about) for key, about in question.criteria.items()]
        boxes = "".join(f"{self._open}{text}{self._close}" for text in texts)
        tail = f"{self._question}{_text(question.instructions)}{boxes}{self._end}"
        return Wording(tail, options, texts, [[0]] * len(texts))


def _option(name: str, description: Any) -> str:
    return _text(name if description in (None, "") else f"{name}: {_indented(description, 0)}")


def _text(value: Any) -> str:
    return _TAG.sub("<¦\\1¦>", _indented(value, 0))


def _indented(value: Any, depth: int) -> str:
    indent = "  " * depth
    if isinstance(value, list):
        return "\n".join(f"{indent}- {_indented(item, depth + 1).lstrip()}" for item in value)
    if isinstance(value, dict):
        return "\n".join(
            f"{indent}{key}:" + ("\n" if isinstance(item, dict | list) else " ") + _indented(item, depth + 1)
            for key, item in value.items()
        )
    return "" if value is None else str(value)
