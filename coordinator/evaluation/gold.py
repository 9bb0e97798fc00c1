"""From `gold` as people type it to the index of an option."""

import json
import math
import re
from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from typing import Any

from ...protocol.questions import Choice, Noul, Question, json_type

_YES_NO = dict.fromkeys(["true", "yes", "y", "t", "1"], 0) | dict.fromkeys(["false", "no", "n", "f", "0"], 1)
_NUMBER = re.compile(r"-?\d{1,18}(\.\d+)?")
_MOST_LISTED = 8


def labels(gold: Any, questions: Mapping[str, Question]) -> tuple[dict[str, int], list[str]]:
    """The right option of each question that has a label, and what is wrong with the other labels."""
    if _is_empty(gold):
        return {}, []
    if not isinstance(gold, dict):
        if len(questions) > 1:
            return {}, [f"gold: must be an object from question ids to labels, not {json_type(gold)}"]
        gold = dict.fromkeys(questions, gold)
    found, faults, names = {}, [], list(questions)
    for key, value in gold.items():
        if _is_empty(value):
            continue
        if key not in questions:
            if (index := _find(key, names)) is None:
                faults.append(f"gold: {_shown(key)} is no question{_hint(key, names)}")
                continue
            key = names[index]
        try:
            found[key] = _option(value, questions[key])
        except ValueError as error:
            faults.append(f"gold.{key}: {_shown(value)} {error}")
    return found, faults


def _option(value: Any, question: Question) -> int:
    text = _text(value)
    if isinstance(question, Noul):
        if (index := _YES_NO.get(_folded(text))) is None:
            raise ValueError("is neither yes nor no; write true or false")
    elif isinstance(question, Choice):
        index = _find(text, question.options)
        # A spreadsheet turns a column of yes and no into booleans.
        if index is None and isinstance(value, bool):
            index = _find("yes" if value else "no", question.options)
        if index is None:
            raise ValueError(f"is no option{_hint(text, question.options)}")
    else:
        levels = [_text(level) for level in question.criteria]
        # On a scale of "1" to "5", a cell that says 3 means the level "3". Only a JSON number is an index there.
        typed = isinstance(value, str)
        counted = not typed or not all(_NUMBER.fullmatch(level) for level in levels)
        index = _find(text, levels) if typed or not _NUMBER.fullmatch(text) else None
        if index is None and counted:
            index = _find(text, question.options)
        if index is None:
            indices = f", or an index from 0 to {len(levels) - 1}" if counted else ""
            raise ValueError(f"is no level; write one of {_listed(levels)}{indices}")
    return index


def _find(text: str, names: list[str]) -> int | None:
    """The one name that `text` spells, by the strictest reading that finds any."""
    readings: tuple[Callable[[str], str], ...] = (str, _folded, _spaced)
    for read in readings:
        wanted = read(text)
        if matches := [index for index, name in enumerate(names) if read(name) == wanted]:
            return matches[0] if len(matches) == 1 else None
    return None


def _folded(text: str) -> str:
    """A column of integers with a gap in it is saved as 1.0."""
    text = text.strip().casefold()
    return re.sub(r"\.0+$", "", text) if _NUMBER.fullmatch(text) else text


def _spaced(text: str) -> str:
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", _folded(text).replace("_", " "))


def _is_empty(value: Any) -> bool:
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or (isinstance(value, str) and not value.strip())


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 60 else text[:59] + "…"


def _listed(names: Iterable[str]) -> str:
    shown = [_shown(name) for name in names]
    more = f" and {len(shown) - _MOST_LISTED} more" if len(shown) > _MOST_LISTED else ""
    return ", ".join(shown[:_MOST_LISTED]) + more


def _hint(text: str, names: list[str]) -> str:
    if meant := get_close_matches(text[:100], names, n=1, cutoff=0.75):
        return f"; did you mean {_shown(meant[0])}?"
    return f"; write one of {_listed(names)}"
