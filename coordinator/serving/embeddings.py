"""OpenAI's embeddings request and response."""

from typing import ClassVar, Literal

from ...protocol.answers import omitted_if_null
from ...protocol.replies import Embedded, Embedding, Record
from ...protocol.requests import EmbedRequest
from .choices import TokenCounts
from .translation import Body


class IndexedEmbedding(Embedding):
    object: Literal["embedding"] = "embedding"
    index: int


class EmbeddingsResponse(Record):
    object: Literal["list"] = "list"
    model: str
    data: list[IndexedEmbedding]
    usage: TokenCounts
    warnings: list[str] | None = omitted_if_null()


class EmbeddingsBody(Body):
    REQUEST = EmbedRequest
    EXAMPLE: ClassVar = {"input": ["A fine film.", "A dull film."]}

    def response(self, line: bytes) -> bytes:
        reply = Embedded.model_validate_json(line)
        data = [IndexedEmbedding(**dict(result), index=index) for index, result in enumerate(reply.K.results)]
        usage = TokenCounts.of(reply.K.usage)
        return EmbeddingsResponse(model=self.model, data=data, usage=usage, warnings=reply.warnings).line()
