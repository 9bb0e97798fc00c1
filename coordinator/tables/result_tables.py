"""Results as CSV, TSV or Parquet, with a column for each answer."""

import codecs
import csv
import itertools
import json
import marshal
import re
from array import array
from base64 import b64decode
from collections.abc import Callable, Iterator
from typing import IO, Any

import orjson
from pydantic import TypeAdapter

from ...protocol.errors import StartupError
from ...protocol.tags import AnyAnswer, evidence
from .swap import ORDER_DECIDED

TABLE_SUFFIXES = (".csv", ".tsv", ".parquet")
VERSION = 1

_MOST_COLUMNS = 16_384  # As in Excel.
# A group of rows is held in memory until it has this many cells, or characters.
_GROUP_CELLS, _GROUP_CHARACTERS = 100_000, 2**23
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?")
_ANY_ANSWER = TypeAdapter[AnyAnswer](AnyAnswer)
_TRACE = ("status", "id", "line", "kept", "gold", "state_digest", "question_digests", "warnings")

# A column's section, name, type and owner, which tells two columns of one name apart. Columns stand in the order of
# their sections, and within one as they were first seen.
_Column = tuple[int, str, type, str]
_COPIED, _ANSWERS, _LABELS, _OTHER, _WARNED, _FAILED = range(6)
_KEPT = "--keep"
_LINE, _ID = (_COPIED, "line", int, ""), (_COPIED, "id", str, "")
_WARNINGS, _ERROR = (_WARNED, "warnings", str, ""), (_FAILED, "error", str, "")
_LABEL, _LOGIT = (_ANSWERS, "label", str, ""), (_ANSWERS, "logit", float, "")
# Its cells are the bytes of float32 numbers.
_EMBEDDING = (_ANSWERS, "embedding", bytes, "")
_RELEVANCE, _RANKING = (_ANSWERS, "relevance_score", float, ""), (_OTHER, "ranking", str, "")


class ResultTable:
    """Any row may bring a column that those before it lack, so the rows wait in `spool` until all are there."""

    def __init__(self, spool: IO[bytes]) -> None:
        self._spool, self._group_bytes = spool, list[int]()
        self._rows: list[dict[_Column, Any]] = []
        self._characters = 0
        # In the order in which they were first seen, each with the types of its values.
        self._columns: dict[_Column, set[type]] = {_LINE: set(), _ERROR: set()}
        self._has_rankings = False
        # The size of the rows that were written to Parquet, before compression.
        self.row_bytes = 0

    def add(self, result: dict[str, Any], request: dict[str, Any] | None = None) -> None:
        """An answer's evidence is quoted from the state of its `request`."""
        cells = dict(_cells(result, request))
        if _RANKING in cells:
            self._has_rankings |= [rank["index"] for rank in cells[_RANKING]] != [0]
        for column, value in cells.items():
            if type(value) in (str, dict, list, bytes):
                if column[2] is str:
                    cells[column] = value = _text(value)
                self._characters += len(value or "")
        self._rows.append(cells)
        if len(self._rows) * len(cells) >= _GROUP_CELLS or self._characters >= _GROUP_CHARACTERS:
            self._end_group()

    def _end_group(self) -> None:
        for column in dict.fromkeys(itertools.chain.from_iterable(self._rows)):
            self._columns.setdefault(column, set())
        if len(self._columns) > _MOST_COLUMNS:
            raise StartupError(f"the table would have over {_MOST_COLUMNS} columns; ask fewer questions at a time")
        group = [[row.get(column) for row in self._rows] for column in self._columns]
        for (column, types), values in zip(self._columns.items(), group, strict=True):
            if column[0] == _COPIED:
                types.update(str if type(value) is int and abs(value) >= 2**63 else type(value) for value in values)
        if self._rows:
            self._group_bytes.append(self._spool.write(marshal.dumps(group)))
        self._rows, self._characters = [], 0

    def _layout(self) -> dict[_Column, tuple[str, type]]:
        """The table's columns in order, with their final names and types."""
        self._end_group()
        # With one document in each row, its score says all.
        columns = [column for column in self._columns if column != _RANKING or self._has_rankings]
        names = _names(columns := sorted(columns, key=lambda column: column[0]))
        return {column: (names[column], _common_type(column, self._columns[column])) for column in columns}

    def _groups(self) -> Iterator[list[list[Any]]]:
        """Each group of rows, as a list of the table's columns."""
        layout = self._layout()
        self._spool.seek(0)
        for size in self._group_bytes:
            held = dict(zip(self._columns, marshal.loads(self._spool.read(size)), strict=False))
            absent = [None] * len(held[_LINE])
            columns = ((held.get(column, absent), kind) for column, (_, kind) in layout.items())
            yield [list(map(_READERS[kind], values)) if kind in _READERS else values for values, kind in columns]

    @property
    def kept(self) -> list[str]:
        """The names that the kept columns got."""
        return [
            name for (section, _, _, owner), (name, _) in self._layout().items() if (section, owner) == (_COPIED, _KEPT)
        ]

    def arrow_groups(self) -> Iterator[Any]:
        import pyarrow as pa

        schema = self._schema()
        return (pa.table(group, schema=schema) for group in self._groups())

    def _schema(self) -> Any:
        import pyarrow as pa

        arrow = {
            int: pa.int64(),
            float: pa.float64(),
            str: pa.string(),
            bool: pa.bool_(),
            bytes: pa.list_(pa.float32()),
        }
        return pa.schema([(name, arrow[kind]) for name, kind in self._layout().values()])

    def write(self, file: IO[bytes], suffix: str, questions: dict[str, Any]) -> None:
        """Parquet also holds the wording of the `questions`."""
        if suffix == ".parquet":
            return self._write_parquet(file, questions)
        header = [name for name, _ in self._layout().values()]
        rows = itertools.chain([header], (row for group in self._groups() for row in zip(*group, strict=True)))
        # Excel needs the byte-order mark to read UTF-8.
        text, separator = codecs.getwriter("utf-8-sig")(file), "\t" if suffix == ".tsv" else ","
        return csv.writer(text, delimiter=separator, quoting=csv.QUOTE_NONNUMERIC).writerows(
            list(map(_inert, row)) for row in rows
        )

    def _write_parquet(self, file: IO[bytes], questions: dict[str, Any]) -> None:
        import pyarrow.parquet as pq

        metadata = {"duoscore.version": str(VERSION), "duoscore.questions": json.dumps(questions)}
        with pq.ParquetWriter(file, self._schema().with_metadata(metadata)) as writer:
            for group in self.arrow_groups():
                writer.write_table(group)
                self.row_bytes += group.nbytes


def _common_type(column: _Column, held: set[type]) -> type:
    """A copied column keeps its type if all its values have the same. Otherwise it is text."""
    kept = (int,) if column == _ID else (int, float, bool)
    return next((kind for kind in kept if held - {type(None)} == {kind}), column[2])


def is_results(names: list[str]) -> bool:
    """Whether these are the columns of a `ResultTable`, even after a spreadsheet has saved them again."""
    present = set(names)
    of_answers = (present & {f"{name}.confidence", f"{name}.decision", f"gold.{name}"} for name in names)
    of_kinds = (name in ("relevance_score", "embedding") or name.startswith(("label.p.", "value.")) for name in names)
    return names[:1] == ["line"] and names[-1] == "error" and (any(of_answers) or any(of_kinds))


def _cells(result: dict[str, Any], request: dict[str, Any] | None) -> Iterator[tuple[_Column, Any]]:
    yield _LINE, result["line"]
    if result["id"] is not None:
        yield _ID, result["id"]
    if "kept" in result:
        yield from (((_COPIED, name, str, _KEPT), cell) for name, cell in result["kept"].items())
    if result["status"] == "error":
        yield _ERROR, result["error"]
        return
    # Duo is null under `single_k` and `single_u`.
    model = result.get("Duo") or result.get("K") or result.get("U") or {}
    if answers := model.get("answers"):
        for question, answer in answers.items():
            for suffix, kind, value in _answer_cells(answer):
                yield (_ANSWERS, question + suffix, kind, question), value
            if "chunks" in answer and request and (span := evidence(_ANY_ANSWER.validate_python(answer))):
                yield (_ANSWERS, f"{question}.evidence", str, question), request["state"][slice(*span)]
                yield (_ANSWERS, f"{question}.evidence.start", int, question), span[0]
            if "escalated" in result:
                yield (_ANSWERS, f"{question}.escalated", bool, question), question in result["escalated"]
            if question in (decided := result.get(ORDER_DECIDED, {})):
                yield (_ANSWERS, f"{question}.{ORDER_DECIDED}", bool, question), decided[question]
    elif "labels" in model:
        yield from _class_cells(model["labels"], model["results"], "regression" in model)
    elif len(results := model.get("results", ())) == 1 and "embedding" in results[0]:
        vector = results[0]["embedding"]
        yield _EMBEDDING, b64decode(vector) if isinstance(vector, str) else array("f", vector).tobytes()
    elif "results" in model and "Duo" in result:
        yield _RELEVANCE, model["results"][0]["relevance_score"]
        if "logit" in model["results"][0]:
            yield _LOGIT, model["results"][0]["logit"]
        yield _RANKING, model["results"]
    elif "text" in result:
        yield (_OTHER, "text", str, ""), result["text"]
    else:
        yield (_OTHER, "reply", str, ""), {name: value for name, value in result.items() if name not in _TRACE}
    if isinstance(gold := result.get("gold"), dict):
        yield from (((_LABELS, f"gold.{question}", str, question), label) for question, label in gold.items())
    elif gold is not None:
        yield (_LABELS, "gold", str, ""), gold
    if warnings := result.get("warnings"):
        yield _WARNINGS, " | ".join(warnings)


def _answer_cells(answer: dict[str, Any]) -> Iterator[tuple[str, type, Any]]:
    yield "", str if answer["type"] in ("choice", "tags") else float, answer[answer["type"]]
    if "decision" in answer:
        if answer["type"] == "noul":
            yield ".answer", str, "yes" if answer["noul"] >= 0.5 else "no"
        yield ".decision", str, answer["decision"]
    if "confidence" in answer:
        yield ".confidence", float, answer["confidence"]
    if "probabilities" in answer:
        yield from ((f".p.{option}", float, share) for option, share in answer["probabilities"].items())


def _class_cells(labels: list[str], results: list[dict[str, Any]], regression: bool) -> Iterator[tuple[_Column, Any]]:
    if len(results) > 1:
        yield (_OTHER, "classes", str, ""), results
        return
    if not regression:
        yield _LABEL, results[0]["label"]
    for place, (label, share) in enumerate(zip(labels, results[0]["probs"], strict=True)):
        # The place keeps two labels of one name in two columns.
        yield (_ANSWERS, f"value.{label}" if regression else f"label.p.{label}", float, str(place)), share
    if len(labels) == 1:  # A reward model's reward.
        yield _LOGIT, results[0]["logits"][0]


def _names(columns: list[_Column]) -> dict[_Column, str]:
    """A question may be called `id`, or have two types in one file. The columns that trace a row keep their names."""
    names: dict[_Column, str] = {column: column[1] for column in (_LINE, _ID, _ERROR)}
    taken = set(names.values())
    # An answer's column has the same name with and without --keep.
    for column in sorted(columns, key=lambda column: column[0] == _COPIED):
        if column not in names:
            numbered = (f"{column[1]} ({number})" for number in itertools.count(2))
            names[column] = next(name for name in itertools.chain([column[1]], numbered) if name not in taken)
            taken.add(names[column])
    return names


def _text(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _vector(packed: bytes | None) -> Any:
    import numpy as np

    return None if packed is None else np.frombuffer(packed, "<f4")


_READERS: dict[type, Callable[[Any], Any]] = {str: _text, bytes: _vector}


def _inert(cell: Any) -> Any:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    if hasattr(cell, "shape"):  # An embedding.
        return orjson.dumps(cell, option=orjson.OPT_SERIALIZE_NUMPY).decode()
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell
