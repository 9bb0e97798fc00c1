"""What a worker is given, since it can fetch nothing and is trusted with no secret."""

import os
import re

from ...protocol import migrate
from ...protocol.calibration import Calibration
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
        if parts.base.hub and settings.calibration:
            calibration = Calibration.load(settings.calibration)
            for fitted in filter(None, (calibration.K, calibration.U)):
                if fitted.name == parts.base.name and not fitted.files:
                    migrate.fetch_what_was_sampled(parts.base.hub, fitted.fingerprint)


def worker_environment() -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if _NEEDED.fullmatch(name) and not _SECRET.search(name)}
    return kept | {"DUO_ISOLATED": "1", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
