"""Opening the input, and checking that an output would destroy nothing."""

import io
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ...protocol.errors import StartupError


def is_stdin(path: Path) -> bool:
    return str(path) == "-"


def name_of(path: Path) -> str:
    return "the input" if is_stdin(path) else str(path)


def open_input(path: Path) -> io.BufferedReader:
    try:
        # Not `sys.stdin`, whose lock the interpreter wants back at exit from a thread that may still be reading.
        return open(0, "rb", closefd=False) if is_stdin(path) else path.open("rb")
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None


def check_output(path: Path, inputs: Iterable[Path | None], overwrite: bool) -> None:
    """Raises `StartupError` unless `path` may be written. It may never be one of `inputs`."""
    if path.is_dir():
        raise StartupError(f"{path} is a folder; name a file in it")
    if path.is_file():
        for source in filter(None, inputs):
            with suppress(OSError):
                if os.path.samestat(path.stat(), os.fstat(0) if is_stdin(source) else source.stat()):
                    raise StartupError(f"{path} is the input; name another file for the results")
        if not overwrite:
            raise StartupError(f"{path} exists; name another file, or pass --overwrite")
    elif not path.exists() and not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise StartupError(f"cannot write {path}: its folder is missing or read-only")


@contextmanager
def whole(path: Path) -> Iterator[Path]:
    """A path to write to, which becomes `path` only when the block has ended well."""
    draft = path.with_name(f".{path.name}.tmp")
    try:
        yield draft
        with draft.open("rb") as written:
            os.fsync(written.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
