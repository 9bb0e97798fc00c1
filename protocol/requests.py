"""A request, and what its reader is told when it is wrong."""

import marshal
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeGuard, get_args

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    InstanceOf,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic.json_schema import SkipJsonSchema
from pydantic_core import ErrorDetails

from . import presets, reax
from .answer_options import Recorded, RecordedAsDigest, RecordedIfInexact, Unrecorded
from .errors import DuoscoreError, InvalidRequest, TooLarge
from .images import Images, gather, has_images, is_assets
from .link import lines
from .logprobs import MOST_ALTERNATIVES
from .questions import Question, json_type
from .settings import Limits, Settings

Kind = Literal[
    "concurrent", "serial", "sequential", "single_k", "single_u", "cascade",
    "explain", "graph_probe", "loglikelihood", "generate", "rerank", "classify", "stats",
]  # fmt: skip
PromptOrder = Literal["state-first", "question-first"]
State = str | dict[str, Any] | list[Any]

GENERATE_OPTIONS = (
    "max_tokens", "min_tokens", "ignore_eos", "temperature", "top_p", "top_k", "min_p", "seed", "stop",
    "return_token_ids", "logprobs", "echo",
)  # fmt: skip
# The fields without an underscore that each kind reads. In a request of another kind they are the user's own.
_QUESTION_FIELDS = {"state", "questions"}
_OWN_FIELDS = {
    "graph_probe": {"tokens"},
    "loglikelihood": {"context", "messages", "continuations"},
    "generate": {"prompt", "messages", *GENERATE_OPTIONS},
    "rerank": {"query", "documents", "instruction", "top_n", "max_tokens_per_doc", "shortlist"},
    "classify": {"input", "messages", "max_tokens_per_doc"},
    "stats": set[str](),
}
# The field whose items `--max-questions` counts, where it is not `questions`.
_COUNTED = {"loglikelihood": "continuations", "rerank": "documents", "classify": "input"}
# A `Validator` remembers this many sets of questions, of up to this size each.
_REPEATED_QUESTIONS, REPEATED_QUESTION_BYTES = 256, 2**16


class Message(BaseModel):
    """Other fields do not reach the model, and get a warning."""

    model_config = ConfigDict(frozen=True, strict=True, extra="allow")

    role: str
    content: str

    @model_validator(mode="after")
    def _refuse_images(self) -> Self:
        if (self.model_extra or {}).get("images"):
            raise ValueError("its images cannot be read here, and an answer without them would be wrong")
        return self


class Request(BaseModel):
    """The fields that steer the worker have a leading underscore on the wire, and a mark from `answer_options`."""

    model_config = ConfigDict(frozen=True, strict=True)

    id: Any = None
    state: State = ""
    questions: dict[str, Question] = Field(default_factory=dict)
    # Taken from the fields `images` and `assets`, and from the parts of a chat.
    images: SkipJsonSchema[InstanceOf[Images] | None] = None
    # None for the worker's default.
    kind: Unrecorded[Kind | None] = Field(default=None, alias="_kind")
    opt: RecordedIfInexact[str | list[str]] = Field(default="best", alias="_opt")
    ubatch: Unrecorded[int | None] = Field(default=None, ge=1, alias="_ubatch")
    deadline_ms: Unrecorded[float | None] = Field(default=None, gt=0, alias="_deadline_ms")
    cache: Unrecorded[bool] = Field(default=True, alias="_cache")
    cache_salt: Unrecorded[str | None] = Field(default=None, max_length=256, alias="_cache_salt")
    prompt_order: Recorded[PromptOrder] = Field(default="state-first", alias="_prompt_order")
    system: RecordedAsDigest[str | None] = Field(default=None, alias="_system")
    read_twice: Recorded[bool] = Field(default=True, alias="_read_twice")
    debias: Recorded[bool] = Field(default=False, alias="_debias")
    prior: Recorded[bool] = Field(default=True, alias="_prior")
    threshold: Unrecorded[float | None] = Field(default=None, ge=0, alias="_threshold")
    # For `graph_probe`.
    tokens: int | None = Field(default=None, ge=1)
    # For `loglikelihood`.
    context: str | list[int] | None = None
    continuations: list[str] | list[list[int]] = Field(default_factory=list)
    # For `generate`.
    prompt: str | list[int] | None = None
    messages: list[Message] | None = Field(default=None, min_length=1, fail_fast=True)
    max_tokens: int | None = Field(default=None, ge=0)
    temperature: float = Field(default=0, ge=0)
    top_p: float = Field(default=1, gt=0, le=1)
    # Both 0 and -1 mean no limit.
    top_k: int = Field(default=0, ge=-1)
    min_p: float = Field(default=0, ge=0, le=1)
    min_tokens: int = Field(default=0, ge=0)
    ignore_eos: bool = False
    seed: int | None = None
    stop: list[Annotated[str, Field(min_length=1, max_length=1024)]] = Field(default_factory=list, max_length=64)
    return_token_ids: bool = False
    logprobs: int | None = Field(default=None, ge=0, le=MOST_ALTERNATIVES)
    echo: bool = False
    speculate: Unrecorded[bool] = Field(default=True, alias="_speculate")
    stream: Unrecorded[bool] = Field(default=False, alias="_stream")
    # For `rerank`. `shortlist` is how many of a drafter's best documents the target scores.
    query: str | None = None
    documents: list[str] = Field(default_factory=list, fail_fast=True)
    instruction: str | None = None
    top_n: int | None = Field(default=None, ge=1)
    max_tokens_per_doc: int | None = Field(default=None, ge=1)
    shortlist: int | None = Field(default=None, ge=1)
    # For `classify`, with `max_tokens_per_doc`. On the wire, `messages` is one chat or a list of chats.
    input: list[str] = Field(default_factory=list, fail_fast=True)
    chats: list[Annotated[list[Message], Field(min_length=1, fail_fast=True)]] = Field(default_factory=list)

    @model_validator(mode="before")
    @classmethod
    def _sort_fields(cls, fields: Any, info: ValidationInfo) -> Any:
        if not isinstance(fields, dict):
            return fields
        if unknown := [name for name in fields if name.startswith("_") and name not in _OPTIONS]:
            raise ValueError(f"{unknown[0]}: unknown field; those with a leading underscore are {', '.join(_OPTIONS)}")
        images = None
        if has_images(fields):
            fields, images = gather(fields, (info.context or {}).get("limits") or Limits())
        read = {"id", *_OPTIONS, *_OWN_FIELDS.get(str(fields.get("_kind")), _QUESTION_FIELDS)}
        # A null option is its default.
        own = {name: x for name, x in fields.items() if name in read and (x is not None or name in _QUESTION_FIELDS)}
        # pandas writes 4 as 4.0 in a column that has empty cells.
        own |= {name: int(x) for name, x in own.items() if name in _INTEGERS and _is_whole_float(x)}
        if (salt := salt_of(fields)) is not None:
            own["_cache_salt"] = salt
        if own.get("_kind") == "classify" and _holds_chats(own):
            own["chats"] = own.pop("messages")
        return own | {"images": images} if images else own

    @property
    def leading_images(self) -> str:
        """The placeholders that go at the start of the user's turn."""
        return self.images.leading if self.images else ""

    @field_validator("stop", "input", mode="before")
    @classmethod
    def _take_one_text(cls, texts: Any) -> Any:
        return [texts] if isinstance(texts, str) else texts

    @field_validator("prompt", "context", mode="before")
    @classmethod
    def _check_text_or_ids(cls, value: Any) -> Any:
        if not (isinstance(value, str) or (value and is_ids(value))):
            raise ValueError("must be a text, or a list of at least one token id")
        return value

    @field_validator("continuations", mode="before")
    @classmethod
    def _check_continuations(cls, items: Any) -> Any:
        if not (isinstance(items, list) and (all(isinstance(x, str) for x in items) or all(map(is_ids, items)))):
            raise ValueError("must be a list of texts, or a list of lists of token ids")
        return items

    @field_validator("state", mode="before")
    @classmethod
    def _check_state(cls, state: Any) -> Any:
        if not isinstance(state, str | dict | list):
            raise ValueError(f"a state is a string, an object or a list, not {json_type(state)}")
        return state

    @field_validator("opt", mode="before")
    @classmethod
    def _check_opt(cls, opt: Any) -> Any:
        if not all(isinstance(name, str) for name in (opt if isinstance(opt, list) else [opt])):
            raise ValueError("must be a preset's name or a list of patch names")
        presets.resolve(opt)
        return opt

    @model_validator(mode="after")
    def _check_there_is_work(self) -> Self:
        if self.kind == "generate" and (self.prompt is None) == (self.messages is None):
            raise ValueError("prompt: generate needs either `prompt` or `messages`")
        if self.echo and self.messages:
            raise ValueError("echo: it repeats a `prompt`, and cannot repeat `messages`")
        if self.max_tokens == 0 and not self.echo:
            raise ValueError("max_tokens: must be at least 1, unless `echo` is true")
        if self.kind == "loglikelihood":
            if (self.context is None) == (self.messages is None):
                raise ValueError("context: loglikelihood needs either `context`, which may be empty, or `messages`")
            if not self.continuations:
                raise ValueError("continuations: missing or empty; loglikelihood needs a list of at least one")
        if self.kind == "rerank" and not (self.query or "").strip():
            raise ValueError("query: missing or empty; rerank needs the text that documents are ranked by")
        if self.kind == "rerank" and not self.documents:
            raise ValueError("documents: missing or empty; rerank needs a list of at least one text")
        if self.kind == "classify" and bool(self.input) == bool(self.messages or self.chats):
            raise ValueError("input: classify needs either `input`, with at least one text, or `messages`")
        if self.max_tokens_per_doc and (self.messages or self.chats):
            raise ValueError("max_tokens_per_doc: it cuts texts, and cannot cut `messages`; shorten the chat")
        if self.kind in ("generate", "loglikelihood", "classify") and (
            self.system or self.prompt_order != "state-first"
        ):
            name = "_system" if self.system else "_prompt_order"
            raise ValueError(f"{name}: only questions about a state take it; for {self.kind}, write it into the text")
        if self.kind not in _OWN_FIELDS:
            if "state" not in self.model_fields_set:
                raise ValueError("state: missing; a request needs `state` and `questions`, in lower case")
            if not self.questions:
                raise ValueError("questions: missing or empty; a request needs at least one, by its id")
        return self


QuestionRequest = Request


def salt_of(fields: Mapping[str, Any]) -> Any:
    """`_cache_salt`, or else a text under vLLM's name for it. Ignoring that name would let tenants share a cache."""
    salt = fields.get("_cache_salt")
    return fields["cache_salt"] if salt is None and isinstance(fields.get("cache_salt"), str) else salt


def unread_fields(fields: Mapping[str, Any]) -> list[str]:
    """The names of a decoded line's fields that are the user's own in a request of any kind."""
    read = {"cache_salt", "assets"} if is_assets(fields.get("assets")) else {"cache_salt"}
    return [name for name in fields if name not in _FIELDS and name not in read]


def is_ids(value: Any) -> bool:
    return isinstance(value, list) and set(map(type, value)) <= {int}


def _is_whole_float(value: Any) -> TypeGuard[float]:
    """From 2**53 on, a float may have lost digits."""
    return type(value) is float and value.is_integer() and abs(value) < 2**53


def _holds_chats(fields: dict[str, Any]) -> bool:
    return isinstance(chats := fields.get("messages"), list) and bool(chats) and isinstance(chats[0], list)


_OPTIONS = dict.fromkeys(field.alias for field in Request.model_fields.values() if field.alias)
_FIELDS = {field.alias or name for name, field in Request.model_fields.items()}
_INTEGERS = {x.alias or name for name, x in Request.model_fields.items() if x.annotation in (int, int | None)}
# The fields whose values `Validator` compares. Of the others it checks only `id` and `state` for each request.
_SHARED = {"questions", "cache_salt", *_OPTIONS}
# What a request is before its line has been read.
BLANK = Request.model_construct()


def validate(fields: dict[str, Any], limits: Limits) -> Request:
    """The request that a decoded line holds."""
    name = _COUNTED.get(str(fields.get("_kind")), "questions")
    name = "messages" if name == "input" and _holds_chats(fields) else name
    if isinstance(asked := fields.get(name), dict | list) and len(asked) > limits.max_questions:
        raise TooLarge(f"{name}: {len(asked)} is over the limit of {limits.max_questions} (--max-questions)")
    lines.check(fields, limits)
    for_reax = isinstance(limits, Settings) and limits.reax
    if isinstance(limits, Settings) and limits.force_opt:
        fields = fields | {"_opt": limits.force_opt}
    if for_reax:
        fields = reax.as_ours(fields, _OPTIONS, get_args(Kind))
    # REAX's worker also takes null, a number or a boolean as a state.
    scalar = for_reax and not isinstance(fields.get("state", ""), str | dict | list)
    context = {"reax": for_reax, "limits": limits}
    try:
        request = Request.model_validate(fields | {"state": ""} if scalar else fields, context=context)
    except ValidationError as error:
        raise InvalidRequest(_describe(error.errors()[0])) from None
    return request.model_copy(update={"state": fields["state"]}) if scalar else request


class Validator:
    """`validate` for a stream of requests. Questions and options that repeat are validated once.

    Such requests then hold the same `Question` objects.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._known: dict[bytes, Request] = {}

    def validate(self, fields: dict[str, Any]) -> Request:
        if has_images(fields):
            return validate(fields, self._limits)
        shared, own = {}, {}
        for name, value in fields.items():
            (shared if name in _SHARED else own)[name] = value
        try:
            # Unlike `==`, this tells 1 from 1.0 and true, and one order of options from another.
            key = marshal.dumps((shared, list(own)), 2)
        except ValueError:  # An object has a key twice, or is nested very deep.
            return validate(fields, self._limits)
        if type(fields) is dict and (known := self._known.get(key)) and isinstance(own["state"], str | dict | list):
            lines.check(own, self._limits)
            return known.model_copy(update={"id": own.get("id"), "state": own["state"]})
        request = validate(fields, self._limits)
        if len(self._known) >= _REPEATED_QUESTIONS:
            self._known = {}
        if request.questions and len(key) <= REPEATED_QUESTION_BYTES:
            self._known[key] = request.model_copy(update={"id": None, "state": ""})
        return request


def echoed_id(fields: dict[str, Any], limits: Limits) -> Any:
    """The id for the reply to a decoded line, valid or not; None if the id itself cannot be written back."""
    try:
        lines.check(fields.get("id"), limits)
    except DuoscoreError:
        return None
    return fields.get("id")


def _describe(error: ErrorDetails) -> str:
    path = [str(part) for part in error["loc"]]
    if path[:1] == ["chats"]:
        path[0] = "messages"
    if path[:1] == ["questions"]:
        del path[2:3]  # pydantic puts the question's type here.
    match error["type"]:
        case "union_tag_invalid" | "union_tag_not_found":
            path.append("type")
            given = error.get("ctx", {}).get("tag")
            cause = "must be 'noul', 'choice' or 'score'" + (f", not {given!r}" if given else "")
        case "dict_type" | "model_attributes_type":
            cause = f"must be an object, not {json_type(error['input'])}"
        case "missing":
            cause = "missing"
        case _:
            cause = error["msg"].removeprefix("Value error, ").replace("Input should", "must")
    return f"{'.'.join(path)}: {cause}" if path else cause
