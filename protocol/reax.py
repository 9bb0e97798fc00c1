"""What REAX's own server and adapter need of a worker. It applies where `Settings.reax` holds."""

from collections.abc import Container
from contextlib import suppress
from typing import Any

from . import presets

MODEL = "reax13"
# By our error's code. The adapter closes its worker after either.
EXCEPTIONS = {"out_of_memory": "OutOfMemoryError", "worker_lost": "AcceleratorError"}
_QUESTION_FIELDS = ("type", "instructions", "criteria")


def as_ours(fields: dict[str, Any], known: Container[str], kinds: Container[str]) -> dict[str, Any]:
    """A request as REAX's worker reads it, which ignores unknown fields. `known` and `kinds` are those that we read."""
    fields = _only(known, fields)
    if isinstance(questions := fields.get("questions"), dict):
        fields["questions"] = {id: _only(_QUESTION_FIELDS, question) for id, question in questions.items()}
    with suppress(KeyError, TypeError, ValueError):
        fields["_ubatch"] = int(fields["_ubatch"])
    if isinstance(kind := fields.get("_kind"), str) and kind not in kinds:
        fields["_kind"] = "serial"
    if isinstance(opt := fields.get("_opt"), str) and opt not in presets.PRESETS:
        fields["_opt"] = "plain"
    return fields


def _only(names: Container[str], fields: Any) -> Any:
    return {name: value for name, value in fields.items() if name in names} if isinstance(fields, dict) else fields
