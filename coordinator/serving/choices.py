"""OpenAI's responses to chat and text completions."""

from collections.abc import Iterable
from typing import Literal, Self

from ...protocol.answers import omitted_if_null
from ...protocol.logprobs import Logprobs, bytes_of
from ...protocol.replies import Record, Usage


class TokenCounts(Record):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int

    @classmethod
    def of(cls, *usages: Usage) -> Self:
        read, written = sum(usage.input_tokens for usage in usages), sum(usage.output_tokens for usage in usages)
        return cls(prompt_tokens=read, completion_tokens=written, total_tokens=read + written)


class ReplyMessage(Record):
    role: Literal["assistant"] | None = omitted_if_null()
    content: str | None = omitted_if_null()


class TopLogprob(Record):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(Record):
    # Each is made as it is written, since all of them at once can take gigabytes.
    content: Iterable[TokenLogprob]
    refusal: None = None

    @classmethod
    def of(cls, given: Logprobs) -> Self:
        spelt = {token: {"token": text, "bytes": list(bytes_of(text))} for token, text in given.texts.items()}
        rows = zip(given.token_ids, given.logprobs, given.top_ids, given.top_logprobs, strict=True)
        content = (
            spelt[token]
            | {"logprob": own, "top_logprobs": [spelt[id] | {"logprob": x} for id, x in zip(ids, tops, strict=True)]}
            for token, own, ids, tops in rows
        )
        return cls.model_validate({"content": content})


class TextLogprobs(Record):
    tokens: list[str]
    token_logprobs: list[float | None]
    # The likeliest tokens, and the token itself.
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]

    @classmethod
    def of(cls, given: Logprobs) -> Self:
        texts, by_place = given.texts, []
        for token, own, ids, tops in zip(
            given.token_ids, given.logprobs, given.top_ids, given.top_logprobs, strict=True
        ):
            best = dict[str, float]()
            for id, logprob in () if own is None else (*zip(ids, tops, strict=True), (token, own)):
                best.setdefault(texts[id], logprob)  # Of two ids with one text, the likelier stays.
            by_place.append(best or None)
        tokens = [texts[token] for token in given.token_ids]
        offsets = [given.start + offset for offset in given.offsets]
        return cls(tokens=tokens, token_logprobs=given.logprobs, top_logprobs=by_place, text_offset=offsets)


class Alternative(Record):
    """A chat completion has `message`, its chunks have `delta`, and a text completion has `text`."""

    index: int = 0
    message: ReplyMessage | None = omitted_if_null()
    delta: ReplyMessage | None = omitted_if_null()
    text: str | None = omitted_if_null()
    logprobs: ChatLogprobs | TextLogprobs | None = None
    finish_reason: Literal["stop", "length"] | None = None
    token_ids: list[int] | None = omitted_if_null()
    # Of a text completion. A chat completion has them beside its `choices`.
    prompt_token_ids: list[int] | None = omitted_if_null()


class Completion(Record):
    id: str
    object: Literal["chat.completion", "chat.completion.chunk", "text_completion"]
    created: int
    model: str
    choices: list[Alternative]
    usage: TokenCounts | None = None
    prompt_token_ids: list[int] | None = omitted_if_null()
    warnings: list[str] | None = omitted_if_null()
