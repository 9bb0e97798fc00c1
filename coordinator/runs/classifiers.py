"""What `score` does when its target answers no questions, and no `--kind` is given."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ...protocol.checkpoints.families import detect
from ...protocol.checkpoints.folder import Contents
from ...protocol.errors import StartupError
from ...protocol.provenance import Provenance
from ...protocol.requests import scores
from ...protocol.settings import RANDOM, Settings
from ..commands.request_options import RowKind
from ..tables import Row, Source
from ..tables.result_tables import TABLE_SUFFIXES

# The formats that answer no questions, and what to ask of them.
_KINDS = {
    "classifier": "--kind classify or --kind rerank",
    "cross-encoder": "--kind rerank or --kind classify",
    "qwen3-reranker": "--kind rerank",
    "embedding": "--kind embed",
}


def with_implied_kind(source: Source, settings: Settings, out: Path | None) -> Source:
    """Adds `--kind` for a table without questions, if the target can do only one thing with it.

    The first row is read to tell a table from a file of requests, so a pipe is left as it is.
    """
    options = source.options
    if not source.is_table and source.is_file and not _holds_requests(source, settings):
        options = options.with_kind(_only_kind(settings), settings)
    if options.kind == "embed" and out and out.suffix.lower() in TABLE_SUFFIXES:
        # A table's writer takes either encoding, and this one is several times faster.
        options = options.with_kind(None, settings, encoding_format="base64")
    return replace(source, options=options)


def check_model_reads(first: Row, source: Source, provenance: Provenance) -> None:
    """Stops a run in which the target would refuse every row."""
    if (model := provenance.K).format not in _KINDS or source.options.kind:
        return
    if source.questions or not (
        first.error or not scores(fields := first.fields or {}) or fields.get("_kind") == "single_u"
    ):
        raise StartupError(
            f"{model.name} answers no questions; pass {_KINDS[model.format]}"
            + (" in place of --questions" if source.questions else ", or give each row a `_kind`")
        )


def _holds_requests(source: Source, settings: Settings) -> bool:
    with suppress(StartupError):  # A table raises, for want of questions.
        first = next(source.rows(settings))
        return bool(first.error or (first.fields or {}).keys() & {"_kind", "questions"})
    return False


def _only_kind(settings: Settings) -> RowKind | None:
    """A classifier with a single label may be a reranker."""
    if not settings.target or settings.target.startswith(RANDOM):
        return None
    contents = Contents.of(settings.target)
    labels = contents.config.get("id2label")
    count = len(labels) if isinstance(labels, dict) else contents.config.get("num_labels")
    format = settings.target_format or detect(contents, overridden=False)
    return "embed" if format == "embedding" else "classify" if format == "classifier" and count != 1 else None
