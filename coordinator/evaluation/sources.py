"""From a file of labelled requests, or of saved results, to a `Run`."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError
from pydantic_core import from_json
from rich.console import Console

from ...protocol.calibration import Calibration
from ...protocol.errors import DuoscoreError, StartupError
from ...protocol.question_fit import mismatch_warning
from ...protocol.settings import Limits
from ..commands.display import plain
from ..commands.request_options import check_calibration
from ..runs.backends import backend_of
from ..runs.outputs import Output
from ..runs.reader import Reader
from ..runs.run import running
from ..supervision.settings import CoordinatorSettings
from ..tables import Row, Source
from . import origins, scoring
from .collect import Collector
from .results import Omissions, Result
from .run import Run
from .saving import output_for, shortfall

# A reply can be several times as long as its request.
_RESULT_GROWTH = 8


@dataclass(frozen=True)
class Input(Source):
    """`save` keeps the replies, `flips` asks again with reversed options, and `keep_states` is for a report."""

    save: Path | None = None
    flips: bool = False
    keep_states: bool = False
    overwrite: bool = False
    resume: bool = False
    reuse: Sequence[Path] = ()
    # For a comparison with K's answers, which needs no labels.
    against_k: bool = False


def load(source: Input, settings: CoordinatorSettings, messages: Console) -> Run:
    """Runs the models only if the file holds requests. The run is under `settings.calibration` either way."""
    calibration = Calibration.load(settings.calibration) if settings.calibration else None
    if source.resume and not (source.save and source.is_file):
        raise StartupError("--resume needs --save OUT, and a regular file as the input")
    if source.flips and calibration and calibration.questions:
        raise StartupError("--flips changes the questions that the calibration was fitted on; leave out --calibration")
    output = output_for(source.save, source.inputs(settings), source.overwrite, source.resume)
    is_saved, rows = _open(reader := Reader(source, settings, output.resumed), settings, messages)
    if not is_saved:
        return _score(source, reader, rows, output, settings, messages)
    for flag, given in {"--save": source.save, "--reuse": source.reuse, "--limit": source.limit}.items():
        if given:
            raise StartupError(f"{flag}: {source.name} holds results already")
    if settings.target:
        messages.print(plain(f"{source.name} holds results, so no model is run."), soft_wrap=True)
    run = _read(source, rows, [model.name for model in settings.models()] if settings.target else [], messages)
    reader.check()
    if source.flips and np.isnan(list(run.flipped.values())).all():
        raise StartupError(f"--flips: {source.name} holds no answers to reversed options; evaluate its requests")
    origins.check_flags(source.options, run.options, run.origin, source.name)
    if calibration:
        origin = origins.uncalibrated(run, source.name)
        calibration.check_models(origin.K, origin.U)
        check_calibration(calibration, run.options)
        calibration.check_state(origin)
        _check_questions(run, calibration, source.name)
        return run.calibrated(calibration)
    return run


def _check_questions(run: Run, calibration: Calibration, file: str) -> None:
    """Warns as a worker would of each reply whose question shares only its id with a fitted one."""
    others = []
    for index, (wording, fit) in enumerate(zip(run.wordings, run.fits(calibration), strict=True)):
        name = run.questions[wording.question][0]
        if (named := calibration.questions.get(name)) and fit is not named:
            if named.digest and not wording.digest:
                raise StartupError(
                    f"{file} does not record how {name!r} was worded, so --calibration may be for another question; "
                    "evaluate the requests instead"
                )
            others.append(index)
    labels = np.flatnonzero(np.isin(run.wording, others))
    for label in labels[np.unique(run.request[labels], return_index=True)[1]]:
        run.warned.add(run.cases[run.request[label]].line, [mismatch_warning(run.questions[run.question[label]][0])])


def load_saved(path: Path, limits: Limits, messages: Console) -> Run:
    is_saved, rows = _open(Reader(Input(path), limits, None), limits, messages)
    if not is_saved:
        raise StartupError(f"--against: {path} holds no results; write them with `duoscore eval --save`")
    run = _read(Input(path), rows, [], messages)
    if problems := run.omissions.problems:
        _note(messages, f"--against: {path}, line {problems[-1].line}: {problems[-1].error} ({len(problems):,} in all)")
    return run


def _note(messages: Console, text: str) -> None:
    messages.print(plain(text, "dim"), soft_wrap=True)


def _open(reader: Reader, limits: Limits, messages: Console) -> tuple[bool, Iterator[Row]]:
    """Whether the file holds results, and its rows."""
    wide = limits.model_copy(update={"max_line_bytes": _RESULT_GROWTH * limits.max_line_bytes})
    rows = reader.rows(partial(_note, messages), limits if reader.source.questions else wide)
    head: list[Row] = []
    for row in rows:
        head.append(row)
        if (fields := row.fields) is not None:
            is_reply = "questions" not in fields and fields.get("status") in ("ok", "error")
            is_saved = is_reply or ("saved" in fields and "state" not in fields)
            return is_saved, itertools.chain(head, rows)
    return False, iter(head)


def _score(
    source: Input, reader: Reader, rows: Iterator[Row], output: Output, settings: CoordinatorSettings, messages: Console
) -> Run:
    omissions = Omissions()
    rows = scoring.labelled(rows, settings, omissions, source.against_k)
    if not (first := next(rows, None)):
        raise _nothing(source, omissions)
    rows, collector = itertools.chain([first], rows), Collector(omissions, source.keep_states, source.against_k)
    if source.is_file and not source.against_k:
        scoring.check_numbering(reader.source, settings, collector.numbering)
    backend, facts = backend_of(settings, messages, source.options), {"--flips": "on" if source.flips else "off"}

    def expected() -> int | None:
        """The rows to come are taken to have labels as often as those so far."""
        total = run.expected_rows()
        return total and round(total * (1 - omissions.unlabelled / reader.count))

    with running(settings, reader, rows, backend, output, source.reuse, messages, facts) as run:
        answered = run.answer(scoring.job_of(row, source.flips) for row in run.rows)
        for result in run.results(answered, expected):
            _add(collector, omissions, result, result["line"])
    for text in run.summary():
        messages.print(plain(text), soft_wrap=True)
    if not collector:
        raise _nothing(source, omissions)
    return collector.run(run.manifest.provenance, reader.questions)


def _read(source: Input, rows: Iterator[Row], names: list[str], messages: Console) -> Run:
    """`names` stand in where the results do not tell their models."""
    omissions, origin, joined, calibrated = Omissions(), None, None, False
    collector = Collector(omissions, source.keep_states, source.against_k)
    # The latest first line of a file of `--save`, and how many lines have followed it.
    first_line, found, number, questions = {}, 0, 0, {}
    for row in rows:
        found, number = found + 1, row.number
        try:
            if row.error:
                raise row.error
            fields = from_json(row.line)
        except (DuoscoreError, ValueError) as error:
            omissions.add(number, f"this line of the results is damaged: {error}")
            continue
        if "saved" in fields:
            origin = origins.stated(fields, origin, f"{source.name}, line {number},")
            omissions.add(number, *filter(None, [shortfall(first_line, found - 1)]))
            first_line, found = fields, 0
            questions |= fields["questions"] if isinstance(fields.get("questions"), dict) else {}
        elif result := _add(collector, omissions, fields, number):
            joined, calibrated = joined or (result.Duo and result.Duo.model), calibrated or result.calibrated
    if not origin and (manifest := origins.recorded(source.path, partial(_note, messages))):
        origin, questions = manifest.provenance, manifest.questions
        if manifest.digests:
            first_line = {"replies": manifest.finished and manifest.finished.rows}
    omissions.add(number + 1, *filter(None, [shortfall(first_line, found)]))
    if not collector:
        raise _nothing(source, omissions)
    run = collector.run(origin, questions)
    return run if run.origin else replace(run, origin=origins.guessed(run, joined, names, calibrated))


def _add(collector: Collector, omissions: Omissions, fields: dict[str, Any], number: int) -> Result | None:
    line = fields["line"] if isinstance(fields.get("line"), int) else number
    if fields.get("status") == "error":
        return omissions.add(line, str(fields.get("error")))
    if isinstance(again := fields.get("reversed"), dict) and again.get("status") == "error":
        omissions.add(line, f"with reversed options: {again.get('error')}")
    try:
        result = Result.model_validate(fields | {"line": line})
    except ValidationError as error:
        first = error.errors()[0]
        return omissions.add(line, f"this is no scored reply: {'.'.join(map(str, first['loc']))}: {first['msg']}")
    collector.add(result)
    return result


def _nothing(source: Input, omissions: Omissions) -> StartupError:
    if problem := min(omissions.problems, key=lambda problem: problem.line, default=None):
        cause = plain(f"the first of {len(omissions.problems):,} problems is on line {problem.line}: {problem.error}")
        return StartupError(f"{source.name} has no label that can be used; {cause}")
    where = "a column named as its question's id" if source.questions else '`"gold": {"question id": label}`'
    return StartupError(f"{source.name} has no labels; a row's label goes in {where}")
