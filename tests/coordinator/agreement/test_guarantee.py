"""The guarantee, in seeded simulations of the product's own mechanism with a simulated reference."""

import itertools
import os
from math import comb

import numpy as np
import pytest
from duoscore.coordinator.agreement.certify import FAILED, UNASKED, Guesses, certify
from duoscore.coordinator.agreement.shortcut import File, Shortcut, side_by_side
from duoscore.coordinator.agreement.stages import Stage, Student
from scipy.special import softmax
from scipy.stats import binom, hypergeom

RUNS = int(os.environ.get("DUOSCORE_SIMULATIONS", 100))
# A risk of exactly 5% would break more often than this in one of a hundred such tests. It is 67 of 1,000.
MOST_BREAKS = binom.ppf(0.99, RUNS, 0.05)


class Killed(Exception):
    pass


def file_of(*labels, options, first=None):
    """A file whose reference is sure of the `labels`, one array for each question."""
    p = np.hstack([np.eye(options, dtype=np.float32)[each] for each in labels])
    return File(np.arange(len(p)) if first is None else first, lambda rows, phase: p[rows])


def stage_of(top, margin, options):
    p = softmax(np.eye(options, dtype=np.float32)[top] * margin[:, None].astype(np.float32), axis=1)
    return Stage(lambda rows: p[rows], [slice(0, options)])


def good(random, rows=3000):
    """Its errors thin out as it gets surer, and are twice what 0.98 allows."""
    labels, margin = random.integers(3, size=rows), random.gamma(4, 1.2, rows)
    return labels, (labels + (random.random(rows) < 0.4 * np.exp(-margin / 1.5))) % 3, margin


def confident_and_wrong(random, rows=3000):
    """Its errors are just too many for 0.98, and they are among its surest answers."""
    labels, margin = random.integers(3, size=rows), random.uniform(1, 12, rows)
    return labels, (labels + (random.random(rows) < 0.035 * (margin > 4))) % 3, margin


def sorted_by_class(random):
    """All its errors are in the last class, at the file's end."""
    labels, margin = np.sort(random.integers(3, size=3000)), random.uniform(1, 12, 3000)
    return labels, np.where((labels == 2) & (random.random(3000) < 0.09), 0, labels), margin


def one_percent(random, rows=8000):
    """It takes a quarter of the yeses for noes, and is as sure of those as of most."""
    labels = (random.random(rows) > 0.01).astype(int)
    missed = (labels == 0) & (random.random(rows) < 0.26)
    return labels, labels | missed, np.where(missed, random.uniform(1, 9, rows), random.uniform(2, 12, rows))


def meets(labels, top, cheap, agreement, is_noul=False):
    agrees = ~cheap | (top == labels)
    groups = [agrees[labels == 0], agrees[labels == 1]] if is_noul else [agrees]
    return all(each.mean() >= agreement for each in groups)


def killed_during_the_sample(file, stage, questions, random):
    """The resumed run finds half of the sample answered, and has another seed."""
    saved, answered = [], []

    def ask(rows, phase):
        answered.extend(rows[: len(rows) // 2] if phase == "sample" else rows)
        if phase == "sample":
            raise Killed
        return file.ask(rows, phase)

    try:
        return Shortcut(file._replace(ask=ask, save=saved.append), stage, questions, 0.98, random.integers(99)).run()
    except Killed:
        return Shortcut(file._replace(answered=answered, saved=saved[0]), stage, questions, 0.98, None).run()


@pytest.mark.parametrize(
    "case", ["good", "confident and wrong", "1% class", "sorted by class", "heavy duplicates", "kill"]
)
def test_the_guarantee_holds(case):
    make = {"good": good, "1% class": one_percent, "sorted by class": sorted_by_class}.get(case, confident_and_wrong)
    is_noul, options, agreement = (True, 2, 0.8) if case == "1% class" else (False, 3, 0.98)
    questions, breaks, shortcuts = side_by_side([(is_noul, options)]), 0, 0
    for seed in range(RUNS):
        random = np.random.default_rng([seed, 1])
        labels, top, margin = make(random)
        first = np.arange(len(labels))
        if case == "heavy duplicates":
            # Half of the rows repeat one of sixty.
            first[1500:] = random.integers(60, size=1500)
            labels, top, margin = labels[first], top[first], margin[first]
        file, stage = file_of(labels, options=options, first=first), stage_of(top, margin, options)
        if case == "kill":
            (outcome,) = killed_during_the_sample(file, stage, questions, random)
        else:
            (outcome,) = Shortcut(file, stage, questions, agreement, seed).run()
        breaks += not meets(labels, top, outcome.cheap, agreement, is_noul)
        shortcuts += outcome.cheap.mean() > 0.1
    print(f"{case}: {breaks} breaks and {shortcuts} shortcuts in {RUNS} runs")
    assert breaks <= MOST_BREAKS
    assert shortcuts >= RUNS / 3


@pytest.mark.parametrize("is_noul", [False, True])
def test_over_every_possible_sample_the_risk_is_kept_and_used(is_noul):
    """The stage is wrong on its surest rows, which is the worst case. All 1,001 samples of 4 rows in 14 are tried."""
    labels = np.array([0] * 9 + [1] * 5)
    top = np.where(np.arange(14) < 7, 1, labels)
    guesses, before, breaks = Guesses(top, np.arange(14.0, 0, -1)), np.full(14, UNASKED), 0
    for sample in map(np.array, itertools.combinations(range(14), 4)):
        sampled = Guesses(top[sample], guesses.margin[sample])
        cheap = guesses.above(certify(sampled, labels[sample], before, is_noul, 0.65, 0.3))
        cheap[sample] = False
        breaks += not meets(labels, top, cheap, 0.65, is_noul)
    assert breaks / comb(14, 4) <= 0.3
    assert is_noul or breaks / comb(14, 4) > 0.1


@pytest.mark.parametrize("drawn", [150, 500, 2000])
def test_the_walk_stops_where_the_hypergeometric_tail_does(drawn):
    """Every sampled guess is wrong, and 200 errors are allowed among the rows that were not drawn."""
    guesses = Guesses(np.ones(drawn, int), -np.arange(float(drawn)))
    (threshold,) = certify(guesses, np.zeros(drawn, int), np.full(10_000, UNASKED), False, 0.98, 0.05)
    errors = int(-threshold)
    assert hypergeom.cdf(errors, 10_000, 201 + errors, drawn) <= 0.05
    assert hypergeom.cdf(errors + 1, 10_000, 202 + errors, drawn) > 0.05


def test_a_sampled_row_that_fails_counts_as_disagreeing():
    guesses, answers = Guesses(np.zeros(1000, int), np.arange(1000.0)), np.zeros(1000, int)
    assert certify(guesses, answers, np.full(10_000, UNASKED), False, 0.98, 0.05) == [-np.inf]
    answers[-50:] = FAILED
    assert certify(guesses, answers, np.full(10_000, UNASKED), False, 0.98, 0.05)[0] > 950


def test_rows_that_fail_do_not_widen_the_budget():
    """Half of the rows fail in both stages, so only the others may be what 0.98 is a share of."""
    breaks = 0
    for seed in range(RUNS):
        random = np.random.default_rng([seed, 2])
        labels, top, margin = good(random, 6000)
        fails, file = random.random(6000) < 0.5, file_of(labels, options=3)
        failing = file._replace(ask=lambda rows, _: np.where(fails[rows, None], np.nan, file.ask(rows, "")))  # noqa: B023
        stage = stage_of(top, np.where(fails, np.nan, margin), 3)
        (outcome,) = Shortcut(failing, stage, side_by_side([(False, 3)]), 0.98, seed).run()
        breaks += not meets(labels[~fails], top[~fails], outcome.cheap[~fails], 0.98)
    assert breaks <= MOST_BREAKS


def student_run(vectors, *labels, options, is_noul=False):
    """The outcomes, the student, and the rows that it embedded."""
    questions, embedded = side_by_side([(is_noul, options)] * len(labels)), set()

    def read(rows):
        embedded.update(rows.tolist())
        return vectors[rows].astype(np.float32)

    student = Student(read, [question.span for question in questions])
    return Shortcut(file_of(*labels, options=options), student, questions, 0.98, 0).run(), student, embedded


def clusters(labels, apart, seed=0):
    return np.random.default_rng(seed).normal(size=(len(labels), 16)) + apart * np.eye(16)[labels]


def test_an_easy_noul_leaves_few_rows_to_the_reference():
    labels = (np.random.default_rng(1).random(100_000) > 0.1).astype(int)
    (outcome,), student, _ = student_run(clusters(labels, 5), labels, options=2, is_noul=True)
    top = np.concatenate([student.probabilities(rows).argmax(1) for rows in np.split(np.arange(100_000), 20)])
    assert 1 - outcome.cheap.mean() <= 0.15
    assert meets(labels, top, outcome.cheap, 0.98, is_noul=True)


def test_a_useless_student_is_given_up_before_it_has_read_the_file():
    labels = np.random.default_rng(1).integers(3, size=100_000)
    (outcome,), _, embedded = student_run(clusters(labels, 0), labels, options=3)
    assert not outcome.lopsided and not outcome.cheap.any()
    assert len(embedded) == 2000


def test_each_question_has_its_own_outcome():
    random = np.random.default_rng(1)
    easy, lopsided, noise = random.integers(3, size=3000), random.random(3000) < 0.005, random.integers(3, size=3000)
    vectors = clusters(easy, 4)
    vectors[:50] = np.nan
    outcomes, student, _ = student_run(vectors, easy, lopsided.astype(int), noise, options=3)
    assert [(each.cheap.any(), each.lopsided) for each in outcomes] == [(True, False), (False, True), (False, False)]
    cheap = outcomes[0].cheap
    assert cheap.mean() > 0.3 and not cheap[:50].any()
    agrees = ~cheap | (student.probabilities(np.arange(3000))[:, :3].argmax(1) == easy)
    assert outcomes[0].recall == pytest.approx([agrees[easy == option].mean() for option in range(3)], abs=0.02)


def test_a_students_probabilities_are_fitted_to_the_references():
    vectors = np.random.default_rng(0).normal(size=(1500, 8)).astype(np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    reference = softmax(2 * vectors[:, :3], axis=1)
    student = Student(lambda rows: vectors[rows], [slice(0, 3)])
    student.learn(np.arange(500), reference[:500])
    assert np.abs(student.probabilities(np.arange(500, 1500)) - reference[500:]).mean() < 0.03


def test_held_out_probabilities_are_those_of_a_student_without_that_row():
    labels = np.random.default_rng(1).integers(3, size=200)
    vectors, answers = clusters(labels, 0).astype(np.float32), np.eye(3, dtype=np.float32)[labels]
    student = Student(lambda rows: vectors[rows], [slice(0, 3)])
    held_out = student.learn(np.arange(200), answers)
    assert (
        (held_out.argmax(1) == labels).mean()
        < 0.45
        < (student.probabilities(np.arange(200)).argmax(1) == labels).mean()
    )
