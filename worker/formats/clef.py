"""The format of Cloudflare's Clef checkpoints. The quoted strings are the ones they were trained on."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...patches.layout import Tokens
from ...protocol.answers import largest_share
from ...protocol.errors import InvalidRequest
from ...protocol.questions import Choice, Noul, Question
from ...protocol.requests import QuestionRequest
from ..text.controls import READOUT, SPLIT
from ..text.pieces import PromptPrefix
from ..text.tokenizer import Tokenizer
from .base import Format, PromptText, Source
from .wording import Wording, descriptions

_BEFORE = (
    "<|im_start|>system\nRead the complete state and schema. Decide every field jointly. Each answer must be exactly "
    "one of that field's allowed options.<|im_end|>\n<|im_start|>user\nSTATE:\n"
)
_AFTER = "\n<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\nJOINT SCHEMA DECISIONS:"
_SIDES = {
    "true": "The proposition is true or the answer is yes.",
    "false": "The proposition is false or the answer is no.",
}
_TYPES = {"noul": 0, "choice": 1, "score": 2}
_CONTEXT = 16384


class Clef(Format):
    """One prompt holds all questions. Marks enclose each question's text and each option's."""

    name = "clef"
    writes_controls = True
    readout = "joint"
    joint = True
    depends_on = "request"
    # Its options are sorted, so their order in a request changes nothing.
    reverses = ()
    confidence = staticmethod(largest_share)
    closing_tokens = 4

    def __init__(self, tokenizer: Tokenizer, source: Source) -> None:
        super().__init__(tokenizer, source)
        tokenizer.context = min(tokenizer.context, _CONTEXT)
        self._mark, self._split, self._before, self._after = map(tokenizer.rename, (READOUT, SPLIT, _BEFORE, _AFTER))

    def _drafts(self, request: QuestionRequest, questions: Mapping[str, Question]) -> list[PromptText]:
        mark, split, worded = self._mark, self._split, self._worded(request, questions)
        lines = ["", "\n\nSCHEMA FIELDS:\n"]
        for number, (name, wording) in enumerate(worded, 1):
            question = questions[name]
            if not (asked := name if question.instructions in (None, "") else _text(question.instructions)):
                raise InvalidRequest("the clef format needs an id or instructions for each question", "questions")
            opening = f"\nFIELD {number}\nID: {name}\nTYPE: {question.type}\nINSTRUCTION: "
            lines.append(f"{opening}{mark}{asked}{mark}{wording.text}")
        images = request.leading_images and f"{request.leading_images}\n{split}"
        state = f"{self._before}{split}{images}{_text(request.state)}"
        return [PromptText(PromptPrefix(state, len(state)), split.join([*lines, self._after]), worded)]

    def _word(self, name: str, question: Question) -> Wording:
        described = (_SIDES if isinstance(question, Noul) else {}) | descriptions(question)
        names = sorted(described) if isinstance(question, Choice) else list(described)
        mark, lines = self._mark, ["\nALLOWED OPTIONS:\n"]
        for number, key in enumerate(names, 1):
            option = _text({"option_id": key} | ({} if described[key] is None else {"description": described[key]}))
            lines.append(f"OPTION {number}: {mark}{option}{mark}\n")
        return Wording(self._split.join([*lines, "END FIELD\n"]), names, names, [[_TYPES[question.type]]] * len(names))

    def _marks(self, draft: PromptText, positions: Tokens) -> Tokens:
        """See `models/joint.py`."""
        spans = positions.reshape(-1, 2) + np.array([1, 0], np.int32)
        counts = np.array([len(wording.options) for _, wording in draft.questions])
        questions = np.cumsum(counts + 1) - counts - 1
        return np.hstack([np.delete(spans, questions, 0), spans[questions].repeat(counts, 0)])


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), sort_keys=True)
