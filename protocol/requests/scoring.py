"""Questions about a state."""

from typing import Any, ClassVar, Literal, Self

from pydantic import (
    Field,
    TypeAdapter,
    ValidationInfo,
    field_validator,
    model_validator,
)

from ..errors import InvalidRequest, TooLarge
from ..questions import Question, json_type
from ..size import Expansion, flattened_length
from ..tags import AnyQuestion, Tags, plain_questions
from .base import Integer, PromptedRequest, Request
from .options import as_given, option

State = str | dict[str, Any] | list[Any]
ScoringKind = Literal["concurrent", "serial", "sequential", "single_k", "single_u", "cascade"]
_QUESTIONS = TypeAdapter(dict[str, AnyQuestion])


class QuestionRequest(PromptedRequest):
    """Questions about a state."""

    NOT_OFFERED: ClassVar = Request.NOT_OFFERED | {"instructions": ("",)}
    COUNTED, CHAT, TAKES_IMAGES = ("questions",), "state", True

    kind: Literal[ScoringKind, "explain"] | None = option(
        "_kind", None, "Which models answer, and how. Default: concurrent, or cascade with a drafter.", record=None
    )
    threshold: float | None = option(
        "_threshold", None, "In a cascade, K answers where U's confidence is below this.", record=None, ge=0
    )
    uncalibrated: bool = option(
        "_uncalibrated", False, "Also give each model's uncalibrated answers, and tags as nouls.", record=None
    )
    chunk_tokens: Integer | None = option(
        "_chunk_tokens",
        None,
        "Split a long text into chunks of this many tokens, and ask each one.",
        record=as_given,
        flag="--chunk-tokens",
        ge=16,
    )
    state: State
    # With a noul for each tag in the place of a `tags` question.
    questions: dict[str, Question] = Field(json_schema_extra={"minProperties": 1})

    @property
    def leading_images(self) -> str:
        """The placeholders that go at the start of the user's turn."""
        return self.images.leading if self.images else ""

    def expansion(self) -> Expansion:
        state, advice = flattened_length(self.state) + len(self.system or ""), "send less text, or nest it less deeply"
        chat = self.state.get("messages") if isinstance(self.state, dict) else self.state
        turns = len(chat) if isinstance(chat, list) and chat and isinstance(chat[0], dict) and "role" in chat[0] else 0
        # `_debias`, d3's header and knowline's second reading each write a question twice.
        asked = 2 * sum(len(name) + question.length for name, question in self.questions.items())
        if self.prompt_order == "question-first":
            advice = "question-first repeats the state, so ask fewer questions at a time"
            return Expansion(state * len(self.questions) * (1 + self.debias) + asked, turns, "_prompt_order", advice)
        return Expansion(state + asked, turns, "state" if state >= asked else "questions", advice)

    @field_validator("state", mode="plain", json_schema_input_type=State)
    @classmethod
    def _check_state(cls, state: Any, info: ValidationInfo) -> Any:
        """REAX's worker also takes null, a number or a boolean."""
        if not (isinstance(state, str | dict | list) or (info.context or {}).get("reax")):
            raise ValueError(f"a state is a string, an object or a list, not {json_type(state)}")
        return state

    @field_validator("questions", mode="plain", json_schema_input_type=dict[str, AnyQuestion])
    @classmethod
    def _as_plain_questions(cls, given: Any, info: ValidationInfo) -> dict[str, Question]:
        if not (questions := _QUESTIONS.validate_python(given, context=info.context)):
            raise ValueError("missing or empty; a request needs at least one, by its id")
        count = sum(len(each.criteria) if isinstance(each, Tags) else 1 for each in questions.values())
        if count > (most := (info.context or {}).get("max_questions", count)):
            raise TooLarge(f"{count} with their tags is over the limit of {most} (--max-questions)", "questions")
        return plain_questions(questions)

    @model_validator(mode="after")
    def _check_there_is_one_text(self) -> Self:
        if self.chunk_tokens and (self.images or not isinstance(self.state, str)):
            what = (
                "has images" if self.images else f"is {json_type(self.state)}; in a table, name one column with --state"
            )
            raise InvalidRequest(f"it splits one text, and this state {what}", "_chunk_tokens")
        return self
