"""From `gold` as people type it to the index of an option."""

import functools
import json
import re
import unicodedata
from collections.abc import Mapping
from decimal import Decimal
from difflib import get_close_matches
from typing import Any

from ...protocol.questions import Choice, Noul, Question, json_type
from ..tables.columns import MISSING, folded, is_empty, listed

_YES_NO = dict.fromkeys(["true", "yes", "y", "t", "1"], 0) | dict.fromkeys(["false", "no", "n", "f", "0"], 1)
# A spreadsheet may save 1 as 1.0, 1,0 or 1.00E+00. It does not save it as 1,000.
_NUMBER = re.compile(r"-?[0-9]{1,18}(\.[0-9]{1,18}|,[0-9]{1,2})?(e[+-][0-9]{2})?")
_MOST_LISTED = 8


def labels(gold: Any, questions: Mapping[str, Question]) -> tuple[dict[str, int], list[str]]:
    """The right option of each question that has a label, and what is wrong with the other labels."""
    if is_empty(gold):
        return {}, []
    if not isinstance(gold, dict):
        if len(questions) > 1:
            return {}, [f"gold: must be an object from question ids to labels, not {json_type(gold)}"]
        gold = dict.fromkeys(questions, gold)
    found, faults, names = {}, [], tuple(questions)
    for key, value in gold.items():
        if is_empty(value):
            continue
        if key not in questions:
            if (index := _find(key, names)) is None:
                faults.append(f"gold: {_shown(key)} is no question{_hint(key[:100], names)}")
                continue
            key = names[index]
        try:
            found[key] = _option(value, questions[key])
        except ValueError as error:
            if _typed(_text(value)) not in MISSING:
                faults.append(f"gold.{key}: {_shown(value)} {error}")
    return found, faults


def _option(value: Any, question: Question) -> int:
    text = _text(value)
    if isinstance(question, Noul):
        if (index := _YES_NO.get(_typed(text))) is None:
            raise ValueError("is neither yes nor no; write true or false")
    elif isinstance(question, Choice):
        index = _choice(text, tuple(question.options))
    else:
        index = _level(value, tuple(map(_text, question.criteria)))
    return index


def _choice(text: str, options: tuple[str, ...]) -> int:
    """A number is an option's index from 0, as in a data set's class labels, unless some option's name is a number."""
    index, typed = _find(text, options), _typed(text)
    # A spreadsheet turns a column of yes and no into booleans.
    if index is None and typed in ("true", "false"):
        index = _find("yes" if typed == "true" else "no", options)
    if index is None and _NUMBER.fullmatch(typed) and not any(_NUMBER.fullmatch(_typed(name)) for name in options):
        if not (typed.isdecimal() and (index := int(typed)) < len(options)):
            raise ValueError(
                f"is no option, nor an index from 0 to {len(options) - 1}; "
                "if this file counts from 1, its other labels are misread, so write the options' names"
            )
    elif index is None:
        raise ValueError(f"is no option{_hint(text[:100], options)}")
    return index


def _level(value: Any, levels: tuple[str, ...]) -> int:
    """Indices count only on a scale where none can be taken for another level, as 3 can on one from 1 to 5."""
    indices = tuple(map(str, range(len(levels))))
    counted = all(
        name == index or not _NUMBER.fullmatch(name) for name, index in zip(map(_typed, levels), indices, strict=True)
    )
    if not counted and type(value) in (int, float):
        raise ValueError("could be a level or an index from 0, since levels are numbers; write the level in quotes")
    index = _find(_text(value), levels)
    if index is None and counted:
        index = _find(_text(value), indices)
    if index is None:
        or_index = f", or an index from 0 to {len(levels) - 1}" if counted else ""
        raise ValueError(f"is no level; write one of {listed(levels, _MOST_LISTED)}{or_index}")
    return index


def _find(text: str, names: tuple[str, ...]) -> int | None:
    """The one name that `text` spells, by the strictest reading that finds any."""
    for read, indices in zip(_READINGS, _spellings(names), strict=True):
        if matches := indices.get(read(text)):
            return matches[0] if len(matches) == 1 else None
    return None


@functools.lru_cache(256)
def _spellings(names: tuple[str, ...]) -> list[dict[str, list[int]]]:
    """For each reading, from a spelling to the indices of the names that have it."""
    spellings: list[dict[str, list[int]]] = [{} for _ in _READINGS]
    for read, indices in zip(_READINGS, spellings, strict=True):
        for index, name in enumerate(names):
            indices.setdefault(read(name), []).append(index)
    return spellings


def _typed(text: str) -> str:
    """Text without the differences that keyboards and spreadsheets make."""
    text = unicodedata.normalize("NFKC", text).strip().casefold()
    if _NUMBER.fullmatch(text) and not text.lstrip("-").isdecimal():
        return f"{Decimal(text.replace(',', '.')).normalize():f}"
    return text


_READINGS = (str, _typed, lambda name: folded(_typed(name)))


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 60 else text[:59] + "…"


@functools.lru_cache(2048)
def _hint(text: str, names: tuple[str, ...]) -> str:
    if meant := get_close_matches(text, names, n=1, cutoff=0.75):
        return f"; did you mean {_shown(meant[0])}?"
    return f"; write one of {listed(names, _MOST_LISTED)}"
