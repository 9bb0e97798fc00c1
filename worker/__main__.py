"""`python -m duoscore.worker`."""

import signal

import typer

from ..protocol.options import with_settings
from ..protocol.settings import Settings
from .transports import stdio
from .transports.process import Output

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
@with_settings
def worker(settings: Settings) -> None:
    """Loads the models, prints the ready line, then answers each JSON line on stdin with one on stdout."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    stdio.serve(settings, Output())


if __name__ == "__main__":
    app(prog_name="duoscore worker")
