"""One model's part of a batch: its plan, bound to the prefix cache from `reserve` to `release`."""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
from torch import Tensor

from ...patches.kv_cache import Block
from ...patches.ops import row_alignment
from ...protocol.replies import Route
from ..cache.host_tier import Arrivals
from ..cache.policy import Admission, Entry
from ..cache.prefix_cache import PrefixCache
from ..cache.spans import Prefix
from ..models.base import Layers
from ..models.sampling import columns
from ..vision.placement import between_images
from .drafts import Round, plan_branches, plan_chains
from .planner import Group, Plan, Start
from .work import Outcome, Work

# Copying this much from the host takes about as long as launching a layer's kernels one by one.
_EAGER_LAYER_BYTES = 24 * 2**20


class ModelBatch:
    def __init__(
        self, works: Sequence[Work], cache: PrefixCache, chunk: int, admission: Admission | None, reads: bool = True
    ) -> None:
        """Plans works that have just been looked up, and takes no memory yet.

        Without `admission` the pass adds nothing to the cache, and unless it `reads`, it resumes from no match.
        """
        self.runner, self._works, self._cache = works[0].runner, works, cache
        self._admission, self._reads = admission, reads
        self._groups = [self._group(work) for work in works]
        self.blocks: set[Block] = set()
        self._on_host: list[Block] = []
        self._entries: list[Entry] = []
        self._result: Tensor | None = None
        self._shares: list[Tensor] = []
        self.plan = self.prepared = None
        if any(group.prompts for group in self._groups):
            runner, first = self.runner, works[0]
            self.plan = Plan(self._groups, runner.model.kinds, cache.page, row_alignment(runner.device), first.reading)
            self.blocks = self.plan.blocks
            if rounds := self._rounds():
                drafting = rounds, runner.model.kinds, cache.page, row_alignment(runner.device)
                if runner.model.has_mtp:
                    self.plan.reads = replace(self.plan.reads, branches=plan_branches(*drafting))
                else:
                    self.plan.reads = replace(self.plan.reads, chains=plan_chains(*drafting))
            # A graph would wait for the whole of a prefix that comes from the host, and not layer by layer.
            arriving = sum(block.nbytes for block in self.blocks if block in cache.host.blocks and block.data is None)
            eager = arriving > _EAGER_LAYER_BYTES * len(runner.model.places)
            self.prepared = runner.prepare(self.plan, first.patches - {"graph"} if eager else first.patches, chunk)
        # What outlasts the pass, and what only the pass needs.
        self.new_bytes = sum(block.nbytes for block in self.blocks if block not in cache.live)
        self.pass_bytes = self.prepared.bytes if self.prepared else 0

    def _group(self, work: Work) -> Group:
        prompts, starts = work.prompts, dict[int, Start]()
        if work.known:
            prompts = [prompt for number, prompt in enumerate(prompts) if number not in work.known]
        for state, (key, match) in work.matches.items() if self._reads else ():
            start = starts[state] = Start(match.prefix)
            if self._admission:
                closing = 0 if key.whole else self.runner.format.closing_tokens
                cached = match.prefix.length if match.prefix else 0
                start.cuts = self._admission.cuts(match.node, cached, self.runner.model.kinds, closing)
                if start.cuts and (runs := next(each.images for each in prompts if id(each.state) == state)):
                    start.cuts = between_images(start.cuts, runs)
        if "sparse" in work.patches and prompts:
            starts.setdefault(id(prompts[0].state), Start()).whole = True
        if work.lease and work.leased:
            starts[id(work.prompts[0].state)] = Start(work.lease.prefix)
        if work.holds and (length := len(work.prompts[-1].state)):
            start = starts.setdefault(id(work.prompts[-1].state), Start())
            if length > (start.prefix.length if start.prefix else 0) and length not in start.cuts:
                # Spare room is for one job alone, so a span that others may share gets none.
                start.cuts, start.spare = [*start.cuts, length], work.spare if work.leased else 0
        return Group(prompts, work.sharing, None if work.leased else work.scope, starts, work.draws, work.alternatives)

    def _rounds(self) -> list[Round]:
        if not any(work.drafts for work in self._works):
            return []
        firsts = accumulate((sum(prompt.reads for prompt in group.prompts) for group in self._groups), initial=0)
        return [
            Round(work.prompts[0], first, self._held(work, group), work.drafts, work.draft_draws)
            for work, group, first in zip(self._works, self._groups, firsts, strict=False)
            if work.drafts
        ]

    def _held(self, work: Work, group: Group) -> Prefix | None:
        """What a work's lease holds after the pass."""
        start = group.starts.get(id(work.prompts[-1].state)) if work.holds else None
        spans = self.plan.stored(start) if self.plan and start else []
        return Prefix(spans[-1], spans[-1].end) if spans else start and start.prefix

    def reserve(self) -> None:
        self._on_host = self._cache.reserve(self.blocks)

    def launch(self) -> Layers[None]:
        """Queues the pass on the current stream. The cache learns of its spans once all layers are queued."""
        plan, cache, runner = self.plan, self._cache, self.runner
        if not (plan and self.prepared):
            return
        if any(block.data is None and block not in self._on_host for block in plan.cached_blocks):
            raise RuntimeError("a cached prefix was freed between its look-up and its pass")
        cache.allocate(self.blocks, self._on_host, runner.current_stream)

        def fetch(by_layer: bool) -> Arrivals:
            arrivals = cache.host.fetch(self._on_host, runner.model.places) if self._on_host else {}
            # Absorbing spans reads all their layers at once.
            absorbing = [span for span in plan.spans.values() if span.absorbs]
            if arrivals and (absorbing or not by_layer):
                arrivals[runner.model.places[-1]].wait()
            for span in absorbing:
                span.fill()
            return arrivals

        self._result = yield from runner.launch(self.prepared, fetch, self._shares)
        self._commit(plan)

    def _commit(self, plan: Plan) -> None:
        cache, runner, done = self._cache, self.runner, set()
        matches = Counter[tuple[Prefix | None, bool]]()
        for work, group in zip(self._works, self._groups, strict=True):
            for state, (key, match) in work.matches.items() if self._reads else ():
                matches[match.prefix, match.on_host] += 1
                for span in plan.stored(group.starts[state]) if self._admission else ():
                    if span not in done:
                        done.add(span)
                        entry = cache.commit(key.upto(span.end), span, runner.flops(span.end), runner.stream)
                        self._entries += [entry] if entry else []
        for match, requests in matches.items():
            cache.hit(*match, requests)

    def values(self) -> np.ndarray:
        """A row for each read. Call once the device is done."""
        return np.zeros((0, 1)) if self._result is None else self._result.numpy()

    def outcomes(self, ms: float, **flags: bool) -> list[Outcome]:
        """One for each work, with these fields of its route set. Leases move on."""
        plan, values, read, outcomes = self.plan, self.values(), 0, []
        graph = bool(self.prepared and self.prepared.graph)
        predicted = self.new_bytes + self.pass_bytes if self.runner.footprint else None
        drafts = max(work.drafts for work in self._works)
        share = self._shares[0].item() if self._shares else None

        @functools.cache  # Many rows of a file have the same.
        def route(shared: bool, state: int, computed: int, cached: int, tier: Any, ran: bool) -> Route:
            return Route(
                state_once=shared,
                prefix_tokens=state,
                computed_tokens=computed,
                cached_tokens=cached,
                cache_tier=tier,
                passes=int(ran),
                graph=graph and ran,
                predicted_bytes=predicted,
                sparse_share=share,
                **flags,
            )

        for number, (work, group) in enumerate(zip(self._works, self._groups, strict=True)):
            own = []
            for index, prompt in enumerate(work.prompts):
                if (known := work.known.get(index)) is None:
                    first, read = read, read + prompt.reads
                    known = values[first:read, : columns(work.alternatives) if work.reading == "tops" else None]
                    if prompt.constant:
                        self.runner.constants.put(work.scope, prompt, known)
                own.append(known)
            matches = [match for _, match in work.matches.values() if match.prefix] if self._reads else []
            cached = plan.borrowed[number] - work.leased if plan else 0
            shared, ran = work.sharing == "prefixes", bool(group.prompts)
            state = len(work.prompts[0].state) if work.prompts and shared else 0
            tier = "host" if any(match.on_host for match in matches) else "device" if cached else None
            computed = plan.computed[number] if plan else 0
            if work.drafts and plan and plan.reads.chains:
                computed += drafts * (drafts + len(work.prompts[0].rest))
            outcomes.append(Outcome(own, ms if ran else 0.0, route(shared, state, computed, cached, tier, ran)))
            if plan and plan.placement and (images := {run.image for each in work.prompts for run in each.images}):
                update = {"computed_images": len(images & plan.placement.computed)}
                outcomes[-1].route = outcomes[-1].route.model_copy(update=update)
            if work.drafts:
                outcomes[-1].drafts = values[read - len(own[0]) : read, -drafts:].astype(int)
            if work.lease:
                self._cache.lease(work.lease, self._held(work, group))
        return outcomes

    def discard(self) -> None:
        """Takes back what the pass added to the cache."""
        self._cache.discard(self._entries)

    def release(self) -> None:
        self._cache.release(self.blocks, self._on_host)
