"""Excel and OpenDocument workbooks. Every cell becomes text, so a sheet means the same as its CSV."""

import io
import itertools
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from ...protocol.errors import StartupError
from .columns import folded, listed
from .grid import HEAD_ROWS, Grid, NamedCells

# The memory that reading a workbook may take: this much, and this many bytes for each byte of the file.
_BASE_BYTES, _BYTES_PER_BYTE = 2**28, 200
# calamine allocates the whole rectangle around a sheet's cells, and aborts the process if it cannot. So a child
# process under a memory limit reads the workbook first. Its arguments are that limit and the value of --sheet.
_TRIAL = """
import contextlib, io, resource, sys
from python_calamine import CalamineError, CalamineWorkbook
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
with contextlib.suppress(ValueError):  # The limit is lower already.
    resource.setrlimit(resource.RLIMIT_DATA, (int(sys.argv[1]),) * 2)
with contextlib.suppress(CalamineError):
    workbook = CalamineWorkbook.from_filelike(io.BytesIO(sys.stdin.buffer.read()))
    for name in sys.argv[2:] if sys.argv[2] in workbook.sheet_names else workbook.sheet_names:
        with contextlib.suppress(CalamineError):
            workbook.get_sheet_by_name(name)
"""


def workbook_rows(data: bytes, sheet_name: str | None, grid: Grid) -> NamedCells:
    """Each row by its column names, with the number that the spreadsheet shows for it."""
    most = _BASE_BYTES + _BYTES_PER_BYTE * len(data)
    trial = [sys.executable, "-P", "-c", _TRIAL, str(most), sheet_name or ""]
    if subprocess.run(trial, input=data, capture_output=True).returncode:
        raise StartupError(
            f"{grid.name} would take over {most >> 20:,} MiB to read, probably because a sheet has a stray cell far "
            "from its table; delete that cell (Ctrl+End finds it), or save the table as CSV"
        )
    try:
        with CalamineWorkbook.from_filelike(io.BytesIO(data)) as workbook:
            sheet = _sheet(workbook, sheet_name, grid)
    except CalamineError as error:
        advice = "save the table alone as .xlsx or CSV, with no password and not in a zip archive"
        raise StartupError(f"{grid.name} cannot be read as a workbook ({error}); {advice}") from None
    if not (sheet and sheet.start):
        return iter(())
    start, width = grid.begin(_head(sheet))
    return grid.rows((row for row in _cells(sheet) if any(row[1])), start, width)


def _sheet(workbook: CalamineWorkbook, wanted: str | None, grid: Grid) -> CalamineSheet | None:
    """The sheet that --sheet names, or the only one with cells, or the only one that names a known column."""
    if wanted is not None:
        if not (names := [name for name in workbook.sheet_names if folded(name) == folded(wanted)]):
            raise StartupError(f"{grid.name} has no sheet {wanted!r}; its sheets are {listed(workbook.sheet_names)}")
        return workbook.get_sheet_by_name(wanted if wanted in names else names[0])
    visible = (sheet.name for sheet in workbook.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible)
    sheets = [sheet for sheet in map(workbook.get_sheet_by_name, visible) if sheet.start]
    if len(sheets) < 2:
        return next(iter(sheets), None)
    named = [sheet for sheet in sheets if any(grid.roles.known & set(map(folded, row)) for _, row in _head(sheet))]
    if len(named) != 1:
        raise StartupError(
            f"{grid.name} has the sheets {listed(sheet.name for sheet in sheets)}; name one with --sheet"
        )
    others = listed(sheet.name for sheet in sheets if sheet is not named[0])
    grid.note(f"Reading the sheet {named[0].name!r}, and not {others}. --sheet names another.")
    return named[0]


def _head(sheet: CalamineSheet) -> Iterator[tuple[int, list[str]]]:
    return itertools.islice(itertools.dropwhile(lambda row: not any(row[1]), _cells(sheet)), 2 * HEAD_ROWS)


def _cells(sheet: CalamineSheet) -> Iterator[tuple[int, list[str]]]:
    return enumerate((list(map(_text, row)) for row in sheet.iter_rows()), 1)


def _text(cell: Any) -> str:
    if isinstance(cell, bool):
        return str(cell).upper()
    # A workbook stores every number as a float, and a spreadsheet shows at most 15 of its digits.
    if isinstance(cell, float):
        return str(int(cell)) if cell.is_integer() and abs(cell) <= 2**53 else f"{cell:.15g}"
    return str(cell).strip()
