"""What `eval` and `calibrate` have to say, as a list of blocks, and its two renderers: a terminal and an HTML page."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2
import rich.table
import rich.text
from rich.console import Group, RenderableType
from rich.padding import Padding

from ..commands.display import plain
from .charts import Chart

_TERMINAL_STYLES = {"dim": "dim", "doubt": "yellow", "bad": "red", "wrong": "red", "name": "bold"}
_CELL_CHARACTERS, _WORDING_CHARACTERS = 60, 300


@dataclass(frozen=True)
class Text:
    """A paragraph, or a table's cell. `style` is a class of the page, and `note` is small print below the text."""

    text: str
    style: str = ""
    note: str = ""
    # The id of the section that it links to.
    link: str = ""


@dataclass(frozen=True)
class Table:
    """A plain string in a row is a number. A terminal swaps the rows and columns of a table whose style is `models`."""

    titles: Sequence[str]
    rows: Sequence[Sequence[Text | str]]
    caption: str = ""
    style: str = ""

    @property
    def cells(self) -> list[list[Text]]:
        return [[Text(cell, "number") if isinstance(cell, str) else cell for cell in row] for row in self.rows]


@dataclass(frozen=True)
class Section:
    id: str
    title: str
    blocks: Sequence[Text | Table | Chart]
    note: str = ""
    # Whether the page shows only its title at first.
    folded: bool = False


Block = Text | Table | Chart | Section


def as_page(title: str, blocks: Iterable[Block]) -> str:
    """One HTML page with no script, and nothing to fetch."""
    # Escaping is what keeps a state, an id or an option's name as text.
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("report.html").render(title=title, blocks=blocks)


def for_terminal(blocks: Iterable[Block]) -> RenderableType:
    """Charts are left out."""
    return Group(*_shown(blocks))


def _shown(blocks: Iterable[Block]) -> Iterator[RenderableType]:
    for block in blocks:
        if isinstance(block, Text):
            yield _text(block, _WORDING_CHARACTERS if block.style == "wording" else None)
        elif isinstance(block, Table):
            yield from [plain(block.caption)] * bool(block.caption)
            yield _table(block)
        elif isinstance(block, Section):
            title = plain(block.title, "bold", 100).append(block.note and f" ({block.note})", "not bold")
            yield from ("", title, Padding(for_terminal(block.blocks), (0, 0, 0, 2), expand=False))


def _text(text: Text, limit: int | None = None) -> rich.text.Text:
    shown = plain(text.text, _TERMINAL_STYLES.get(text.style, ""), limit)
    return rich.text.Text("\n").join(filter(None, [shown, plain(text.note, "dim", limit)]))


def _table(table: Table) -> rich.table.Table:
    grid = [[Text(title) for title in table.titles], *table.cells]
    titles, *rows = map(list, zip(*grid, strict=True)) if table.style == "models" else grid
    shown = rich.table.Table(box=None, pad_edge=False, header_style="dim")
    for title, first in zip(titles, rows[0], strict=True):
        shown.add_column(plain(title.text), justify="right" if first.style == "number" else "left", overflow="fold")
    for row in rows:
        shown.add_row(*(_text(cell, _CELL_CHARACTERS) for cell in row))
    return shown
