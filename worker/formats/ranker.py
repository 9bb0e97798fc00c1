"""Checkpoints that score a text or a pair: rerankers, classifiers, reward models and cross-encoders."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from ...patches.layout import NO_TOKENS, Tokens
from ...protocol.checkpoints.families import is_qwen3_reranker
from ...protocol.checkpoints.folder import MODULES
from ...protocol.checkpoints.modules import LogitScore, Pooling
from ...protocol.errors import InvalidRequest, TooLarge
from ...protocol.questions import Question
from ...protocol.replies import Classification
from ...protocol.requests import ClassifyRequest, QuestionRequest, RerankRequest
from ..engine.prompt import Prompt
from ..loading.model import runs_padded
from ..loading.readouts import modules_of
from ..text.controls import SPLIT
from ..text.pieces import PromptPrefix
from ..text.tokenizer import Tokenizer
from .base import Format, PromptText, Source, softmax
from .framing import Framing, common_length

# The strings that Qwen3-Reranker was trained on.
_BEFORE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
_AFTER = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_ADVICE = "shorten it, or set max_tokens_per_doc"


def sigmoid(logit: float) -> float:
    return 1 / (1 + math.exp(-logit)) if logit > -700 else 0.0


class TextsFormat(Format):
    """A format for checkpoints that score or embed texts."""

    # The kinds of request that it serves, in the words of a refusal.
    kinds = "rerank"
    writes_controls = True
    reverses = ()

    def _drafts(self, request: QuestionRequest, questions: Mapping[str, Question]) -> list[PromptText]:
        cause = f"a checkpoint in the {self.name} format answers no questions; send it {self.kinds}"
        raise InvalidRequest(cause, "_kind")


class Ranker(TextsFormat):
    """Scores a query with each of several documents, by default in Qwen3-Reranker's prompt."""

    # Whether its prompt has a place for a request's `instruction`.
    instructed = True
    _labels: list[list[int]]

    def pairs(self, request: RerankRequest, documents: Sequence[str]) -> tuple[list[Prompt], list[str]]:
        """A prompt for the request's query with each document; and warnings. The state ends before the document."""
        before, after = self.tokenizer.rename(_BEFORE + SPLIT), self.tokenizer.rename(_AFTER)
        text = f"{before}<Instruct>: {request.instruction or _INSTRUCTION}\n<Query>: {request.query}\n<Document>:"
        tails = [f" {document}{after}" for document in documents]
        (encoded,) = self.tokenizer.pieces.encode_prompts([(PromptPrefix(text, len(text)), tails)])
        states = {id(state): state[state >= 0] for state, _ in encoded}
        return [Prompt(str(n), states[id(state)], rest, self._labels) for n, (state, rest) in enumerate(encoded)], []

    def logits(self, values: np.ndarray) -> list[float]:
        """From a prompt's values. An LM head is read for a token that means yes, minus any that means no."""
        scores = values.ravel().tolist()
        return scores if self.readout else [scores[0] - sum(scores[1:])]


class Qwen3Reranker(Ranker):
    name = "qwen3-reranker"

    def __init__(self, tokenizer: Tokenizer, source: Source) -> None:
        super().__init__(tokenizer, source)
        self._labels = [tokenizer.encode(word).tolist() for word in ("yes", "no")]
        if any(len(label) != 1 for label in self._labels):
            raise ValueError("its tokenizer does not make 'yes' and 'no' one token each")


class Classifier(Ranker):
    """For transformers' classification heads."""

    name = "classifier"
    kinds = "classify or rerank"

    def __init__(self, tokenizer: Tokenizer, source: Source) -> None:
        super().__init__(tokenizer, source)
        checkpoint, config, modules = source.checkpoint, source.checkpoint.whole_config, modules_of(source.checkpoint)
        if self.name == "cross-encoder" and (not modules or modules.embeds):
            raise ValueError(f"the cross-encoder format needs the {MODULES} of sentence-transformers' CrossEncoder")
        match modules and modules.head:
            case LogitScore(true_token_id=yes, false_token_id=no):
                count, self._labels = 1, [[token] for token in (yes, no) if token is not None]
                if max(self._labels)[0] >= checkpoint.config.vocab_size:
                    raise ValueError("its LogitScore reads a token that is not in its vocabulary")
            case Pooling() if modules:
                self.readout, count, self._labels = "pooled", modules.width, [[0]]
            case _:
                self.readout, count = "score", config.num_labels
                self._labels = [[number] for number in range(count)]
        names = config.id2label if config.num_labels == count else {}
        self.classes = self._names = [str(names.get(number, f"LABEL_{number}")) for number in range(count)]
        named_sigmoid = bool(modules and modules.model.activation_fn == "Sigmoid")
        self.regression = config.problem_type == "regression" and not named_sigmoid
        self._independent = count == 1 or named_sigmoid or config.problem_type == "multi_label_classification"
        self._padded = runs_padded(checkpoint, self.readout, source.settings.backend == "stock")
        # transformers reads a decoder at its last token that is not padding.
        reads_last = self.readout == "score" and not self._padded
        self._pad = getattr(checkpoint.config, "pad_token_id", None) if reads_last else None
        self._framing = framing = Framing(tokenizer, modules, self._padded)
        self._is_qwen3 = bool(checkpoint.contents and is_qwen3_reranker(checkpoint.contents)) and not framing.is_chat
        self._is_reward = tokenizer.has_template and not (modules or framing.is_chat)
        self.instructed = self._is_qwen3 or framing.shows_prompt
        if modules and isinstance(modules.head, Pooling) and not modules.head.include_prompt and framing.default_prompt:
            raise ValueError("its Pooling sets include_prompt to false, which duoscore implements only for embeddings")

    def inputs(self, request: ClassifyRequest) -> tuple[list[Prompt], list[bool], list[str]]:
        """A prompt for each of the texts, pairs or chats of `classify`; which of them were cut; and warnings."""
        tokenizer, warnings = self.tokenizer, []
        if request.input:
            fields = [f"input.{number}" for number in range(len(request.input))]
            encoded, cut = self._encode_texts(request)
        elif not tokenizer.has_template:
            raise InvalidRequest("the model has no chat template; send the text as `input`", "messages")
        else:
            fields, encoded, cut = list(request.chats), [], [False] * len(request.chats)
            for field, chat in request.chats.items():
                text, own = tokenizer.render_messages(chat, field, reply=False)
                encoded.append(tokenizer.encode(text))
                warnings += own
        for field, tokens in zip(fields, encoded, strict=True):
            if not len(tokens):
                raise InvalidRequest("it is empty, and the tokenizer adds no token to a text", field)
            if len(tokens) > tokenizer.context:
                advice = _ADVICE if request.input else "shorten it"
                raise TooLarge(f"it has {len(tokens)} tokens, over {tokenizer.limit}; {advice}", field)
        prompts = [self._prompt(field, NO_TOKENS, tokens) for field, tokens in zip(fields, encoded, strict=True)]
        return prompts, cut, warnings

    def _encode_texts(self, request: ClassifyRequest) -> tuple[list[Tokens], list[bool]]:
        tokenizer, framing, inputs = self.tokenizer, self._framing, request.texts
        for number, texts in enumerate(inputs):
            tokenizer.refuse_rendered(texts[0], "input", number)
            if not request.cuts and any(map(tokenizer.is_endless, texts)):
                raise TooLarge(f"it is over {tokenizer.limit}; {_ADVICE}", "input", number)
        if request.cuts:
            return framing.encode_cut(inputs, request.tokens_per_text, framing.default_prompt)
        return framing.encode(inputs, framing.default_prompt), [False] * len(inputs)

    def classification(self, values: np.ndarray, cut: bool) -> Classification:
        logits = self.logits(values)
        probs = logits if self.regression else list(map(sigmoid, logits)) if self._independent else softmax(logits)
        label = self._names[logits.index(max(logits))]
        return Classification(label=label, probs=probs, logits=logits, truncated=cut or None)

    def pairs(self, request: RerankRequest, documents: Sequence[str]) -> tuple[list[Prompt], list[str]]:
        """A reward model takes each document as a reply to the query."""
        tokenizer, framing, query, warnings = self.tokenizer, self._framing, request.query, []
        if len(self._names) > 1:
            raise InvalidRequest(f"rerank needs a classifier with one label, and this has {len(self._names)}", "_kind")
        if self._is_qwen3:
            return super().pairs(request, documents)
        # What a prompt has in common with that of an empty document is the query's part.
        if self._is_reward:
            chats = [framing.chat({"user": query, "assistant": document}) for document in ("", *documents)]
            empty, *encoded = tokenizer.pieces.encode_each([text for text, _ in chats])
            if any(rewritten for _, rewritten in chats):
                warnings.append("the model's chat template rewrote the text of the query or of a document")
        else:
            prompt = (request.instruction or framing.default_prompt) if self.instructed else ""
            empty, *encoded = framing.encode([(query, document) for document in ("", *documents)], prompt)
        # An encoder reads the query anew with each document.
        shared = [0 if self._padded else common_length(empty, tokens[:-1]) for tokens in encoded]
        states = {length: empty[:length] for length in shared}
        prompts = [
            self._prompt(str(number), states[length], tokens[length:])
            for number, (tokens, length) in enumerate(zip(encoded, shared, strict=True))
        ]
        return prompts, warnings

    def _prompt(self, name: str, state: Tokens, rest: Tokens) -> Prompt:
        """Without a state, all but the last token becomes one, so that the cache finds what texts have in common."""
        if not (len(state) and rest[-1] != self._pad):
            tokens = np.concatenate([state, rest])
            last = np.flatnonzero(tokens != self._pad).max(initial=0) if tokens[-1] == self._pad else len(tokens) - 1
            state, rest = tokens[:last], tokens[last : last + 1]
        return Prompt(name, state, rest, self._labels)


class CrossEncoder(Classifier):
    """For sentence-transformers' cross-encoders that score by an LM head's logits, or by layers after a pooling."""

    name = "cross-encoder"
