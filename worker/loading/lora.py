"""A LoRA adapter, merged into each of the base's tensors as that is read, in fp32 and before quantizing."""

import math
import re
from collections.abc import Iterable

import torch
from safetensors.torch import load_file
from torch import Tensor

from ...protocol.checkpoints.folder import ADAPTER_CONFIG, ADAPTER_FILE, Contents

# What stands before a module's own path. It depends on the class that the model was loaded with.
_WRAPPERS = re.compile(r"^((base_model|model|language_model|transformer)\.)*")
_PART = re.compile(r"(.*)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(\.weight)?")


def _path(key: str) -> str:
    return _WRAPPERS.sub("", key).replace(".base_layer.", ".")


class Lora:
    def __init__(self, adapter: Contents) -> None:
        self.name, self._config = adapter.name, adapter.read(ADAPTER_CONFIG)
        # By the path of the base's tensor: its module's name in the adapter, and the factors of its update.
        self._updates: dict[str, tuple[str, dict[str, Tensor]]] = {}
        # Tensors that were trained whole, such as biases and `modules_to_save`.
        self._whole: dict[str, Tensor] = {}
        for key, tensor in load_file(adapter.folder / ADAPTER_FILE).items():
            if found := _PART.fullmatch(key):
                module = found[1].removeprefix("base_model.model.")
                self._updates.setdefault(f"{_path(module)}.weight", (module, {}))[1][found[2]] = tensor
            else:
                self._whole[_path(key)] = tensor
        self.unused = {*self._updates, *self._whole}
        if not self.unused:
            raise ValueError(f"the adapter {self.name} holds no tensors")

    def changes(self, key: str) -> bool:
        return _path(key) in self._updates or _path(key) in self._whole

    def merged(self, key: str, base: Tensor) -> Tensor:
        """The base's tensor `key` with the adapter's change, in fp32."""
        self.unused.discard(path := _path(key))
        weight = self._whole.get(path, base).to(base.device, torch.float32)
        self._check_shape(key, weight, base)
        if path not in self._updates:
            return weight
        module, stored = self._updates[path]
        parts = {name.removeprefix("embedding_"): x.to(base.device, torch.float32) for name, x in stored.items()}
        if parts.keys() != {"A", "B", *(["magnitude_vector"] if self._config.get("use_dora") else [])}:
            raise ValueError(f"the adapter {self.name} has only {', '.join(stored)} for {module}")
        # Embeddings and GPT-2's linear layers are stored as `[inputs, outputs]`.
        transposed = "embedding_A" in stored or (self._config.get("fan_in_fan_out") and "lm_head" not in path)
        weight, update = weight.T if transposed else weight, parts["B"].flatten(1) @ parts["A"].flatten(1)
        self._check_shape(key, update, weight.flatten(1))
        weight = update.mul_(self._scale(module, len(parts["A"]))).add_(weight.flatten(1))
        if "magnitude_vector" in parts:
            weight *= (parts["magnitude_vector"].flatten() / weight.norm(dim=1))[:, None]
        return (weight.T if transposed else weight).reshape(base.shape).contiguous()

    def _scale(self, module: str, rank: int) -> float:
        patterns = self._config.get("alpha_pattern") or {}
        own = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
        alpha = next(own, self._config.get("lora_alpha", 8))
        return alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)

    def _check_shape(self, key: str, ours: Tensor, base: Tensor) -> None:
        if ours.shape != base.shape:
            raise ValueError(
                f"the adapter {self.name} gives {key} the shape {tuple(ours.shape)}, where its base has "
                f"{tuple(base.shape)}; name the base that it was trained on or, if it has a new head, merge it "
                "with peft's merge_and_unload()"
            )

    def refuse_unused(self, paths: Iterable[str]) -> None:
        if unused := sorted(paths):
            raise ValueError(
                f"the adapter {self.name} changes {unused[0]}, which its base does not store; name the base that it "
                "was trained on, or merge it with peft's merge_and_unload()"
            )
