"""What all kinds of request share."""

import functools
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, InstanceOf, field_validator
from pydantic.fields import FieldInfo
from pydantic.json_schema import SkipJsonSchema

from .. import presets
from ..images import Images
from ..size import Expansion
from .options import as_digest, as_given, inexact_patches, option

# Fields of other servers' APIs that would change the answer, each with the values at which it does not.
NotOffered = dict[str, tuple[Any, ...]]


def _whole(value: Any) -> Any:
    """pandas writes 4 as 4.0 in a column that has empty cells. From 2**53 on, a float may have lost digits."""
    return int(value) if type(value) is float and value.is_integer() and abs(value) < 2**53 else value


def as_list(texts: Any) -> Any:
    return [texts] if isinstance(texts, str) else texts


Integer = Annotated[int, BeforeValidator(_whole)]


class Request(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True)

    # Other servers' names for its fields.
    SYNONYMS: ClassVar[dict[str, str]] = {
        "cache_salt": "_cache_salt", "prompt_cache_key": "_cache_salt", "cache_prompt": "_cache",
    }  # fmt: skip
    NOT_OFFERED: ClassVar[NotOffered] = {
        "system": ("",), "image": (), "image_url": (), "image_data": (), "video": (), "videos": ([],), "audio": (),
        "audios": ([],), "chat_template": (), "chat_template_kwargs": ({},), "mm_processor_kwargs": ({},),
        "truncate_prompt_tokens": (), "lora_path": (),
    }  # fmt: skip
    # The fields whose items `--max-questions` counts.
    COUNTED: ClassVar[tuple[str, ...]] = ()
    # The field that may hold a chat, and whether the request may have images.
    CHAT: ClassVar[str] = "messages"
    TAKES_IMAGES: ClassVar[bool] = False

    id: Any = None
    # Taken from the fields `images` and `assets`, and from the parts of a chat.
    images: SkipJsonSchema[InstanceOf[Images] | None] = None
    kind: Any = option("_kind", None, "What to do.", record=None)
    opt: str | list[str] = option("_opt", "best", "A preset's name, or a list of patches.", record=inexact_patches)
    ubatch: Integer | None = option("_ubatch", None, "The most questions in one pass.", record=None, ge=1)
    deadline_ms: float | None = option("_deadline_ms", None, "Give up after this long.", record=None, gt=0)
    cache: bool = option("_cache", True, "If false, share no prefix with other requests.", record=None)
    cache_salt: str | None = option(
        "_cache_salt",
        None,
        "Share cached prefixes only with requests of the same salt.",
        record=None,
        flag="--cache-salt",
        max_length=256,
    )

    @classmethod
    @functools.cache
    def wire_fields(cls) -> dict[str, FieldInfo]:
        """By their names on the wire."""
        return {field.alias or name: field for name, field in cls.model_fields.items() if name != "images"}

    def expansion(self) -> Expansion:
        return Expansion()

    @field_validator("opt", mode="before")
    @classmethod
    def _check_opt(cls, opt: Any) -> Any:
        if not all(isinstance(name, str) for name in (opt if isinstance(opt, list) else [opt])):
            raise ValueError("must be a preset's name or a list of patch names")
        presets.resolve(opt)
        return opt


class PromptedRequest(Request):
    """A request whose prompts a format writes."""

    prompt_order: Literal["state-first", "question-first"] = option(
        "_prompt_order",
        "state-first",
        "In the chat format: state-first (the default) or question-first.",
        record=as_given,
        flag="--prompt-order",
    )
    system: str | None = option(
        "_system",
        None,
        "Text to put before every prompt, such as a rubric or examples.",
        record=as_digest,
        flag="--system-file",
    )
    prior: bool = option(
        "_prior",
        True,
        "In the cloze format: subtract the scores of an empty state (the default).",
        record=as_given,
        flag="--prior",
    )
    read_twice: bool = option(
        "_read_twice",
        True,
        "In the knowline format: read a short prompt twice (the default).",
        record=as_given,
        flag="--read-twice",
    )
    debias: bool = option(
        "_debias",
        False,
        "Also ask each choice and score with its options reversed, and average.",
        record=as_given,
        flag="--debias",
    )
