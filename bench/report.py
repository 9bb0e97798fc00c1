"""Results as JSON, as tables and as a chart. Times are in milliseconds.

Results are one JSON object. Each of its lists is a table of rows, and a column may hold an object of further columns.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from ..protocol.cli.outputs import writing
from ..protocol.errors import StartupError

Row = dict[str, Any]
_VERSION = 1
# A longer text is printed under its table.
_LONGEST_CELL = 24


def save(results: Row, out: Path | None) -> None:
    if out:
        with writing(out) as file:
            file.write(json.dumps({"format_version": _VERSION} | results, indent=1).encode() + b"\n")


def load(path: Path) -> Row:
    try:
        results = json.loads(path.read_bytes())
    except OSError as error:
        raise StartupError(f"{path} cannot be read: {error.strerror}") from None
    except ValueError as error:
        raise StartupError(f"{path} is not JSON: {error}") from None
    # An earlier release gave the results of --overhead no version.
    if not (isinstance(results, dict) and (results.get("format_version") == _VERSION or "direct_ms" in results)):
        raise StartupError(f"{path} was not written by `duoscore bench --json`, or was by a later release")
    return results


def show(results: Row) -> None:
    console = Console(markup=False, highlight=False, width=120)
    if ready := results.get("ready"):
        console.print(_title(results), soft_wrap=True)
        console.print(f"Loaded in {ready['load_s']:.0f} s, and ready {ready['warm_up_s']:.0f} s later\n")
    for name, value in results.items():
        if name not in ("format_version", "ready", "device", "torch") and value:
            _show_table(console, name, value if isinstance(value, list) else [value])


def _show_table(console: Console, title: str, rows: Sequence[Row]) -> None:
    """A column of objects follows as a table of its own, beside this table's first column."""
    filled = dict.fromkeys(name for row in rows for name, value in row.items() if value not in (None, {}))
    nested = [name for name in filled if any(isinstance(row.get(name), dict) for row in rows)]
    plain = {name: [_cell(name, row.get(name)) for row in rows] for name in filled if name not in nested}
    first, *others = plain
    notes = {name: plain.pop(name) for name in others if max(map(len, plain[name])) > _LONGEST_CELL}
    table = Table(*(name.removesuffix("_bytes").replace("_", " ") for name in plain), box=box.MARKDOWN)
    for cells in zip(*plain.values(), strict=True):
        table.add_row(*cells)
    console.print(title.replace("_", " "), table)
    for name, cells in notes.items():
        for cell in filter(None, dict.fromkeys(cells)):
            console.print(f"{name}: {cell}", soft_wrap=True)
    for name in nested:
        _show_table(console, name, [{first: row[first]} | row[name] for row in rows if row.get(name)])


def _cell(name: str, value: Any) -> str:
    if value is None:
        return ""
    if name.endswith("_bytes"):
        return f"{value / 2**30:,.1f} GiB"
    return f"{value:,.2f}" if isinstance(value, float) else str(value)


def _title(results: Row) -> str:
    models = filter(None, (results["ready"][role] for role in "ku"))
    names = " + ".join(f"{model['name']} ({model['format']}, {model['scheme']})" for model in models)
    return f"{names} on {results['device']}"


def draw(results: Row, path: Path) -> None:
    """One panel for each workload of requests, on its own linear scale."""
    from matplotlib.figure import Figure

    if not (rows := results.get("latencies")):
        raise StartupError("--chart draws the times of requests, and these results have none")
    figure = Figure(figsize=(8, 0.6 + 1.05 * len(rows)), layout="constrained")
    figure.suptitle(f"Median time of a request\n{_title(results)}", fontsize=9)
    for axes, row in zip(figure.subplots(len(rows), squeeze=False)[:, 0], rows, strict=True):
        bars = {"hardware floor": (row["floor_ms"], "#c9ced6"), "duoscore": (row["median_ms"], "#1f6feb")}
        if peer := row.get("peer"):
            bars["peer"] = (peer["ms"], "#bf8700")
        if baselines := row.get("baselines"):
            bars["transformers, shared state"] = (baselines["shared_ms"], "#8b949e")
            bars["transformers, per question"] = (baselines["per_question_ms"], "#8b949e")
        times, colours = zip(*bars.values(), strict=True)
        drawn = axes.barh(list(bars), times, color=colours)
        axes.bar_label(drawn, [f"{ms:,.0f} ms" for ms in times], padding=3, fontsize=8)
        axes.set_title(row["workload"], loc="left", fontsize=9, fontweight="bold", pad=2)
        axes.set(xticks=[], xlim=(0, 1.15 * max(times)))
        axes.invert_yaxis()
        axes.tick_params(labelsize=8, length=0)
        axes.spines[:].set_visible(False)
    with writing(path) as file:
        figure.savefig(file, dpi=130, format=path.suffix[1:].lower())
