"""Tells the user of `score` when the other prompt order would at least halve the tokens that a model computes.

The worker's `explain` gives the first rows' prompts and their token counts in both orders. Each prefix that prompts
have in common is counted once, as the worker computes it once.
"""

import json
import logging
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from ...protocol.link.frames import error_of
from ...protocol.replies import Explained, PromptView
from ...protocol.requests import salt_of
from ..api.calls import NOT_SCORING, encode
from ..api.methods import Scorer
from ..commands.request_options import RequestOptions
from ..tables import Row

_SAMPLE_ROWS = 16
# The most text that the worker tokenizes for the sample, in each order.
_SAMPLE_BYTES = 2**20


class Prompt(NamedTuple):
    """A row's prompt for one question, and the same prompt with an empty state."""

    full: PromptView
    empty: PromptView
    # Only prompts with the same scope can share a prefix.
    scope: str

    def tokens_after(self, start: int) -> float:
        """From a character on. The state's tokens, and the other tokens, are each spread evenly over their text."""
        full, empty = self.full, self.empty
        state = len(full.text) - len(empty.text)
        state_end = _common(full.text, empty.text) + state
        of_state = min(state, max(0, state_end - start))
        of_rest = len(full.text) - start - of_state
        return (full.tokens - empty.tokens) * of_state / max(1, state) + empty.tokens * of_rest / len(empty.text)


@contextmanager
def hinting(
    duo: Scorer, rows: Iterable[Row], options: RequestOptions, say: Callable[[str], object]
) -> Iterator[Iterator[Row]]:
    """Passes the rows on at once. When the sample has gone by, a thread works out the hint and gives it to `say`."""
    sample: list[Row] = []

    def advise() -> None:
        try:
            if text := hint(duo, sample, options):
                say(text)
        except Exception as error:  # A hint is never worth a failed run.
            logging.getLogger("duoscore").debug("no hint on the prompt order: %r", error)

    thread = threading.Thread(target=advise, name="order-hint", daemon=True)

    def watched() -> Iterator[Row]:
        rest = iter(rows)
        for row in rest:
            sample.append(row)
            yield row
            if len(sample) == _SAMPLE_ROWS:
                break
        thread.start()
        yield from rest

    yield watched()
    if thread.is_alive():
        thread.join()


def hint(duo: Scorer, sample: Sequence[Row], options: RequestOptions) -> str | None:
    models = {"K": duo.ready.k, "U": duo.ready.u} if duo.ready else {}
    role = next((role for role, model in models.items() if model and model.format == "chat"), None)
    if not (role and (requests := list(_requests(sample, options)))):
        return None
    order = options.fields.get("_prompt_order", "state-first")
    (other,) = {"state-first", "question-first"} - {order}
    explained = zip(*(_prompts(duo, role, requests, each) for each in (order, other)), strict=True)
    if not (usable := [pair for pair in explained if all(pair)]):
        return None
    current, changed = zip(*usable, strict=True)
    # In a long file, what the first row computes for all the others hardly counts.
    free = int(len(sample) == _SAMPLE_ROWS and len(usable) > 1)
    now, then = (_tokens_a_row(rows, free) for rows in (current, changed))
    if not 0 < 2 * then <= now:
        return None
    return (
        f"With --prompt-order {other}, {role} would compute about {then:,.0f} tokens a row instead of {now:,.0f}. "
        "That changes the answers, so compare both orders on your labels with `duoscore eval`."
    )


def _requests(sample: Sequence[Row], options: RequestOptions) -> Iterator[dict[str, Any]]:
    """The rows that ask questions, and whose order the flag decides."""
    room = _SAMPLE_BYTES
    for row in sample:
        fields = {} if row.error else json.loads(row.line)
        if (
            isinstance(questions := fields.get("questions"), dict)
            and fields.get("_kind") not in NOT_SCORING
            and fields.get("_prompt_order") == options.fields.get("_prompt_order")
        ):
            # Each question's prompt repeats the rest of the row.
            asked = len(encode(questions))
            if (room := room - asked - len(questions) * max(0, len(row.line) - asked)) < 0:
                return
            kept = "state", "questions", "cache_salt"
            yield {name: x for name, x in fields.items() if name in kept or name.startswith("_")}


def _prompts(duo: Scorer, role: str, requests: Sequence[dict[str, Any]], order: str) -> list[list[Prompt]]:
    """Each request's prompts in this order. A request that the worker refuses has none."""
    explain = {"_kind": "explain", "_prompt_order": order, "_deadline_ms": None}
    pairs = [(encode(each | explain), encode(each | explain | {"state": ""})) for each in requests]
    replies = {line: duo.submit(line) for line in {line for pair in pairs for line in pair}}
    prompts = []
    for number, (request, pair) in enumerate(zip(requests, pairs, strict=True)):
        full, empty = (_views(replies[line].result(), role) for line in pair)
        scope = f"row {number}" if request.get("_cache") is False else f"salt {salt_of(request)}"
        prompts.append([Prompt(full[name], empty[name], scope) for name in full if name in empty])
    return prompts


def _views(reply: bytes, role: str) -> dict[str, PromptView]:
    return {} if error_of(reply) else getattr(Explained.model_validate_json(reply), role).prompts


def _tokens_a_row(rows: Sequence[Sequence[Prompt]], free: int) -> float:
    """The mean over the rows after the first `free`."""
    return (_tokens(rows) - _tokens(rows[:free])) / (len(rows) - free)


def _tokens(rows: Sequence[Sequence[Prompt]]) -> float:
    """In sorted order, a prompt has its longest prefix in common with the one before it."""
    total, last = 0.0, None
    for prompt in sorted((prompt for row in rows for prompt in row), key=lambda each: (each.scope, each.full.text)):
        shared = _common(last.full.text, prompt.full.text) if last and last.scope == prompt.scope else 0
        total += prompt.tokens_after(shared)
        last = prompt
    return total


def _common(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))
