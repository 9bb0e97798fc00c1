import functools
import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")

# Without a GPU the kernels are tested in Triton's interpreter, which must be chosen before they are imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_addoption(parser):
    parser.addoption(
        "--small-tiles", action="store_true", help="Use the tiles and the GEMM of cards other than Hopper."
    )


@pytest.fixture(autouse=True, scope="session")
def forced_paths(request):
    if request.config.getoption("small_tiles"):
        from duoscore.patches import card

        card.forced = card.Forced(small_tiles=True, triton_gemm=True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def lift_memory_limit():
    """A worker limits its whole process's GPU memory, which would otherwise bind the tests that follow."""
    yield
    if torch.cuda.is_initialized():
        torch.cuda.set_per_process_memory_fraction(1.0)
        torch.cuda.empty_cache()


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """From the name of a tiny checkpoint (see `tiny.make`) to its folder."""
    import tiny

    @functools.cache
    def folder(name):
        path = tmp_path_factory.mktemp(name.replace(":", "-"))
        tiny.make(name, path)
        return str(path)

    return folder


@pytest.fixture(scope="module", autouse=True)
def free_closed_workers():
    """A worker expects to be alone in its process: it freezes the heap, and two caches keep its runners."""
    yield
    if gc.get_freeze_count():
        from duoscore.worker.engine import job, report

        job._scope.cache_clear()
        report._patches_that_ran.cache_clear()
        gc.unfreeze()
        gc.collect()
        gc.freeze()
