"""vLLM's classify request and response."""

import secrets
import time
from typing import ClassVar, Literal

from pydantic import Field

from ...protocol.answers import omitted_if_null
from ...protocol.replies import Classified, Record
from ...protocol.requests import ClassifyRequest
from ..supervision.settings import CoordinatorSettings
from .choices import TokenCounts
from .translation import Body, Fields, adapt_messages


class ClassifyResult(Record):
    index: int
    label: str
    probs: list[float]
    num_classes: int


class ClassifyResponse(Record):
    id: str
    object: Literal["list"] = "list"
    created: int
    model: str
    data: list[ClassifyResult]
    usage: TokenCounts
    warnings: list[str] | None = omitted_if_null()


class ClassifyBody(Body):
    REQUEST = ClassifyRequest
    EXAMPLE: ClassVar = {"input": ["A fine film.", "A dull film."]}

    use_activation: bool = Field(default=True, description="If false, `probs` holds the logits.")

    def adapt(self, fields: Fields, settings: CoordinatorSettings) -> None:
        adapt_messages(messages := fields.get("messages"), "messages")
        for number, chat in enumerate(messages if isinstance(messages, list) else ()):
            adapt_messages(chat, "messages", number)

    def response(self, line: bytes) -> bytes:
        reply = Classified.model_validate_json(line)
        data = [
            ClassifyResult(
                index=index,
                label=result.label,
                probs=result.probs if self.use_activation else result.logits,
                num_classes=len(result.probs),
            )
            for index, result in enumerate(reply.K.results)
        ]
        return ClassifyResponse(
            id=f"classify-{secrets.token_hex(12)}",
            created=int(time.time()),
            model=self.model,
            data=data,
            usage=TokenCounts.of(*(model.usage for model in (reply.K, reply.U) if model)),
            warnings=reply.warnings,
        ).line()
