"""From `gold` as people type it to the index of an option."""

import json
import re
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from typing import Any

from ...protocol.questions import Choice, Noul, Question, json_type
from ..files.columns import folded, is_empty, listed

_YES_NO = dict.fromkeys(["true", "yes", "y", "t", "1"], 0) | dict.fromkeys(["false", "no", "n", "f", "0"], 1)
_NUMBER = re.compile(r"-?\d{1,18}(\.\d+)?")
_MOST_LISTED = 8


def labels(gold: Any, questions: Mapping[str, Question]) -> tuple[dict[str, int], list[str]]:
    """The right option of each question that has a label, and what is wrong with the other labels."""
    if is_empty(gold):
        return {}, []
    if not isinstance(gold, dict):
        if len(questions) > 1:
            return {}, [f"gold: must be an object from question ids to labels, not {json_type(gold)}"]
        gold = dict.fromkeys(questions, gold)
    found, faults, names = {}, [], list(questions)
    for key, value in gold.items():
        if is_empty(value):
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
        if (index := _YES_NO.get(_typed(text))) is None:
            raise ValueError("is neither yes nor no; write true or false")
    elif isinstance(question, Choice):
        index = _find(text, question.options)
        # A spreadsheet turns a column of yes and no into booleans.
        if index is None and isinstance(value, bool):
            index = _find("yes" if value else "no", question.options)
        if index is None:
            raise ValueError(f"is no option{_hint(text, question.options)}")
    else:
        index = _level(value, [_text(level) for level in question.criteria])
    return index


def _level(value: Any, levels: list[str]) -> int:
    """Indices count only on a scale where none can be taken for another level, as 3 can on one from 1 to 5."""
    indices = [str(index) for index in range(len(levels))]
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


def _find(text: str, names: list[str]) -> int | None:
    """The one name that `text` spells, by the strictest reading that finds any."""
    readings: tuple[Callable[[str], str], ...] = (str, _typed, lambda name: folded(_typed(name)))
    for read in readings:
        wanted = read(text)
        if matches := [index for index, name in enumerate(names) if read(name) == wanted]:
            return matches[0] if len(matches) == 1 else None
    return None


def _typed(text: str) -> str:
    """A column of integers with a gap in it is saved as 1.0."""
    text = text.strip().casefold()
    return re.sub(r"\.0+$", "", text) if _NUMBER.fullmatch(text) else text


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 60 else text[:59] + "…"


def _hint(text: str, names: list[str]) -> str:
    if meant := get_close_matches(text[:100], names, n=1, cutoff=0.75):
        return f"; did you mean {_shown(meant[0])}?"
    return f"; write one of {listed(names, _MOST_LISTED)}"
