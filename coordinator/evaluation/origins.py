"""Which models and options gave a run's answers, and whether a calibration had a hand in them."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ...protocol import migrate
from ...protocol.answer_options import AnswerOptions, differences
from ...protocol.cli.outputs import store_path
from ...protocol.errors import StartupError
from ...protocol.provenance import ModelProvenance, Provenance
from ..commands.request_options import RequestOptions, naming_flags
from ..runs.store import Manifest, manifest_of
from .run import Run

# Stands for the value of an option in which a run's replies differ.
MIXED = "mixed"
# The rows of one fit may differ in these options.
_MAY_BE_MIXED = ("_debias", "_opt", "_read_twice")


def stated(fields: Mapping[str, Any], earlier: Provenance | None, where: str) -> Provenance:
    """From the first line of a file of `--save`. Several such files may be joined, if their runs are alike."""
    try:
        origin = Provenance.model_validate(migrate.saved_header(dict(fields)))
    except ValidationError:
        raise StartupError(f"{where} is not what this version of `--save` writes") from None
    if not earlier:
        return origin
    if changed := naming_flags(differences(earlier.options, origin.options)):
        raise StartupError(f"{where} begins results with other options: {changed}; compare two runs with --against")
    if earlier.differences(origin) or earlier.calibrated != origin.calibrated:
        raise StartupError(f"{where} begins the results of other models; compare two runs with --against")
    return earlier if earlier.unrecorded else origin


def recorded(path: Path, note: Callable[[str], object]) -> Manifest | None:
    """The manifest that `duoscore score -o` keeps beside its results, unless other results have taken their place."""
    try:
        manifest = manifest_of(path) if path.is_file() else None
    except StartupError as error:
        note(f"{error}. It is ignored.")
        return None
    if manifest and not manifest.describes(path):
        note(f"{store_path(path)} is ignored, since {path} has been replaced or edited since that run.")
        return None
    return manifest


def guessed(run: Run, joined: str | None, names: Sequence[str], calibrated: bool) -> Provenance | None:
    """From Duo's name, which joins the models' with a plus, or else from `names`. Neither tells the weights."""
    count = 2 if "U" in run.p else 1
    told = [] if not joined else joined.split("+") if count == 2 else [joined]
    if len(names := told if len(told) == count else names) != count:
        return None
    k, *u = (ModelProvenance(name=name) for name in names)
    unrecorded = migrate.unrecorded_options(run.options)
    return Provenance(K=k, U=u[0] if u else None, calibrated=calibrated, options=run.options, unrecorded=unrecorded)


def uncalibrated(run: Run, name: str) -> Provenance:
    """The origin of a run that a calibration can be fitted on, or applied to."""
    if run.escalated is not None or "K" not in run.p:
        raise StartupError(
            f"{name} is from a cascade, --agreement or single_u, where K need not answer every row; use its requests"
        )
    if not run.origin:
        raise StartupError(f"{name} does not tell its models' names; give them with --target and --scorer")
    if run.origin.calibrated:
        raise StartupError(f"{name} is calibrated already; use its requests, or results made without --calibration")
    # Results of `single_k` hold nothing of the U that was loaded.
    return run.origin if run.paired else run.origin.model_copy(update={"U": None})


def merged(run: AnswerOptions, reply: AnswerOptions) -> AnswerOptions:
    """A run's options, once one more reply has joined it."""
    return {name: value if run.get(name) == reply.get(name) else MIXED for name, value in (run | reply).items()}


def for_calibration(run: AnswerOptions, origin: Provenance) -> tuple[AnswerOptions, tuple[str, ...]]:
    """The `options` and `unchecked` of a calibration that is fitted on a run."""
    mixed = {name for name, value in run.items() if value == MIXED}
    if refused := sorted(mixed.difference(_MAY_BE_MIXED)):
        raise StartupError(
            f"the rows differ in {' and '.join(refused)}, and a calibration holds for one value only; "
            "split the file, and calibrate each part"
        )
    unchecked = mixed.union(origin.unrecorded)
    return {name: value for name, value in run.items() if name not in unchecked}, tuple(sorted(unchecked))


def check_flags(flags: RequestOptions, run: AnswerOptions, origin: Provenance | None, file: str) -> None:
    """Refuses flags that did not give these saved replies. A flag that is left out asks for nothing."""
    saved, wanted = origin.options if origin else run, flags.recorded()
    ignoring = {name for name in saved if name not in flags.fields}
    ignoring |= {name for name in flags.fields if run.get(name) == wanted.get(name)}
    if changed := differences(saved, wanted, ignoring):
        raise StartupError(
            f"{file} holds results that were made with other options: {naming_flags(changed)}; "
            "leave out those flags, or use the requests instead of the results"
        )
