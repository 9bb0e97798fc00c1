"""`classify` and `embed`: a classifier's labels, or a vector, for each of several texts."""

from base64 import b64encode
from collections.abc import Sequence

import numpy as np

from ...protocol.errors import InvalidRequest
from ...protocol.replies import Classifications, Classified, Embedded, Embedding, Embeddings, Reply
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


def embed(job: Job, request: EmbedRequest, runners: Sequence[Runner], settings: Settings) -> Steps[Reply]:
    """K embeds, and U does not."""
    if not isinstance(format := (runner := runners[0]).format, Embedder):
        cause = f"embed needs a sentence-transformers embedding model, which {runner.name} is not"
        raise InvalidRequest(cause, "_kind")
    prompts, lengths, cut = format.inputs(request)
    values = yield from passes.run_each(job, {runner: prompts})
    vectors = np.ascontiguousarray(format.vectors(request, list(values[runner])), "<f4")
    written = [b64encode(row).decode() for row in vectors] if request.encoding_format == "base64" else vectors.tolist()
    results = [
        Embedding(embedding=vector, tokens=tokens, truncated=own or None)
        for vector, tokens, own in zip(written, lengths, cut, strict=True)
    ]
    warnings = [f"K: {warning}" for warning in cut_warning("input", cut)]
    return Embedded(K=Embeddings(results=results, usage=usage_of(prompts)), **common_fields(job, warnings))
