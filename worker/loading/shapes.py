"""`random:SHAPE`: the shapes that it can take, and their random weights."""

from collections.abc import Collection
from typing import Any

import torch
from transformers import AutoConfig, PreTrainedConfig

from ...protocol.errors import StartupError

_SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
_LONG = {"max_position_embeddings": 262144}
_GEMMA4 = _LONG | {"sliding_window": 1024, "attention_k_eq_v": True, "hidden_size_per_layer_input": 0}
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}


def _shape(model_type: str, *sizes: int, **settings: Any) -> dict[str, Any]:
    """`sizes` are the first of `_SIZES`. What is not given has transformers' default."""
    return {"model_type": model_type, **dict(zip(_SIZES, sizes, strict=False)), **settings}


SHAPES: dict[str, dict[str, Any]] = {
    "qwen3.5-0.8b": _shape("qwen3_5_text", 24, 1024, 3584, 8, 2, linear_num_value_heads=16, **_LONG),
    "qwen3.5-4b": _shape("qwen3_5_text", 32, 2560, 9216, 16, 4, linear_num_value_heads=32, **_LONG),
    "qwen3.5-27b": _shape("qwen3_5_text", 64, 5120, 17408, 24, 4, linear_num_value_heads=48, **_LONG),
    "qwen3.5-35b-a3b": _shape("qwen3_5_moe_text", **_LONG),
    "qwen3-0.6b": _shape("qwen3", 28, 1024, 3072, 16, 8, head_dim=128),
    # all-MiniLM-L6-v2's layers, with the vocabulary of its multilingual sibling, which fits most tokenizers.
    "minilm-l6": _shape("bert", 6, 384, 1536, 12, vocab_size=250037),
    "gemma-4-31b": _shape("gemma4_text", 60, 5376, 21504, 32, 16, num_global_key_value_heads=4, **_GEMMA4),
    "gemma-4-26b-a4b": _shape(
        "gemma4_text", 30, 2816, 2112, 16, 8, num_global_key_value_heads=2, **_GEMMA4, **_GEMMA4_EXPERTS
    ),
    "llama-3.1-8b": _shape("llama", 32, 4096, 14336, 32, 8, vocab_size=128256, max_position_embeddings=131072),
}


def config_of(shape: str) -> PreTrainedConfig:
    if shape.lower() not in SHAPES:
        raise StartupError(f"there is no shape {shape!r}; use one of {', '.join(SHAPES)}")
    return AutoConfig.for_model(**SHAPES[shape.lower()])


class Random:
    """Stands in for `Tensors`, with seeded weights that keep activations at the sizes they have in a trained model."""

    names: Collection[str] = ()
    _generator: torch.Generator | None = None

    def weight(self, name: str, shape: tuple[int, ...], device: torch.device, expert: int | None = None) -> Any:
        tensor = torch.empty(shape, dtype=torch.bfloat16, device=device)
        if tensor.is_meta:
            # The one tensor whose value is read while a model is built.
            return torch.ones(shape) if name.endswith("layer_scalar") else tensor
        self._generator = self._generator or torch.Generator(device).manual_seed(0)
        if len(shape) > 1:
            return tensor.normal_(0, shape[-1] ** -0.5, generator=self._generator)
        # Gemma does not scale its attention scores, and its trained norms make up for that.
        middle = 0.12 if name.endswith("k_norm.weight") else -2.0 if name.endswith("A_log") else 1.0
        return tensor.normal_(middle, 0.02, generator=self._generator)
