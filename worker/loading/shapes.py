"""The shapes that `random:SHAPE` can take."""

from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from ...protocol.errors import StartupError


def _qwen3_5(layers: int, hidden: int, mlp: int, heads: int, kv_heads: int, value_heads: int) -> dict[str, Any]:
    return {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "linear_num_value_heads": value_heads,
        "max_position_embeddings": 262144,
    }


SHAPES: dict[str, dict[str, Any]] = {
    "qwen3.5-0.8b": _qwen3_5(24, 1024, 3584, 8, 2, 16),
    "qwen3.5-4b": _qwen3_5(32, 2560, 9216, 16, 4, 32),
    "qwen3.5-27b": _qwen3_5(64, 5120, 17408, 24, 4, 48),
    "qwen3.5-35b-a3b": {"model_type": "qwen3_5_moe_text", "max_position_embeddings": 262144},
    "qwen3-0.6b": {
        "model_type": "qwen3",
        "num_hidden_layers": 28,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
    },
    # all-MiniLM-L6-v2's layers, with the vocabulary of its multilingual sibling, which fits most tokenizers.
    "minilm-l6": {
        "model_type": "bert",
        "num_hidden_layers": 6,
        "hidden_size": 384,
        "intermediate_size": 1536,
        "num_attention_heads": 12,
        "vocab_size": 250037,
    },
    "gemma-4-31b": {
        "model_type": "gemma4_text",
        "num_hidden_layers": 60,
        "hidden_size": 5376,
        "intermediate_size": 21504,
        "num_attention_heads": 32,
        "num_key_value_heads": 16,
        "num_global_key_value_heads": 4,
        "global_head_dim": 512,
        "sliding_window": 1024,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
        "max_position_embeddings": 262144,
    },
    "gemma-4-26b-a4b": {
        "model_type": "gemma4_text",
        "num_hidden_layers": 30,
        "hidden_size": 2816,
        "intermediate_size": 2112,
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_global_key_value_heads": 2,
        "global_head_dim": 512,
        "sliding_window": 1024,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
        "max_position_embeddings": 262144,
    },
    "llama-3.1-8b": {
        "model_type": "llama",
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        "max_position_embeddings": 131072,
    },
}


def config_of(shape: str) -> PreTrainedConfig:
    if shape.lower() not in SHAPES:
        raise StartupError(f"there is no shape {shape!r}; use one of {', '.join(SHAPES)}")
    return AutoConfig.for_model(**SHAPES[shape.lower()])
