"""What the formats that answer no questions share, and Qwen3-Reranker's own prompt."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence

import numpy as np

from ...protocol.errors import InvalidRequest
from ...protocol.questions import Question
from ...protocol.requests import QuestionRequest, RerankRequest
from ..engine.prompt import Prompt
from ..text.controls import SPLIT
from ..text.tokenizer import PromptPrefix, Tokenizer
from .base import Format, PromptText, Source
from .wording import Wording

_BEFORE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
_AFTER = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"


def sigmoid(logit: float) -> float:
    return 1 / (1 + math.exp(-logit)) if logit > -700 else 0.0


class TextsFormat(Format):
    """A format for checkpoints that score or embed texts."""

    # The kinds of request that it serves, in the words of a refusal.
    kinds = "rerank"
    writes_controls = True
    reverses = ()

    def _word(self, name: str, question: Question) -> Wording:
        cause = f"a checkpoint in the {self.name} format answers no questions; send it {self.kinds}"
        raise InvalidRequest(cause, "_kind")

    def _drafts(self, request: QuestionRequest, questions: Mapping[str, Question]) -> list[PromptText]:
        return [PromptText(name, PromptPrefix(""), "", wording) for name, wording in self._worded(request, questions)]


class Ranker(TextsFormat):
    # Whether its prompt has a place for a request's `instruction`.
    instructed = False

    @abstractmethod
    def pairs(self, request: RerankRequest, documents: Sequence[str]) -> tuple[list[Prompt], list[str]]:
        """A prompt for the request's query with each document; and warnings."""

    def logits(self, values: np.ndarray) -> list[float]:
        """From a prompt's values. An LM head is read for a token that means yes, minus any that means no."""
        scores = values.ravel().tolist()
        return scores if self.readout else [scores[0] - sum(scores[1:])]


def qwen3_pairs(
    tokenizer: Tokenizer, request: RerankRequest, documents: Sequence[str], labels: list[list[int]]
) -> list[Prompt]:
    """The prompts that Qwen3-Reranker was trained on. Their state ends before the document."""
    asked = f"<Instruct>: {request.instruction or _INSTRUCTION}\n<Query>: {request.query}\n<Document>:"
    before, after = tokenizer.rename(_BEFORE + SPLIT), tokenizer.rename(_AFTER)
    head = PromptPrefix(before + asked, len(before) + len(asked))
    (encoded,) = tokenizer.encode_prompts([(head, [f" {document}{after}" for document in documents])])
    states = {id(state): state[state >= 0] for state, _ in encoded}
    return [Prompt(str(number), states[id(state)], rest, labels) for number, (state, rest) in enumerate(encoded)]


class Qwen3Reranker(Ranker):
    name = "qwen3-reranker"
    instructed = True

    def __init__(self, tokenizer: Tokenizer, source: Source) -> None:
        super().__init__(tokenizer, source)
        self._labels = [tokenizer.encode(word).tolist() for word in ("yes", "no")]
        if any(len(label) != 1 for label in self._labels):
            raise ValueError("its tokenizer does not make 'yes' and 'no' one token each")

    def pairs(self, request: RerankRequest, documents: Sequence[str]) -> tuple[list[Prompt], list[str]]:
        return qwen3_pairs(self.tokenizer, request, documents, self._labels), []
