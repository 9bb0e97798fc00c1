"""Made-up results of two models whose skill and over-confidence are known."""

import io
import json

import numpy as np
from duoscore.coordinator.evaluation import sources
from duoscore.coordinator.supervision.settings import CoordinatorSettings
from duoscore.protocol import answers
from duoscore.protocol.question_fit import question_digest
from duoscore.protocol.questions import Question
from pydantic import TypeAdapter
from rich.console import Console
from services import QUESTIONS

WIRE = QUESTIONS | {"topic": {"type": "choice", "criteria": dict.fromkeys("edcba")}}
ASKED = TypeAdapter(dict[str, Question]).validate_python(WIRE)
ORIGIN = {"saved": 1, "K": {"name": "big", "format": "chat"}, "U": {"name": "small"}, "calibrated": False}


def result(line, k, u, gold, asked=ASKED, confidence=None, **fields):
    """`k` and `u` map question ids to probabilities."""
    asked = {name: asked[name] for name in k}
    given = {
        role: {name: answers.answer(asked[name], p[name], confidence=confidence) for name in asked}
        for role, p in (("K", k), ("U", u))
    }
    given["Duo"] = answers.mix(asked, list(given.values()))
    row = {role: {"answers": {name: each.model_dump() for name, each in given[role].items()}} for role in given}
    row["Duo"]["model"] = "big+small"
    row["question_digests"] = {name: question_digest(vars(question)) for name, question in asked.items()}
    return {"status": "ok", "id": f"r{line}", **row, "line": line, "gold": gold, "state": f"state {line}", **fields}


def results(count, skills=(1.5, 1.0), temperatures=(1, 1), seed=0, asked=ASKED, leans=None, **fields):
    """Each model sees the gold through noise of its own, and is calibrated once divided by its temperature.

    `leans` maps question ids to what both models wrongly add to the logit of the first option.
    """
    random, rows = np.random.default_rng(seed), []
    for line in range(1, count + 1):
        gold, opinions = {}, ({}, {})
        for name, question in asked.items():
            right, each = random.integers(len(question.options)), np.eye(len(question.options))
            gold[name] = question.options[right]
            for p, skill, temperature in zip(opinions, skills, temperatures, strict=True):
                seen = random.normal(size=len(each)) + skill * each[right]
                weights = np.exp(skill * temperature * (seen - seen.max()) + (leans or {}).get(name, 0) * each[0])
                p[name] = (weights / weights.sum()).tolist()
        rows.append(result(line, *opinions, gold, asked, **fields))
    return rows


def alone(rows):
    """The saved results of K without U."""
    return [ORIGIN | {"U": None}, *(row | {"U": None, "Duo": row["K"]} for row in rows)]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def load(path, rows, **settings):
    source = sources.Input(write(path, rows), keep_states=True)
    return sources.load(source, CoordinatorSettings.of(**settings), Console(file=io.StringIO()))
