"""What every format does: turn a request into prompts, and their labels' scores into answers."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, groupby, islice, pairwise
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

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
from ..text.pieces import PromptPrefix
from ..text.tokenizer import SPLIT_ADVICE, Tokenizer
from ..text.turns import first_with_media, with_roles
from .images import PromptImages
from .wording import Wording

if TYPE_CHECKING:
    from ..vision.tower import Tower

# How many questions' wordings a format remembers.
_WORDINGS = 1024
# Questions' ids with their wordings.
Worded = Sequence[tuple[str, Wording]]
# A question's wording in a prompt that has run, and the score of each of its labels.
Read = tuple[Wording, list[float]]


class PromptText(NamedTuple):
    """A prompt before it is tokenized. Its text is that of `head`, then `tail`."""

    head: PromptPrefix
    tail: str
    # Usually one. The prompt's labels are theirs, in this order.
    questions: Worded
    constant: bool = False
    # What the caller should know about how the state is shown.
    warnings: Sequence[str] = ()


class EncodedPrompt(NamedTuple):
    draft: PromptText
    prompt: Prompt
    images: PromptImages | None


class Source(NamedTuple):
    """Where a format finds its settings."""

    checkpoint: Checkpoint
    spec: ModelSpec
    settings: Settings


class Format:
    """A subclass words one question in `_word`, and puts a request's wordings beside its state in `_drafts`."""

    name: ClassVar[FormatName]
    # Whether it writes control tokens itself, or cannot do without a chat template that writes them.
    writes_controls: ClassVar[bool] = False
    needs_chat_template: ClassVar[bool] = False
    # Whether its scores are bare logits, or log-probabilities over the whole vocabulary.
    reading: ClassVar[Reading] = "logits"
    # What those scores are divided by, by the question's type.
    temperatures: Mapping[Any, float] = {}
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
    # Whether `explain` says where the state ends.
    shows_state_tokens: ClassVar[bool] = False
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

    def _word(self, name: str, question: Question) -> Wording:
        raise NotImplementedError

    def _drafts(self, request: QuestionRequest, questions: Mapping[str, Question]) -> list[PromptText]:
        raise NotImplementedError

    def ask_all(self, requests: Sequence[QuestionRequest]) -> list[list[EncodedPrompt] | Exception]:
        """Each request's prompts, or why it has none. They are tokenized together, unless one of them fails."""
        try:
            return self._ask(requests)
        except Exception as error:
            return [error] if len(requests) == 1 else [self.ask_all([request])[0] for request in requests]

    def _ask(self, requests: Sequence[QuestionRequest]) -> list[list[EncodedPrompt] | Exception]:
        written = [(request, *self._write(request)) for request in requests]
        plain = [group for request, _, groups in written if not request.images for group in groups]
        encoded, results = iter(self.tokenizer.pieces.encode_prompts(plain)), []
        for request, drafts, groups in written:
            if (images := self.images_of(request) if request.images else None) and drafts:
                labels = (label for draft in drafts for _, wording in draft.questions for label in wording.labels)
                images.check_shown((text for head, tails in groups for text in (head.text, *tails)), labels)
            by_head = [images.encode_prompts(*group) for group in groups] if images else islice(encoded, len(groups))
            prompts = self._prompts(drafts, [tokens for own in by_head for tokens in own])
            if images:
                images.locate(prompts)
            results.append(
                self._too_long(prompts) or [EncodedPrompt(*x, images) for x in zip(drafts, prompts, strict=True)]
            )
        return results

    def _write(self, request: QuestionRequest) -> tuple[list[PromptText], list[tuple[PromptPrefix, list[str]]]]:
        """The request's drafts, and their tails by head. A question with one option needs no prompt of its own."""
        self.check_options(request)
        if request.images:
            self.tower()
        questions = {name: question for name, question in request.questions.items() if len(question.options) > 1}
        drafts = self._drafts(request, request.questions if self.joint else questions) if questions else []
        groups = [(head, [draft.tail for draft in own]) for head, own in groupby(drafts, lambda draft: draft.head)]
        self.tokenizer.refuse_endless_prompts([(head.text, tails) for head, tails in groups])
        return drafts, groups

    def _prompts(self, drafts: Sequence[PromptText], encoded: Sequence[tuple[Tokens, Tokens]]) -> list[Prompt]:
        unsigned = without_signs(encoded) if self.tokenizer.signs else [(*tokens, None) for tokens in encoded]
        prompts = []
        for draft, (state, rest, positions) in zip(drafts, unsigned, strict=True):
            (name, wording), *others = draft.questions
            labels = [label for _, each in draft.questions for label in each.tokens] if others else wording.tokens
            marks = None if positions is None else self._marks(draft, positions)
            prompts.append(Prompt(name, state, rest, labels, self.attention, draft.constant, marks))
        return prompts

    def _marks(self, draft: PromptText, positions: Tokens) -> Tokens:
        """`Prompt.marks`, from the position before each `READOUT`. By default each label has one of its own."""
        return positions[:, None]

    def _too_long(self, prompts: Sequence[Prompt]) -> TooLarge | None:
        for prompt in prompts:
            longest = max(map(len, prompt.labels)) if prompt.reads > len(prompt.labels) else 1
            if (tokens := prompt.tokens + longest - 1) > self.tokenizer.context:
                cause = f"the prompt has {tokens} tokens, over {self.tokenizer.limit}{SPLIT_ADVICE}"
                return TooLarge(cause, "questions", prompt.question)
        return None

    def images_of(self, request: Request) -> PromptImages:
        """Reads the request's images. Call it on one thread only."""
        assert request.images
        shares = request.cache and self.attention != "noncausal_full_attention"
        return PromptImages(request.images, (request.cache_salt,) if shares else None, self.tower(), self.tokenizer)

    def check_options(self, request: PromptedRequest) -> None:
        """A request cannot change the prompt that a checkpoint was trained on."""
        if request.system or request.prompt_order != "state-first":
            cause = f"checkpoints in the {self.name} format were trained on one fixed prompt"
            option = "_system" if request.system else "_prompt_order"
            raise InvalidRequest(f"{cause}; leave it out, or use the chat format", option)
        if request.debias and not self.reverses:
            self._ignore(request, "_debias")

    def _ignore(self, request: PromptedRequest, option: str) -> None:
        """Says so once in the log, and not in each reply, since the option may be meant for the other model."""
        if option not in self._ignored and request.kind != "explain":
            self._ignored.add(option)
            logging.warning("%s has no effect on the model that uses the %s format", option, self.name)

    def _worded(self, request: QuestionRequest, questions: Mapping[str, Question]) -> Worded:
        """Each question's wording. Under `_debias`, another follows it if its options can be reversed."""
        return [
            (name, self._wording(name, question, reverse))
            for name, question in questions.items()
            for reverse in (False, True)
            if not reverse or (request.debias and isinstance(question, self.reverses) and len(question.options) > 1)
        ]

    def _wording(self, name: str, question: Question, reverse: bool) -> Wording:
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
        reads: dict[str, list[Read]] = {name: [] for name in names}
        for (draft, prompt, _), own in zip(asked, values, strict=True):
            scores, start = own[:, 0].tolist(), 0
            if len(scores) > len(prompt.labels):
                scores = [math.fsum(scores[a:b]) for a, b in pairwise(accumulate(map(len, prompt.labels), initial=0))]
            for name, wording in draft.questions:
                reads.get(name, []).append((wording, scores[start : start + len(wording.tokens)]))
                start += len(wording.tokens)
        answers = {}
        for name, own in reads.items():
            p, mass = self._read(request, request.questions[name], own) if own else ([1.0], None)
            answers[name] = answer(request.questions[name], p, confidence=self.confidence, label_mass=mass)
        usage = self._usage([each.prompt for each in asked if not each.prompt.constant])
        return answers, usage, self.warnings(request, asked, reads)

    def _read(
        self, request: QuestionRequest, question: Question, reads: Sequence[Read]
    ) -> tuple[list[float], float | None]:
        """A question's mean probabilities, in the order of its options; and the vocabulary's share on its labels."""
        options, temperature, p, mass = question.options, self._temperature(request, question), [], 0.0
        for wording, scores in reads:
            shares = softmax(scores if temperature == 1 else [score / temperature for score in scores])
            if wording.options != options:
                shares = list(map(dict(zip(wording.options, shares, strict=True)).__getitem__, options))
            p.append(shares)
            mass += sum(map(math.exp, scores)) / len(reads) if self.reading == "normalised" else 0
        mean = p[0] if len(p) == 1 else [sum(shares) / len(p) for shares in zip(*p, strict=True)]
        return mean, min(1.0, mass) if self.reading == "normalised" else None

    def _temperature(self, request: QuestionRequest, question: Question) -> float:
        return self.temperatures.get(question.type, 1.0)

    def _usage(self, prompts: Sequence[Prompt]) -> Usage:
        if self.attention == "noncausal_full_attention":
            return Usage(input_tokens=sum(prompt.tokens for prompt in prompts), output_tokens=0)
        return usage_of(prompts)

    def warnings(
        self, request: QuestionRequest, asked: Sequence[EncodedPrompt], reads: Mapping[str, Sequence[Read]]
    ) -> list[str]:
        """What the caller should know about how the request reached the model, and about any `reads` by question."""
        if not isinstance(request.state, str) and (turn := first_with_media(with_roles(request.state))) is not None:
            return [f"state: turn {turn} has a part such as a sound, whose fields the model reads only as text"]
        return list(dict.fromkeys(warning for each in asked for warning in each.draft.warnings))

    def explain(self, asked: Sequence[EncodedPrompt]) -> Prompts:
        """Each question's first prompt."""
        views: dict[str, PromptView] = {}
        for draft, prompt, images in asked:
            text = self.tokenizer.reveal(draft.head.text + draft.tail)
            text, state = (
                images.reveal(text) if images else text,
                len(prompt.state) if self.shows_state_tokens else None,
            )
            for name, wording in draft.questions:
                shown = {"options": wording.options, "labels": wording.labels, "label_ids": wording.ids}
                views.setdefault(name, PromptView(text=text, tokens=prompt.tokens, state_tokens=state, **shown))
        return Prompts(prompts=views, state_tokens=next((view.state_tokens for view in views.values()), None))


def softmax(scores: Sequence[float]) -> list[float]:
    """In plain Python, which for a few options is faster than a call of numpy."""
    top = max(scores)
    weights = [math.exp(score - top) for score in scores]
    total = math.fsum(weights)
    return [weight / total for weight in weights]


def usage_of(prompts: Sequence[Prompt]) -> Usage:
    """A state counts once, and nothing is generated."""
    states = {id(prompt.state): len(prompt.state) for prompt in prompts}
    return Usage(input_tokens=sum(states.values()) + sum(prompt.own_tokens for prompt in prompts), output_tokens=0)
