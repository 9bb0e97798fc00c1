"""Cohere's rerank request and response, with vLLM's additions."""

import secrets
from typing import Any, ClassVar, Self

from pydantic import ConfigDict, Field

from ...protocol.answers import omitted_if_null
from ...protocol.replies import Rank, Record, Reranked
from .choices import TokenCounts
from .translation import Body, Fields


class Document(Fields):
    """The models read only `text`. Other fields come back with `return_documents`."""

    model_config = ConfigDict(extra="allow")

    text: str


class RankedDocument(Rank):
    document: Document | None = omitted_if_null()


class RerankResponse(Record):
    id: str
    model: str
    results: list[RankedDocument]
    usage: TokenCounts
    warnings: list[str] | None = omitted_if_null()


class RerankRequest(Body):
    NEEDS = "`query` and `documents`"
    EXAMPLE: ClassVar = {"query": "What is the capital of France?", "documents": ["Rome is old.", "It is Paris."]}
    NOT_OFFERED: ClassVar = {
        "rank_fields": (["text"], []), "max_chunks_per_doc": (1,), "relevant_spans": (), "use_activation": (True,),
        "truncate_prompt_tokens": (), "max_tokens_per_query": (0,), "chat_template_kwargs": ({},),
        "images": ([],), "assets": ({},),
    }  # fmt: skip
    PASSED_ON = ("instruction", "max_tokens_per_doc", "shortlist", *Body.PASSED_ON)

    query: str
    documents: list[str | Document] = Field(min_length=1, fail_fast=True)
    top_n: int = Field(default=0, ge=0, description="How many results to return. 0 returns all.")
    return_documents: bool = False

    def request(self) -> dict[str, Any]:
        texts = [each if isinstance(each, str) else each.text for each in self.documents]
        return {"_kind": "rerank", "query": self.query, "documents": texts, "top_n": self.top_n or None}

    def for_response(self) -> Self:
        return self.model_copy(update={"query": "", "documents": self.documents if self.return_documents else []})

    def response(self, line: bytes) -> RerankResponse:
        reply = Reranked.model_validate_json(line)
        results = [
            RankedDocument(
                index=rank.index,
                relevance_score=rank.relevance_score,
                document=_as_object(self.documents[rank.index]) if self.return_documents else None,
            )
            for rank in reply.Duo.results
        ]
        return RerankResponse(
            id=f"rerank-{secrets.token_hex(12)}",
            model=self.model,
            results=results,
            usage=TokenCounts.of(*(model.usage for model in (reply.K, reply.U) if model)),
            warnings=reply.warnings,
        )


def _as_object(document: Document | str) -> Document:
    return Document(text=document) if isinstance(document, str) else document
