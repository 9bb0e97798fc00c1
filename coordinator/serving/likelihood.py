"""`loglikelihood` over HTTP. No other service has such a route, so its response is the worker's reply."""

from typing import Any, ClassVar, Self

from ...protocol.replies import Weighed
from .chat import ChatMessage, refuse_tools_and_images
from .translation import Body


class LikelihoodRequest(Body):
    NEEDS = "`continuations`, and `context` or `messages`"
    EXAMPLE: ClassVar = {"context": "The capital of France is", "continuations": [" Paris", " Lyon"]}
    NOT_OFFERED: ClassVar = {"images": ([],), "assets": ({},)}
    PASSED_ON = ("context", "continuations", *Body.PASSED_ON)

    messages: list[ChatMessage] | None = None

    def request(self) -> dict[str, Any]:
        return {"_kind": "loglikelihood", "messages": self.messages and [each.plain() for each in self.messages]}

    def for_response(self) -> Self:
        return self.model_copy(update={"messages": None})

    @classmethod
    def refuse_what_is_not_offered(cls, fields: dict[str, Any]) -> None:
        super().refuse_what_is_not_offered(fields)
        refuse_tools_and_images(fields.get("messages"))

    def response(self, line: bytes) -> Weighed:
        return Weighed.model_validate_json(line)
