"""The format of Jared Palmer's Kev checkpoints. The quoted strings are the ones they were trained on."""

import re
from typing import Any

from ...protocol.questions import Noul, Question, Score
from ..text.controls import READOUT
from .trained import StateFirst
from .wording import Wording

_TAG = re.compile(r"<\|([A-Za-z0-9_]+)\|>")
_QUESTION, _OPTION = "<|fim_middle|>{}", f"<|box_start|>{{}}<|box_end|>{READOUT}"


class Kev(StateFirst):
    """No chat template and no letters: a pointer compares each option's last token with the prompt's."""

    name = "kev"
    writes_controls, needs_chat_template = True, False
    before, after = "<|fim_prefix|>", "<|fim_suffix|>"
    readout = "pointer"
    closing_tokens = 0
    takes_images = False

    def _state_text(self, state: Any) -> str:
        return _text(state)

    def _word(self, name: str, question: Question) -> Wording:
        options = question.options
        if isinstance(question, Score):
            texts = [_text(level) for level in question.criteria]
        elif isinstance(question, Noul):
            options, sides = ["false", "true"], question.sides
            texts = [_option("no", sides.get("false")), _option("yes", sides.get("true"))]
        else:
            texts = [_option(key, about) for key, about in question.criteria.items()]
        asked, box = map(self.tokenizer.rename, (_QUESTION, _OPTION))
        tail = asked.format(_text(question.instructions)) + "".join(map(box.format, texts)) + self.after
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
