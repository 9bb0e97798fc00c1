"""Plans the drafts of a model's MTP layer (`models/mtp.py`): one branch after each token that a generation reads."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..cache.spans import Kinds, Prefix
from ..models.base import Branches
from ..models.sampling import SamplingParams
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
