import pytest
from duoscore.bench.studies import Study
from duoscore.bench.workloads import WORKLOADS
from duoscore.protocol.errors import StartupError
from duoscore.protocol.settings import Settings


def measure(stage, name, requests):
    return list(Study(Settings(target=str(stage.folder)), WORKLOADS["long"], requests=requests).run(name))


def test_every_way_is_measured_on_a_worker_of_its_own(stage):
    (overhead,) = measure(stage, "overhead", 5)
    assert (overhead["requests"], len(stage.pids()), len(stage.started())) == (5, 2, 3 * 25)


def test_each_start_is_timed_in_a_new_worker(stage):
    assert [row["start"] for row in measure(stage, "startup", None) if row["ready_s"] > 0] == [1, 2]
    assert len(set(stage.pids())) == 2


def test_a_failed_start_keeps_its_sentence(stage):
    stage.set("broken")
    with pytest.raises(StartupError, match=r"^the checkpoint is broken$"):
        measure(stage, "overhead", 5)
