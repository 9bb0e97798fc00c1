"""For small and base models: how much likelier the state makes each option's own text."""

from collections.abc import Mapping, Sequence

from ...protocol.errors import InvalidRequest
from ...protocol.questions import Choice, Noul, Question, Score
from ...protocol.replies import PromptView, Usage
from ...protocol.requests import PromptedRequest, QuestionRequest
from ..text.tokenizer import PromptPrefix
from .base import EncodedPrompt, PromptText, Read, softmax
from .phrases import Untrained, about, opening, stem
from .wording import Wording

# An option's gain is divided by this for each of its tokens, or long texts would win or lose by their length.
_TEMPERATURE_PER_TOKEN = 2.0
# A state barely moves the scores if it changes no option's log-likelihood by this much more than another's.
_BARELY = 1.5
# A question settles its own answer if, with an empty state, some option's score is this far above the answer's.
_SETTLED = 3.0


class Cloze(Untrained):
    """Each question is asked twice: of the state, and of an empty one, whose scores the engine remembers.

    Under `_prior: false` it is asked only of the state.
    """

    name = "cloze"
    reverses = ()

    def check_options(self, request: PromptedRequest) -> None:
        super().check_options(request)
        if request.prompt_order != "state-first":
            self._ignore(request, "_prompt_order")

    def _drafts(self, request: QuestionRequest, questions: Mapping[str, Question]) -> list[PromptText]:
        before = self._before(request.system)
        shown = request.leading_images + opening(request.state)
        heads = [
            PromptPrefix(before + text, repeated=len(before)) for text in (shown, opening(""))[: 1 + request.prior]
        ]
        # Wording a question tokenizes all its options.
        if new := [question for question in questions.values() if (id(question), False) not in self._wordings]:
            longest = [f"{tail} {max(texts, key=len)}" for tail, texts in map(self._texts, new)]
            self.tokenizer.refuse_endless_prompts([(heads[0].text, longest)])
        worded = self._worded(request, questions)
        return [
            PromptText(name, head, wording.text, wording, constant=head is not heads[0])
            for head in heads
            for name, wording in worded
        ]

    def _texts(self, question: Question) -> tuple[str, list[str]]:
        """What follows the state, and the text of each option."""
        if isinstance(question, Noul):
            return f"{stem(question)} Yes or No?{self.after}The answer is", ["Yes", "No"]
        return f"{stem(question)}{self.after}Answer:", _option_texts(question)

    def _word(self, name: str, question: Question) -> Wording:
        tail, texts = self._texts(question)
        self.tokenizer.refuse_endless_prompts([(tail, texts)], "questions")
        labels = [label for label in self.tokenizer.continuations(tail, [f" {text}" for text in texts]) if label]
        if len(labels) < len(texts):
            raise InvalidRequest("the tokenizer joins an option's text to its prompt", "questions", name, "criteria")
        return Wording(tail, question.options, texts, labels)

    def _read(
        self, request: QuestionRequest, question: Question, reads: Sequence[Read]
    ) -> tuple[list[float], float | None]:
        return softmax(_per_token(question, reads[0][0], _gains(reads))), None

    def _doubts(self, request: QuestionRequest, reads: Mapping[str, Sequence[Read]]) -> Sequence[str]:
        """Subtracting the prior also cancels what the question itself says, and leaves only what the state adds."""
        names = [name for name, own in reads.items() if len(own) == 2 and _cancels(request, name, own)]
        if not names:
            return ()
        more = f" and {len(names) - 1} more" if names[1:] else ""
        return [
            f"questions.{names[0][:80]}{more}: the state barely moves the scores, and the cloze format answers by how "
            "it moves them; if the question can be answered without the state, set _prior to false (--no-prior)"
        ]

    def _usage(self, asked: Sequence[EncodedPrompt]) -> Usage:
        return super()._usage([each for each in asked if not each.prompt.constant])

    def _view(self, asked: EncodedPrompt) -> PromptView:
        return super()._view(asked).model_copy(update={"label_ids": asked.prompt.labels})


def _gains(reads: Sequence[Read]) -> list[float]:
    """Each option's log-likelihood, minus its prior if that was read."""
    (_, scores), *priors = reads
    return [score - prior for score, prior in zip(scores, priors[0][1], strict=True)] if priors else scores


def _per_token(question: Question, asked: EncodedPrompt, scores: list[float]) -> list[float]:
    if isinstance(question, Noul):
        return scores
    labels = asked.prompt.labels
    return [score / (_TEMPERATURE_PER_TOKEN * len(label)) for score, label in zip(scores, labels, strict=True)]


def _cancels(request: QuestionRequest, name: str, reads: Sequence[Read]) -> bool:
    """Whether the state is empty, or barely moves the scores and yet overturns what the question alone settles."""
    (asked, _), (empty, priors) = reads
    gains, question = _gains(reads), request.questions[name]
    if max(gains) - min(gains) >= _BARELY:
        return False
    gains, priors = _per_token(question, asked, gains), _per_token(question, asked, priors)
    return asked.draft.head == empty.draft.head or max(priors) - priors[gains.index(max(gains))] > _SETTLED


def _option_texts(question: Choice | Score) -> list[str]:
    """Each option's description. Its name stands in where there is none, and is added where two are the same."""
    names = [name.replace("_", " ") for name in question.options]
    descriptions = question.criteria.values() if isinstance(question, Choice) else question.criteria
    texts = [about(description) or name for name, description in zip(names, descriptions, strict=True)]
    if len(set(texts)) == len(texts):
        return texts
    return [f"{name}: {text}" for name, text in zip(question.options, texts, strict=True)]
