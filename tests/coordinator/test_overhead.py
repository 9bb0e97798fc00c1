import pytest
from duoscore.bench.overhead import measure
from duoscore.protocol.errors import StartupError
from duoscore.protocol.settings import Settings


def test_every_way_is_measured_on_a_worker_of_its_own(stage):
    overhead = measure(Settings(target=str(stage.folder)), requests=5)
    assert (overhead.requests, len(stage.pids()), len(stage.started())) == (5, 2, 3 * 25)


def test_a_failed_start_keeps_its_sentence(stage):
    stage.set("broken")
    with pytest.raises(StartupError, match=r"^the checkpoint is broken$"):
        measure(Settings(target=str(stage.folder)), requests=5)
