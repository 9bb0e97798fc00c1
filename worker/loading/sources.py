"""Where our architectures get their tensors: a checkpoint, or a random generator."""

from typing import Any, Protocol

import torch

from ...patches import int4
from ...patches.linear import Weight
from ...protocol.checkpoints.folder import Contents
from .layouts import plain_name
from .lora import path_of
from .tensors import LM_HEAD, Tensors, is_skippable, keys_in

EMBEDDING, SCORE = "embed_tokens.weight", "score.weight"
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
        if any(key.endswith("embed_tokens.qweight") for key in tensors.files):
            raise ValueError("its embedding is quantized, and only linear layers are read that way")
        keys = [key for key in tensors.names if not is_skippable(key)]
        # The text model may be under `model.`, `model.language_model.`, `language_model.model.` or nothing.
        self.prefix = next((key.removesuffix(_FIRST_NORM) for key in keys if key.endswith(_FIRST_NORM)), "")
        heads = [key.rpartition("lm_head.")[0] for key in keys if key.split(".")[-2:-1] == ["lm_head"]]
        self.head_prefix = min(heads, key=len, default="")

    def _key(self, name: str) -> str:
        return {LM_HEAD: self.head_prefix, SCORE: ""}.get(name, self.prefix) + name

    def stores(self, name: str) -> bool:
        return self._key(name) in self.tensors.names

    def get(self, name: str, shape: tuple[int, ...], expert: int | None = None) -> Weight:
        return self.tensors.weight(self._key(name), shape, self.device, expert)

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

    def get(self, name: str, shape: tuple[int, ...], expert: int | None = None) -> Any:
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


class Int4Outline(Random):
    """A checkpoint of 4-bit integers as it would load, without storage: the modules that it leaves out are not packed.

    If its weights are one file that is not downloaded, nothing lists them, and every projection counts as packed.
    """

    def __init__(self, contents: Contents, group: int) -> None:
        super().__init__(torch.device("meta"))
        self._groups = int4.BLOCK // group
        files = [path for shard in contents.shards if (path := contents.folder / shard).is_file()]
        keys = [*contents.weight_map] or [key for path in files for key in keys_in(path)]
        self._packed = {path_of(plain_name(key)) for key in keys if plain_name(key) != key}

    def get(self, name: str, shape: tuple[int, ...], expert: int | None = None) -> Weight:
        if not (name in self._packed if self._packed else "_proj" in name and len(shape) == 2):
            return super().get(name, shape)
        size = -(-shape[1] // int4.BLOCK), shape[0]
        codes = torch.empty(*size, 64, dtype=torch.uint8, device=self.device)
        return int4.Packed(codes, codes.new_empty(*size, self._groups, dtype=torch.int32), shape[1])
