"""Requests that continue a text or a chat: `loglikelihood` and `generate`."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    field_validator,
    model_validator,
)

from ..errors import InvalidRequest
from ..logprobs import MOST_ALTERNATIVES
from ..size import Expansion
from .base import Integer, Request, as_list
from .messages import Chat, length_of
from .options import as_given, option


def is_ids(value: Any) -> bool:
    return isinstance(value, list) and set(map(type, value)) <= {int}


def is_texts_or_ids(items: Any) -> bool:
    return isinstance(items, list) and (all(isinstance(each, str) for each in items) or all(map(is_ids, items)))


def _text_or_ids(value: Any) -> Any:
    if not (isinstance(value, str) or (value and is_ids(value))):
        raise ValueError("must be a text, or a list of at least one token id")
    return value


TextOrIds = Annotated[str | list[int], BeforeValidator(_text_or_ids)]
_Stop = Annotated[str, Field(min_length=1, max_length=1024)]


class LikelihoodRequest(Request):
    """The log-probability of each continuation of a text, of token ids or of a chat."""

    COUNTED = ("continuations",)

    kind: Literal["loglikelihood"] = option("_kind", "loglikelihood", "What to do.", record=None)
    context: TextOrIds | None = None
    messages: Chat | None = None
    continuations: list[str] | list[list[int]]

    def expansion(self) -> Expansion:
        context, turns = self.context if isinstance(self.context, str) else "", self.messages or []
        characters = len(context) + length_of(turns) + sum(map(len, self.continuations))
        if spaces := (len(context) - len(context.rstrip())) * len(self.continuations):
            advice = "cut the whitespace at its end, which goes before each continuation"
            return Expansion(characters + spaces, 0, "context", advice)
        return Expansion(characters, len(turns), "continuations")

    @field_validator("continuations", mode="plain", json_schema_input_type=list[str] | list[list[int]])
    @classmethod
    def _check_continuations(cls, items: Any) -> Any:
        if not is_texts_or_ids(items):
            raise ValueError("must be a list of texts, or a list of lists of token ids")
        if not items:
            raise ValueError("missing or empty; loglikelihood needs a list of at least one")
        return items

    @model_validator(mode="after")
    def _check_context(self) -> Self:
        if (self.context is None) == (self.messages is None):
            raise InvalidRequest("loglikelihood needs either `context`, which may be empty, or `messages`", "context")
        return self


class GenerateRequest(Request):
    """K's continuation of a text or of token ids, or its reply to a chat."""

    SYNONYMS: ClassVar = Request.SYNONYMS | {
        "stream": "_stream", "max_completion_tokens": "max_tokens", "max_new_tokens": "max_tokens",
        "stop_sequences": "stop",
    }  # fmt: skip
    NOT_OFFERED: ClassVar = Request.NOT_OFFERED | {
        "n": (1,), "best_of": (1,), "suffix": ("",), "prompt_logprobs": (), "top_logprobs": (0,), "prompt_embeds": (),
        "response_format": ({"type": "text"},), "structured_outputs": (), "guided_json": (), "guided_regex": (),
        "guided_choice": (), "guided_grammar": (), "grammar": (), "json_schema": (), "logit_bias": ({},),
        "presence_penalty": (0,), "frequency_penalty": (0,), "repetition_penalty": (1,), "repeat_penalty": (1,),
        "length_penalty": (1,), "use_beam_search": (False,), "allowed_token_ids": (), "bad_words": ([],),
        "stop_token_ids": ([],), "include_stop_str_in_output": (False,), "return_tokens_as_token_ids": (False,),
        "skip_special_tokens": (True,), "spaces_between_special_tokens": (True,),
        "tools": ([],), "functions": ([],), "tool_choice": ("none", "auto"), "function_call": ("none", "auto"),
        "documents": ([],), "web_search_options": (), "modalities": (["text"],), "moderation": (),
        "reasoning_effort": ("none",), "verbosity": ("medium",), "add_generation_prompt": (True,),
        "continue_final_message": (False,), "chat_template_kwargs": ({}, {"enable_thinking": False}),
        "do_sample": (False,), "num_beams": (1,),
    }  # fmt: skip
    TAKES_IMAGES = True

    kind: Literal["generate"] = option("_kind", "generate", "What to do.", record=None)
    speculate: bool = option("_speculate", True, "If false, no drafter proposes tokens.", record=None)
    stream: bool = option("_stream", False, "Send the text in pieces as it is generated.", record=None)
    control_tokens: bool = option(
        "_control_tokens", False, "Read the control tokens that the text of `prompt` spells.", record=as_given
    )
    prompt: TextOrIds | None = None
    messages: Chat | None = None
    add_special_tokens: bool | None = Field(
        default=None, description="If false, no start token goes before a `prompt`."
    )
    max_tokens: Integer | None = Field(default=None, ge=0)
    min_tokens: Integer = Field(default=0, ge=0)
    ignore_eos: bool = False
    temperature: float = Field(default=0, ge=0)
    top_p: float = Field(default=1, gt=0, le=1)
    top_k: Integer = Field(default=0, ge=-1, description="Both 0 and -1 mean no limit.")
    min_p: float = Field(default=0, ge=0, le=1)
    seed: Integer | None = None
    stop: Annotated[list[_Stop], Field(max_length=64, fail_fast=True), BeforeValidator(as_list)] = Field(default=[])
    return_token_ids: bool = False
    logprobs: Integer | None = Field(default=None, ge=0, le=MOST_ALTERNATIVES)
    echo: bool = False

    def expansion(self) -> Expansion:
        return Expansion(length_of(self.messages or []), len(self.messages or []), "messages")

    @model_validator(mode="after")
    def _check_prompt(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise InvalidRequest("generate needs either `prompt` or `messages`", "prompt")
        if self.messages and self.echo:
            raise InvalidRequest("it repeats a `prompt`, and cannot repeat `messages`", "echo")
        if self.messages and (self.control_tokens or self.add_special_tokens):
            name = "_control_tokens" if self.control_tokens else "add_special_tokens"
            raise InvalidRequest("it applies to a `prompt`; in `messages` the chat template writes those tokens", name)
        if self.max_tokens == 0 and not self.echo:
            raise InvalidRequest("must be at least 1, unless `echo` is true", "max_tokens")
        return self
