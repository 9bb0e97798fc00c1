"""OpenAI's responses to chat and text completions."""

import secrets
import time
from collections.abc import Iterable, Sequence
from typing import Any, Literal, Self

from ...protocol.answers import omitted_if_null
from ...protocol.link.frames import is_partial
from ...protocol.logprobs import Logprobs, bytes_of
from ...protocol.replies import Generated, Partial, Record, Usage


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
        content = (
            spelt[token] | {"logprob": own, "top_logprobs": [spelt[id] | {"logprob": x} for id, x in tops]}
            for token, own, tops in given.rows()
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
        for token, own, tops in given.rows():
            best = dict[str, float]()
            for id, logprob in () if own is None else (*tops, (token, own)):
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


class Writer:
    """Writes one completion's response, or its chunks."""

    def __init__(self, model: str, is_chat: bool, stream: bool) -> None:
        object = "text_completion" if not is_chat else "chat.completion.chunk" if stream else "chat.completion"
        id = f"{'chatcmpl' if is_chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._head: dict[str, Any] = {"id": id, "object": object, "created": int(time.time()), "model": model}
        # Those of the prompts whose last chunk is written.
        self._is_chat, self.usages = is_chat, list[Usage]()

    def write(self, *choices: Alternative, ended: Sequence[Generated] = (), usage: TokenCounts | None = None) -> bytes:
        warnings = list(dict.fromkeys(warning for reply in ended for warning in reply.warnings or ())) or None
        ids = ended[0].prompt_token_ids if ended and self._is_chat else None
        return Completion(**self._head, choices=[*choices], usage=usage, prompt_token_ids=ids, warnings=warnings).line()

    def whole(self, lines: Sequence[bytes]) -> bytes:
        replies = [Generated.model_validate_json(line) for line in lines]
        choices = [self._choice(index, reply, reply) for index, reply in enumerate(replies)]
        return self.write(*choices, ended=replies, usage=TokenCounts.of(*(reply.usage for reply in replies)))

    def chunk(self, index: int, line: bytes) -> bytes:
        if is_partial(line):
            return self.write(self._choice(index, Partial.model_validate_json(line), None))
        self.usages.append((reply := Generated.model_validate_json(line)).usage)
        return self.write(self._choice(index, None, reply), ended=[reply])

    def _choice(self, index: int, part: Generated | Partial | None, end: Generated | None) -> Alternative:
        """With the text of `part`, and the `finish_reason` of `end`."""
        fields: dict[str, Any] = {"index": index, "finish_reason": end and end.finish_reason}
        if part:
            logprobs = part.logprobs and (ChatLogprobs if self._is_chat else TextLogprobs).of(part.logprobs)
            fields |= {"logprobs": logprobs, "token_ids": part.token_ids}
        if not self._is_chat:
            return Alternative(**fields, text=part.text if part else "", prompt_token_ids=end and end.prompt_token_ids)
        if part and end:
            return Alternative(**fields, message=ReplyMessage(role="assistant", content=part.text))
        return Alternative(**fields, delta=ReplyMessage(content=part and part.text))
