"""`graph_probe`: what graph replay and the second stream gain, on a pass of random tokens."""

import statistics
import time
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ...protocol import presets
from ...protocol.errors import InvalidRequest
from ...protocol.replies import GraphTimes, Overlap, Probed, Reply
from ...protocol.requests import ProbeRequest
from ...protocol.settings import Settings
from ..engine.job import Job, Steps
from ..engine.planner import Group
from ..engine.runner import Runner
from ..models.base import complete
from ..startup.checks import plan_of, readable, sample_prompts

SCOPE = "the whole pass, from token ids to label logits"
_TOKENS, _QUESTIONS, _REPEATS = 256, 4, 7


def probe(job: Job, request: ProbeRequest, runners: Sequence[Runner], settings: Settings) -> Steps[Reply]:
    job.error_scope = SCOPE
    for runner in runners:
        if not runner.graphs:
            raise InvalidRequest(f"{runner.name} has no CUDA graphs to probe: {runner.skipped['graph']}", "_kind")
    most = min(runner.graphs.most for runner in runners if runner.graphs)
    tokens = request.tokens or min(_TOKENS, most)
    if not 32 <= tokens <= most:
        raise InvalidRequest(f"graphs hold 32 to {most} tokens (--graph-tokens), not {tokens}", "tokens")
    rests = [tokens // (2 * _QUESTIONS)] * _QUESTIONS
    plans = []
    for runner in runners:
        prompts = sample_prompts(runner.model, tokens - sum(rests), rests)
        plans.append(plan_of(runner.model, Group(readable(prompts) if runner.format.readout else prompts)))
    yield ()  # From here on it has the engine's thread, and so the device, to itself.

    def launch(index: int, patches: frozenset[str] = presets.EXACT, in_turn: bool = False) -> Tensor:
        runner = runners[index]
        with runner.on(runners[0].stream if in_turn else None):
            return complete(runner.launch(runner.prepare(plans[index], patches)))

    def values(index: int, patches: frozenset[str]) -> np.ndarray:
        result = launch(index, patches)
        torch.cuda.synchronize()
        return result.numpy()

    def alone(index: int) -> GraphTimes:
        def eager() -> np.ndarray:
            return values(index, presets.EXACT - {"graph"})

        def replayed() -> np.ndarray:
            return values(index, presets.EXACT)

        return GraphTimes(
            scope=SCOPE,
            tokens=tokens,
            eager_ms=_median_ms(eager),
            graph_ms=_median_ms(replayed),
            max_abs_logit_diff=float(np.abs(eager() - replayed()).max()),
        )

    def both(in_turn: bool) -> None:
        launch(0)
        launch(1, in_turn=in_turn)

    k = alone(0).model_dump()
    if len(runners) == 1:
        return Probed(id=request.id, **k, U=None, overlap=None)
    serial, concurrent = _median_ms(lambda: both(True)), _median_ms(lambda: both(False))
    overlap = Overlap(serial_ms=serial, concurrent_ms=concurrent, speedup=serial / concurrent)
    return Probed(id=request.id, **k, U=alone(1), overlap=overlap)


def _median_ms(run: Callable[[], object]) -> float:
    times = []
    for _ in range(_REPEATS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        run()
        torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times)
