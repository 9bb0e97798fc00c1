"""Checkpoints with transformers' classification head: classifiers, cross-encoders and reward models."""

from collections.abc import Sequence

import numpy as np

from ...patches.layout import NO_TOKENS, Tokens
from ...protocol.checkpoints.families import is_qwen3_reranker
from ...protocol.errors import InvalidRequest, TooLarge
from ...protocol.replies import Classification
from ...protocol.requests import ClassifyRequest, Message, RerankRequest
from ..engine.prompt import Prompt
from ..loading.model import is_ours
from ..models.padded import TYPE_SHIFT
from ..text.tokenizer import Tokenizer
from .base import Source, softmax
from .messages import encode_chat
from .ranker import Ranker, qwen3_pairs, sigmoid

# A long text is cut this far past the tokens to keep, since the word at the cut may be tokenized differently.
_SPARE_TOKENS = 32
_ADVICE = "shorten it, or set max_tokens_per_doc"


class Classifier(Ranker):
    name = "classifier"
    readout = "score"

    def __init__(self, tokenizer: Tokenizer, source: Source) -> None:
        super().__init__(tokenizer, source)
        checkpoint = source.checkpoint
        config = checkpoint.whole_config
        self.classes = self._names = [str(config.id2label[number]) for number in range(config.num_labels)]
        self._labels = [[number] for number in range(config.num_labels)]
        self._independent = config.num_labels == 1 or config.problem_type == "multi_label_classification"
        # transformers reads a decoder at its last token that is not padding.
        self._pad = getattr(checkpoint.config, "pad_token_id", None) if is_ours(checkpoint) else None
        self.instructed = bool(checkpoint.contents and is_qwen3_reranker(checkpoint.contents))
        self._frames = {texts: self._frame(texts) for texts in (1, 2)}

    def _frame(self, texts: int) -> tuple[list[Tokens], list[int]]:
        around, types = self.tokenizer.frame(texts)
        tokens = [np.array([token + (type << TYPE_SHIFT) for token, type in part], np.int32) for part in around]
        return tokens, [type << TYPE_SHIFT for type in types]

    def inputs(self, request: ClassifyRequest) -> tuple[list[Prompt], list[str]]:
        """A prompt for each of the texts or chats of `classify`; and warnings."""
        tokenizer, warnings = self.tokenizer, []
        if request.input:
            fields = [f"input.{number}" for number in range(len(request.input))]
            (before, after), (type,) = self._frames[1]
            texts = request.input
            if most := request.tokens_per_text(tokenizer.context, len(before) + len(after)):
                texts = [tokenizer.truncate(text, most + _SPARE_TOKENS) for text in texts]
            else:
                for field, text in zip(fields, texts, strict=True):
                    if tokenizer.is_endless(text):
                        raise TooLarge(f"it is over {tokenizer.limit}; {_ADVICE}", field)
            encoded = [np.concatenate([before, own[:most] + type, after]) for own in tokenizer.encode_each(texts)]
        elif not tokenizer.has_template:
            raise InvalidRequest("the model has no chat template; send the text as `input`", "messages")
        else:
            fields, encoded = list(request.chats), []
            for field, chat in request.chats.items():
                tokens, own = encode_chat(tokenizer, chat, field, reply=False)
                encoded.append(tokens)
                warnings += own
        for field, tokens in zip(fields, encoded, strict=True):
            if not len(tokens):
                raise InvalidRequest("it is empty, and the tokenizer adds no token to a text", field)
            if len(tokens) > tokenizer.context:
                advice = _ADVICE if request.input else "shorten it"
                raise TooLarge(f"it has {len(tokens)} tokens, over {tokenizer.limit}; {advice}", field)
        return [self._prompt(field, NO_TOKENS, tokens) for field, tokens in zip(fields, encoded, strict=True)], warnings

    def classification(self, values: np.ndarray) -> Classification:
        logits = values[:, 0].tolist()
        probs = list(map(sigmoid, logits)) if self._independent else softmax(logits)
        return Classification(label=self._names[logits.index(max(logits))], probs=probs, logits=logits)

    def pairs(self, request: RerankRequest, documents: Sequence[str]) -> tuple[list[Prompt], list[str]]:
        """A model with a chat template is a reward model, and takes each document as a reply to the query."""
        tokenizer, query, warnings = self.tokenizer, request.query, []
        if len(self._names) > 1:
            raise InvalidRequest(f"rerank needs a classifier with one label, and this has {len(self._names)}", "_kind")
        if self.instructed:
            return qwen3_pairs(tokenizer, request, documents, self._labels), []
        if tokenizer.has_template:
            asked = Message(role="user", content=query)
            chats = [[asked, Message(role="assistant", content=document)] for document in documents]
            encoded = [encode_chat(tokenizer, chat, "documents", reply=False) for chat in chats]
            state, rests = NO_TOKENS, [tokens for tokens, _ in encoded]
            if any(rewritten for _, rewritten in encoded):
                warnings.append("the model's chat template rewrote the text of the query or of a document")
        else:
            (before, between, after), (query_type, type) = self._frames[2]
            first, *seconds = tokenizer.encode_each([query, *documents])
            state = np.concatenate([before, first + query_type, between])
            rests = [np.concatenate([second + type, after]) for second in seconds]
        return [self._prompt(str(number), state, rest) for number, rest in enumerate(rests)], warnings

    def _prompt(self, name: str, state: Tokens, rest: Tokens) -> Prompt:
        """Without a state, all but the last token becomes one, so that the cache finds what texts have in common."""
        if not (len(state) and len(rest) and rest[-1] != self._pad):
            tokens = np.concatenate([state, rest])
            last = np.flatnonzero(tokens != self._pad).max(initial=0) if tokens[-1] == self._pad else len(tokens) - 1
            state, rest = tokens[:last], tokens[last : last + 1]
        return Prompt(name, state, rest, self._labels)
