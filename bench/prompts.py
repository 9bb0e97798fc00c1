"""A workload's whole prompts as token ids, for whatever duoscore is compared with."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..protocol.requests import Request
from ..protocol.settings import Settings
from ..worker.requests.scoring import prompts_of
from ..worker.startup.load import open_model
from .prose import Prose
from .workloads import FileWorkload, Workload


class Prompts:
    """Opens the models' tokenizers and formats, and reads no weights."""

    def __init__(self, settings: Settings) -> None:
        self.formats = {spec.role: open_model(spec, settings, torch.device("cpu")).format for spec in settings.models()}
        self.prose = Prose(self.formats["K"].tokenizer.decoder)

    def of(self, fields: dict[str, Any], role: str = "K") -> list[np.ndarray]:
        """One request's, without `cloze`'s prompts with an empty state, which a scorer would keep."""
        (asked,) = self.formats[role].ask_all([Request.model_validate(fields)])
        prompts = [each.prompt for each in prompts_of(asked) if not each.prompt.constant]
        return [np.concatenate([prompt.state, prompt.rest]) for prompt in prompts]

    def of_rows(self, workload: FileWorkload, role: str = "K") -> list[np.ndarray]:
        shared = workload.shared(self.prose)
        return [self.of(shared | {"state": text}, role)[0] for text in workload.rows(self.prose)]

    def jobs(self, workload: Workload | FileWorkload) -> list[Sequence[np.ndarray]]:
        """K's prompts, in the groups that are timed as one: each request's, or a whole file's."""
        if isinstance(workload, FileWorkload):
            return [self.of_rows(workload)]
        return [self.of(workload.request(self.prose, seed)) for seed in range(workload.requests)]
