"""Opening an input as a stream of bytes: decompressed, and in UTF-8."""

import codecs
import io
import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...protocol.errors import StartupError

NOT_UTF8 = "name the file's encoding with --encoding, such as cp1252 for Excel's CSV or utf-16 for its Unicode text"
# Text that was copied from a chat or a README often comes with its Markdown code fence.
FENCE = re.compile(rb"^(\xef\xbb\xbf)?(```|~~~)[a-zA-Z]*\r?$", re.MULTILINE)
IN_FENCE = "is in a Markdown code fence; remove the lines that begin with ``` and any text outside them"

# The first bytes of a compressed file. Each group is named as pyarrow names the codec.
_COMPRESSED = re.compile(rb"(?P<gzip>\x1f\x8b)|(?P<bz2>BZh[1-9]1AY&SY)|(?P<zstd>\x28\xb5\x2f\xfd|P\*M\x18)")
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".zst")


def is_stdin(path: Path) -> bool:
    return str(path) == "-"


def version_of(path: Path) -> tuple[int, int, int] | None:
    """What changes whenever a file does. None for a pipe, and for a file that is not there."""
    with suppress(OSError):
        if stat.S_ISREG((status := os.stat(0 if is_stdin(path) else path)).st_mode):
            return status.st_ino, status.st_size, status.st_mtime_ns
    return None


def open_input(path: Path) -> io.BufferedReader:
    try:
        # Not `sys.stdin`, whose lock the interpreter wants back at exit from a thread that may still be reading.
        return open(0, "rb", closefd=False) if is_stdin(path) else path.open("rb")
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None


def decompressed(stream: io.BufferedReader) -> io.BufferedReader:
    if not (magic := _COMPRESSED.match(stream.peek())):
        return stream
    import pyarrow as pa

    return io.BufferedReader(pa.CompressedInputStream(stream, magic.lastgroup))


def recoded(stream: io.BufferedReader, encoding: str) -> io.BufferedReader:
    """The stream in UTF-8. Bytes that `encoding` does not define become invalid UTF-8, which spoils only their row."""
    try:
        "a".encode(encoding)
    except LookupError:
        raise StartupError(f"--encoding: {encoding!r} is not a text encoding; try cp1252 or utf-16") from None
    if stream.peek().startswith(codecs.BOM_UTF8) and not codecs.lookup(encoding).name.startswith("utf-8"):
        raise UnicodeError("it starts with the byte-order mark of UTF-8, so leave out --encoding")
    texts = codecs.iterdecode(iter(stream.read1, b""), encoding, "surrogateescape")
    return io.BufferedReader(_Chunks(text.encode(errors="surrogatepass") for text in texts))


class _Chunks(io.RawIOBase):
    """Chunks of bytes as a file."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = chunks, b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self._rest or next(self._chunks, b"")
        size = min(len(buffer), len(chunk))
        buffer[:size], self._rest = chunk[:size], chunk[size:]
        return size
