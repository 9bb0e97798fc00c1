"""The two cheap stages: a model that answers the questions itself, and a student that learns to."""

import os
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .certify import Floats, Ints
from .head import Head, fit, spread

# A student keeps only its newest examples, which bounds the time and memory of a fit.
MOST_EXAMPLES = 2**15


class RowCache:
    """An array for each row of a file, computed when it is first read, and kept in a memory-mapped temporary file.

    `compute` gives the array of each of some rows, in their order, or None where it cannot.
    """

    def __init__(
        self, rows: int, compute: Callable[[Ints], Iterable[Floats | None]], dtype: str, folder: Path | None
    ) -> None:
        self._compute, self._folder = compute, folder
        self._tried, self._usable = np.zeros(rows, bool), np.zeros(rows, bool)
        self._values: Floats = np.zeros((rows, 1), dtype)

    def fill(self, rows: Ints, shown: Callable[[Iterable[Any], int], Iterable[Any]] = lambda items, _: items) -> None:
        """`shown` passes on the arrays, given their number, and may show their progress."""
        if not len(missing := np.unique(rows[~self._tried[rows]])):
            return
        for row, values in zip(missing.tolist(), shown(self._compute(missing), len(missing)), strict=True):
            if values is not None:
                if len(values) != self._values.shape[1]:
                    self._map(len(values))
                self._values[row], self._usable[row] = values, True
        self._tried[missing] = True

    def read(self, rows: Ints) -> Floats:
        """`[rows, width]`, with NaN for a row that has no array. The width is 1 until some row has one."""
        self.fill(rows)
        return np.where(self._usable[rows, None], self._values[rows], np.nan).astype(np.float32)

    def _map(self, width: int) -> None:
        with tempfile.TemporaryFile(dir=self._folder) as file:
            # A full disk must show here, as an error. In a write to the map it would be a crash.
            os.posix_fallocate(file.fileno(), 0, self._values.nbytes * width)
            self._values = np.asarray(np.memmap(file, self._values.dtype, "r+", shape=(len(self._tried), width)))


class Stage:
    """A stage that does not learn, such as U. Probabilities are `[rows, options]`, and NaN where it has none."""

    def __init__(self, read: Callable[[Ints], Floats], spans: Sequence[slice]) -> None:
        self._read, self._spans = read, spans
        self.examples: Sequence[Floats] = ()

    def probabilities(self, rows: Ints) -> Floats:
        return np.broadcast_to(self._read(rows), (len(rows), self._spans[-1].stop))

    def learn(self, rows: Ints, answers: Floats) -> Floats:
        """Takes the reference's answers. Gives each row's probabilities as they would be without that row's answer."""
        return self.probabilities(rows)

    def save(self) -> dict[str, Floats]:
        return {}

    def restore(self, saved: Mapping[str, Floats]) -> None:
        pass


class Student(Stage):
    """A head on the embeddings that `read` gives. An example is a row's embedding, followed by its answers."""

    def __init__(self, read: Callable[[Ints], Floats], spans: Sequence[slice], examples: Sequence[Floats] = ()) -> None:
        super().__init__(read, spans)
        self.examples = examples

    def probabilities(self, rows: Ints) -> Floats:
        vectors = np.broadcast_to(self._read(rows), (len(rows), self._head.landmarks.shape[1]))
        return self._head.probabilities(_unit(vectors), self._spans)

    def learn(self, rows: Ints, answers: Floats) -> Floats:
        held_out, taken = np.full_like(answers, np.nan), spread(len(rows), MOST_EXAMPLES)
        new = np.hstack([self._read(rows[taken]), answers[taken]])
        if (usable := ~np.isnan(new).any(1)).any():
            self.examples = [np.vstack([*self.examples, new[usable]], dtype=np.float32)[-MOST_EXAMPLES:]]
            vectors, answers = np.hsplit(self.examples[0], [-answers.shape[1]])
            self._head, held_out[taken[usable]] = fit(_unit(vectors), answers, self._spans, usable.sum())
        return held_out

    def save(self) -> dict[str, Floats]:
        return vars(self._head)

    def restore(self, saved: Mapping[str, Floats]) -> None:
        self._head = Head(**saved)


def _unit(vectors: Floats) -> Floats:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
