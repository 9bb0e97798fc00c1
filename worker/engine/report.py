"""What is said of finished passes: to each job, in its reply, and in the totals of `stats`."""

import time
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

from ...protocol.replies import Optimization, Route, Timings, WorkStats
from ..models.layers.attention import SPARSE_TOKENS
from ..models.sampling import columns
from .model_batch import ModelBatch
from .runner import Runner
from .work import Outcome

# The upper bounds of the batch sizes that are counted together.
_BOUNDS = tuple(2**power for power in range(11))


def outcomes_of(done: ModelBatch, ms: float, **flags: bool) -> list[Outcome]:
    """One for each work of a finished pass, with these fields of its route set. Call before the leases move on."""
    plan, prepared, values, read, outcomes = done.plan, done.prepared, done.values(), 0, []
    predicted = done.new_bytes + (prepared.bytes if prepared else 0) if done.runner.footprint else None
    drafts = max(work.drafts for work in done.works)
    share = done.sparse_shares[0].item() if done.sparse_shares else None

    @cache  # Many rows of a file have the same.
    def route(shared: bool, state: int, computed: int, cached: int, tier: Any, ran: bool, images: int | None) -> Route:
        return Route(
            state_once=shared,
            prefix_tokens=state,
            computed_tokens=computed,
            cached_tokens=cached,
            cache_tier=tier,
            passes=int(ran),
            graph=ran and bool(prepared and prepared.graph),
            predicted_bytes=predicted,
            sparse_share=share,
            computed_images=images,
            **flags,
        )

    for number, (work, group, matches) in enumerate(zip(done.works, done.groups, done.matches, strict=True)):
        own, width = [], columns(work.alternatives) if work.reading == "tops" else None
        for index, prompt in enumerate(work.prompts):
            if (known := work.known.get(index)) is None:
                first, read = read, read + prompt.reads
                known = values[first:read, :width]
                if prompt.constant:
                    done.runner.constants.put(work.scope, prompt, known)
            own.append(known)
        computed, cached = (plan.computed[number], plan.borrowed[number] - work.leased) if plan else (0, 0)
        if work.drafts and plan and plan.reads.chains:
            computed += drafts * (drafts + len(work.prompts[0].rest))
        shared, ran, images = work.sharing == "prefixes", bool(group.prompts), None
        state = len(work.prompts[0].state) if work.prompts and shared else 0
        on_host = any(match.prefix and match.on_host for _, match in matches.values())
        tier = "host" if on_host else "device" if cached else None
        if plan and plan.placement and (shown := {run.image for each in work.prompts for run in each.images}):
            images = len(shown & plan.placement.computed)
        drafted = values[read - len(own[0]) : read, -drafts:].astype(int) if work.drafts else None
        own_route = route(shared, state, computed, cached, tier, ran, images)
        outcomes.append(Outcome(own, ms if ran else 0.0, own_route, drafted))
    return outcomes


class Report:
    """Adds up a job's steps."""

    def __init__(self, arrived: float) -> None:
        self._arrived, self._batch = arrived, 1
        self._routes: dict[Runner, Route] = {}
        self._ms: dict[str, float] = {}
        # The most device memory that was allocated and reserved; 0 on the CPU.
        self.peaks = 0, 0

    def add(self, runners: Sequence[Runner], outcomes: Sequence[Outcome], batch: int, peaks: tuple[int, int]) -> None:
        self._batch, self.peaks = max(self._batch, batch), (max(self.peaks[0], peaks[0]), max(self.peaks[1], peaks[1]))
        for runner, outcome in zip(runners, outcomes, strict=True):
            before = self._routes.get(runner)
            self._routes[runner] = _then(before, outcome.route) if before else outcome.route
            self._ms[runner.role] = self._ms.get(runner.role, 0.0) + outcome.ms

    def mark_split(self) -> None:
        """Records that its questions took more passes for want of memory."""
        self._routes = {r: route.model_copy(update={"split_for_memory": True}) for r, route in self._routes.items()}

    def timings(self) -> Timings:
        return Timings(K=self._ms.get("K"), U=self._ms.get("U"), Duo=1e3 * (time.perf_counter() - self._arrived))

    def optimization(self, opt: str | list[str], patches: frozenset[str]) -> Optimization:
        ran = tuple(
            # A cached state was computed under the same patches.
            (runner, route.graph, route.state_once, bool(route.sparse_share) or route.cached_tokens > SPARSE_TOKENS)
            for runner, route in self._routes.items()
            if route.passes
        )
        routes = {runner.role: route for runner, route in self._routes.items()}
        return Optimization(
            name=opt if isinstance(opt, str) else "+".join(opt) or "plain",
            batch_requests=self._batch,
            k_route=routes.get("K"),
            u_route=routes.get("U"),
            **_patches_that_ran(patches, ran),
        )


@lru_cache(64)
def _patches_that_ran(patches: frozenset[str], routes: tuple[tuple[Runner, bool, bool, bool], ...]) -> dict[str, Any]:
    ran = {}
    for runner, graph, shared, sparse in routes:
        used = {"graph": graph, "state_once": shared, "longcache": shared, "sparse": sparse}
        ran[runner] = {patch for patch in runner.usable(patches) if used.get(patch, True)}
    return {
        "patches": sorted(set().union(*ran.values())),
        "miner_ba_patched_modules": sum(r.classes["DeltaNet"] for r, used in ran.items() if "miner_ba" in used),
        "compile_norm_modules": sum(2 * r.classes["Layer"] + 1 for r, used in ran.items() if "compile_norm" in used),
        "conv_probe": next((r.conv_probe for r, used in ran.items() if "fastconv" in used), None),
    }


def _then(first: Route, later: Route) -> Route:
    """One model's route over several steps. `graph` is that of the last, since a long prompt never replays."""
    update: dict[str, Any] = {
        "computed_tokens": first.computed_tokens + later.computed_tokens,
        "cached_tokens": first.cached_tokens + later.cached_tokens,
        "cache_tier": first.cache_tier or later.cache_tier,
        "passes": first.passes + later.passes,
        "graph": later.graph if later.passes else first.graph,
    }
    if later.computed_images:
        update["computed_images"] = (first.computed_images or 0) + later.computed_images
    flags = ("oom_fallback", "split_for_memory", "serialized_for_memory")
    return first.model_copy(update=update | {name: True for name in flags if getattr(later, name)})


class Counters:
    """Running totals of the work that the worker has done."""

    def __init__(self, roles: Sequence[str]) -> None:
        # Every key is there from the start, since another thread reads these while the engine adds to them.
        self._computed, self._cached = dict.fromkeys(roles, 0), dict.fromkeys(roles, 0)
        self._batches, self._requests = [0] * (len(_BOUNDS) + 1), 0

    def add(self, requests: int, by_role: Mapping[Any, Sequence[Outcome]]) -> None:
        """Counts a batch that has finished."""
        self._batches[bisect_left(_BOUNDS, requests)] += 1
        self._requests += requests
        for role, outcomes in by_role.items():
            self._computed[role] += sum(outcome.route.computed_tokens for outcome in outcomes)
            self._cached[role] += sum(outcome.route.cached_tokens for outcome in outcomes)

    def stats(self) -> WorkStats:
        counts = list(self._batches)
        return WorkStats(
            computed_tokens=dict(self._computed),
            cached_tokens=dict(self._cached),
            batches=sum(counts),
            batched_requests=self._requests,
            batches_up_to={bound: sum(counts[: place + 1]) for place, bound in enumerate(_BOUNDS)},
        )
