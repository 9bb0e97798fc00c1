"""The format of Base Labs' slot checkpoints. The quoted strings are the ones they were trained on."""

import json
from typing import Any

from ...protocol.questions import Choice, Noul, Question
from ...protocol.replies import PromptView
from ..engine.prompt import Attention
from ..text.tokenizer import Tokenizer
from .base import EncodedPrompt, Source
from .trained import StateFirst
from .wording import Labels, Wording

_QUESTIONS = {
    "choice": "Which option applies to the state?",
    "score": "Which level describes the state?",
    "noul": "Is the statement true, or is the answer to the question yes?",
}
_YES, _NO = "the statement is true / the answer is yes", "the statement is false / the answer is no"
_ATTENTION: dict[str, Attention] = {"block_bidirectional": "prefix_bidir", "causal": "causal"}


class Slot(StateFirst):
    name = "slot"
    system = (
        "Apply the question to the state. Choose exactly one of the listed options. Respond with only its uppercase "
        "letter, with no explanation or reasoning."
    )
    opening, closing = "<state>\n", "\n</state>\n\n"

    def __init__(self, tokenizer: Tokenizer, source: Source) -> None:
        super().__init__(tokenizer, source)
        overrides = getattr(source.checkpoint.whole_config, "modeling_overrides", None) or {}
        mask = (overrides.get("attention") or {}).get("full_attention", "block_bidirectional")
        if mask not in _ATTENTION:
            raise ValueError(f"its modeling_overrides ask for {mask} attention, which duoscore does not implement")
        self.attention = _ATTENTION[mask]
        self._labels = Labels.of(tokenizer, self.after, "")

    def _state_text(self, state: Any) -> str:
        return _text(state)

    def _word(self, name: str, question: Question) -> Wording:
        if isinstance(question, Noul):
            sides = question.sides
            described = {"yes": _stripped(sides.get("true")) or _YES, "no": _stripped(sides.get("false")) or _NO}
        elif isinstance(question, Choice):
            described = {key: _stripped(about) for key, about in question.criteria.items()}
        else:
            described = {f"level {number}": _stripped(level) for number, level in enumerate(question.criteria)}
        labels = self._labels.first(len(described), name)
        lines = "".join(
            f"\n{label}. {key}: {about}" if about else f"\n{label}. {key}"
            for label, (key, about) in zip(labels.texts, described.items(), strict=True)
        )
        opening = "Rate the state:" if question.type == "score" else "Question:"
        asked = _stripped(question.instructions) or _QUESTIONS[question.type]
        closing = f"Answer with one {'label' if len(described) > 26 else 'letter'}: {', '.join(labels.texts)}."
        return labels.wording(f"{opening} {asked}\n\nOptions:{lines}\n\n{closing}{self.after}", question.options)

    def _view(self, asked: EncodedPrompt) -> PromptView:
        return super()._view(asked).model_copy(update={"state_tokens": len(asked.prompt.state)})


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)


def _stripped(value: Any) -> str:
    return "" if value is None else _text(value).strip()
