"""Converts the files of earlier releases to today's form as they are opened. No other module knows of them.

| File | Version 1 | Today |
| --- | --- | --- |
| `OUT.run` | JSON, with no answers. In the first release, also the record of a table's `OUT.partial`. | SQLite |
| `eval --save` | Its first line also described the run, and there was no `OUT.run`. | 2 |

What has not the expected shape passes through unchanged, for its reader to refuse.
"""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from .checkpoints.digests import fingerprint, sampled
from .checkpoints.hub import HubModel
from .cli.outputs import store_path
from .errors import StartupError

Json = dict[str, Any]

# The first release had these options and did not record them, so its files do not tell their values.
_UNRECORDED = ["_debias", "_opt", "_read_twice"]
# What a record of version 1 said of the input. Its other facts were about the models.
_INPUT_FACTS = (
    "the input", "the questions", "--state", "--image", "--encoding", "--no-header or --columns", "--sheet", "--fill",
    "--swap", "--keep", "--limit", "--kind", "--instruction", "--max-tokens-per-doc", "--flips",
)  # fmt: skip
_SETTING_FACTS = ("--d3-attention", "--d3-layout", "--sparse-threshold", "--sparse-stride")
_MOST_RECORD_BYTES = 2**24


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


def unrecorded_options(recorded: Json) -> tuple[str, ...]:
    """Of replies that come without a header or a store. Those that record no option may be the first release's."""
    return () if recorded else tuple(_UNRECORDED)


def fetch_what_was_sampled(model: HubModel, recorded: str | None) -> None:
    """A calibration's fingerprint also covers copies of the weights that are not read, if they had been downloaded."""
    if recorded not in (None, fingerprint(model.name)):
        model.download(["*.safetensors"])


def saved_header(fields: Json) -> Json:
    """The first line of a file of `eval --save`."""
    if fields.get("saved") != 1:
        return fields
    return {"unrecorded": _UNRECORDED} | _with_models(fields) | {"saved": 2}


def manifest(results: Path, resuming: bool = False) -> Json | None:
    """The manifest of these results, if they have a record of version 1.

    With `resuming`, it raises if a model's files are not those of the record, which a manifest could not tell.
    """
    if not (record := _record(results) or (resuming and _saved_record(results))):
        return None
    try:
        facts, origin = record["facts"], saved_header({"saved": 1} | record["origin"])
        models = {role: _model(origin[role], role, facts, resuming) for role in "KU" if origin.get(role)}
        digest = facts.get("the calibration")
        provenance = origin | models | {"drafter": facts.get("U's role") == "drafter"}
        return {
            "provenance": provenance | {"calibration": digest and digest[: len("sha256:") + 32]},
            "facts": {name: facts.get(name) for name in _INPUT_FACTS},
            "guarded": False,
            **{name: record[name] for name in ("finished", "digests") if name in record},
        }
    except (LookupError, TypeError, AttributeError):
        raise StartupError(f"{store_path(results)} is damaged") from None


def check_reusable(results: Path) -> None:
    if _record(results) or _saved_record(results):
        raise StartupError(
            f"--reuse: {results} is from an earlier release, which recorded only samples of the weights and not what "
            "each answer depends on; run once without it"
        )


def _record(results: Path) -> Json | None:
    if (path := store_path(results)).exists() or results.suffix != ".partial" or not results.exists():
        record = _first_json(path, whole=True)
        return record if record.get("version") == 1 else None
    record = _first_json(results.with_suffix(".run"), whole=True)
    return record if record.get("version") == 1 and "digests" not in record else None


def _saved_record(results: Path) -> Json | None:
    header = {} if store_path(results).exists() else _first_json(results, whole=False)
    if header.get("saved") != 1 or not header.get("facts"):
        return None
    with results.open("rb") as lines:
        count = sum(line.endswith(b"\n") for line in lines) - 1
    finished = {"rows": count} if count == header.get("replies") else None
    return {"origin": header, "facts": header["facts"], "finished": finished}


def _first_json(path: Path, whole: bool) -> Json:
    """The object in a file, or on its first line. Empty if there is none."""
    with suppress(OSError, ValueError), path.open("rb") as file:
        if file.peek().startswith(b"{"):
            return json.loads((file.read if whole else file.readline)(_MOST_RECORD_BYTES))
    return {}


def _model(model: Json, role: str, facts: Json, resuming: bool) -> Json:
    settings = {flag: facts[flag] for flag in _SETTING_FACTS if facts.get(flag)}
    if not resuming:
        return model
    name = facts.get(f"the model {role}") or model["name"]
    folder = Path(name) if os.path.isdir(name) else HubModel.parse(name).cached()
    if folder and (recorded := facts.get(f"{role}'s weights or configuration")):
        files = (path for path in folder.iterdir() if path.suffix in (".json", ".jinja", ".model") and path.is_file())
        if recorded != "sha256:" + hashlib.sha256(f"{fingerprint(name)} {sampled(files)}".encode()).hexdigest():
            raise StartupError(
                f"cannot resume, since this has changed: {role}'s weights or configuration. "
                "Restore that, name another file, or start again with --overwrite"
            )
        # Only the folder that has just been checked will do.
        model = model | {"fingerprint": None}
    return model | {"name": name, "settings": settings}


def _with_models(fields: Json) -> Json:
    """A model that a worker had described, and that listed no additions, had none."""
    models = {role: model for role in "KU" if isinstance(model := fields.get(role), dict) and model.get("format")}
    return fields | {role: model | {"additions": model.get("additions") or {}} for role, model in models.items()}
