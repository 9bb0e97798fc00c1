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
from ...protocol.replies import Rank, Ranking, Reply, Reranked, Span, Usage
from ...protocol.requests import RerankRequest
from ...protocol.settings import Settings
from ...protocol.size import Expansion
from ..engine.job import Job, Steps
from ..engine.prompt import Prompt
from ..engine.runner import Runner
from ..formats.base import EncodedPrompt, Format, usage_of
from ..formats.ranker import Ranker, sigmoid
from ..text.chunks import chunk_spans
from . import passes
from .warnings import cut_warning, reported

_QUESTION = "Is the document relevant to the query?"
# The fewest of a drafter's documents that the target scores, unless the request sets `shortlist`.
_SHORTLIST = 10
# Chunks are shorter than the context allows, since other text drowns an answer: ms-marco-MiniLM gives one that ends
# a chunk of 500 tokens a logit of about -7, and one that ends a chunk of 128 about 3.
_CHUNKS_PER_CONTEXT, _SHORTEST_CHUNK = 4, 128
# What a chunk counts towards a request's size beside its own text and the query, in characters.
_CHUNK_OVERHEAD = 256


class _Relevance(NamedTuple):
    score: float
    # It orders documents whose scores have both reached 1 or 0.
    logit: float | None = None
    # The part of the document that was scored, if that is not all of it.
    span: Span | None = None

    def order(self) -> tuple[float, float]:
        return self.score, self.logit or 0.0


class _Candidate(NamedTuple):
    """The prompts of a document or of a chunk, for one model, and its relevance from their values."""

    prompts: list[Prompt]
    relevance: Callable[[Sequence[np.ndarray]], _Relevance]
    warnings: Sequence[str] = ()
    span: Span | None = None


class _Scores(NamedTuple):
    by_index: dict[int, _Relevance]
    usage: Usage


def rerank(job: Job, request: RerankRequest, runners: Sequence[Runner], settings: Settings) -> Steps[Reply]:
    """With a drafter, U scores all documents and K only U's best."""
    escalated, candidates = None, {runner: _candidates(runner.format, request, settings) for runner in runners}
    if settings.draft_model:
        target, drafter = runners
        (u,) = yield from _score(job, {drafter: candidates[drafter]})
        count = request.shortlist or max(_SHORTLIST, 2 * (request.top_n or 0))
        escalated = sorted(_best(u.by_index)[:count])
        (k,) = yield from _score(job, {target: {index: candidates[target][index] for index in escalated}})
        duo = {index: k.by_index[index] for index in _best(k.by_index)}
        # The others follow in the drafter's order, and none scores above a document that the target has seen.
        lowest = min(duo.values(), key=_Relevance.order)
        for index in _best(u.by_index)[count:]:
            duo[index] = _Relevance(min(lowest.score, u.by_index[index].score), span=u.by_index[index].span)
    else:
        scores = yield from _score(job, candidates)
        k, u = scores[0], scores[1] if len(scores) > 1 else None
        means = {index: _mean([own.by_index[index] for own in scores]) for index in k.by_index}
        duo = {index: means[index]._replace(logit=None) if u else means[index] for index in _best(means)}
    tokens = k.usage.input_tokens + (u.usage.input_tokens if u else 0)
    warnings = [
        f"{runner.role}: {each}" for runner in runners for each in _warnings(runner, request, candidates[runner])
    ]
    return Reranked(
        id=job.id,
        K=_ranking(k, _best(k.by_index), request),
        U=u and _ranking(u, _best(u.by_index), request),
        Duo=_ranking(_Scores(duo, Usage(input_tokens=tokens, output_tokens=0)), list(duo), request),
        timings_ms=job.report.timings(),
        optimization=job.report.optimization(request.opt, job.patches),
        escalated=escalated,
        options=answer_options(request) or None,
        warnings=reported(warnings),
    )


def _warnings(runner: Runner, request: RerankRequest, candidates: Mapping[int, Sequence[_Candidate]]) -> list[str]:
    parts = [each for own in candidates.values() for each in own]
    warnings = list(dict.fromkeys(warning for each in parts for warning in each.warnings))
    if request.instruction and isinstance(runner.format, Ranker) and not runner.format.instructed:
        warnings.insert(0, "instruction: this model takes none, so it has no effect")
    how = "its end was cut off" if request.cuts else "it has the score of its best chunk"
    how += f" among the first {request.max_chunks_per_doc}" if request.max_chunks_per_doc and not request.cuts else ""
    return warnings + cut_warning("documents", [bool(each.span) for each in parts], how)


def _mean(relevances: Sequence[_Relevance]) -> _Relevance:
    if len(relevances) == 1:
        return relevances[0]
    score, logit = map(fmean, zip(*map(_Relevance.order, relevances), strict=True))
    return _Relevance(score, logit, relevances[0].span or relevances[1].span)


def _best(scores: Mapping[int, _Relevance]) -> list[int]:
    return sorted(scores, key=lambda index: scores[index].order(), reverse=True)


def _ranking(scores: _Scores, order: list[int], request: RerankRequest) -> Ranking:
    best = {index: scores.by_index[index] for index in order[: request.top_n or None]}
    results = [Rank(index=index, relevance_score=x.score, logit=x.logit, span=x.span) for index, x in best.items()]
    return Ranking(results=results, usage=scores.usage)


def _score(job: Job, asks: Mapping[Runner, Mapping[int, Sequence[_Candidate]]]) -> Steps[list[_Scores]]:
    """A document has the relevance of its best chunk."""
    prompts = {
        runner: [prompt for chunks in own.values() for each in chunks for prompt in each.prompts]
        for runner, own in asks.items()
    }
    by_model = yield from passes.run(job, [(runner, runner.format.reading, own) for runner, own in prompts.items()])
    scores = []
    for (runner, own), values in zip(asks.items(), map(iter, by_model), strict=True):
        by_index = {}
        for index, chunks in own.items():
            read = [each.relevance(list(islice(values, len(each.prompts))))._replace(span=each.span) for each in chunks]
            by_index[index] = max(read, key=_Relevance.order)
        scores.append(_Scores(by_index, usage_of(prompts[runner])))
    return scores


def _candidates(format: Format, request: RerankRequest, settings: Settings) -> dict[int, list[_Candidate]]:
    """For each document: all of it if it fits, and otherwise its chunks; or its start, if the request says so."""
    tokenizer, documents = format.tokenizer, request.documents
    format.check_options(request)
    tokenizer.refuse_endless(f"{request.instruction}{request.query}", "query")
    (empty,) = _ask(format, request, [""])
    if not empty or (room := tokenizer.context - max(prompt.tokens for prompt in empty.prompts)) < 1:
        raise TooLarge(f"it leaves no room for a document under {tokenizer.limit}", "query")
    most = request.tokens_per_text(tokenizer.context, tokenizer.context - room)
    done, step = dict[int, list[_Candidate]](), 2
    if not request.cuts:
        short = [index for index, document in enumerate(documents) if not tokenizer.is_endless(document)]
        whole = _ask(format, request, [documents[index] for index in short])
        done = {index: [each] for index, each in zip(short, whole, strict=True) if each}
        size = most if request.max_chunks_per_doc else max(most // _CHUNKS_PER_CONTEXT, _SHORTEST_CHUNK)
        most = max(1, min(size, most - step))
    while over := [index for index in range(len(documents)) if index not in done]:
        if most < 1:
            raise TooLarge(f"with the query, no part of it fits under {tokenizer.limit}", "documents", over[0])
        spans = _spans(format, request, over, most, settings)
        asked = iter(_ask(format, request, [documents[index][a:b] for index in over for a, b in spans[index]]))
        for index, own in spans.items():
            chunks = [
                each._replace(span=None if b - a == len(documents[index]) else Span(start=a, end=b))
                for (a, b), each in zip(own, asked, strict=False)
                if each
            ]
            done |= {index: chunks} if len(chunks) == len(own) else {}
        # Within its prompt a text may take more tokens than alone: a few at its ends, or many if a template escapes it.
        most, step = most - step, max(1, min(2 * step, most // 4))
    return dict(sorted(done.items()))


def _spans(
    format: Format, request: RerankRequest, indexes: Sequence[int], most: int, settings: Settings
) -> dict[int, list[tuple[int, int]]]:
    """The parts of these documents that are scored, each of at most `most` tokens."""
    if request.cuts:
        return {index: [(0, len(format.tokenizer.truncate(request.documents[index], most)))] for index in indexes}
    spans, characters = {index: [] for index in indexes}, 0
    advice = "each chunk of a long one repeats the query, so send fewer at a time, or set max_tokens_per_doc"
    for index in indexes:
        for start, end in islice(
            chunk_spans(format.tokenizer, request.documents[index], most), request.max_chunks_per_doc
        ):
            spans[index].append((start, end))
            characters += end - start + request.repeated_characters + _CHUNK_OVERHEAD
            Expansion(characters, 0, "documents", advice).check(settings)
    return spans


def _ask(format: Format, request: RerankRequest, documents: Sequence[str]) -> list[_Candidate | None]:
    """None for a document whose prompt is over the limit."""
    if isinstance(format, Ranker):
        logits = format.logits

        def ranked(values: Sequence[np.ndarray]) -> _Relevance:
            (logit,) = logits(values[0])
            return _Relevance(sigmoid(logit), logit)

        prompts, warnings = format.pairs(request, documents)
        return [
            _Candidate([prompt], ranked, warnings) if prompt.tokens <= format.tokenizer.context else None
            for prompt in prompts
        ]
    question = f"{_QUESTION} {request.instruction}" if request.instruction else _QUESTION
    asking = request.asking(Noul(instructions=question))

    def relevance(asked: list[EncodedPrompt], values: Sequence[np.ndarray]) -> _Relevance:
        answers, _, _ = format.opinion(asking, asked, values, ["relevant"])
        return _Relevance(probabilities(answers["relevant"])[0])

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
