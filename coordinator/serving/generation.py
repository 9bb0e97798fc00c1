"""OpenAI's requests for chat and text completions, as the worker's `generate`; and `loglikelihood`."""

import sys
from typing import Any, ClassVar

from pydantic import BaseModel, Field, PrivateAttr
from pydantic_core import to_json

from ...protocol.errors import InvalidRequest, TooLarge
from ...protocol.link.lines import check
from ...protocol.logprobs import MOST_ALTERNATIVES
from ...protocol.requests import GenerateRequest, LikelihoodRequest
from ...protocol.requests.generation import is_ids
from ..supervision.settings import CoordinatorSettings
from .translation import Body, Fields, adapt_messages


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class GenerationBody(Body):
    """What chat and text completions share."""

    REQUEST = GenerateRequest

    top_p: float = Field(default=1, ge=0, le=1)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    def _adapt_shared(self, fields: Fields, needed: str) -> None:
        if fields.get(needed) is None:
            raise InvalidRequest("missing", needed)
        if fields.get("_stream") not in (None, self.stream):
            raise InvalidRequest("over HTTP it is spelt `stream`", "_stream")
        # The smallest positive share keeps the likeliest token alone, which is what 0 means.
        fields.update(_stream=self.stream, top_p=self.top_p or sys.float_info.min)
        if isinstance(stop := fields.get("stop"), str | list):
            fields["stop"] = [each for each in ([stop] if isinstance(stop, str) else stop) if each != ""]


class ChatBody(GenerationBody):
    EXAMPLE: ClassVar = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 16}

    max_completion_tokens: int | None = Field(default=None, ge=1, description="It takes the place of `max_tokens`.")
    logprobs: bool = Field(default=False, strict=False)
    top_logprobs: int = Field(default=0, ge=0, le=MOST_ALTERNATIVES)

    def adapt(self, fields: Fields, settings: CoordinatorSettings) -> None:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("it needs `logprobs` to be true", "top_logprobs")
        self._adapt_shared(fields, "messages")
        adapt_messages(fields["messages"], "messages")
        fields["max_tokens"] = self.max_completion_tokens or fields.get("max_tokens")
        fields["logprobs"] = self.top_logprobs if self.logprobs else None


class CompletionsBody(GenerationBody):
    EXAMPLE: ClassVar = {"prompt": "The capital of France is", "max_tokens": 1, "echo": True, "logprobs": 1}

    _prompts: list[Any] = PrivateAttr([])

    def adapt(self, fields: Fields, settings: CoordinatorSettings) -> None:
        self._adapt_shared(fields, "prompt")
        if isinstance(prompts := fields["prompt"], str) or is_ids(prompts):
            prompts = [prompts]
        if not (isinstance(prompts, list) and (all(isinstance(x, str) for x in prompts) or all(map(is_ids, prompts)))):
            raise InvalidRequest("must be a text, a list of token ids, or a list of either", "prompt")
        if len(prompts) > settings.max_questions:
            raise TooLarge(f"{len(prompts)} is over the limit of {settings.max_questions} (--max-questions)", "prompt")
        if all(fields.get(name) is None for name in ("max_tokens", "max_completion_tokens", "max_new_tokens")):
            fields["max_tokens"] = 16
        # Clients of this API apply the chat template themselves.
        if fields.get("_control_tokens") is None:
            fields["_control_tokens"] = True
        check(prompts, settings, ("prompt",))
        # The request is validated once, with a prompt that is refused if any is.
        self._prompts, fields["prompt"] = prompts, [] if [] in prompts else prompts[0]

    def lines(self, fields: Fields, settings: CoordinatorSettings) -> list[bytes]:
        """One for each prompt."""
        shared, prompts = to_json({name: x for name, x in fields.items() if name != "prompt"}), self._prompts
        self._prompts = []
        if len(shared) * (len(prompts) - 1) > settings.max_line_bytes:
            raise TooLarge("each with the other fields, they are over --max-line-bytes; send fewer", "prompt")
        return [b'{"prompt":%b,%b' % (to_json(prompt), shared[1:]) for prompt in prompts]

    @classmethod
    def openapi(cls) -> tuple[Fields, Fields]:
        schema, components = super().openapi()
        one = schema["properties"]["prompt"]["anyOf"][:-1]
        schema["properties"]["prompt"] = {"anyOf": [*one, *({"type": "array", "items": each} for each in one)]}
        return schema, components


class LikelihoodBody(Body):
    """No other service has such a route, so its response is the worker's reply."""

    REQUEST = LikelihoodRequest
    EXAMPLE: ClassVar = {"context": "The capital of France is", "continuations": [" Paris", " Lyon"]}

    def adapt(self, fields: Fields, settings: CoordinatorSettings) -> None:
        adapt_messages(fields.get("messages"), "messages")
