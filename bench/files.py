"""Rows a second through `duoscore score` itself, from a CSV file to a file of results."""

import csv
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

from ..protocol.cli.options import as_arguments
from ..protocol.errors import StartupError
from ..protocol.settings import Settings
from .prose import Prose
from .workloads import FileWorkload


def measure(settings: Settings, workload: FileWorkload, prose: Prose) -> dict[str, Any]:
    """A row of the table. Loading the models is not timed."""
    rows, shared = workload.rows(prose), workload.shared(prose)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with (folder / "rows.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([["id", "text"], *enumerate(rows)])
        (folder / "questions.json").write_text(json.dumps(shared["questions"]))
        (folder / "system.txt").write_text(shared.get("_system", ""), encoding="utf-8")
        order = ["--system-file", folder / "system.txt"] if workload.rubric else ["--prompt-order=question-first"]
        files = [
            folder / "rows.csv",
            "--questions",
            folder / "questions.json",
            "--state=text",
            "-o",
            folder / "out.jsonl",
        ]
        command = [sys.executable, "-m", "duoscore.coordinator", "score", *files, *order, *as_arguments(settings)]
        done = subprocess.run(command, stderr=subprocess.PIPE, text=True)
        if done.returncode or not (summary := re.search(r"requests in ([\d.]+) s", done.stderr)):
            raise StartupError(f"{workload.name} failed: {done.stderr.strip().splitlines()[-1]}")
        ran = [json.loads(line)["optimization"] for line in (folder / "out.jsonl").read_bytes().splitlines()]
    return {
        "workload": workload.name,
        "rows": len(ran),
        "rows/s": len(ran) / max(float(summary[1]), 0.1),
        "computed tokens a row": fmean(each["k_route"]["computed_tokens"] for each in ran),
        "cached": fmean(each["k_route"]["cached_tokens"] for each in ran),
        "rows a batch": len(ran) / sum(1 / each["batch_requests"] for each in ran),
    }
