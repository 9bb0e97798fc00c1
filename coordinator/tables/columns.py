"""Which of a row's columns are its id, its labels, its options and its state."""

import functools
import json
import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from ...protocol.errors import InvalidRequest, StartupError
from ...protocol.requests import FIELDS, Request

_FIELDS = FIELDS | {name: FIELDS[ours] for name, ours in Request.SYNONYMS.items()}
# The options of a request that a column may set in any table, such as `_debias`.
OPTION_COLUMNS = {name for name, field in _FIELDS.items() if field.alias}
# How R, pandas, Excel and databases spell an empty cell.
MISSING = {"na", "n/a", "#n/a", "<na>", "nan", "null", "\\n"}
# numpy prints a list without commas.
_TAG_BREAK = re.compile(r"[,;|\r\n]|(?<=')\s+(?=')")
_WORD_BREAK = re.compile(r"_|(?<=\w)-(?=\w)")


def folded(name: str) -> str:
    """A name, whatever its letter case, and whether spaces, underscores or hyphens part its words."""
    if "_" in name or "-" in name:
        name = _WORD_BREAK.sub(" ", name)
    return unicodedata.normalize("NFC", " ".join(name.split()).casefold())


def as_option(name: str) -> str:
    """A name as an option would spell it. Unlike `folded`, this keeps a leading underscore."""
    return "_".join(re.split(r"\b[ -]\b", name.strip().lower()))


def listed(names: Iterable[str], most: int = 40) -> str:
    shown = [repr(name[:40]) for name in names]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if shown[most:] else "")


def distinct(header: list[str], where: str) -> list[str]:
    """The same names. Only the empty one may be repeated."""
    if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
        raise StartupError(f"{where} names the column {listed(repeated)} twice; rename one")
    return header


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def _label_names(question: str) -> list[str]:
    """What a question's label column may be called, the most explicit first."""
    return [f"gold.{question}", f"gold_{question}", question]


def tags_in(cell: Any) -> list[Any]:
    """The items of a list, or of a text such as `a, b`, `a|b` or `['a', 'b']`."""
    if isinstance(cell, list):
        return cell
    items = (item.strip(" \t'\"") for item in _TAG_BREAK.split(str(cell).strip().removeprefix("[").removesuffix("]")))
    return [item for item in items if item]


@dataclass
class Roles:
    """The names that give a column its role, besides `id` and the options that any table may set."""

    # The ids of the questions and tags that may have a column of labels.
    labelled: Sequence[str]
    state: Sequence[str]
    placeholders: Sequence[str] = ()
    images: Sequence[str] = ()
    # More fields of the request that a column may set.
    options: Sequence[str] = ()
    # See `Source.guarded`.
    guarded: bool = True

    def __post_init__(self) -> None:
        # From a label column's folded name to its questions, each with its place among all the questions.
        self.labels: dict[str, list[tuple[int, str]]] = {}
        for place, question in enumerate(self.labelled):
            for name in _label_names(question):
                self.labels.setdefault(folded(name), []).append((place, question))
        self.known = {"id", "gold", *self.labels, *map(folded, [*self.state, *self.placeholders, *self.images])}

    def is_label(self, column: str) -> bool:
        """Whether it is named like a label, if only of a question that is not asked this time."""
        return (name := folded(column)) in self.labels or name == "gold" or name.startswith(("gold.", "gold "))

    def has_state(self, names: set[str]) -> bool:
        """Whether --state was given, and these folded names include all that it names."""
        return bool(self.state) and names.issuperset(map(folded, self.state))


class Names:
    """Column names, to be looked up however they are spelled."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names, self.alike = list(names), defaultdict[str, list[str]](list)
        for name in self._names:
            self.alike[folded(name)].append(name)

    def find(self, wanted: str) -> str | None:
        alike = self.alike.get(folded(wanted), [])
        if len(alike) > 1 and wanted not in alike:
            raise InvalidRequest(f"{wanted!r} could be any of the columns {listed(alike)}; rename one")
        return wanted if wanted in alike else next(iter(alike), None)

    def named_by(self, flag: str, wanted: Iterable[str]) -> dict[str, str]:
        """From each name that the flag gives to its column."""
        found = {}
        for each in wanted:
            if (name := self.find(each)) is None:
                raise InvalidRequest(f"there is no column {each!r} ({flag}); the columns are {listed(self._names)}")
            found[each] = name
        return found


class Columns:
    """The role of each column. `state`, `fills`, `options` and `labels` map a name in the request to its column."""

    def __init__(self, names: Sequence[str], roles: Roles, has_images: bool = False) -> None:
        """With `has_images`, the row's `images` or `assets` are those of a request, and no text."""
        every = Names(names)
        self.id, self.state = every.find("id"), every.named_by("--state", roles.state)
        self.fills = every.named_by("--fill", roles.placeholders)
        self.images = list(every.named_by("--image", roles.images).values())
        if label := next(filter(roles.is_label, self.fills.values()), None):
            raise InvalidRequest(
                f"the column {label!r} is named like a label, and a label never fills a question; "
                "if it is not one, rename the column or the question"
            )
        if both := next((name for name in self.images if name in {*self.state.values(), *self.fills.values()}), None):
            raise InvalidRequest(f"the column {both!r} holds images (--image), so it cannot be text too")
        self.options = {option: name for name in names if (option := as_option(name)) in OPTION_COLUMNS}
        self.options |= {x: name for x in roles.options if (name := every.find(x)) and name not in self.state.values()}
        taken = {self.id, *self.options.values(), *self.read}
        free = Names(name for name in names if name not in taken)
        labelled = sorted({each for name in free.alike for each in roles.labels.get(name, ())})
        self.labels = {id: next(filter(None, map(free.find, _label_names(id)))) for _, id in labelled}
        self.gold = free.find("gold")
        taken |= {self.gold, *self.labels.values()}
        rest = [] if roles.state else [name for name in names if name not in taken]
        # Nor may a model read a second column of labels, or those of questions that are not asked this time.
        self._withheld, rest = list(filter(roles.is_label, rest)), [name for name in rest if not roles.is_label(name)]
        is_request = "state" in rest and ("questions" in rest or has_images)
        if is_request or (has_images and list(self.state.values()) == ["state"]):
            # A whole request's images go with its state. Its other fields are the user's own.
            self.options |= {name: name for name in ("images", "assets") if name in names and name not in taken}
            if self.images and "images" in self.options:
                raise InvalidRequest("the row has `images` of its own; leave out --image")
        self.state = self.state or self._default_state(["state"] if is_request else rest, names)
        taken |= {*self.options.values(), *self.read}
        self.unused = [name for name in names if name not in taken]
        # The names of the state's columns, in a spelling that does not depend on the file's.
        self.folded = tuple(map(folded, self.state))
        # As the prompt spells them. It does not name a single column.
        self.keys = tuple(self.state) if len(self.state) > 1 else ()

    def _default_state(self, rest: list[str], names: Sequence[str]) -> dict[str, str]:
        if not (rest or self.images) and self.fills:
            raise InvalidRequest(
                f"no column is left for the state, since the questions take {listed(self.fills.values())}; "
                "take one placeholder out of the questions, or name the state's column with --state"
            )
        if not (rest or self.images):
            raise InvalidRequest(f"{listed(names)} are all ids or labels; name the state's column with --state")
        # The keys reach the prompt, so a header's letter case would otherwise move the answers.
        lower = {name.lower(): name for name in rest}
        return lower if len(lower) == len(rest) else {name: name for name in rest}

    def describe(self) -> str:
        parts = {
            "State": self.state.values(),
            "Images": self.images,
            "In the questions": dict.fromkeys(self.fills.values()),
            "Labels": [*self.labels.values(), *filter(None, [self.gold])],
            "Options": [name for option, name in self.options.items() if option[0] != "_"],
            "Left out, as named like labels": self._withheld,
        }
        return " ".join(f"{part}: {listed(names)}." for part, names in parts.items() if names)

    @property
    def read(self) -> set[str]:
        """The columns that reach a prompt."""
        return {*self.state.values(), *self.fills.values(), *self.images}

    def state_of(self, cells: Mapping[str, Any]) -> Any:
        """One column is the state itself, and several make an object."""
        if len(self.state) == 1:
            (name,) = self.state.values()
            if not is_empty(value := cells[name]):
                return value if isinstance(value, (str, dict, list)) else json.dumps(value)
        elif not all(map(is_empty, (state := {key: cells[name] for key, name in self.state.items()}).values())):
            return state
        if any(cells[name] for name in self.images):
            return ""
        raise InvalidRequest(f"the state is empty: there is nothing in {listed([*self.state.values(), *self.images])}")

    def options_of(self, cells: Mapping[str, Any]) -> dict[str, Any]:
        """Each option in its own type, since a table's `true` and `8` are text. An empty cell sets no option."""
        return {x: _typed(x, cell) for x, name in self.options.items() if (cell := cells[name]) not in ("", None)}

    def gold_of(self, cells: Mapping[str, Any], questions: Sequence[str]) -> Any:
        """The labels as they were written, by question. An empty cell is no label."""
        labels = {id: _as_cell(cell) for id, name in self.labels.items() if not is_empty(cell := cells[name])}
        if self.gold and not is_empty(gold := cells[self.gold]):
            if isinstance(gold, dict):
                labels |= {question: label for question, label in gold.items() if not is_empty(label)}
            elif len(questions) == 1:
                labels[questions[0]] = _as_cell(gold)
            elif not self.labels:
                return gold  # Whoever reads the labels says that it fits no one question.
        return labels or None


def _typed(option: str, cell: Any) -> Any:
    if option == "assets" and isinstance(cell, dict):  # Parquet gives each row the keys of all rows.
        return {name: asset for name, asset in cell.items() if asset is not None}
    try:
        return cell if option in ("images", "assets") else _adapter(option).validate_python(cell)
    except ValidationError:
        return cell  # The worker says what is wrong with it.


@functools.cache
def _adapter(option: str) -> TypeAdapter[Any]:
    return TypeAdapter(_FIELDS[option].rebuild_annotation(), config=ConfigDict(coerce_numbers_to_str=True))


def _as_cell(label: Any) -> Any:
    """A column means the same in every format, so a number in it is the text that CSV would hold."""
    return str(label) if type(label) in (int, float) else label
