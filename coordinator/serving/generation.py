"""OpenAI's requests for chat and text completions, as the worker's `generate`; and `loglikelihood`."""

import sys
from typing import Any, ClassVar

from pydantic import BaseModel, Field, SkipValidation
from pydantic_core import to_json

from ...protocol.errors import InvalidRequest, TooLarge
from ...protocol.logprobs import MOST_ALTERNATIVES
from ...protocol.requests import GenerateRequest, LikelihoodRequest
from ...protocol.requests.generation import is_ids, is_texts_or_ids
from ..supervision.settings import CoordinatorSettings
from .choices import Writer
from .translation import Body, Fields


class StreamOptions(BaseModel, extra="forbid"):
    include_usage: bool | None = None
    # OpenAI's and vLLM's, which change no answer and are ignored.
    include_obfuscation: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerationBody(Body):
    """What chat and text completions share."""

    REQUEST = GenerateRequest
    IS_CHAT: ClassVar[bool] = False

    top_p: float = Field(default=1, ge=0, le=1)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    def adapt(self, fields: Fields, settings: CoordinatorSettings) -> None:
        super().adapt(fields, settings)
        if fields.get("_stream") not in (None, self.stream):
            raise InvalidRequest("over HTTP it is spelt `stream`", "_stream")
        # The smallest positive share keeps the likeliest token alone, which is what 0 means.
        fields.update(_stream=self.stream, top_p=self.top_p or sys.float_info.min)
        if isinstance(stop := fields.get("stop"), str | list):
            fields["stop"] = [each for each in ([stop] if isinstance(stop, str) else stop) if each != ""]

    def writer(self) -> Writer:
        return Writer(self.model, self.IS_CHAT, self.stream)

    def response(self, *lines: bytes) -> bytes:
        return self.writer().whole(lines)


class ChatBody(GenerationBody):
    IS_CHAT = True
    EXAMPLE: ClassVar = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 16}

    max_completion_tokens: int | None = Field(default=None, ge=1, description="It takes the place of `max_tokens`.")
    logprobs: bool = Field(default=False, strict=False)
    top_logprobs: int = Field(default=0, ge=0, le=MOST_ALTERNATIVES)

    def adapt(self, fields: Fields, settings: CoordinatorSettings) -> None:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("it needs `logprobs` to be true", "top_logprobs")
        if fields.get("messages") is None:
            raise InvalidRequest("missing", "messages")
        super().adapt(fields, settings)
        fields["max_tokens"] = self.max_completion_tokens or fields.get("max_tokens")
        fields["logprobs"] = self.top_logprobs if self.logprobs else None


class CompletionsBody(GenerationBody):
    EXAMPLE: ClassVar = {"prompt": "The capital of France is", "max_tokens": 1, "echo": True, "logprobs": 1}

    # pydantic would keep an error for each item and each of these types.
    prompt: SkipValidation[str | list[int] | list[str] | list[list[int]]]

    def adapt(self, fields: Fields, settings: CoordinatorSettings) -> None:
        super().adapt(fields, settings)
        prompts: Any = [self.prompt] if isinstance(self.prompt, str) or is_ids(self.prompt) else self.prompt
        if not is_texts_or_ids(prompts):
            raise InvalidRequest("must be a text, a list of token ids, or a list of either", "prompt")
        settings.check_count(len(prompts), "prompt")
        if all(fields.get(name) is None for name in ("max_tokens", "max_completion_tokens", "max_new_tokens")):
            fields["max_tokens"] = 16
        # Clients of this API apply the chat template themselves.
        if fields.get("_control_tokens") is None:
            fields["_control_tokens"] = True
        # The request is validated once, with a prompt that is refused if any is.
        self.prompt, fields["prompt"] = prompts, [] if [] in prompts else prompts[0]

    def lines(self, fields: Fields, settings: CoordinatorSettings) -> list[bytes]:
        """One for each prompt."""
        shared = to_json(fields, exclude={"prompt"})
        prompts, self.prompt = self.prompt, ""
        if len(shared) * (len(prompts) - 1) > settings.max_line_bytes:
            raise TooLarge("each with the other fields, they are over --max-line-bytes; send fewer", "prompt")
        return [b'{"prompt":%b,%b' % (to_json(prompt), shared[1:]) for prompt in prompts]


class LikelihoodBody(Body):
    """No other service has such a route, so its response is the worker's reply."""

    REQUEST = LikelihoodRequest
    EXAMPLE: ClassVar = {"context": "The capital of France is", "continuations": [" Paris", " Lyon"]}
