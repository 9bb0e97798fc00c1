"""From a model's name to its files on this machine. Only data is downloaded, and never Python files."""

import json
import os
import re
from dataclasses import dataclass, replace
from functools import cached_property
from glob import escape
from pathlib import Path
from typing import Any

from ..errors import StartupError
from .hub import HubModel

CONFIG = "config.json"
# Where GPTQ's tools state their settings, beside or in place of config.json.
GPTQ_CONFIG = "quantize_config.json"
# The heads of `d3` and `pplx`, of Kev and of Clef.
READOUT_FILE, KEV_HEAD = "readout.safetensors", "head.pt"
CLEF_CONFIG, CLEF_HEAD = "joint_head_config.json", "joint_head.safetensors"
ADAPTER_CONFIG, ADAPTER_FILE = "adapter_config.json", "adapter_model.safetensors"
# The list of a sentence-transformers model's modules, each of which has a folder.
MODULES = "modules.json"

_SNAPSHOT = re.compile(r".*/models--(?:[^/]*--)?([^/]+)/snapshots/[^/]+(/.*)?")
_SMALL_FILES = ["*.json", "*.jinja", "*.model", "merges.txt"]


@dataclass(frozen=True)
class Contents:
    """A checkpoint whose configuration and tokenizer are in `folder`. A hub model's weights may not be there yet."""

    name: str
    folder: Path
    hub: HubModel | None = None

    @classmethod
    def of(cls, name: str, *, weights: bool = True, revision: str | None = None) -> "Contents":
        """Downloads all but the weights. Without `weights`, only the tokenizer will be used."""
        folder = Path(name).expanduser()
        if folder.is_dir():
            return cls(name, folder)
        if folder.exists() or name.startswith(("/", ".", "~")):
            raise StartupError(f"{name} is not a folder; name the folder that holds config.json, or a hub model")
        hub = HubModel.parse(f"{name}@{revision}" if revision else name)
        # Once any of a repository's weights are cached, all its folders stay at that commit.
        if (cached := replace(hub, subfolder="").cached()) and (not weights or any(cached.rglob("*.safetensors"))):
            hub = replace(hub, revision=cached.name)
        folder = hub.download(_SMALL_FILES)
        contents = cls(name, folder, hub := hub.pinned(folder))
        if not contents.files:
            raise StartupError(f"{hub.repository} has no folder {hub.subfolder} at {hub.revision}; check the name")
        vocabulary = [] if "tokenizer.json" in contents.files else ["vocab.txt"]
        contents.fetch([*vocabulary, *(f"{module}/{CONFIG}" for module in contents._module_folders())])
        return contents

    def fetch(self, files: list[str]) -> None:
        """Downloads those of the files that a hub model has."""
        if self.hub and (listed := [escape(file) for file in files if file in self.files]):
            self.hub.download(listed, deep=True)

    def _module_folders(self) -> list[str]:
        modules = self.read_json(MODULES) if MODULES in self.files else []
        if not (isinstance(modules, list) and all(isinstance(module, dict) for module in modules)):
            raise self.refusal(f"{MODULES} is not a list of modules")
        return [module["path"] for module in modules if module.get("path")]

    @cached_property
    def files(self) -> set[str]:
        """The names in its folder. For a hub model also the paths that are not downloaded."""
        present = {path.name for path in self.folder.glob("*")}
        return present | ((self.hub and self.hub.listing()) or set())

    def has(self, path: str) -> bool:
        return path in self.files or (self.folder / path).is_file()

    @property
    def title(self) -> str:
        """Its name in lower case, without an owner, a revision or parent folders, which say nothing of the model."""
        if self.hub:
            return f"{self.hub.repository.rpartition('/')[2]}/{self.hub.subfolder}".rstrip("/").lower()
        path = os.path.abspath(self.folder)
        in_cache = _SNAPSHOT.fullmatch(path)
        return (in_cache.expand(r"\1\2") if in_cache else os.path.basename(path)).lower()

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.read(CONFIG)

    def read(self, file: str) -> dict[str, Any]:
        """The object in one of its JSON files; empty if it has no such file."""
        fields = self.read_json(file) if file in self.files else {}
        if not isinstance(fields, dict):
            raise self.refusal(f"{file} is not a JSON object")
        return fields

    def read_json(self, file: str) -> Any:
        try:
            return json.loads((self.folder / file).read_bytes())
        except OSError as error:
            raise self.refusal(f"cannot read {file}: {error.strerror}") from None
        except ValueError as error:
            raise self.refusal(f"{file} is not a valid JSON file ({error})") from None

    def refusal(self, cause: str) -> StartupError:
        return StartupError(f"{self.name} cannot be loaded: {cause}")

    @cached_property
    def _weights_file(self) -> str:
        """The model's weights or their index, chosen as transformers chooses it. It may be missing."""
        stems = ["model"]
        if (gptq := self.read(GPTQ_CONFIG) or self.config.get("quantization_config")) and isinstance(gptq, dict):
            stems.insert(0, gptq.get("model_file_base_name") or "gptq_model-4bit-128g")
        names = [f"{stem}.safetensors{index}" for stem in stems for index in ("", ".index.json")]
        found = next((name for name in names if name in self.files), "model.safetensors")
        return str(self.config.get("transformers_weights") or found)

    @cached_property
    def weight_map(self) -> dict[str, str]:
        """The file of each tensor, if the weights have an index."""
        if not (self._weights_file.endswith(".index.json") and self._weights_file in self.files):
            return {}
        if not isinstance(places := self.read(self._weights_file).get("weight_map"), dict):
            raise self.refusal(f"{self._weights_file} has no weight_map")
        return places

    @cached_property
    def shards(self) -> list[str]:
        """The files of the model's weights. They may be missing."""
        return sorted(set(map(str, self.weight_map.values()))) or [self._weights_file]

    def need_config(self) -> None:
        if CONFIG not in self.files:
            inside = {path.relative_to(self.folder).as_posix() for path in self.folder.glob(f"*/{CONFIG}")} | self.files
            parts = sorted(path.removesuffix(f"/{CONFIG}") for path in inside if path.endswith(f"/{CONFIG}"))
            stem, at, revision = self.name.partition("@") if self.hub else (self.name, "", "")
            choices = " or ".join(f"{stem.rstrip('/')}/{part}{at}{revision}" for part in parts[:4])
            raise StartupError(f"{self.name} has no {CONFIG}; name {choices or 'the folder that holds the checkpoint'}")

    def need_weights(self, shards: list[str] | None = None) -> None:
        """Downloads the weights that are read, or these `shards`, with any head. Other copies of them are left."""
        for shard in shards or self.shards:
            if not self.has(shard):
                unlisted = self.hub and self.hub.listing() is None
                why = " from the hub cache; download it first" if unlisted else ", and only safetensors are read"
                raise self.refusal(f"{shard} is missing{why}")
        modules = [f"{module}/model.safetensors" for module in self._module_folders()] if self.hub else []
        self.fetch([*(shards or self.shards), READOUT_FILE, KEV_HEAD, CLEF_HEAD, *modules])


def locate(name: str, *, weights: bool = True) -> Path:
    """The folder `name`, or that of the hub model `name`, downloaded if it is not in the cache."""
    contents = Contents.of(name, weights=weights)
    if weights and contents.hub:
        contents.need_weights()
    return contents.folder
