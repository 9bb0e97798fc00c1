"""Loads a checkpoint's vision tower to the host, with its image processor."""

import copy
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import nn
from transformers.initialization import no_init_weights

from ...patches.linear import dense
from ..vision.families import FAMILIES, Family
from .checkpoint import Checkpoint
from .shapes import Random
from .tensors import Tensors

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
# The processor of Qwen3.5's checkpoints, for random weights.
_RANDOM_PROCESSOR = {
    "patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3,
    "size": {"shortest_edge": 2**16, "longest_edge": 2**24},
}  # fmt: skip


def family_of(checkpoint: Checkpoint, encode: Callable[[str], list[int]]) -> Family:
    config = copy.deepcopy(checkpoint.whole_config)
    if config.model_type not in FAMILIES:
        raise ValueError(f"duoscore runs the towers of Qwen3.5, Gemma-4 and SmolVLM, and not of {config.model_type}")
    # Whatever config.json asks for, which may be a kernel from the hub.
    config.vision_config._attn_implementation = "sdpa"
    return FAMILIES[config.model_type](config, encode)


def processor_class(family: Family | type[Family]) -> Any:
    """From its own module, since transformers 5.17 exports a stand-in for some of them that asks for torchvision."""
    package, name = family.processor_class
    return getattr(import_module(f"transformers.models.{package}.image_processing_pil_{package}"), name)


def load_processor(checkpoint: Checkpoint, family: Family, pixels: tuple[int, int] | None) -> Any:
    """`pixels` are a format's own bounds on an image's area, for the processors that have such bounds."""
    kind = processor_class(family)
    if not checkpoint.parts:
        processor = kind(**_RANDOM_PROCESSOR)
    elif file := next(filter(checkpoint.has, _PROCESSOR_FILES), None):
        processor = kind.from_pretrained(checkpoint.path(file).parent)
    else:
        raise ValueError(f"{_PROCESSOR_FILES[0]} is missing; copy it from the model that this one was trained from")
    if pixels and family.axes():
        processor.size.shortest_edge, processor.size.longest_edge = pixels
    return processor


def load_modules(checkpoint: Checkpoint, family: Family, dtype: torch.dtype) -> nn.ModuleDict:
    """The weights are in `dtype` under every scheme, as towers are too small to gain from quantization."""
    with no_init_weights():
        modules = nn.ModuleDict(family.modules()).eval().requires_grad_(False)
    shapes = {name: tuple(tensor.shape) for name, tensor in modules.state_dict().items()}
    source = Tensors(checkpoint, readout=True) if checkpoint.parts else Random()
    # The tower may be under `model.` or under nothing.
    own = {name: key for key in source.names if (name := key.removeprefix("model.")).partition(".")[0] in modules}
    if checkpoint.parts and (missing := shapes.keys() - own.keys()):
        raise ValueError(f"{min(missing)} is missing" if own else "it was saved without its tower's weights")
    if extra := [key for name, key in own.items() if name not in shapes and key.endswith((".weight", ".bias"))]:
        raise ValueError(f"the tower in config.json has no place for the tensor {min(extra)}")
    weights = ((name, source.weight(own.get(name, name), shape, torch.device("cpu"))) for name, shape in shapes.items())
    modules.load_state_dict({name: dense(weight).to(dtype) for name, weight in weights}, assign=True)
    return modules
