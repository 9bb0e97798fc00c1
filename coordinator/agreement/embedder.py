"""The student's embedding model, in a worker of its own."""

import itertools
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

from pydantic_core import to_json
from rich.console import Console

from ...protocol.errors import DuoscoreError, StartupError
from ...protocol.read_ahead import batches
from ...protocol.replies import Embedded
from ..api.calls import many
from ..runs.backends import Local
from ..supervision.settings import CoordinatorSettings
from .certify import Floats

# A small model's pass is bound by the worker's Python unless it is large, and such passes gain nothing from graphs.
_LARGE_PASSES = {"batch_tokens": 32768, "graph_tokens": 0}


class Embedder:
    def __init__(self, name: str, device: str | None) -> None:
        """Checks the model's files, and then loads it on `thread`."""
        settings = CoordinatorSettings.of(target=name, device=device, cache_bytes=0, **_LARGE_PASSES)
        self._worker = Local(settings, Console(quiet=True))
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
        to_send, sent = itertools.tee(batches(texts, len))
        requests = ({"_kind": "embed", "input": batch, "encoding_format": "base64"} for batch in to_send)
        for reply, batch in zip(many(self._worker.submit, Embedded, requests, True), sent, strict=True):
            if isinstance(reply, DuoscoreError):
                self._worker.check(reply)
                yield from [None] * len(batch)
            else:
                pairs = zip(reply.K.results, reply.K.vectors(), strict=True)
                yield from (None if result.truncated else vector for result, vector in pairs)

    def close(self) -> None:
        wait([self._loaded])
        # This ends any request that the thread is waiting for.
        self._worker.close()
        self.thread.shutdown()
