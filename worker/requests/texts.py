"""`classify` and `embed`: a classifier's labels, or a vector, for each of several texts."""

from binascii import b2a_base64
from collections.abc import Sequence
from typing import Any

import numpy as np
import orjson
from pydantic import Field

from ...protocol.errors import InvalidRequest
from ...protocol.replies import Classifications, Classified, Embedded, Reply
from ...protocol.requests import ClassifyRequest, EmbedRequest
from ...protocol.settings import Settings
from ..engine.job import Job, Steps
from ..engine.runner import Runner
from ..formats.base import usage_of
from ..formats.embedder import Embedder
from ..formats.ranker import Classifier
from . import passes
from .replies import common_fields, cut_warning


def classify(job: Job, request: ClassifyRequest, runners: Sequence[Runner], settings: Settings) -> Steps[Reply]:
    formats = {runner: runner.format for runner in runners if isinstance(runner.format, Classifier)}
    if runners[0] not in formats:
        cause = f"classify needs a classification head, which {runners[0].name} lacks; ask a choice"
        raise InvalidRequest(cause, "_kind")
    prompts, cuts, warnings = {}, {}, []
    for runner, format in formats.items():
        prompts[runner], cuts[runner], own = format.inputs(request)
        warnings += [f"{runner.role}: {warning}" for warning in own + cut_warning("input", cuts[runner])]
    values = yield from passes.run_each(job, prompts)
    results = {
        runner.role: Classifications(
            labels=format.classes or [],
            results=list(map(format.classification, values[runner], cuts[runner])),
            usage=usage_of(prompts[runner]),
            regression=format.regression or None,
        )
        for runner, format in formats.items()
    }
    return Classified(K=results["K"], U=results.get("U"), **common_fields(job, warnings))


class _Embedded(Embedded):
    """`K` is plain JSON, since a record for each short text takes about as long as a GPU does to embed it."""

    K: Any = Field(exclude=True)

    def line(self) -> bytes:
        return b"".join([super().line()[:-1], b',"K":', orjson.dumps(self.K), b"}"])


def embed(job: Job, request: EmbedRequest, runners: Sequence[Runner], settings: Settings) -> Steps[Reply]:
    """K embeds, and U does not."""
    if not isinstance(format := (runner := runners[0]).format, Embedder):
        cause = f"embed needs a sentence-transformers embedding model, which {runner.name} is not"
        raise InvalidRequest(cause, "_kind")
    prompts, lengths, cut = format.inputs(request)
    values = yield from passes.run_each(job, {runner: prompts})
    vectors = np.ascontiguousarray(format.vectors(request, list(values[runner])), "<f4")
    as_text = request.encoding_format == "base64"
    written = [b2a_base64(row, newline=False).decode() for row in vectors] if as_text else vectors.tolist()
    results = [{"embedding": vector, "tokens": tokens} for vector, tokens in zip(written, lengths, strict=True)]
    for number in np.flatnonzero(cut):
        results[number]["truncated"] = True
    warnings = [f"K: {warning}" for warning in cut_warning("input", cut)]
    return _Embedded(K={"results": results, "usage": usage_of(prompts).model_dump()}, **common_fields(job, warnings))
