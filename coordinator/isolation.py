"""What a worker is given, since it can fetch nothing and is trusted with no secret."""

import os
import re

from ..protocol.checkpoints import locate
from ..protocol.settings import RANDOM, Settings

_NEEDED = re.compile(
    r"(CUDA|NVIDIA|TRITON|PYTORCH|TORCHINDUCTOR|REAX_PART|LC)_.*|(OMP|MKL)_NUM_THREADS"
    r"|PATH|HOME|TMPDIR|LANG|CC|CXX|LD_LIBRARY_PATH|LD_PRELOAD|LIBRARY_PATH|CPATH|BNB_CUDA_VERSION"
    r"|PYTHONPATH|PYTHONHOME|PYTHONUSERBASE|XDG_CACHE_HOME"
    r"|HF_HOME|HF_HUB_CACHE|HUGGINGFACE_HUB_CACHE"
)
_SECRET = re.compile("KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL")


def fetch_models(settings: Settings) -> None:
    """Downloads what is missing into the hub cache, where the worker finds it by the same name."""
    for model in settings.models():
        if not model.name.startswith(RANDOM):
            locate(model.name)
    if settings.tokenizer:
        locate(settings.tokenizer, weights=False)


def worker_environment() -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if _NEEDED.fullmatch(name) and not _SECRET.search(name)}
    return kept | {"DUO_ISOLATED": "1", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
