"""The routes about a list of texts: the rerank of Cohere, vLLM and TEI; vLLM's classify; OpenAI's embeddings."""

import secrets
import time
from typing import Any, ClassVar, Literal

from pydantic import Field
from pydantic_core import from_json, to_json

from ...protocol.answers import omitted_if_null
from ...protocol.errors import InvalidRequest
from ...protocol.images import holds_image
from ...protocol.link.lines import check
from ...protocol.replies import Classified, Embedded, Embedding, Rank, Record, Reranked
from ...protocol.requests import ClassifyRequest, EmbedRequest, RerankRequest
from ..supervision.settings import CoordinatorSettings
from .choices import TokenCounts
from .translation import Body, Fields, adapt_messages


class _Response(Record):
    model: str
    usage: TokenCounts
    warnings: list[str] | None = omitted_if_null()

    @classmethod
    def written(cls, body: Body, reply: Reranked | Classified | Embedded, **own: Any) -> bytes:
        usage = TokenCounts.of(*(model.usage for model in (reply.K, getattr(reply, "U", None)) if model))
        return cls(model=body.model, usage=usage, warnings=reply.warnings, **own).line()


class RankedDocument(Rank):
    document: dict[str, Any] | None = omitted_if_null()


class RerankResponse(_Response):
    id: str
    results: list[RankedDocument]


class RerankBody(Body):
    """A document may be an object. The models read its `text`, and its other fields come back with it."""

    REQUEST = RerankRequest
    EXAMPLE: ClassVar = {"query": "What is the capital of France?", "documents": ["Rome is old.", "It is Paris."]}

    return_documents: bool = False
    # TEI's name for it.
    return_text: bool = False
    truncate: bool = Field(default=False, description="TEI's: cut a long document, in place of scoring its chunks.")
    # As JSON, if they are to be returned.
    _documents: bytes = b"[]"
    _sent_texts: bool = False

    def adapt(self, fields: Fields, settings: CoordinatorSettings) -> None:
        if self.truncate and fields.get("truncate_prompt_tokens") is None:
            fields["truncate_prompt_tokens"] = -1
        self._sent_texts = fields.get("texts") is not None
        name = "texts" if fields.get("documents") is None else "documents"
        documents = [given] if isinstance(given := fields.get(name), str | dict) else given
        if isinstance(documents, list):
            check(documents, settings, (name,))
            for number, each in enumerate(documents):
                if isinstance(each, dict) and not isinstance(each.get("text"), str):
                    raise InvalidRequest("missing, or not a text", name, number, "text")
                if isinstance(each, dict) and holds_image({key: x for key, x in each.items() if key != "text"}):
                    raise InvalidRequest("rerank reads only text, and would not see its image", name, number)
            fields[name] = [each["text"] if isinstance(each, dict) else each for each in documents]
            if self.return_documents or self.return_text:
                self._documents = to_json(documents)

    def response(self, *lines: bytes) -> bytes:
        reply = Reranked.model_validate_json(lines[0])
        return RerankResponse.written(self, reply, id=f"rerank-{secrets.token_hex(12)}", results=self._ranked(reply))

    def _ranked(self, reply: Reranked) -> list[RankedDocument]:
        shown = [each if isinstance(each, dict) else {"text": each} for each in from_json(self._documents)]
        return [
            RankedDocument(**dict(rank), document=shown[rank.index] if shown else None) for rank in reply.Duo.results
        ]


class TeiRank(Record):
    index: int
    score: float
    text: str | None = omitted_if_null()


class TeiRerankBody(RerankBody):
    """TEI's clients send `texts` to /rerank, and read a bare list."""

    def response(self, *lines: bytes) -> bytes:
        if not self._sent_texts:
            return super().response(*lines)
        ranked = self._ranked(Reranked.model_validate_json(lines[0]))
        ranks = [(each.index, each.relevance_score, each.document or {}) for each in ranked]
        return to_json([TeiRank(index=index, score=score, text=shown.get("text")) for index, score, shown in ranks])


class ClassifyResult(Record):
    index: int
    label: str
    probs: list[float]
    num_classes: int


class ClassifyResponse(_Response):
    id: str
    object: Literal["list"] = "list"
    created: int
    data: list[ClassifyResult]


class ClassifyBody(Body):
    REQUEST = ClassifyRequest
    EXAMPLE: ClassVar = {"input": ["A fine film.", "A dull film."]}

    use_activation: bool = Field(default=True, description="If false, `probs` holds the logits.")

    def adapt(self, fields: Fields, settings: CoordinatorSettings) -> None:
        super().adapt(fields, settings)
        for number, chat in enumerate(messages if isinstance(messages := fields.get("messages"), list) else ()):
            adapt_messages(chat, "messages", number)

    def response(self, *lines: bytes) -> bytes:
        reply, data = Classified.model_validate_json(lines[0]), []
        for index, result in enumerate(reply.K.results):
            probs = result.probs if self.use_activation else result.logits
            data.append(ClassifyResult(index=index, label=result.label, probs=probs, num_classes=len(probs)))
        id = f"classify-{secrets.token_hex(12)}"
        return ClassifyResponse.written(self, reply, id=id, created=int(time.time()), data=data)


class IndexedEmbedding(Embedding):
    object: Literal["embedding"] = "embedding"
    index: int


class EmbeddingsResponse(_Response):
    object: Literal["list"] = "list"
    data: list[IndexedEmbedding]


class EmbeddingsBody(Body):
    REQUEST = EmbedRequest
    EXAMPLE: ClassVar = {"input": ["A fine film.", "A dull film."]}

    def response(self, *lines: bytes) -> bytes:
        reply = Embedded.model_validate_json(lines[0])
        data = [IndexedEmbedding(**dict(result), index=index) for index, result in enumerate(reply.K.results)]
        return EmbeddingsResponse.written(self, reply, data=data)
