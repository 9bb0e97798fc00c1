"""A workload's prompts as token ids, for the floor and for whatever duoscore is compared with."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np
import torch

from ..protocol.requests import QuestionRequest
from ..protocol.settings import Settings
from ..worker.engine.prompt import Prompt
from ..worker.formats.base import Format
from ..worker.requests.scoring import prompts_of
from ..worker.startup.load import open_model
from .workloads import FileWorkload, Prose, Workload

# The rows of a file that the baselines are timed on.
_SAMPLE_ROWS = 256


class Sample(NamedTuple):
    """The whole prompts that a baseline is timed on: those of one request, or of a file's first rows."""

    prompts: list[list[int]]
    # How many of their first tokens every request of the workload has.
    opening: int
    are_rows: bool = False


class Prompts:
    def __init__(self, formats: Mapping[str, Format]) -> None:
        self._formats, self.prose = formats, Prose(formats["K"].tokenizer.decoder)

    @classmethod
    def open(cls, settings: Settings) -> "Prompts":
        """Reads no weights."""
        return cls({spec.role: open_model(spec, settings, torch.device("cpu")).format for spec in settings.models()})

    def of(self, workload: Workload, seed: int, role: str) -> list[Prompt]:
        return self._of(workload.request(self.prose, seed), role)

    def jobs(self, workload: Workload | FileWorkload, role: str = "K") -> list[Sequence[np.ndarray]]:
        """Whole prompts, in the groups that are timed as one: each request's, or a whole file's."""
        if isinstance(workload, Workload):
            return [[*map(_whole, self.of(workload, seed, role))] for seed in range(workload.requests)]
        shared = workload.shared(self.prose)
        return [[_whole(self._of(shared | {"state": text}, role)[0]) for text in workload.rows(self.prose)]]

    def opening(self, workload: Workload, role: str) -> int:
        """How many first tokens all its requests have."""
        return _opening([job[0].tolist() for job in self.jobs(replace(workload, state=50, requests=3), role)])

    def sample(self, workload: Workload | FileWorkload, seed: int, role: str) -> Sample:
        if isinstance(workload, Workload):
            prompts = [_whole(each).tolist() for each in self.of(workload, seed, role)]
            return Sample(prompts, self.opening(workload, role))
        (rows,) = self.jobs(replace(workload, requests=min(workload.requests, _SAMPLE_ROWS)), role)
        prompts = [row.tolist() for row in rows]
        return Sample(prompts, _opening(prompts), are_rows=True)

    def _of(self, request: dict[str, Any], role: str) -> list[Prompt]:
        """Without `cloze`'s prompts with an empty state, which a scorer would keep."""
        (encoded,) = self._formats[role].ask_all([QuestionRequest.model_validate(request)])
        return [each.prompt for each in prompts_of(encoded) if not each.prompt.constant]


def _whole(prompt: Prompt) -> np.ndarray:
    return np.concatenate([prompt.state, prompt.rest])


def _opening(prompts: list[list[int]]) -> int:
    """The length of their common prefix, if that is long enough to be worth caching."""
    length = min(len(commonprefix(prompts)), *(len(prompt) - 1 for prompt in prompts))
    return length if length >= 16 else 0
