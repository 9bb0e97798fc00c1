"""`calibrate --agreement`: the threshold of a cascade that agrees with K on future traffic like a sample."""

import numpy as np
from scipy import stats

from ...protocol.calibration import Calibration, Tempered
from ...protocol.errors import StartupError
from ...protocol.provenance import Provenance
from ..evaluation.cascade import Cascade
from ..evaluation.fixed_sequence import fewest_trials, last_passing
from ..evaluation.origins import for_calibration
from ..evaluation.run import Run
from .promise import LOPSIDED, RISK, guarantee, recalls

# Strictest first. Most confidences of a good model lie just under 1.
_THRESHOLDS = np.unique(np.r_[np.linspace(0, 1, 501), 1 - np.geomspace(1e-9, 0.05, 200), 1.01].round(10))[::-1]


def certified(run: Run, origin: Provenance, agreement: float) -> tuple[Calibration, list[str]]:
    """The calibration, and what to tell the user. The labels of `run` are ignored."""
    if not origin.U:
        raise StartupError("--agreement needs the answers of both K and U; score the sample with --scorer")
    sureness, differs = Cascade(run).sureness, run.picks["U"] != run.picks["K"]
    answers, p_values = run.slot_class[run.picks["K"]], np.zeros(len(_THRESHOLDS))
    for (name, type), labels in zip(run.questions, run.members, strict=True):
        is_yes = (run.picks["K"] == run.starts)[labels]
        sides = {"yeses": labels[is_yes], "noes": labels[~is_yes]} if type == "noul" else {"answers": labels}
        for what, side in sides.items():
            if len(side) < (needed := fewest_trials(agreement, RISK)):
                raise StartupError(
                    f"--agreement {agreement} needs {needed:,} of K's {what} to {name!r}, and the sample has "
                    f"{len(side):,}; give a larger sample, or leave that question out"
                )
            wrong = np.sort(sureness[side][differs[side]])
            errors = len(wrong) - np.searchsorted(wrong, _THRESHOLDS)
            # One threshold serves all sides and must pass the test of each, so the risk needs no splitting.
            p_values = np.maximum(p_values, stats.binom.cdf(errors, len(side), 1 - agreement))
    threshold = float(_THRESHOLDS[last_passing(p_values, RISK) or 0])

    covered, lines, kept = {}, [f"The threshold is {threshold:.9g}."], sureness >= threshold
    for index, ((name, type), labels) in enumerate(zip(run.questions, run.members, strict=True)):
        classes, counts = np.unique(answers[labels], return_counts=True)
        if type != "noul" and counts.max() >= agreement * len(labels):
            lines.append(f"{name}: K will answer every request, since {LOPSIDED}.")
            continue
        digests = {wording.digest for wording in run.wordings if wording.question == index}
        covered[name] = digests.pop() if len(digests) == 1 else None
        lost = np.bincount(answers[labels][(kept & differs)[labels]], minlength=len(run.classes))[classes]
        lines += [
            f"{name}: K would answer {1 - kept[labels].mean():.1%} of these {len(labels):,} requests. "
            f"On traffic like them, {guarantee(type, agreement, 'K')}",
            recalls([run.classes[each][1] for each in classes], 1 - lost / counts),
        ]
    k, u = (Tempered(**model.model_dump(), temperatures={}) for model in (origin.K, origin.U))
    options, unchecked = for_calibration(run.options, origin)
    calibration = Calibration(
        K=k,
        U=u,
        threshold=threshold,
        agreement=agreement,
        tempered=covered,
        options=options,
        unchecked=unchecked,
        state_columns=origin.state_columns,
        state_keys=origin.state_keys,
    )
    return calibration, lines
