import pytest
from services import Stage, serving


@pytest.fixture
def stage(tmp_path, monkeypatch):
    """Makes every worker of this test a scripted one."""
    stage = Stage(tmp_path)
    monkeypatch.setenv("PYTHONPATH", stage.environment["PYTHONPATH"])
    return stage


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    """A service with a scripted worker and low limits, shared by the tests that do it no harm.

    One caller can take 4 places in its queue.
    """
    stage = Stage(tmp_path_factory.mktemp("stage"))
    log = stage.folder / "log"
    limits = ["--max-line-bytes", 100_000, "--max-queue", 5, "--max-questions", 8]
    stage.arguments += ["--served-model-name", "triage, triage-v2"]
    with log.open("wb") as stderr, serving(*stage.arguments, *limits, env=stage.environment, stderr=stderr) as served:
        served.stage, served.log = stage, log
        yield served
        assert len(stage.pids()) == 1, "no request may cost a worker"
