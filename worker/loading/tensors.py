"""The tensors in a checkpoint's files, and the check that none that matters goes unread."""

import re
from collections.abc import Iterable
from functools import lru_cache, partial
from pathlib import Path
from typing import TypeVar

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from ...patches.linear import StoredFp8, Weight, dense
from ...patches.quantized import FP8
from ...protocol.checkpoints.quantization import Fp8, Gptq
from .checkpoint import Checkpoint
from .fp8 import SCALE_SUFFIXES, with_scales
from .lora import Lora

W = TypeVar("W", bound=Weight)

_SKIPPABLE = re.compile(
    # The towers for images and sound, what joins them to the text model, and layers that draft tokens.
    r"(^|[._])(visual|vision|audio|speech|image|video|multi_modal|mm_projector|connector|perceiver|mtp)[._]"
    # Buffers that older versions of transformers saved, and that are computed from the config.
    r"|rotary_emb\.\w+$|\.(attn|attention)\.(bias|masked_bias|causal_mask)$|position_ids$|\._extra_state$"
    # An encoder's pooler, which some classification heads do not use.
    r"|(^|\.)pooler\.dense\."
    # Fixed scales for activations and the KV cache. The scheme decides how those are quantized.
    r"|\.(input|output|activation|q|k|v|kv|prob)_(scale|zero_point)$"
)
# A head, even if it is named after a tower.
_HEAD = re.compile(r"\w*(score|classifier)\.\w+")
# AutoGPTQ saves a bias for layers that have none, and compressed-tensors a zero point for symmetric weights.
_SKIPPABLE_IF_ZERO = (".bias", ".weight_zero_point")
_TIED = ("embed_tokens.weight", "wte.weight", "lm_head.weight")


def is_skippable(key: str) -> bool:
    return bool(_SKIPPABLE.search(key) and not _HEAD.fullmatch(key))


def refuse_integers(key: str, tensor: Tensor) -> None:
    """Quantized codes must never be converted as though they were the weights."""
    if key.endswith(".weight") and not tensor.is_floating_point():
        raise ValueError(f"{key} is stored in {tensor.dtype}; use an unquantized, FP8 or GPTQ checkpoint")


class Tensors:
    """With `readout`, a readout takes the place of the LM head, which then need not be read."""

    def __init__(self, checkpoint: Checkpoint, readout: bool) -> None:
        assert checkpoint.parts
        contents, adapter = checkpoint.parts.base, checkpoint.parts.adapter
        self.quantization, self._readout = checkpoint.quantization, readout
        self.lora = adapter and Lora(adapter)
        if self.lora and isinstance(self.quantization, Gptq):
            raise ValueError("an adapter cannot be merged into GPTQ weights; name its unquantized base")
        self.files: dict[str, Path] = {}
        for shard in contents.shards:
            self.files |= dict.fromkeys(_keys(contents.folder / shard), contents.folder / shard)
        self.unread = set(self.files)
        self._open = lru_cache(1)(partial(safe_open, framework="pt"))
        # transformers unties the two, or changes both, depending on how the adapter is loaded.
        tied = getattr(checkpoint.config, "tie_word_embeddings", False) and not readout
        if self.lora and tied and any(map(self.lora.changes, _TIED)):
            raise ValueError(
                f"the adapter {self.lora.name} changes an embedding or an LM head that are tied; "
                "merge it with peft's merge_and_unload(), and name the merged folder"
            )

    def read(self, key: str) -> Tensor:
        if key not in self.files:
            raise ValueError(f"{key} is missing")
        self.unread.discard(key)
        tensor = self._open(self.files[key]).get_tensor(key)
        # An open file keeps the pages that were read, but parsing its header again for each expert would take minutes.
        if ".experts." not in key:
            self._open.cache_clear()
        return tensor

    def weight(self, key: str, shape: tuple[int, ...], device: torch.device, expert: int | None = None) -> Weight:
        """A tensor of that shape, with its FP8 scales and its adapter's change; or of a stack, one `expert`'s slice."""
        tensor = self.read(key)
        if tensor.shape != shape:
            raise ValueError(f"{key} has the shape {tuple(tensor.shape)}, where config.json means {shape}")
        refuse_integers(key, tensor)
        tensor = (tensor if expert is None else tensor[expert]).to(device)
        return self.adapted(key, self.scaled(key, tensor, expert) if tensor.dtype == FP8 else tensor)

    def scaled(self, key: str, values: Tensor, expert: int | None = None) -> StoredFp8:
        """An FP8 weight with its scales. With `expert`, `values` is that one's slice of a stack of experts."""
        scales = self.read(next((key + end for end in SCALE_SUFFIXES if key + end in self.files), f"{key}_scale"))
        stored = self.quantization if isinstance(self.quantization, Fp8) else Fp8()
        return with_scales(key, values, (scales if expert is None else scales[expert]).to(values.device), stored)

    def adapted(self, key: str, weight: W) -> W | Tensor:
        return self.lora.merged(key, dense(weight)) if self.lora and self.lora.changes(key) else weight

    def account_for_adapter(self) -> None:
        if self.lora:
            self.lora.refuse_unused(path for path in self.lora.unused if not self._can_skip(path))

    def state_dict(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """Every tensor, mapped from its file. FP8 weights are dequantized to `dtype`, and their scales left out."""
        tensors = {key: tensor for path in set(self.files.values()) for key, tensor in load_file(path).items()}
        for key, values in tensors.items():
            refuse_integers(key, values)
            if values.dtype == FP8 and values.dim() == 3:
                experts = [dense(self.scaled(key, each, number)).to(dtype) for number, each in enumerate(values)]
                tensors[key] = torch.stack(experts)
            elif values.dtype == FP8 and not key.endswith("_zero_point"):
                tensors[key] = dense(self.scaled(key, values)).to(dtype).contiguous()
        for key in filter(self.lora.changes, tensors) if self.lora else ():
            tensors[key] = self.adapted(key, tensors[key]).to(dtype)
        self.account_for_adapter()
        # transformers renames tensors and merges experts' by patterns, which zero points would match too.
        self.account_for(key for key in tensors if key.endswith("_zero_point"))
        return {key: tensor for key, tensor in tensors.items() if key in self.unread and "_zero_point" not in key}

    def account_for(self, unused: Iterable[str]) -> None:
        """Raises unless the model gives the same answers without these tensors."""
        needed = sorted(key for key in list(unused) if not self._can_skip(key))
        if needed:
            others = f" and {len(needed) - 1} more" if len(needed) > 1 else ""
            raise ValueError(
                f"the architecture in config.json has no place for the tensor {needed[0]}{others}; "
                "check that config.json belongs to these weights, and that they are a plain language model's"
            )

    def _can_skip(self, key: str) -> bool:
        if is_skippable(key) or (self._readout and "lm_head" in key.split(".")):
            return True
        return key.endswith(_SKIPPABLE_IF_ZERO) and key in self.files and not self.read(key).float().any()


def _keys(path: Path) -> list[str]:
    if not path.is_file():
        raise ValueError(f"{path.name} is missing")
    try:
        with safe_open(path, "pt") as file:
            return list(file.keys())
    except SafetensorError as error:
        raise ValueError(f"{path.name} is damaged or cut short ({error})") from None
