"""What a worker is given, since it can fetch nothing and is trusted with no secret."""

import os
import re

from ...protocol.calibration import Calibration
from ...protocol.checkpoints.digests import fingerprint
from ...protocol.checkpoints.folder import locate
from ...protocol.checkpoints.parts import Parts
from ...protocol.checkpoints.quantization import quantization_of
from ...protocol.settings import RANDOM, Settings

_NEEDED = re.compile(
    r"(CUDA|NVIDIA|TRITON|PYTORCH|TORCHINDUCTOR|REAX_PART|LC)_.*|(OMP|MKL)_NUM_THREADS"
    r"|PATH|HOME|TMPDIR|LANG|CC|CXX|LD_LIBRARY_PATH|LD_PRELOAD|LIBRARY_PATH|CPATH|BNB_CUDA_VERSION"
    r"|PYTHONPATH|PYTHONHOME|PYTHONUSERBASE|XDG_CACHE_HOME"
    r"|HF_HOME|HF_HUB_CACHE|HUGGINGFACE_HUB_CACHE"
)
_SECRET = re.compile("KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL")


def fetch_models(settings: Settings) -> None:
    """Downloads what is missing into the hub cache, where the worker finds it by the same name.

    Every model is checked as far as its small files allow, before any model's weights are downloaded.
    """
    specs = [spec for spec in settings.models() if not spec.name.startswith(RANDOM)]
    models = [Parts.of(spec.name, spec.adapter) for spec in specs]
    for spec, parts in zip(specs, models, strict=True):
        parts.format(spec.format)
        quantization_of(parts.base)
        if parts.base.hub:
            parts.base.need_config()
    for spec in settings.models():
        if spec.tokenizer:
            locate(spec.tokenizer, weights=False)
    for parts in (parts for parts in models if any(layer.hub for layer in parts.layers)):
        parts.need_weights()
        base = parts.base
        if (
            base.hub
            and settings.calibration
            and _fitted_on_other_files(Calibration.load(settings.calibration), base.name)
        ):
            base.hub.download(["*.safetensors"])


def _fitted_on_other_files(calibration: Calibration, name: str) -> bool:
    """A fingerprint covers the copies of the weights that are not read, if they were there when it was taken."""
    fitted = [model for model in (calibration.K, calibration.U) if model and model.name == name and not model.files]
    return any(model.fingerprint not in (None, fingerprint(name)) for model in fitted)


def worker_environment() -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if _NEEDED.fullmatch(name) and not _SECRET.search(name)}
    return kept | {"DUO_ISOLATED": "1", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
