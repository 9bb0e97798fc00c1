"""Output files. `check_outputs` runs before the models load, and `writing` writes each file whole or not at all."""

import os
import secrets
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from ..errors import StartupError
from ..settings import Settings

_MODEL_FILES = (
    "*.safetensors*", "*config.json", "decision.json", "temperatures.json", "head.pt", "*.jinja", "chat_template.json",
    "tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "*.model",
)  # fmt: skip


def files_of(settings: Settings) -> list[Path]:
    """The inputs that the settings name: the calibration, templates, and the files of models in local folders."""
    models = settings.models()
    names = filter(None, [name for model in models for name in (model.name, model.tokenizer, model.adapter)])
    folders = filter(os.path.isdir, map(os.path.expanduser, names))
    files = [file for folder in folders for pattern in _MODEL_FILES for file in Path(folder).glob(pattern)]
    files += [file for model in models for file in model.template_files]
    return [*files, Path(settings.calibration).expanduser()] if settings.calibration else files


def store_path(results: Path) -> Path:
    return results.with_name(f"{results.name}.run")


def partial_path(results: Path) -> Path:
    return results.with_name(f"{results.name}.partial")


def is_stream(path: Path) -> bool:
    """Whether the path is a pipe or a device, such as /dev/null, which can only be written in place."""
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


def check_outputs(outputs: Mapping[str, Path | None], inputs: Iterable[Path | None], overwrite: bool) -> None:
    """Raises `StartupError` unless every output can be written without destroying an input or another output.

    The keys of `outputs` are their names in messages, such as `--json`. Among the inputs, `-` is stdin.
    """
    inputs = list(inputs)
    taken: dict[str, str] = {}
    for option, path in outputs.items():
        if not path or is_stream(path):
            continue
        if (first := taken.setdefault(os.path.realpath(path), option)) != option:
            raise StartupError(f"{first} and {option} are both {path}; name another file")
        try:
            _check(path, filter(None, inputs), overwrite)
        except OSError as error:
            raise StartupError(f"cannot write {path}: {error.strerror}") from None


def _check(path: Path, inputs: Iterable[Path], overwrite: bool) -> None:
    target, existing = Path(os.path.realpath(path)), _status(path)
    if target.is_dir():
        raise StartupError(f"{path} is a folder; name a file in it")
    for source in inputs:
        with suppress(OSError):
            if existing and os.path.samestat(existing, os.fstat(0) if str(source) == "-" else source.stat()):
                raise StartupError(f"{path} is the input {source}; name another file for the results")
            if source.is_dir() and target.is_relative_to(source.resolve()):
                raise StartupError(f"{path} is inside the input {source}; name a file outside that folder")
    if not (target.parent.is_dir() and os.access(target.parent, os.W_OK)):
        raise StartupError(f"cannot write {path}: its folder is missing or read-only")
    # The mode is tested as well, since `access` lets root write to anything.
    if existing and not (existing.st_mode & 0o222 and os.access(target, os.W_OK)):
        raise StartupError(f"{path} is read-only; name another file, or make it writable")
    if existing and not overwrite:
        raise StartupError(f"{path} exists; name another file, or pass --overwrite")


@contextmanager
def writing(path: Path, like: Path | None = None) -> Iterator[IO[bytes]]:
    """A binary file that replaces `path` once the block has ended well. Until then, an old file stays as it is.

    A symbolic link is followed, and the file gets the mode of `like`, or else keeps its own.
    An `OSError` becomes a `StartupError`.
    """
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".duoscore-{secrets.token_hex(8)}.tmp")
    try:
        if is_stream(path):
            with path.open("wb") as stream:
                yield stream
            return
        with create(draft, like=like or target) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise StartupError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        with suppress(OSError):
            draft.unlink()


def create(path: Path, like: Path) -> IO[bytes]:
    """Opens a new file. If `like` exists, the new file has its mode and, where that is allowed, its owner."""
    if not (existing := _status(like)):
        return path.open("xb")
    file = open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115
    with suppress(OSError):
        os.fchown(file.fileno(), existing.st_uid if os.geteuid() == 0 else -1, existing.st_gid)
    with suppress(OSError):  # Some file systems have no modes.
        os.fchmod(file.fileno(), stat.S_IMODE(existing.st_mode))
    return file


def _status(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except FileNotFoundError:
        return None
