"""`duoscore bench`."""

import secrets
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from pydantic import Field, PositiveInt, TypeAdapter, ValidationError

from ..protocol.cli.help import Command
from ..protocol.cli.options import with_settings
from ..protocol.cli.outputs import check_outputs, files_of
from ..protocol.errors import StartupError
from ..protocol.settings import Settings
from . import report
from .peer import Peer
from .studies import STUDIES, Study
from .workloads import FILES, STANDARD, WORKLOADS, Workload

T = TypeVar("T")
app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command(cls=Command)
@with_settings
def bench(
    settings: Settings,
    workloads: Annotated[
        str | None,
        typer.Option(
            help=f"Any of {', '.join(WORKLOADS)}, with commas between; or any of the files {', '.join(FILES)}. "
            "Default: the first five."
        ),
    ] = None,
    requests: Annotated[
        int | None, typer.Option(min=1, help="How many of each. Default: 3 to 50, or thousands of rows.")
    ] = None,
    baselines: Annotated[bool, typer.Option(help="Time stock transformers on the same prompts.")] = True,
    peer: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            help="Time the same prompts on this OpenAI-compatible server. DUO_PEER_KEY holds its key, if it needs one.",
        ),
    ] = None,
    peer_model: Annotated[str | None, typer.Option(help="The peer's model. Default: the first that it lists.")] = None,
    peer_way: Annotated[
        str | None,
        typer.Option(
            help="How to ask the peer: in-turn, concurrent, list, prefix-concurrent or prefix-list. "
            "Default: the fastest in a trial."
        ),
    ] = None,
    seed: Annotated[
        int | None,
        typer.Option(min=0, help="Chooses the workloads' text. Default: 0; with --peer, a new one for each run."),
    ] = None,
    load: Annotated[
        str, typer.Option(metavar="WORKLOAD", help="On which to measure throughput and each patch, or none.")
    ] = "typical",
    steady: Annotated[int, typer.Option(min=0, help="First send this many requests of random sizes, twice each.")] = 0,
    overhead: Annotated[bool, typer.Option("--overhead", help="The same as --study overhead.")] = False,
    study: Annotated[
        str | None,
        typer.Option(
            help=f"Measure only these, with the questions of one workload (default: long): {', '.join(STUDIES)}."
        ),
    ] = None,
    lengths: Annotated[str | None, typer.Option(help="The studies' states, in tokens.")] = None,
    depths: Annotated[str, typer.Option(help="Where needle plants its facts, from 0 to 1.")] = "0.1,0.3,0.5,0.7,0.9",
    rows: Annotated[Path | None, typer.Option(metavar="CSV", help="For the student study: `text` and `label`.")] = None,
    student: Annotated[str | None, typer.Option(metavar="MODEL", help="That study's embedding model.")] = None,
    agreement: Annotated[float | None, typer.Option(metavar="A", help="The agreement that it certifies.")] = None,
    json: Annotated[Path | None, typer.Option(metavar="OUT", help="Write the results here.")] = None,
    chart: Annotated[Path | None, typer.Option(metavar="OUT", help="Draw them here, as PNG, SVG or PDF.")] = None,
    saved: Annotated[Path | None, typer.Option(metavar="JSON", help="Show these results, and run nothing.")] = None,
) -> None:
    """Times whole requests against the hardware's floor and against stock transformers."""
    check_outputs({"--json": json, "--chart": chart}, [] if saved else [rows, *files_of(settings)], overwrite=True)
    check_outputs({"--chart": chart}, [saved], overwrite=True)
    if chart and chart.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise StartupError(f"--chart {chart} must end in .png, .svg or .pdf")
    if sum(map(bool, (overhead, study, saved))) > 1:
        raise StartupError("give only one of --overhead, --study and --saved")
    if chart and (overhead or study):
        raise StartupError("--chart draws workloads, which --overhead and --study do not time")
    if not peer and (peer_model or peer_way):
        raise StartupError("--peer-model and --peer-way need --peer")
    if peer and (overhead or study or saved):
        raise StartupError("--peer times workloads, which --overhead, --study and --saved do not")
    if peer and len(settings.models()) > 1:
        raise StartupError("--peer compares one model: name the peer's as --target, with no --scorer or --drafter")
    if seed is None and peer:  # The peer's cache may still hold the text of an earlier run.
        seed = 1 + secrets.randbelow(10**9)
    names = _names(workloads or ("long" if study or overhead else ",".join(each.name for each in STANDARD)))
    if (files := FILES.keys() & names) and (files != set(names) or chart or study or overhead or saved):
        raise StartupError(f"the files {', '.join(FILES)} go with no other workload, --chart, study or --saved")
    known = WORKLOADS | FILES
    chosen = [_named(name, known, "workload") for name in names]
    chosen = [replace(workload, requests=requests or workload.requests, salt=seed or 0) for workload in chosen]
    if saved:
        return _show_saved(saved, json, chart)
    if study or overhead:
        workload = chosen[0]
        assert isinstance(workload, Workload)
        sizes = _numbers("--lengths", lengths or str(workload.state), PositiveInt)
        places = _numbers("--depths", depths, Annotated[float, Field(ge=0, le=1)])
        given = Study(settings, workload, sizes, places, requests, baselines, seed, rows, student, agreement)
        return _run_studies(given, study or "overhead", json)
    loaded = None if load == "none" else _named(load.strip().lower(), WORKLOADS, "workload")
    other, results = Peer(peer, peer_model, peer_way) if peer else None, {}
    from .stages import run

    for results in run(settings, chosen, loaded, steady, baselines, other):
        report.save(results, json)
    report.show(results)
    if chart:
        report.draw(results, chart)
    timed = results["files" if files else "latencies"]
    if peer and (without := [row["workload"] for row in timed if "peer" not in row]):
        raise StartupError(f"the peer failed on {', '.join(without)}; the other results are complete")


def _show_saved(path: Path, out: Path | None, chart: Path | None) -> None:
    results = report.load(path)
    try:
        report.show({"overhead": results} if "direct_ms" in results else results)
        if chart:
            report.draw(results, chart)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise StartupError(f"{path} is damaged: {error!r}") from None
    report.save(results, out)


def _run_studies(study: Study, names: str, out: Path | None) -> None:
    tables = {name: [] for name in _names(names) if _named(name, STUDIES, "study")}
    for name, rows in tables.items():
        try:
            for row in study.run(name):
                rows.append(row)
                report.save(tables, out)
        finally:
            report.show({name: rows})


def _names(text: str) -> list[str]:
    return [name.strip().lower() for name in text.split(",")]


def _named(name: str, known: Mapping[str, T], kind: str) -> T:
    if name not in known:
        raise StartupError(f"there is no {kind} {name!r}; use any of {', '.join(known)}")
    return known[name]


def _numbers(option: str, text: str, kind: Any) -> list[Any]:
    try:
        return [TypeAdapter(kind).validate_python(number) for number in text.split(",")]
    except ValidationError as error:
        raise StartupError(f"{option}: {error.errors()[0]['input']!r}: {error.errors()[0]['msg']}") from None


if __name__ == "__main__":
    app(prog_name="duoscore bench")
