"""The turns of a chat."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from ..images import joined


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class ImagePart(BaseModel):
    """OpenAI's has `image_url` with a `url`, which must be a data URL."""

    model_config = ConfigDict(extra="allow")

    type: Literal["image_url", "image", "input_image"]


class Message(BaseModel):
    """Other fields do not reach the model, and get a warning."""

    model_config = ConfigDict(frozen=True, strict=True, extra="allow")

    role: str
    content: str

    @field_validator("content", mode="before", json_schema_input_type=str | list[TextPart | ImagePart])
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        """Images have become parts of text by now."""
        return joined(content) if isinstance(content, list) else content

    @model_validator(mode="after")
    def _refuse_images(self) -> Self:
        if (self.model_extra or {}).get("images"):
            raise ValueError("its images cannot be read here, and an answer without them would be wrong")
        return self


Chat = Annotated[list[Message], Field(min_length=1, fail_fast=True)]


def length_of(messages: Iterable[Message]) -> int:
    return sum(len(message.role) + len(message.content) for message in messages)
