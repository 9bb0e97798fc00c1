"""The three types of question."""

from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from enum import EnumType
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator

from .size import flattened_length

MAX_OPTIONS = 255
MAX_LEVELS = 10
# Of a question's unknown fields, this many are compared with the known ones.
_COMPARED_FIELDS = 32
_FOR_THE_MODEL = ("options", "choices", "levels", "examples", "image", "images", "system", "threshold")

Options = Mapping[str, Any] | Sequence[str] | EnumType


def json_type(value: object) -> str:
    """The JSON type of a value, as an error message names it."""
    names = {dict: "an object", list: "a list", str: "a string", bool: "a boolean", type(None): "null"}
    return names.get(type(value), "a number")


def members_of(options: EnumType) -> dict[str, Any]:
    """An enum's members by their names as options: a member's value if that is a text, and otherwise its name."""
    members: list[Any] = list(options)
    return {each.value if isinstance(each.value, str) else each.name: each for each in members}


class _Question(BaseModel):
    model_config = ConfigDict(frozen=True)

    instructions: Any = None

    @cached_property
    def length(self) -> int:
        """About how many characters it takes in a prompt."""
        return flattened_length([self.instructions, getattr(self, "criteria", None)])

    @model_validator(mode="before")
    @classmethod
    def _refuse_unread_fields(cls, fields: Any, info: ValidationInfo) -> Any:
        """In a JSON line, other fields are the user's own unless they seem meant for the model."""
        if isinstance(fields, dict) and (unknown := fields.keys() - cls.__pydantic_fields__.keys()):
            absent = cls.model_fields.keys() - fields.keys()
            for name in sorted(unknown)[:_COMPARED_FIELDS]:
                if meant := get_close_matches(name[:32].lower(), absent, cutoff=0.8):
                    raise ValueError(f"unknown field {name!r}; did you mean {meant[0]!r}?")
                if "instructions" in absent:
                    raise ValueError(f"unknown field {name!r}; the question itself goes in 'instructions'")
            closed = (info.context or {}).get("closed")
            for name in (name for name in unknown if fields[name] is not None):
                if closed or name.startswith("_") or name in _FOR_THE_MODEL:
                    raise ValueError(f"unknown field {name!r:.80}; a question has only type, instructions and criteria")
        return fields


class Noul(_Question):
    """Yes or no. `criteria` may describe the two sides under the keys `true` and `false`."""

    type: Literal["noul"] = "noul"
    criteria: dict[str, Any] | None = None

    @field_validator("criteria", mode="before")
    @classmethod
    def _check_sides(cls, criteria: Any) -> Any:
        if criteria is None:
            return None
        if not isinstance(criteria, dict):
            raise ValueError(f"a noul takes an object with the keys 'true' and 'false', not {json_type(criteria)}")
        if unknown := criteria.keys() - {"true", "false"}:
            raise ValueError(f"a noul takes only the keys 'true' and 'false', not {min(unknown)!r}")
        return criteria

    @model_validator(mode="after")
    def _check_something_is_asked(self, info: ValidationInfo) -> Self:
        if (info.context or {}).get("reax"):
            return self
        texts = (self.instructions, *self.sides.values())
        if all((text.strip() if isinstance(text, str) else text) in (None, "", [], {}) for text in texts):
            raise ValueError("a noul needs instructions or one description")
        return self

    @property
    def sides(self) -> dict[str, Any]:
        return self.criteria or {}

    @property
    def options(self) -> list[str]:
        return ["true", "false"]


class OptionsQuestion(_Question):
    """`criteria` maps each option's name to its description or to null, or lists the names."""

    criteria: dict[str, Any] = Field(json_schema_extra={"minProperties": 1, "maxProperties": MAX_OPTIONS})

    @field_validator("criteria", mode="before")
    @classmethod
    def _check_options(cls, criteria: Any) -> Any:
        kind = "choice" if issubclass(cls, Choice) else "question of tags"
        if isinstance(criteria, EnumType):
            criteria = list(members_of(criteria))
        if isinstance(criteria, list | tuple) and all(isinstance(name, str) for name in criteria):
            names, criteria = criteria, dict.fromkeys(criteria)
            if len(criteria) < len(names):
                raise ValueError("the list names an option twice")
        if not isinstance(criteria, dict):
            raise ValueError(f"a {kind} needs an object of options or a list of their names, not {json_type(criteria)}")
        if not 1 <= len(criteria) <= MAX_OPTIONS:
            raise ValueError(f"a {kind} needs 1 to {MAX_OPTIONS} options, not {len(criteria)}")
        return criteria

    @property
    def options(self) -> list[str]:
        return list(self.criteria)


class Choice(OptionsQuestion):
    """One of several named options."""

    type: Literal["choice"] = "choice"

    if TYPE_CHECKING:

        def __init__(self, *, criteria: Options, instructions: Any = None, type: str = "choice") -> None: ...


class Score(_Question):
    """A level on a scale. `criteria` describes the levels from lowest to highest."""

    type: Literal["score"] = "score"
    criteria: list[Any] = Field(json_schema_extra={"minItems": 1, "maxItems": MAX_LEVELS})

    @field_validator("criteria", mode="before")
    @classmethod
    def _check_levels(cls, criteria: Any) -> Any:
        if not isinstance(criteria, list):
            raise ValueError(f"a score needs a list of levels, not {json_type(criteria)}")
        if not 1 <= len(criteria) <= MAX_LEVELS:
            raise ValueError(f"a score needs 1 to {MAX_LEVELS} levels, not {len(criteria)}")
        return criteria

    @property
    def options(self) -> list[str]:
        return [str(level) for level in range(len(self.criteria))]


Question = Annotated[Noul | Choice | Score, Field(discriminator="type")]
