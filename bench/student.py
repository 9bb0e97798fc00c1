"""How few rows `--student` leaves to the reference. A table's labels stand in for the reference's answers."""

import csv
import time
from collections.abc import Iterator
from contextlib import closing

import numpy as np

from ..coordinator.agreement.embedder import Embedder
from ..coordinator.agreement.shortcut import File, Shortcut, side_by_side
from ..coordinator.agreement.stages import RowCache, Student
from ..protocol.errors import StartupError
from .report import Row
from .studies import Study


def student(study: Study) -> Iterator[Row]:
    """A row for `--seed`, or else for each of five seeds."""
    if not (study.rows and study.student and study.agreement and 0 < study.agreement < 1):
        raise StartupError("--study student needs --rows FILE, --student MODEL, and --agreement A between 0 and 1")
    try:
        with study.rows.open(newline="", encoding="utf-8-sig") as file:
            texts, names = zip(*((row["text"], row["label"]) for row in csv.DictReader(file, restval="")), strict=True)
    except (OSError, ValueError, KeyError, csv.Error) as error:
        raise StartupError(f"--rows takes a CSV in UTF-8 with the columns `text` and `label`: {error}") from None
    options, labels = np.unique(names, return_inverse=True)
    answers = np.eye(max(2, len(options)), dtype=np.float32)
    questions, file = (
        side_by_side([(False, len(answers))]),
        File(np.arange(len(texts)), lambda x, _: answers[labels[x]]),
    )
    with closing(Embedder(study.student, study.settings.device)) as embedder:
        vectors = RowCache(len(texts), lambda rows: embedder.vectors(texts[row] for row in rows), "f2", None)
        vectors.fill(file.first)
    for seed in range(5) if study.seed is None else [study.seed]:
        stage, since = Student(vectors.read, [questions[0].span]), time.perf_counter()
        (outcome,) = Shortcut(file, stage, questions, study.agreement, seed).run()
        seconds, cheap = time.perf_counter() - since, np.flatnonzero(outcome.cheap)
        blocks = (cheap[start : start + 4096] for start in range(0, len(cheap), 4096))
        errors = sum(int((stage.probabilities(rows).argmax(1) != labels[rows]).sum()) for rows in blocks)
        shares = {"reference_share": 1 - len(cheap) / len(texts), "agreement": 1 - errors / len(texts)}
        yield {"seed": seed, "rows": len(texts), **shares, "fit_and_certify_s": seconds}
