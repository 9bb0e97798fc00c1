"""Results as CSV, TSV or Parquet, with a column for each answer."""

import codecs
import csv
import itertools
import json
import re
from base64 import b64decode
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import IO, Any

import orjson
from pydantic import TypeAdapter
from pydantic_core import from_json, to_json

from ...protocol.errors import StartupError
from ...protocol.tags import AnyAnswer, evidence
from .swap import ORDER_DECIDED

Json = dict[str, Any]

TABLE_SUFFIXES = (".csv", ".tsv", ".parquet")
VERSION = 1

_MOST_COLUMNS = 16_384  # As in Excel.
# How much of the spool is held in memory at a time, and makes a row group in Parquet.
_GROUP_BYTES = 2**21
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
_ERROR, _LOGIT = (_FAILED, "error", str, ""), (_ANSWERS, "logit", float, "")


class ResultTable:
    """Any row may bring a column that those before it lack, so the rows wait in `spool` until all are there."""

    def __init__(self, spool: IO[bytes]) -> None:
        self._spool = spool
        # Each column's key in the spool's JSON lines, and the types of the values in each copied column.
        self._keys = defaultdict[_Column, str](lambda: str(len(self._keys)), {_LINE: "0", _ERROR: "1"})
        self._types = defaultdict[_Column, set[type]](set)
        # The size of the rows that were written to Parquet, before compression.
        self.row_bytes = 0

    def add(self, result: Json, request: Json | None = None) -> None:
        """An answer's evidence is quoted from the state of its `request`."""
        row, copied = {"0": result["line"]}, {_ID: result["id"]}
        if "kept" in result:
            copied |= {(_COPIED, name, str, _KEPT): cell for name, cell in result["kept"].items()}
        for column, cell in copied.items():
            if cell is not None or column is not _ID:
                row[self._keys[column]] = cell
                self._types[column].add(str if type(cell) is int and abs(cell) >= 2**63 else type(cell))
        for column, cell in _cells(result, request):
            row[self._keys[column]] = cell
        if len(self._keys) > _MOST_COLUMNS:
            raise StartupError(f"the table would have over {_MOST_COLUMNS} columns; ask fewer questions at a time")
        self._spool.write(to_json(row) + b"\n")

    def _layout(self) -> dict[_Column, tuple[str, type]]:
        """The table's columns in order, with their final names and types."""
        names = _names(columns := sorted(self._keys, key=lambda column: column[0]))
        return {column: (names[column], self._type(column)) for column in columns}

    def _type(self, column: _Column) -> type:
        """A copied column keeps its type if all its values have the same. Otherwise it is text."""
        kept = (int,) if column == _ID else (int, float, bool)
        return next((kind for kind in kept if self._types[column] - {type(None)} == {kind}), column[2])

    def _groups(self) -> Iterator[list[list[Any]]]:
        """Each group of rows, as a list of the table's columns."""
        readers = {self._keys[column]: _READERS.get(kind) for column, (_, kind) in self._layout().items()}
        self._spool.seek(0)
        while lines := self._spool.readlines(_GROUP_BYTES):
            rows = from_json(b"[%s]" % b",".join(lines))
            columns = (([row.get(key) for row in rows], read) for key, read in readers.items())
            yield [list(map(read, cells)) if read else cells for cells, read in columns]

    @property
    def kept(self) -> list[str]:
        """The names that the kept columns got."""
        return [name for column, (name, _) in self._layout().items() if (column[0], column[3]) == (_COPIED, _KEPT)]

    def arrow_groups(self) -> Iterator[Any]:
        import pyarrow as pa

        arrow = {int: "int64", float: "float64", str: "string", bool: "bool", list: pa.list_(pa.float32())}
        schema = pa.schema([(name, arrow[kind]) for name, kind in self._layout().values()])
        return (pa.table(group, schema=schema) for group in self._groups())

    def write(self, file: IO[bytes], suffix: str, questions: Json) -> None:
        """Parquet also holds the wording of the `questions`."""
        if suffix == ".parquet":
            return self._write_parquet(file, questions)
        header = [name for name, _ in self._layout().values()]
        rows = itertools.chain([header], (row for group in self._groups() for row in zip(*group, strict=True)))
        # Excel needs the byte-order mark to read UTF-8.
        text, separator = codecs.getwriter("utf-8-sig")(file), "\t" if suffix == ".tsv" else ","
        writer = csv.writer(text, delimiter=separator, quoting=csv.QUOTE_NONNUMERIC)
        return writer.writerows(list(map(_inert, row)) for row in rows)

    def _write_parquet(self, file: IO[bytes], questions: Json) -> None:
        import pyarrow.parquet as pq

        first = next(groups := self.arrow_groups())
        metadata = {"duoscore.version": str(VERSION), "duoscore.questions": json.dumps(questions)}
        with pq.ParquetWriter(file, first.schema.with_metadata(metadata)) as writer:
            for group in itertools.chain([first], groups):
                writer.write_table(group)
                self.row_bytes += group.nbytes


def is_results(names: list[str]) -> bool:
    """Whether these are the columns of a `ResultTable`, even after a spreadsheet has saved them again."""
    present = set(names)
    of_answers = (present & {f"{name}.confidence", f"{name}.decision", f"gold.{name}"} for name in names)
    of_kinds = (name in ("relevance_score", "embedding") or name.startswith(("label.p.", "value.")) for name in names)
    return names[:1] == ["line"] and names[-1] == "error" and (any(of_answers) or any(of_kinds))


def _cells(result: Json, request: Json | None) -> Iterator[tuple[_Column, Any]]:
    if result["status"] == "error":
        yield _ERROR, result["error"]
        return
    # Duo is null under `single_k` and `single_u`.
    model = result.get("Duo") or result.get("K") or result.get("U") or {}
    if answers := model.get("answers"):
        for question, answer in answers.items():
            for suffix, kind, value in _answer_cells(question, answer, result, request):
                yield (_ANSWERS, question + suffix, kind, question), value
    elif "labels" in model:
        yield from _class_cells(model["labels"], model["results"], "regression" in model)
    elif len(results := model.get("results", ())) == 1 and "embedding" in results[0]:
        yield (_ANSWERS, "embedding", list, ""), results[0]["embedding"]
    elif results and "Duo" in result:
        yield (_ANSWERS, "relevance_score", float, ""), results[0]["relevance_score"]
        if "logit" in results[0]:
            yield _LOGIT, results[0]["logit"]
        if len(results) > 1 or results[0]["index"]:  # The score of a row's only document says all.
            yield (_OTHER, "ranking", str, ""), results
    elif "text" in result:
        yield (_OTHER, "text", str, ""), result["text"]
    else:
        yield (_OTHER, "reply", str, ""), {name: value for name, value in result.items() if name not in _TRACE}
    if isinstance(gold := result.get("gold"), dict):
        yield from (((_LABELS, f"gold.{question}", str, question), label) for question, label in gold.items())
    elif gold is not None:
        yield (_LABELS, "gold", str, ""), gold
    if warnings := result.get("warnings"):
        yield (_WARNED, "warnings", str, ""), " | ".join(warnings)


def _answer_cells(question: str, answer: Json, result: Json, request: Json | None) -> Iterator[tuple[str, type, Any]]:
    yield "", str if answer["type"] in ("choice", "tags") else float, answer[answer["type"]]
    if "decision" in answer:
        if answer["type"] == "noul":
            yield ".answer", str, "yes" if answer["noul"] >= 0.5 else "no"
        yield ".decision", str, answer["decision"]
    if "confidence" in answer:
        yield ".confidence", float, answer["confidence"]
    if "probabilities" in answer:
        yield from ((f".p.{option}", float, share) for option, share in answer["probabilities"].items())
    if "chunks" in answer and request and (span := evidence(_ANY_ANSWER.validate_python(answer))):
        yield ".evidence", str, request["state"][slice(*span)]
        yield ".evidence.start", int, span[0]
    if "escalated" in result:
        yield ".escalated", bool, question in result["escalated"]
    if question in result.get(ORDER_DECIDED, ()):
        yield f".{ORDER_DECIDED}", bool, result[ORDER_DECIDED][question]


def _class_cells(labels: list[str], results: list[Json], regression: bool) -> Iterator[tuple[_Column, Any]]:
    if len(results) > 1:
        yield (_OTHER, "classes", str, ""), results
        return
    if not regression:
        yield (_ANSWERS, "label", str, ""), results[0]["label"]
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


def _vector(cell: str | list[float] | None) -> Any:
    import numpy as np

    return cell and (np.frombuffer(b64decode(cell), "<f4") if isinstance(cell, str) else np.array(cell, "f4"))


_READERS: dict[type, Callable[[Any], Any]] = {str: _text, list: _vector}


def _inert(cell: Any) -> Any:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    if hasattr(cell, "shape"):  # An embedding.
        return orjson.dumps(cell, option=orjson.OPT_SERIALIZE_NUMPY).decode()
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell
