"""`embed`: a vector for each text."""

from base64 import b64encode
from collections.abc import Sequence

import numpy as np

from ...protocol.errors import InvalidRequest
from ...protocol.replies import Embedded, Embedding, Embeddings, Reply
from ...protocol.requests import EmbedRequest
from ..engine.job import Job, Steps
from ..engine.runner import Runner
from ..formats.base import usage_of
from ..formats.embedder import Embedder
from . import passes
from .warnings import cut_warning, reported


def embed(job: Job, request: EmbedRequest, runners: Sequence[Runner]) -> Steps[Reply]:
    """K embeds, and U does not."""
    runner = runners[0]
    if not isinstance(format := runner.format, Embedder):
        raise InvalidRequest(
            f"embed needs a sentence-transformers embedding model, which {runner.name} is not", "_kind"
        )
    prompts, lengths, cut = format.inputs(request)
    (values,) = yield from passes.run(job, [(runner, format.reading, prompts)])
    vectors = np.ascontiguousarray(format.vectors(request, values), "<f4")
    written = [b64encode(row).decode() for row in vectors] if request.encoding_format == "base64" else vectors.tolist()
    results = [
        Embedding(embedding=vector, tokens=tokens, truncated=own or None)
        for vector, tokens, own in zip(written, lengths, cut, strict=True)
    ]
    return Embedded(
        id=job.id,
        K=Embeddings(results=results, usage=usage_of(prompts)),
        timings_ms=job.report.timings(),
        optimization=job.report.optimization(request.opt, job.patches),
        warnings=reported([f"K: {warning}" for warning in cut_warning("input", cut)]),
    )
