"""Sorting a line's fields, so that none which could change the answer is dropped.

A field is read, under its own name or another server's; or it is harmless; or it is refused. Only a plain field of a
JSON line that resembles none of these is the user's own, and is ignored.
"""

import functools
import json
import re
from collections.abc import Mapping
from typing import Any

from ..errors import InvalidRequest
from .base import Request
from .kinds import FIELDS, KINDS, OPTIONS

# A shorter name, such as `cache` or `ubatch`, is one slip away from ordinary words.
_SHORTEST_MISSPELT = 9
_LONGEST_NAME = 40


def read_fields(model: type[Request], fields: Mapping[str, Any], closed: bool) -> dict[str, Any]:
    """The fields that the model reads, under its names. With `closed`, no field is the user's own."""
    known, read = model.wire_fields(), {}
    for given, value in fields.items():
        if (name := model.SYNONYMS.get(given, given)) not in known:
            _check_unread(model, fields, name, closed)
        elif value is not None or name == "state":  # Null stands for a field's default.
            if name in read and read[name] != value:
                raise InvalidRequest(f"it is given twice, under two names for {name}; send one", given)
            read[name] = value
    return read


def _check_unread(model: type[Request], fields: Mapping[str, Any], name: str, closed: bool) -> None:
    """Raises unless the answer is the same without the field."""
    value, meant = fields[name], _meant_field(model, name)
    if name in OPTIONS:
        if value not in (None, FIELDS[name].default):
            kind = fields.get("_kind") or "a request with questions"
            raise InvalidRequest(f"{kind} does not take it; {_takers(name)} do", name)
    elif name.startswith("_"):
        own = ", ".join(each for each in model.wire_fields() if each in OPTIONS)
        advice = f"did you mean {meant}?" if meant else f"those with a leading underscore are {own}"
        raise InvalidRequest(f"unknown field; {advice}", name[:_LONGEST_NAME])
    elif meant and meant == f"_{name}":
        if value not in (None, FIELDS[meant].default):
            raise InvalidRequest(f"the option is spelt {meant}; rename a field that is your own", name)
    elif name in model.NOT_OFFERED:
        if value not in (None, *(harmless := model.NOT_OFFERED[name])):
            advice = f", or send {json.dumps(harmless[0])}" if harmless else ""
            advice = ", or send a list as `images`" if name.startswith("image") and model.TAKES_IMAGES else advice
            raise InvalidRequest(f"not supported; leave it out{advice}", name)
    elif meant and meant != name and fields.get(meant) is None:
        raise InvalidRequest(f"unknown field; did you mean {meant}?", name)
    elif closed and value not in (None, [], {}):
        raise InvalidRequest("unknown field; it might change the answer, so leave it out", name[:_LONGEST_NAME])


def _takers(option: str) -> str:
    return ", ".join(kind for kind, model in KINDS.items() if option in model.wire_fields())


def _meant_field(model: type[Request], name: str) -> str | None:
    """The optional field that a name spells in another case, with other separators, or with one slip."""
    if len(name) > _LONGEST_NAME:
        return None
    exact, near = _spellings(model)
    letters = _letters(name)
    return exact.get(letters) or next(filter(None, map(near.get, _less_one_letter(letters))), None)


@functools.cache
def _spellings(model: type[Request]) -> tuple[dict[str, str], dict[str, str]]:
    """Two words are at most one slip apart if leaving out at most one letter of each makes them equal."""
    names = [name for name, field in model.wire_fields().items() if name != "id" and not field.is_required()]
    exact = {_letters(name): name for name in [*names, *(["images"] if model.TAKES_IMAGES else [])]}
    long = {word: name for word, name in exact.items() if len(word) >= _SHORTEST_MISSPELT}
    return exact, {slip: name for word, name in long.items() for slip in _less_one_letter(word)}


def _letters(name: str) -> str:
    return re.sub(r"[ _-]", "", name.lower())


def _less_one_letter(word: str) -> list[str]:
    return [word, *(word[:place] + word[place + 1 :] for place in range(len(word)))]
