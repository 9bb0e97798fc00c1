"""A checkpoint's chat template, with a check of what it did to the turns' text.

A template is a program: it may leave out turns and fields that it does not know, and rewrite what it shows. So each
text gets a numbered mark at its end. The marks in the result tell what is left out, however short or common a text
is, and what stands before a mark tells whether the text is unchanged. Then the marks are removed.
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

from ...protocol.errors import InvalidRequest, TooLarge
from .controls import SHIELD, THOUGHT_TAGS, Controls
from .turns import Turn, parts_of, texts_of, user

# A lone surrogate, which no valid request holds. In a turn it stands for text that is put in after the template runs.
SLOT = "\ud801"
# Today, for a template that prints the date. Llama 3's templates use this day when they are given no clock.
TODAY = datetime(2024, 7, 26)
# transformers passes a template no function, so this macro, put before one, stands in for its `strftime_now`.
_CODES = (*"aAbBcdDeFGHIjmMpSTuwxXyYzZ", "-d", "-m")
_FILTERS = "".join(f"|replace('%{code}', '{TODAY.strftime(f'%{code}')}')" for code in _CODES)
_CLOCK = "{% macro strftime_now(format) %}{{ format" + _FILTERS + " }}{% endmacro %}\n"
# A template's variables where the model is to reply.
REPLY = {"add_generation_prompt": True, "enable_thinking": False}
_LOOP_OVER_RANGE = re.compile(r"\{%[-+]?\s*for \w+ in range\(.*?%\}")
_ROLES = ("system", "developer", "user", "assistant", "tool", "query", "document")
_SENTINEL = "\ud802"
_MARKED = re.compile(f"{_SENTINEL}(\\d+){_SENTINEL}")
_UNPRINTABLE = re.compile(f"{_MARKED.pattern}|[\ud800-\udfff]")
# The most turns that a template gets. Some, such as Gemma-4's, loop over all earlier turns for each turn.
_TURNS, _TURNS_IF_QUADRATIC = 2**15, 2**11


class Rendered(NamedTuple):
    # The prompt, with its control tokens as aliases, cut at each SLOT.
    pieces: list[str]
    # The number of the first turn whose text the template has rewritten, beyond whitespace and thoughts.
    changed: int | None
    # The fields beside `content` that the prompt does not show.
    unshown: list[str]


class _Text(NamedTuple):
    """A string of a turn that has a mark, without the whitespace around it."""

    turn: int
    field: str
    text: str
    # The part of the prompt that ends at its mark; None if the prompt lacks the mark.
    span: str | None = None


class Template:
    def __init__(self, stock: Any, spec: dict[str, Any], context: int, signs: bool) -> None:
        """`stock` is transformers' tokenizer, and `spec` its JSON. Without a template, turns become lines of text."""
        source = stock.chat_template or ""
        self._stock, self._source = stock, _CLOCK + source if "strftime_now" in source else source
        # Some templates build a control token around the role, so the source does not spell all that they write.
        written = f"{source}{stock.bos_token}{stock.eos_token}"
        # The steps of a template's loops show whether its time grows with the square of the turns.
        counting, steps = _LOOP_OVER_RANGE.sub(lambda loop: loop[0] + _SENTINEL, self._source), 0
        chat = [{"role": role, "content": "x"} for role in ("user", "assistant") * 32 + ("user",)]
        for sample in (chat[:1], [{"role": "system", "content": "x"}, *chat[:1]], chat):
            with suppress(InvalidRequest):
                written += self._apply(sample)
                steps = self._apply(sample, source=counting).count(_SENTINEL)
        self.controls = Controls(spec, written, signs)
        # A turn takes at least two tokens.
        self._most_turns = min(_TURNS_IF_QUADRATIC if steps > 16 * len(chat) else _TURNS, max(8, context // 2))

    def render(self, turns: Sequence[Turn], may_think: bool = False, variables: Mapping[str, Any] = REPLY) -> Rendered:
        """`turns` and, by default, the opening of a reply. Unless `may_think`, a thought that this opens is closed.

        Raises `InvalidRequest`, without a field's name, if the template refuses the turns or leaves one out.
        """
        last_user = max((number for number, turn in enumerate(turns) if turn["role"] == "user"), default=0)
        turns = [self._as_earlier(turn) if number < last_user else turn for number, turn in enumerate(turns)]
        shielded = [self.controls.shield(turn) for turn in turns]
        for turn in shielded:
            if turn["role"] not in _ROLES:
                turn["role"] = SHIELD + turn["role"]
        texts, pieces = self._trace(shielded, nested=False, variables=variables)
        nested = []
        # Strings inside fields such as `tool_calls` are traced in a run of their own, since a template may parse them.
        if any(isinstance(x, list | dict) and x for turn in turns for name, x in turn.items() if name != "content"):
            with suppress(InvalidRequest):
                nested, _ = self._trace(shielded, nested=True)
        unshown = _unshown(shielded, texts + nested)
        changed = min((text.turn for text in texts if text.field == "content" and _is_changed(text)), default=None)
        # A shield in place of each mark keeps two texts from spelling a control token together.
        prompt = SHIELD.join(pieces)
        if changed is not None:  # A template that edits a text may treat it differently with a mark.
            prompt = self._apply(shielded, variables)
        return Rendered(self.controls.rename(prompt if may_think else _closed(prompt)).split(SLOT), changed, unshown)

    @cached_property
    def takes_parts(self) -> bool:
        """Whether a turn's content may be a list. A fine-tune of a multimodal model may have a template for text."""
        with suppress(InvalidRequest):
            return self.render([{"role": "user", "content": [{"type": "text", "text": "x"}]}]).changed is None
        return False

    def refuse_many(self, turns: Sequence[Turn], field: str) -> None:
        if len(turns) > self._most_turns:
            raise TooLarge(
                f"{len(turns)} turns are over the limit of {self._most_turns}, which the model's chat "
                "template and maximum context length set; join turns, or send fewer",
                field,
            )

    def _apply(self, turns: Sequence[Turn], variables: Mapping[str, Any] = REPLY, source: str | None = None) -> str:
        if not self._source:
            return (self._stock.bos_token or "") + "".join(f"{turn['content']}\n" for turn in turns)
        try:
            options = {"chat_template": source or self._source, "tokenize": False}
            return self._stock.apply_chat_template(turns, **options, **variables)
        except Exception as error:  # A template may refuse turns with any error.
            cause = _UNPRINTABLE.sub("", str(error))[:200]
            raise InvalidRequest(f"the model's chat template refuses the turns: {cause}") from None

    def _trace(
        self, turns: Sequence[Turn], nested: bool, variables: Mapping[str, Any] = REPLY
    ) -> tuple[list[_Text], list[str]]:
        """Runs the template on marked turns. Gives what became of each text, and the prompt cut at the marks."""
        texts: list[_Text] = []
        marked = [_marked(turn, number, texts, nested) for number, turn in enumerate(turns)]
        split = _MARKED.split(self._apply(marked, variables))
        before = dict(zip(map(int, split[1::2]), split[::2], strict=False))
        return [_Text(*text[:3], before.get(mark)) for mark, text in enumerate(texts)], split[::2]

    def _as_earlier(self, turn: Turn) -> Turn:
        """An assistant's turn as the template shows it before a user's: many strip its thought.

        The template gets only shielded turns, in which it cannot find the thought, so it is asked about this one
        apart. What it leaves is then shielded like any text.
        """
        if turn["role"] != "assistant" or not any(map(has_thought, texts_of(turn))):
            return turn
        parts = [part | {"text": self._stripped(part["text"])} for part in parts_of(turn)]
        return turn | {"content": parts or self._stripped(turn["content"])}

    def _stripped(self, text: str) -> str:
        """The text without its thoughts, if the template removes them and nothing else."""
        before, slot, after = self._around_reply
        if not (slot and has_thought(text)):
            return text
        whole = self._apply(_around(text))
        if not (whole.startswith(before) and whole.endswith(after)):
            return text
        left = whole[len(before) : -len(after)]
        return left if _squeezed(_outside_thoughts(text)) == _squeezed(_outside_thoughts(left)) else text

    @cached_property
    def _around_reply(self) -> tuple[str, str, str]:
        return self._apply(_around(SLOT)).partition(SLOT)


def _around(reply: str) -> list[Turn]:
    return [user("x"), {"role": "assistant", "content": reply}, user("x")]


def has_thought(text: str) -> bool:
    return any(0 <= text.find(opening) < text.rfind(closing) for opening, closing in THOUGHT_TAGS.items())


def _outside_thoughts(text: str) -> str:
    for opening, closing in THOUGHT_TAGS.items():
        *closed, rest = text.split(closing)
        text = "".join(piece.partition(opening)[0] for piece in closed) + rest
    return text


def _squeezed(text: str) -> str:
    return "".join(text.split())


def unshown_warning(field: str, names: Sequence[str]) -> list[str]:
    """Empty if there are no such fields."""
    listed = ", ".join(repr(name[:40]) for name in names[:8]) + (" and others" if names[8:] else "")
    warning = f"{field}: the model does not see these fields of a turn: {listed}; put what matters into 'content'"
    return [warning] if names else []


def _marked(turn: Turn, number: int, texts: list[_Text], nested: bool) -> Turn:
    """The turn with a mark after each string that is not blank, which it adds to `texts`.

    The mark comes before trailing whitespace, so a template can still trim. Only with `nested` do the values inside a
    field's lists and objects get marks. Numbers and booleans there become strings, so that they can take one.
    """

    def mark_inner(field: str, key: str, value: Any, in_arguments: bool) -> Any:
        if not in_arguments and _is_bookkeeping(key, value):
            return value
        text = json.dumps(value) if isinstance(value, int | float) else value
        return mark(field, text, in_arguments or key == "arguments")

    def mark(field: str, value: Any, in_arguments: bool = False) -> Any:
        if nested and isinstance(value, list):
            return [mark_inner(field, "", item, in_arguments) for item in value]
        if nested and isinstance(value, dict):
            return {key: mark_inner(field, key, x, in_arguments) for key, x in value.items()}
        if not (isinstance(value, str) and (end := value.rstrip())):
            return value
        texts.append(_Text(number, field, end.lstrip()))
        return f"{end}{_SENTINEL}{len(texts) - 1}{_SENTINEL}{value[len(end) :]}"

    def mark_part(part: dict[str, Any]) -> dict[str, Any]:
        return {key: x if key == "type" else mark("content" if key == "text" else key, x) for key, x in part.items()}

    marked = {key: x if key in ("role", "tool_call_id", "content") else mark(key, x) for key, x in turn.items()}
    if "content" in turn:
        marked["content"] = list(map(mark_part, parts_of(turn))) or mark("content", turn["content"])
    return marked


def _is_bookkeeping(key: str, value: Any) -> bool:
    """Templates compare a tool call's type and id, and need not show them or the call's position."""
    return key in ("type", "id") or (key == "index" and isinstance(value, int | float))


def _unshown(turns: Sequence[Turn], texts: Sequence[_Text]) -> list[str]:
    """The fields that the prompt lacks, in whole or in part. Raises if it lacks a turn's content, or all that it says.

    A field that is a number takes no mark and counts as not shown.
    """
    shown = {(text.turn, text.field) for text in texts if text.span is not None}
    lacking = {(text.turn, text.field) for text in texts if text.span is None}
    unshown: dict[str, None] = {}
    for number, turn in enumerate(turns):
        own = {
            name: None
            for fields in (turn, *parts_of(turn))
            for name, value in fields.items()
            if (number, name) in lacking
            or not ((number, name) in shown or name == "content" or isinstance(value, str) or value in (None, [], {}))
        }
        said = [name for name, value in turn.items() if value and name not in ("role", "name", "tool_call_id")]
        if "content" in own or (said and all(name in own and (number, name) not in shown for name in said)):
            role = turn["role"].replace(SHIELD, "")[:40]
            raise InvalidRequest(f"the model's chat template leaves out turn {number}, whose role is {role!r}")
        unshown |= own
    return [name.replace(SHIELD, "") for name in unshown]


def _is_changed(shown: _Text) -> bool:
    """A text counts as unchanged also as a JSON string, and with other whitespace."""
    if (span := shown.span) is None or span.endswith(text := shown.text):
        return False
    return not (span.endswith(json.dumps(text, ensure_ascii=False)[1:-1]) or _squeezed(span).endswith(_squeezed(text)))


def _closed(prompt: str) -> str:
    """Some templates end by opening a thought, whatever `enable_thinking` is. This closes it as their models do."""
    end = prompt[-64:].rstrip()
    space = prompt[-64:][len(end) :]
    closing = next((closing for opening, closing in THOUGHT_TAGS.items() if end.endswith(opening)), None)
    return f"{prompt}{space}{closing}{space}{space}" if closing else prompt
