"""For small and base models: how much likelier the state makes each option's own text."""

from collections.abc import Mapping, Sequence

from ...protocol.errors import InvalidRequest
from ...protocol.questions import Noul, Question
from ...protocol.requests import PromptedRequest, QuestionRequest
from ..text.pieces import PromptPrefix
from .base import EncodedPrompt, PromptText, Read, softmax
from .chat import Untrained, about, opening, stem
from .wording import Wording, descriptions

# An option's gain is divided by this for each of its tokens, or long texts would win or lose by their length.
_TEMPERATURE_PER_TOKEN = 2.0
# A state barely moves the scores if it changes no option's log-likelihood by this much more than another's.
_BARELY = 1.5
# A question settles its own answer if, with an empty state, some option's score is this far above the answer's.
_SETTLED = 3.0


class Cloze(Untrained):
    """Each question is asked of the state and, under `_prior`, of an empty one, whose scores the engine remembers."""

    name = "cloze"
    reverses = ()

    def check_options(self, request: PromptedRequest) -> None:
        if request.debias:
            self._ignore(request, "_debias")
        if request.prompt_order != "state-first":
            self._ignore(request, "_prompt_order")

    def _drafts(self, request: QuestionRequest, questions: Mapping[str, Question]) -> list[PromptText]:
        before = self._before(request.system)
        states = [request.leading_images + opening(request.state), opening("")][: 1 + request.prior]
        heads = [PromptPrefix(before + state, repeated=len(before)) for state in states]
        # Wording a question tokenizes all its options.
        if new := [question for question in questions.values() if (id(question), False) not in self._wordings]:
            longest = [f"{tail} {max(texts, key=len)}" for tail, texts in map(self._texts, new)]
            self.tokenizer.refuse_endless_prompts([(heads[0].text, longest)])
        worded = self._worded(request, questions)
        return [PromptText(head, each[1].text, [each], head is not heads[0]) for head in heads for each in worded]

    def _texts(self, question: Question) -> tuple[str, list[str]]:
        """What follows the state, and the text of each option: its description, or else its name."""
        if isinstance(question, Noul):
            return f"{stem(question)} Yes or No?{self._closing}The answer is", ["Yes", "No"]
        texts = [about(given) or name.replace("_", " ") for name, given in descriptions(question).items()]
        if len(set(texts)) < len(texts):
            texts = [f"{name}: {text}" for name, text in zip(question.options, texts, strict=True)]
        return f"{stem(question)}{self._closing}Answer:", texts

    def _word(self, name: str, question: Question) -> Wording:
        tail, texts = self._texts(question)
        self.tokenizer.refuse_endless_prompts([(tail, texts)], "questions")
        labels = [label for label in self.tokenizer.continuations(tail, [f" {text}" for text in texts]) if label]
        if len(labels) < len(texts):
            raise InvalidRequest("the tokenizer joins an option's text to its prompt", "questions", name, "criteria")
        return Wording(tail, question.options, texts, labels, labels)

    def _read(self, request: QuestionRequest, question: Question, reads: Sequence[Read]) -> tuple[list[float], None]:
        return softmax(_per_token(question, reads[0][0], _gains(reads))), None

    def warnings(
        self, request: QuestionRequest, asked: Sequence[EncodedPrompt], reads: Mapping[str, Sequence[Read]]
    ) -> list[str]:
        """Subtracting the prior also cancels what the question itself says, and leaves only what the state adds."""
        warnings, is_empty = super().warnings(request, asked, reads), len({each.draft.head for each in asked}) == 1
        if names := [
            name for name, own in reads.items() if own[1:] and _cancels(request.questions[name], own, is_empty)
        ]:
            more = f" and {len(names) - 1} more" if names[1:] else ""
            warnings.append(
                f"questions.{names[0][:80]}{more}: the state barely moves the scores, and the cloze format answers by "
                "how it moves them; if the question can be answered without the state, set _prior to false (--no-prior)"
            )
        return warnings


def _gains(reads: Sequence[Read]) -> list[float]:
    """Each option's log-likelihood, minus its prior if that was read."""
    (_, scores), *priors = reads
    return [score - prior for score, prior in zip(scores, priors[0][1], strict=True)] if priors else scores


def _per_token(question: Question, wording: Wording, scores: list[float]) -> list[float]:
    if isinstance(question, Noul):
        return scores
    return [score / (_TEMPERATURE_PER_TOKEN * len(label)) for score, label in zip(scores, wording.tokens, strict=True)]


def _cancels(question: Question, reads: Sequence[Read], is_empty: bool) -> bool:
    """Whether the state `is_empty`, or barely moves the scores and yet overturns what the question alone settles."""
    (wording, priors), gains = reads[1], _gains(reads)
    if max(gains) - min(gains) >= _BARELY:
        return False
    gains, priors = _per_token(question, wording, gains), _per_token(question, wording, priors)
    return is_empty or max(priors) - priors[gains.index(max(gains))] > _SETTLED
