"""Drafts for speculative decoding, which the device makes at the end of a pass without waiting for the host.

A model's own MTP layer (`models/mtp.py`) drafts *branches*: one after each token that a generation reads.

A second model drafts a *chain* after each generation's pick. One small pass has a row for each token of each chain,
and resumes from the state that the first pass has stored. It runs once for each draft, and the device writes each
step's picks into the next rows. Later rows still hold zeros, which the rows that are read do not see.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...patches.layout import upload
from ...patches.ops import Ops
from ...patches.packing import lay_out
from ..cache.spans import Kinds, Prefix
from ..models.base import Branches, Chains, Model, complete
from ..models.passes import Pass
from ..models.sampling import PICK, SamplingParams
from .graphs import Graphs
from .planner import Group, Plan, Start
from .prompt import Prompt


class Round(NamedTuple):
    """A generation's part of a pass. It has one label, and at most one token after its state."""

    prompt: Prompt
    first_read: int
    # Its state, which the pass stores before the further steps run.
    state: Prefix | None
    drafts: int
    # By the number of a draft. Only chains use them.
    draws: Mapping[int, SamplingParams]


def plan_branches(rounds: Sequence[Round], kinds: Kinds, page: int, align: int) -> Branches:
    reads = np.array([each.first_read + n for each in rounds for n in range(each.prompt.reads)], np.int32)
    length, count = max(each.drafts for each in rounds), len(reads)
    if length == 1:
        return Branches(reads, length)
    groups, first = [], 0
    for prompt, _, state, *_ in rounds:
        # Without a rest, the first read is at the state's last row, whose keys and values are stored.
        unstored, prompts = first + 1 - len(prompt.rest), []
        for branch in range(first, first + prompt.reads):
            second, *later = range(count + branch, length * count, count)
            rest = np.array([*range(unstored, branch + 1), second], np.int32)
            prompts.append(replace(prompt, rest=rest, labels=[[*later, 0]]))
        groups.append(Group(prompts, starts={id(prompt.state): Start(state)}))
        first += prompt.reads
    plan = Plan(groups, kinds, page, align, "logits")
    return Branches(reads, length, plan.shape, plan.reads.readouts.reshape(count, -1).T.copy())


def plan_chains(rounds: Sequence[Round], kinds: Kinds, page: int, align: int) -> Chains:
    length, groups = max(each.drafts for each in rounds), []
    for each in rounds:
        prompt = replace(each.prompt, rest=np.append(each.prompt.rest, np.int32(0)), labels=[[0] * length])
        groups.append(Group([prompt], starts={id(prompt.state): Start(each.state)}, draws=each.draws))
    plan, reads = Plan(groups, kinds, page, align, "tops"), np.array([each.first_read for each in rounds], np.int32)
    return Chains(reads, plan.shape, plan.reads.readouts.reshape(-1, length).T.copy(), plan.reads.draws)


def with_chains(values: Tensor, chains: Chains, model: Model, ops: Ops, graphs: Graphs | None) -> Tensor:
    """A pass's `values`, with the drafts that follow each read's pick as its last columns."""
    shape, device = chains.shape, model.device
    layout, graph = lay_out(shape, device), graphs and graphs.find(shape)
    reads = upload(chains.reads, device)
    steps = upload(np.stack([shape.readouts[chains.readouts], chains.readouts], 1), device)
    picks, drafts = values[reads, PICK], values.new_zeros(len(values), len(steps))
    if graph:
        graph.load(shape)
    for step, (rows, readouts) in enumerate(steps):
        layout.tokens[rows] = picks.int()
        hidden = graph.replay_with(layout.tokens) if graph else complete(model.forward(Pass(layout, ops)))
        draws = {chain: chains.draws[each] for chain, each in enumerate(chains.readouts[step]) if each in chains.draws}
        drafts[reads, step] = picks = model.top(hidden[readouts], draws)
    return torch.cat([values, drafts], 1)
