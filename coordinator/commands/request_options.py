"""Options of a request that a flag sets for every row of a file. An option's declaration names its flag."""

import io
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

from ...protocol.answer_options import AnswerOptions, answer_options
from ...protocol.calibration import Calibration
from ...protocol.errors import DuoscoreError, InvalidRequest, StartupError, TooLarge
from ...protocol.link.frames import error_of
from ...protocol.link.lines import decode
from ...protocol.requests import OPTIONS, QuestionRequest, validate
from ...protocol.settings import Limits
from ..api.calls import encode
from ..api.window import Submit, ask

# By the request's field.
FLAGS = {name: option.flag for name, option in OPTIONS.items() if option.flag}

# What `score --kind` can do to each row, in place of asking it questions.
RowKind = Literal["classify", "rerank", "embed"]
# The flags that only `score` has, by the request's field.
KIND_FLAGS = {"_kind": "--kind", "instruction": "--instruction", "max_tokens_per_doc": "--max-tokens-per-doc"}
_SMALLEST: dict[RowKind | None, dict[str, Any]] = {
    None: {"state": "", "questions": {"q": {"type": "noul", "instructions": "?"}}},
    "classify": {"input": "?"},
    "embed": {"input": "?"},
    "rerank": {"query": "?", "documents": ["?"]},
}


@dataclass(frozen=True)
class RequestOptions:
    """The options for each row that has no value of its own."""

    # As on the wire, such as `{"_system": "Be strict."}`.
    fields: Mapping[str, Any] = field(default_factory=dict)
    # The files that they were read from.
    files: tuple[Path, ...] = ()

    @classmethod
    def of(cls, given: Mapping[str, Any], limits: Limits) -> Self:
        """From the flags' values, by field. Each file is read once, here, so it may be a pipe."""
        files = {name: path for name, path in given.items() if isinstance(path, Path)}
        texts = {name: _read_text(FLAGS[name], path, limits) for name, path in files.items()}
        options = cls({name: x for name, x in given.items() if x is not None} | texts, tuple(files.values()))
        return options._validated(limits)

    def with_kind(self, kind: RowKind | None, limits: Limits, **for_kind: Any) -> Self:
        """These options and the values of `KIND_FLAGS`."""
        given = {name: x for name, x in for_kind.items() if x is not None}
        if "instruction" in given and kind not in ("rerank", "embed"):
            raise StartupError("--instruction needs --kind rerank or --kind embed")
        given = {"_kind": kind, **given} if kind else given
        return replace(self, fields={**self.fields, **given})._validated(limits) if given else self

    @property
    def kind(self) -> RowKind | None:
        """In `score_table`, `_kind` may instead choose which models answer the questions."""
        return kind if (kind := self.fields.get("_kind")) in _SMALLEST else None

    def _validated(self, limits: Limits) -> Self:
        try:
            validate(self._smallest_request(), limits)
        except DuoscoreError as error:
            raise StartupError(naming_flags(str(error))) from None
        return self

    def _smallest_request(self) -> dict[str, Any]:
        """A request with these options and next to nothing else. If it is refused, every row would be."""
        return {**_SMALLEST[self.kind], **self.fields}

    def recorded(self) -> AnswerOptions:
        """Those that change answers, as a reply would record them."""
        return answer_options(validate(self._smallest_request(), Limits()))

    def try_on(self, submit: Submit) -> None:
        """Stops a run if a worker refuses these options. Only the worker knows what each format takes.

        `explain` asks it without running a model. That covers only questions, so under --kind the request is run.
        """
        if not self.fields:
            return
        error = error_of(ask(submit, encode({"_kind": "explain"} | self._smallest_request())))
        if not isinstance(error, InvalidRequest | TooLarge):
            return
        if error.field in self.fields and error.field not in KIND_FLAGS:
            raise StartupError(naming_flags(str(error)))
        if self.kind:
            raise StartupError(f"--kind {self.kind}: {error.cause if error.field == '_kind' else error}")
        if isinstance(error, TooLarge) and self.files:
            raise StartupError(f"{self.files[0]} leaves no room for a row: {error.cause}; shorten it")

    def check_first_row(self, line: bytes, calibration: Calibration, limits: Limits) -> None:
        """Stops a run whose calibration refuses both these options and the first row, which may have its own."""
        try:
            request = validate(decode(line, limits), limits)
        except DuoscoreError:
            return
        if isinstance(request, QuestionRequest) and request.kind != "explain":
            try:
                calibration.check_options(self.recorded())
            except InvalidRequest:
                check_calibration(calibration, answer_options(request))


NO_OPTIONS = RequestOptions()


def naming_flags(message: str) -> str:
    """A message about a request's fields, for someone who sets them with flags."""
    return re.sub(r"(?<!\S)_\w+", lambda name: FLAGS.get(name[0], name[0]), message)


def check_calibration(calibration: Calibration, options: AnswerOptions) -> None:
    """Stops a command whose options are not those of the fit."""
    try:
        calibration.check_options(options)
    except InvalidRequest as error:
        raise StartupError(naming_flags(str(error))) from None


def _read_text(flag: str, path: Path, limits: Limits) -> str:
    from ..tables.streams import open_input

    try:
        with io.TextIOWrapper(open_input(path), "utf-8-sig") as file:
            text = file.read(limits.max_line_bytes + 1)
    except UnicodeDecodeError:
        raise StartupError(f"{flag}: {path} is not UTF-8 text; save it as UTF-8") from None
    if len(text.encode()) > limits.max_line_bytes:
        raise StartupError(f"{flag}: {path} is over the limit of {limits.max_line_bytes} bytes (--max-line-bytes)")
    if not text.strip():
        raise StartupError(f"{flag}: {path} is empty; write the text into it, or leave out {flag}")
    return text
