"""The `duoscore` command. Each command imports what it needs, so that `--help` is instant."""

import logging
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from ..protocol.errors import DuoscoreError
from ..protocol.options import with_settings
from .evaluation import commands as evaluation
from .settings import CoordinatorSettings

app = typer.Typer(
    help="Typed questions about a state, answered with probabilities by two models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command()
@with_settings
def score(
    settings: CoordinatorSettings,
    file: Annotated[Path, typer.Argument(help="JSON lines, one request on each; - for stdin.")],
    out: Annotated[Path | None, typer.Option("--out", "-o", help="Write the replies here, as JSON lines.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace that file if it exists.")] = False,
) -> None:
    """Score a file of requests: bars on a terminal, JSON lines otherwise. Exits with 1 if any row fails."""
    from .score import score_file

    logging.basicConfig(format="duoscore: %(message)s")
    raise typer.Exit(score_file(settings, file, None if str(out) == "-" else out, overwrite))


@app.command()
@with_settings
def serve(
    settings: CoordinatorSettings,
    http: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Port 0 takes a free one. Default, without --zmq: 127.0.0.1:8000."),
    ] = None,
    zmq: Annotated[str | None, typer.Option(metavar="ENDPOINT", help="Such as tcp://127.0.0.1:5555.")] = None,
    api_key: Annotated[
        str | None, typer.Option(envvar="DUO_API_KEY", help="The Bearer key that HTTP callers must send.")
    ] = None,
    curve_keys: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Encrypt ZMQ, and admit only this folder's keys.")
    ] = None,
    insecure: Annotated[bool, typer.Option("--insecure", help="Allow addresses beyond loopback without keys.")] = False,
) -> None:
    """Run the service over HTTP, ZMQ or both, until SIGTERM."""
    from .serve import Fronts, run

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("duoscore").setLevel(logging.INFO)
    run(settings, Fronts(http or (None if zmq else "127.0.0.1:8000"), zmq, api_key, curve_keys, insecure))


@app.command()
@with_settings
def probe(
    settings: CoordinatorSettings,
    tokens: Annotated[int | None, typer.Option(min=1, help="The size of the pass.")] = None,
) -> None:
    """Time a pass eagerly and as a CUDA graph, and both models in turn and on two streams."""
    from rich.console import Console

    from .display import show_probe
    from .score import start

    with start(settings, Console(stderr=True)) as duo:
        try:
            Console().print(show_probe(duo.probe(tokens)))
        except DuoscoreError as error:
            sys.exit(f"duoscore: {error}")


@app.command()
def keys(folder: Annotated[Path, typer.Argument(help="A new folder.")]) -> None:
    """Make CURVE keys for a ZMQ service and its clients."""
    import zmq.auth

    os.umask(0o077)
    try:
        folder.mkdir(parents=True)
    except OSError as error:
        sys.exit(f"duoscore: cannot make {folder}: {error.strerror}")
    for name in ("server", "client"):
        zmq.auth.create_certificates(folder, name)
    print(f"Serve with --curve-keys {folder}. A client needs server.key and client.key_secret from it.")


def _hand_over(name: str, summary: str) -> None:
    """Adds a command that needs torch, and therefore replaces this process with its module."""

    @app.command(
        name,
        help=summary,
        add_help_option=False,
        context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
    )
    def _(context: typer.Context) -> None:
        os.execv(sys.executable, [sys.executable, "-P", "-m", f"duoscore.{name}", *context.args])


app.command("eval")(evaluation.evaluate)
app.command()(evaluation.calibrate)
_hand_over("worker", "Run the worker itself: JSON lines on stdin and stdout, or on --bind ENDPOINT.")
_hand_over("bench", "Run the benchmark.")


def main() -> None:
    app(prog_name="duoscore")
