"""`duoscore bench`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from pydantic import ValidationError

from ..protocol.errors import StartupError
from ..protocol.options import with_settings
from ..protocol.settings import Settings
from . import report
from .results import Results
from .workloads import STANDARD, WORKLOADS, Workload

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
@with_settings
def bench(
    settings: Settings,
    workloads: Annotated[str, typer.Option(help=f"Any of {', '.join(WORKLOADS)}, with commas between.")] = ",".join(
        workload.name for workload in STANDARD
    ),
    requests: Annotated[int | None, typer.Option(min=1, help="How many of each. Default: 3 to 50, by size.")] = None,
    baselines: Annotated[bool, typer.Option(help="Time stock transformers on the same prompts.")] = True,
    load: Annotated[
        str, typer.Option(metavar="WORKLOAD", help="On which to measure throughput and each patch, or none.")
    ] = "typical",
    steady: Annotated[int, typer.Option(min=0, help="First send so many requests of random sizes, twice each.")] = 0,
    overhead: Annotated[bool, typer.Option("--overhead", help="Measure only what the coordinator adds.")] = False,
    json: Annotated[Path | None, typer.Option(metavar="OUT", help="Write the results here.")] = None,
    chart: Annotated[Path | None, typer.Option(metavar="OUT", help="Draw them here, as PNG or SVG.")] = None,
    saved: Annotated[Path | None, typer.Option(metavar="JSON", help="Show these results, and run nothing.")] = None,
) -> None:
    """Times whole requests against the hardware's floor and against stock transformers."""
    for path in (json, chart):
        if path and not path.parent.is_dir():
            raise StartupError(f"{path} cannot be written: {path.parent} is not a folder")
    if overhead:
        from .overhead import measure

        added = measure(settings, requests or 500)
        if json:
            json.write_bytes(added.line() + b"\n")
        return print(
            f"Median of {added.requests} requests: {added.direct_ms:.2f} ms on the worker's own pipes; "
            f"the coordinator adds {added.zmq_added_ms:.2f} ms over ZMQ and {added.http_added_ms:.2f} ms over HTTP"
        )
    if saved:
        try:
            results = Results.model_validate_json(saved.read_bytes())
        except (OSError, ValidationError):
            raise StartupError(f"{saved} is not a file that --json wrote") from None
    else:
        from .stages import run

        chosen = [_named(name) for name in workloads.split(",")]
        chosen = [replace(workload, requests=requests or workload.requests) for workload in chosen]
        results = run(settings, chosen, None if load == "none" else _named(load), steady, baselines, json)
    report.show(results)
    if chart:
        report.draw(results, chart)


def _named(name: str) -> Workload:
    if (key := name.strip().lower()) not in WORKLOADS:
        raise StartupError(f"there is no workload {name!r}; use any of {', '.join(WORKLOADS)}")
    return WORKLOADS[key]


if __name__ == "__main__":
    app(prog_name="duoscore bench")
