"""Finds a checkpoint's multi-token-prediction layer, for `--drafter mtp`."""

import copy
from dataclasses import replace
from typing import Any

from ...protocol.errors import StartupError
from .sources import Safetensors
from .weights import Weights

_MODEL_TYPES = ("qwen3_5_text", "qwen3_5_moe_text")
_FIRST_NORM = "mtp.pre_fc_norm_hidden.weight"


def refusal(name: str, cause: str, schemes: bool = False) -> StartupError:
    other = "name --scheme fp8, int8-block, int4 or bf16 if it has experts, or " * schemes
    return StartupError(f"--drafter mtp: {name} {cause}; {other}name a small model as the drafter, or none")


def weights_of(name: str, config: Any, weights: Weights) -> Weights:
    """The tensors under `mtp.`, which is beside the text model and not in it."""
    if config.model_type not in _MODEL_TYPES:
        raise refusal(name, f"is a {config.model_type}, and only Qwen3.5's multi-token-prediction layer is read")
    if weights.readout:
        raise refusal(name, "has a readout of labels and no LM head, so it cannot generate")
    source = copy.copy(weights.source)
    if isinstance(source, Safetensors):
        if not (key := next((key for key in source.tensors.files if key.endswith(_FIRST_NORM)), None)):
            raise refusal(name, "has no multi-token-prediction layer (`mtp.*`, which transformers does not save)")
        source.prefix = key.removesuffix(_FIRST_NORM)
    if (count := getattr(config, "mtp_num_hidden_layers", 1)) > 1:
        raise refusal(name, f"has {count} multi-token-prediction layers, and only a single one is read")
    if getattr(config, "mtp_use_dedicated_embeddings", False):
        raise refusal(name, "has separate embeddings for multi-token prediction, which are not read")
    return replace(weights, source=source) / "mtp"
