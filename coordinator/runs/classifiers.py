"""What `score` does when its target is a classifier or a reranker and no `--kind` is given."""

from contextlib import suppress
from dataclasses import replace

from ...protocol.checkpoints.families import detect
from ...protocol.checkpoints.folder import Contents
from ...protocol.errors import StartupError
from ...protocol.provenance import Provenance
from ...protocol.settings import RANDOM, Settings
from ..api.calls import NOT_SCORING
from ..tables import Row, Source

# The formats that answer no questions, and what to ask of them.
_KINDS = {"classifier": "--kind classify or --kind rerank", "qwen3-reranker": "--kind rerank"}


def with_implied_kind(source: Source, settings: Settings) -> Source:
    """Adds `--kind classify` for a table without questions, if that is all that the target can do with it.

    The first row is read to tell a table from a file of requests, so a pipe is left as it is.
    """
    if source.is_table or not source.is_file or _holds_requests(source, settings) or not _has_classes(settings):
        return source
    return replace(source, options=source.options.with_kind("classify", settings))


def check_model_reads(first: Row, source: Source, provenance: Provenance) -> None:
    """Stops a run in which the target would refuse every row."""
    if (model := provenance.K).format not in _KINDS or source.options.kind:
        return
    if source.questions or not (first.error or (first.fields or {}).get("_kind") in (*NOT_SCORING, "single_u")):
        raise StartupError(
            f"{model.name} answers no questions; pass {_KINDS[model.format]}"
            + (" in place of --questions" if source.questions else ", or give each row a `_kind`")
        )


def _holds_requests(source: Source, settings: Settings) -> bool:
    with suppress(StartupError):  # A table raises, for want of questions.
        first = next(source.rows(settings))
        return bool(first.error or (first.fields or {}).keys() & {"_kind", "questions"})
    return False


def _has_classes(settings: Settings) -> bool:
    """Whether the target is a classifier with two or more labels. One with a single label may be a reranker."""
    if not settings.target or settings.target.startswith(RANDOM):
        return False
    contents = Contents.of(settings.target)
    labels = contents.config.get("id2label")
    count = len(labels) if isinstance(labels, dict) else contents.config.get("num_labels")
    return detect(contents, overridden=True) == "classifier" and count != 1
