from duoscore.coordinator.evaluation.fixed_sequence import fewest_trials, last_passing
from scipy.special import bdtr


def test_the_walk_stops_at_the_first_failure():
    assert last_passing([0.01, 0.05, 0.2, 0.001], 0.05) == 1
    assert last_passing([0.01, 0.02], 0.05) == 1
    assert [last_passing(p, 0.05) for p in ([], [0.2, 0.001], [float("nan"), 0])] == [None] * 3


def test_the_fewest_trials_are_the_first_that_pass_without_an_error():
    needed = fewest_trials(0.95, 0.05)
    assert bdtr(0, needed, 0.05) <= 0.05 < bdtr(0, needed - 1, 0.05)
