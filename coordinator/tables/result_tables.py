"""Results as CSV, TSV or Parquet, with a column for each answer."""

import codecs
import csv
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from pydantic_core import from_json

from ...protocol.cli.outputs import writing
from ...protocol.errors import StartupError, TooLarge
from .swap import ORDER_DECIDED

TABLE_SUFFIXES = (".csv", ".tsv", ".parquet")
VERSION = 1

_MOST_COLUMNS = 16_384  # As in Excel.
_GROUP_CELLS = 200_000
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?")
_TRACE = ("status", "id", "line", "kept", "gold", "state_digest", "question_digests", "warnings")


class _Column(NamedTuple):
    # Columns stand in the order of their groups, and within one as they were first seen.
    group: int
    name: str
    type: type
    question: str = ""


# In place of a question, it tells a kept column from the `line` or `id` of the same name.
_KEPT = "--keep"
_LINE, _ID = _Column(0, "line", int), _Column(0, "id", str)
_WARNINGS, _ERROR = _Column(4, "warnings", str), _Column(5, "error", str)
_LABEL, _RELEVANCE, _RANKING = (
    _Column(1, "label", str),
    _Column(1, "relevance_score", float),
    _Column(3, "ranking", str),
)


class Tabulated(NamedTuple):
    names: list[str]
    types: list[type]
    rows: Iterator[list[Any]]
    # The names that the kept columns got.
    kept: list[str]

    def schema(self) -> Any:
        import pyarrow as pa

        arrow = {int: pa.int64(), float: pa.float64(), str: pa.string(), bool: pa.bool_()}
        return pa.schema([(name, arrow[kind]) for name, kind in zip(self.names, self.types, strict=True)])


def write_table(journal: Path, path: Path) -> None:
    try:
        table = tabulate(lambda: _results(journal))
    except TooLarge:
        cause = f"{path} would have over {_MOST_COLUMNS} columns; {journal} holds it all as JSON lines"
        raise StartupError(cause) from None
    with writing(path) as file:
        if path.suffix.lower() == ".parquet":
            _write_parquet(file, table)
        else:
            _write_csv(file, itertools.chain([table.names], table.rows), "\t" if path.suffix.lower() == ".tsv" else ",")


def tabulate(results: Callable[[], Iterable[dict[str, Any]]]) -> Tabulated:
    """Reads the results twice, since any row may bring a column that those before it lack."""
    seen: dict[_Column, None] = dict.fromkeys([_LINE, _ERROR])
    # The types of the values in each column that is copied from the input.
    held: defaultdict[_Column, set[type]] = defaultdict(set)
    has_rankings = False
    for result in results():
        cells = dict(_cells(result))
        seen |= dict.fromkeys(cells)
        has_rankings |= _RANKING in cells and [rank["index"] for rank in cells[_RANKING]] != [0]
        for column, value in cells.items():
            if not column.group and value is not None:
                held[column].add(str if type(value) is int and abs(value) >= 2**63 else type(value))
        if len(seen) > _MOST_COLUMNS:
            raise TooLarge(f"the results would have over {_MOST_COLUMNS} columns; ask fewer questions at a time")
    if not has_rankings:
        seen.pop(_RANKING, None)  # With one document in each row, its score says all.
    columns = sorted(seen, key=lambda column: column.group)
    types = [_common_type(column, held[column]) for column in columns]

    def rows() -> Iterator[list[Any]]:
        for result in results():
            values = map(dict(_cells(result)).get, columns)
            yield [_text(value) if kind is str else value for value, kind in zip(values, types, strict=True)]

    names = _names(columns)
    kept = [name for name, column in zip(names, columns, strict=True) if not column.group and column.question]
    return Tabulated(names, types, rows(), kept)


def _common_type(column: _Column, held: set[type]) -> type:
    """A copied column keeps its type if all its values have the same. Otherwise it is text."""
    kept = (int,) if column == _ID else (int, float, bool)
    return next((kind for kind in kept if held == {kind}), column.type)


def is_results(names: list[str]) -> bool:
    """Whether these are the columns of `write_table`, even after a spreadsheet has saved them again."""
    present = set(names)
    of_answers = (present & {f"{name}.confidence", f"{name}.decision", f"gold.{name}"} for name in names)
    of_kinds = (name == _RELEVANCE.name or name.startswith(f"{_LABEL.name}.p.") for name in names)
    return names[:1] == [_LINE.name] and names[-1] == _ERROR.name and (any(of_answers) or any(of_kinds))


def _results(journal: Path) -> Iterator[dict[str, Any]]:
    with journal.open("rb") as lines:
        yield from map(from_json, lines)


def _cells(result: dict[str, Any]) -> Iterator[tuple[_Column, Any]]:
    yield _LINE, result["line"]
    if result["id"] is not None:
        yield _ID, result["id"]
    yield from ((_Column(0, name, str, _KEPT), cell) for name, cell in result.get("kept", {}).items())
    if result["status"] == "error":
        yield _ERROR, result["error"]
        return
    # Duo is null under `single_k` and `single_u`.
    model = result.get("Duo") or result.get("K") or result.get("U") or {}
    if answers := model.get("answers"):
        for question, answer in answers.items():
            for suffix, kind, value in _answer_cells(answer):
                yield _Column(1, question + suffix, kind, question), value
            if "escalated" in result:
                yield _Column(1, f"{question}.escalated", bool, question), question in result["escalated"]
            if question in (decided := result.get(ORDER_DECIDED, {})):
                yield _Column(1, f"{question}.{ORDER_DECIDED}", bool, question), decided[question]
    elif "labels" in model:
        yield from _class_cells(model["labels"], model["results"])
    elif "results" in model and "Duo" in result:
        yield _RELEVANCE, model["results"][0]["relevance_score"]
        yield _RANKING, model["results"]
    elif "text" in result:
        yield _Column(3, "text", str), result["text"]
    else:
        yield _Column(3, "reply", str), {name: value for name, value in result.items() if name not in _TRACE}
    if isinstance(gold := result.get("gold"), dict):
        yield from ((_Column(2, f"gold.{question}", str, question), label) for question, label in gold.items())
    elif gold is not None:
        yield _Column(2, "gold", str), gold
    if warnings := result.get("warnings"):
        yield _WARNINGS, " | ".join(warnings)


def _answer_cells(answer: dict[str, Any]) -> Iterator[tuple[str, type, Any]]:
    yield "", str if answer["type"] == "choice" else float, answer[answer["type"]]
    if "decision" in answer:
        if answer["type"] == "noul":
            yield ".answer", str, "yes" if answer["noul"] >= 0.5 else "no"
        yield ".decision", str, answer["decision"]
    if answer["type"] != "noul":
        yield ".confidence", float, answer["confidence"]
        yield from ((f".p.{option}", float, share) for option, share in answer["probabilities"].items())


def _class_cells(labels: list[str], results: list[dict[str, Any]]) -> Iterator[tuple[_Column, Any]]:
    if len(results) > 1:
        yield _Column(3, "classes", str), results
        return
    yield _LABEL, results[0]["label"]
    for place, (label, share) in enumerate(zip(labels, results[0]["probs"], strict=True)):
        # The place keeps two labels of one name in two columns.
        yield _Column(1, f"{_LABEL.name}.p.{label}", float, str(place)), share
    if len(labels) == 1:  # A reward model's reward.
        yield _Column(1, "logit", float), results[0]["logits"][0]


def _names(columns: list[_Column]) -> list[str]:
    """A question may be called `id`, or have two types in one file. The columns that trace a row keep their names."""
    names = {column: column.name for column in (_LINE, _ID, _ERROR)}
    taken = set(names.values())
    # An answer's column has the same name with and without --keep.
    for column in sorted(columns, key=lambda column: not column.group):
        if column not in names:
            numbered = (f"{column.name} ({number})" for number in itertools.count(2))
            names[column] = next(name for name in itertools.chain([column.name], numbered) if name not in taken)
            taken.add(names[column])
    return [names[column] for column in columns]


def _text(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _write_csv(file: IO[bytes], rows: Iterable[list[Any]], separator: str) -> None:
    # Excel needs the byte-order mark to read UTF-8.
    text = codecs.getwriter("utf-8-sig")(file)
    csv.writer(text, delimiter=separator, quoting=csv.QUOTE_NONNUMERIC).writerows(
        list(map(_inert, row)) for row in rows
    )


def _inert(cell: Any) -> Any:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell


def _write_parquet(file: IO[bytes], table: Tabulated) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    schema = table.schema().with_metadata({"duoscore.version": str(VERSION)})
    with pq.ParquetWriter(file, schema) as writer:
        while group := list(itertools.islice(table.rows, _GROUP_CELLS // len(table.names))):
            writer.write_table(pa.table(list(map(list, zip(*group, strict=True))), schema=schema))
