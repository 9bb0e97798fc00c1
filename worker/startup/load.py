"""From a model's name to its `Runner`, in two steps: opening reads no weights, and loading does."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from ...protocol.errors import StartupError
from ...protocol.replies import ModelInfo
from ...protocol.settings import ModelSpec, Settings
from .. import formats
from ..engine.runner import OpenedModel, Runner
from ..loading import schemes
from ..loading.checkpoint import Checkpoint
from ..loading.model import load, runs_padded
from ..loading.stock import has_unquantized_experts
from ..models.base import Model
from . import checks

if TYPE_CHECKING:
    from ..vision.tower import Tower

# A smaller model is quick in any scheme.
_SLOW_BYTES = 2**28
_CPU_INFO = Path("/proc/cpuinfo")


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Turns whatever a library raises about a checkpoint into one sentence that names the checkpoint."""
    try:
        yield
    except StartupError:
        raise
    except torch.OutOfMemoryError:
        cause = "does not fit in the device's memory or under --memory-limit"
        raise StartupError(f"{name} {cause}; try a smaller model or scheme") from None
    except Exception as error:
        cause = (str(error).strip() or repr(error)).partition("\n")[0]
        raise StartupError(f"{name} cannot be loaded: {cause}") from error


def open_model(spec: ModelSpec, settings: Settings, device: torch.device) -> OpenedModel:
    """Open every model before loading any, so that a mistake in one shows at once."""
    with loading(spec.name):
        checkpoint = Checkpoint.open(spec.name, spec.tokenizer, spec.adapter)
        format = formats.load(checkpoint, spec, settings)
        # Encoders are too small to gain from FP8.
        quantizes = not runs_padded(checkpoint, format.readout)
        scheme = schemes.choose(spec.scheme or checkpoint.scheme, device, quantizes)
    return OpenedModel(spec, checkpoint, format, scheme)


def load_runner(opened: OpenedModel, settings: Settings, device: torch.device) -> Runner:
    spec, checkpoint, format, scheme = opened
    stream = torch.cuda.Stream(device) if device.type == "cuda" else None
    # torch pools memory by stream, so the weights are loaded on the stream that will use them.
    with loading(spec.name), torch.cuda.stream(stream) if stream else nullcontext():
        stock = settings.backend == "stock"
        model = load(checkpoint, scheme, device, readout=format.readout, stock=stock, drafts=spec.mtp)
        if format.tokenizer.largest_id >= model.vocabulary:
            raise ValueError(f"its tokenizer has more tokens than its {model.vocabulary} embeddings")
        checks.check_weights(model, scheme)
        additions = checkpoint.digests() | format.digests
    format.tokenizer.context = min(format.tokenizer.context, model.context)
    classes, dtypes, parameter_bytes = checks.census(model)
    by_default = device.type == "cpu" and not (spec.scheme or checkpoint.scheme)
    if by_default and parameter_bytes >= _SLOW_BYTES and _cpu_has_bf16_units():
        logging.warning("%s runs in fp32; on this CPU --scheme bf16 is faster, and a little less exact", spec.name)
    info = ModelInfo(
        name=spec.name,
        format=format.name,
        backend=model.backend,
        scheme=scheme.name,
        unquantized_experts=has_unquantized_experts(model.parts(), scheme),
        random_weights=checkpoint.folder is None,
        context=format.tokenizer.context,
        classes=dict(classes),
        dtypes=dict(dtypes),
        parameter_bytes=parameter_bytes,
        patches=[],
        skipped_patches={},
        labels=format.classes,
        additions=additions or None,
        depends_on=format.depends_on,
        confidence=format.confidence and format.confidence.__name__,
    )
    return Runner(opened, model, stream, info, settings, partial(_load_tower, opened, model, settings))


def _cpu_has_bf16_units() -> bool:
    return _CPU_INFO.exists() and bool({"avx512_bf16", "amx_bf16"} & set(_CPU_INFO.read_text().split()))


def _load_tower(opened: OpenedModel, model: Model, settings: Settings) -> "Tower":
    _, checkpoint, format, _ = opened
    if settings.vision == "off":
        raise ValueError("the service runs with --vision off")
    if not format.takes_images:
        raise ValueError(f"the {format.name} format has no place for them")
    if not getattr(checkpoint.whole_config, "vision_config", None):
        raise ValueError("it has no vision tower")
    if model.backend == "stock":
        raise ValueError("it runs on the stock backend, which reads only text")
    # This imports transformers' modelling code, which takes seconds.
    from ..vision.tower import Tower

    return Tower(checkpoint, format.tokenizer, format.image_pixels, model.device, model.dtype, settings)
