"""The two commands. They import what they need when they run, so that `--help` is instant."""

import logging
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated

import typer

from ...protocol.errors import StartupError
from ...protocol.options import with_settings
from ..settings import CoordinatorSettings

File = Annotated[Path, typer.Argument(help="Requests with `gold`, a table with labels, or saved results; - for stdin.")]
Questions = Annotated[Path | None, typer.Option(help="The questions for every row of a table, as JSON or YAML.")]
State = Annotated[list[str] | None, typer.Option(metavar="COLUMN", help="Repeatable. Default: all but id and labels.")]
Json = Annotated[Path | None, typer.Option("--json", help="Write every figure here; - for stdout.")]
Save = Annotated[Path | None, typer.Option(help="Keep the replies here, to use again without the models.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace outputs that exist.")]


@with_settings
def evaluate(
    settings: CoordinatorSettings,
    file: File,
    questions: Questions = None,
    state: State = None,
    json: Json = None,
    report: Annotated[Path | None, typer.Option(help="Write a self-contained HTML page here.")] = None,
    save: Save = None,
    against: Annotated[Path | None, typer.Option(help="Compare with these saved results of the same requests.")] = None,
    flips: Annotated[bool, typer.Option("--flips", help="Ask each choice again with its options reversed.")] = False,
    overwrite: Overwrite = False,
) -> None:
    """Compare K, U and Duo on labelled requests. Exits with 1 if any row or label cannot be used."""
    logging.basicConfig(format="duoscore: %(message)s")
    inputs = [file, questions, against, Path(settings.calibration).expanduser() if settings.calibration else None]
    _check_outputs({"--json": json, "--report": report, "--save": save}, inputs, overwrite)

    from rich.console import Console

    from . import compare, sources, summary, terminal
    from .report import render

    messages = Console(stderr=True, highlight=False)
    other = sources.load_saved(against, settings, messages) if against else None
    source = sources.Input(file, questions, state or (), save, flips, keep_states=bool(report))
    run = sources.load(source, settings, messages)
    comparison = other and compare.compare(run, other, str(against))
    evaluation = summary.evaluate(run, comparison)
    _write(json, evaluation.model_dump_json(indent=2))
    if report:
        _write(report, render(run, evaluation, file.name))
    if not _takes_stdout(json, report):
        Console(highlight=False).print(terminal.show_evaluation(evaluation))
    messages.print(terminal.show_omissions(evaluation, len(run.cases)), soft_wrap=True)
    raise typer.Exit(1 if evaluation.problems or (comparison and not comparison.labels) else 0)


@with_settings
def calibrate(
    settings: CoordinatorSettings,
    file: File,
    out: Annotated[Path, typer.Option("--out", "-o", help="The file to write, for --calibration.")],
    questions: Questions = None,
    state: State = None,
    tolerance: Annotated[
        float, typer.Option(min=0, max=1, help="The accuracy that a cascade may lose against K: 0.01 is one point.")
    ] = 0.01,
    json: Json = None,
    save: Save = None,
    overwrite: Overwrite = False,
) -> None:
    """Fit temperatures, the mix weight and the cascade's threshold, and show the gain on held-out requests."""
    logging.basicConfig(format="duoscore: %(message)s")
    if settings.calibration:
        raise StartupError("calibrate starts from the models' own answers; leave out --calibration")
    if not tolerance >= 0:
        raise StartupError("--tolerance: must be a number from 0 to 1")
    _check_outputs({"--out": out, "--json": json, "--save": save}, [file, questions], overwrite)

    from rich.console import Console

    from . import fit, origins, sources, terminal

    messages = Console(stderr=True, highlight=False)
    source = sources.Input(file, questions, state or (), save)
    run = sources.load(source, settings, messages)
    gain = fit.calibrate(run, origins.uncalibrated(run, source.name), tolerance)
    _write(out, gain.calibration.model_dump_json(indent=2))
    _write(json, gain.model_dump_json(indent=2))
    if not _takes_stdout(out, json):
        Console(highlight=False).print(terminal.show_gain(gain, out))
    messages.print(terminal.show_omissions(gain, len(run.cases)), soft_wrap=True)
    raise typer.Exit(1 if gain.problems else 0)


def _takes_stdout(*paths: Path | None) -> bool:
    return Path("-") in paths


def _check_outputs(outputs: Mapping[str, Path | None], inputs: Iterable[Path | None], overwrite: bool) -> None:
    from ..files import check_output

    if _takes_stdout(outputs["--save"]):
        raise StartupError("--save: name a file")
    taken: dict[str, str] = {}
    for option, path in outputs.items():
        if path and (first := taken.setdefault(os.path.realpath(path), option)) != option:
            raise StartupError(f"{first} and {option} are both {path}; name another file")
        if path and not _takes_stdout(path):
            check_output(path, inputs, overwrite)


def _write(path: Path | None, text: str) -> None:
    # A file's name need not be UTF-8.
    data = (text + "\n").encode(errors="backslashreplace")
    try:
        if _takes_stdout(path):
            sys.stdout.buffer.write(data)
        elif path:
            path.write_bytes(data)
    except OSError as error:
        raise StartupError(f"cannot write {path}: {error.strerror}") from None
