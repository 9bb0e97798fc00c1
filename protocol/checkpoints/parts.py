"""The folders that make up one model: its base weights, and the LoRA adapter that is merged into them."""

import pickle
import re
import zipfile
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

from ..errors import StartupError
from ..settings import FormatName
from .families import DECISION_SETTINGS, OWN_HEADS, detect
from .folder import ADAPTER_CONFIG, ADAPTER_FILE, CONFIG, KEV_HEAD, Contents
from .quantization import quantization_of

# The options of an adapter that the merge implements.
_READ = """
    peft_type r lora_alpha rank_pattern alpha_pattern use_rslora use_dora fan_in_fan_out bias modules_to_save
    target_parameters trainable_token_indices ensure_weight_tying task_type
"""
# These only describe training, or which modules have tensors, which the adapter's file shows as well.
_WITHOUT_EFFECT = """
    auto_mapping base_model_name_or_path revision inference_mode peft_version lora_dropout target_modules
    exclude_modules layers_to_transform layers_pattern megatron_core qalora_group_size runtime_config eva_config
    init_lora_weights modules_to_tie target_modules_to_tie
"""
# The other ways to start an adapter, such as PiSSA and LoftQ, change the base's weights too.
_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")
# How unsloth and others name the quantized copy of a model.
_QUANTIZED_NAME = re.compile(r"(-unsloth)?-(bnb-[48]bit|awq|gptq(-int[48])?)$", re.IGNORECASE)


@dataclass(frozen=True)
class Parts:
    base: Contents
    adapter: Contents | None = None

    @classmethod
    def of(cls, name: str, adapter_name: str | None = None) -> Self:
        """Downloads all but the weights. An adapter that is named as the model brings its own base."""
        named = Contents.of(name)
        # A family that no format can run is refused first, since it may have no config and no base.
        detect(named, overridden=True)
        adapter = _own_adapter(named)
        if adapter and adapter_name:
            raise named.refusal(f"it has an adapter of its own; name its base as the model, to merge {adapter_name}")
        if not (adapter := Contents.of(adapter_name) if adapter_name else adapter):
            if KEV_HEAD in named.files and _kev_settings(named).get("weights") != "full":
                raise named.refusal(f"{KEV_HEAD} asks for a LoRA adapter, and it has no {ADAPTER_CONFIG}")
            return cls(named)
        _check_options(adapter)
        has_weights = CONFIG in named.files and named.shards[0] in named.files
        base = _base_of(adapter) if adapter is named and not has_weights else named
        _check_base(base, adapter)
        return cls(base, adapter)

    @property
    def classifies(self) -> bool:
        """Whether the adapter brings a classification head, which its base need not have."""
        return bool(self.adapter and self.adapter.read(ADAPTER_CONFIG).get("task_type") == "SEQ_CLS")

    @property
    def layers(self) -> list[Contents]:
        """A file of the adapter's goes before the base's of the same name."""
        return [self.adapter, self.base] if self.adapter else [self.base]

    def holder(self, file: str) -> Contents | None:
        return next((layer for layer in self.layers if file in layer.files), None)

    def format(self, named: FormatName | None) -> FormatName | None:
        """The format that the user has `named`, or else its family's. None for an ordinary language model."""
        families: list[FormatName | None] = [
            detect(layer, overridden=bool(named) or self.classifies) for layer in self.layers
        ]
        found = "classifier" if self.classifies else families[0] or families[-1]
        if named and named != found and (found in OWN_HEADS or named in OWN_HEADS):
            if found in OWN_HEADS:
                raise self.base.refusal(f"its head is read only in the {found} format, and not in {named}")
            raise self.base.refusal(f"the {named} format needs {OWN_HEADS[named]}")
        return named or found

    def need_weights(self) -> None:
        self.base.need_weights()
        if self.adapter:
            self.adapter.need_weights([ADAPTER_FILE])


def _check_options(adapter: Contents) -> None:
    """Raises for any option that is set and not implemented, including those of later versions of PEFT."""
    if ADAPTER_CONFIG not in adapter.files:
        raise adapter.refusal(f"it has no {ADAPTER_CONFIG}; name the folder that PEFT saved")
    config = adapter.read(ADAPTER_CONFIG)
    known = f"{_READ} {_WITHOUT_EFFECT}".split()
    unknown = [key for key, value in config.items() if value and key not in known]
    if config.get("peft_type") != "LORA":
        unknown = [f"peft_type {config.get('peft_type')}"]
    elif (start := config.get("init_lora_weights", True)) not in _INITIALISATIONS:
        unknown = [f"init_lora_weights {start}"]
    if unknown:
        raise adapter.refusal(
            f"{ADAPTER_CONFIG} sets {unknown[0]}, which duoscore does not implement; "
            "merge it with peft's merge_and_unload(), and name the merged folder"
        )


def _check_base(base: Contents, adapter: Contents) -> None:
    """A merged weight cannot stay in 4-bit integers. QLoRA's adapters are commonly run on the unquantized base."""
    with suppress(StartupError):
        if quantization_of(base).scheme != "int4":
            return
    original, renamed = _QUANTIZED_NAME.subn("", base.name)
    raise adapter.refusal(
        f"no adapter can be merged into the quantized weights of {base.name}; name the unquantized model as the base: "
        f"--target {original if renamed and base.hub else 'BASE'} --target-adapter {adapter.name}"
    )


def _own_adapter(named: Contents) -> Contents | None:
    if not (folder := named.read(DECISION_SETTINGS).get("adapter")):
        return named if ADAPTER_CONFIG in named.files else None
    if not isinstance(folder, str) or folder.startswith("/") or ".." in folder.split("/"):
        raise named.refusal(f"the adapter in {DECISION_SETTINGS} must be a folder inside it")
    if ADAPTER_CONFIG in named.files:
        raise named.refusal(f"it has two adapters: its own, and the one that {DECISION_SETTINGS} names")
    if not named.hub:
        return Contents.of(str(named.folder.absolute() / folder))
    inside = replace(named.hub, subfolder=f"{named.hub.subfolder}{folder.strip('/')}/")
    return Contents.of(f"{inside.repository}/{inside.subfolder}@{inside.revision}")


def _base_of(adapter: Contents) -> Contents:
    config, kev = adapter.read(ADAPTER_CONFIG), _kev_settings(adapter) if KEV_HEAD in adapter.files else {}
    name = kev.get("base") or config.get("base_model_name_or_path")
    revision = kev.get("base_revision") or config.get("revision")
    advice = f"name the base as the model, and {adapter.name} as its adapter (--target-adapter)"
    if not isinstance(name, str) or not name:
        raise adapter.refusal(f"it is an adapter that names no base; {advice}")
    try:
        base = Contents.of(name, revision=revision and str(revision))
    except StartupError as error:
        raise adapter.refusal(f"its base cannot be opened: {error}; or {advice}") from None
    if ADAPTER_CONFIG in base.files:
        raise adapter.refusal(f"its base {name} is an adapter too; merge that one into its own base first")
    return base


class _Inert:
    """Stands in for each class, function and tensor that a pickle names."""

    def __init__(self, *_: Any) -> None:
        pass

    __call__ = __setitem__ = __setstate__ = __init__


class _PlainValues(pickle.Unpickler):
    """Imports nothing, so no code of the pickle's choosing runs."""

    def find_class(self, *_: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        return _Inert

    persistent_load = find_class


def _kev_settings(contents: Contents) -> dict[str, Any]:
    """The strings and numbers in Kev's head. The coordinator must read them to fetch the base, and has no torch."""
    contents.fetch([KEV_HEAD])
    try:
        with zipfile.ZipFile(contents.folder / KEV_HEAD) as archive:
            (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            return dict(_PlainValues(archive.open(name)).load())
    except Exception as error:  # A damaged pickle can raise any error.
        raise contents.refusal(f"{KEV_HEAD} is not a dictionary that torch saved ({error})") from None
