"""Schemes: the type of a model's activations, and the kind of its linear layers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec

import torch

from ...patches.linear import DenseLinear, Int4Linear, Int8Linear, Linear
from ...patches.quantized import FP8
from ...patches.scaled import Fp8Linear, Int8BlockLinear
from ...protocol.errors import StartupError


@dataclass(frozen=True)
class Scheme:
    name: str
    activations: torch.dtype
    weights: torch.dtype
    # Builds a linear layer from its weights, input size, output sizes, bias and device.
    linear: Callable[..., Linear]
    # Whether the grouped GEMMs of a mixture of experts take these layers.
    experts: bool = True

    @property
    def quantized(self) -> bool:
        return self.weights != self.activations

    def for_checkpoint(self, own: str | None) -> "Scheme":
        """`own` is the checkpoint's scheme. Modules that its author kept out of int4 stay out: they suffer most."""
        return replace(self, linear=partial(self.linear, quantizes=False)) if self.name == own == "int4" else self


SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme("fp32", torch.float32, torch.float32, partial(DenseLinear, dtype=torch.float32)),
        Scheme("bf16", torch.bfloat16, torch.bfloat16, partial(DenseLinear, dtype=torch.bfloat16)),
        Scheme("fp8", torch.bfloat16, FP8, partial(Fp8Linear, block=128)),
        Scheme("fp8-64", torch.bfloat16, FP8, partial(Fp8Linear, block=64)),
        Scheme("fp8-row", torch.bfloat16, FP8, partial(Fp8Linear, block=None), experts=False),
        Scheme("int8", torch.bfloat16, torch.int8, Int8Linear, experts=False),
        Scheme("int8-block", torch.bfloat16, torch.int8, Int8BlockLinear),
        Scheme("int4", torch.bfloat16, torch.uint8, Int4Linear),
    )
}


def choose(name: str | None, device: torch.device, quantizes: bool = True) -> Scheme:
    """The named scheme, if the device can run it. With no name the device's default: FP8, if it `quantizes`."""
    if name == "int8" and not find_spec("bitsandbytes"):
        raise StartupError("the int8 scheme needs bitsandbytes; install duoscore with its int8 extra")
    if device.type != "cuda":
        return SCHEMES[name or "fp32"]
    capability = torch.cuda.get_device_capability(device)
    default = "fp8" if capability >= (8, 9) else "bf16" if capability >= (8, 0) else "fp32"
    scheme = SCHEMES[name or ("bf16" if default == "fp8" and not quantizes else default)]
    lacks = "FP8" if scheme.weights == FP8 and default != "fp8" else "bf16" if default == "fp32" else None
    if lacks and scheme.name != "fp32":
        raise StartupError(f"{torch.cuda.get_device_name(device)} has no {lacks} units; use --scheme {default}")
    return scheme
