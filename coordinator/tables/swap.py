"""`--swap A,B`: each row is also asked with two columns swapped, which cancels a judge's liking for one position."""

import json
import re
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from ...protocol.answers import choice_confidence, own_confidence
from ...protocol.errors import InvalidRequest
from .columns import Columns, Names, folded, listed
from .questions import Placeholders

# A result's field that says, for each averaged question, whether the two orders gave different answers.
ORDER_DECIDED = "order_decided"

Json = dict[str, Any]


@dataclass(frozen=True)
class Swap:
    columns: tuple[str, str]
    # For each choice between the two columns: from either column's option to the other's.
    mirrors: dict[str, dict[str, str]]

    @classmethod
    def of(cls, text: str, questions: Mapping[str, Any], guarded: bool = True) -> Self:
        """`text` is `A,B` or `A=OPTION,B=OPTION`. Unless `guarded`, every choice with both options is averaged."""
        sides = [[part.strip() for part in side.split("=", 1)] for side in str(text).split(",")]
        columns, options = [side[0] for side in sides], [folded(side[-1]) for side in sides]
        if not (len(sides) == len(set(map(folded, columns))) == len(set(options)) == 2 and all(map(all, sides))):
            raise InvalidRequest(f"--swap takes two different columns with a comma between them, not {text!r}")
        mirrors = {}
        for id, question in questions.items():
            names = {folded(name): name for name in question["criteria"]} if question["type"] == "choice" else {}
            if set(options) <= names.keys():
                first, second = (names[option] for option in options)
                mirrors[id] = {first: second, second: first}
        if not mirrors:
            raise InvalidRequest(
                f"--swap needs a choice with the options {sides[0][-1]!r} and {sides[1][-1]!r}; "
                f"or say which option stands for each column, as in --swap {columns[0]}=A,{columns[1]}=B"
            )
        between = _between(columns, {id: questions[id] for id in mirrors}, mirrors) if guarded else mirrors
        return cls((columns[0], columns[1]), {id: mirrors[id] for id in between})

    def check(self, names: Sequence[str], columns: Columns) -> None:
        for name in Names(names).named_by("--swap", self.columns).values():
            if name not in columns.read:
                raise InvalidRequest(f"--swap: the column {name!r} is in neither the state nor a question; add it")

    def cells(self, cells: Mapping[str, Any]) -> Mapping[str, Any]:
        first, second = Names(cells).named_by("--swap", self.columns).values()
        return ChainMap({first: cells[second], second: cells[first]}, cells)  # pyright: ignore[reportArgumentType]

    def averaged(self, result: Json, other: Json) -> Json:
        """One reply from both. Questions that do not choose between the columns keep the first reply's answers."""
        if failed := next((reply for reply in (result, other) if reply["status"] == "error"), None):
            return failed
        # Duo is null under `single_k` and `single_u`.
        if not (final := next((role for role in ("Duo", "K", "U") if "answers" in (result.get(role) or {})), None)):
            return result
        result[ORDER_DECIDED] = {
            id: result[final]["answers"][id]["choice"] != _mirrored(other[final]["answers"][id], mirror)["choice"]
            for id, mirror in self.mirrors.items()
        }
        for role in filter(other.get, ("K", "U", "Duo")):
            # In a cascade, K may have answered in one order only.
            for id in (id for id in self.mirrors if id in other[role]["answers"]):
                result[role] = result[role] or other[role] | {"answers": {}}
                again = _mirrored(other[role]["answers"][id], self.mirrors[id])
                result[role]["answers"][id] = _mean(result[role]["answers"].get(id, again), again)
        if result.get("escalated") is not None:
            result["escalated"] = list(result["K"]["answers"]) if result["K"] else []
        if warnings := [*result.get("warnings", ()), *other.get("warnings", ())]:
            result["warnings"] = list(dict.fromkeys(warnings))
        result["options"] = result.get("options", {}) | {"--swap": ",".join(self.columns)}
        return result


class Swapped(NamedTuple):
    """A row's request with its two columns swapped."""

    fields: Json
    swap: Swap


def _between(columns: list[str], choices: Mapping[str, Json], mirrors: Mapping[str, Mapping[str, str]]) -> list[str]:
    """Which of the `choices` are between the two columns. Any other choice may have options called A and B too."""
    wanted = set(map(folded, columns))

    def is_filled(id: str) -> bool:
        return wanted <= set(map(folded, Placeholders({id: choices[id]}).names))

    def names_both(id: str) -> bool:
        asked = [choices[id].get("instructions"), choices[id]["criteria"]]
        text = folded(json.dumps(asked, ensure_ascii=False))
        return all(re.search(rf"(?<!\w){re.escape(column)}(?!\w)", text) for column in wanted)

    if found := list(filter(is_filled, choices)) or list(filter(names_both, choices)):
        return found
    if len({json.dumps([choices[id]["criteria"][option] for option in mirrors[id]]) for id in choices}) > 1:
        raise InvalidRequest(
            f"--swap cannot tell which of {listed(choices)} choose between the columns; "
            f"name {columns[0]} and {columns[1]} in the instructions or descriptions of those that do"
        )
    return list(choices)


def _mirrored(answer: Json, mirror: Mapping[str, str]) -> Json:
    """An answer to the swapped row, in terms of the row as it was written."""
    shares = {name: answer["probabilities"][mirror.get(name, name)] for name in answer["probabilities"]}
    return answer | {"probabilities": shares, "choice": mirror.get(answer["choice"], answer["choice"])}


def _mean(first: Json, second: Json) -> Json:
    shares = {name: (share + second["probabilities"][name]) / 2 for name, share in first["probabilities"].items()}
    formulas = (
        own_confidence(list(each["probabilities"].values()), each["confidence"], choice_confidence)
        for each in (first, second)
    )
    confidence = next(filter(None, formulas), choice_confidence)
    mean = first | {"probabilities": shares, "choice": max(shares, key=shares.__getitem__)}
    mean["confidence"] = confidence(list(shares.values()))
    if "decision" in first and (first["choice"] != second["choice"] or second.get("decision") != "accept"):
        mean["decision"] = "review"
    return mean
