"""Opening a tokenizer takes most of a tiny worker's start, so workers in a test's own process share that work."""

import copy
import hashlib
import json
from pathlib import Path

from duoscore.worker.text.tokenizer import Tokenizer

_KEPT = 6
_WEIGHTS = (".safetensors", ".index.json", ".bin", ".pt")
# All that transformers takes from config.json to choose and build a tokenizer.
_FROM_CONFIG = ("model_type", "tokenizer_class", "model_name", "auto_map", "transformers_version")
_opened = {}


def tokenizer(folder, context, signs=False):
    """`Tokenizer`, opened once for equal files. Each caller gets a copy that has seen no text."""
    key = (_digest(Path(folder)), context, signs)
    _opened[key] = _opened.pop(key, None) or Tokenizer(folder, context, signs)
    if len(_opened) > _KEPT:
        del _opened[next(iter(_opened))]
    own = copy.copy(_opened[key])
    own.pieces = copy.copy(own.pieces)
    own.pieces._known = {}
    return own


def _digest(folder):
    digest = hashlib.sha1()
    for path in sorted(folder.rglob("*")):
        if path.is_file() and not path.name.endswith(_WEIGHTS) and path.name != "generation_config.json":
            content = path.read_bytes()
            if path.name == "config.json":
                content = repr([json.loads(content).get(name) for name in _FROM_CONFIG]).encode()
            digest.update(f"{path.relative_to(folder)} {len(content)} ".encode() + content)
    return digest.digest()
