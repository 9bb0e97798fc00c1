"""`rerank`: documents by their relevance to a query. A model that is no reranker is asked a noul about each."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import islice
from statistics import fmean
from typing import NamedTuple

import numpy as np

from ...protocol.answer_options import answer_options
from ...protocol.answers import probabilities
from ...protocol.errors import TooLarge
from ...protocol.questions import Noul
from ...protocol.replies import Rank, Ranking, Reply, Reranked, Usage
from ...protocol.requests import RerankRequest
from ..engine.job import Job, Steps
from ..engine.prompt import Prompt
from ..engine.runner import Runner
from ..formats.base import EncodedPrompt, Format, usage_of
from ..formats.ranker import Ranker, sigmoid
from . import passes
from .warnings import reported

_QUESTION = "Is the document relevant to the query?"
# The fewest of a drafter's documents that the target scores, unless the request sets `shortlist`.
_SHORTLIST = 10


class _Relevance(NamedTuple):
    score: float
    # It orders documents whose scores have both reached 1 or 0.
    logit: float = 0.0


class _Candidate(NamedTuple):
    """One document's prompts for one model, and its relevance from their values."""

    prompts: list[Prompt]
    relevance: Callable[[Sequence[np.ndarray]], _Relevance]
    warnings: Sequence[str] = ()


class _Scores(NamedTuple):
    by_index: dict[int, _Relevance]
    usage: Usage


def rerank(job: Job, request: RerankRequest, runners: Sequence[Runner], drafts: bool) -> Steps[Reply]:
    """With `drafts`, U scores all documents and K only U's best."""
    escalated = None
    candidates = {runner: dict(enumerate(_candidates(runner.format, request))) for runner in runners}
    if drafts:
        target, drafter = runners
        (u,) = yield from _score(job, {drafter: candidates[drafter]})
        count = request.shortlist or max(_SHORTLIST, 2 * (request.top_n or 0))
        escalated = sorted(_best(u.by_index)[:count])
        (k,) = yield from _score(job, {target: {index: candidates[target][index] for index in escalated}})
        # The others follow in the drafter's order, and none scores above a document that the target has seen.
        lowest, order = min(k.by_index.values()), [*_best(k.by_index), *_best(u.by_index)[count:]]
        duo = {index: k.by_index.get(index, min(lowest, u.by_index[index])) for index in order}
    else:
        scores = yield from _score(job, candidates)
        k, u = scores[0], scores[1] if len(scores) > 1 else None
        duo = {index: _mean([own.by_index[index] for own in scores]) for index in k.by_index}
    tokens = k.usage.input_tokens + (u.usage.input_tokens if u else 0)
    warnings = [
        f"{runner.role}: instruction: this model takes none, so it has no effect"
        for runner in runners
        if request.instruction and isinstance(runner.format, Ranker) and not runner.format.instructed
    ]
    for runner, own in candidates.items():
        warnings += dict.fromkeys(f"{runner.role}: {warning}" for each in own.values() for warning in each.warnings)
    return Reranked(
        id=job.id,
        K=_ranking(k, request),
        U=u and _ranking(u, request),
        Duo=_ranking(_Scores(duo, Usage(input_tokens=tokens, output_tokens=0)), request),
        timings_ms=job.report.timings(),
        optimization=job.report.optimization(request.opt, job.patches),
        escalated=escalated,
        options=answer_options(request) or None,
        warnings=reported(warnings),
    )


def _mean(relevances: Sequence[_Relevance]) -> _Relevance:
    return _Relevance(*map(fmean, zip(*relevances, strict=True)))


def _best(scores: Mapping[int, _Relevance]) -> list[int]:
    return sorted(scores, key=scores.__getitem__, reverse=True)


def _ranking(scores: _Scores, request: RerankRequest) -> Ranking:
    best = _best(scores.by_index)[: request.top_n or None]
    results = [Rank(index=index, relevance_score=scores.by_index[index].score) for index in best]
    return Ranking(results=results, usage=scores.usage)


def _score(job: Job, asks: Mapping[Runner, Mapping[int, _Candidate]]) -> Steps[list[_Scores]]:
    prompts = {runner: [prompt for each in own.values() for prompt in each.prompts] for runner, own in asks.items()}
    by_model = yield from passes.run(job, [(runner, runner.format.reading, own) for runner, own in prompts.items()])
    scores = []
    for (runner, own), values in zip(asks.items(), map(iter, by_model), strict=True):
        by_index = {index: each.relevance(list(islice(values, len(each.prompts)))) for index, each in own.items()}
        scores.append(_Scores(by_index, usage_of(prompts[runner])))
    return scores


def _candidates(format: Format, request: RerankRequest) -> list[_Candidate]:
    """Raises for the first document that is over the limit, unless `max_tokens_per_doc` allows cutting it."""
    tokenizer, documents = format.tokenizer, request.documents
    format.check_options(request)
    tokenizer.refuse_endless(f"{request.instruction}{request.query}", "query")
    (empty,) = _ask(format, request, [""])
    if not empty or (room := tokenizer.context - max(prompt.tokens for prompt in empty.prompts)) < 1:
        raise TooLarge(f"it leaves no room for a document under {tokenizer.limit}", "query")
    if most := request.tokens_per_text(tokenizer.context, tokenizer.context - room):
        documents = [tokenizer.truncate(document, most) for document in documents]
    advice = f"with the query it is over {tokenizer.limit}; shorten it, or set max_tokens_per_doc"
    for index, document in enumerate(documents):
        if tokenizer.is_endless(document):
            raise TooLarge(f"{advice}", "documents", index)
    candidates = _ask(format, request, documents)
    # Within its prompt a document may take more tokens than alone: a few at its ends, or many if a template escapes it.
    step = 2
    while most and None in candidates and (most := most - step) > 0:
        over = [index for index, each in enumerate(candidates) if not each]
        shorter = _ask(format, request, [tokenizer.truncate(documents[index], most) for index in over])
        for index, each in zip(over, shorter, strict=True):
            candidates[index] = each
        step = max(1, min(2 * step, most // 4))
    if None in candidates:
        raise TooLarge(f"{advice}", "documents", candidates.index(None))
    return list(filter(None, candidates))


def _ask(format: Format, request: RerankRequest, documents: Sequence[str]) -> list[_Candidate | None]:
    """None for a document whose prompt is over the limit."""
    if isinstance(format, Ranker):
        logit = format.logit

        def ranked(values: Sequence[np.ndarray]) -> _Relevance:
            return _Relevance(sigmoid(own := logit(values[0])), own)

        prompts, warnings = format.pairs(request, documents)
        return [
            _Candidate([prompt], ranked, warnings) if prompt.tokens <= format.tokenizer.context else None
            for prompt in prompts
        ]
    question = f"{_QUESTION} {request.instruction}" if request.instruction else _QUESTION
    asking = request.asking(Noul(instructions=question))

    def relevance(asked: list[EncodedPrompt], values: Sequence[np.ndarray]) -> _Relevance:
        opinion, _ = format.opinion(asking, asked, values, ["relevant"])
        return _Relevance(probabilities(opinion.answers["relevant"])[0])

    states = [f"Query: {request.query}\n\nDocument: {document}" for document in documents]
    candidates = []
    for asked in format.ask_all([asking.model_copy(update={"state": state}) for state in states]):
        if isinstance(asked, TooLarge):
            candidates.append(None)
        elif isinstance(asked, Exception):
            raise asked
        else:
            candidates.append(_Candidate([each.prompt for each in asked], partial(relevance, asked)))
    return candidates
