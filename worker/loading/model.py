"""Builds a checkpoint's model: on our backend if that implements it, and else on the stock backend."""

import logging
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ...protocol.checkpoints.folder import READOUT_FILE
from ...protocol.errors import StartupError
from ..models.architectures import ARCHITECTURES, unimplemented
from ..models.base import Model
from ..models.decoder import Decoder
from ..models.padded import Padded
from ..models.qwen3_5 import Qwen3_5
from ..models.stock import Stock
from .checkpoint import Checkpoint
from .readouts import READOUTS, ReadoutName, load_pooled, pooled_modules
from .schemes import Scheme
from .shapes import Random
from .stock import load_module
from .tensors import Tensors
from .weights import Weights

_MTP_FIRST_NORM = "pre_fc_norm_hidden.weight"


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
    obstacle = obstacle_to_our_backend(checkpoint, readout, scheme)
    if drafts and obstacle:
        advice = "" if scheme.experts else "name --scheme fp8, int8-block, int4 or bf16 if it has experts, or "
        raise _mtp_refusal(checkpoint, f"uses {obstacle}, so it runs on the stock backend", advice)
    if checkpoint.parts:
        checkpoint.parts.need_weights()
    if not (stock or obstacle):
        return build(checkpoint, scheme, device, readout, drafts)
    # The stock backend is the usual one for embedding models and encoders.
    is_usual = readout == "pooled" or (readout == "score" and checkpoint.config.model_type not in ARCHITECTURES)
    if not (stock or is_usual):
        logging.warning("%s uses %s, so it runs on the slower stock backend", checkpoint.name, obstacle)
    if runs_padded(checkpoint, readout, stock=True):
        pooled = load_pooled(checkpoint, device) if readout == "pooled" else None
        module = load_module(checkpoint, scheme, device, "bare" if pooled else "classifier")
        return Padded(module, pooled, device, scheme.activations)
    head = readout and READOUTS[readout](checkpoint, device, _refuse_stock)
    return Stock(load_module(checkpoint, scheme, device, "bare" if head else "lm"), head, device, scheme.activations)


def obstacle_to_our_backend(
    checkpoint: Checkpoint, readout: ReadoutName | None, scheme: Scheme | None = None
) -> str | None:
    """What the checkpoint uses that only the stock backend runs."""
    if readout == "pooled" and pooled_modules(checkpoint)[1].pooling_mode != ["lasttoken"]:
        return "a pooling of more than its last token"
    no_experts = scheme and not scheme.experts and checkpoint.has_experts and f"experts under --scheme {scheme.name}"
    return unimplemented(checkpoint.config) or no_experts or None


def runs_padded(checkpoint: Checkpoint, readout: ReadoutName | None, stock: bool = False) -> bool:
    """Whether it is a classifier or has a pooling, and runs through transformers."""
    return readout in ("score", "pooled") and bool(obstacle_to_our_backend(checkpoint, readout) or stock)


def _refuse_stock(name: str, shape: tuple[int, ...]) -> Tensor:
    raise ValueError("its head does not run on the stock backend")


def build(
    checkpoint: Checkpoint,
    scheme: Scheme,
    device: torch.device,
    readout: ReadoutName | None,
    drafts: bool = False,
    random: Random | None = None,
) -> Decoder:
    """On our backend. A checkpoint without files takes its tensors from `random`."""
    architecture = ARCHITECTURES[checkpoint.config.model_type](checkpoint.config)
    tensors = checkpoint.parts and Tensors(checkpoint, bool(readout))
    head = readout and partial(READOUTS[readout], checkpoint, device)
    scheme, names = scheme.for_checkpoint(checkpoint.quantization.scheme), tensors.text_model() if tensors else ()
    weights = Weights(tensors or random or Random(), scheme, device, head, *names)
    if not drafts:
        model = architecture.build(weights)
    elif isinstance(architecture, Qwen3_5):
        mtp = _mtp_weights(checkpoint, weights)
        model = architecture.with_mtp(architecture.build(weights), mtp)
    else:
        cause = f"is a {checkpoint.config.model_type}, and only Qwen3.5's multi-token-prediction layer is read"
        raise _mtp_refusal(checkpoint, cause)
    if tensors:
        tensors.account_for(tensors.unread)
    return model


def _mtp_refusal(checkpoint: Checkpoint, cause: str, advice: str = "") -> StartupError:
    return StartupError(f"--drafter mtp: {checkpoint.name} {cause}; {advice}name a small model as the drafter, or none")


def _mtp_weights(checkpoint: Checkpoint, weights: Weights) -> Weights:
    """The multi-token-prediction layer's tensors. They are under `mtp.`, beside the text model and not in it."""
    first = next((name for name in weights.source.names if name.endswith(f"mtp.{_MTP_FIRST_NORM}")), "")
    if weights.readout:
        cause = "has a readout of labels and no LM head, so it cannot generate"
    elif checkpoint.parts and not first:
        cause = "has no multi-token-prediction layer (`mtp.*`, which transformers does not save)"
    elif (count := getattr(checkpoint.config, "mtp_num_hidden_layers", 1)) > 1:
        cause = f"has {count} multi-token-prediction layers, and only a single one is read"
    elif getattr(checkpoint.config, "mtp_use_dedicated_embeddings", False):
        cause = "has separate embeddings for multi-token prediction, which are not read"
    else:
        return replace(weights, prefix=first.removesuffix(_MTP_FIRST_NORM))
    raise _mtp_refusal(checkpoint, cause)
