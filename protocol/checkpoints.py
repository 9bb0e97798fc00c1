"""From a model's name to its folder on this machine."""

import os
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

from .errors import StartupError

_TOKENIZER_FILES = ["*.json", "*.jinja", "*.model", "merges.txt"]


def locate(name: str, *, weights: bool = True) -> Path:
    """The folder `name`, or that of the hub model `name`, downloaded if it is not in the cache.

    Only data is fetched: never Python files or pickles.
    """
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists() or name.startswith(("/", ".", "~")):
        raise StartupError(f"{name} is not a folder; name the folder that holds config.json, or a hub model")

    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    files = _TOKENIZER_FILES + (["*.safetensors"] if weights else [])
    fetch = partial(snapshot_download, name, allow_patterns=files, ignore_patterns="*/*")
    # The hub client raises its own errors, its HTTP library's and the system's.
    with suppress(Exception):
        return Path(fetch(local_files_only=True))
    if os.environ.get("DUO_ISOLATED") == "1":
        raise StartupError(
            f"{name} is neither a folder nor in the hub cache, and DUO_ISOLATED=1 forbids downloading it"
        )
    if not sys.stderr.isatty():
        disable_progress_bars()
    try:
        return Path(fetch())
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise StartupError(f"{name} is not a folder, and fetching it from the hub failed: {cause}") from None
