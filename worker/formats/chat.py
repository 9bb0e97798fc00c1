"""For instruction-tuned models: lettered options, and the words Yes and No."""

from collections.abc import Mapping, Sequence

from ...protocol.questions import Noul, Question
from ...protocol.requests import Request
from ..plan import Prompt
from . import wording
from .base import Asked, Format, Labels
from .tokenizer import SLOT, Tokenizer


class Chat(Format):
    name = "chat"
    normalised = True

    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__(tokenizer)
        self.before, after = tokenizer.render([{"role": "user", "content": SLOT}])
        self.after = after + "Answer:"
        self.letters = Labels.of(tokenizer, self.after, " ")
        self.yes_no = Labels.of(tokenizer, self.after, " ", ["Yes", "No"])

    def _ask(self, request: Request, questions: Mapping[str, Question]) -> list[Asked]:
        head = self.before + wording.state(request.state)
        drafts = []
        for name, question in questions.items():
            for step in (1, -1) if request.debias else (1,):
                options = question.options[::step]
                if isinstance(question, Noul):
                    labels = Labels(self.yes_no.texts[::step], self.yes_no.ids[::step])
                    block = wording.yes_or_no(question, labels.texts)
                else:
                    labels = self.letters.first(len(options), name)
                    block = _lettered(question, options, labels.texts)
                drafts.append((name, block + self.after, options, labels))
        encoded = self.tokenizer.encode_prompts(head, [tail for _, tail, _, _ in drafts])
        return [
            Asked(Prompt(name, *tokens, [[id] for id in labels.ids]), head, tail, options, labels.texts)
            for (name, tail, options, labels), tokens in zip(drafts, encoded, strict=True)
        ]


def _lettered(question: Question, options: Sequence[str], letters: Sequence[str]) -> str:
    texts = wording.option_texts(question)
    listed = "".join(f"\n{letter}. {texts[option]}" for letter, option in zip(letters, options, strict=True))
    return f"{wording.stem(question)}{listed}\nAnswer with the letter."
