import pytest
from services import Stage


@pytest.fixture
def stage(tmp_path, monkeypatch):
    """Makes every worker of this test a scripted one."""
    stage = Stage(tmp_path)
    monkeypatch.setenv("PYTHONPATH", stage.environment["PYTHONPATH"])
    return stage
