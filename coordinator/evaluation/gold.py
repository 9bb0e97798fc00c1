"""From `gold` as people type it to the index of an option."""

import functools
import itertools
import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping
from decimal import Decimal
from difflib import get_close_matches
from typing import Any

from ...protocol.errors import StartupError
from ...protocol.questions import Choice, Noul, Question, json_type
from ..tables.columns import MISSING, folded, is_empty, listed, tags_in

_YES_NO = dict.fromkeys(["true", "yes", "y", "t", "1"], 0) | dict.fromkeys(["false", "no", "n", "f", "0"], 1)
# A spreadsheet may save 1 as 1.0, 1,0 or 1.00E+00. It does not save it as 1,000.
_NUMBER = re.compile(r"-?[0-9]{1,18}(\.[0-9]{1,18}|,[0-9]{1,2})?(e[+-][0-9]{2})?")
_MOST_LISTED = 8
# In the id of a `tags` question.
_MOST_DOTS = 8


class Numbering:
    """The labels that give an option's position. No single label tells whether a file counts from 0 or from 1."""

    def __init__(self) -> None:
        # By the question's id and type: the positions seen, and whether one was a step past the last option.
        self._seen: defaultdict[tuple[str, str], set[int]] = defaultdict(set)
        self._past_the_end: set[tuple[str, str]] = set()

    def add(self, name: str, question: Question, value: Any) -> None:
        text, names = _text(value), _names(question)
        if (typed := _typed(text)).isdecimal() and len(typed) < 4 and names and _find(text, names) is None:
            if int(typed) == len(names):
                self._past_the_end.add((name, question.type))
            elif int(typed) < len(names) and _counts(question):
                self._seen[name, question.type].add(int(typed))

    def in_doubt(self) -> list[str]:
        """Replies name a score's levels from 0, so a score is in doubt only if a label lies past its last level."""
        unsettled = (key for key, seen in self._seen.items() if 0 not in seen)
        return [name for name, type in unsettled if type == "choice" or (name, type) in self._past_the_end]

    def check(self) -> None:
        if names := self.in_doubt():
            raise StartupError(
                f"the labels of {listed(names, _MOST_LISTED)} are numbers without a 0, so they may count the options "
                "from 0 or from 1; write the options' names, or count from 0 and include a row that is labelled 0"
            )


def labels(
    gold: Any, questions: Mapping[str, Question], numbering: Numbering | None = None
) -> tuple[dict[str, int], list[str]]:
    """The right option of each question that has a label, and what is wrong with the other labels."""
    if is_empty(gold):
        return {}, []
    names = tuple(questions)
    tagged, tags = _tags_questions(tuple(id for id in names if isinstance(questions[id], Noul)))
    if not isinstance(gold, dict):
        common = [id for id, own in zip(tagged, tags, strict=True) if len(own) == len(names)]
        if common and (len(names) > 1 or isinstance(gold, list)):
            gold = {common[-1]: gold}
        elif len(questions) > 1:
            return {}, [f"gold: must be an object from question ids to labels, not {json_type(gold)}"]
        else:
            gold = dict.fromkeys(questions, gold)
    found, faults = {}, []
    for key, value in gold.items():
        if is_empty(value):
            continue
        try:
            if (index := _find(key, names)) is not None:
                key = names[index]
                if numbering:
                    numbering.add(key, questions[key], value)
                found[key] = _option(value, questions[key])
            elif (index := _find(key, tagged)) is not None:
                # A label of a single tag wins over the list.
                found = _tag_labels(value, tagged[index], tags[index]) | found
            else:
                faults.append(f"gold: {_shown(key)} is no question{_hint(key[:100], names + tagged)}")
        except ValueError as error:
            if _typed(_text(value)) not in MISSING:
                faults.append(f"gold.{key}: {_shown(value)} {error}")
    return found, faults


@functools.lru_cache(64)
def _tags_questions(nouls: tuple[str, ...]) -> tuple[tuple[str, ...], list[tuple[str, ...]]]:
    """The ids that may be those of `tags` questions, and the tags of each. Such a question's nouls are `ID.TAG`."""
    tags: defaultdict[str, list[str]] = defaultdict(list)
    for id in nouls:
        for dot in itertools.islice(re.finditer(r"\.", id), _MOST_DOTS):
            tags[id[: dot.start()]].append(id[dot.end() :])
    return tuple(tags), list(map(tuple, tags.values()))


def _tag_labels(value: Any, question: str, tags: tuple[str, ...]) -> dict[str, int]:
    """From the list of the tags that apply to a yes or a no for each tag."""
    applying = set()
    # A tag's name may itself hold a comma, or be `none`.
    whole = isinstance(value, str) and _find(value, tags) is not None
    for item in [value] if whole else [] if _typed(_text(value)) == "none" else tags_in(value):
        if (index := _find(text := _text(item), tags)) is None:
            raise ValueError(f"holds {_shown(item)}, which is no tag{_hint(text[:100], tags)}")
        applying.add(index)
    return {f"{question}.{tag}": int(index not in applying) for index, tag in enumerate(tags)}


def _names(question: Question) -> tuple[str, ...]:
    """How a label spells each option of a choice, or each level of a score."""
    return () if isinstance(question, Noul) else tuple(map(_text, question.criteria))


def _counts(question: Question) -> bool:
    """Whether a number may be a position from 0, as in a data set's class labels."""
    return _are_countable(_names(question), isinstance(question, Choice))


@functools.lru_cache(256)
def _are_countable(names: tuple[str, ...], is_choice: bool) -> bool:
    """Not if a position could be taken for another option's name, as 3 can on a scale from 1 to 5."""
    numbers = {index: typed for index, name in enumerate(names) if _NUMBER.fullmatch(typed := _typed(name))}
    return not numbers if is_choice else all(typed == str(index) for index, typed in numbers.items())


def _option(value: Any, question: Question) -> int:
    text, names = _text(value), _names(question)
    typed, is_choice = _typed(text), isinstance(question, Choice)
    if isinstance(question, Noul):
        if (index := _YES_NO.get(typed)) is None:
            raise ValueError("is neither yes nor no; write true or false")
        return index
    if not is_choice and type(value) in (int, float) and not _counts(question):
        raise ValueError("could be a level or an index from 0, since levels are numbers; write the level in quotes")
    index = _find(text, names)
    # A spreadsheet turns a column of yes and no into booleans.
    if index is None and typed in ("true", "false"):
        index = _find("yes" if typed == "true" else "no", names)
    if index is not None:
        return index
    if _counts(question) and typed.isdecimal() and len(typed) < 4 and int(typed) < len(names):
        return int(typed)
    or_index = f", nor an index from 0 to {len(names) - 1}" if _counts(question) and _NUMBER.fullmatch(typed) else ""
    raise ValueError(f"is no {'option' if is_choice else 'level'}{or_index}{_hint(text[:100], names)}")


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
