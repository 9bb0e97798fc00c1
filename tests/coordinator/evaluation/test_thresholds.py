import json

import numpy as np
import pytest
from duoscore.coordinator.evaluation.fit import calibrate
from duoscore.coordinator.evaluation.summary import evaluate
from duoscore.coordinator.evaluation.thresholds import Targets, lowest_threshold
from duoscore.protocol.errors import StartupError
from labelled import ASKED, ORIGIN, alone, load, result, results, write
from scipy import stats
from services import run

MODEL = {"skills": (1.8, 1), "temperatures": (2, 1), "leans": {"urgent": 2, "topic": 1}}
TWO = {name: ASKED[name] for name in ("urgent", "topic")}
PRECISION, RECALL = Targets(precision=0.95), Targets(recall=0.95)


def test_thresholds_for_95_percent_are_found_and_reach_it_on_fresh_data(tmp_path):
    fresh = load(tmp_path / "fresh.jsonl", alone(results(6000, seed=10, asked=TWO, **MODEL)))
    assert all(group.models["K"].accuracy.value < 0.93 for group in evaluate(fresh).by_question)
    nouls, choices = [], []
    for seed in range(10):
        labelled = load(tmp_path / "labelled.jsonl", alone(results(1000, seed=seed, asked=TWO, **MODEL)))
        calibration = calibrate(labelled, labelled.origin, 0.01, PRECISION).calibration
        for options, group in zip((nouls, choices), evaluate(fresh.calibrated(calibration)).by_question, strict=True):
            options += group.details["K"].accepted.values()
    assert (len(nouls), len(choices)) == (20, 50)
    found = [option for option in nouls + choices if option.precision]
    # A fifth of the labels can seldom support an option of the choice, so only the noul's sides count here.
    assert sum(not option.precision for option in nouls) <= 1, "it declines too often"
    assert sum(option.precision.value < 0.95 for option in found) <= 0.1 * len(found), "its thresholds miss too often"
    assert np.mean([option.coverage for option in nouls]) > 0.2, "accepting next to nothing would be precise too"


def trials(count, right, targets, seed, lowest=0.5):
    """How many of 1,000 samples get a threshold. The confidences say nothing about which answers are right."""
    random = np.random.default_rng(seed)
    samples = ((random.uniform(lowest, 1, count), 1.0 * (random.random(count) < right)) for _ in range(1000))
    return sum(lowest_threshold(*sample, targets) is not None for sample in samples)


@pytest.mark.parametrize("count", [59, 80, 500, 2000])
def test_a_precision_just_under_the_target_seldom_gets_a_threshold(count):
    assert trials(count, 0.949, PRECISION, count, lowest=0.9) <= 67


def test_a_true_99_percent_with_500_labels_mostly_gets_a_threshold_for_95():
    assert trials(500, 0.99, PRECISION, 0, lowest=0.98) >= 800


@pytest.mark.parametrize("yeses", [60, 500])
def test_a_recall_seldom_misses_and_is_found_where_it_holds(yeses):
    random = np.random.default_rng(yeses)

    def threshold(lost, tied):
        """The share `lost` of the yeses are answered no, as surely as the true noes."""
        wrong = random.binomial(yeses, lost)
        confidence = np.full(wrong + 300, 0.9) if tied else random.uniform(0.5, 1, wrong + 300)
        return lowest_threshold(confidence, 1.0 * (np.arange(wrong + 300) >= wrong), RECALL, yeses)

    assert sum(threshold(0.051, tied=True) is not None for _ in range(1000)) <= 67
    # A threshold t loses the share 0.2 * (1 - t) / 0.5 of the yeses.
    found = [threshold(0.2, tied=False) for _ in range(1000)]
    assert sum(t is not None and 0.4 * (1 - t) > 0.05 for t in found) <= 67 and found.count(None) < 100
    assert yeses < 500 or sum(threshold(0.01, tied=True) is not None for _ in range(1000)) >= 800


def test_the_test_is_scipys_and_equal_answers_are_not_parted():
    for wrong in range(8):
        passes = stats.binomtest(200 - wrong, 200, 0.95, alternative="greater").pvalue <= 0.05
        correct = 1.0 * (np.arange(300) < 200 - wrong)
        assert lowest_threshold(np.repeat([0.99, 0.61], [200, 100]), correct, PRECISION) == (0.8 if passes else None)
    assert [lowest_threshold(np.ones(n), np.ones(n), PRECISION) for n in (0, 58, 59)] == [None, None, 1]


def points_of(tmp_path, rows, targets=PRECISION):
    labelled = load(tmp_path / "labelled.jsonl", alone(rows))
    return calibrate(labelled, labelled.origin, 0.01, targets).by_question[0].operating_points["K"]


def screened(count, yeses, gold):
    """The first rows are answered yes, and the others no, more and more surely."""
    p = [{"urgent": [x, 1 - x]} for x in [0.99] * yeses + np.linspace(0.2, 0.001, count - yeses).tolist()]
    return [result(line, p[line], p[line], {"urgent": gold(line)}) for line in range(count)]


def test_many_right_noes_do_not_hide_wrong_yeses(tmp_path):
    points = points_of(tmp_path, screened(600, 30, lambda line: line < 24))
    assert (points["yes"].threshold, points["yes"].held_out.answers, points["yes"].missing_answers) == (None, 0, 29)
    assert points["no"].held_out.precision.value == 1 and points["no"].held_out.coverage > 0.7


def test_a_common_option_does_not_hide_a_rare_ones_mistakes(tmp_path):
    p = [{"team": [0.01, 0.99] if line < 80 else [0.99, 0.01]} for line in range(2000)]
    rows = [result(n, p[n], p[n], {"team": "tech" if n < 48 else "billing"}) for n in range(2000)]
    points = points_of(tmp_path, rows)
    assert (points["tech"].threshold, points["tech"].answers) == (None, 80) and points["billing"].threshold


def test_recall_holds_back_the_noes_among_which_yeses_hide(tmp_path):
    rows = screened(1500, 80, lambda line: line < 80 or (line < 400 and line % 16 == 0))
    precise, careful, both = (points_of(tmp_path, rows, x) for x in (PRECISION, RECALL, Targets(0.95, 0.95)))
    assert precise["no"].held_out.recall.value < 0.85 and list(careful) == ["no"] and both["yes"].threshold
    for point in (careful["no"], both["no"]):
        assert point.held_out.recall.value >= 0.95 and point.held_out.coverage > 0.6
    few = points_of(tmp_path, screened(200, 20, lambda line: line < 20), RECALL)["no"]
    assert (few.threshold, few.missing_yeses) == (None, 39)
    with pytest.raises(StartupError, match="--recall is for nouls"):
        points_of(tmp_path, results(20, asked={"team": ASKED["team"]}), RECALL)


def test_repeated_rows_support_no_more_than_they_do_once(tmp_path):
    points = points_of(tmp_path, results(20, skills=(6, 6), asked={"team": ASKED["team"]}) * 10).values()
    assert not any(point.threshold for point in points) and sum(point.answers for point in points) == 20


def test_the_command_reports_each_threshold_or_why_there_is_none(tmp_path):
    rows = results(200, skills=(4, 1), asked={"team": ASKED["team"]})
    rows += results(200, skills=(0.3, 0.3), asked={"weak": ASKED["team"]})
    rows += results(30, asked={"urgent": ASKED["urgent"]})
    saved, out = write(tmp_path / "saved.jsonl", [ORIGIN, *rows]), tmp_path / "calibration.json"
    done = run(
        "calibrate", saved, "-o", out, "--precision", "0.95", "--recall", "0.9", "--json", tmp_path / "gain.json"
    )
    shown, file = " ".join(done.stdout.decode().split()), json.loads(out.read_text())
    team, _, urgent = (
        x["operating_points"]["Duo"] for x in json.loads((tmp_path / "gain.json").read_text())["by_question"]
    )
    assert (file["version"], file["precision"], file["recall"]) == (3, 0.95, 0.9)
    assert file["questions"]["team"]["accept"]["Duo"] == {option: team[option]["threshold"] for option in team}
    assert f"team, tech {team['tech']['threshold']:.4f} {team['tech']['held_out']['precision']['value']:.3f}" in shown
    assert "weak, tech: even the surest of its" in shown and "more rows labelled yes" in shown
    assert f"urgent, yes: it needs at least {59 - urgent['yes']['answers']} more such answers" in shown
    assert file["questions"]["weak"]["accept"] == {each: {} for each in ("K", "U", "Duo", "cascade")}
    assert b"Accepted answer " in run("eval", saved, "--calibration", out).stdout
    assert b"leave out --calibration" in run("eval", saved, "--calibration", out, "--flips").stderr
    assert b"such as 0.95" in run("calibrate", saved, "-o", "-", "--recall", "95").stderr
