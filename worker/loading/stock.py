"""Loads a checkpoint as one of transformers' own modules, and converts its linear layers to the scheme."""

import copy
import logging
import sys
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import torch
import transformers
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ...patches.linear import Linear
from ...patches.ops import row_alignment
from .checkpoint import Checkpoint
from .schemes import Scheme
from .tensors import Tensors

# The gates of recurrences and of expert routers stay in high precision, like the head.
_UNQUANTIZED = {"lm_head", "in_proj_a", "in_proj_b", "in_proj_ba", "dt_proj", "gate", "router"}
_UNQUANTIZED |= {"score", "classifier", "pre_classifier", "classification_head", "pooler"}
# A language model, a text model with no head, or a classifier.
Task = Literal["lm", "bare", "classifier"]
# transformers' auto classes for each, in order of preference, with the configs that they take.
_CLASSES: dict[Task, list[tuple[Any, Any]]] = {
    "lm": [
        (transformers.AutoModelForCausalLM, transformers.MODEL_FOR_CAUSAL_LM_MAPPING),
        (transformers.AutoModelForImageTextToText, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING),
    ],
    "bare": [(transformers.AutoModel, transformers.MODEL_MAPPING)],
    "classifier": [
        (transformers.AutoModelForSequenceClassification, transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING)
    ],
}


class Swapped(nn.Module):
    """One of our linear layers in the place of torch's."""

    def __init__(self, linear: Linear) -> None:
        super().__init__()
        self.linear = linear

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        padded = nn.functional.pad(rows, (0, 0, 0, -len(rows) % row_alignment(x.device)))
        return self.linear(padded)[0][: len(rows)].contiguous().unflatten(0, x.shape[:-1])


def hide_gpu_kernels(device: torch.device) -> None:
    """transformers calls these wherever it can import them, whatever the device."""
    if device.type != "cuda":
        sys.modules.update(dict.fromkeys(("fla", "causal_conv1d")))  # pyright: ignore[reportArgumentType, reportCallIssue]


def load_module(checkpoint: Checkpoint, scheme: Scheme, device: torch.device, task: Task) -> Any:
    hide_gpu_kernels(device)
    config = checkpoint.whole_config if checkpoint.parts else checkpoint.config
    if not (found := [(auto, table[type(config)]) for auto, table in _CLASSES[task] if type(config) in table]):
        wanted = "classifier" if task == "classifier" else "causal language model"
        raise ValueError(f"transformers has no {wanted} of the type {config.model_type}")
    auto, kind = found[0]
    if tensors := checkpoint.parts and Tensors(checkpoint, task != "lm"):
        module = _from_tensors(kind, config, tensors, scheme.activations)
    else:
        with device:
            module = auto.from_config(config, dtype=scheme.activations).eval()
    if task == "bare":
        module = getattr(module, "language_model", module)
    if scheme.quantized:
        _quantize(module, scheme.for_checkpoint(checkpoint.quantization.scheme), device, tensors)
    if has_unquantized_experts(module.modules(), scheme):
        cause = f"the stock backend converts only its other layers to {scheme.name}"
        logging.warning("the experts of %s stay in bf16, since %s", checkpoint.name, cause)
    return module.to(device)


def parts_of(module: Any) -> Iterator[Any]:
    yield from module.parameters()
    for part in module.modules():
        yield part.linear if isinstance(part, Swapped) else part


def has_unquantized_experts(parts: Iterable[Any], scheme: Scheme) -> bool:
    """transformers keeps a layer's experts in stacked tensors, which are no linear layers that we could swap."""
    experts = (part for part in parts if isinstance(part, nn.Module) and "Expert" in type(part).__name__)
    return scheme.quantized and any(weight.dim() > 1 for part in experts for weight in part.parameters(recurse=False))


def _from_tensors(kind: Any, config: Any, tensors: Tensors, dtype: torch.dtype) -> Any:
    """transformers gets the tensors and not the folder, so it loads no adapter and applies no quantizer of its own."""
    config = copy.deepcopy(config)
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    module, report = kind.from_pretrained(
        None,
        config=config if isinstance(config, kind.config_class) else config.get_text_config(),
        state_dict=tensors.state_dict(dtype),
        dtype=dtype,
        output_loading_info=True,
        # Otherwise transformers, by default or as config.json asks, fetches kernels from the hub and runs their code.
        use_kernels=False,
        attn_implementation=None,
        experts_implementation=None,
    )
    # Nothing reads the pooler of an encoder that has no head.
    optional = "pooler." if module is module.base_model else ()
    if missing := [key for key in report["missing_keys"] if not key.startswith(optional)]:
        raise ValueError(f"{min(missing)} is missing")
    tensors.account_for(report["unexpected_keys"])
    return module


def _quantize(model: Any, scheme: Scheme, device: torch.device, tensors: Tensors | None) -> None:
    head = model.get_output_embeddings()
    for path in [path for path, module in model.named_modules() if type(module) in (nn.Linear, Conv1D)]:
        module = model.get_submodule(path)
        if module is not head and _UNQUANTIZED.isdisjoint(path.split(".")):
            module.requires_grad_(False).to(device)
            weight = module.weight.T if isinstance(module, Conv1D) else module.weight
            packed = tensors and scheme.name == "int4" and tensors.packed(f"{path}.weight", device)
            linear = scheme.linear([packed or weight], weight.shape[1], [len(weight)], module.bias, device)
            model.set_submodule(path, Swapped(linear))
