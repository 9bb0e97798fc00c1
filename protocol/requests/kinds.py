"""One model for each kind of request."""

from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationInfo,
    field_validator,
    model_validator,
)

from ..errors import InvalidRequest, TooLarge
from ..logprobs import MOST_ALTERNATIVES
from ..questions import Question, json_type
from ..size import Expansion, flattened_length
from ..tags import AnyQuestion, Tags, plain_questions
from .base import Integer, PromptedRequest, Request
from .messages import Chat, length_of
from .options import as_given, option, option_of

State = str | dict[str, Any] | list[Any]
ScoringKind = Literal["concurrent", "serial", "sequential", "single_k", "single_u", "cascade"]


def is_ids(value: Any) -> bool:
    return isinstance(value, list) and set(map(type, value)) <= {int}


def _as_list(texts: Any) -> Any:
    return [texts] if isinstance(texts, str) else texts


def _text_or_ids(value: Any) -> Any:
    if not (isinstance(value, str) or (value and is_ids(value))):
        raise ValueError("must be a text, or a list of at least one token id")
    return value


Texts = Annotated[list[str], Field(fail_fast=True), BeforeValidator(_as_list, json_schema_input_type=list[str] | str)]
TextOrIds = Annotated[str | list[int], BeforeValidator(_text_or_ids)]
_Stop = Annotated[str, Field(min_length=1, max_length=1024)]
_QUESTIONS = TypeAdapter(dict[str, AnyQuestion])
_CHAT, _CHATS = TypeAdapter(Chat), TypeAdapter(Annotated[list[Chat], Field(fail_fast=True)])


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
        "_uncalibrated", False, "Under a calibration, also give each model's answers from before it.", record=None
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
        if not (isinstance(items, list) and (all(isinstance(x, str) for x in items) or all(map(is_ids, items)))):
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
    stop: Annotated[list[_Stop], Field(max_length=64, fail_fast=True), BeforeValidator(_as_list)] = Field(default=[])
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


class TextsRequest(Request):
    """A request whose texts may be cut to fit the model."""

    NOT_OFFERED: ClassVar = Request.NOT_OFFERED | {
        "truncation_side": ("right",), "truncation_direction": ("Right", "right"), "truncate": (False,),
    }  # fmt: skip

    max_tokens_per_doc: Integer | None = Field(
        default=None, ge=0, description="Cut each text to this many tokens; 0: do not."
    )
    truncate_prompt_tokens: Integer | None = Field(
        None, ge=-1, description="Cut each text so that its whole prompt has this many tokens; -1: the model's context."
    )

    @property
    def cuts(self) -> bool:
        return bool(self.max_tokens_per_doc or self.truncate_prompt_tokens)

    def tokens_per_text(self, context: int, around: int) -> int:
        """The most tokens of a text, in a prompt that has `around` others."""
        longest = context if (self.truncate_prompt_tokens or -1) < 0 else min(context, self.truncate_prompt_tokens or 0)
        if longest <= around:
            raise InvalidRequest(f"the prompt has {around} tokens without the text", "truncate_prompt_tokens")
        return min(self.max_tokens_per_doc or context, longest - around)


class RerankRequest(TextsRequest, PromptedRequest):
    """Documents by their relevance to a query."""

    SYNONYMS: ClassVar = Request.SYNONYMS | {"texts": "documents", "instruct": "instruction", "top_k": "top_n"}
    NOT_OFFERED: ClassVar = TextsRequest.NOT_OFFERED | {
        "rank_fields": (["text"], []), "max_chunks_per_doc": (1,), "relevant_spans": (), "max_tokens_per_query": (0,),
        "use_activation": (True,), "raw_scores": (False,), "add_special_tokens": (True,),
    }  # fmt: skip
    COUNTED = ("documents",)

    kind: Literal["rerank"] = option("_kind", "rerank", "What to do.", record=None)
    query: str
    documents: Texts
    instruction: str | None = None
    top_n: Integer | None = Field(default=None, ge=0, description="How many results to return; 0: all.")
    shortlist: Integer | None = Field(
        default=None, ge=1, description="How many of a drafter's best documents K scores."
    )

    def asking(self, question: Question, state: str = "") -> QuestionRequest:
        """The request, with the same options, that asks a model which is no reranker about one document."""
        options = {name: getattr(self, name) for name in PromptedRequest.model_fields.keys() - {"kind"}}
        return QuestionRequest.model_construct(state=state, questions={"relevant": question}, **options)

    @property
    def repeated_characters(self) -> int:
        """What the prompt of each document, or of each chunk, holds of the request."""
        return len(self.query) + len(self.instruction or "") + len(self.system or "")

    def expansion(self) -> Expansion:
        characters = sum(map(len, self.documents)) + self.repeated_characters * len(self.documents)
        return Expansion(characters, 0, "documents", "each one repeats the query, so send fewer at a time")

    @model_validator(mode="after")
    def _check_there_is_work(self) -> Self:
        if not self.query.strip():
            raise InvalidRequest("missing or empty; rerank needs the text that documents are ranked by", "query")
        if not self.documents:
            raise InvalidRequest("missing or empty; rerank needs a list of at least one text", "documents")
        return self


class TextPair(BaseModel):
    """As transformers' pipeline takes a pair, such as a premise and a hypothesis."""

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid")

    text: str
    text_pair: str | None = None


def _as_pairs(given: Any) -> Any:
    given = [given] if isinstance(given, str | dict) else given
    return [{"text": each} if isinstance(each, str) else each for each in given] if isinstance(given, list) else given


_Input = str | TextPair
_Pairs = Annotated[
    list[TextPair], Field(fail_fast=True), BeforeValidator(_as_pairs, json_schema_input_type=list[_Input] | _Input)
]


class ClassifyRequest(TextsRequest):
    """A classifier's labels for texts, pairs of texts or chats."""

    NOT_OFFERED: ClassVar = TextsRequest.NOT_OFFERED | {
        "add_generation_prompt": (False,), "continue_final_message": (False,),
        # vLLM's present and former names for leaving out the softmax. The reply has the logits too.
        "use_activation": (True,), "activation": (True,), "softmax": (True,),
    }  # fmt: skip
    COUNTED = ("input",)

    kind: Literal["classify"] = option("_kind", "classify", "What to do.", record=None)
    input: _Pairs = Field(default=[])
    messages: Chat | list[Chat] | None = Field(default=None, description="One chat, or a list of chats.")
    add_special_tokens: bool | None = Field(
        default=None, description="Always so for `input`, and never for `messages`."
    )

    @property
    def texts(self) -> list[list[str]]:
        """One or two for each of `input`."""
        return [[each.text] if each.text_pair is None else [each.text, each.text_pair] for each in self.input]

    @property
    def chats(self) -> dict[str, Chat]:
        """By their place in the request, which errors name."""
        given: Any = self.messages
        if not given or not isinstance(given[0], list):
            return {"messages": given} if given else {}
        return {f"messages.{number}": chat for number, chat in enumerate(given)}

    def expansion(self) -> Expansion:
        chats = self.chats.values()
        characters = sum(len(text) for texts in self.texts for text in texts) + sum(map(length_of, chats))
        return Expansion(characters, sum(map(len, chats)), "messages" if chats else "input")

    @field_validator("messages", mode="plain", json_schema_input_type=Chat | list[Chat])
    @classmethod
    def _check_chats(cls, given: Any) -> Any:
        return (_CHATS if holds_chats(given) else _CHAT).validate_python(given)

    @model_validator(mode="after")
    def _check_there_is_work(self) -> Self:
        if bool(self.input) == bool(self.messages):
            raise InvalidRequest("classify needs either `input`, with at least one text, or `messages`", "input")
        if self.messages and self.cuts:
            name = "max_tokens_per_doc" if self.max_tokens_per_doc else "truncate_prompt_tokens"
            raise InvalidRequest("it cuts texts, and cannot cut `messages`; shorten the chat", name)
        if self.add_special_tokens not in (None, bool(self.input)):
            cause = "they are always added to `input`, and never to `messages`; leave it out"
            raise InvalidRequest(cause, "add_special_tokens")
        return self


def holds_chats(messages: Any) -> bool:
    return isinstance(messages, list) and bool(messages) and isinstance(messages[0], list)


class EmbedRequest(TextsRequest):
    """A vector for each text."""

    SYNONYMS: ClassVar = Request.SYNONYMS | {"instruction": "prompt"}
    NOT_OFFERED: ClassVar = TextsRequest.NOT_OFFERED | {
        "truncate": (True,), "add_special_tokens": (True,), "messages": (), "normalize": (), "use_activation": (),
        "input_type": (), "task": (), "embed_dtype": ("float32",), "endianness": ("little", "native"),
    }  # fmt: skip
    COUNTED = ("input",)

    kind: Literal["embed"] = option("_kind", "embed", "What to do.", record=None)
    input: Texts
    prompt_name: str | None = Field(default=None, description="One of the model's own prompts, such as `query`.")
    prompt: str | None = Field(default=None, description="A text to put before each, in place of the model's prompt.")
    dimensions: Integer | None = Field(default=None, ge=1, description="Keep only this many of each vector's numbers.")
    encoding_format: Literal["float", "base64"] = Field(default="float", description="base64 is little-endian float32.")

    def expansion(self) -> Expansion:
        return Expansion(sum(map(len, self.input)) + len(self.prompt or "") * len(self.input), 0, "input")

    @field_validator("input", mode="before")
    @classmethod
    def _check_input(cls, given: Any) -> Any:
        if given == []:
            raise ValueError("missing or empty; embed needs at least one text")
        if isinstance(given, list) and (is_ids(given) or is_ids(given[0])):
            raise ValueError("must be texts, not token ids; in LangChain, set check_embedding_ctx_length=False")
        return given

    @model_validator(mode="after")
    def _check_prompt(self) -> Self:
        if self.prompt is not None and self.prompt_name is not None:
            raise InvalidRequest("send either it or `prompt`", "prompt_name")
        return self


class ProbeRequest(Request):
    """The time of one pass, eager and as a CUDA graph."""

    kind: Literal["graph_probe"] = option("_kind", "graph_probe", "What to do.", record=None)
    tokens: Integer | None = Field(default=None, ge=1)


class StatsRequest(Request):
    """The worker's counters."""

    kind: Literal["stats"] = option("_kind", "stats", "What to do.", record=None)


# By `_kind`.
KINDS: dict[str, type[Request]] = {
    **dict.fromkeys([*get_args(ScoringKind), "explain"], QuestionRequest),
    "graph_probe": ProbeRequest,
    "loglikelihood": LikelihoodRequest,
    "generate": GenerateRequest,
    "rerank": RerankRequest,
    "classify": ClassifyRequest,
    "embed": EmbedRequest,
    "stats": StatsRequest,
}
# The fields of all kinds, and the options among them, by their names on the wire.
FIELDS = {name: field for model in (*KINDS.values(), Request) for name, field in model.wire_fields().items()}
OPTIONS = {name: declared for name, field in FIELDS.items() if (declared := option_of(field))}
