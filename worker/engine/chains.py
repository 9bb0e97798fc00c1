"""A second model's drafts: a chain of tokens after each generation's pick, made without waiting for the host.

One small pass has a row for each token of each chain, and resumes from the state that the first pass has stored. It
runs once for each draft, and the device writes each step's picks into the next rows. Later rows still hold zeros,
which the rows that are read do not see.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ...patches.layout import upload
from ...patches.ops import Ops
from ...patches.packing import lay_out
from ..cache.spans import Kinds
from ..models.base import Chains, complete
from ..models.decoder import Decoder
from ..models.passes import Pass
from ..models.readout import Head
from ..models.sampling import PICK
from .branches import Round
from .graphs import Graphs
from .planner import Group, Plan, Start


def plan_chains(rounds: Sequence[Round], kinds: Kinds, page: int, align: int) -> Chains:
    length, groups = max(each.drafts for each in rounds), []
    for each in rounds:
        prompt = replace(each.prompt, rest=np.append(each.prompt.rest, np.int32(0)), labels=[[0] * length])
        groups.append(Group([prompt], starts={id(prompt.state): Start(each.state)}, draws=each.draws))
    plan, reads = Plan(groups, kinds, page, align, "tops"), np.array([each.first_read for each in rounds], np.int32)
    return Chains(reads, plan.shape, plan.reads.readouts.reshape(-1, length).T.copy(), plan.reads.draws)


def with_chains(values: Tensor, chains: Chains, model: Decoder, ops: Ops, graphs: Graphs | None) -> Tensor:
    """A pass's `values`, with the drafts that follow each read's pick as its last columns."""
    shape, head, device = chains.shape, model.head, model.device
    assert isinstance(head, Head)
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
        drafts[reads, step] = picks = head.top(hidden[readouts], draws)
    return torch.cat([values, drafts], 1)
