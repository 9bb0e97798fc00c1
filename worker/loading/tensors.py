"""The tensors in a checkpoint's files, and the check that none that matters goes unread."""

import re
from collections.abc import Iterable
from functools import cached_property, lru_cache, partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from ...patches.int4 import Packed
from ...patches.linear import Weight, dense, shape_of
from ...patches.quantized import FP8
from .checkpoint import Checkpoint
from .layouts import Stored, decode, plain_name
from .lora import CLASSIFIER, EMBEDDING, Lora, path_of

LM_HEAD = "lm_head.weight"
_HOST = torch.device("cpu")
# Fixed scales for activations and the KV cache. The scheme decides how those are quantized.
_ACTIVATION_SCALES = (
    r"[._](input|output|activation)(_global)?_(scale|zero_point)$"
    r"|\.(q|k|v|kv|prob)_(scale|zero_point)$|_proj\.[kv]_bias$"
)
_SKIPPABLE = re.compile(
    # The towers for images and sound, what joins them to the text model, and layers that draft tokens.
    r"(^|[._])(visual|vision|audio|speech|image|video|multi_modal|mm_projector|connector|perceiver|mtp)[._]"
    # Buffers that older versions of transformers saved, and that are computed from the config.
    r"|rotary_emb\.\w+$|\.(attn|attention)\.(bias|masked_bias|causal_mask)$|position_ids$|\._extra_state$"
    # An encoder's pooler, which some classification heads do not use.
    r"|(^|\.)pooler\.dense\."
    rf"|{_ACTIVATION_SCALES}"
)
# A head, even if it is named after a tower.
_HEAD = re.compile(r"\w*(score|classifier)\.\w+")
# AutoGPTQ saves a bias for layers that have none, and compressed-tensors a zero point for symmetric weights.
_SKIPPABLE_IF_ZERO = (".bias", ".weight_zero_point")
# The heads that predict tokens, in decoders and in BERT's family. A readout takes their place.
_LM_HEADS = re.compile(
    r"(^|\.)lm_head\.|^(cls\.seq_relationship|(cls\.|lm_|mask_)predictions|vocab_(transform|layer_norm|projector))\."
    r"|^decoder\.(weight|bias)$"
)
_TRANSPOSED_EXPERTS = ("gpt_oss", "aria_text", "llama4_text")


def _is_skippable(key: str) -> bool:
    return bool(_SKIPPABLE.search(key) and not _HEAD.fullmatch(key))


class Tensors:
    """With `readout`, a readout takes the place of the LM head, which then need not be read."""

    def __init__(self, checkpoint: Checkpoint, readout: bool) -> None:
        assert checkpoint.parts
        contents, adapter, config = checkpoint.parts.base, checkpoint.parts.adapter, checkpoint.config
        self.quantization, self._readout = checkpoint.quantization, readout
        self.files: dict[str, Path] = {}
        for shard in contents.shards:
            self.files |= dict.fromkeys(keys_in(contents.folder / shard), contents.folder / shard)
        # From the name that the model gives a tensor to the key under which its values are stored.
        self.names = {plain_name(key): key for key in self.files}
        self.unread = set(self.files)
        self._open = lru_cache(1)(partial(safe_open, framework="pt"))
        self.lora = adapter and Lora(adapter, config.model_type in _TRANSPOSED_EXPERTS)
        # A classification head that an adapter brings, where the base has none.
        self._added = {
            path: tensor
            for path, tensor in (self.lora.whole.items() if self.lora else ())
            if CLASSIFIER.fullmatch(path) and path not in self.names
        }
        self.names |= {path: path for path in self._added}
        if self.lora and getattr(config, "tie_word_embeddings", False):
            self._untie(self.lora)

    def _untie(self, lora: Lora) -> None:
        """If the adapter changes a tied embedding or head, both are read from the one matrix and merged apart."""
        embedding = next((name for name in self.names if EMBEDDING.fullmatch(name) and not _is_skippable(name)), None)
        head = next((name for name in self.names if path_of(name) == LM_HEAD), LM_HEAD)
        if embedding and (lora.changes(embedding) or lora.changes(head)):
            lora.tie(embedding, head)
            self.names.setdefault(head, self.names[embedding])

    def text_model(self) -> tuple[str, str]:
        """The prefix of the text model's tensors, such as `model.language_model.`, and the name of its LM head."""
        if any(key.endswith("embed_tokens.qweight") for key in self.files):
            raise ValueError("its embedding is quantized, and only linear layers are read that way")
        names, norm = [name for name in self.names if not _is_skippable(name)], "layers.0.input_layernorm.weight"
        prefix = next((name.removesuffix(norm) for name in names if name.endswith(norm)), "")
        return prefix, min((name for name in names if f".{name}".endswith(f".{LM_HEAD}")), key=len, default=LM_HEAD)

    def read(self, key: str) -> Tensor:
        if key not in self.files:
            raise ValueError(f"{key} is missing")
        self.unread.discard(key)
        tensor = self._open(self.files[key]).get_tensor(key)
        # An open file keeps the pages that were read, but parsing its header again for each expert would take minutes.
        if ".experts." not in key:
            self._open.cache_clear()
        return tensor

    def weight(self, name: str, shape: tuple[int, ...], device: torch.device, expert: int | None = None) -> Weight:
        """A tensor of that shape, as its layout and its adapter make it; or of a stack, one `expert`'s slice."""
        key = self.names.get(name, name)
        values = self._added[key] if key in self._added else self.read(key)
        weight = self._decoded(name, values, device, expert)
        found = (*values.shape[: expert is not None], *shape_of(weight))
        if found != shape:
            raise ValueError(f"{name} has the shape {found}, where config.json means {shape}")
        return weight

    def _decoded(self, name: str, values: Tensor, device: torch.device, expert: int | None = None) -> Weight:
        def own(tensor: Tensor) -> Tensor:
            """A stack may have one scale for all its experts, and one record of its shape."""
            whole = expert is None or tensor.numel() == 1 or (tensor.dim() == 1 and not tensor.is_floating_point())
            return (tensor if whole else tensor[expert]).to(device)

        stored = Stored(name, own(values), self.quantization, self.files.__contains__, lambda key: own(self.read(key)))
        weight = decode(stored)
        return self.lora.merged(name, dense(weight), expert) if self.lora and self.lora.changes(name) else weight

    def packed(self, path: str, device: torch.device) -> Packed | None:
        """The weight that transformers' module calls `path`, if it is stored in 4-bit integers."""
        name = self._packed_names.get(path_of(path))
        weight = name and self._decoded(name, self.read(self.names[name]), device)
        return weight if isinstance(weight, Packed) else None

    @cached_property
    def _packed_names(self) -> dict[str, str]:
        return {path_of(name): name for name, key in self.names.items() if name != key}

    def state_dict(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """Every tensor, mapped from its file. Quantized and adapted weights become `dtype`, one at a time."""
        stored = {key: tensor for path in set(self.files.values()) for key, tensor in load_file(path).items()}
        stored |= self._added
        tensors = {name: stored[key] for name, key in self.names.items()}
        for name, values in tensors.items():
            is_weight = name.endswith((".weight", "_proj"))
            quantized = is_weight and (values.dtype == FP8 or not values.is_floating_point())
            if quantized or (self.lora and self.lora.changes(name)):
                is_stack = values.dim() > 2 and (quantized or ".experts." in path_of(name))
                experts = range(len(values)) if is_stack else [None]
                slices = [dense(self._decoded(name, values, _HOST, expert)).to(dtype) for expert in experts]
                tensors[name] = torch.stack(slices) if is_stack else slices[0].contiguous()
        self.account_for(key for key in self.unread if key.endswith("_zero_point"))
        used = self.files.keys() - self.unread
        # transformers renames tensors and merges experts' by patterns, which these would match too.
        extra = re.compile(f"{_ACTIVATION_SCALES}|_zero_point$")
        return {name: tensor for name, tensor in tensors.items() if name not in used and not extra.search(name)}

    def account_for(self, unused: Iterable[str]) -> None:
        """Raises unless the model gives the same answers without these tensors, and the adapter's unmerged ones."""
        if self.lora and (unmerged := sorted(path for path in self.lora.unused if not self._can_skip(path))):
            raise ValueError(
                f"the adapter {self.lora.name} changes {unmerged[0]}, which its base does not store; name the base "
                "that it was trained on, or merge it with peft's merge_and_unload()"
            )
        if needed := sorted(key for key in list(unused) if not self._can_skip(key)):
            others = f" and {len(needed) - 1} more" if len(needed) > 1 else ""
            raise ValueError(
                f"the architecture in config.json has no place for the tensor {needed[0]}{others}; "
                "check that config.json belongs to these weights, and that they are a plain language model's"
            )

    def _can_skip(self, key: str) -> bool:
        if _is_skippable(key) or (self._readout and _LM_HEADS.search(key)):
            return True
        return key.endswith(_SKIPPABLE_IF_ZERO) and key in self.files and not self.read(key).float().any()


def keys_in(path: Path) -> list[str]:
    if not path.is_file():
        raise ValueError(f"{path.name} is missing")
    try:
        with safe_open(path, "pt") as file:
            return list(file.keys())
    except SafetensorError as error:
        raise ValueError(f"{path.name} is damaged or cut short ({error})") from None
