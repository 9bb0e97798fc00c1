"""Runs a request's prompts: in one pass for each model if they fit, and otherwise in several that share the state."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ...patches.layout import FEW_CACHED
from ..engine.graphs import batch_room
from ..engine.job import Job, Steps
from ..engine.memory import DoesNotFit
from ..engine.planner import Sharing
from ..engine.prompt import Prompt
from ..engine.runner import Runner
from ..engine.work import Work, sharing_of
from ..models.base import Reading

# The most tokens that a pass holds beside its state; and the smaller limits that are tried if memory is short.
BUDGETS = (16384, 2048, 256, 16)


def run(job: Job, asks: Sequence[tuple[Runner, Reading, Sequence[Prompt]]]) -> Steps[list[list[np.ndarray]]]:
    """For each model, the values of each of its prompts."""
    queues = [_Queue(job, *ask) for ask in asks]
    budgets, pending, failure = list(BUDGETS), queues, None
    while pending:
        works = [queue.next_work(budgets[0]) for queue in pending]
        try:
            outcomes = yield works
        except DoesNotFit as error:
            # More passes must keep the state's KV cache, so the first error names the least that would do.
            failure, budgets = failure or error, budgets[1:]
            if not budgets:
                raise failure from None
            continue
        for queue, outcome in zip(pending, outcomes, strict=True):
            queue.take(outcome.values)
        pending = [queue for queue in pending if len(queue.values) < len(queue.prompts)]
    if failure:
        job.report.mark_split()
    return [queue.values for queue in queues]


def run_each(job: Job, prompts: Mapping[Runner, Sequence[Prompt]]) -> Steps[dict[Runner, Iterator[np.ndarray]]]:
    """As `run`, with each model read as its format reads it."""
    values = yield from run(job, [(runner, runner.format.reading, own) for runner, own in prompts.items()])
    return dict(zip(prompts, map(iter, values), strict=True))


class _Queue:
    """One model's prompts. `values` has those that are done."""

    def __init__(self, job: Job, runner: Runner, reading: Reading, prompts: Sequence[Prompt]) -> None:
        self._job, self._runner, self.prompts = job, runner, prompts
        self._reading: Reading = reading
        self._sharing: Sharing = sharing_of(runner, job.patches, prompts)
        self._graph_room = _graph_room(runner, job.patches, prompts) if self._sharing == "prefixes" else None
        self.values: list[np.ndarray] = []
        # Of a prompt whose labels take several passes: how many are done, and their values.
        self._labels_done, self._begun = 0, []
        # The prompts of the next pass, and whether the last of them leaves labels for a later one.
        self._piece, self._is_cut = [], False

    def next_work(self, budget: int) -> Work:
        job, piece, shared = self._job, [], self._sharing == "prefixes"
        budget = min(budget, self._graph_room or budget)
        questions, tokens, following, self._is_cut = set(), 0, None, False
        for prompt in self.prompts[len(self.values) :]:
            is_resumed = self._labels_done and not piece
            part = replace(prompt, labels=prompt.labels[self._labels_done :]) if is_resumed else prompt
            adds_state = piece and not (shared and part.state is piece[-1].state)
            tokens += part.own_tokens + (len(part.state) if adds_state else 0)
            questions.add(part.question)
            if piece and (tokens > budget or len(questions) > (job.request.ubatch or len(questions))):
                following = prompt
                break
            count = _labels_within(part, budget) if tokens > budget else len(part.labels)
            if count < len(part.labels):
                piece, following, self._is_cut = [replace(part, labels=part.labels[:count])], prompt, True
                break
            piece.append(part)
        self._piece = piece
        holds = shared and following and following.state is piece[-1].state and not following.constant
        lease = job.lease(self._runner) if holds or self._runner in job.leases else None
        return Work(
            self._runner, job.patches, self._reading, piece, self._sharing, job.scope(self._runner), lease, bool(holds)
        )

    def take(self, values: list[np.ndarray]) -> None:
        if self._is_cut:
            self._labels_done += len(self._piece[0].labels)
            self._begun += values
            return
        if self._begun:
            values[0], self._labels_done, self._begun = np.concatenate([*self._begun, values[0]]), 0, []
        self.values += values


def _graph_room(runner: Runner, patches: frozenset[str], prompts: Sequence[Prompt]) -> int | None:
    """The budget at which many short prompts run as several CUDA graphs, if they can.

    The device runs a small model's eager pass faster than the host launches it, so those graphs take less time.
    """
    if len(prompts) <= FEW_CACHED or not (graphs := runner.graphs_for(patches)):
        return None
    if any(prompt.reads > len(prompt.labels) for prompt in prompts):
        return None
    states = {id(prompt.state): len(prompt.state) for prompt in prompts}.values()
    mean = (sum(states) + sum(prompt.own_tokens for prompt in prompts)) / len(prompts)
    return batch_room(graphs.largest, graphs.most, max(states), mean)


def _labels_within(prompt: Prompt, budget: int) -> int:
    """How many of its first labels have at most `budget` tokens to compute. At least one."""
    tokens = np.cumsum([len(label) - 1 for label in prompt.labels])
    return max(1, int(np.searchsorted(tokens, budget, "right")))
