"""Requests about a list of texts: `rerank`, `classify` and `embed`."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    field_validator,
    model_validator,
)

from ..errors import InvalidRequest
from ..questions import Question
from ..size import Expansion
from .base import Integer, PromptedRequest, Request, as_list
from .generation import is_ids
from .messages import Chat, length_of
from .options import option
from .scoring import QuestionRequest

Texts = Annotated[list[str], Field(fail_fast=True), BeforeValidator(as_list, json_schema_input_type=list[str] | str)]
_CHAT, _CHATS = TypeAdapter(Chat), TypeAdapter(Annotated[list[Chat], Field(fail_fast=True)])


class TextsRequest(Request):
    """A request whose texts may be cut to fit the model."""

    NOT_OFFERED: ClassVar = Request.NOT_OFFERED | {
        "truncation_side": ("right",), "truncation_direction": ("Right", "right"), "truncate": (False,),
    }  # fmt: skip

    max_tokens_per_doc: Integer | None = Field(
        default=None, ge=0, description="Cut each text to this many tokens; 0: do not."
    )
    truncate_prompt_tokens: Integer | None = Field(
        default=None,
        ge=-1,
        description="Cut each text so that its whole prompt has this many tokens; -1: the model's context.",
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
        "rank_fields": (["text"], []), "relevant_spans": (), "max_tokens_per_query": (0,),
        "use_activation": (True,), "raw_scores": (False,), "add_special_tokens": (True,),
    }  # fmt: skip
    COUNTED = ("documents",)

    kind: Literal["rerank"] = option("_kind", "rerank", "What to do.", record=None)
    query: str
    documents: Texts
    instruction: str | None = None
    top_n: Integer | None = Field(default=None, ge=0, description="How many results to return; 0: all.")
    max_chunks_per_doc: Integer | None = Field(
        default=None, ge=1, description="Score only this many chunks of a long document, each as long as fits."
    )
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
