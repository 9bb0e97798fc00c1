"""What every format does: turn a request into prompts, and their labels' scores into answers."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, groupby, pairwise
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np

from ...patches.layout import Tokens
from ...protocol.answers import Answer, Confidence, answer
from ...protocol.errors import InvalidRequest, TooLarge
from ...protocol.questions import Choice, Question, Score
from ...protocol.replies import DependsOn, Prompts, PromptView, Usage
from ...protocol.requests import REPEATED_QUESTION_BYTES, PromptedRequest, QuestionRequest, Request
from ...protocol.settings import FormatName, ModelSpec, Settings
from ..engine.prompt import Attention, Prompt
from ..loading.checkpoint import Checkpoint
from ..loading.readouts import ReadoutName
from ..models.base import Reading
from ..text.controls import without_signs
from ..text.tokenizer import SPLIT_ADVICE, PromptPrefix, Tokenizer
from ..text.turns import first_with_media, with_roles
from .images import PromptImages
from .wording import Wording

if TYPE_CHECKING:
    from ..vision.tower import Tower

# How many questions' wordings a format remembers.
_WORDINGS = 1024


class PromptText(NamedTuple):
    """A prompt before it is tokenized. Its text is that of `head`, then `tail`."""

    question: str
    head: PromptPrefix
    tail: str
    wording: Wording
    constant: bool = False
    # What the caller should know about how the state is shown. All drafts of a request have the same.
    warnings: Sequence[str] = ()
    # The further questions of a prompt that holds several. Their labels follow the first one's.
    others: Sequence[tuple[str, Wording]] = ()
    images: PromptImages | None = None

    @property
    def questions(self) -> list[tuple[str, Wording]]:
        return [(self.question, self.wording), *self.others]


class EncodedPrompt(NamedTuple):
    draft: PromptText
    prompt: Prompt

    def by_question(self) -> list[tuple["EncodedPrompt", slice]]:
        """For each of its questions, the same prompt as if it held no other, and which labels are that question's."""
        if not self.draft.others:
            return [(self, slice(None))]
        bounds = pairwise(accumulate((len(wording.tokens) for _, wording in self.draft.questions), initial=0))
        return [
            (EncodedPrompt(self.draft._replace(question=name, wording=wording, others=()), self.prompt), slice(*own))
            for (name, wording), own in zip(self.draft.questions, bounds, strict=True)
        ]


# A prompt that has run, and the score of each of its labels.
Read = tuple[EncodedPrompt, list[float]]


def softmax(scores: Sequence[float]) -> list[float]:
    """In plain Python, which for a few options is sooner done than a call of numpy."""
    top = max(scores)
    weights = [math.exp(score - top) for score in scores]
    total = math.fsum(weights)
    return [weight / total for weight in weights]


def usage_of(prompts: Sequence[Prompt]) -> Usage:
    """A state counts once, and nothing is generated."""
    states = {id(prompt.state): len(prompt.state) for prompt in prompts}
    return Usage(input_tokens=sum(states.values()) + sum(prompt.own_tokens for prompt in prompts), output_tokens=0)


class Source(NamedTuple):
    """Where a format finds its settings."""

    checkpoint: Checkpoint
    spec: ModelSpec
    settings: Settings


class Format(ABC):
    name: ClassVar[FormatName]
    # Whether it writes control tokens itself, or cannot do without a chat template that writes them.
    writes_controls: ClassVar[bool] = False
    needs_chat_template: ClassVar[bool] = False
    # Whether its scores are bare logits, or log-probabilities over the whole vocabulary.
    reading: ClassVar[Reading] = "logits"
    # Whether checkpoints were trained on its exact prompt, which a request therefore cannot change.
    trained: ClassVar[bool] = True
    confidence: Confidence | None = None
    attention: Attention = "causal"
    # The checkpoint's own readout, which takes the place of its LM head.
    readout: ReadoutName | None = None
    # Whether one prompt holds all of a request's questions.
    joint = False
    # A run reuses a stored answer when the state and this much of the request are the same.
    depends_on: DependsOn = "question"
    # The types of question that `_debias` also asks with their options reversed.
    reverses: ClassVar[tuple[type[Choice | Score], ...]] = (Choice,)
    # A classifier's labels.
    classes: list[str] | None = None
    # The most tokens at the end of a state that close it, and that a longer state therefore lacks.
    closing_tokens = 16
    # Whether its prompts have a place for images; and the least and the most pixels of one, if it bounds them.
    takes_images: ClassVar[bool] = True
    image_pixels: ClassVar[tuple[int, int] | None] = None
    # Its runner sets this. It gives the model's vision tower, or raises if there is none.
    tower: Callable[[], "Tower"]

    def __init__(self, tokenizer: Tokenizer, source: Source) -> None:
        self.tokenizer = tokenizer
        # Of the files that its prompts depend on, by what they are.
        self.digests: dict[str, str] = {}
        self._wordings: dict[tuple[int, bool], tuple[Question, Wording]] = {}
        self._ignored: set[str] = set()

    def ask_all(self, requests: Sequence[QuestionRequest]) -> list[list[EncodedPrompt] | Exception]:
        """Each request's prompts, or why it has none. A question with one option needs no prompt."""
        return self._encoded(requests, self._drafts)

    def _encoded(
        self,
        requests: Sequence[QuestionRequest],
        draft: Callable[[QuestionRequest, Mapping[str, Question]], list[PromptText]],
    ) -> list[list[EncodedPrompt] | Exception]:
        """Drafts the prompts of all requests, and tokenizes them together."""
        by_request: list[list[list[PromptText]] | Exception] = []
        for request in requests:
            try:
                self.check_options(request)
                questions = {
                    name: question for name, question in request.questions.items() if len(question.options) > 1
                }
                questions = request.questions if self.joint and questions else questions
                if request.images:
                    self.tower()
                own = self._by_head(draft(request, questions)) if questions else []
                by_request.append(self._with_images(request, own) if request.images else own)
            except Exception as error:
                by_request.append(error)
        groups = [group for own in by_request if not isinstance(own, Exception) for group in own]
        groups = [group for group in groups if not group[0].images]
        encoded = iter(self.tokenizer.encode_prompts([(own[0].head, [each.tail for each in own]) for own in groups]))
        results: list[list[EncodedPrompt] | Exception] = []
        for own in by_request:
            if isinstance(own, Exception):
                results.append(own)
                continue
            asked = [
                each
                for group in own
                for each in (self._asked_with_images(group) if group[0].images else self._asked(group, next(encoded)))
            ]
            results.append(self._too_long(asked) or asked)
        return results

    def images_of(self, request: Request) -> PromptImages:
        """Reads the request's images. Call it on one thread only."""
        assert request.images
        shares = request.cache and self.attention != "noncausal_full_attention"
        return PromptImages(request.images, (request.cache_salt,) if shares else None, self.tower(), self.tokenizer)

    def _with_images(self, request: QuestionRequest, groups: list[list[PromptText]]) -> list[list[PromptText]]:
        images, drafts = self.images_of(request), [draft for group in groups for draft in group]
        if drafts:
            labels = (label for draft in drafts for label in draft.wording.labels)
            images.check_shown((text for draft in drafts for text in (draft.head.text, draft.tail)), labels)
        return [[draft._replace(images=images) for draft in group] for group in groups]

    def _asked_with_images(self, drafts: Sequence[PromptText]) -> list[EncodedPrompt]:
        images = drafts[0].images
        assert images
        asked = self._asked(drafts, images.encode_prompts(drafts[0].head, [draft.tail for draft in drafts]))
        images.locate([each.prompt for each in asked])
        return asked

    def _asked(self, drafts: Sequence[PromptText], encoded: Sequence[tuple[Tokens, Tokens]]) -> list[EncodedPrompt]:
        if not self.tokenizer.signs:
            return [
                EncodedPrompt(
                    each, Prompt(each.question, state, rest, each.wording.tokens, self.attention, each.constant)
                )
                for each, (state, rest) in zip(drafts, encoded, strict=True)
            ]
        asked = []
        for each, (state, rest, positions) in zip(drafts, without_signs(encoded), strict=True):
            labels = [label for _, wording in each.questions for label in wording.tokens]
            marks = self._marks(each, positions) if len(positions) else None
            asked.append(EncodedPrompt(each, Prompt(each.question, state, rest, labels, self.attention, marks=marks)))
        return asked

    def _marks(self, draft: PromptText, positions: Tokens) -> Tokens:
        """`Prompt.marks`, from the position before each `READOUT`. By default each label has one of its own."""
        return positions[:, None]

    def check_options(self, request: PromptedRequest) -> None:
        if self.trained and (request.system or request.prompt_order != "state-first"):
            raise InvalidRequest(
                f"checkpoints in the {self.name} format were "
                "trained on one fixed prompt; leave it out, or use the chat format",
                "_system" if request.system else "_prompt_order",
            )
        if request.debias and not self.reverses:
            self._ignore(request, "_debias")

    def _ignore(self, request: PromptedRequest, option: str) -> None:
        """Says so once in the log, and not in each reply, since the option may be meant for the other model."""
        if option not in self._ignored and request.kind != "explain":
            self._ignored.add(option)
            logging.warning("%s has no effect on the model that uses the %s format", option, self.name)

    def _by_head(self, drafts: Sequence[PromptText]) -> list[list[PromptText]]:
        """Runs of drafts with the same head. Raises for text that is far over the limit."""
        groups = [list(group) for _, group in groupby(drafts, lambda draft: draft.head)]
        self.tokenizer.refuse_endless_prompts([(own[0].head.text, [each.tail for each in own]) for own in groups])
        return groups

    def _too_long(self, asked: Sequence[EncodedPrompt]) -> TooLarge | None:
        for _, prompt in asked:
            longest = max(map(len, prompt.labels)) if prompt.reads > len(prompt.labels) else 1
            if (tokens := prompt.tokens + longest - 1) > self.tokenizer.context:
                return TooLarge(
                    f"the prompt has {tokens} tokens, over {self.tokenizer.limit}{SPLIT_ADVICE}",
                    "questions",
                    prompt.question,
                )
        return None

    def _worded(self, request: QuestionRequest, questions: Mapping[str, Question]) -> list[tuple[str, Wording]]:
        """Each question's wording. Under `_debias`, another follows it if its options can be reversed."""
        return [
            (name, self._wording(name, question, reverse))
            for name, question in questions.items()
            for reverse in (False, True)
            if not reverse or (request.debias and isinstance(question, self.reverses) and len(question.options) > 1)
        ]

    def _wording(self, name: str, question: Question, reverse: bool = False) -> Wording:
        """A question that repeats is one object (see `Validator`), and is worded once."""
        if known := self._wordings.get((id(question), reverse)):
            return known[1]
        if reverse and isinstance(question, self.reverses):
            criteria = question.criteria
            criteria = criteria[::-1] if isinstance(criteria, list) else dict(reversed(criteria.items()))
            wording = self._word(name, question.model_copy(update={"criteria": criteria}))
            wording = replace(wording, options=question.options[::-1])
        else:
            wording = self._word(name, question)
        if len(self._wordings) >= _WORDINGS:
            self._wordings = {}
        if len(wording.text) + sum(map(len, wording.labels)) <= REPEATED_QUESTION_BYTES:
            self._wordings[id(question), reverse] = question, wording
        return wording

    def opinion(
        self,
        request: QuestionRequest,
        asked: Sequence[EncodedPrompt],
        values: Sequence[np.ndarray],
        names: Sequence[str],
    ) -> tuple[dict[str, Answer], Usage, list[str]]:
        """The answers to `names`, from each prompt's values; and warnings. A label's score sums its tokens'."""
        by_question: dict[str, list[Read]] = {name: [] for name in names}
        for each, own in zip(asked, values, strict=True):
            scores, labels = own[:, 0].tolist(), each.prompt.labels
            if len(scores) > len(labels):
                scores = [math.fsum(scores[a:b]) for a, b in pairwise(accumulate(map(len, labels), initial=0))]
            for single, its_labels in each.by_question():
                by_question.get(single.draft.question, []).append((single, scores[its_labels]))
        answers = {}
        for name, reads in by_question.items():
            question = request.questions[name]
            p, mass = self._read(request, question, reads) if reads else ([1.0], None)
            answers[name] = answer(question, p, confidence=self.confidence, label_mass=mass)
        warnings = [*self.warnings(request, asked), *self._doubts(request, by_question)]
        return answers, self._usage(asked), warnings

    def warnings(self, request: QuestionRequest, asked: Sequence[EncodedPrompt]) -> Sequence[str]:
        """What the caller should know about how the request reached the model."""
        if not isinstance(request.state, str) and (turn := first_with_media(with_roles(request.state))) is not None:
            return [f"state: turn {turn} has a part such as a sound, whose fields the model reads only as text"]
        return asked[0].draft.warnings if asked else ()

    def explain(self, asked: Sequence[EncodedPrompt]) -> Prompts:
        """Each question's first prompt."""
        views: dict[str, PromptView] = {}
        for each in asked:
            for single, _ in each.by_question():
                if single.draft.question not in views:
                    views[single.draft.question] = self._view(single)
        return Prompts(prompts=views, state_tokens=next((view.state_tokens for view in views.values()), None))

    @abstractmethod
    def _word(self, name: str, question: Question) -> Wording:
        """`name` is for error messages only."""

    @abstractmethod
    def _drafts(self, request: QuestionRequest, questions: Mapping[str, Question]) -> list[PromptText]: ...

    def _temperature(self, request: QuestionRequest, question: Question) -> float:
        return 1.0

    def _read(
        self, request: QuestionRequest, question: Question, reads: Sequence[Read]
    ) -> tuple[list[float], float | None]:
        """A question's probabilities in the order of its options, and the vocabulary's share on its labels.

        Several readings are averaged.
        """
        options, temperature, p, mass = question.options, self._temperature(request, question), [], 0.0
        for each, scores in reads:
            shares = softmax(scores if temperature == 1 else [score / temperature for score in scores])
            if (order := each.draft.wording.options) != options:
                shares = list(map(dict(zip(order, shares, strict=True)).__getitem__, options))
            p.append(shares)
            mass += sum(map(math.exp, scores)) / len(reads) if self.reading == "normalised" else 0
        mean = p[0] if len(p) == 1 else [sum(shares) / len(p) for shares in zip(*p, strict=True)]
        return mean, min(1.0, mass) if self.reading == "normalised" else None

    def _doubts(self, request: QuestionRequest, reads: Mapping[str, Sequence[Read]]) -> Sequence[str]:
        """Warnings about answers that their scores do not support. `reads` is by question."""
        return ()

    def _usage(self, asked: Sequence[EncodedPrompt]) -> Usage:
        return usage_of([each.prompt for each in asked])

    def _view(self, asked: EncodedPrompt) -> PromptView:
        text = self.tokenizer.reveal(asked.draft.head.text + asked.draft.tail)
        return PromptView(
            text=asked.draft.images.reveal(text) if asked.draft.images else text,
            options=list(asked.draft.wording.options),
            labels=list(asked.draft.wording.labels),
            label_ids=[] if self.readout else [label[0] for label in asked.draft.wording.tokens],
            tokens=asked.prompt.tokens,
        )
