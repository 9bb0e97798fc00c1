"""The two commands. They import what they need when they run, so that `--help` is instant."""

import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from ...protocol.cli.options import with_settings
from ...protocol.cli.outputs import check_outputs, is_stream, partial_path, store_path, writing
from ...protocol.errors import StartupError
from ..commands.source_flags import Reuse, with_source
from ..supervision.settings import RunSettings

_FILE = "Requests with `gold`, a table with labels, or saved results; - for stdin."
Json = Annotated[Path | None, typer.Option("--json", help="Write every figure here; - for stdout.")]
Save = Annotated[Path | None, typer.Option(help="Keep the replies here, to use again without the models.")]
Resume = Annotated[bool, typer.Option("--resume", help="Go on with the run that --save was keeping.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace outputs that exist.")]


@with_settings
@with_source(_FILE, "limit")
def evaluate(
    settings: RunSettings,
    source: Any,
    json: Json = None,
    report: Annotated[Path | None, typer.Option(help="Write a self-contained HTML page here.")] = None,
    save: Save = None,
    against: Annotated[Path | None, typer.Option(help="Compare with these saved results of the same requests.")] = None,
    flips: Annotated[bool, typer.Option("--flips", help="Ask each choice again with its options reversed.")] = False,
    overwrite: Overwrite = False,
    resume: Resume = False,
    reuse: Reuse = None,
) -> None:
    """Measure each question's answers against labels. Exits with 1 if any row or label cannot be used."""
    from ..runs.store import only_read

    inputs = [*source.inputs(settings), against, *only_read(reuse or (), save)]
    _check_outputs({"--json": json, "--report": report, "--save": save}, inputs, overwrite, resume)

    from rich.console import Console

    from . import compare, sources, summary
    from .document import as_page, for_terminal
    from .report import blocks, omissions

    messages = Console(stderr=True, highlight=False)
    other = sources.load_saved(against, settings, messages) if against else None
    saving: dict[str, Any] = {"save": save, "overwrite": overwrite, "resume": resume, "reuse": reuse or ()}
    source = sources.Input(**vars(source), **saving, flips=flips, keep_states=bool(report or against))
    run = sources.load(source, settings, messages)
    comparison = other and compare.compare(run, other, str(against))
    evaluation = summary.evaluate(run, comparison)
    _write(json, evaluation.model_dump_json(indent=2))
    if report:
        _write(report, as_page(source.path.name, blocks(run, evaluation, page=True)))
    if not _takes_stdout(json, report):
        Console(highlight=False).print(for_terminal(blocks(run, evaluation, page=False)))
    messages.print(for_terminal(omissions(run)), soft_wrap=True)
    raise typer.Exit(1 if evaluation.problems or (comparison and not comparison.labels) else 0)


@with_settings
@with_source(_FILE)
def calibrate(
    settings: RunSettings,
    source: Any,
    out: Annotated[Path, typer.Option("--out", "-o", help="The file to write, for --calibration.")],
    tolerance: Annotated[
        float, typer.Option(min=0, max=1, help="The accuracy that a cascade may lose against K: 0.01 is one point.")
    ] = 0.01,
    precision: Annotated[
        float | None,
        typer.Option(metavar="P", help="Accept an option only where this share of such answers is right: 0.95."),
    ] = None,
    recall: Annotated[
        float | None,
        typer.Option(metavar="R", help="Accept a noul's no only where this share of the true yeses is kept: 0.95."),
    ] = None,
    agreement: Annotated[
        float | None,
        typer.Option(metavar="A", help="Without labels: fit a cascade that has K's answer this often, such as 0.98."),
    ] = None,
    match_by_id: Annotated[
        bool,
        typer.Option(
            "--match-by-id", help="Also fit questions whose wording varies by row. Such a fit applies to any wording."
        ),
    ] = False,
    json: Json = None,
    save: Save = None,
    overwrite: Overwrite = False,
    resume: Resume = False,
) -> None:
    """Fit each question's probabilities to its labels, and show the gain on held-out requests."""
    if settings.calibration:
        raise StartupError("calibrate starts from the models' own answers; leave out --calibration")
    if not tolerance >= 0:
        raise StartupError("--tolerance: must be a number from 0 to 1")
    for flag, share in (("--precision", precision), ("--recall", recall), ("--agreement", agreement)):
        if share is not None and not 0 < share < 1:
            raise StartupError(f"{flag}: must be above 0 and below 1, such as 0.95")
    if agreement and (precision or recall or json or match_by_id):
        raise StartupError("--agreement uses no labels; leave out --precision, --recall, --match-by-id and --json")
    _check_outputs({"--out": out, "--json": json, "--save": save}, source.inputs(settings), overwrite, resume)

    from rich.console import Console, Group

    from ..commands.display import plain
    from . import fit, gain_report, origins, sources
    from .document import for_terminal
    from .report import omissions
    from .thresholds import Targets

    messages = Console(stderr=True, highlight=False)
    source = sources.Input(**vars(source), save=save, overwrite=overwrite, resume=resume, against_k=bool(agreement))
    run = sources.load(source, settings, messages)
    origin = origins.uncalibrated(run, source.name)
    if agreement:
        from ..agreement.service import certified

        calibration, lines = certified(run, origin, agreement)
        lines.append(f"To use it, serve the same models with --drafter and --calibration {out}.")
        shown = Group(*map(plain, lines))
    else:
        gain = fit.calibrate(
            run, origin, tolerance, Targets(precision, recall) if precision or recall else None, match_by_id
        )
        calibration, shown = gain.calibration, for_terminal(gain_report.blocks(gain, out))
        _write(json, gain.model_dump_json(indent=2))
    _write(out, calibration.model_dump_json(indent=2))
    if not _takes_stdout(out, json):
        Console(highlight=False).print(shown)
    messages.print(for_terminal(omissions(run)), soft_wrap=True)
    raise typer.Exit(1 if run.omissions.problems else 0)


def _takes_stdout(*paths: Path | None) -> bool:
    return Path("-") in paths


def _check_outputs(
    outputs: Mapping[str, Path | None], inputs: Iterable[Path | None], overwrite: bool, resume: bool
) -> None:
    if _takes_stdout(save := outputs["--save"]):
        raise StartupError("--save: name a file")
    if len(printed := [option for option, path in outputs.items() if _takes_stdout(path)]) > 1:
        raise StartupError(f"{printed[0]} and {printed[1]} are both -; name a file for one")
    files = {option: path for option, path in outputs.items() if option not in printed}
    if save and save.name and not is_stream(save):
        files["--save's working file"] = partial_path(save)
        files["--save's working store"] = store_path(partial_path(save))
        files["--save's store"] = store_path(save)
    # Results of `score` are read together with their store.
    inputs = [path for path in inputs if path]
    inputs += [store_path(path) for path in inputs if path.name]
    check_outputs(files, inputs, overwrite=True)
    # `--save` has rules of its own, since it can resume.
    check_outputs({option: path for option, path in files.items() if not option.startswith("--save")}, (), overwrite)


def _write(path: Path | None, text: str) -> None:
    # A file's name need not be UTF-8.
    data = (text + "\n").encode(errors="backslashreplace")
    if _takes_stdout(path):
        sys.stdout.buffer.write(data)
    elif path:
        with writing(path) as file:
            file.write(data)
