import json
import os
import signal

import pytest
from duoscore.coordinator import Coordinator
from services import PATIENCE_S, QUESTIONS, eventually, is_gone, line, python_path_with

pytestmark = pytest.mark.gpu

# On the worker's PYTHONPATH, this makes SIGUSR1 index out of bounds on the device.
SABOTAGE = """
import pathlib, signal

def sabotage(*_):
    import torch

    try:
        torch.zeros(1, device="cuda")[torch.tensor([9], device="cuda")]
        torch.cuda.synchronize()
    except RuntimeError as error:
        pathlib.Path(__file__).with_name("fault").write_text(str(error))

signal.signal(signal.SIGUSR1, sabotage)
"""
SLACK_BYTES = 64 * 2**20


def test_the_service_survives_a_kill_and_a_device_side_assert_and_frees_the_card(checkpoints, tmp_path, monkeypatch):
    nvml = pytest.importorskip("pynvml")
    nvml.nvmlInit()
    cards = [nvml.nvmlDeviceGetHandleByIndex(index) for index in range(nvml.nvmlDeviceGetCount())]

    def used():
        return sum(nvml.nvmlDeviceGetMemoryInfo(card).used for card in cards)

    (tmp_path / "sitecustomize.py").write_text(SABOTAGE)
    monkeypatch.setenv("PYTHONPATH", python_path_with(tmp_path))
    fault, target, idle = tmp_path / "fault", checkpoints("llama"), used()
    with Coordinator(target, device="cuda", scheme="bf16", graph_tokens=128, max_restarts=1) as duo:
        expected = pytest.approx(duo.score("I was charged twice.", QUESTIONS).K.answers["urgent"].noul, abs=0.02)
        pids, one_worker = [duo.ready.pid], used() - idle
        assert one_worker > SLACK_BYTES

        os.kill(pids[0], signal.SIGSTOP)
        in_flight = duo.submit(line())
        duo.submit(b"the request is sent once this is refused").result(PATIENCE_S)
        os.kill(pids[0], signal.SIGKILL)
        assert json.loads(in_flight.result(3 * PATIENCE_S))["K"]["answers"]["urgent"]["noul"] == expected
        pids.append(duo.ready.pid)

        os.kill(pids[1], signal.SIGUSR1)
        assert "device-side assert" in eventually(lambda: fault.exists() and fault.read_text())
        assert duo.score("I was charged twice.", QUESTIONS).K.answers["urgent"].noul == expected
        pids.append(duo.ready.pid)
        assert used() - idle < one_worker + SLACK_BYTES
    assert len(set(pids)) == 3 and all(map(is_gone, pids))
    assert eventually(lambda: used() - idle < SLACK_BYTES)
