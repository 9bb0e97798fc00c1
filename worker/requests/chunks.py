"""`_chunk_tokens`: a long text is asked chunk by chunk, and each model's answers to the chunks are joined."""

from collections.abc import Sequence
from itertools import islice
from statistics import fmean

from ...protocol.answers import Chunk, Confidence, answer, probabilities
from ...protocol.combine import Answers
from ...protocol.errors import TooLarge
from ...protocol.requests import QuestionRequest
from ...protocol.settings import Limits
from ..text.chunks import chunk_spans
from ..text.tokenizer import Tokenizer

# A chunk's first character, and the one after its last.
Span = tuple[int, int]
# A request may have this many prompts for each question that --max-questions allows. Each takes about 5 KB.
_PROMPTS_PER_QUESTION = 16


def split(request: QuestionRequest, tokenizer: Tokenizer, limits: Limits) -> list[Span]:
    """Raises if the chunks are too many, or if their prompts or their answers together are too large."""
    text, size, most = str(request.state), request.chunk_tokens or 0, limits.max_questions
    # This stops at the limit, where splitting would tokenize the whole text.
    is_endless = len(text) > most * size and len(tokenizer.token_starts(text, 2 * most * size)) > 2 * most * size
    if is_endless or len(spans := list(islice(chunk_spans(tokenizer, text, size), most + 1))) > most:
        raise TooLarge(f"the state has over {most} such chunks (--max-questions); raise either", "_chunk_tokens")
    if len(spans) * len(request.questions) > _PROMPTS_PER_QUESTION * most:
        cause = f"{len(spans)} chunks times {len(request.questions)} questions are over {_PROMPTS_PER_QUESTION * most}"
        raise TooLarge(f"{cause}; ask fewer questions, or use larger chunks", "_chunk_tokens")
    if len(spans) * sum(len(question.options) for question in request.questions.values()) > limits.max_values:
        cause = f"its {len(spans)} chunks would have over {limits.max_values} probabilities; ask fewer questions"
        raise TooLarge(cause, "_chunk_tokens")
    characters = sum(chunk.expansion().characters for chunk in requests_for(request, spans))
    advice = "each chunk repeats the questions, so ask fewer or use larger chunks"
    request.expansion()._replace(characters=characters, field="_chunk_tokens", advice=advice).check(limits)
    return spans


def requests_for(request: QuestionRequest, spans: Sequence[Span]) -> list[QuestionRequest]:
    return [request.model_copy(update={"state": str(request.state)[start:end]}) for start, end in spans]


def joined(
    request: QuestionRequest, spans: Sequence[Span], by_chunk: Sequence[Answers], confidence: Confidence | None
) -> Answers:
    """A noul takes its highest chunk, since a fact need be in only one. The others take the mean by length."""
    answers, lengths = {}, [max(1, end - start) for start, end in spans]
    for name in by_chunk[0]:
        given, question = [each[name] for each in by_chunk], request.questions[name]
        shares = list(map(probabilities, given))
        mean = [fmean(option, lengths) for option in zip(*shares, strict=True)]
        whole = (
            given[shares.index(max(shares))]
            if question.type == "noul"
            else answer(question, mean, confidence=confidence)
        )
        answers[name] = whole.model_copy(
            update={"chunks": [Chunk.of(*span, x) for span, x in zip(spans, given, strict=True)]}
        )
    return answers
