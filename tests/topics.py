"""A table of tickets, and scripted models whose answers about them can be learned."""

import json
import os
from pathlib import Path

from services import Stage

QUESTIONS = {
    "team": {"type": "choice", "instructions": "Who handles it?", "criteria": ["billing", "tech", "sales"]},
    "urgent": {"type": "noul", "instructions": "Is it urgent?"},
    "anger": {"type": "score", "instructions": "How angry is it?", "criteria": ["calm", "cross", "furious"]},
}
ROWS = 1200
STUDENT = ["--student", "student", "--agreement", 0.9, "--seed", 0]


def enter_folder(tmp_path, monkeypatch):
    """Makes it the working folder, with the models `k` and `student`, and the inputs `in.csv` and `q.json`."""
    paths = [str(Path(__file__).parent / "coordinator/agreement/worker"), Stage(tmp_path).environment["PYTHONPATH"]]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(paths))
    monkeypatch.chdir(tmp_path)
    for name in ("k", "student"):
        Path(name).mkdir()
    modules = [("", "Transformer"), ("1_Pooling", "Pooling")]
    listed = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in modules]
    Path("student/modules.json").write_text(json.dumps(listed))
    Path("student/1_Pooling").mkdir()
    Path("student/1_Pooling/config.json").write_text(
        '{"word_embedding_dimension": 48, "pooling_mode_mean_tokens": true}'
    )
    write_inputs(range(ROWS))


def write_inputs(tickets, questions=QUESTIONS):
    Path("in.csv").write_text("text\n" + "".join(f"ticket {ticket}\n" for ticket in tickets))
    Path("q.json").write_text(json.dumps(questions))
