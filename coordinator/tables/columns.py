"""Which of a row's columns are its id, its labels, its options and its state."""

import difflib
import functools
import json
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from ...protocol.errors import InvalidRequest
from ...protocol.requests import FIELDS, Request

_FIELDS = FIELDS | {name: FIELDS[ours] for name, ours in Request.SYNONYMS.items()}
# The options of a request that a column may set in any table, such as `_debias`.
_OPTIONS = {name for name, field in _FIELDS.items() if field.alias}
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


def _as_option(name: str) -> str:
    """A name as an option would spell it. Unlike `folded`, this keeps a leading underscore."""
    return "_".join(re.split(r"\b[ -]\b", name.strip().lower()))


def resembled_option(name: str) -> str | None:
    """The option that a column seems to misspell. A word with no underscore, such as `system`, is ordinary data."""
    if (spelt := _as_option(name)) in _OPTIONS or "_" not in spelt:
        return None
    options = [option for option in _OPTIONS if spelt[0] == "_" or "_" in option[1:]]
    return next(iter(difflib.get_close_matches(spelt[:40], options, n=1, cutoff=0.83)), None)


def listed(names: Iterable[str], most: int = 40) -> str:
    shown = [repr(name[:40]) for name in names]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if shown[most:] else "")


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def _label_names(question: str) -> list[str]:
    """What a question's label column may be called, the most explicit first."""
    return [f"gold.{question}", f"gold_{question}", question]


def _tag_ids(questions: Iterable[str]) -> list[str]:
    """Each tag of a `tags` question may have a label column of its own, under its id `QUESTION.TAG`."""
    asked = questions.items() if isinstance(questions, Mapping) else ()
    return [f"{id}.{tag}" for id, question in asked if question["type"] == "tags" for tag in question["criteria"]]


def tags_in(cell: Any) -> list[Any]:
    """The items of a list, or of a text such as `a, b`, `a|b` or `['a', 'b']`."""
    if isinstance(cell, list):
        return cell
    items = (item.strip(" \t'\"") for item in _TAG_BREAK.split(str(cell).strip().removeprefix("[").removesuffix("]")))
    return [item for item in items if item]


class Roles:
    """The names that give a column its role: `id`, those of --state and --image, labels, placeholders and options."""

    def __init__(
        self,
        questions: Iterable[str],
        state: Sequence[str],
        placeholders: Sequence[str] = (),
        images: Sequence[str] = (),
        options: Sequence[str] = (),
        guarded: bool = True,
    ) -> None:
        """`guarded` refuses a file whose header or columns are in doubt. Without it the likelier reading is taken."""
        self.images, self.options, self.guarded = images, options, guarded
        self.state, self._state, self.placeholders = state, set(map(folded, state)), placeholders
        # From a label column's folded name to its questions, each with its place among all the questions.
        self.labels: dict[str, list[tuple[int, str]]] = {}
        for place, question in enumerate([*questions, *_tag_ids(questions)]):
            for name in _label_names(question):
                self.labels.setdefault(folded(name), []).append((place, question))
        self.known = {"id", "gold", *self.labels, *self._state, *map(folded, [*placeholders, *images])}

    def is_label(self, column: str) -> bool:
        """Whether it is named like a label, if only of a question that is not asked this time."""
        return (name := folded(column)) in self.labels or name == "gold" or name.startswith(("gold.", "gold "))

    def has_state(self, names: set[str]) -> bool:
        """Whether --state was given, and these folded names include all that it names."""
        return bool(self._state) and self._state <= names


class _Names:
    """Column names, to be looked up however they are spelled."""

    def __init__(self, names: Iterable[str]) -> None:
        self.alike: dict[str, list[str]] = defaultdict(list)
        for name in names:
            self.alike[folded(name)].append(name)

    def find(self, wanted: str) -> str | None:
        alike = self.alike.get(folded(wanted), [])
        if len(alike) > 1 and wanted not in alike:
            raise InvalidRequest(f"{wanted!r} could be any of the columns {listed(alike)}; rename one")
        return wanted if wanted in alike else next(iter(alike), None)


def find_columns(names: Sequence[str], wanted: Iterable[str], flag: str) -> dict[str, str]:
    """From each name that `flag` gives to its column."""
    every, found = _Names(names), {}
    for each in wanted:
        if (name := every.find(each)) is None:
            raise InvalidRequest(f"there is no column {each!r} ({flag}); the columns are {listed(names)}")
        found[each] = name
    return found


@dataclass(frozen=True)
class Columns:
    id: str | None
    # From a key of the state, a question's id or an option such as `_debias`, to its column.
    state: dict[str, str]
    labels: dict[str, str]
    options: dict[str, str]
    gold: str | None
    # Named like labels, but not read as any.
    withheld: list[str]
    unused: list[str]
    # From a placeholder's name to the column that fills it.
    fills: dict[str, str]
    images: list[str]

    @classmethod
    def of(cls, names: Sequence[str], roles: Roles, has_images: bool = False) -> "Columns":
        """With `has_images`, the row's `images` or `assets` are those of a request, and no text."""
        every, chosen = _Names(names), find_columns(names, roles.state, "--state")
        fills = find_columns(names, roles.placeholders, "--fill")
        if label := next(filter(roles.is_label, fills.values()), None):
            raise InvalidRequest(
                f"the column {label!r} is named like a label, and a label never fills a question; "
                "if it is not one, rename the column or the question"
            )
        id, options = every.find("id"), {x: name for name in names if (x := _as_option(name)) in _OPTIONS}
        options |= {x: name for x in roles.options if (name := every.find(x)) and name not in chosen.values()}
        own_images = {name: name for name in ("images", "assets") if name in names}
        if has_images and list(chosen.values()) == ["state"]:
            options |= own_images
        images = list(find_columns(names, roles.images, "--image").values())
        if both := next((name for name in images if name in {*chosen.values(), *fills.values()}), None):
            raise InvalidRequest(f"the column {both!r} holds images (--image), so it cannot be text too")
        used = {id, *options.values(), *chosen.values(), *fills.values(), *images}
        free, labels = _Names(name for name in names if name not in used), {}
        for _, question in sorted({each for name in free.alike for each in roles.labels.get(name, ())}):
            labels[question] = next(filter(None, map(free.find, _label_names(question))))
        gold, withheld = free.find("gold"), []
        used |= {gold, *labels.values()}
        if not roles.state:
            # Nor may a model read a second column of labels, or those of questions that are not asked this time.
            rest = []
            for name in (name for name in names if name not in used):
                (withheld if roles.is_label(name) else rest).append(name)
            if "state" in rest and ("questions" in rest or has_images):
                # A whole request. Its images go with it. Other fields are the user's own.
                options |= {name: name for name in own_images if name in rest}
                if images and "images" in options:
                    raise InvalidRequest("the row has `images` of its own; leave out --image")
                used |= set(options.values())
                rest = ["state"]
            if not (rest or images) and fills:
                raise InvalidRequest(
                    f"no column is left for the state, since the questions take {listed(fills.values())}; "
                    "take one placeholder out of the questions, or name the state's column with --state"
                )
            if not (rest or images):
                raise InvalidRequest(f"{listed(names)} are all ids or labels; name the state's column with --state")
            # The keys reach the prompt, so a header's letter case would otherwise move the answers.
            chosen = {name.lower(): name for name in rest}
            chosen = chosen if len(chosen) == len(rest) else {name: name for name in rest}
            used |= set(rest)
        unused = [name for name in names if name not in used]
        return cls(id, chosen, labels, options, gold, withheld, unused, fills, images)

    def describe(self) -> str:
        labels = [*self.labels.values(), *filter(None, [self.gold])]
        parts = {
            "State": self.state.values(),
            "Images": self.images,
            "In the questions": dict.fromkeys(self.fills.values()),
            "Labels": labels,
            "Options": [name for option, name in self.options.items() if option[0] != "_"],
            "Left out, as named like labels": self.withheld,
        }
        return " ".join(f"{part}: {listed(names)}." for part, names in parts.items() if names)

    @functools.cached_property
    def keys(self) -> tuple[str, ...]:
        """The names of the state's columns, in a spelling that does not depend on the file's."""
        return tuple(map(folded, self.state))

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
        options = {}
        for option, name in self.options.items():
            if (cell := cells[name]) not in ("", None):
                options[option] = _typed(option, cell)
        return options

    def gold_of(self, cells: Mapping[str, Any], questions: Mapping[str, Any]) -> Any:
        """The labels as they were written, by question. An empty cell is no label."""
        labels = {
            question: _as_cell(cell) for question, name in self.labels.items() if not is_empty(cell := cells[name])
        }
        if self.gold and not is_empty(gold := cells[self.gold]):
            if isinstance(gold, dict):
                labels |= {question: label for question, label in gold.items() if not is_empty(label)}
            elif len(questions) == 1:
                labels |= dict.fromkeys(questions, _as_cell(gold))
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
