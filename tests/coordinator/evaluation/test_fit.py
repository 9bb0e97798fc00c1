import io
import json
from pathlib import Path

import numpy as np
import pytest
from duoscore.coordinator.evaluation.fit import calibrate
from duoscore.coordinator.evaluation.terminal import show_gain
from duoscore.coordinator.files import Source
from duoscore.coordinator.files.results import result_line
from duoscore.protocol import answers
from duoscore.protocol.errors import StartupError
from duoscore.protocol.replies import Mix
from duoscore.protocol.settings import Limits
from labelled import ASKED, ORIGIN, load, result, results, write
from rich.console import Console


def fitted(tmp_path, rows, tolerance=0.01):
    run = load(tmp_path / "results.jsonl", [ORIGIN, *rows])
    return run, calibrate(run, run.origin, tolerance)


def test_temperatures_are_recovered_and_the_gain_holds_out(tmp_path):
    _, gain = fitted(tmp_path, results(800, skills=(1.5, 0.7), temperatures=(3, 0.4)))
    for model, temperature in ((gain.calibration.K, 3), (gain.calibration.U, 0.4)):
        assert model.temperatures == pytest.approx(dict.fromkeys(["noul", "choice", "score"], temperature), rel=0.2)
    assert gain.calibration.weight > 0.8
    assert all(change.log_loss.high < 0 for change in gain.after_less_before.values())
    assert gain.second_model.duo_less_k.log_loss.sign <= 0
    assert 0 < gain.cascade.escalated < 1 and gain.cascade.accuracy_less_k.high > -0.01


def test_the_gain_is_not_measured_on_what_was_fitted(tmp_path):
    """Each state is there five times. Were twins parted, the models' guesses could be fitted to the held-out gold."""
    rows = results(10, temperatures=(2, 2), seed=1)
    gains = [fitted(tmp_path, rows * copies) for copies in (1, 5)]
    for run, gain in gains:
        seen = -np.log(run.calibrated(gain.calibration).p["K"][run.gold]).mean()
        assert gain.after[0].models["K"].log_loss.value > seen + 0.02
    with pytest.raises(StartupError, match="different states, not 9"):
        fitted(tmp_path, rows[:9] * 5)


def test_the_threshold_follows_the_drafters_skill_and_the_tolerance(tmp_path):
    assert fitted(tmp_path, results(60, skills=(0.1, 3)))[1].calibration.threshold == 0
    assert fitted(tmp_path, results(60, skills=(3, 0.1)))[1].cascade.escalated > 0.9
    assert fitted(tmp_path, results(60, skills=(3, 0.1)), tolerance=1)[1].calibration.threshold == 0


def test_few_labels_that_are_all_right_do_not_make_a_model_certain(tmp_path):
    rows = [result(line, {"urgent": [0.6, 0.4]}, {"urgent": [0.0, 1.0]}, {"urgent": True}) for line in range(1, 11)]
    calibration = fitted(tmp_path, rows)[1].calibration
    assert 0.1 < calibration.K.temperatures["noul"] < 1 and calibration.U.temperatures == {}


def test_saved_results_are_calibrated_as_a_worker_would(tmp_path):
    rows = results(30, temperatures=(3, 0.4))
    run, gain = fitted(tmp_path, rows)
    expected = []
    for row in rows:
        opinions = [
            {
                name: gain.calibration.apply(role, ASKED[name], given, None)
                for name, given in Mix(model="", **row[role]).answers.items()
            }
            for role in ("K", "U")
        ]
        for given in answers.mix(ASKED, opinions, gain.calibration.weight).values():
            expected += answers.probabilities(given)
    assert run.calibrated(gain.calibration).p["Duo"] == pytest.approx(expected, abs=1e-12)


def test_equal_states_are_known_in_the_results_of_score(tmp_path):
    rows = results(3) * 5
    asked = Source(write(tmp_path / "in.jsonl", rows)).rows(Limits())
    replies = (json.dumps(row | {"state": None}, separators=(",", ":")).encode() for row in rows)
    scored = [json.loads(line) for line in map(result_line, asked, replies)]
    digests = [[case.digest for case in load(tmp_path / "out.jsonl", each).cases] for each in (scored, rows)]
    assert digests[0] == digests[1] and len(set(digests[0])) == 3


def test_guessed_models_have_no_fingerprint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("big").mkdir()
    Path("big/model.safetensors").write_text("retrained since")
    model = load(tmp_path / "out.jsonl", results(1)).origin.K
    assert (model.name, model.fingerprint) == ("big", None)


def test_a_calibration_that_costs_accuracy_says_so(tmp_path):
    gain = fitted(tmp_path, results(20, temperatures=(4, 4)))[1]
    change = gain.after_less_before["Duo"]
    fell = change.model_copy(update={"accuracy": change.accuracy.model_copy(update={"value": -0.05})})
    console = Console(file=io.StringIO(), width=200)
    console.print(show_gain(gain.model_copy(update={"after_less_before": {"Duo": fell}}), Path("out")))
    assert "5.0 points lower" in console.file.getvalue() and "Apply it" not in console.file.getvalue()
