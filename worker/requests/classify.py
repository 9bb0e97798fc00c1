"""`classify`: a classifier's labels for texts, pairs or chats."""

from collections.abc import Sequence

from ...protocol.errors import InvalidRequest
from ...protocol.replies import Classifications, Classified, Reply
from ...protocol.requests import ClassifyRequest
from ..engine.job import Job, Steps
from ..engine.runner import Runner
from ..formats.base import usage_of
from ..formats.classifier import Classifier
from . import passes
from .warnings import cut_warning, reported


def classify(job: Job, request: ClassifyRequest, runners: Sequence[Runner]) -> Steps[Reply]:
    formats = {runner: runner.format for runner in runners if isinstance(runner.format, Classifier)}
    if runners[0] not in formats:
        raise InvalidRequest(
            f"classify needs a classification head, which {runners[0].name} lacks; ask a choice", "_kind"
        )
    asks, cuts, warnings = [], {}, []
    for runner, format in formats.items():
        prompts, cuts[runner], own = format.inputs(request)
        asks.append((runner, format.reading, prompts))
        warnings += [f"{runner.role}: {warning}" for warning in own + cut_warning("input", cuts[runner])]
    by_model = yield from passes.run(job, asks)
    results = {
        runner.role: Classifications(
            labels=runner.format.classes or [],
            results=list(map(formats[runner].classification, values, cuts[runner])),
            usage=usage_of(prompts),
            regression=formats[runner].regression or None,
        )
        for (runner, _, prompts), values in zip(asks, by_model, strict=True)
    }
    return Classified(
        id=job.id,
        K=results["K"],
        U=results.get("U"),
        timings_ms=job.report.timings(),
        optimization=job.report.optimization(request.opt, job.patches),
        warnings=reported(warnings),
    )
