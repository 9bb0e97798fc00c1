"""The `duoscore` command. Each command imports what it needs, so that `--help` is instant."""

import functools
import itertools
import os
import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from ...protocol.cli.help import HELP_OPTIONS, Command
from ...protocol.cli.options import set_up_log, with_settings
from ...protocol.cli.terminal import printable
from ...protocol.errors import DuoscoreError, StartupError
from ..evaluation import commands as evaluation
from ..supervision.settings import CoordinatorSettings, RunSettings
from .source_flags import Reuse, with_source

app = typer.Typer(
    help="Typed questions about a state, answered with probabilities by two models.",
    no_args_is_help=True,
    context_settings=HELP_OPTIONS,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"duoscore {version('duoscore')}")
        raise typer.Exit


@app.callback()
def _before_a_command(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


class _RayCommand(Command):
    """Lets `--ray` go without its address, which typer cannot declare."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        pairs = itertools.zip_longest(args, args[1:], fillvalue="")
        filled = ["--ray=local" if this == "--ray" and not _ADDRESS.fullmatch(then) else this for this, then in pairs]
        return super().parse_args(ctx, filled)


_ADDRESS = re.compile(r"auto|local|.*:\d+|\w+://.*|\d+(\.\d+){3}")
_SCORED_FILE = "JSON, JSON lines, CSV, TSV, a workbook or Parquet; - for stdin."
_RAY = "Many workers, on Ray"
_Ray = Annotated[
    str | None,
    typer.Option(metavar="[ADDRESS]", help="HOST:PORT, auto, or no address for this machine.", rich_help_panel=_RAY),
]
_Workers = Annotated[
    int | None,
    typer.Option(
        min=1, help="With --ray, how many. Default: one for each GPU, or without any, each node.", rich_help_panel=_RAY
    ),
]


def _prepare_ray(address: str | None, workers: int | None) -> None:
    if address:
        from ..cluster.connection import load_ray

        load_ray(address)
    elif workers:
        raise StartupError("--workers needs --ray")


@app.command(cls=_RayCommand)
@with_settings
@with_source(_SCORED_FILE, "kind", "instruction", "max_tokens_per_doc", "swap", "keep", "limit")
def score(
    settings: RunSettings,
    source: Any,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="Write the results here: .jsonl, .csv, .tsv or .parquet.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with that file where its run stopped.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace that file if it exists.")] = False,
    reuse: Reuse = None,
    agreement: Annotated[
        float | None,
        typer.Option(metavar="A", help="Let a cheap stage answer where it is sure, and certify this agreement: 0.98."),
    ] = None,
    student: Annotated[
        str | None, typer.Option(metavar="MODEL", help="With --agreement: an embedding model, as the cheap stage.")
    ] = None,
    seed: Annotated[
        int | None, typer.Option(min=0, help="With --agreement: fixes its random samples.", rich_help_panel="Agreement")
    ] = None,
    ray: _Ray = None,
    workers: _Workers = None,
) -> None:
    """Score a file of requests or a table: bars on a terminal, JSON lines otherwise. Exits with 1 if any row fails."""
    from ..agreement.promise import Promise
    from ..runs.score import score_file

    how: dict[str, Any] = {"overwrite": overwrite, "resume": resume, "reuse": reuse or ()}
    how["promise"] = Promise.of(agreement, student, seed)
    if ray and settings.server:
        raise StartupError("--ray starts workers, and --server uses a running service; pass one")
    _prepare_ray(ray, workers)
    if ray:
        from ..cluster.pool import Pool

        how["backend"] = functools.partial(Pool, ray, workers)
    raise typer.Exit(score_file(settings, source, None if str(out) == "-" else out, **how))


@app.command(cls=_RayCommand)
@with_settings
def serve(
    settings: CoordinatorSettings,
    http: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Port 0 takes a free one. Default, without --zmq: 127.0.0.1:8000."),
    ] = None,
    zmq: Annotated[str | None, typer.Option(metavar="ENDPOINT", help="Such as tcp://127.0.0.1:5555.")] = None,
    api_key: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY", help="A Bearer key for HTTP callers; repeatable. Or DUO_API_KEY, one on each line."
        ),
    ] = None,
    curve_keys: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Encrypt ZMQ, and admit only this folder's keys.")
    ] = None,
    insecure: Annotated[bool, typer.Option("--insecure", help="Allow addresses beyond loopback without keys.")] = False,
    ray: _Ray = None,
    workers: _Workers = None,
) -> None:
    """Run the service over HTTP, ZMQ or both, until SIGTERM."""
    from ..serving.callers import api_keys
    from ..serving.serve import Fronts, run

    set_up_log(settings.log_level or "info", timestamps=True)
    if ray and zmq:
        raise StartupError("--ray serves HTTP only; leave out --zmq")
    _prepare_ray(ray, workers)
    address = http or "127.0.0.1:8000"
    if ray:
        from ..cluster import service

        service.run(settings, ray, workers, address, api_keys(api_key), insecure)
    else:
        run(settings, Fronts(http if zmq else address, zmq, api_keys(api_key), curve_keys, insecure))


@app.command(cls=Command)
@with_settings
def probe(
    settings: CoordinatorSettings,
    tokens: Annotated[int | None, typer.Option(min=1, help="The size of the pass.")] = None,
) -> None:
    """Time a pass eagerly and as a CUDA graph, and both models in turn and on two streams."""
    from rich.console import Console

    from ..runs.backends import start_worker
    from .display import show_probe

    with start_worker(settings, Console(stderr=True)) as duo:
        try:
            Console().print(show_probe(duo.probe(tokens)))
        except DuoscoreError as error:
            sys.exit(printable(f"duoscore: {error}"))


@app.command()
def keys(folder: Annotated[Path, typer.Argument(help="A new folder.")]) -> None:
    """Make CURVE keys for a ZMQ service and its clients."""
    import zmq.auth

    os.umask(0o077)
    try:
        folder.mkdir(parents=True)
    except OSError as error:
        sys.exit(printable(f"duoscore: cannot make {folder}: {error.strerror}"))
    for name in ("server", "client"):
        zmq.auth.create_certificates(folder, name)
    print(f"Serve with --curve-keys {folder}. A client needs server.key and client.key_secret from it.")


def _hand_over(name: str, module: str, summary: str) -> None:
    """Adds a command that needs torch, and therefore replaces this process with its module."""

    @app.command(
        name,
        help=summary,
        add_help_option=False,
        context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
    )
    def _(context: typer.Context) -> None:
        os.execv(sys.executable, [sys.executable, "-P", "-m", f"duoscore.{module}", *context.args])


app.command("eval", cls=Command)(evaluation.evaluate)
app.command(cls=Command)(evaluation.calibrate)
_hand_over("fit", "worker.fit", "Predict the GPU memory that models need, without downloading their weights.")
_hand_over("worker", "worker", "Run the worker itself: JSON lines on stdin and stdout, or on --bind ENDPOINT.")
_hand_over("bench", "bench", "Run the benchmark.")


def main() -> None:
    app(prog_name="duoscore")
