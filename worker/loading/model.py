"""The table of our architectures, and the choice between them and the stock backend."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ...protocol.checkpoints.folder import READOUT_FILE
from ...protocol.checkpoints.quantization import Gptq
from ...protocol.errors import StartupError
from ..models import qwen3_5
from ..models.architectures import ARCHITECTURES, unimplemented
from ..models.base import Model, Unsupported
from ..models.decoder import Decoder
from ..models.padded import Padded
from ..models.readout import Readout
from ..models.stock import Stock
from . import mtp
from .checkpoint import Checkpoint
from .readouts import READOUTS, Own, ReadoutName, load_pooled, pooled_modules
from .schemes import Scheme
from .sources import Random, Safetensors
from .stock import load_module
from .tensors import Tensors
from .weights import Weights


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
    if not (stock or runs_padded(checkpoint, readout)):
        try:
            return build(checkpoint, scheme, device, head)
        except Unsupported as option:
            logging.warning("%s uses %s, so it runs on the slower stock backend", checkpoint.name, option)
    if isinstance(checkpoint.quantization, Gptq):
        advice = "run its unquantized checkpoint with --scheme int4"
        if not stock and not scheme.experts and is_ours(checkpoint):
            advice += " or, if it has experts, name --scheme fp8, int8-block or bf16"
        raise StartupError(f"{checkpoint.name} is stored in GPTQ, which the stock backend does not read; {advice}")
    if runs_padded(checkpoint, readout, stock=True):
        pooled = load_pooled(checkpoint, device) if readout == "pooled" else None
        module = load_module(checkpoint, scheme, device, "bare" if pooled else "classifier")
        return Padded(module, pooled, device, scheme.activations)
    own = head and head(_refuse_stock)
    return Stock(load_module(checkpoint, scheme, device, "bare" if own else "lm"), own, device, scheme.activations)


def is_ours(checkpoint: Checkpoint) -> bool:
    return not unimplemented(checkpoint.config)


def runs_padded(checkpoint: Checkpoint, readout: ReadoutName | None, stock: bool = False) -> bool:
    """Whether it is a classifier or has a pooling, and runs through transformers. Ours pools only by the last token."""
    if readout == "pooled" and pooled_modules(checkpoint)[1].pooling_mode != ["lasttoken"]:
        return True
    return readout in ("score", "pooled") and (stock or not is_ours(checkpoint))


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
    if option := unimplemented(config):
        raise Unsupported(option)
    if isinstance(checkpoint.quantization, Gptq) and scheme.name == "int4":
        # The modules that the checkpoint's author left unquantized are those that suffer most from quantization.
        scheme = replace(scheme, linear=partial(scheme.linear, quantizes=False))
    source = Safetensors(Tensors(checkpoint, bool(readout)), device) if checkpoint.parts else Random(device)
    weights = Weights(source, scheme, device, readout)
    if drafts:
        model = qwen3_5.build(config, weights, mtp.weights_of(checkpoint.name, config, weights))
    else:
        model = ARCHITECTURES[config.model_type].build(config, weights)
    source.finish()
    return model
