"""Reranking 100 documents of about 200 tokens, against transformers on the same prompts."""

import random
from collections.abc import Iterator
from statistics import median
from typing import Any

from ..protocol.errors import StartupError
from ..protocol.requests import RerankRequest
from ..worker.formats.ranker import Ranker
from ..worker.models.padded import TYPE_SHIFT
from .baselines import padded_ms
from .report import Row
from .studies import Study

_DOCUMENTS, _DOCUMENT_TOKENS, _QUERY_TOKENS = 100, 200, 12


def rerank(study: Study) -> Iterator[Row]:
    """Our time includes tokenizing, and that of transformers does not. Each request has a new query and documents."""
    session, spec, requests = study.session, study.settings.models()[0], study.workload.requests
    runner, *others = session.runners
    if others or not isinstance(format := runner.format, Ranker):
        raise StartupError("--study rerank needs one model, in the qwen3-reranker or classifier format")

    def request(seed: int) -> dict[str, Any]:
        rng = random.Random(f"rerank {seed}")
        documents = [session.prose.text(rng, _DOCUMENT_TOKENS * rng.uniform(0.9, 1.1)) for _ in range(_DOCUMENTS)]
        return {"_kind": "rerank", "query": session.prose.text(rng, _QUERY_TOKENS), "documents": documents}

    times, replies = zip(*map(session.send, [request(seed) for seed in range(requests)]), strict=True)
    first = RerankRequest.model_validate(request(0))
    pairs, _ = format.pairs(first, first.documents)
    prompts = [[token % 2**TYPE_SHIFT for token in (*each.state.tolist(), *each.rest.tolist())] for each in pairs]
    theirs = padded_ms(spec, str(runner.device), prompts) if study.baselines else None
    yield {
        "documents": _DOCUMENTS,
        "prompts' tokens": sum(map(len, prompts)),
        "computed tokens": median(reply["optimization"]["k_route"]["computed_tokens"] for reply in replies),
        "ms": median(times),
        "device ms": median(reply["timings_ms"]["K"] for reply in replies),
        "transformers": theirs,
        "times as fast": theirs and theirs / median(times),
    }
