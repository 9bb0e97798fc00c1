"""The flags that make a `Source`, for every command that reads a file."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import typer

from ...protocol.requests import FIELDS, QuestionRequest
from ...protocol.settings import Settings
from .request_options import FLAGS, RequestOptions, RowKind

Command = Callable[..., Any]
Reuse = Annotated[
    list[Path] | None,
    typer.Option(metavar="RESULTS", help="Take every answer that still holds from this earlier run; repeatable."),
]


def _flag(kind: Any, usage: str, help: str, panel: str | None = None) -> Any:
    """`usage` is the flag, and what the help calls its value."""
    name, _, metavar = usage.partition(" ")
    least = 1 if kind is int else None
    return Annotated[
        kind | None, typer.Option(name, metavar=metavar or None, help=help, min=least, rich_help_panel=panel)
    ]


def _row_flag(name: str) -> Any:
    """The flag of a request's option, from that option's declaration."""
    flag = FLAGS[name]
    kind = Path if flag.endswith("-file") else get_type_hints(QuestionRequest)[name[1:]]
    usage = f"{flag}/--no-{flag[2:]}" if kind is bool else f"{flag} {flag.rpartition('-')[2].upper()}"
    return _flag(kind, usage, FIELDS[name].description or "", "For every row")


_FILE, _COLUMNS, _KIND = "Reading the file", "Using the columns", "With --kind"
# Most have the names of the fields of `Source`.
_COMMON = {
    "questions": _flag(Path, "--questions FILE", "The questions to ask of every row, in YAML or JSON."),
    "state": _flag(
        list[str], "--state COLUMN", "What the models read; repeatable. Default: all but the id and labels."
    ),
    "images": _flag(list[str], "--image COLUMN", "This column holds images, as bytes or paths; repeatable.", _COLUMNS),
    "fill": _flag(
        bool, "--fill/--no-fill", "Fill each {{column}} of the questions from the row, or keep the braces.", _COLUMNS
    ),
    "encoding": _flag(str, "--encoding NAME", "Such as cp1252 or utf-16. Default: UTF-8.", _FILE),
    "no_header": _flag(bool, "--no-header", "The table has no header. Its columns are 1, 2, 3...", _FILE),
    "columns": _flag(str, "--columns A,B,C", "The table has no header, and these are its columns.", _FILE),
    "sheet": _flag(str, "--sheet NAME", "Which sheet of a workbook to read.", _FILE),
}
_OPTIONAL = {
    "limit": _flag(int, "--limit N", "Stop after N rows, and say what all would cost.", _FILE),
    "keep": _flag(list[str], "--keep COLUMN", "Copy this column to the results; repeatable.", _COLUMNS),
    "swap": _flag(
        str,
        "--swap A,B",
        "Also ask with these two columns swapped, and average each choice between them. "
        "Write COLUMN=OPTION if an option is not named as its column.",
        _COLUMNS,
    ),
    "kind": _flag(
        RowKind, "--kind", "In place of questions: classify or embed each row, or score its query and document."
    ),
    "instruction": _flag(str, "--instruction TEXT", "To rerank, what is relevant; to embed, the prompt.", _KIND),
    "max_tokens_per_doc": _flag(int, "--max-tokens-per-doc N", "Cut each text to this many tokens.", _KIND),
}


def with_source(file_help: str, *optional: str) -> Callable[[Command], Command]:
    """Turns a command's `source` parameter into FILE, the common flags, these `optional` ones and those for every row.

    It goes below `with_settings`.
    """
    flags = _COMMON | {name: _OPTIONAL[name] for name in optional} | {name: _row_flag(name) for name in FLAGS}
    keyword = functools.partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY)

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(settings: Settings, file: Path, **given: Any) -> Any:
            values = {name: value for name in flags if (value := given.pop(name)) is not None}
            return command(settings=settings, source=_source(file, values, settings), **given)

        parameters = [keyword("file", annotation=Annotated[Path, typer.Argument(help=file_help)])]
        parameters += [keyword(name, default=None, annotation=flag) for name, flag in flags.items()]
        for name, own in inspect.signature(command).parameters.items():
            parameters += [keyword(name, default=own.default, annotation=own.annotation)] * (name != "source")
        run.__dict__["__signature__"] = inspect.Signature(parameters)
        return run

    return decorate


def _source(file: Path, values: dict[str, Any], settings: Settings) -> Any:
    from ..tables import Source  # Not before, so that `--help` is instant.

    # The worker applies --force-opt. It is among the options so that the run records it.
    fields = {name: values.pop(name, None) for name in FLAGS} | {"_opt": settings.force_opt}
    for_kind = {name: values.pop(name, None) for name in ("instruction", "max_tokens_per_doc")}
    options = RequestOptions.of(fields, settings).with_kind(values.pop("kind", None), settings, **for_kind)
    names, no_header = values.pop("columns", None), values.pop("no_header", False)
    columns = [name.strip() for name in names.split(",")] if names else [] if no_header else None
    return Source(file, options=options, columns=columns, **values)
