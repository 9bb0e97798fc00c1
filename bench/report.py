"""Results for a person: tables, and a chart."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from ..protocol.cli.outputs import writing
from .results import Latency, PeerTime, Results


def _models(results: Results) -> str:
    models = [model for model in (results.ready.k, results.ready.u) if model]
    return " + ".join(f"{model.name} ({model.format}, {model.scheme})" for model in models)


def _against(latency: Latency) -> list[str]:
    if not latency.baselines:
        return ["", ""]
    baselines = latency.baselines.per_question_ms, latency.baselines.shared_ms
    return [f"{ms:,.0f} ({ms / latency.median_ms:.1f}x)" for ms in baselines]


def _table(console: Console, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    grid = Table(*columns, box=box.MARKDOWN)
    for row in rows:
        grid.add_row(*row)
    console.print(grid)


def show_study(rows: Sequence[Mapping[str, Any]]) -> None:
    def cell(value: Any) -> str:
        return f"{value:,.2f}" if isinstance(value, float) else "" if value is None else str(value)

    if rows:
        _table(_console(), list(rows[0]), ([*map(cell, row.values())] for row in rows))


def show_files(rows: Sequence[Mapping[str, Any]]) -> None:
    show_study([{name: value for name, value in row.items() if name != "peer"} for row in rows])
    compared = [(row["workload"], 1e3 / row["rows/s"], row["peer"]) for row in rows if "peer" in row]
    _show_peer(compared, "a row")


def _show_peer(compared: Sequence[tuple[str, float, PeerTime]], unit: str) -> None:
    """Takes each workload's name, duoscore's milliseconds and the peer's result."""
    if not compared:
        return
    console, first = _console(), compared[0][2]
    console.print(f"The peer is {first.model} at {first.url}, on the text of --seed {first.seed}; ms {unit}")
    _table(
        console,
        ["workload", "duoscore", "peer", "peer's computed tokens", "way"],
        (
            [
                name,
                f"{ms:,.2f}",
                f"{peer.ms:,.2f} ({peer.ms / ms:.2f}x)",
                "not reported" if peer.computed_tokens is None else f"{peer.computed_tokens:,.0f}",
                peer.way + (f", the fastest of {len(tried)}" if (tried := peer.trials_ms_per_1000_tokens) else ""),
            ]
            for name, ms, peer in compared
        ),
    )
    for way, asked in {peer.way: peer.asked for _, _, peer in compared}.items():
        console.print(f"{way}: {asked}", soft_wrap=True)


def _console() -> Console:
    return Console(markup=False, highlight=False, width=120)


def show(results: Results) -> None:
    console = _console()
    table = partial(_table, console)
    console.print(f"{_models(results)} on {results.device}; times in ms")
    console.print(f"Loaded in {results.ready.load_s:.0f} s, and ready {results.ready.warm_up_s:.0f} s later")
    table(
        ["workload", "tokens", "median", "p95", "floor", "per question", "shared", "peak GiB"],
        (
            [
                each.workload,
                " + ".join(f"{count:,.0f}" for count in each.distinct_tokens.values()),
                f"{each.median_ms:,.1f}",
                f"{each.p95_ms:,.1f}",
                f"{each.floor_ms:,.1f} ({each.times_floor:.2f}x)",
                *_against(each),
                f"{each.peak_reserved_bytes / 2**30:.1f}" if each.peak_reserved_bytes else "",
            ]
            for each in results.latencies
        ),
    )
    _show_peer([(each.workload, each.median_ms, each.peer) for each in results.latencies if each.peer], "a request")
    for each in results.latencies:
        for role, share in (each.experts_reached or {}).items():
            console.print(f"{each.workload} reaches {share:.0%} of the experts in a layer of {role}")
    if profiled := [each for each in results.latencies if each.profile_ms]:
        rows = ([each.workload, *(f"{ms:,.1f}" for ms in each.profile_ms.values())] for each in profiled)
        table(["device time", *profiled[0].profile_ms], rows)
    if results.contributions:
        rows = ([each.patch, f"{each.with_ms:,.1f}", f"{each.without_ms:,.1f}"] for each in results.contributions)
        table(["patch", "with", "without"], rows)
    if load := results.throughput:
        share = load.requests_per_s / load.floor_requests_per_s
        console.print(
            f"{load.workload} with {load.in_flight} in flight: {load.requests_per_s:.1f} requests/s, "
            f"{share:.0%} of the floor's rate for large passes"
        )
    if steady := results.steadiness:
        console.print(
            f"{steady.requests} requests of random sizes: {steady.compilations} compilations; "
            f"the worst took {steady.worst_first_to_repeat:.2f} times as long as its repeat"
        )


def draw(results: Results, path: Path) -> None:
    """One panel for each workload, on its own linear scale."""
    from matplotlib.figure import Figure

    count = len(results.latencies)
    figure = Figure(figsize=(8, 0.6 + 1.05 * count), layout="constrained")
    figure.suptitle(f"Median time of a request on {results.device}\n{_models(results)}", fontsize=9)
    for axes, each in zip(figure.subplots(count, squeeze=False)[:, 0], results.latencies, strict=True):
        bars = {"hardware floor": (each.floor_ms, "#c9ced6"), "duoscore": (each.median_ms, "#1f6feb")}
        if each.peer:
            bars["peer"] = (each.peer.ms, "#bf8700")
        if each.baselines:
            bars["transformers, shared state"] = (each.baselines.shared_ms, "#8b949e")
            bars["transformers, per question"] = (each.baselines.per_question_ms, "#8b949e")
        times, colours = zip(*bars.values(), strict=True)
        drawn = axes.barh(list(bars), times, color=colours)
        axes.bar_label(drawn, [f"{ms:,.0f} ms" for ms in times], padding=3, fontsize=8)
        axes.set_title(each.workload, loc="left", fontsize=9, fontweight="bold", pad=2)
        axes.set(xticks=[], xlim=(0, 1.15 * max(times)))
        axes.invert_yaxis()
        axes.tick_params(labelsize=8, length=0)
        axes.spines[:].set_visible(False)
    with writing(path) as file:
        figure.savefig(file, dpi=130, format=path.suffix[1:].lower())
