"""The options that say how an input file is read, for every command that reads one."""

from pathlib import Path
from typing import Annotated, Any

import typer

_PANEL = "Reading the file"

Encoding = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Such as cp1252 or utf-16. Default: UTF-8.", rich_help_panel=_PANEL),
]
NoHeader = Annotated[
    bool,
    typer.Option("--no-header", help="The table has no header. Its columns are 1, 2, 3...", rich_help_panel=_PANEL),
]
Columns = Annotated[
    str | None,
    typer.Option(metavar="A,B,C", help="The table has no header, and these are its columns.", rich_help_panel=_PANEL),
]
Sheet = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Which sheet of a workbook to read.", rich_help_panel=_PANEL),
]
Limit = Annotated[
    int | None,
    typer.Option(metavar="N", min=1, help="Stop after N rows, and say what all would cost.", rich_help_panel=_PANEL),
]
Reuse = Annotated[
    list[Path] | None,
    typer.Option(metavar="RESULTS", help="Take every answer that still holds from this earlier run; repeatable."),
]

_COLUMNS = "Using the columns"

Image = Annotated[
    list[str] | None,
    typer.Option(
        metavar="COLUMN", help="This column holds images, as bytes or paths; repeatable.", rich_help_panel=_COLUMNS
    ),
]
Fill = Annotated[
    bool | None,
    typer.Option(
        "--fill/--no-fill",
        help="Fill each {{column}} of the questions from the row, or keep the braces as text.",
        rich_help_panel=_COLUMNS,
    ),
]


def reading(
    encoding: str | None, no_header: bool, columns: str | None, sheet: str | None, image: list[str] | None
) -> dict[str, Any]:
    """These options as keyword arguments of `Source`."""
    names = [name.strip() for name in columns.split(",")] if columns else [] if no_header else None
    return {"encoding": encoding, "columns": names, "sheet": sheet, "images": image or ()}
