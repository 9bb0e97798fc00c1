"""The student's head: kernel ridge regression from embeddings to the reference's probabilities."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import linalg, optimize, special

from .certify import Floats, Ints

# With more examples than this, the kernel is taken only against this many of them (the Nyström method).
_LANDMARKS = 2048
_MOST_HELD_OUT = 2048
# Each question takes the penalty with the least leave-one-out error.
_PENALTIES = (0.08, 1.5)


@dataclass(frozen=True)
class Head:
    """The options of all questions stand side by side, and `spans` holds each question's columns."""

    landmarks: Floats  # [landmarks, dimensions]
    width: Floats  # []
    weights: Floats  # [landmarks, options]
    bias: Floats  # [options]

    def probabilities(self, vectors: Floats, spans: Sequence[slice]) -> Floats:
        return _softmax(_kernel(vectors, self.landmarks, self.width) @ self.weights + self.bias, spans)


def fit(vectors: Floats, answers: Floats, spans: Sequence[slice], newest: int) -> tuple[Head, Floats]:
    """A head for unit `vectors`, and its leave-one-out probabilities for the `newest` examples, which come last."""
    landmarks = vectors[spread(len(vectors), _LANDMARKS)]
    # 1 - the mean cosine, which suits the kernel to any embedding model.
    width = np.maximum(1 - np.square(vectors.mean(0)).sum(), np.float32(1e-2))
    identity = np.eye(len(landmarks), dtype=np.float32)
    root = linalg.cholesky(_kernel(landmarks, landmarks, width) + 1e-2 * identity, lower=True)
    features = linalg.solve_triangular(root, _kernel(vectors, landmarks, width).T, lower=True, overwrite_b=True)
    older = len(vectors) - newest
    mean, held = answers.mean(0), np.r_[spread(older, _MOST_HELD_OUT), older : len(vectors)]
    gram, moments, targets = features @ features.T, features @ (answers - mean), answers[held]

    fits = []
    for penalty in _PENALTIES:
        factor = linalg.cholesky(gram + penalty * identity, lower=True)
        solution = linalg.cho_solve((factor, True), moments)
        leverage = np.square(linalg.solve_triangular(factor, features[:, held], lower=True)).sum(0)
        fits.append((solution, (targets - mean - features[:, held].T @ solution) / (1 - leverage[:, None])))

    weights, scores = np.empty_like(moments), np.empty_like(targets)
    for span in spans:
        solution, residuals = min(fits, key=lambda each, span=span: np.square(each[1][:, span]).sum())
        left_out = targets[:, span] - residuals[:, span]
        scale = _sharpness(left_out, targets[:, span])
        weights[:, span], scores[:, span] = scale * solution[:, span], scale * left_out
        mean[span] *= scale
    weights = linalg.solve_triangular(root.T, weights)
    return Head(landmarks, width, weights, mean), _softmax(scores[len(held) - newest :], spans)


def spread(count: int, most: int) -> Ints:
    """At most `most` indices below `count`, evenly spaced."""
    return np.linspace(0, count - 1, min(count, most)).astype(int)


def _kernel(vectors: Floats, landmarks: Floats, width: Floats) -> Floats:
    similarity = vectors @ (landmarks / width).T
    similarity -= 1 / width
    return np.exp(similarity, out=similarity)


def _sharpness(scores: Floats, targets: Floats) -> float:
    """The factor that brings `softmax(factor * scores)` nearest to the targets, by cross-entropy."""

    def loss(factor: float) -> float:
        return -(targets * special.log_softmax(float(factor) * scores, axis=1)).sum()

    best: Any = optimize.minimize_scalar(loss, bounds=(0.1, 40), options={"xatol": 0.02})
    return float(best.x)


def _softmax(scores: Floats, spans: Sequence[slice]) -> Floats:
    return np.hstack([special.softmax(scores[:, span], axis=1) for span in spans])
