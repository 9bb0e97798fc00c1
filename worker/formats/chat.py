"""For instruction-tuned models: lettered options, and the words Yes and No. `cloze` shares its phrases."""

from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from ...protocol.errors import InvalidRequest
from ...protocol.questions import Choice, Noul, Question, Score
from ...protocol.requests import PromptedRequest, QuestionRequest, State
from ..text.chat_template import SLOT
from ..text.pieces import PromptPrefix
from ..text.tokenizer import Tokenizer
from ..text.turns import user
from .base import Format, PromptText, Source
from .wording import Labels, Wording, descriptions, flatten


class Untrained(Format):
    """A format for any language model: one user turn, after a system turn if the request has `_system`."""

    reading = "normalised"

    def __init__(self, tokenizer: Tokenizer, source: Source) -> None:
        super().__init__(tokenizer, source)
        self._opening, self._closing = tokenizer.render([user(SLOT)])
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


class Chat(Untrained):
    name = "chat"
    reverses = (Choice, Score)

    def __init__(self, tokenizer: Tokenizer, source: Source) -> None:
        super().__init__(tokenizer, source)
        self._after = self._closing + "Answer:"
        self._letters = Labels.of(tokenizer, self._after, " ")
        self._yes_no = Labels.of(tokenizer, self._after, " ", ["Yes", "No"])

    def check_options(self, request: PromptedRequest) -> None:
        """It takes them all."""

    def _drafts(self, request: QuestionRequest, questions: Mapping[str, Question]) -> list[PromptText]:
        before, worded = self._before(request.system) + request.leading_images, self._worded(request, questions)
        if request.prompt_order == "state-first":
            head = PromptPrefix(before + opening(request.state), repeated=len(before))
            return [PromptText(head, wording.text + self._after, [(name, wording)]) for name, wording in worded]
        state, drafts = flatten(request.state), []
        for name, wording in worded:
            # The labels are not the next thing that the model reads, so a noul has to name them too.
            cue = "\nAnswer with Yes or No." if isinstance(questions[name], Noul) else ""
            asked = f'{before}Question:{wording.text}{cue}\n\nText: "'
            head = f'{asked}{state}"'
            drafts.append(PromptText(PromptPrefix(head, len(head), len(asked)), self._after, [(name, wording)]))
        return drafts

    def _word(self, name: str, question: Question) -> Wording:
        if isinstance(question, Noul):
            return self._yes_no.wording(stem(question), question.options)
        texts = [
            flatten(given) if isinstance(question, Score) else f"{option}: {text}" if (text := about(given)) else option
            for option, given in descriptions(question).items()
        ]
        letters = self._letters.first(len(texts), name)
        return letters.wording(f"{stem(question)}{letters.lines(texts)}\nAnswer with the letter.", question.options)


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
