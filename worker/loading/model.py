"""Builds a checkpoint's model: on our backend if that implements it, and else on the stock backend."""

import copy
import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...protocol.checkpoints.folder import READOUT_FILE
from ...protocol.errors import StartupError
from ..models import qwen3_5
from ..models.architectures import ARCHITECTURES, unimplemented
from ..models.base import Model, Unsupported
from ..models.decoder import Decoder
from ..models.padded import Padded
from ..models.readout import Readout
from ..models.stock import Stock
from .checkpoint import Checkpoint
from .readouts import READOUTS, Own, ReadoutName, load_pooled, pooled_modules
from .schemes import Scheme
from .sources import Random, Safetensors, Source
from .stock import load_module
from .tensors import Tensors
from .weights import Weights

_MTP_FIRST_NORM = "mtp.pre_fc_norm_hidden.weight"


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
            raise _mtp_refusal(checkpoint.name, cause, schemes=not scheme.experts) from None
    if not (stock or runs_padded(checkpoint, readout)):
        try:
            return build(checkpoint, scheme, device, head)
        except Unsupported as option:
            logging.warning("%s uses %s, so it runs on the slower stock backend", checkpoint.name, option)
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
    source: Source | None = None,
) -> Decoder:
    """On our backend. A `source` takes the place of the checkpoint's own tensors."""
    config = checkpoint.config
    if option := unimplemented(config):
        raise Unsupported(option)
    if not source:
        source = Safetensors(Tensors(checkpoint, bool(readout)), device) if checkpoint.parts else Random(device)
    weights = Weights(source, scheme.for_checkpoint(checkpoint.quantization.scheme), device, readout)
    if drafts:
        model = qwen3_5.build(config, weights, _mtp_weights(checkpoint.name, config, weights))
    else:
        model = ARCHITECTURES[config.model_type].build(config, weights)
    source.finish()
    return model


def _mtp_refusal(name: str, cause: str, schemes: bool = False) -> StartupError:
    other = "name --scheme fp8, int8-block, int4 or bf16 if it has experts, or " * schemes
    return StartupError(f"--drafter mtp: {name} {cause}; {other}name a small model as the drafter, or none")


def _mtp_weights(name: str, config: Any, weights: Weights) -> Weights:
    """The multi-token-prediction layer's tensors. They are under `mtp.`, beside the text model and not in it."""
    if ARCHITECTURES[config.model_type] is not qwen3_5:
        raise _mtp_refusal(name, f"is a {config.model_type}, and only Qwen3.5's multi-token-prediction layer is read")
    if weights.readout:
        raise _mtp_refusal(name, "has a readout of labels and no LM head, so it cannot generate")
    source = copy.copy(weights.source)
    if isinstance(source, Safetensors):
        if not (key := next((key for key in source.tensors.files if key.endswith(_MTP_FIRST_NORM)), None)):
            raise _mtp_refusal(name, "has no multi-token-prediction layer (`mtp.*`, which transformers does not save)")
        source.prefix = key.removesuffix(_MTP_FIRST_NORM)
    if (count := getattr(config, "mtp_num_hidden_layers", 1)) > 1:
        raise _mtp_refusal(name, f"has {count} multi-token-prediction layers, and only a single one is read")
    if getattr(config, "mtp_use_dedicated_embeddings", False):
        raise _mtp_refusal(name, "has separate embeddings for multi-token prediction, which are not read")
    return replace(weights, source=source) / "mtp"
