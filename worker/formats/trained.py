"""Trained formats whose prompts are a state and then one question: Base Labs' `slot`, and Jared Palmer's `kev`.

The quoted strings are the ones that the checkpoints were trained on.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from ...protocol.questions import Noul, Question, Score
from ...protocol.requests import QuestionRequest
from ..text.chat_template import SLOT
from ..text.controls import READOUT
from ..text.pieces import PromptPrefix
from ..text.tokenizer import Tokenizer
from ..text.turns import user
from .base import Format, PromptText, Source
from .wording import Labels, Wording, as_text, descriptions

_SLOT_QUESTIONS = {
    "choice": "Which option applies to the state?",
    "score": "Which level describes the state?",
    "noul": "Is the statement true, or is the answer to the question yes?",
}
_YES, _NO = "the statement is true / the answer is yes", "the statement is false / the answer is no"
_TAG = re.compile(r"<\|([A-Za-z0-9_]+)\|>")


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
        block = f"{opening}{self._text(request.state)}{self.closing}"
        head = PromptPrefix(block + self.bridge, len(block), len(opening))
        return [PromptText(head, wording.text + self.after, [(name, wording)]) for name, wording in worded]

    def _header(self, questions: Mapping[str, Question]) -> str:
        return ""

    def _text(self, value: Any) -> str:
        """How it writes a state."""
        return as_text(value)


class Slot(StateFirst):
    name = "slot"
    system = (
        "Apply the question to the state. Choose exactly one of the listed options. Respond with only its uppercase "
        "letter, with no explanation or reasoning."
    )
    opening, closing = "<state>\n", "\n</state>\n\n"
    shows_state_tokens = True

    def __init__(self, tokenizer: Tokenizer, source: Source) -> None:
        super().__init__(tokenizer, source)
        overrides = getattr(source.checkpoint.whole_config, "modeling_overrides", None) or {}
        mask = (overrides.get("attention") or {}).get("full_attention", "block_bidirectional")
        if mask not in ("causal", "block_bidirectional"):
            raise ValueError(f"its modeling_overrides ask for {mask} attention, which duoscore does not implement")
        self.attention = "causal" if mask == "causal" else "prefix_bidir"
        self._labels = Labels.of(tokenizer, self.after, "")

    def _text(self, value: Any) -> str:
        return value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)

    def _word(self, name: str, question: Question) -> Wording:
        def stripped(value: Any) -> str:
            return "" if value is None else self._text(value).strip()

        about, is_score = (
            {key: stripped(given) for key, given in descriptions(question).items()},
            question.type == "score",
        )
        if isinstance(question, Noul):
            about = {"yes": about.get("true") or _YES, "no": about.get("false") or _NO}
        texts = ["level " * is_score + (f"{key}: {text}" if text else key) for key, text in about.items()]
        labels, asked = self._labels.first(len(texts), name), stripped(question.instructions)
        opening = f"{'Rate the state:' if is_score else 'Question:'} {asked or _SLOT_QUESTIONS[question.type]}"
        closing = f"Answer with one {'label' if len(texts) > 26 else 'letter'}: {', '.join(labels.texts)}."
        return labels.wording(f"{opening}\n\nOptions:{labels.lines(texts)}\n\n{closing}", question.options)


class Kev(StateFirst):
    """No chat template and no letters: a pointer compares each option's last token with the prompt's."""

    name = "kev"
    writes_controls, needs_chat_template, takes_images = True, False, False
    before, after = "<|fim_prefix|>", "<|fim_suffix|>"
    readout = "pointer"
    closing_tokens = 0

    def _text(self, value: Any) -> str:
        return _TAG.sub("<¦\\1¦>", _indented(value))

    def _word(self, name: str, question: Question) -> Wording:
        options, about = question.options, descriptions(question)
        if isinstance(question, Noul):
            options, about = ["false", "true"], {"no": about.get("false"), "yes": about.get("true")}
        named = [key if given in (None, "") else f"{key}: {_indented(given)}" for key, given in about.items()]
        texts = list(map(self._text, question.criteria if isinstance(question, Score) else named))
        opening, box = map(self.tokenizer.rename, ("<|fim_middle|>", f"<|box_start|>{{}}<|box_end|>{READOUT}"))
        tail = opening + self._text(question.instructions) + "".join(map(box.format, texts))
        return Wording(tail, options, texts, [[0]] * len(texts))


def _indented(value: Any, indent: str = "") -> str:
    """A JSON value as Kev writes it."""
    if isinstance(value, list):
        return "\n".join(f"{indent}- {_indented(item, indent + '  ').lstrip()}" for item in value)
    if isinstance(value, dict):
        return "\n".join(
            f"{indent}{key}:" + ("\n" if isinstance(item, dict | list) else " ") + _indented(item, indent + "  ")
            for key, item in value.items()
        )
    return "" if value is None else str(value)
