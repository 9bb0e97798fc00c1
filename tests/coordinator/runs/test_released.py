"""The files in `released/` were written by the first release (ac4a36c) with the scripted worker. Never rewrite them.

`stopped.jsonl` is the first three lines of a run. The model's folder was replaced by `MODEL_FOLDER`.
"""

import json
from pathlib import Path

import pytest
from services import Stage, run

ARGUMENTS = ["in.csv", "--questions", "questions.yaml", "--target", "model", "--scorer", "model"]


@pytest.fixture
def model(stage, monkeypatch):
    (folder := stage.folder / "model").mkdir()
    for file in Path(__file__).parent.glob("released/ac4a36c/*"):
        (stage.folder / file.name).write_bytes(file.read_bytes().replace(b"MODEL_FOLDER", bytes(folder.resolve())))
    monkeypatch.chdir(stage.folder)
    return Stage(folder)


def test_json_lines_are_resumed(model):
    before = Path("stopped.jsonl").read_bytes()
    assert run("score", *ARGUMENTS, "-o", "stopped.jsonl", "--resume", "--force-opt", "best").returncode == 0
    after = Path("stopped.jsonl").read_bytes()
    assert after.startswith(before) and [json.loads(result)["line"] for result in after.splitlines()] == [*range(2, 12)]
    assert model.started() == list("3456789")
    # Its first rows do not tell these options, so a calibration on them must not check any.
    assert "_debias" in json.loads(Path("stopped.jsonl.run").read_text())["origin"]["unrecorded"]


def test_a_new_option_counts_as_its_default(model):
    done = run("score", *ARGUMENTS, "-o", "stopped.jsonl", "--resume", "--prompt-order", "question-first")
    assert done.returncode == 2 and b"--prompt-order (none, now question-first)" in done.stderr


def test_a_table_is_resumed_and_a_finished_one_is_left_alone(model):
    Path("stopped.jsonl").rename("stopped.csv.partial")
    Path("stopped.jsonl.run").rename("stopped.csv.run")
    expected = Path("finished.csv").read_bytes()
    for name in ("stopped.csv", "finished.csv"):
        assert run("score", *ARGUMENTS, "-o", name, "--resume").returncode == 0
        assert Path(name).read_bytes() == expected
    assert model.started() == list("3456789")


@pytest.mark.parametrize(("options", "log_loss"), [([], 0.6136352), (["--calibration", "calibration.json"], 0.6108643)])
def test_saved_replies_and_a_calibration_give_the_figures_that_the_release_gave(model, options, log_loss):
    done = run("eval", "saved.jsonl", *options, "--json", "-")
    assert done.returncode == 0
    assert json.loads(done.stdout)["overall"]["models"]["Duo"]["log_loss"]["value"] == pytest.approx(log_loss)
