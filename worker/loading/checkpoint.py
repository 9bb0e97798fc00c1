"""A model's name, opened as far as its configuration. Its weights are not downloaded yet."""

import logging
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import transformers
from pydantic import TypeAdapter, ValidationError
from transformers import AutoConfig

from ...protocol.checkpoints.digests import sampled
from ...protocol.checkpoints.folder import ADAPTER_CONFIG, ADAPTER_FILE, KEV_HEAD, Contents, locate
from ...protocol.checkpoints.parts import Parts
from ...protocol.checkpoints.quantization import Quantization, quantization_of
from ...protocol.settings import RANDOM, SchemeName
from .lora import resize
from .shapes import config_of

T = TypeVar("T")
# transformers maps most architectures' names for the context length to the first. MPT has the second.
_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len")


@dataclass(frozen=True)
class Checkpoint:
    name: str
    # None for random weights.
    parts: Parts | None
    tokenizer_folder: Path
    # The text model's configuration, and the whole checkpoint's. They differ if the checkpoint is multimodal.
    config: Any
    whole_config: Any
    quantization: Quantization = field(default_factory=Quantization)

    @classmethod
    def open(cls, name: str, tokenizer: str | None = None, adapter: str | None = None) -> "Checkpoint":
        if name.startswith(RANDOM):
            assert tokenizer
            config = config_of(name.removeprefix(RANDOM))
            return cls(name, None, locate(tokenizer, weights=False), config, _with_tower(config))
        parts = Parts.of(name, adapter)
        contents = parts.base
        contents.need_config()
        quantization = quantization_of(contents)
        whole = AutoConfig.from_pretrained(contents.folder, trust_remote_code=False)
        # Asking transformers for a class imports its modelling code, which takes seconds. Our backend needs none of it.
        mapped = whole.architectures or () if contents.config.get("auto_map") else ()
        if own := [name for name in mapped if not hasattr(transformers, name)]:
            logging.warning(
                "%s was saved by its own code (%s), which is never run; it runs as transformers' %s, and its answers "
                "are wrong if that code differs", name, own[0], whole.model_type,
            )  # fmt: skip
        text = whole.get_text_config()
        # A multimodal checkpoint may state this on the whole model alone.
        if getattr(whole, "tie_word_embeddings", False):
            text.tie_word_embeddings = True  # pyright: ignore[reportAttributeAccessIssue]
        if parts.adapter:
            resize(whole, parts.adapter)
        # A fine-tune may have changed the chat template. Kev's authors use the base's tokenizer in any case.
        tuned = None if parts.holder(KEV_HEAD) else parts.holder("tokenizer.json")
        return cls(name, parts, (tuned or contents).folder, text, whole, quantization)

    @property
    def contents(self) -> Contents | None:
        """The base's files."""
        return self.parts and self.parts.base

    @property
    def folder(self) -> Path | None:
        return self.contents and self.contents.folder

    @property
    def scheme(self) -> SchemeName | None:
        """The checkpoint's own default scheme, which goes before the device's."""
        # Experts cannot stay in 4 bits if each takes its inputs in an order of its own.
        return None if self.quantization.ordered and self.has_experts else self.quantization.scheme

    @property
    def has_experts(self) -> bool:
        counted = any(getattr(self.config, key, None) for key in ("num_experts", "num_local_experts"))
        return counted and getattr(self.config, "enable_moe_block", True)

    @property
    def context(self) -> int | None:
        """The most tokens that the model takes, if it has a limit. Some configs say -1 for none."""
        limits = (getattr(config, key, None) for config in (self.config, self.whole_config) for key in _CONTEXT_KEYS)
        stated = next((limit for limit in limits if limit and limit > 0), None)
        # Qwen's model cards turn YaRN on and leave max_position_embeddings as it was.
        rope = getattr(self.config, "rope_parameters", None) or {}
        rope = rope.get("full_attention") or rope
        if stated and rope.get("rope_type") == "yarn" and rope.get("factor"):
            return max(stated, int(rope["original_max_position_embeddings"] * rope["factor"]))
        return stated

    @cached_property
    def end_tokens(self) -> set[int]:
        """The tokens at which transformers would stop generating."""
        files = [self.contents.read("generation_config.json"), self.contents.config] if self.contents else []
        stated = [*(file.get("eos_token_id") for file in files), getattr(self.config, "eos_token_id", None)]
        ends = next((ends for ends in stated if ends is not None), [])
        return set(ends) if isinstance(ends, list) else {ends}

    def has(self, file: str) -> bool:
        return bool(self.parts and self.parts.holder(file))

    def path(self, file: str) -> Path:
        """One of the adapter's files, or else of the base's."""
        if not (holder := self.parts and self.parts.holder(file)):
            raise ValueError(f"{file} is missing")
        return holder.folder / file

    def read(self, file: str, schema: TypeAdapter[T]) -> T:
        return read_json(self.path(file), schema)

    def digests(self) -> dict[str, str]:
        """Of the weights that the fingerprint of its name may not cover."""
        files = {"head": [self.path(KEV_HEAD)] if self.has(KEV_HEAD) else []}
        if self.parts and (adapter := self.parts.adapter):
            files["adapter"] = [adapter.folder / ADAPTER_CONFIG, adapter.folder / ADAPTER_FILE]
            files["base"] = [self.parts.base.folder / shard for shard in self.parts.base.shards]
        return {name: digest for name, paths in files.items() if (digest := sampled(paths))}


def _with_tower(text: Any) -> Any:
    """The whole config of random weights. A Qwen3.5 gets transformers' default tower, which is made only if needed."""
    if not text.model_type.startswith("qwen3_5"):
        return text
    parts = {"text_config": text, "vision_config": {"out_hidden_size": text.hidden_size}}
    return AutoConfig.for_model(text.model_type.removesuffix("_text"), **parts)


def read_json(path: Path, schema: TypeAdapter[T]) -> T:
    try:
        return schema.validate_json(path.read_text(encoding="utf-8-sig"))
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(": ".join([path.name, *map(str, first["loc"]), first["msg"]])) from None
