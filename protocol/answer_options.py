"""The options of a request that change a model's probabilities. Replies, saved runs and calibrations record them.

An option says so in its declaration. A record leaves out the options that have their default, so it stays true when a
later release adds an option.
"""

import functools
import json
from collections.abc import Callable, Collection
from typing import Any

from .requests import Request
from .requests.options import option_of

# By name on the wire, such as `{"_debias": true, "_system": "sha256:9f86d081884c7d65"}`.
AnswerOptions = dict[str, Any]


@functools.cache
def _recorded_fields(model: type[Request]) -> list[tuple[str, str, Any, Callable[[Any], Any]]]:
    """Each option's attribute, its name on the wire, its default, and its `record`."""
    return [
        (attribute, field.alias or attribute, field.default, option.record)
        for attribute, field in model.model_fields.items()
        if (option := option_of(field)) and option.record
    ]


def answer_options(request: Request) -> AnswerOptions:
    options = {}
    for attribute, name, default, record in _recorded_fields(type(request)):
        if (value := getattr(request, attribute)) != default and (recorded := record(value)) != record(default):
            options[name] = recorded
    return options


def differences(before: AnswerOptions, now: AnswerOptions, ignoring: Collection[str] = ()) -> str:
    """In words, such as `_debias (the default, now true)`. Empty if there are none."""
    if before == now:
        return ""
    return "; ".join(
        f"{name} ({in_words(before.get(name))}, now {in_words(now.get(name))})"
        for name in sorted(before.keys() | now.keys())
        if name not in ignoring and before.get(name) != now.get(name)
    )


def in_words(value: Any) -> str:
    return "the default" if value is None else value if isinstance(value, str) else json.dumps(value)
