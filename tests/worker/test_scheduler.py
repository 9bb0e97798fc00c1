from types import SimpleNamespace

from duoscore.worker.scheduler import Scheduler


def batches(*jobs, budget=100):
    """Each job is a name, its arrival in seconds, its tokens and its key."""
    scheduler = Scheduler(budget)
    for name, arrived, tokens, key in jobs:
        scheduler.add(
            SimpleNamespace(name=name, arrived=arrived, work={"K": SimpleNamespace(tokens=tokens)}, batch_key=key)
        )
    scheduler.close()
    return ["".join(job.name for job in batch) for batch in iter(scheduler.take, [])]


def test_waiting_jobs_join_under_the_budget():
    assert batches(("a", 0, 60, 1), ("b", 1, 60, 1), ("c", 2, 40, 1), ("d", 3, 500, 1)) == ["ac", "b", "d"]


def test_only_jobs_with_the_same_patches_join():
    assert batches(("a", 0, 1, 1), ("b", 1, 1, 2), ("c", 2, 1, 1), ("d", 3, 1, None), ("e", 4, 1, None)) == [
        *["ac", "b", "d", "e"]
    ]


def test_short_jobs_go_first_until_a_long_one_has_waited():
    assert batches(("L", 0, 32000, 1), ("a", 1, 100, 1), ("b", 7, 100, 1), ("c", 9, 100, 1)) == ["a", "b", "L", "c"]


def test_short_jobs_keep_their_order():
    assert batches(("a", 0, 900, 1), ("b", 0.001, 100, 1)) == ["a", "b"]
