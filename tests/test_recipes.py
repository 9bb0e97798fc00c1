"""Each recipe of docs/recipes.md, run as it is written, with a tiny checkpoint in place of its language models."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

ROOT = Path(__file__).parents[1]
RECIPES = dict(re.findall(r"^## (.*)\n((?:(?!## ).*\n)*)", (ROOT / "docs/recipes.md").read_text(), re.MULTILINE))


def table(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))


def triaged(folder, _):
    rows = table(folder / "results.csv")
    assert len(rows) == 12 and rows[0]["subject"] == "Charged twice"
    assert {row["team.decision"] for row in rows} == {"review"}
    assert "refund" in (folder / "report.html").read_text()


def judged(folder, _):
    rows = table(folder / "judged.csv")
    assert len(rows) == 4 and all(row["better"] in ("A", "B") and row["better.order_decided"] for row in rows)


def reranked(_, printed):
    assert len(printed) == 2 and "reset your password" in printed[0]


def tabulated(_, printed):
    assert printed[0].split() == ["subject", "urgent", "topic"] and len(printed) == 13


def replaced(_, printed):
    ready, reply = map(json.loads, printed)
    assert ready["ready"] and reply["Duo"]["model"] == "reax13"


def reused(folder, _):
    first, second = (pq.read_table(folder / f"week{week}.parquet")["refund"].to_pylist() for week in (1, 2))
    assert (len(first), len(second), second[:8]) == (8, 12, first)


def certified(folder, _):
    assert [row["team.escalated"] for row in table(folder / "labels.csv")] == ["True"] * 12


def evidenced(folder, printed):
    _, start, end = printed[0].split()
    assert printed[1:] == ((folder / "LICENSE").read_text()[int(start) : int(end)] + "\n").splitlines()


CHECKS = {
    "Triage a CSV": triaged,
    "Score each week's file": reused,
    "Score a large file": certified,
    "Find the evidence in a long document": evidenced,
    "Judge pairs": judged,
    "Rerank for retrieval": reranked,
    "Use a notebook": tabulated,
    "Replace the REAX worker": replaced,
}


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_does_what_it_says(checkpoints, tmp_path, name):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    shutil.copy(ROOT / "LICENSE", tmp_path)
    languages, blocks = zip(*re.findall(r"```(sh|python)\n(.*?)```", RECIPES[name], re.DOTALL), strict=True)
    script = re.sub(r"HuggingFaceTB/[\w.-]+", checkpoints("llama"), "".join(blocks))
    interpreter = ["bash", "-e"] if languages[0] == "sh" else [sys.executable]
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run([*interpreter, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    CHECKS[name](tmp_path, done.stdout.splitlines())
