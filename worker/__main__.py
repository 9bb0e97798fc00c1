"""`python -m duoscore.worker`."""

import asyncio
import gc
import signal
from pathlib import Path
from typing import Annotated

import typer

from ..protocol.cli.help import Command
from ..protocol.cli.options import with_settings
from ..protocol.errors import StartupError
from ..protocol.replies import ErrorReply
from ..protocol.settings import Settings
from .transports import link, sandbox, stdio
from .transports.process import Output

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command(cls=Command)
@with_settings
def worker(
    settings: Settings,
    bind: Annotated[
        str | None, typer.Option(metavar="ENDPOINT", help="Answer on this ZMQ endpoint, not on stdin and stdout.")
    ] = None,
    curve_keys: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Encrypt --bind, and admit only this folder's keys.")
    ] = None,
    insecure: Annotated[bool, typer.Option("--insecure", help="Allow --bind beyond loopback without keys.")] = False,
    parent: Annotated[int | None, typer.Option(hidden=True, help="The process id of the coordinator.")] = None,
) -> None:
    """Loads the models, prints the ready line, then answers each JSON line on stdin with one on stdout."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Garbage collections while torch is imported would delay the start by about a second.
    gc.set_threshold(200_000)
    output = Output()
    if parent is not None:
        sandbox.enter(parent)
    try:
        if parent is not None:
            link.serve_coordinator(settings, output, bind)
        elif bind:
            asyncio.run(link.serve_clients(settings, output, bind, curve_keys, insecure))
        else:
            stdio.serve(settings, output)
    except StartupError as error:
        if parent is None:
            raise
        output.write(ErrorReply.of(error).line() + b"\n")
        raise typer.Exit(2) from None


if __name__ == "__main__":
    app(prog_name="duoscore worker")
