"""The names that a request's `model` may have. They all mean the loaded models."""

from pathlib import PurePath

from ..supervision.settings import CoordinatorSettings

MODEL = "duoscore"
# What the clients of System One and of REAX send. System One's also pin versions, such as `jev-1.14.0`.
_SYSTEM_ONE, _OTHERS = "jev-", ("reax13", "default")


def added_names(settings: CoordinatorSettings) -> list[str]:
    return [name for part in (settings.served_model_name or "").split(",") if (name := part.strip())]


def is_served(model: str, settings: CoordinatorSettings) -> bool:
    if model == MODEL or model.startswith(_SYSTEM_ONE) or model in _OTHERS:
        return True
    target = settings.models()[0].name
    return model in (target, PurePath(target).name, *added_names(settings))


def unknown(model: str) -> str:
    return f"unknown model {model[:80]!r}; use {MODEL}, or start the service with --served-model-name"
