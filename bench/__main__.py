"""`duoscore bench`."""

import secrets
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import Field, PositiveInt, TypeAdapter, ValidationError

from ..protocol.cli.options import with_settings
from ..protocol.cli.outputs import check_outputs, files_of
from ..protocol.errors import StartupError
from ..protocol.settings import Settings
from . import report
from .peer import Peer
from .results import Results, save
from .workloads import FILES, STANDARD, WORKLOADS, Workload

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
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
    overhead: Annotated[bool, typer.Option("--overhead", help="Measure only what the coordinator adds.")] = False,
    study: Annotated[
        str | None,
        typer.Option(
            help="Measure only these, with the questions of one workload (default: long): "
            "memory, cache, needle, sparse, decode, products, mixed, rerank, images."
        ),
    ] = None,
    lengths: Annotated[str | None, typer.Option(help="The states of memory, needle and decode, in tokens.")] = None,
    depths: Annotated[str, typer.Option(help="Where needle plants its facts, from 0 to 1.")] = "0.1,0.3,0.5,0.7,0.9",
    json: Annotated[Path | None, typer.Option(metavar="OUT", help="Write the results here.")] = None,
    chart: Annotated[Path | None, typer.Option(metavar="OUT", help="Draw them here, as PNG, SVG or PDF.")] = None,
    saved: Annotated[Path | None, typer.Option(metavar="JSON", help="Show these results, and run nothing.")] = None,
) -> None:
    """Times whole requests against the hardware's floor and against stock transformers."""
    check_outputs({"--json": json, "--chart": chart}, [] if saved else files_of(settings), overwrite=True)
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
    other = Peer(peer, peer_model, peer_way) if peer else None
    if overhead:
        from .overhead import measure

        added = measure(settings, requests or 500)
        save(added.model_dump(), json)
        return print(
            f"Median of {added.requests} requests: {added.direct_ms:.2f} ms on the worker's own pipes; "
            f"the coordinator adds {added.zmq_added_ms:.2f} ms over ZMQ and {added.http_added_ms:.2f} ms over HTTP"
        )
    names = [name.strip().lower() for name in workloads.split(",")] if workloads else []
    if FILES.keys() & names:
        if FILES.keys() < {*names, *FILES} or chart or study or saved:
            raise StartupError(f"the files {', '.join(FILES)} go with no other workload, --chart, --study or --saved")
        from .stages import run_files

        files = [replace(FILES[name], requests=requests or FILES[name].requests, salt=seed or 0) for name in names]
        rows = run_files(settings, files, baselines, other)
        save({"format_version": 1, "files": rows}, json)
        report.show_files(rows)
        return _check_peer(other, [row["workload"] for row in rows if "peer" not in row])
    chosen = [_named(name) for name in names] if names else STANDARD[-1:] if study else STANDARD
    chosen = [replace(workload, requests=requests or workload.requests, salt=seed or 0) for workload in chosen]
    if study:
        return _study(settings, study, chosen[0], lengths or str(chosen[0].state), depths, json)
    if saved:
        try:
            results = Results.model_validate_json(saved.read_bytes())
        except OSError as error:
            raise StartupError(f"{saved} cannot be read: {error.strerror}") from None
        except ValidationError:
            raise StartupError(
                f"{saved} holds no times of requests; --saved does not show files of rows, --study or --overhead"
            ) from None
        save(results.model_dump(), json)
    else:
        from .stages import run

        loaded = None if load == "none" else _named(load)
        results = run(settings, chosen, loaded, steady, baselines, other, json)
    report.show(results)
    if chart:
        report.draw(results, chart)
    _check_peer(other, [each.workload for each in results.latencies if not each.peer])


def _check_peer(peer: Peer | None, without: list[str]) -> None:
    if peer and without:
        raise StartupError(f"the peer failed on {', '.join(without)}; the other results are complete")


def _study(settings: Settings, names: str, workload: Workload, lengths: str, depths: str, out: Path | None) -> None:
    from .studies import STUDIES, Study

    try:
        sizes = TypeAdapter(list[PositiveInt]).validate_python(lengths.split(","))
        places = TypeAdapter(list[Annotated[float, Field(ge=0, le=1)]]).validate_python(depths.split(","))
    except ValidationError as error:
        raise StartupError(f"--lengths or --depths: {error.errors()[0]['input']!r} is no length, or no depth") from None
    tables: dict[str, Any] = dict.fromkeys(name.strip().lower() for name in names.split(","))
    if unknown := tables.keys() - STUDIES:
        raise StartupError(f"there is no study {min(unknown)!r}; use any of {', '.join(STUDIES)}")
    study = Study(settings, workload, sizes, places)
    for name in tables:
        tables[name] = []
        for row in STUDIES[name](study):
            tables[name].append(row)
            save({"format_version": 1, **tables}, out)
        report.show_study(tables[name])


def _named(name: str) -> Workload:
    if (key := name.strip().lower()) not in WORKLOADS:
        raise StartupError(f"there is no workload {name!r}; use any of {', '.join(WORKLOADS | FILES)}")
    return WORKLOADS[key]


if __name__ == "__main__":
    app(prog_name="duoscore bench")
