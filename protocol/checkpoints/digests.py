"""Digests of a model's files. A large file is hashed once, and its digest is remembered in the user's cache."""

import hashlib
import os
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from ..errors import StartupError
from .hub import HubModel

_SAMPLES, _SAMPLE_BYTES = 1024, 2**16
_REMEMBERED_BYTES = 2**24
# A file that changed more recently could change again without getting a new timestamp.
_SETTLED_S = 2


def digest_of(paths: Iterable[Path]) -> str:
    """A digest of every byte of these files, in this order."""
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        digests = list(threads.map(_file_digest, paths))
    return short_digest(" ".join(digests).encode())


def short_digest(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()[:32]}"


def _file_digest(path: Path) -> str:
    def compute() -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    try:
        return _remembered(path, compute)
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None


def _remembered(path: Path, compute: Callable[[], str]) -> str:
    status = path.stat()
    if status.st_size < _REMEMBERED_BYTES or time.time() - status.st_ctime < _SETTLED_S:
        return compute()
    # A program can set a file's mtime back, but not its ctime.
    version = ascii([os.path.realpath(path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns])
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "duoscore", "digests")
    note = cache / hashlib.sha256(version.encode()).hexdigest()
    with suppress(OSError, ValueError):
        if len(digest := note.read_text()) == 64:
            return digest
    digest = compute()
    with suppress(OSError):  # Without a writable cache, the file is hashed each time.
        cache.mkdir(parents=True, exist_ok=True)
        note.write_text(digest)
    return digest


def fingerprint(name: str) -> str | None:
    """A digest of samples of all the safetensors files in a model's folder. None if they are not on this machine."""
    folder = Path(name).expanduser()
    found = folder if os.path.isdir(folder) else HubModel.parse(name).cached()
    return sampled(found.glob("*.safetensors")) if found else None


def sampled(paths: Iterable[Path]) -> str | None:
    """A digest of files, if there are any. Of one over 64 MiB it reads that much, evenly spread."""
    digest, paths = hashlib.sha256(), sorted(paths)
    for path in paths:
        try:
            size = path.stat().st_size
            digest.update(b"%d" % size)
            with path.open("rb") as file:
                for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                    file.seek(offset)
                    digest.update(file.read(_SAMPLE_BYTES))
        except OSError as error:
            raise StartupError(f"cannot read {path}: {error.strerror}") from None
    return digest.hexdigest()[:16] if paths else None
