"""The options that change answers, over all the replies of a run."""

from ...protocol.answer_options import FIRST_RELEASE, AnswerOptions, differences
from ...protocol.errors import StartupError
from ...protocol.provenance import Provenance
from ..commands.request_options import RequestOptions, naming_flags

# Stands for the value of an option in which a run's replies differ.
MIXED = "mixed"


def merged(run: AnswerOptions, reply: AnswerOptions) -> AnswerOptions:
    """A run's options, once one more reply has joined it."""
    return {name: value if run.get(name) == reply.get(name) else MIXED for name, value in (run | reply).items()}


def for_calibration(run: AnswerOptions, origin: Provenance) -> tuple[AnswerOptions, tuple[str, ...]]:
    """The `options` and `unchecked` of a calibration that is fitted on a run."""
    mixed = {name for name, value in run.items() if value == MIXED}
    # The first release could fit on rows that differ in its options.
    if refused := sorted(mixed.difference(FIRST_RELEASE)):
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
