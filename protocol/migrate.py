"""Converts the files of earlier releases to today's form as they are opened. No other module knows of them.

Each function takes a file's decoded JSON, of any version, and returns it in the current one. What is not JSON of the
expected shape passes through unchanged, for the reader to refuse.
"""

from contextlib import suppress
from typing import Any

Json = dict[str, Any]

# The first release had these options and did not record them, so its files do not tell their values.
_UNRECORDED = ["_debias", "_opt", "_read_twice"]


def calibration(fields: Any) -> Any:
    if not isinstance(fields, dict) or fields.get("version") not in (1, 2):
        return fields
    fields = {"unchecked": _UNRECORDED} | _with_models(fields)
    with suppress(AttributeError, KeyError, TypeError):
        fields["questions"] = {name: _by_option(fit) for name, fit in fields["questions"].items()}
    # Every question without a fit of its own got its type's temperature.
    return fields | {"version": 3, "tempered": None}


def _by_option(fit: Json) -> Json:
    """A choice or a score had one threshold, `any`, for all its options."""
    accept = {
        answerer: dict.fromkeys(fit["K"]["bias"], sides["any"]) if "any" in sides else sides
        for answerer, sides in fit.get("accept", {}).items()
    }
    return fit | {"accept": accept}


def saved_header(fields: Json) -> Json:
    """The first line of a file of `eval --save`."""
    if fields.get("saved") != 1:
        return fields
    return {"unrecorded": _UNRECORDED} | _with_models(fields) | {"saved": 2}


def _with_models(fields: Json) -> Json:
    """A model that a worker had described, and that listed no additions, had none."""
    models = {role: model for role in "KU" if isinstance(model := fields.get(role), dict) and model.get("format")}
    return fields | {role: model | {"additions": model.get("additions") or {}} for role, model in models.items()}
