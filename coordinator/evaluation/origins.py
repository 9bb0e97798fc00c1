"""Which models gave saved results, and whether a calibration had a hand in them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError
from rich.console import Console

from ...protocol.calibration import Model, fingerprint
from ...protocol.errors import StartupError
from ..display import plain
from ..files import runs
from .results import Origin
from .run import Run


def stated(fields: Mapping[str, Any], earlier: Origin | None, where: str) -> Origin:
    """From the first line of a file of `--save`. Several such files may be joined, if their models are the same."""
    try:
        origin = Origin.model_validate(fields)
    except ValidationError:
        raise StartupError(f"{where} is not what this version of `--save` writes") from None
    if earlier not in (None, origin):
        raise StartupError(f"{where} begins the results of other models; compare two runs with --against")
    return origin


def recorded(path: Path) -> Origin | None:
    """From the record that `duoscore score -o` keeps beside its results."""
    try:
        facts = runs.load(path.with_name(f"{path.name}.run"))
    except StartupError:
        return None

    def model(role: str) -> Model | None:
        if not (name := facts.get(f"the model {role}")):
            return None
        format, scheme = facts.get(f"{role}'s format"), facts.get(f"{role}'s scheme")
        return Model(name=name, format=format, scheme=scheme, fingerprint=fingerprint(name))

    k = model("K")
    return k and Origin(K=k, U=model("U"), calibrated=bool(facts.get("the calibration")))


def guessed(run: Run, joined: str | None, names: Sequence[str]) -> Origin | None:
    """From Duo's name, which joins the models' with a plus, or else from the user's `names`."""
    count = 2 if "U" in run.p else 1
    told = [] if not joined else joined.split("+") if count == 2 else [joined]
    if len(names := told if len(told) == count else names) != count:
        return None
    k, *u = (Model(name=name, fingerprint=fingerprint(name)) for name in names)
    # A fitted weight gives a calibration away. Temperatures alone leave no trace.
    weighted = run.paired and not np.allclose(run.p["Duo"], (run.p["K"] + run.p["U"]) / 2, rtol=0, atol=1e-9)
    return Origin(K=k, U=u[0] if u else None, calibrated=weighted or None)


def uncalibrated(run: Run, name: str, messages: Console) -> Origin:
    """The origin of a run that a calibration can be fitted on, or applied to."""
    if run.escalated is not None or "K" not in run.p:
        raise StartupError(f"{name} lacks some of K's answers, as a cascade's results do; use its requests instead")
    if not run.origin:
        raise StartupError(f"{name} does not tell its models' names; give them with --target and --scorer")
    if run.origin.calibrated:
        raise StartupError(f"{name} is calibrated already; use its requests, or results made without --calibration")
    if run.origin.calibrated is None:
        doubt = f"{name} does not say how it was made, so it is taken to be made without --calibration."
        messages.print(plain(doubt, "yellow"), soft_wrap=True)
    # Results of `single_k` hold nothing of the U that was loaded.
    return run.origin if run.paired else run.origin.model_copy(update={"U": None})
