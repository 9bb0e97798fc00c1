"""Sends rows that each embed one text as requests of many texts, since a request costs more than a short text does."""

import threading
from array import array
from base64 import b64decode
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from ...protocol.link.frames import error_of
from ..api.window import Submit

# Rows wait only while this many merged requests are in flight, and only until they are this many.
_BUSY, _MOST_ROWS = 2, 256
# A longer line is worth a request of its own.
_LONGEST_LINE = 2**12


class _Row(NamedTuple):
    line: bytes
    id: Any
    text: str
    reply: Future[bytes]


class Merger:
    def __init__(self, submit: Submit) -> None:
        self._submit, self._lock = submit, threading.RLock()
        # The waiting rows, and the other fields of their requests, which are the same for all.
        self._rows: list[_Row] = []
        self._options: dict[str, Any] = {}
        self._in_flight = 0

    def submit(self, line: bytes) -> Future[bytes]:
        """Any other line passes through."""
        fields = None
        if len(line) <= _LONGEST_LINE and b'"embed"' in line:
            with suppress(ValueError):
                fields = from_json(line)
        if not (isinstance(fields, dict) and fields.get("_kind") == "embed" and isinstance(fields.get("input"), str)):
            return self._submit(line)
        fields.pop("gold", None)
        row = _Row(line, fields.pop("id", None), fields.pop("input"), Future())
        with self._lock:
            if fields != self._options:
                self._send()
            self._options = fields
            self._rows.append(row)
            if self._in_flight < _BUSY or len(self._rows) >= _MOST_ROWS:
                self._send()
        return row.reply

    def _send(self) -> None:
        rows, self._rows = [row for row in self._rows if row.reply.set_running_or_notify_cancel()], []
        if rows:
            as_floats = self._options.get("encoding_format") in (None, "float")
            fields = self._options | {"input": [row.text for row in rows]}
            merged = self._submit(to_json(fields | {"encoding_format": "base64"} if as_floats else fields))
            self._in_flight += 1
            merged.add_done_callback(partial(self._answer, rows, as_floats))

    def _answer(self, rows: list[_Row], as_floats: bool, merged: Future[bytes]) -> None:
        """If the merged request fails, each row is sent by itself, so that only one at fault fails."""
        waiting = []
        try:
            with self._lock:
                self._in_flight -= 1
                waiting = self._rows
                self._send()
            if error_of(merged.result()):
                for row in rows:
                    self._submit(row.line).add_done_callback(partial(_pass_on, row.reply))
            else:
                _split(from_json(merged.result()), rows, as_floats)
        except BaseException as error:  # The backend has closed.
            for row in (*rows, *waiting):
                with suppress(Exception):
                    row.reply.set_exception(error)


def _pass_on(reply: Future[bytes], source: Future[bytes]) -> None:
    try:
        reply.set_result(source.result())
    except BaseException as error:
        reply.set_exception(error)


def _split(reply: dict[str, Any], rows: list[_Row], as_floats: bool) -> None:
    warnings = reply.pop("warnings", None)
    for row, result in zip(rows, reply["K"]["results"], strict=True):
        if as_floats:
            result["embedding"] = array("f", b64decode(result["embedding"])).tolist()
        usage = {"input_tokens": result["tokens"], "output_tokens": 0}
        own = reply | {"id": row.id, "K": {"results": [result], "usage": usage}}
        own |= {"warnings": warnings} if result.get("truncated") else {}
        row.reply.set_result(to_json(own))
        # The first row stands for the work of all.
        reply["optimization"]["k_route"] = None
