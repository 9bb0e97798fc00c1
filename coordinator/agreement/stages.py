"""The two cheap stages: a model that answers the questions itself, and a student that learns to."""

import os
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy import linalg, optimize, special

from .certify import Floats, Ints

# A student keeps only its newest examples, which bounds the time and memory of a fit.
MOST_EXAMPLES = 2**15
# With more examples than this, the kernel is taken only against this many of them (the Nyström method).
_LANDMARKS = 2048
_MOST_HELD_OUT = 2048
# Each question takes the ridge penalty with the least leave-one-out error.
_PENALTIES = (0.08, 1.5)


class RowCache:
    """An array for each row of a file, computed when it is first read, and kept in a memory-mapped temporary file."""

    def __init__(
        self, rows: int, compute: Callable[[Ints], Iterable[Floats | None]], dtype: str, folder: Path | None
    ) -> None:
        """`compute` gives the arrays of some rows in their order, or None where it cannot."""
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

    def __init__(self, read: Callable[[Ints], Floats], spans: Sequence[slice], examples: Sequence[Floats] = ()) -> None:
        """The options of all questions stand side by side, and `spans` holds each question's columns."""
        self._read, self._spans, self.examples = read, spans, examples
        # What the stage has learned.
        self.head: dict[str, Floats] = {}

    def probabilities(self, rows: Ints) -> Floats:
        return np.broadcast_to(self._read(rows), (len(rows), self._spans[-1].stop))

    def learn(self, rows: Ints, answers: Floats) -> Floats:
        """Takes the reference's answers. Gives each row's probabilities as they would be without that row's answer."""
        return self.probabilities(rows)


class Student(Stage):
    """Kernel ridge regression from the embeddings that `read` gives to the reference's probabilities.

    An example is a row's embedding, followed by its answers.
    """

    def probabilities(self, rows: Ints) -> Floats:
        landmarks, width, weights, bias = (self.head[name] for name in ("landmarks", "width", "weights", "bias"))
        vectors = _unit(np.broadcast_to(self._read(rows), (len(rows), landmarks.shape[1])))
        return self._softmax(_kernel(vectors, landmarks, width) @ weights + bias)

    def learn(self, rows: Ints, answers: Floats) -> Floats:
        held_out, taken = np.full_like(answers, np.nan), _spread(len(rows), MOST_EXAMPLES)
        new = np.hstack([self._read(rows[taken]), answers[taken]])
        if (usable := ~np.isnan(new).any(1)).any():
            self.examples = [np.vstack([*self.examples, new[usable]], dtype=np.float32)[-MOST_EXAMPLES:]]
            vectors, answers = np.hsplit(self.examples[0], [-answers.shape[1]])
            held_out[taken[usable]] = self._fit(_unit(vectors), answers, usable.sum())
        return held_out

    def _fit(self, vectors: Floats, answers: Floats, newest: int) -> Floats:
        """Sets `head`, and gives its leave-one-out probabilities for the `newest` examples, which come last."""
        landmarks = vectors[_spread(len(vectors), _LANDMARKS)]
        # 1 - the mean cosine, which suits the kernel to any embedding model.
        width = np.maximum(1 - np.square(vectors.mean(0)).sum(), np.float32(1e-2))
        identity = np.eye(len(landmarks), dtype=np.float32)
        root = linalg.cholesky(_kernel(landmarks, landmarks, width) + 1e-2 * identity, lower=True)
        features = linalg.solve_triangular(root, _kernel(vectors, landmarks, width).T, lower=True, overwrite_b=True)
        older = len(vectors) - newest
        bias, held = answers.mean(0), np.r_[_spread(older, _MOST_HELD_OUT), older : len(vectors)]
        gram, moments, targets = features @ features.T, features @ (answers - bias), answers[held]

        fits = []
        for penalty in _PENALTIES:
            factor = linalg.cholesky(gram + penalty * identity, lower=True)
            solution = linalg.cho_solve((factor, True), moments)
            leverage = np.square(linalg.solve_triangular(factor, features[:, held], lower=True)).sum(0)
            fits.append((solution, (targets - bias - features[:, held].T @ solution) / (1 - leverage[:, None])))

        weights, scores = np.empty_like(moments), np.empty_like(targets)
        for span in self._spans:
            solution, residuals = min(fits, key=lambda each, span=span: np.square(each[1][:, span]).sum())
            left_out = targets[:, span] - residuals[:, span]
            scale = _sharpness(left_out, targets[:, span])
            weights[:, span], scores[:, span] = scale * solution[:, span], scale * left_out
            bias[span] *= scale
        weights = linalg.solve_triangular(root.T, weights)
        self.head = {"landmarks": landmarks, "width": width, "weights": weights, "bias": bias}
        return self._softmax(scores[len(held) - newest :])

    def _softmax(self, scores: Floats) -> Floats:
        return np.hstack([special.softmax(scores[:, span], axis=1) for span in self._spans])


def _spread(count: int, most: int) -> Ints:
    """At most `most` indices below `count`, evenly spaced."""
    return np.linspace(0, count - 1, min(count, most)).astype(int)


def _unit(vectors: Floats) -> Floats:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)


def _kernel(vectors: Floats, landmarks: Floats, width: Floats) -> Floats:
    """`[vectors, landmarks]`: exp((cosine - 1) / width)"""
    similarity = vectors @ (landmarks / width).T
    similarity -= 1 / width
    return np.exp(similarity, out=similarity)


def _sharpness(scores: Floats, targets: Floats) -> float:
    """The factor that brings `softmax(factor * scores)` nearest to the targets, by cross-entropy."""

    def loss(factor: float) -> float:
        return -(targets * special.log_softmax(float(factor) * scores, axis=1)).sum()

    best: Any = optimize.minimize_scalar(loss, bounds=(0.1, 40), options={"xatol": 0.02})
    return float(best.x)
