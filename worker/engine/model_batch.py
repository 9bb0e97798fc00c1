"""One model's part of a batch: its pass, which holds blocks of the prefix cache from `reserve` to `release`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
from torch import Tensor

from ...patches.kv_cache import Block
from ...patches.ops import row_alignment
from ..cache.host_tier import Arrivals
from ..cache.policy import Admission, Entry
from ..cache.prefix_cache import Match, PrefixCache
from ..cache.prefix_tree import Key
from ..cache.spans import Prefix
from ..models.base import Layers
from ..vision.placement import between_images
from .drafts import Round, plan_branches, plan_chains
from .planner import Group, Plan, Start
from .work import Work

# Copying this much from the host takes about as long as launching a layer's kernels one by one.
_EAGER_LAYER_BYTES = 24 * 2**20


class ModelBatch:
    def __init__(self, works: Sequence[Work], cache: PrefixCache, admission: Admission | None, reads: bool) -> None:
        """Plans works that have just been looked up, and takes no memory yet.

        Without `admission` the pass adds nothing to the cache, and unless it `reads`, it resumes from no match.
        """
        self.runner, self.works, self._cache, self._admission = works[0].runner, works, cache, admission
        # For each work, the look-up of each of its states.
        self.matches = [work.matches if reads else {} for work in works]
        self.groups = [self._group(work, matches) for work, matches in zip(works, self.matches, strict=True)]
        self._on_host: list[Block] = []
        self._entries: list[Entry] = []
        self._result: Tensor | None = None
        # Under `sparse`, the share of attention blocks that the pass kept.
        self.sparse_shares: list[Tensor] = []
        self.plan = self.prepared = None
        if any(group.prompts for group in self.groups):
            model = self.runner.model
            sizes = model.kinds, cache.page, row_alignment(model.device)
            self.plan = plan = Plan(self.groups, *sizes, works[0].reading)
            if (rounds := self._rounds()) and model.has_mtp:
                plan.reads = replace(plan.reads, branches=plan_branches(rounds, *sizes))
            elif rounds:
                plan.reads = replace(plan.reads, chains=plan_chains(rounds, *sizes))
        self.blocks = self.plan.blocks if self.plan else set[Block]()
        # The memory that outlasts the pass.
        self.new_bytes = sum(block.nbytes for block in self.blocks if block not in cache.live)

    def prepare(self, chunk: int) -> int:
        """Chooses how the pass runs, in chunks of this many rows. Returns the memory that only the pass needs."""
        if not self.plan:
            return 0
        # A graph would wait for the whole of a prefix that comes from the host, and not layer by layer.
        arriving = sum(block.nbytes for block in self.blocks if block in self._cache.host.blocks and block.data is None)
        eager, patches = arriving > _EAGER_LAYER_BYTES * len(self.runner.model.places), self.works[0].patches
        self.prepared = self.runner.prepare(self.plan, patches - {"graph"} if eager else patches, chunk)
        return self.prepared.bytes

    def _group(self, work: Work, matches: dict[int, tuple[Key, Match]]) -> Group:
        prompts, starts = work.prompts, {}
        if work.known:
            prompts = [prompt for number, prompt in enumerate(prompts) if number not in work.known]
        for state, (key, match) in matches.items():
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
        if not any(work.drafts for work in self.works):
            return []
        firsts = accumulate((sum(prompt.reads for prompt in group.prompts) for group in self.groups), initial=0)
        return [
            Round(work.prompts[0], first, self._held(work, group), work.drafts, work.draft_draws)
            for work, group, first in zip(self.works, self.groups, firsts, strict=False)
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

        self._result = yield from runner.launch(self.prepared, fetch, self.sparse_shares)
        self._commit(plan)

    def _commit(self, plan: Plan) -> None:
        cache, runner, done = self._cache, self.runner, set()
        hits = Counter[tuple[Prefix | None, bool]]()
        for matches, group in zip(self.matches, self.groups, strict=True):
            for state, (key, match) in matches.items():
                hits[match.prefix, match.on_host] += 1
                for span in plan.stored(group.starts[state]) if self._admission else ():
                    if span not in done:
                        done.add(span)
                        entry = cache.commit(key.upto(span.end), span, runner.flops(span.end), runner.stream)
                        self._entries += [entry] if entry else []
        for match, requests in hits.items():
            cache.hit(*match, requests)

    def values(self) -> np.ndarray:
        """A row for each read. Call once the device is done."""
        return np.zeros((0, 1)) if self._result is None else self._result.numpy()

    def move_leases(self) -> None:
        """Call once the pass has succeeded."""
        for work, group in zip(self.works, self.groups, strict=True):
            if work.lease:
                self._cache.lease(work.lease, self._held(work, group))

    def discard(self) -> None:
        """Takes back what the pass added to the cache."""
        self._cache.discard(self._entries)

    def release(self) -> None:
        self._cache.release(self.blocks, self._on_host)
