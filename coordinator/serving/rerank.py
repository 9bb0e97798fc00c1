"""Cohere's rerank request and response, with the additions of vLLM and TEI."""

import secrets
from typing import Any, ClassVar

from pydantic import Field, PrivateAttr
from pydantic_core import from_json, to_json

from ...protocol.answers import omitted_if_null
from ...protocol.errors import InvalidRequest
from ...protocol.images import holds_image
from ...protocol.link.lines import check
from ...protocol.replies import Rank, Record, Reranked
from ...protocol.requests import RerankRequest
from ..supervision.settings import CoordinatorSettings
from .choices import TokenCounts
from .translation import Body, Fields


class RankedDocument(Rank):
    document: dict[str, Any] | None = omitted_if_null()


class RerankResponse(Record):
    id: str
    model: str
    results: list[RankedDocument]
    usage: TokenCounts
    warnings: list[str] | None = omitted_if_null()


class RerankBody(Body):
    """A document may be an object. The models read its `text`, and its other fields come back with it."""

    REQUEST = RerankRequest
    EXAMPLE: ClassVar = {"query": "What is the capital of France?", "documents": ["Rome is old.", "It is Paris."]}

    return_documents: bool = False
    # TEI's name for it.
    return_text: bool = False
    truncate: bool = Field(default=False, description="TEI's: cut a long document, in place of scoring its chunks.")
    # As JSON, if they are to be returned.
    _documents: bytes | None = PrivateAttr(None)

    def adapt(self, fields: Fields, settings: CoordinatorSettings) -> None:
        if self.truncate and fields.get("truncate_prompt_tokens") is None:
            fields["truncate_prompt_tokens"] = -1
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
            self._documents = to_json(documents) if self.return_documents or self.return_text else None

    def response(self, line: bytes) -> bytes:
        return self._ranked(line).line()

    def _ranked(self, line: bytes) -> RerankResponse:
        reply, given = Reranked.model_validate_json(line), from_json(self._documents or b"[]")
        documents = [each if isinstance(each, dict) else {"text": each} for each in given]
        return RerankResponse(
            id=f"rerank-{secrets.token_hex(12)}",
            model=self.model,
            results=[
                RankedDocument(**dict(rank), document=documents[rank.index] if documents else None)
                for rank in reply.Duo.results
            ],
            usage=TokenCounts.of(*(model.usage for model in (reply.K, reply.U) if model)),
            warnings=reply.warnings,
        )


class TeiRank(Record):
    index: int
    score: float
    text: str | None = omitted_if_null()


class TeiRerankBody(RerankBody):
    """TEI's clients send `texts` to /rerank, and read a bare list."""

    _from_tei: bool = PrivateAttr(False)

    def adapt(self, fields: Fields, settings: CoordinatorSettings) -> None:
        self._from_tei = fields.get("texts") is not None
        super().adapt(fields, settings)

    def response(self, line: bytes) -> bytes:
        if not self._from_tei:
            return super().response(line)
        ranks = [(each.index, each.relevance_score, each.document or {}) for each in self._ranked(line).results]
        return to_json([TeiRank(index=index, score=score, text=shown.get("text")) for index, score, shown in ranks])
