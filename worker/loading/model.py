"""The table of our architectures, and the choice between them and the stock backend."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...protocol.checkpoints.folder import READOUT_FILE
from ...protocol.checkpoints.quantization import Gptq
from ...protocol.errors import StartupError
from ..models import gemma4, granite_moe, llama, qwen3_5, qwen3_moe
from ..models.base import Model, Unsupported
from ..models.decoder import Decoder
from ..models.padded import Padded
from ..models.readout import Readout
from ..models.stock import Stock
from . import mtp
from .checkpoint import Checkpoint
from .readouts import READOUTS, Own, ReadoutName
from .schemes import Scheme
from .sources import Random, Safetensors
from .stock import load_module
from .tensors import Tensors
from .weights import Weights

# By the `model_type` of the text model.
ARCHITECTURES: dict[str, Callable[[Any, Weights], Decoder]] = {
    "llama": llama.build,
    "qwen2": llama.build,
    "qwen3": llama.build,
    "qwen3_moe": qwen3_moe.build,
    "granitemoe": granite_moe.build,
    "qwen3_5_text": qwen3_5.build,
    "qwen3_5_moe_text": qwen3_5.build,
    "gemma4_text": gemma4.build,
    "gemma4_unified_text": gemma4.build,
}


def load(
    checkpoint: Checkpoint,
    scheme: Scheme,
    device: torch.device,
    *,
    readout: ReadoutName | None,
    stock: bool,
    drafts: bool = False,
) -> Model:
    """A `readout` takes the place of the LM head. `stock` forces the stock backend. `drafts` loads the MTP layer."""
    if checkpoint.has(READOUT_FILE) and readout != "codes":
        raise ValueError(f"it has {READOUT_FILE}, so it needs the d3 format, or pplx")
    if checkpoint.parts:
        checkpoint.parts.need_weights()
    head = readout and partial(READOUTS[readout], checkpoint, device)
    if drafts:
        try:
            return build(checkpoint, scheme, device, head, drafts)
        except Unsupported as option:
            cause = f"uses {option}, so it runs on the stock backend"
            raise mtp.refusal(checkpoint.name, cause, schemes=not scheme.experts) from None
    if not (stock or (readout == "score" and not is_ours(checkpoint))):
        try:
            return build(checkpoint, scheme, device, head)
        except Unsupported as option:
            logging.warning("%s uses %s, so it runs on the slower stock backend", checkpoint.name, option)
    if isinstance(checkpoint.quantization, Gptq):
        advice = "run its unquantized checkpoint with --scheme int4"
        if not stock and not scheme.experts and is_ours(checkpoint):
            advice += " or, if it has experts, name --scheme fp8, int8-block or bf16"
        raise StartupError(f"{checkpoint.name} is stored in GPTQ, which the stock backend does not read; {advice}")
    if readout == "score":
        return Padded(load_module(checkpoint, scheme, device, "classifier"), device, scheme.activations)
    own = head and head(_refuse_stock)
    return Stock(load_module(checkpoint, scheme, device, "bare" if own else "lm"), own, device, scheme.activations)


def is_ours(checkpoint: Checkpoint) -> bool:
    return checkpoint.config.model_type in ARCHITECTURES and getattr(checkpoint.config, "is_causal", True)


def _refuse_stock(name: str, shape: tuple[int, ...]) -> Tensor:
    raise ValueError("its head does not run on the stock backend")


def build(
    checkpoint: Checkpoint,
    scheme: Scheme,
    device: torch.device,
    readout: Callable[[Own], Readout] | None,
    drafts: bool = False,
) -> Decoder:
    config = checkpoint.config
    if not is_ours(checkpoint):
        known = config.model_type in ARCHITECTURES
        raise Unsupported("is_causal false" if known else f"the architecture {config.model_type}")
    if isinstance(checkpoint.quantization, Gptq) and scheme.name == "int4":
        # The modules that the checkpoint's author left unquantized are those that suffer most from quantization.
        scheme = replace(scheme, linear=partial(scheme.linear, quantizes=False))
    source = Safetensors(Tensors(checkpoint, bool(readout)), device) if checkpoint.parts else Random(device)
    weights = Weights(source, scheme, device, readout)
    if drafts:
        model = qwen3_5.build(config, weights, mtp.weights_of(checkpoint.name, config, weights))
    else:
        model = ARCHITECTURES[config.model_type](config, weights)
    source.finish()
    return model
