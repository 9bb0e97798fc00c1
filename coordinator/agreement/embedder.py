"""The student's embedding model, in a worker of its own."""

from base64 import b64decode
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np
from pydantic_core import from_json, to_json
from rich.console import Console

from ...protocol.errors import StartupError
from ...protocol.link.frames import error_of
from ..api.calls import encode
from ..api.window import Window
from ..runs.backends import Local
from ..runs.batches import batches
from ..supervision.settings import CoordinatorSettings
from .certify import Floats

_REQUESTS_IN_FLIGHT = 16


class Embedder:
    def __init__(self, name: str, device: str | None) -> None:
        """Checks the model's files, and then loads it in the background."""
        self._worker = Local(CoordinatorSettings.of(target=name, device=device, cache_bytes=0), Console(quiet=True))
        model = self._worker.planned().provenance.K
        if model.format != "embedding":
            raise StartupError(
                "--student takes a sentence-transformers embedding model, such as "
                f"sentence-transformers/all-MiniLM-L6-v2, and {name} is not one"
            )
        self.digest, self.thread = model.digest, ThreadPoolExecutor(1)
        self._loaded = self.thread.submit(self._worker.describe)

    def vectors(self, states: Iterable[Any]) -> Iterator[Floats | None]:
        """None for a state that is too long for the model, or that it fails on."""
        self._loaded.result()
        texts = (state if isinstance(state, str) else to_json(state).decode() for state in states)
        with Window[int](self._worker.submit, _REQUESTS_IN_FLIGHT) as window:
            for batch in batches(texts, len):
                line = encode({"_kind": "embed", "input": batch, "encoding_format": "base64"})
                window.add(len(batch), [line], len(line))
                while window.full:
                    yield from self._take(window)
            while window:
                yield from self._take(window)

    def _take(self, window: Window[int]) -> list[Floats | None]:
        count, (reply,) = window.take()
        if error := error_of(reply):
            self._worker.check(error)
            return [None] * count
        results = from_json(reply)["K"]["results"]
        return [None if x.get("truncated") else np.frombuffer(b64decode(x["embedding"]), "<f4") for x in results]

    def close(self) -> None:
        wait([self._loaded])
        # This ends any request that the thread is waiting for.
        self._worker.close()
        self.thread.shutdown()
