"""A request's `messages`, through the chat template."""

from collections.abc import Sequence

from ...patches.layout import Tokens
from ...protocol.errors import InvalidRequest
from ...protocol.images import as_parts
from ...protocol.requests import Message
from ..text.chat_template import REPLY, unshown_warning
from ..text.tokenizer import Tokenizer
from .images import PromptImages


def encode_chat(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    field: str,
    reply: bool = True,
    images: PromptImages | None = None,
) -> tuple[Tokens, list[str]]:
    """Their tokens, with the opening of a `reply`; and warnings."""
    turns = [{"role": message.role, "content": message.content} for message in messages]
    if images and tokenizer.template.takes_parts:
        turns = [turn | {"content": as_parts(turn["content"])} for turn in turns]
    tokenizer.refuse_endless_chat(turns, field)
    try:
        (text,), changed, _ = tokenizer.template.render(turns, may_think=True, variables=REPLY if reply else {})
    except InvalidRequest as error:
        advice = "change the roles or their order" + (", or send a `prompt`" if reply else "")
        raise InvalidRequest(f"{error}; {advice}", field) from None
    tokenizer.refuse_endless(text, field)
    extra = {name: None for message in messages for name, value in (message.model_extra or {}).items() if value}
    warnings = [unshown_warning(field, list(extra))] if extra else []
    if changed is not None:
        warnings.append(f"{field}.{changed}: the model's chat template rewrote this turn's text")
    if images:
        images.check_shown([text])
    return (images or tokenizer).encode(text), warnings
