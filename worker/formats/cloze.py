"""For small and base models: how much likelier the state makes each option's own text."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from hashlib import blake2b

from ...protocol.errors import InvalidRequest
from ...protocol.questions import Noul, Question
from ...protocol.replies import PromptView
from ...protocol.requests import Request, State
from ..plan import Prompt
from . import wording
from .base import Asked, Format, Scores, softmax
from .tokenizer import SLOT, Tokenizer

_KEPT_PRIORS = 4096


@dataclass(frozen=True)
class _Cloze(Asked):
    """`prior` is its options' likelihood with an empty state. If it is unknown, that prompt is asked as well."""

    key: Hashable = None
    prior: Scores | None = None


class Cloze(Format):
    name = "cloze"
    normalised = True

    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__(tokenizer)
        self.before, after = tokenizer.render([{"role": "user", "content": SLOT}])
        self.after = after + "The answer is"
        self._priors: OrderedDict[Hashable, Scores] = OrderedDict()

    def _ask(self, request: Request, questions: Mapping[str, Question]) -> list[Asked]:
        tails, texts, labels, keys, priors = {}, {}, {}, {}, {}
        for name, question in questions.items():
            noul = isinstance(question, Noul)
            tails[name] = (wording.yes_or_no(question) if noul else wording.stem(question)) + self.after
            texts[name] = ["Yes", "No"] if noul else list(wording.option_texts(question).values())
            labels[name] = self.tokenizer.continuations(self.after, [f" {text}" for text in texts[name]])
            if not all(labels[name]):
                raise InvalidRequest(f"questions.{name}.criteria: the cloze format needs a text for each option")
            # Patches round differently, so each table has priors of its own.
            keys[name] = blake2b(repr((tails[name], texts[name], request.opt)).encode()).digest()
            priors[name] = self._priors.get(keys[name]) if request.cache else None

        def prompts(state: State, names: Sequence[str]) -> list[Asked]:
            head = self.before + wording.state(state)
            encoded = self.tokenizer.encode_prompts(head, [tails[name] for name in names]) if names else []
            return [
                _Cloze(Prompt(n, *tokens, labels[n]), head, tails[n], questions[n].options, texts[n], keys[n], priors[n])
                for n, tokens in zip(names, encoded, strict=True)
            ]

        return prompts(request.state, list(questions)) + prompts("", [n for n in questions if priors[n] is None])

    def _read(
        self, request: Request, question: Question, readings: Sequence[tuple[Asked, Scores]]
    ) -> tuple[list[float], float | None]:
        asked, scores = readings[0]
        assert isinstance(asked, _Cloze)
        prior = readings[1][1].copy() if asked.prior is None else asked.prior
        if request.cache:
            self._priors[asked.key] = prior
            self._priors.move_to_end(asked.key)
            if len(self._priors) > _KEPT_PRIORS:
                self._priors.popitem(last=False)
        return softmax(scores - prior).tolist(), None

    def _view(self, asked: Asked) -> PromptView:
        return super()._view(asked).model_copy(update={"label_ids": asked.prompt.labels})
