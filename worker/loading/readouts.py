"""Loads the readouts that take the place of an LM head. Without a checkpoint's files they are random."""

import math
import pickle
from collections.abc import Callable
from typing import Literal

import torch
from pydantic import TypeAdapter
from safetensors.torch import load_file
from torch import Tensor, nn

from ...protocol.checkpoints.folder import CLEF_CONFIG, CLEF_HEAD, KEV_HEAD, MODULES, READOUT_FILE
from ...protocol.checkpoints.modules import MODULE_WEIGHTS, Dense, LayerNorm, Modules, Normalize, Pooling, read_modules
from ...protocol.questions import MAX_OPTIONS
from ..models.joint import Joint, JointHead, JointSizes
from ..models.readout import Head, Pointer, Pooled, Readout, UnitLength
from .checkpoint import Checkpoint
from .shapes import Random
from .tensors import LM_HEAD
from .weights import Own

ReadoutName = Literal["codes", "score", "pointer", "joint", "pooled"]


def _codes(checkpoint: Checkpoint, device: torch.device, own: Own) -> Readout:
    shape = (MAX_OPTIONS, checkpoint.config.hidden_size)
    if not checkpoint.parts:
        return Head(Random().weight("readout", shape, device).float())
    tensors = load_file(checkpoint.path(READOUT_FILE))
    if others := tensors.keys() - {"weight"}:
        raise ValueError(f"{READOUT_FILE} has the tensor {min(others)}, and its format reads only its weight")
    if (stored := tuple(tensors["weight"].shape)) != shape:
        raise ValueError(f"{READOUT_FILE} has the shape {stored}, where config.json means {shape}")
    return Head(tensors["weight"].to(device, torch.float32))


def _score(checkpoint: Checkpoint, device: torch.device, own: Own) -> Readout:
    return Head(own("score.weight", (checkpoint.whole_config.num_labels, checkpoint.config.hidden_size)))


def _pointer(checkpoint: Checkpoint, device: torch.device, own: Own) -> Readout:
    try:
        saved = torch.load(checkpoint.path(KEV_HEAD), "cpu", weights_only=True) if checkpoint.parts else {}
    except pickle.UnpicklingError:
        raise ValueError(f"{KEV_HEAD} holds more than tensors and plain values, and could run code") from None
    for option in ("option_isolation", "special_embeddings"):
        if isinstance(value := saved.get(option), Tensor) or value:
            raise ValueError(f"{KEV_HEAD} sets {option}, which duoscore does not implement")
    size, temperature = saved.get("head_dim", 256), float(saved.get("temperature", 1))
    if not 0 < temperature < math.inf:
        raise ValueError(f"{KEV_HEAD} has the temperature {temperature}, which must be above 0")
    layers = nn.ModuleDict({name: nn.Linear(checkpoint.config.hidden_size, size) for name in "qk"})
    _fill(layers, saved.get("head", {}) if checkpoint.parts else None, KEV_HEAD, device)
    return Pointer(layers["q"], layers["k"], 1 / math.sqrt(size) / temperature)


def _joint(checkpoint: Checkpoint, device: torch.device, own: Own) -> Readout:
    config, tensors = checkpoint.config, None
    sizes = JointSizes(hidden_size=config.hidden_size)
    if checkpoint.parts:
        sizes, tensors = checkpoint.read(CLEF_CONFIG, TypeAdapter(JointSizes)), load_file(checkpoint.path(CLEF_HEAD))
    if sizes.hidden_size != config.hidden_size:
        raise ValueError(f"{CLEF_CONFIG} and config.json differ in hidden_size")
    with device:
        head = JointHead(sizes)
    _fill(head, tensors, CLEF_HEAD, device)
    return Joint(head, own(LM_HEAD, (config.vocab_size, config.hidden_size)))


def modules_of(checkpoint: Checkpoint) -> Modules | None:
    """What sentence-transformers saved with the adapter, or else with the base."""
    return checkpoint.parts and read_modules(checkpoint.parts.holder(MODULES) or checkpoint.parts.base)


def pooled_modules(checkpoint: Checkpoint) -> tuple[Modules, Pooling]:
    mode = "mean" if checkpoint.config.model_type == "bert" else "lasttoken"
    random = Pooling(embedding_dimension=checkpoint.config.hidden_size, pooling_mode=[mode])
    modules = modules_of(checkpoint) if checkpoint.parts else Modules(random, {"": Normalize()})
    if not (modules and isinstance(modules.head, Pooling)):
        raise ValueError(f"it has no Pooling in {MODULES}; save it with sentence-transformers")
    return modules, modules.head


def load_pooled(checkpoint: Checkpoint, device: torch.device, own: Own | None = None) -> Pooled:
    (modules, pooling), layers = pooled_modules(checkpoint), nn.Sequential()
    for folder, layer in modules.layers.items():
        if isinstance(layer, Dense):
            linear = nn.Linear(layer.in_features, layer.out_features, layer.bias)
            named = {"linear": linear, "activation": getattr(nn, layer.activation_function)()}
        else:
            named = {"norm": nn.LayerNorm(layer.dimension) if isinstance(layer, LayerNorm) else UnitLength()}
        module, file = nn.ModuleDict(named), f"{folder}/{MODULE_WEIGHTS}"
        tensors = load_file(checkpoint.path(MODULES).parent / file) if module.state_dict() else None
        _fill(module, tensors, file, device)
        layers.extend(module.values())
    return Pooled(pooling.pooling_mode, layers, max(modules.width, pooling.embedding_dimension))


def _fill(module: nn.Module, tensors: dict[str, Tensor] | None, file: str, device: torch.device) -> None:
    """Raises unless the file has exactly the module's tensors."""
    module.to(device, torch.float32).eval().requires_grad_(False)
    if tensors is None:
        return
    shapes = {name: tensor.shape for name, tensor in module.state_dict().items()}
    if odd := sorted(shapes.keys() ^ tensors.keys()):
        raise ValueError(f"{file} {'lacks' if odd[0] in shapes else 'has an unknown tensor,'} {odd[0]}")
    if odd := [name for name, shape in shapes.items() if tensors[name].shape != shape]:
        raise ValueError(f"{file} has {odd[0]} in a shape that does not fit its settings and config.json")
    module.load_state_dict(tensors)


READOUTS: dict[ReadoutName, Callable[[Checkpoint, torch.device, Own], Readout]] = {
    "codes": _codes,
    "score": _score,
    "pointer": _pointer,
    "joint": _joint,
    "pooled": load_pooled,
}
