"""The benchmark's stages. Each has a process of its own, so that the device is empty for the next."""

import multiprocessing
import os
import threading
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from ..protocol.settings import Settings
from . import baselines as stock
from .measure import measure
from .results import Baselines, Results
from .workloads import Workload


def _end_with_parent() -> None:
    """Or a stage would go on holding the device after the command has been killed."""
    if parent := multiprocessing.parent_process():
        threading.Thread(target=lambda: (parent.join(), os._exit(1)), daemon=True).start()


def run(
    settings: Settings, workloads: list[Workload], load: Workload | None, steady: int, baselines: bool, out: Path | None
) -> Results:
    """Results are written to `out` as they come."""

    def save(results: Results) -> Results:
        if out:
            out.write_text(results.model_dump_json(indent=1) + "\n")
        return results

    with ProcessPoolExecutor(1, initializer=_end_with_parent, max_tasks_per_child=1) as stages:
        results, samples = stages.submit(measure, settings, workloads, load, steady).result()
        save(results)
        if not baselines:
            return results
        device = (settings.device or "cuda").lower() if results.ready.gpu else "cpu"
        by_model = [
            stages.submit(stock.measure, spec, settings.tokenizer, device, samples[spec.role]).result()
            for spec in settings.models()
        ]
    latencies = []
    for latency in results.latencies:
        own = [model[latency.workload] for model in by_model]
        total = Baselines(
            per_question_ms=sum(each.per_question_ms for each in own), shared_ms=sum(each.shared_ms for each in own)
        )
        latencies.append(latency.model_copy(update={"baselines": total}))
    return save(results.model_copy(update={"latencies": latencies}))
