"""vLLM's classify request and response."""

import secrets
import time
from typing import Any, ClassVar, Literal, Self

from pydantic import Field

from ...protocol.answers import omitted_if_null
from ...protocol.replies import Classified, Record
from .chat import ChatMessage, refuse_tools_and_images
from .choices import TokenCounts
from .translation import Body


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


class ClassifyRequest(Body):
    NEEDS = "`input` or `messages`"
    EXAMPLE: ClassVar = {"input": ["A fine film.", "A dull film."]}
    NOT_OFFERED: ClassVar = {
        "truncate_prompt_tokens": (), "add_generation_prompt": (False,), "continue_final_message": (False,),
        "chat_template": (), "chat_template_kwargs": ({},), "add_special_tokens": (), "images": ([],), "assets": ({},),
        # vLLM's former names for `use_activation`.
        "activation": (True,), "softmax": (True,),
    }  # fmt: skip
    PASSED_ON = ("max_tokens_per_doc", *Body.PASSED_ON)

    input: str | list[str] | None = None
    messages: list[ChatMessage] | list[list[ChatMessage]] | None = None
    use_activation: bool = Field(default=True, description="If false, `probs` holds the logits.")

    def request(self) -> dict[str, Any]:
        messages = self.messages and [
            [message.plain() for message in each] if isinstance(each, list) else each.plain() for each in self.messages
        ]
        return {"_kind": "classify", "input": self.input, "messages": messages}

    def for_response(self) -> Self:
        return self.model_copy(update={"input": None, "messages": None})

    @classmethod
    def refuse_what_is_not_offered(cls, fields: dict[str, Any]) -> None:
        super().refuse_what_is_not_offered(fields)
        if isinstance(messages := fields.get("messages"), list):
            refuse_tools_and_images(messages)
            for number, chat in enumerate(messages):
                refuse_tools_and_images(chat, f"messages.{number}")

    def response(self, line: bytes) -> ClassifyResponse:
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
        )
