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
from .replies import common_fields, cut_warning
from .scoring import prompts_of

_QUESTION = "Is the document relevant to the query?"
# The fewest of a drafter's documents that the target scores, unless the request sets `shortlist`.
_SHORTLIST = 10
# Chunks are shorter than the context allows, since other text drowns an answer: ms-marco-MiniLM gives one that ends
# a chunk of 500 tokens a logit of about -7, and one that ends a chunk of 128 about 3.
_CHUNKS_PER_CONTEXT, _SHORTEST_CHUNK = 4, 128
# What a chunk counts towards a request's size beside its own text and the query, in characters.
_CHUNK_OVERHEAD = 256


class _Candidate(NamedTuple):
    """The prompts of a document or of a chunk, for one model."""

    prompts: list[Prompt]
    # From their values to its score, and to a reranker's logit.
    relevance: Callable[[Sequence[np.ndarray]], tuple[float, float | None]]
    warnings: Sequence[str] = ()
    document: int = 0
    span: Span | None = None


def rerank(job: Job, request: RerankRequest, runners: Sequence[Runner], settings: Settings) -> Steps[Reply]:
    """With a drafter, U scores all documents and K only U's best."""
    escalated, candidates = None, {runner: _candidates(runner.format, request, settings) for runner in runners}
    if settings.draft_model:
        target, drafter = runners
        (u,) = yield from _rank(job, {drafter: candidates[drafter]})
        count = request.shortlist or max(_SHORTLIST, 2 * (request.top_n or 0))
        escalated = sorted(best := {rank.index for rank in u.results[:count]})
        (k,) = yield from _rank(job, {target: [each for each in candidates[target] if each.document in best]})
        # The others follow in the drafter's order, and none scores above a document that the target has seen.
        lowest, others = k.results[-1].relevance_score, u.results[count:]
        duo = k.results + [
            Rank(index=x.index, relevance_score=min(lowest, x.relevance_score), span=x.span) for x in others
        ]
    else:
        k, u, *_ = *(yield from _rank(job, candidates)), None
        duo = _means(k, u) if u else k.results
    usage = Usage(input_tokens=k.usage.input_tokens + (u.usage.input_tokens if u else 0), output_tokens=0)
    warnings = [f"{x.role}: {warning}" for x in runners for warning in _warnings(x.format, request, candidates[x])]
    top = slice(request.top_n or None)
    return Reranked(
        K=Ranking(results=k.results[top], usage=k.usage),
        U=u and Ranking(results=u.results[top], usage=u.usage),
        Duo=Ranking(results=duo[top], usage=usage),
        escalated=escalated,
        options=answer_options(request) or None,
        **common_fields(job, warnings),
    )


def _warnings(format: Format, request: RerankRequest, candidates: Sequence[_Candidate]) -> list[str]:
    warnings = list(dict.fromkeys(warning for each in candidates for warning in each.warnings))
    if request.instruction and isinstance(format, Ranker) and not format.instructed:
        warnings.insert(0, "instruction: this model takes none, so it has no effect")
    how = "its end was cut off" if request.cuts else "it has the score of its best chunk"
    how += f" among the first {request.max_chunks_per_doc}" if request.max_chunks_per_doc and not request.cuts else ""
    return warnings + cut_warning("documents", [bool(each.span) for each in candidates], how)


def _order(*ranks: Rank) -> tuple[float, float, int]:
    """Sorts a document by its mean score, best first. Logits order those whose scores have both reached 1 or 0."""
    return -sum(x.relevance_score for x in ranks), -sum(x.logit or 0 for x in ranks), ranks[0].index


def _means(k: Ranking, u: Ranking) -> list[Rank]:
    others = {rank.index: rank for rank in u.results}
    pairs = sorted(((rank, others[rank.index]) for rank in k.results), key=lambda pair: _order(*pair))
    return [
        Rank(index=a.index, relevance_score=fmean([a.relevance_score, b.relevance_score]), span=a.span or b.span)
        for a, b in pairs
    ]


def _rank(job: Job, asks: Mapping[Runner, Sequence[_Candidate]]) -> Steps[list[Ranking]]:
    """Each model's ranking of all its documents. A document has the relevance of its best chunk."""
    prompts = {runner: [prompt for each in own for prompt in each.prompts] for runner, own in asks.items()}
    rankings = []
    for runner, values in (yield from passes.run_each(job, prompts)).items():
        ranks = dict[int, list[Rank]]()
        for each in asks[runner]:
            score, logit = each.relevance(list(islice(values, len(each.prompts))))
            rank = Rank(index=each.document, relevance_score=score, logit=logit, span=each.span)
            ranks.setdefault(each.document, []).append(rank)
        best = sorted((min(own, key=_order) for own in ranks.values()), key=_order)
        rankings.append(Ranking(results=best, usage=usage_of(prompts[runner])))
    return rankings


def _candidates(format: Format, request: RerankRequest, settings: Settings) -> list[_Candidate]:
    """For each document: all of it if it fits, and otherwise its chunks; or its start, if the request says so."""
    tokenizer, documents = format.tokenizer, request.documents
    format.check_options(request)
    tokenizer.refuse_endless(f"{request.instruction}{request.query}", "query")
    (empty,) = _ask(format, request, [""])
    if not empty or (room := tokenizer.context - max(prompt.tokens for prompt in empty.prompts)) < 1:
        raise TooLarge(f"it leaves no room for a document under {tokenizer.limit}", "query")
    most = request.tokens_per_text(tokenizer.context, tokenizer.context - room)
    done, step = dict[int, list[_Candidate]](), 2

    def take(spans: Mapping[int, Sequence[tuple[int, int]]]) -> None:
        """Keeps each document of which all these parts fit."""
        asked = iter(_ask(format, request, [documents[index][a:b] for index, own in spans.items() for a, b in own]))
        for index, own in spans.items():
            parts = [
                _Candidate(*each[:3], index, None if b - a == len(documents[index]) else Span(start=a, end=b))
                for (a, b), each in zip(own, asked, strict=False)
                if each
            ]
            if len(parts) == len(own):
                done[index] = parts

    if not request.cuts:
        take({index: [(0, len(text))] for index, text in enumerate(documents) if not tokenizer.is_endless(text)})
        size = most if request.max_chunks_per_doc else max(most // _CHUNKS_PER_CONTEXT, _SHORTEST_CHUNK)
        most = max(1, min(size, most - step))
    while over := [index for index in range(len(documents)) if index not in done]:
        if most < 1:
            raise TooLarge(f"with the query, no part of it fits under {tokenizer.limit}", "documents", over[0])
        take(_spans(format, request, over, most, settings))
        # Within its prompt a text may take more tokens than alone: a few at its ends, or many if a template escapes it.
        most, step = most - step, max(1, min(2 * step, most // 4))
    return [each for index in sorted(done) for each in done[index]]


def _spans(
    format: Format, request: RerankRequest, indexes: Sequence[int], most: int, settings: Settings
) -> dict[int, list[tuple[int, int]]]:
    """The parts of these documents that are scored, each of at most `most` tokens."""
    tokenizer, documents = format.tokenizer, request.documents
    if request.cuts:
        return {index: [(0, len(tokenizer.truncate(documents[index], most)))] for index in indexes}
    spans, characters = {index: [] for index in indexes}, 0
    advice = "each chunk of a long one repeats the query, so send fewer at a time, or set max_tokens_per_doc"
    for index in indexes:
        for start, end in islice(chunk_spans(tokenizer, documents[index], most), request.max_chunks_per_doc):
            spans[index].append((start, end))
            characters += end - start + request.repeated_characters + _CHUNK_OVERHEAD
            Expansion(characters, 0, "documents", advice).check(settings)
    return spans


def _ask(format: Format, request: RerankRequest, documents: Sequence[str]) -> list[_Candidate | None]:
    """None for a document whose prompt is over the limit."""
    if isinstance(format, Ranker):
        logits, (prompts, warnings) = format.logits, format.pairs(request, documents)

        def ranked(values: Sequence[np.ndarray]) -> tuple[float, float]:
            (logit,) = logits(values[0])
            return sigmoid(logit), logit

        return [_Candidate([x], ranked, warnings) if x.tokens <= format.tokenizer.context else None for x in prompts]
    asking = request.asking(
        Noul(instructions=f"{_QUESTION} {request.instruction}" if request.instruction else _QUESTION)
    )

    def relevance(asked: list[EncodedPrompt], values: Sequence[np.ndarray]) -> tuple[float, None]:
        return probabilities(format.opinion(asking, asked, values, ["relevant"])[0]["relevant"])[0], None

    states = (f"Query: {request.query}\n\nDocument: {document}" for document in documents)
    encoded = format.ask_all([asking.model_copy(update={"state": state}) for state in states])
    fitting = (None if isinstance(asked, TooLarge) else prompts_of(asked) for asked in encoded)
    return [_Candidate([each.prompt for each in x], partial(relevance, x)) if x else None for x in fitting]
