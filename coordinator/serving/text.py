"""OpenAI's text completion request, as one `generate` for each of its prompts."""

from collections.abc import Iterator
from typing import Any, ClassVar, Self

from pydantic import Field, field_validator

from ...protocol.errors import TooLarge
from ...protocol.logprobs import MOST_ALTERNATIVES
from ...protocol.requests import is_ids
from ..supervision.settings import CoordinatorSettings
from .chat import GenerationRequest


class TextRequest(GenerationRequest):
    NEEDS = "`prompt`"
    EXAMPLE: ClassVar = {"prompt": "The capital of France is", "max_tokens": 1, "echo": True, "logprobs": 1}
    NOT_OFFERED: ClassVar = GenerationRequest.NOT_OFFERED | {
        "suffix": ("",), "add_special_tokens": (True,), "prompt_embeds": (), "images": ([],), "assets": ({},),
    }  # fmt: skip

    prompt: list[str] | list[list[int]] | str | list[int]
    max_tokens: int = Field(default=16, ge=0)
    echo: bool = False
    logprobs: int | None = Field(default=None, ge=0, le=MOST_ALTERNATIVES)

    @field_validator("prompt", mode="plain", json_schema_input_type=list[str] | list[list[int]] | str | list[int])
    @classmethod
    def _as_several(cls, prompt: Any) -> Any:
        if isinstance(prompt, str) or is_ids(prompt):  # The worker's request refuses an empty list.
            return [prompt]
        if isinstance(prompt, list) and (all(isinstance(each, str) for each in prompt) or all(map(is_ids, prompt))):
            return prompt
        raise ValueError("must be a text, a list of token ids, or a list of either")

    def requests(self, settings: CoordinatorSettings) -> Iterator[dict[str, Any]]:
        if len(self.prompt) > (most := min(settings.max_questions, settings.max_queue)):
            raise TooLarge(f"prompt: {len(self.prompt)} is over the limit of {most} (--max-questions, --max-queue)")
        shared = self.request() | {"max_tokens": self.max_tokens, "echo": self.echo, "logprobs": self.logprobs}
        return (shared | {"prompt": prompt} for prompt in self.prompt)

    def for_response(self) -> Self:
        return self.model_copy(update={"prompt": [], "stop": ""})
