"""`loglikelihood`: many continuations of one context, as one tree."""

from collections.abc import Sequence

import numpy as np

from ...patches.layout import Tokens
from ...protocol.errors import InvalidRequest, TooLarge
from ...protocol.replies import Likelihood, Likelihoods, Reply, Weighed
from ...protocol.requests import LikelihoodRequest
from ...protocol.settings import Settings
from ..engine.job import Job, Steps
from ..engine.prompt import Prompt
from ..engine.runner import Runner
from ..text.tokenizer import Tokenizer, checked_ids
from . import passes
from .replies import common_fields


def loglikelihood(job: Job, request: LikelihoodRequest, runners: Sequence[Runner], settings: Settings) -> Steps[Reply]:
    runners[0].need_head("loglikelihood")
    labels, asks, warnings = {}, [], []
    has_ids = isinstance(request.context, list) or isinstance(request.continuations[0], list)
    for runner in runners:
        tokenizer = runner.format.tokenizer
        # Token ids are the target's, and mean nothing to a model with another vocabulary.
        if runner.format.readout or (has_ids and tokenizer.vocabulary != runners[0].format.tokenizer.vocabulary):
            continue
        context, labels[runner.role], own = _encode(tokenizer, request, runner.model.vocabulary)
        warnings += [f"{runner.role}: {warning}" for warning in own]
        scored = [label for label in labels[runner.role] if label]
        asks.append((runner, "tops", [Prompt("", context[:-1], context[-1:], scored)] if scored else []))
    by_model = yield from passes.run(job, asks)
    results = {role: _results(values, own) for (role, own), values in zip(labels.items(), by_model, strict=True)}
    return Weighed(K=results["K"], U=results.get("U"), **common_fields(job, warnings))


def _encode(
    tokenizer: Tokenizer, request: LikelihoodRequest, vocabulary: int
) -> tuple[Tokens, list[list[int]], list[str]]:
    """The context's tokens, each continuation's, and warnings."""
    given, warnings = request.context, []
    texts = [each for each in request.continuations if isinstance(each, str)]
    joined: Sequence[list[int] | None] = [None] * len(texts)
    if isinstance(given, str):
        # Whitespace that ends the context belongs to the next word's token, so it moves to each text.
        text = given.rstrip() if texts else given
        texts = [given[len(text) :] + each for each in texts]
        tokenizer.refuse_endless_prompts([(text, texts)], "context", "continuations")
        context, joined = tokenizer.encode_text(text, "context"), tokenizer.continuations(text, texts)
    else:
        tokenizer.refuse_endless_prompts([("", texts)], "context", "continuations")
        text, warnings = ("", []) if given else tokenizer.render_messages(request.messages or [], "messages")
        context = checked_ids(given, vocabulary, "context") if given else tokenizer.encode(text)
    if not len(context):
        raise InvalidRequest("it is empty, and the tokenizer has no token that starts a text", "context")
    # Where a text would merge with the context's last token, it is encoded alone.
    labels = [label or tokenizer.encode_alone(own) for own, label in zip(texts, joined, strict=True)]
    for number, ids in enumerate(request.continuations):
        if isinstance(ids, list):
            labels.append(checked_ids(ids, vocabulary, f"continuations.{number}").tolist())
        if (tokens := len(context) + len(labels[number]) - 1) > tokenizer.context:
            raise TooLarge(f"with the context it has {tokens} tokens, over {tokenizer.limit}", "continuations", number)
    return context, labels, warnings


def _results(by_prompt: Sequence[np.ndarray], labels: Sequence[Sequence[int]]) -> Likelihoods:
    """The reads are in the order of the labels' tokens."""
    values, results, start = by_prompt[0].astype(float) if by_prompt else np.zeros((0, 2)), [], 0
    for label in labels:
        own, start = values[start : start + len(label)], start + len(label)
        greedy = not label or own[:, 1].tolist() == label
        results.append(Likelihood(logprob=own[:, 0].sum(), is_greedy=greedy, tokens=len(label)))
    return Likelihoods(results=results)
