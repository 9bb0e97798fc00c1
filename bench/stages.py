"""The benchmark's stages. Each has a process of its own, so that the device is empty for the next."""

import logging
import multiprocessing
import os
import threading
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..protocol.errors import StartupError
from ..protocol.settings import Settings
from ..worker.startup.start import choose_device
from . import baselines as stock
from . import files
from .measure import measure
from .peer import Peer
from .prompts import Prompts
from .results import Baselines, PeerTime, Results, Sample, opening_of, save
from .workloads import FileWorkload, Workload

# The rows of a file that the baselines are timed on.
_SAMPLE = 256


def _end_with_parent() -> None:
    """Or a stage would go on holding the device after the command has been killed."""
    if parent := multiprocessing.parent_process():
        threading.Thread(target=lambda: (parent.join(), os._exit(1)), daemon=True).start()


def _stages() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, initializer=_end_with_parent, max_tasks_per_child=1)


def _on_peer(peer: Peer, prompts: Prompts, workload: Workload | FileWorkload) -> PeerTime | None:
    """None if the peer fails, so that the run goes on and keeps its other results."""
    try:
        return peer.measure(prompts, workload)
    except StartupError as error:
        logging.warning("leaving out the peer for %s: %s", workload.name, error)
        return None


def run_files(
    settings: Settings, workloads: list[FileWorkload], baselines: bool, peer: Peer | None
) -> list[dict[str, Any]]:
    """A table with a row for each workload."""
    prompts = Prompts(settings)
    rows = [files.measure(settings, workload, prompts.prose) for workload in workloads]
    for row, workload in zip(rows, workloads, strict=True):
        if peer and (timed := _on_peer(peer, prompts, workload)):
            row["peer"] = timed
    by_model = []
    for spec in settings.models() if baselines else ():
        first = [replace(workload, requests=min(workload.requests, _SAMPLE)) for workload in workloads]
        own = {each.name: [prompt.tolist() for prompt in prompts.of_rows(each, spec.role)] for each in first}
        samples = {name: Sample(each, opening_of(each), are_rows=True) for name, each in own.items()}
        with _stages() as stages:
            by_model.append(stages.submit(stock.measure, spec, str(choose_device(settings.device)), samples).result())
    for row in rows if baselines else ():
        row["transformers"] = 1e3 / sum(model[row["workload"]].per_question_ms for model in by_model)
        row["with a cached prefix"] = 1e3 / sum(model[row["workload"]].shared_ms for model in by_model)
    return rows


def run(
    settings: Settings,
    workloads: list[Workload],
    load: Workload | None,
    steady: int,
    baselines: bool,
    peer: Peer | None,
    out: Path | None,
) -> Results:
    """Results are written to `out` as they come."""
    with _stages() as stages:
        results, samples = stages.submit(measure, settings, workloads, load, steady).result()
        save(results.model_dump(), out)
        if peer:
            prompts, named = Prompts(settings), {workload.name: workload for workload in workloads}
            for number, latency in enumerate(results.latencies):
                timed = _on_peer(peer, prompts, named[latency.workload])
                results.latencies[number] = latency.model_copy(update={"peer": timed})
                save(results.model_dump(), out)
        if not baselines:
            return results
        device = (settings.device or "cuda").lower() if results.ready.gpu else "cpu"
        by_model = [
            stages.submit(stock.measure, spec, device, samples[spec.role]).result() for spec in settings.models()
        ]
    latencies = []
    for latency in results.latencies:
        own = [model[latency.workload] for model in by_model]
        total = Baselines(
            per_question_ms=sum(each.per_question_ms for each in own), shared_ms=sum(each.shared_ms for each in own)
        )
        latencies.append(latency.model_copy(update={"baselines": total}))
    results = results.model_copy(update={"latencies": latencies})
    save(results.model_dump(), out)
    return results
