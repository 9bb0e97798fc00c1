"""Each folder of `released/` holds files that this release wrote with the scripted worker. Never rewrite them.

A stopped run has its first three rows. The model's folder was replaced by `MODEL_FOLDER`.
"""

import json
from pathlib import Path

import pytest
from duoscore.coordinator.commands.cli import app
from duoscore.coordinator.runs.store import manifest_of
from duoscore.coordinator.tables import Source
from duoscore.protocol.calibration import Calibration
from duoscore.protocol.provenance import Provenance
from duoscore.protocol.settings import Settings
from result_files import read_results
from services import Stage
from typer.testing import CliRunner

MODELS = ["--target", "model", "--scorer", "model"]
FIRST = ["in.csv", "--questions", "questions.yaml", *MODELS]
OPTIONS = [*MODELS, "--sparse-stride", "16", "--debias"]
SECOND = ["in.jsonl", *OPTIONS]


def run(*arguments):
    return CliRunner().invoke(app, list(arguments))


def restore(stage, monkeypatch, release):
    (folder := stage.folder / "model").mkdir()
    for file in (Path(__file__).with_name("released") / release).iterdir():
        (stage.folder / file.name).write_bytes(file.read_bytes().replace(b"MODEL_FOLDER", bytes(folder.resolve())))
    monkeypatch.chdir(stage.folder)
    return Stage(folder)


@pytest.fixture
def first(stage, monkeypatch):
    return restore(stage, monkeypatch, "ac4a36c")


@pytest.fixture
def second(stage, monkeypatch):
    model = restore(stage, monkeypatch, "53a8007")
    Path("model/model.safetensors").write_text("weights\n")
    Path("model/config.json").write_text("{}\n")
    return model


def log_loss(done):
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)["overall"]["models"]["Duo"]["log_loss"]["value"]


def test_json_lines_of_the_first_release_are_resumed(first):
    before = Path("stopped.jsonl").read_bytes()
    assert run("score", *FIRST, "-o", "stopped.jsonl", "--resume", "--force-opt", "best").exit_code == 0
    assert Path("stopped.jsonl").read_bytes().startswith(before)
    assert [result["line"] for result in read_results("stopped.jsonl")] == [*range(2, 12)]
    assert first.started() == list("3456789")
    # Its first rows do not tell these options, so a calibration on them must not check any.
    assert "_debias" in manifest_of(Path("stopped.jsonl")).provenance.unrecorded


def test_a_later_option_counts_as_its_default(first):
    done = run("score", *FIRST, "-o", "stopped.jsonl", "--resume", "--prompt-order", "question-first")
    assert done.exit_code == 2 and "--prompt-order (none, now question-first)" in done.stderr


def test_a_table_of_the_first_release_is_resumed_and_a_finished_one_is_left_alone(first):
    Path("stopped.jsonl").rename("stopped.csv.partial")
    Path("stopped.jsonl.run").rename("stopped.csv.run")
    expected = Path("finished.csv").read_bytes()
    for name in ("stopped.csv", "finished.csv"):
        assert run("score", *FIRST, "-o", name, "--resume").exit_code == 0
        assert Path(name).read_bytes() == expected
    assert first.started() == list("3456789")


@pytest.mark.parametrize(("options", "expected"), [([], 0.6136352), (["--calibration", "calibration.json"], 0.6108643)])
def test_saved_replies_of_the_first_release_give_its_figures(first, options, expected):
    assert log_loss(run("eval", "saved.jsonl", *options, "--json", "-")) == pytest.approx(expected)


def test_runs_of_the_second_release_are_resumed(second):
    before, table = Path("stopped.jsonl").read_bytes(), Path("finished.csv").read_bytes()
    for name in ("stopped.jsonl", "stopped.csv", "finished.csv"):
        assert run("score", *SECOND, "-o", name, "--resume").exit_code == 0
    assert Path("stopped.jsonl").read_bytes().startswith(before)
    assert [result["id"] for result in read_results("stopped.jsonl")] == [*range(6)]
    assert Path("stopped.csv").read_bytes() == Path("finished.csv").read_bytes() == table
    for name in ("stopped_save.jsonl", "saved.jsonl"):
        assert log_loss(run("eval", *SECOND, "--save", name, "--resume", "--json", "-")) == pytest.approx(0.7316553)
    assert second.started() == [3, 4, 5] * 3 and not list(Path().glob("*partial*"))


def test_a_resumed_run_keeps_a_state_that_a_new_run_would_refuse(second):
    Path("table.jsonl").write_bytes(Path("table.jsonl").read_bytes().splitlines(keepends=True)[0])
    score = ["score", "in.csv", "--questions", "questions.json", *OPTIONS, "-o"]
    assert "--state" in run(*score, "new.jsonl").stderr
    for _ in range(2):
        assert run(*score, "table.jsonl", "--resume").exit_code == 0
    assert len(read_results("table.jsonl")) == 4 and len(second.started()) == 3


@pytest.mark.parametrize(
    ("file", "options", "cause"),
    [
        ("model/config.json", [], "K's weights or configuration"),
        ("model/model.safetensors", [], "K's weights or configuration"),
        ("in.jsonl", [], "the input"),
        (None, ["--sparse-stride", "8"], "--sparse-stride (16, now none)"),
        (None, ["--scheme", "bf16"], "K's scheme (fp32, now bf16)"),
        (None, ["--calibration", "calibration.json"], "the calibration"),
    ],
)
def test_an_old_run_is_not_resumed_as_another(second, file, options, cause):
    if file:
        Path(file).write_bytes(Path(file).read_bytes() + b"\n")
    record = Path("stopped.jsonl.run").read_bytes()
    done = run("score", *SECOND, *options, "-o", "stopped.jsonl", "--resume")
    assert done.exit_code == 2 and cause in done.stderr and Path("stopped.jsonl.run").read_bytes() == record


CROSS_ENCODER = {"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Sigmoid"}}


@pytest.mark.parametrize(
    ("config", "template", "has_changed"),
    [
        ({}, "{{ messages }}", False),
        (CROSS_ENCODER, None, False),
        ({"problem_type": "regression"}, None, True),
        (CROSS_ENCODER, "{{ messages }}", True),
        (CROSS_ENCODER | {"id2label": {0: "a", 1: "b"}}, None, True),
    ],
)
def test_an_old_run_of_a_classifier_is_resumed_only_if_its_values_are_unchanged(second, config, template, has_changed):
    config = {"architectures": ["LlamaForSequenceClassification"], "id2label": {0: "a"}} | config
    Path("model/config.json").write_text(json.dumps(config))
    Path("model/tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    record = json.loads(Path("stopped.jsonl.run").read_text().replace('"chat"', '"classifier"'))
    record["facts"] = {name: fact for name, fact in record["facts"].items() if "weights" not in name}
    Path("in.jsonl").write_text('{"_kind": "classify", "input": "a"}\n' * 6)
    record["facts"]["the input"] = f"sha256:{Source(Path('in.jsonl')).digest()}"
    for role in "KU":
        record["origin"][role]["fingerprint"] = None
    Path("stopped.jsonl.run").write_text(json.dumps(record))
    second.set("classifier")
    done = run("score", *SECOND, "-o", "stopped.jsonl", "--resume")
    assert ("K's prompt version (1, now 2)" if has_changed else "Resuming after 3 rows") in done.stderr
    assert len(read_results("stopped.jsonl")) == (3 if has_changed else 6)


@pytest.mark.parametrize(("options", "expected"), [([], 0.7316553), (["--calibration", "calibration.json"], 0.7850588)])
def test_saved_replies_of_the_second_release_give_its_figures(second, options, expected):
    assert log_loss(run("eval", "saved.jsonl", *options, "--json", "-")) == pytest.approx(expected)


def test_its_calibration_still_fits_the_same_weights(second):
    now = Provenance.of(Settings(target="model", scorer="model"))
    Calibration.load("calibration.json").check_models(now.K, now.U)


@pytest.mark.parametrize("name", ["finished.csv", "saved.jsonl", "stopped.csv"])
def test_an_old_run_lacks_what_reuse_needs(second, name):
    done = run("score", *SECOND, "--reuse", name)
    assert done.exit_code == 2 and "is from an earlier release" in done.stderr and not second.pids()
