"""`score_table`: a pandas, Polars or Arrow table, read and answered as a file's rows are."""

import io
import logging
import os
import sys
import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
from rich.console import Console

from ...protocol.calibration import check_state_columns
from ...protocol.errors import InvalidRequest, StartupError
from ...protocol.link.lines import decode
from ...protocol.requests import validate
from ...protocol.settings import Limits
from ..agreement.promise import Promise
from ..api.calls import Fields, encode
from ..api.methods import Paths, Scorer
from ..tables.columns import Roles, find_columns, listed
from ..tables.parquet import Cells, readable
from ..tables.placeholders import Placeholders
from ..tables.result_tables import ResultTable
from ..tables.rows import Row, Table
from ..tables.swap import Swap
from .backends import Borrowed
from .pipeline import Job, Pipeline
from .plans import Planner
from .run import first_good, result_of
from .store import Store, stores_of

# The worker applies its own limits to each row. These only bound what is built for it.
_LIMITS = Limits(max_line_bytes=2**28, max_depth=200, max_questions=2**20, max_images=2**10, max_image_bytes=2**27)


def score_frame(
    scorer: Scorer,
    frame: Any,
    questions: Mapping[str, Any],
    state: str | Sequence[str],
    keep: str | Sequence[str],
    image: str | Sequence[str],
    fill: bool | None,
    swap: str | None,
    reuse: Paths,
    shortcut: tuple[float | None, str | None, int | None],
    options: Fields,
    stop: threading.Event | None = None,
) -> Any:
    """Raises `InvalidRequest` for what is wrong with the table as a whole, and `CancelledError` once `stop` is set."""
    library, given = _columns(frame)
    if "id" in options:
        raise InvalidRequest("score_table reads each row's id from the column `id`")
    shared = decode(encode({**options, "questions": questions}), _LIMITS)
    validate({"state": "", **shared}, _LIMITS)
    asked, names = shared["questions"], list(given)
    kept = find_columns(names, _names(keep), "keep")
    roles = Roles(asked, _names(state), Placeholders(asked).to_fill() if fill else (), _names(image))
    swapping = None if swap is None else Swap.of(swap, asked)
    note = partial(logging.getLogger("duoscore").info, "%s")
    table = Table("the table", _LIMITS, asked, shared, roles, note, swap=swapping, keeps_braces=fill is False)
    columns = _Converted(library, given)

    def read() -> Iterator[Row]:
        rows = table.rows((index + 1, Cells(columns, index)) for index in range(len(frame)))
        # The kept cells are copied from the table itself, in their own types. Nulls only hold their columns' places.
        return (row._replace(kept=dict.fromkeys(kept)) for row in rows)

    results, agreement = ResultTable(io.BytesIO()), None
    try:
        first, rows = first_good(read())
        with _pipeline(scorer, reuse, first) as pipeline, ExitStack() as to_close:
            if promise := Promise.of(*shortcut):
                from ..agreement.run import Agreement  # It imports scipy, which takes a second.

                device = "cpu" if scorer.ready and not scorer.ready.gpu else None
                agreement = Agreement(promise, read(), _LIMITS, device, Console(quiet=True))
                to_close.callback(agreement.close)
                replies = agreement.answer(pipeline, scorer.describe().provenance, rows)
            else:
                replies = pipeline.answer(Job.of(x, _LIMITS) for x in rows)
            for row, reply in to_close.enter_context(closing(replies)):
                if stop and stop.is_set():
                    raise CancelledError
                results.add(result_of(row, reply), row.fields)
        for text in agreement.summary if agreement else ():
            note(text)
        return _result(library, frame, results, [given[column] for column in kept.values()])
    except StartupError as error:
        raise InvalidRequest(str(error)) from None


@contextmanager
def _pipeline(scorer: Scorer, reuse: Paths, first: Row) -> Iterator[Pipeline]:
    named = [reuse] if isinstance(reuse, str | os.PathLike) else reuse
    try:
        described = scorer.describe()
    except InvalidRequest:  # A bare worker does not describe itself. Every row is then asked.
        if named:
            raise
        described = None
    if described and described.calibration:
        check_state_columns(described.calibration.state_columns, first.columns_read)
    with ExitStack() as to_close:
        paths = [path for each in named for path in stores_of(Path(each))]
        earlier = [to_close.enter_context(closing(Store(path, writable=False))) for path in paths]
        store = to_close.enter_context(closing(Store(None, writable=True)))
        yield Pipeline(Borrowed(scorer), Planner(described, _LIMITS), store, earlier)


def _names(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(map(str, names))


def _columns(frame: Any) -> tuple[str, dict[str, Any]]:
    """The table's library, and its columns by name. A library that the caller has not imported is not imported."""
    if isinstance(frame, pa.Table):
        library, pairs = "pyarrow", list(zip(frame.column_names, frame.columns, strict=True))
    elif (pandas := sys.modules.get("pandas")) and isinstance(frame, pandas.DataFrame):
        library, pairs = "pandas", [(str(name), column) for name, column in frame.items()]
    elif (polars := sys.modules.get("polars")) and isinstance(frame, polars.DataFrame):
        library, pairs = "polars", [(column.name, column) for column in frame.get_columns()]
    else:
        raise InvalidRequest(
            f"score_table takes a pandas or Polars DataFrame or an Arrow Table, not a {type(frame).__name__}"
        )
    if repeated := [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]:
        raise InvalidRequest(f"the table names the column {listed(repeated)} twice; rename one")
    if not len(frame):
        raise InvalidRequest("the table holds no rows")
    return library, dict(pairs)


class _Converted(dict[str, Any]):
    """A table's columns in Arrow. Each is converted when it is first read, so one that is unused may hold anything."""

    def __init__(self, library: str, given: dict[str, Any]) -> None:
        super().__init__(dict.fromkeys(given))
        self._library, self._given = library, given

    def __getitem__(self, name: str) -> Any:
        if (column := super().__getitem__(name)) is None:
            column = self[name] = self._convert(self._given[name])
        return column

    def _convert(self, column: Any) -> Any:
        if self._library == "pyarrow":
            return readable(column)
        # Arrow would give a whole column of Python objects one type, and so change its cells or refuse them.
        if self._library == "pandas":
            return _Objects(column.tolist()) if column.dtype == object else readable(pa.array(column))
        return _Objects(column.to_list()) if column.dtype.is_object() else readable(column.to_arrow())


class _Objects:
    def __init__(self, cells: list[Any]) -> None:
        self._cells = cells

    def __getitem__(self, index: int) -> Any:
        return _Object(self._cells[index])


class _Object:
    """A Python object, read as an Arrow scalar is."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def as_py(self, **_: Any) -> Any:
        return _plain(self._value)


def _plain(value: Any) -> Any:
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple) or getattr(value, "ndim", 0):
        return list(map(_plain, value))
    return readable(pa.array([value], from_pandas=True))[0].as_py()


def _result(library: str, frame: Any, table: ResultTable, kept: list[Any]) -> Any:
    answers = pa.concat_tables(table.arrow_groups())
    if failed := answers["error"].drop_null():
        logging.getLogger("duoscore").warning(
            "%d of %d rows failed, and the column `error` says why; the first: %r",
            len(failed), len(answers), failed[0].as_py(),
        )  # fmt: skip
    # The rows are in the table's own order, so they need no `line`.
    answers = answers.drop_columns("line")
    copies = dict(zip(table.kept, kept, strict=True))
    if library == "pandas":
        return answers.to_pandas().set_axis(frame.index).assign(**{name: x.array for name, x in copies.items()})
    if library == "polars":
        return sys.modules["polars"].from_arrow(answers).with_columns(x.alias(name) for name, x in copies.items())
    return pa.table({name: copies.get(name, answers[name]) for name in answers.column_names})
