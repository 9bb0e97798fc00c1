"""Which models and options gave some answers. Runs, saved replies, calibrations and services all hold this record.

`Provenance.of` computes it from the settings and the models' files, without loading a model. That leaves open what only
a worker decides, such as the default scheme for its device, which `confirmed` then takes from the ready line.
"""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field

from .answer_options import AnswerOptions, in_words
from .answers import omitted_if_null
from .checkpoints.digests import digest_of, fingerprint, short_digest
from .checkpoints.families import is_reax_part_g
from .checkpoints.folder import ADAPTER_FILE, CLEF_HEAD, KEV_HEAD, MODULES, READOUT_FILE, Contents, locate
from .checkpoints.modules import read_modules
from .checkpoints.parts import Parts
from .question_fit import Strict
from .replies import DependsOn, ModelInfo, Record
from .settings import RANDOM, ModelSpec, Settings

# By format; 1 where none is listed. A release that corrects a format's prompts or readout raises its number, so that
# stored answers and calibrations from before are not used with the new prompts.
PROMPT_VERSIONS: dict[str | None, int] = {"classifier": 2}

# The settings that change a model's answers by more than rounding, besides its format and scheme.
_SETTINGS = ("d3_attention", "d3_layout", "sparse_threshold", "sparse_stride")
# The patterns that start with a digit are for the folders of sentence-transformers' modules.
_HEADS = (READOUT_FILE, KEV_HEAD, CLEF_HEAD, "[0-9]*_*/*.safetensors")
_CONFIGURATION = (
    "*config.json", "config_sentence_transformers.json", "decision.json", "temperatures.json", "modules.json",
    "[0-9]*_*/*.json",
)  # fmt: skip
_TOKENIZER = (
    "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.j*",
    "decision_template.jinja",
)  # fmt: skip


class ModelProvenance(Strict):
    """One model. A null field is not known."""

    name: str
    format: str | None = None
    scheme: str | None = None
    # Digests of `weights`, `configuration`, `tokenizer`, and any `adapter` and `template`. They survive a move.
    files: dict[str, str] | None = omitted_if_null()
    # The settings that change answers and are not at their default, by flag.
    settings: dict[str, str] | None = omitted_if_null()
    prompts: int = 1
    # `--backend stock` quantizes other layers. That is enough to keep stored answers apart, and no cause for a refusal.
    stock: bool = Field(default=False, exclude_if=lambda stock: not stock)
    # Weaker digests, which are compared with those of a record that has no `files`. See `ModelInfo.additions`.
    fingerprint: str | None = None
    additions: dict[str, str] | None = omitted_if_null()
    # From the worker: see `ModelInfo`. `chosen` names the fields that the user left to it.
    depends_on: DependsOn | None = omitted_if_null()
    confidence: str | None = omitted_if_null()
    chosen: tuple[str, ...] = Field(default=(), exclude_if=lambda names: not names)

    @classmethod
    def of(cls, spec: ModelSpec, settings: Settings) -> Self:
        """The model's files must be on this machine."""
        changed = settings.model_dump(include=set(_SETTINGS), exclude_defaults=True)
        flags = {f"--{name.replace('_', '-')}": str(value) for name, value in changed.items()}
        parts = None if spec.name.startswith(RANDOM) else Parts.of(spec.name, spec.adapter)
        digests = _files(spec, parts)
        if spec.reax or (parts and is_reax_part_g(parts.base)):
            digests["temperatures"] = "REAX's"
        format = parts.format(spec.format) if parts else spec.format
        return cls(
            name=spec.name,
            format=format,
            scheme=spec.scheme,
            files=digests,
            settings=flags,
            stock=settings.backend == "stock",
            prompts=1 if parts and format == "classifier" and _is_plain(parts.base) else PROMPT_VERSIONS.get(format, 1),
            fingerprint=parts and fingerprint(spec.name),
            chosen=tuple(name for name, value in (("format", format), ("scheme", spec.scheme)) if not value),
        )

    def confirmed(self, info: "ModelInfo | ModelProvenance") -> Self:
        """With what a worker decided when it loaded the model."""
        decided = {name: getattr(info, name) for name in ("format", "scheme", "depends_on", "confidence")}
        prompts = self.prompts if self.format == info.format else PROMPT_VERSIONS.get(info.format, 1)
        return self.model_copy(update=decided | {"prompts": prompts, "additions": info.additions or {}})

    def confirmed_by(self, earlier: Iterable["ModelProvenance"]) -> Self | None:
        """With what the worker of an earlier run decided, if it had the same files and was left the same choices."""
        for model in earlier:
            agrees = all(
                name in model.chosen if name in self.chosen else getattr(self, name) == getattr(model, name)
                for name in ("format", "scheme")
            )
            if agrees and model.depends_on and (confirmed := self.confirmed(model)).digest == model.digest:
                return confirmed
        return None

    @property
    def digest(self) -> str:
        """Equal only for models that give the same answers. What is not known never matches what is."""
        identity = [self.format, self.scheme, self.files, self.settings, self.prompts, self.stock]
        return short_digest(json.dumps(identity, sort_keys=True).encode())

    def differences(self, now: "ModelProvenance") -> dict[str, str]:
        """See `differences`. What either record does not know is not compared."""
        known = [name for name in ("format", "scheme") if getattr(self, name) and getattr(now, name)]
        found = differences(self.model_dump(include=set(known)), now.model_dump(include=set(known)))
        if "format" in known and self.format == now.format:
            found |= differences({"prompt version": self.prompts}, {"prompt version": now.prompts})
        if self.settings is not None and now.settings is not None:
            found |= differences(self.settings, now.settings)
        if self.files and now.files:
            return differences(self.files, now.files) | found
        if self.additions is not None and now.additions is not None:
            found |= differences(self.additions, now.additions)
        if self.fingerprint and now.fingerprint:
            return found if self.fingerprint == now.fingerprint else {"weights": "weights"} | found
        return found if self.has_place_of(now) else differences({"name": self.name}, {"name": now.name}) | found

    def has_place_of(self, other: "ModelProvenance") -> bool:
        return Path(self.name).expanduser().resolve() == Path(other.name).expanduser().resolve()


class Provenance(Record):
    K: ModelProvenance
    U: ModelProvenance | None = None
    # Whether U drafts for K, so that requests are cascades by default.
    drafter: bool = False
    calibrated: bool = False
    # The digest of the calibration file, and its threshold for a cascade.
    calibration: str | None = None
    threshold: float | None = None
    # The options that flags set for a whole run. Each reply records its own row's, except those in `unrecorded`.
    options: AnswerOptions = Field(default_factory=dict)
    unrecorded: tuple[str, ...] = ()
    # The folded names of the columns that made the state, if the rows were a table's; and if there were several,
    # their names in the prompt.
    state_columns: tuple[str, ...] = ()
    state_keys: tuple[str, ...] = ()

    @classmethod
    def of(cls, settings: Settings) -> Self:
        """Hashes each file that it has not hashed before, which for a large model takes a while."""
        from .calibration import Calibration  # It holds a `ModelProvenance`.

        k, *u = (ModelProvenance.of(spec, settings) for spec in settings.models())
        path = settings.calibration
        return cls(
            K=k,
            U=u[0] if u else None,
            drafter=bool(settings.draft_model),
            calibrated=bool(path),
            threshold=Calibration.load(path).threshold if path else None,
            calibration=short_digest(Path(path).expanduser().read_bytes()) if path else None,
        )

    @property
    def models(self) -> dict[Literal["K", "U"], ModelProvenance]:
        return {"K": self.K, "U": self.U} if self.U else {"K": self.K}

    def confirmed(self, k: ModelInfo, u: ModelInfo | None) -> Self:
        """With what the worker's ready line says."""
        return self.model_copy(update={"K": self.K.confirmed(k), "U": self.U and u and self.U.confirmed(u)})

    def confirmed_by(self, earlier: Iterable["Provenance"]) -> Self | None:
        """Without a worker, from earlier runs of the same models. None if some model is in none of them."""
        known = [model for run in earlier for model in run.models.values()]
        models = {role: model.confirmed_by(known) for role, model in self.models.items()}
        return self.model_copy(update=models) if all(models.values()) else None

    @property
    def digest(self) -> str:
        """Of the models and the calibration."""
        identity = [[model.digest for model in self.models.values()], self.drafter, self.calibration]
        return short_digest(json.dumps(identity).encode())

    def differences(self, now: "Provenance") -> dict[str, str]:
        """See `differences`. Options are under their names on the wire, such as `_debias`."""
        found = differences(self._roles(), now._roles())
        for (role, model), other in zip(self.models.items(), now.models.values(), strict=False):
            for name, words in model.differences(other).items():
                found |= {name: words} if name.startswith("--") else {f"{role}'s {name}": f"{role}'s {words}"}
        return found | differences(self.options, now.options)

    def _roles(self) -> dict[str, str | None]:
        role = self.U and ("drafter" if self.drafter else "scorer")
        return {"the model U": role, "the calibration": self.calibration}


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """From each name whose value has changed to words for it, such as `scheme (fp8, now bf16)`."""
    found = {}
    for name in dict.fromkeys([*before, *now]):
        if (old := before.get(name)) != (new := now.get(name)):
            old, new = ("none" if value is None else in_words(value) for value in (old, new))
            found[name] = name if "sha256:" in old + new else f"{name} ({old}, now {new})"
    return found


def other_state(before: Any, now: Any) -> tuple[Sequence[str], Sequence[str]] | None:
    """The state's columns in two records with `state_columns` and `state_keys`, if they are known to differ."""
    field = "state_keys" if before.state_keys and now.state_keys else "state_columns"
    old, new = getattr(before, field), getattr(now, field)
    return (old, new) if old and new and old != new else None


def absolute(name: str) -> str:
    """A model's or a file's name, so that it means the same from any folder."""
    path = os.path.expanduser(name)
    return os.path.realpath(path) if os.path.exists(path) else name


def _is_plain(classifier: Contents) -> bool:
    """Whether version 2 reads it as version 1 did, which knew no regression and no sentence-transformers setting."""
    config, files = classifier.config, classifier.files
    has_template = "chat_template.jinja" in files or classifier.read("tokenizer_config.json").get("chat_template")
    # Without modules.json, sentence-transformers changes only a chat's turns and the activation of several labels.
    has_settings = MODULES in files or has_template or len(config.get("id2label") or ()) != 1
    return config.get("problem_type") != "regression" and not (has_settings and read_modules(classifier))


def _files(spec: ModelSpec, parts: Parts | None) -> dict[str, str]:
    if parts:
        folders = [layer.folder for layer in parts.layers]
        weights = [parts.base.folder / shard for shard in parts.base.shards] + _matching(folders, _HEADS)
        files = {"weights": weights, "configuration": _matching(folders, _CONFIGURATION)}
        if parts.adapter:
            files["adapter"] = [parts.adapter.folder / ADAPTER_FILE]
    else:
        folders, files = [locate(spec.tokenizer or "", weights=False)], {}
    # A cache may or may not hold the files that tokenizer.json makes needless.
    vocabulary = _matching(folders, ["tokenizer.json"]) or _matching(folders, ["*.model", "vocab.*", "merges.txt"])
    files["tokenizer"] = vocabulary + _matching(folders, _TOKENIZER)
    if spec.template:
        files["template"] = spec.template_files
    digests = {name: digest_of(filter(Path.is_file, paths)) for name, paths in files.items()}
    return digests if parts else digests | {"weights": spec.name}


def _matching(folders: Iterable[Path], patterns: Iterable[str]) -> list[Path]:
    return [path for folder in folders for pattern in patterns for path in sorted(folder.glob(pattern))]
