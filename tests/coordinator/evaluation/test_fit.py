import io
from pathlib import Path

import numpy as np
import pytest
from duoscore.coordinator.evaluation.document import for_terminal
from duoscore.coordinator.evaluation.fit import calibrate
from duoscore.coordinator.evaluation.gain_report import blocks
from duoscore.coordinator.evaluation.thresholds import Targets
from duoscore.coordinator.runs.run import result_of
from duoscore.coordinator.tables import Source
from duoscore.protocol import answers
from duoscore.protocol.errors import StartupError
from duoscore.protocol.question_fit import question_digest
from duoscore.protocol.questions import Choice, Noul
from duoscore.protocol.replies import Mix
from duoscore.protocol.settings import Limits
from labelled import ASKED, ORIGIN, load, result, results, write
from rich.console import Console

OTHER = ASKED | {"urgent": Noul(instructions="Is it spam?")}


def fitted(tmp_path, rows, tolerance=0.01, **more):
    run = load(tmp_path / "results.jsonl", [ORIGIN, *rows])
    return run, calibrate(run, run.origin, tolerance, **more)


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


def test_a_questions_lean_is_removed_and_the_others_are_left_alone(tmp_path):
    asked = {name: Noul(instructions=f"Is it {name}?") for name in ("keen", "shy", "fair")}
    _, gain = fitted(tmp_path, results(500, temperatures=(2, 2), asked=asked, leans={"keen": 5, "shy": -3}))
    scalings = [fit.K for fit in gain.calibration.questions.values()]
    assert [each.bias["true"] - each.bias["false"] for each in scalings] == pytest.approx([-2.5, 1.5, 0], abs=0.4)
    assert [each.temperature for each in scalings] == pytest.approx([2] * 3, rel=0.2)
    keen = gain.by_question[0]
    assert keen.after.models["K"].accuracy.value > keen.before.models["K"].accuracy.value + 0.05


def test_a_question_with_few_labels_stays_near_its_type(tmp_path):
    asked = {name: Noul(instructions=f"Is it {name}?") for name in ("common", "rare")}
    rows = results(400, temperatures=(3, 3), asked={"common": asked["common"]})
    rows += results(12, temperatures=(0.3, 0.3), asked={"rare": asked["rare"]})
    own = fitted(tmp_path, rows[400:])[1].calibration.questions["rare"].K.temperature
    common, rare = (fit.K.temperature for fit in fitted(tmp_path, rows)[1].calibration.questions.values())
    assert 1.5 * own < rare < common


def test_many_options_with_few_labels_learn_no_bias_from_noise(tmp_path):
    asked = {"intent": Choice(criteria=dict.fromkeys(f"intent_{n}" for n in range(77)))}
    gain = fitted(tmp_path, results(150, skills=(3, 3), asked=asked))[1]
    assert max(map(abs, gain.calibration.questions["intent"].K.bias.values())) < 0.3
    assert gain.after_less_before["K"].log_loss.value < 0.02


def reworded(row):
    """The row as if `urgent` had asked something else."""
    return row | {"question_digests": row["question_digests"] | {"urgent": question_digest(vars(OTHER["urgent"]))}}


def test_saved_results_are_calibrated_as_a_worker_would(tmp_path):
    rows = results(100, temperatures=(3, 0.4), leans={"urgent": 2, "topic": 2})
    calibration = fitted(tmp_path, rows, targets=Targets(0.6))[1].calibration
    (file := tmp_path / "calibration.json").write_text(calibration.model_dump_json())
    rows[:7] = map(reworded, rows[:7])
    expected, decisions, warned = [], [], 0
    for row in rows:
        fits, warnings = calibration.fits(OTHER if row["line"] <= 7 else ASKED)
        opinions = [
            {
                name: calibration.apply(role, ASKED[name], given, None, fits.get(name))
                for name, given in Mix(model="", **row[role]).answers.items()
            }
            for role in ("K", "U")
        ]
        warned += bool(warnings)
        for given in calibration.decided("Duo", answers.mix(ASKED, opinions, calibration.weight), fits).values():
            expected += answers.probabilities(given)
            decisions.append(given.decision == "accept")
    run = load(tmp_path / "again.jsonl", [ORIGIN, *rows], calibration=file)
    assert run.p["Duo"] == pytest.approx(expected, abs=1e-12)
    assert run.accepted["Duo"].tolist() == decisions and 0 < sum(decisions) < len(decisions)
    assert run.warned.replies == warned == 7 and "'urgent' is not the one that was calibrated" in run.warned.first
    with pytest.raises(StartupError, match="does not record how 'urgent' was worded"):
        load(tmp_path / "old.jsonl", [ORIGIN, rows[0] | {"question_digests": {}}], calibration=file)


@pytest.mark.parametrize(
    ("change", "reason"),
    [(reworded, "wording differs from row to row"), (lambda row: row | {"question_digests": {}}, "do not record")],
)
def test_a_question_without_one_known_wording_is_fitted_only_on_request(tmp_path, change, reason):
    rows = results(20)
    rows[3] = change(rows[3])
    gain = fitted(tmp_path, rows)[1]
    assert "urgent" not in gain.calibration.questions and reason in gain.by_question[0].unfitted
    calibration = fitted(tmp_path, rows, match_by_id=True)[1].calibration
    assert "urgent" in calibration.fits(OTHER)[0]


def test_an_id_with_other_options_or_few_labels_is_never_fitted(tmp_path):
    rows = results(12) + results(3, asked={"team": ASKED["topic"], "rare": ASKED["urgent"]})
    gain = fitted(tmp_path, rows, match_by_id=True)[1]
    reasons = {each.after.name: each.unfitted for each in gain.by_question if each.unfitted}
    assert list(reasons) == ["team", "rare"] and "different options" in reasons["team"] and "10" in reasons["rare"]
    assert list(gain.calibration.questions) == ["urgent", "anger", "topic"]
    assert gain.calibration.tempered == {"team": None, "rare": question_digest(vars(ASKED["urgent"]))}


def test_equal_states_are_known_in_the_results_of_score(tmp_path):
    rows = results(3) * 5
    asked = Source(write(tmp_path / "in.jsonl", rows)).rows(Limits())
    scored = list(map(result_of, asked, (row | {"state": None} for row in rows)))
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
    console.print(for_terminal(blocks(gain.model_copy(update={"after_less_before": {"Duo": fell}}), Path("out"))))
    assert "5.0 points lower" in console.file.getvalue() and "Apply it" not in console.file.getvalue()
