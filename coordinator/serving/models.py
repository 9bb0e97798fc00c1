"""The names that a request's `model` may have. They all mean the loaded models."""

import datetime
from pathlib import PurePath
from typing import Literal

from ...protocol.replies import Record
from ..supervision.settings import CoordinatorSettings
from .failures import Failure

MODEL = "duoscore"
# What the clients of System One and of REAX send. System One's also pin versions, such as `jev-1.14.0`.
_SYSTEM_ONE, _OTHERS = "jev-", ("reax13", "default")


class ModelCard(Record):
    name: str
    description: str
    release_date: str


class OpenAIModel(Record):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = MODEL
    # As in vLLM: the checkpoint, by which tools find its tokenizer.
    root: str


class Models(Record):
    """`models` is for System One's clients, and `data` for OpenAI's."""

    models: list[ModelCard]
    object: Literal["list"] = "list"
    data: list[OpenAIModel]

    @classmethod
    def of(cls, settings: CoordinatorSettings) -> "Models":
        names, now = dict.fromkeys([MODEL, *_added_names(settings)]), datetime.datetime.now()
        pair = " and ".join(PurePath(model.name).name for model in settings.models())
        cards = names | {"jev-latest": None}
        return cls(
            models=[ModelCard(name=name, description=pair, release_date=f"{now:%F}") for name in cards],
            data=[OpenAIModel(id=name, created=int(now.timestamp()), root=settings.models()[0].name) for name in names],
        )


def _added_names(settings: CoordinatorSettings) -> list[str]:
    return [name for part in (settings.served_model_name or "").split(",") if (name := part.strip())]


def check_served(model: str, settings: CoordinatorSettings) -> None:
    if model != MODEL and not model.startswith(_SYSTEM_ONE):
        target = settings.models()[0].name
        if model not in (*_OTHERS, target, PurePath(target).name, *_added_names(settings)):
            cause = f"unknown model {model[:80]!r}; use {MODEL}, or start the service with --served-model-name"
            raise Failure(404, cause, "model_not_found")
