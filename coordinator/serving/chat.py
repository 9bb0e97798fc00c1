"""OpenAI's chat request, as the worker's `generate`."""

import sys
from typing import Any, ClassVar, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from ...protocol.errors import InvalidRequest
from ...protocol.images import is_image_part
from ...protocol.logprobs import MOST_ALTERNATIVES
from .translation import Body, Fields


class TextPart(Fields):
    type: Literal["text"]
    text: str


class ImagePart(Fields):
    """OpenAI's has `image_url` with a `url`, which must be a data URL. `protocol/images.py` reads the other forms."""

    model_config = ConfigDict(extra="allow")

    type: Literal["image_url", "image", "input_image"]


class ChatMessage(Fields):
    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart | ImagePart]

    @model_validator(mode="before")
    @classmethod
    def _fill_in_silence(cls, fields: Any) -> Any:
        """An assistant's content may be null or absent, as it is where the assistant refused."""
        if isinstance(fields, dict) and fields.get("role") == "assistant" and fields.get("content") is None:
            return fields | {"content": fields.get("refusal") or "", "refusal": None}
        return fields

    def plain(self) -> dict[str, Any]:
        """The worker's message. Other fields go along, so that the worker warns that the model does not see them."""
        content: Any = self.content
        if not isinstance(content, str):
            texts = [part.text for part in content if isinstance(part, TextPart)]
            content = "\n".join(texts) if len(texts) == len(content) else [part.model_dump() for part in content]
        # Few chat templates know OpenAI's newer name for the system.
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": content} | {name: x for name, x in (self.model_extra or {}).items() if x}


class StreamOptions(Fields):
    include_usage: bool = False


class GenerationRequest(Body):
    """What chat and text completions share."""

    NOT_OFFERED: ClassVar = {
        "n": (1,), "best_of": (1,), "prompt_logprobs": (), "response_format": ({"type": "text"},),
        "structured_outputs": (), "guided_json": (), "guided_regex": (), "guided_choice": (), "guided_grammar": (),
        "logit_bias": ({},), "presence_penalty": (0,), "frequency_penalty": (0,), "repetition_penalty": (1,),
        "stop_token_ids": ([],), "use_beam_search": (False,), "include_stop_str_in_output": (False,),
        "truncate_prompt_tokens": (), "return_tokens_as_token_ids": (False,), "allowed_token_ids": (),
        "bad_words": ([],),
    }  # fmt: skip
    PASSED_ON = ("temperature", "top_k", "min_p", "min_tokens", "ignore_eos", "seed", "_speculate", *Body.PASSED_ON)

    top_p: float = Field(default=1, ge=0, le=1)
    stop: str | list[str] = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    cache_prompt: bool = True

    def request(self) -> dict[str, Any]:
        return {
            "_kind": "generate",
            "_stream": self.stream,
            "_cache": self.cache_prompt,
            # The smallest positive share keeps the likeliest token alone, which is what 0 means.
            "top_p": self.top_p or sys.float_info.min,
            "stop": [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop) if stop],
            "return_token_ids": self.return_token_ids,
        }


class ChatRequest(GenerationRequest):
    NEEDS = "`messages`"
    EXAMPLE: ClassVar = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 16}
    NOT_OFFERED: ClassVar = GenerationRequest.NOT_OFFERED | {
        "echo": (False,), "tools": ([],), "functions": ([],), "tool_choice": ("none", "auto"),
        "function_call": ("none", "auto"), "web_search_options": (), "modalities": (["text"],), "audio": (),
        "add_generation_prompt": (True,), "continue_final_message": (False,), "chat_template": (),
        "chat_template_kwargs": ({}, {"enable_thinking": False}), "documents": ([],),
    }  # fmt: skip

    images: list[str] = Field(default=[], description="They go at the start of the last user's turn.")
    assets: dict[str, Any] = Field(default={}, description="Images by their placeholders in `messages`.")
    messages: list[ChatMessage] = Field(min_length=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    max_tokens: int | None = Field(default=None, ge=1)
    # 0 is taken for false.
    logprobs: bool | Literal[0] = False
    top_logprobs: int = Field(default=0, ge=0, le=MOST_ALTERNATIVES)

    def request(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs: it needs `logprobs` to be true")
        return super().request() | {
            "messages": [message.plain() for message in self.messages],
            "max_tokens": self.max_completion_tokens or self.max_tokens,
            "images": self.images,
            "assets": self.assets,
            "logprobs": self.top_logprobs if self.logprobs else None,
        }

    def for_response(self) -> Self:
        return self.model_copy(update={"messages": [], "images": [], "assets": {}, "stop": ""})

    @classmethod
    def refuse_what_is_not_offered(cls, fields: dict[str, Any]) -> None:
        super().refuse_what_is_not_offered(fields)
        refuse_tools_and_images(fields.get("messages"), takes_images=True)


def refuse_tools_and_images(messages: Any, path: str = "messages", takes_images: bool = False) -> None:
    for number, message in enumerate(messages if isinstance(messages, list) else ()):
        match message:
            case {"role": "tool" | "function"} | {"tool_calls": [_, *_]} | {"function_call": dict()}:
                raise InvalidRequest(f"{path}.{number}: tools are not supported")
            case {"content": list(parts)}:
                for part in parts:
                    if takes_images and is_image_part(part):
                        continue
                    if isinstance(part, dict) and (kind := part.get("type", "text")) != "text":
                        raise InvalidRequest(f"{path}.{number}.content: a part of type {kind!r:.40} is not supported")
