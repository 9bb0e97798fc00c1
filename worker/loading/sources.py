"""Where our architectures get their tensors: a checkpoint, or a random generator."""

from typing import Protocol

import torch
from torch import Tensor

from ...patches.linear import Weight
from ...protocol.checkpoints.quantization import Gptq
from .gptq import repack
from .tensors import Tensors, is_skippable

LM_HEAD, EMBEDDING, SCORE = "lm_head.weight", "embed_tokens.weight", "score.weight"
_FIRST_NORM = "layers.0.input_layernorm.weight"


class Source(Protocol):
    def get(self, name: str, shape: tuple[int, ...], expert: int | None = None) -> Weight:
        """The tensor that a bare text model calls `name`, on the device; or of a stack, the slice of one `expert`."""
        ...

    def stores(self, name: str) -> bool: ...

    def finish(self) -> None:
        """Raises if a tensor that could change an answer was never asked for."""
        ...


class Safetensors:
    """A checkpoint's text model, read one tensor at a time, straight to the device."""

    def __init__(self, tensors: Tensors, device: torch.device) -> None:
        self.tensors, self.device = tensors, device
        keys = [key for key in tensors.files if not is_skippable(key)]
        if any(key.endswith("embed_tokens.qweight") for key in keys):
            raise ValueError("its embedding is quantized, and only linear layers are read that way")
        # The text model may be under `model.`, `model.language_model.`, `language_model.model.` or nothing.
        self.prefix = next((key.removesuffix(_FIRST_NORM) for key in keys if key.endswith(_FIRST_NORM)), "")
        heads = [key.rpartition("lm_head.")[0] for key in keys if key.split(".")[-2:-1] == ["lm_head"]]
        self.head_prefix = min(heads, key=len, default="")

    def _key(self, name: str) -> str:
        return {LM_HEAD: self.head_prefix, SCORE: ""}.get(name, self.prefix) + name

    def stores(self, name: str) -> bool:
        return self._key(name) in self.tensors.files or self._is_packed(self._key(name))

    def _is_packed(self, key: str) -> bool:
        return f"{key.removesuffix('.weight')}.qweight" in self.tensors.files

    def get(self, name: str, shape: tuple[int, ...], expert: int | None = None) -> Weight:
        key, stored = self._key(name), self.tensors.quantization
        if isinstance(stored, Gptq) and self._is_packed(key):
            module = key.removesuffix(".weight")
            return repack(module, shape, stored, self._read, indexed=f"{module}.g_idx" in self.tensors.files)
        return self.tensors.weight(key, shape, self.device, expert)

    def _read(self, key: str) -> Tensor:
        return self.tensors.read(key).to(self.device)

    def finish(self) -> None:
        self.tensors.account_for(self.tensors.unread)
        self.tensors.account_for_adapter()


class Random:
    """Seeded weights, scaled so that activations keep the sizes they have in a trained model."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.generator = None if device.type == "meta" else torch.Generator(device).manual_seed(0)

    def stores(self, name: str) -> bool:
        return False

    def finish(self) -> None:
        pass

    def get(self, name: str, shape: tuple[int, ...], expert: int | None = None) -> Tensor:
        assert expert is None  # It stores no stacks.
        tensor = torch.empty(shape, dtype=torch.bfloat16, device=self.device)
        if not self.generator:
            # The one tensor whose value is read while a model is built.
            return torch.ones(shape) if name.endswith("layer_scalar") else tensor
        if len(shape) > 1:
            return tensor.normal_(0, shape[-1] ** -0.5, generator=self.generator)
        # Gemma does not scale its attention scores, and its trained norms make up for that.
        middle = 0.12 if name.endswith("k_norm.weight") else -2.0 if name.endswith("A_log") else 1.0
        return tensor.normal_(middle, 0.02, generator=self.generator)
