"""Times workloads in duoscore, on a peer and in transformers. Each stage has its own process, to free the device."""

import logging
import multiprocessing
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

from ..protocol.errors import StartupError
from ..protocol.settings import Settings
from ..worker.startup.start import choose_device
from . import baselines as stock
from . import latencies, processes
from .peer import Peer
from .prompts import Prompts
from .report import Row
from .workloads import FileWorkload, Workload

T = TypeVar("T")


def run(
    settings: Settings,
    workloads: Sequence[Workload | FileWorkload],
    load: Workload | None,
    steady: int,
    baselines: bool,
    peer: Peer | None,
) -> Iterator[Row]:
    """Yields the results so far after each stage. The workloads are all requests, or all files."""
    files, named = [each for each in workloads if isinstance(each, FileWorkload)], {w.name: w for w in workloads}
    prompts = Prompts.open(settings) if files or peer or baselines else None
    if prompts and files:
        results = {"files": (rows := [processes.score_file(settings, each, prompts.prose) for each in files])}
    else:
        results = _in_a_process(latencies.measure, settings, workloads, load, steady)
        rows = results["latencies"]
    yield results
    if not prompts:
        return
    ours = {row["workload"]: 1e3 / row["rows/s"] if files else row["median_ms"] for row in rows}
    for row in rows if peer else ():
        assert peer
        try:
            row["peer"] = timed = peer.measure(prompts, named[row["workload"]])
            timed["times_ours"] = timed["ms"] / ours[row["workload"]]
        except StartupError as error:  # The run goes on, and keeps its other results.
            logging.warning("leaving out the peer for %s: %s", row["workload"], error)
        yield results
    if not baselines:
        return
    by_model, seeds = [], {row["workload"]: row.get("median_seed", 0) for row in rows}
    for spec in settings.models():
        samples = {name: prompts.sample(named[name], seed, spec.role) for name, seed in seeds.items()}
        by_model.append(_in_a_process(stock.measure, spec, str(choose_device(settings.device)), samples))
    for row in rows:
        each, shared = map(sum, zip(*(model[row["workload"]] for model in by_model), strict=True))
        if files:
            row |= {"transformers": 1e3 / each, "with a cached prefix": 1e3 / shared}
        else:
            times = {"per_question": each, "shared": shared}
            row["baselines"] = {f"{name}_ms": ms for name, ms in times.items()}
            row["baselines"] |= {f"{name}_times_ours": ms / row["median_ms"] for name, ms in times.items()}
    yield results


def _in_a_process(work: Callable[..., T], *arguments: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _end_with_parent) as pool:
        return pool.submit(work, *arguments).result()


def _end_with_parent() -> None:
    """Or a stage would go on holding the device after the command has been killed."""
    if parent := multiprocessing.parent_process():
        threading.Thread(target=lambda: (parent.join(), os._exit(1)), daemon=True).start()
