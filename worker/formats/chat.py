"""For instruction-tuned models: lettered options, and the words Yes and No."""

from collections.abc import Mapping, Sequence

from ...protocol.questions import Choice, Noul, Question, Score
from ...protocol.requests import QuestionRequest
from ..text.tokenizer import PromptPrefix, Tokenizer
from .base import PromptText, Source
from .phrases import Untrained, about, opening, stem
from .wording import Labels, Wording, flatten


class Chat(Untrained):
    name = "chat"
    reverses = (Choice, Score)

    def __init__(self, tokenizer: Tokenizer, source: Source) -> None:
        super().__init__(tokenizer, source)
        self.after += "Answer:"
        self.letters = Labels.of(tokenizer, self.after, " ")
        self.yes_no = Labels.of(tokenizer, self.after, " ", ["Yes", "No"])

    def _drafts(self, request: QuestionRequest, questions: Mapping[str, Question]) -> list[PromptText]:
        before, worded = self._before(request.system) + request.leading_images, self._worded(request, questions)
        if request.prompt_order == "state-first":
            head = PromptPrefix(before + opening(request.state), repeated=len(before))
            return [PromptText(name, head, wording.text + self.after, wording) for name, wording in worded]
        state, drafts = flatten(request.state), []
        for name, wording in worded:
            # The labels are not the next thing that the model reads, so a noul has to name them too.
            cue = "\nAnswer with Yes or No." if isinstance(questions[name], Noul) else ""
            asked = f'{before}Question:{wording.text}{cue}\n\nText: "'
            head = f'{asked}{state}"'
            drafts.append(PromptText(name, PromptPrefix(head, len(head), len(asked)), self.after, wording))
        return drafts

    def _word(self, name: str, question: Question) -> Wording:
        if isinstance(question, Noul):
            return self.yes_no.wording(stem(question), question.options)
        labels = self.letters.first(len(question.options), name)
        return labels.wording(_lettered(question, labels.texts), question.options)


def _lettered(question: Choice | Score, letters: Sequence[str]) -> str:
    def text(option: str) -> str:
        if isinstance(question, Score):
            return flatten(question.criteria[int(option)])
        return f"{option}: {described}" if (described := about(question.criteria[option])) else option

    listed = "".join(f"\n{letter}. {text(option)}" for letter, option in zip(letters, question.options, strict=True))
    return f"{stem(question)}{listed}\nAnswer with the letter."
