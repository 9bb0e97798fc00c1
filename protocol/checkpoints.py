"""From a model's name to its folder on this machine."""

import os
from pathlib import Path

from .errors import StartupError

_TOKENIZER_FILES = ["*.json", "*.jinja", "*.model", "merges.txt"]


def locate(name: str, *, weights: bool = True) -> Path:
    """The folder `name`, or that of the hub model `name`, downloaded unless `DUO_ISOLATED=1`.

    Only data is fetched: never Python files or pickles.
    """
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists() or name.startswith(("/", ".", "~")):
        raise StartupError(f"{name} is not a folder; name the folder that holds config.json, or a hub model")

    from huggingface_hub import snapshot_download

    isolated = os.environ.get("DUO_ISOLATED") == "1"
    files = _TOKENIZER_FILES + (["*.safetensors"] if weights else [])
    try:
        return Path(snapshot_download(name, allow_patterns=files, ignore_patterns="*/*", local_files_only=isolated))
    except Exception as error:  # The hub client raises its own errors, its HTTP library's and the system's.
        if isolated:
            raise StartupError(
                f"{name} is neither a folder nor in the hub cache, and DUO_ISOLATED=1 forbids downloading it"
            ) from None
        cause = str(error).strip().partition("\n")[0]
        raise StartupError(f"{name} is not a folder, and fetching it from the hub failed: {cause}") from None
