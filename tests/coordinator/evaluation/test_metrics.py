import numpy as np
import pytest
from duoscore.coordinator.evaluation import intervals, phrases
from duoscore.coordinator.evaluation.cascade import Cascade
from duoscore.coordinator.evaluation.compare import compare
from duoscore.coordinator.evaluation.metrics import LabelScores
from duoscore.coordinator.evaluation.summary import evaluate
from duoscore.protocol import answers
from duoscore.protocol.replies import Mix
from labelled import ASKED, ORIGIN, load, result, results
from scipy import stats
from sklearn import calibration, metrics


@pytest.fixture
def path(tmp_path):
    return tmp_path / "results.jsonl"


def answers_of(row, role):
    return Mix(model="", answers=row[role]["answers"]).answers


def oracle(rows, role, names):
    golds, picks, tops, losses, briers = [], [], [], [], []
    for name in names:
        classes = range(len(ASKED[name].options))
        p = np.array([answers.probabilities(answers_of(row, role)[name]) for row in rows])
        gold = [ASKED[name].options.index(row["gold"][name]) for row in rows]
        golds += [f"{name}={index}" for index in gold]
        picks += [f"{name}={index}" for index in p.argmax(axis=1)]
        tops += p.max(axis=1).tolist()
        losses.append(metrics.log_loss(gold, p, labels=classes))
        briers.append(metrics.brier_score_loss(gold, p, labels=classes))
    right, sure = calibration.calibration_curve(np.array(golds) == np.array(picks), tops, n_bins=10)
    counts = np.histogram(tops, 10, (0, 1))[0]
    return {
        "accuracy": metrics.accuracy_score(golds, picks),
        "macro_f1": metrics.f1_score(golds, picks, average="macro"),
        "log_loss": np.mean(losses),
        "brier": np.mean(briers),
        "calibration_error": np.average(abs(right - sure), weights=counts[counts > 0]),
    }


@pytest.mark.parametrize("count", [4, 300])
def test_the_metrics_equal_scikit_learns(path, count):
    certain_and_wrong = {name: np.eye(len(question.options))[0].tolist() for name, question in ASKED.items()}
    gold = {name: question.options[1] for name, question in ASKED.items()}
    rows = [*results(count, temperatures=(2, 0.5)), result(count + 1, certain_and_wrong, certain_and_wrong, gold)]
    found = evaluate(load(path, rows))
    groups = [(found.overall, list(ASKED)), *((group, [group.name]) for group in found.by_question)]
    groups += [(group, [name for name in ASKED if ASKED[name].type == group.type]) for group in found.by_type]
    assert len(groups) == 1 + 4 + 3
    for group, names in groups:
        for role in ("K", "U", "Duo"):
            values = {name: estimate.value for name, estimate in group.models[role]}
            assert values == pytest.approx(oracle(rows, role, names), abs=1e-12)
            assert all(each.low <= each.value <= each.high for _, each in group.models[role] if each.low)


def test_ties_are_broken_as_in_the_reply(path):
    k, u = {"topic": [0.5, 0, 0, 0.5, 0]}, {"topic": [0, 0.5, 0.5, 0, 0]}
    run = load(path, [row := result(1, k, u, {"topic": "a"})])
    assert [run.option(run.picks[role][0]) for role in run.p] == ["e", "d", "b"]
    assert [row[role]["answers"]["topic"]["choice"] for role in run.p] == ["e", "d", "b"]


def test_with_one_label_a_request_the_test_is_the_paired_t_test():
    a, b = np.random.default_rng(0).normal(size=(2, 40))
    ours, theirs = intervals.difference(a - b, np.arange(40)), stats.ttest_rel(a, b)
    assert (ours.p, ours.low, ours.high) == pytest.approx((theirs.pvalue, *theirs.confidence_interval()))


def test_intervals_cover_although_a_requests_labels_err_together():
    random, request = np.random.default_rng(0), np.arange(40).repeat(10)
    trials = [(random.random(400) < random.beta(1.4, 0.6, 40)[request]).astype(float) for _ in range(500)]
    for interval in (intervals.share, intervals.mean):
        estimates = [interval(hits, request) for hits in trials]
        assert 0.92 < np.mean([each.low <= 0.7 <= each.high for each in estimates]) < 0.98
    assert intervals.share(np.ones(20), np.arange(20)).low < 0.85
    assert intervals.share(np.ones(20), np.zeros(20, int)).low is None


@pytest.mark.parametrize(
    ("count", "skills", "worth", "text"),
    [
        (300, (1.5, 1.5), "yes", "Duo beats K alone"),
        (300, (2, 0.1), "no", "worse than K alone"),
        (300, (0.1, 2), "yes", "U alone is better than Duo"),
        (30, (0, 0), "no", "only repeats K"),
        (30, (0.05, 0.05), "unclear", "could be chance"),
        (5, (0.1, 5), "unclear", "Too few"),
    ],
)
def test_the_verdict_follows_the_second_models_skill(path, count, skills, worth, text):
    verdict = evaluate(load(path, results(count, skills))).second_model
    assert verdict.worth_it == worth and text in verdict.text


@pytest.mark.parametrize("confidence", [None, answers.entropy_confidence])
def test_the_cascade_is_what_a_worker_would_do(path, confidence):
    route = {"prefix_tokens": 60, "computed_tokens": 100}
    timed = {"timings_ms": {"K": 200, "U": 20}, "optimization": {"batch_requests": 2, "k_route": route}}
    rows = results(60, confidence=confidence, **timed)
    right, cost = [], 0
    for row in rows:
        escalated = [name for name, given in answers_of(row, "U").items() if answers.sureness(given) < 0.2]
        cost += 10 + 60 * bool(escalated) + 10 * len(escalated)
        for name, question in ASKED.items():
            p = answers.probabilities(answers_of(row, "K" if name in escalated else "U")[name])
            right.append(question.options[np.argmax(p)] == row["gold"][name])
    cascade = Cascade(load(path, rows))
    point, (first, *_, last) = cascade.at(0.2), cascade.curve()
    assert (point.accuracy.value, point.cost) == pytest.approx((np.mean(right), cost / 6000))
    assert (first.escalated, first.cost, last.escalated, last.cost) == pytest.approx((0, 0.1, 1, 1.1))


def test_a_cascades_own_results_are_evaluated_without_k(path):
    rows = [row | {"K": None, "Duo": row["U"], "escalated": []} for row in results(3)]
    rows[0] |= {"K": {"answers": {"team": rows[0]["U"]["answers"]["team"]}}, "escalated": ["team"]}
    found = evaluate(load(path, rows))
    assert (list(found.overall.models), found.escalated, found.second_model) == (["U", "Duo"], 1 / 12, None)


def test_damaged_results_are_named_and_the_rest_are_used(path):
    rows = results(6)
    rows[1]["K"]["answers"]["urgent"]["noul"] = 1.5
    del rows[2]["U"]["answers"]["team"]
    rows[3]["Duo"] = "text"
    rows[4] = {"status": "error", "error": "too long", "line": 5}
    found = evaluate(load(path, [ORIGIN, *rows]))
    assert [problem.line for problem in found.problems] == [2, 3, 4, 5] and found.overall.requests == 2


def test_two_runs_are_paired_by_id_and_by_option(path):
    rows, others = results(20), results(20)[:1:-1]
    for row in others:
        row["line"] += 100
        for role in ("K", "U", "Duo"):
            topic = row[role]["answers"]["topic"]
            topic["probabilities"] = dict(reversed(topic["probabilities"].items()))
    urgent = others[0]["K"]["answers"]["urgent"]
    urgent["noul"] = 1 - urgent["noul"]
    others[1]["gold"]["team"] = {"billing": "tech", "tech": "billing"}[others[1]["gold"]["team"]]
    found = compare(load(path, rows), load(path, others), "other")
    assert (found.labels, found.unmatched) == (71, 10)
    assert (found.models["U"].largest_shift, found.models["U"].change.log_loss.p) == (0, 1)
    assert found.models["K"].answers_changed.value == 1 / 71
    assert found.models["K"].largest_shift == pytest.approx(abs(2 * urgent["noul"] - 1))


def test_only_equal_states_are_paired(path):
    rows = [row | {"id": None} for row in results(5)]
    run = load(path, rows)
    assert compare(run, load(path, [row | {"state": "another"} for row in rows]), "other").labels == 0
    assert compare(run, load(path, [row | {"line": row["line"] + 1} for row in rows]), "other").labels == 20
    numbered, typed = (load(path, [row | {"id": kind(row["line"])} for row in rows]) for kind in (int, str))
    assert compare(numbered, typed, "other").labels == 20


@pytest.mark.parametrize("count", [10, 300])
def test_the_calibration_error_of_a_perfect_model_is_foreseen(count):
    random, same = np.random.default_rng(0), np.zeros(count, int)
    sure = np.append(random.uniform(0.3, 1, count - 1), 1)
    trials = (random.random((300, count)) < sure).astype(float)
    errors = [LabelScores(same, same, same, hits, sure, sure, sure).metrics().calibration_error for hits in trials]
    assert np.mean([error.value for error in errors]) == pytest.approx(errors[0].if_perfect, rel=0.06)
    assert phrases.figure(errors[0]).note.endswith("if perfect")


def test_an_interval_without_width_is_left_out():
    same, request = np.zeros(9), np.arange(9)
    assert intervals.mean(same, request).low is intervals.difference(same, request).low is None
    assert phrases.with_interval(intervals.difference(same + 1, request)) == "1.000"
