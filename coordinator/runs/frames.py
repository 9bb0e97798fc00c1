"""`score_table`: a pandas, Polars or Arrow table, read and answered as a file's rows are."""

import functools
import io
import logging
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
from rich.console import Console

from ...protocol.errors import InvalidRequest, StartupError
from ...protocol.link.lines import decode
from ...protocol.requests import validate
from ...protocol.settings import Limits
from ..agreement.promise import Promise
from ..api.calls import encode, request_of
from ..api.methods import Scorer
from ..commands.request_options import RequestOptions
from ..tables import Row, Source
from ..tables.columns import Names, distinct
from ..tables.parquet import Cells, readable
from ..tables.questions import tidy
from ..tables.result_tables import ResultTable
from ..tables.rows import Table
from .backends import Backend
from .pipeline import Job, Pipeline
from .plans import Planner
from .run import first_good, result_of
from .store import Store, stores_of

log = logging.getLogger("duoscore")

# The worker applies its own limits to each row. These only bound what is built for it.
_LIMITS = Limits(max_line_bytes=2**28, max_depth=200, max_questions=2**20, max_images=2**10, max_image_bytes=2**27)


def score_frame(
    scorer: Scorer, frame: Any, questions: Mapping[str, Any], options: dict[str, Any], stop: threading.Event
) -> Any:
    """Raises `InvalidRequest` for what is wrong with the table as a whole, and `CancelledError` once `stop` is set."""
    state, keep, images, reuse = (_as_list(options.pop(name, ())) for name in ("state", "keep", "image", "reuse"))
    fill, swap, *shortcut = (options.pop(name, None) for name in ("fill", "swap", "agreement", "student", "seed"))
    if "id" in options:
        raise InvalidRequest("score_table reads each row's id from the column `id`")
    shared = decode(encode({**request_of(options), "questions": questions}), _LIMITS)
    validate({"state": "", **shared}, _LIMITS)
    asked, results = shared.pop("questions"), ResultTable(io.BytesIO())
    for id, question in asked.items():
        tidy(id, question)
    source = Source(Path("the table"), None, state, options=RequestOptions(shared), images=images, fill=fill, swap=swap)
    table = Table(source, asked, _LIMITS, functools.partial(log.info, "%s"))

    def read() -> Iterator[Row]:
        rows = table.rows((index + 1, Cells(given.columns, column, index)) for index in range(len(frame)))
        # The kept cells are copied from the table itself, in their own types. Nulls only hold their columns' places.
        return (row._replace(kept=dict.fromkeys(kept)) for row in rows)

    try:
        given = _Frame(frame)
        column, kept = functools.cache(given.column), Names(given.columns).named_by("keep", keep)
        first, rows = first_good(read())
        with ExitStack() as to_close:
            pipeline, agreement = _pipeline(scorer, reuse, first, to_close), None
            if promise := Promise.of(*shortcut):
                from ..agreement.run import Agreement  # It imports scipy, which takes a second.

                device = "cpu" if scorer.ready and not scorer.ready.gpu else None
                agreement = Agreement(promise, read(), _LIMITS, device, Console(quiet=True))
                replies = to_close.enter_context(closing(agreement)).answer(
                    pipeline, scorer.describe().provenance, rows
                )
            else:
                replies = pipeline.answer(Job.of(row, _LIMITS) for row in rows)
            for row, reply in to_close.enter_context(closing(replies)):
                if stop.is_set():
                    raise CancelledError
                results.add(result_of(row, reply), row.fields)
    except StartupError as error:
        raise InvalidRequest(str(error)) from None
    for text in agreement.summary if agreement else ():
        log.info("%s", text)
    # The rows are in the table's own order, so they need no `line`.
    answers = pa.concat_tables(results.arrow_groups()).drop_columns("line")
    if failed := answers["error"].drop_null():
        text = "%d of %d rows failed, and the column `error` says why; the first: %r"
        log.warning(text, len(failed), len(answers), failed[0].as_py())
    return given.alike(answers, dict(zip(results.kept, kept.values(), strict=True)))


def _pipeline(scorer: Scorer, reuse: list[str], first: Row, to_close: ExitStack) -> Pipeline:
    try:
        described = scorer.describe()
    except InvalidRequest:  # A bare worker does not describe itself. Every row is then asked.
        if reuse:
            raise
        described = None
    if described and described.calibration:
        described.calibration.check_state(first)
    paths = [None, *(path for named in reuse for path in stores_of(Path(named)))]
    store, *earlier = (to_close.enter_context(closing(Store(path, writable=not path))) for path in paths)
    return Pipeline(Backend(scorer.submit), Planner(described, _LIMITS), store, earlier)


def _as_list(names: Any) -> list[str]:
    """pandas' columns may be named by numbers."""
    is_one = isinstance(names, str) or not isinstance(names, Iterable)
    return [] if names is None else list(map(str, [names] if is_one else names))


class _Frame:
    """What differs between the three libraries. One that the caller has not imported is not imported."""

    def __init__(self, frame: Any) -> None:
        self._frame, pandas, self._polars = frame, sys.modules.get("pandas"), sys.modules.get("polars")
        self._is_pandas = pandas and isinstance(frame, pandas.DataFrame)
        if isinstance(frame, pa.Table):
            names, columns = frame.column_names, frame.columns
        elif self._is_pandas:
            names, columns = list(map(str, frame.columns)), [column for _, column in frame.items()]
        elif self._polars and isinstance(frame, self._polars.DataFrame):
            names, columns = frame.columns, frame.get_columns()
        else:
            kinds = "a pandas or Polars DataFrame or an Arrow Table"
            raise InvalidRequest(f"score_table takes {kinds}, not a {type(frame).__name__}")
        self.columns: dict[str, Any] = dict(zip(distinct(names, "the table"), columns, strict=True))
        if not len(frame):
            raise InvalidRequest("the table holds no rows")

    def column(self, name: str) -> Any:
        """For `Cells`. Arrow would give a column of Python objects one type, and so change or refuse its cells."""
        if isinstance(column := self.columns[name], pa.ChunkedArray):
            return readable(column)
        if self._is_pandas:
            if column.dtype != object:
                with suppress(TypeError, pa.ArrowException):  # Such as a sparse column.
                    return readable(pa.array(column))
            return column.tolist()
        return column.to_list() if column.dtype.is_object() else readable(column.to_arrow())

    def alike(self, answers: Any, kept: dict[str, str]) -> Any:
        """The answers in the table's own type. `kept` maps some of their columns to the table's, which replace them."""
        copies = {name: self.columns[own] for name, own in kept.items()}
        if self._is_pandas:
            return answers.to_pandas().set_axis(self._frame.index).assign(**{x: copies[x].array for x in copies})
        if self._polars and not isinstance(self._frame, pa.Table):
            return self._polars.from_arrow(answers).with_columns(x.alias(name) for name, x in copies.items())
        return pa.table({name: copies.get(name, answers[name]) for name in answers.column_names})
