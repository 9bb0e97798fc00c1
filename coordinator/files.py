"""Files of requests and of results. Whatever is wrong with one as a whole is found before the models load."""

import codecs
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from ..protocol.errors import DuoscoreError, StartupError
from ..protocol.lines import decode, read_lines
from ..protocol.settings import Limits

_ONE_A_LINE = "duoscore reads JSON lines, one request on each"


def open_requests(path: Path) -> IO[bytes]:
    try:
        # Not `sys.stdin`, whose lock the interpreter wants back at exit from a thread that may still be reading.
        return open(0, "rb", closefd=False) if str(path) == "-" else path.open("rb")
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None


def request_lines(stream: IO[bytes], name: str, limits: Limits) -> Iterator[tuple[int, bytes]]:
    """The numbered lines. A file that is no JSON lines at all gets one message, not an error for each line."""
    lines = read_lines(stream, limits.max_line_bytes)
    head = list(itertools.islice(lines, 1))
    if head and not _is_object(head[0][1], limits):
        head += itertools.islice(lines, 1)
        second = head[1][1] if len(head) > 1 else b""
        if cause := _other_layout(head[0][1].strip(), second.strip(), limits):
            raise StartupError(f"{name} {cause}")
    return itertools.chain(head, lines)


def _other_layout(first: bytes, second: bytes, limits: Limits) -> str | None:
    if first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or first[:4].count(0) >= 2:
        return "is UTF-16 or UTF-32; save it as UTF-8"
    if _is_object(second, limits) and first not in (b"[", b"{"):
        return None
    if b"\0" in first:
        return f"is binary or compressed; {_ONE_A_LINE}"
    if first.startswith(b"["):
        return f"is a JSON array; {_ONE_A_LINE}, as `jq -c '.[]'` (1.7 or later) writes them"
    if first == b"{" or (first.startswith(b"{") and second.startswith(b'"')):
        return f"is JSON spread over several lines; {_ONE_A_LINE}, as `python -m json.tool --compact` writes it"
    if b"}\r" in first:
        return "ends its lines with a bare carriage return; save it with LF or CRLF"
    return None


def _is_object(line: bytes, limits: Limits) -> bool:
    try:
        decode(line, limits)
    except DuoscoreError:
        return False
    return True


def check_results_path(path: Path, requests: IO[bytes], overwrite: bool) -> None:
    if path.is_dir():
        raise StartupError(f"{path} is a folder; name a file in it")
    if path.is_file():
        if os.path.samestat(path.stat(), os.fstat(requests.fileno())):
            raise StartupError(f"{path} is the input; name another file for the results")
        if not overwrite:
            raise StartupError(f"{path} exists; name another file, or pass --overwrite")
    elif not path.exists() and not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise StartupError(f"cannot write {path}: its folder is missing or read-only")


def open_results(path: Path, overwrite: bool) -> IO[bytes]:
    """Called once the worker is ready, so that a failed start leaves the path as it was."""
    try:
        return path.open("wb" if overwrite or path.is_char_device() or path.is_fifo() else "xb")
    except OSError as error:
        raise StartupError(f"cannot write {path}: {error.strerror}") from None
