"""What a run says at its end: what it reused, and under `--limit` what the whole file would cost."""

from collections.abc import Iterator
from datetime import timedelta

from rich.filesize import decimal

from .manifest import in_flags
from .run import Run


def savings(run: Run) -> Iterator[str]:
    """What was looked up, and why the rest was not."""
    work = run.pipeline.work
    total = work.computed + work.reused + work.repeated
    if run.earlier and total:
        causes = {
            "for new, changed or failed rows": work.of_new_rows,
            "for other questions, options or models": work.computed - work.of_new_rows,
        }
        computed = " and ".join(f"{count:,} {cause}" for cause, count in causes.items() if count)
        yield f"Reused {work.reused:,} of {total:,} answers." + (f" Computed {computed}." if computed else "")
    for path, earlier in run.earlier.items():
        # Answers are stored before any calibration, and without their model's role.
        same = {name: getattr(run.manifest.provenance, name) for name in ("calibration", "drafter")}
        if work.computed and (changed := earlier.model_copy(update=same).differences(run.manifest.provenance)):
            yield f"Since {path}, this has changed: {in_flags(changed)}."
    if work.repeated:
        source = "the stopped run or an earlier row" if run.output.resumed else "an earlier row with the same state"
        yield f"Took {work.repeated:,} of {total:,} answers from {source}."


def projection(run: Run) -> Iterator[str]:
    """The cost of the rows that were read, scaled to the whole input."""
    read, total = run.reader.count, run.reader.total if run.reader.source.limit else None
    if not total or total <= read or run.output.resumed:
        return
    scale = total / read
    costs = [str(timedelta(seconds=round(scale * run.seconds)))]
    costs += [f"{scale * tokens:,.0f} tokens of {role}" for role, tokens in run.pipeline.work.tokens.items()]
    if disk := run.output.row_bytes() + run.stored_bytes:
        costs.append(f"{decimal(round(scale * disk))} of disk")
    listed = " and ".join(filter(None, [", ".join(costs[:-1]), costs[-1]]))
    yield f"At this rate, all {total:,} rows would take about {listed}."
