"""A request on its way through the worker: planned for each model, then answered from its reads."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..protocol import presets
from ..protocol.answers import mix
from ..protocol.errors import DeadlineExceeded, DuoscoreError, InvalidRequest
from ..protocol.replies import ErrorReply, Mix, Opinion, Optimization, Reply, Route, Scored, Timings
from ..protocol.requests import Request
from .formats.base import Asked
from .plan import Tree, plan
from .probe import SCOPE
from .runner import Runner

# `state_once` shares states up to this length, and `longcache` all.
_STATE_ONCE_TOKENS = 16384


class Cancelled(Exception):
    """The caller has left."""


@dataclass(frozen=True)
class Work:
    """A request as one model will run it."""

    runner: Runner
    asked: list[Asked]
    passes: list[Tree]
    shared: bool

    @classmethod
    def of(cls, runner: Runner, request: Request, asked: list[Asked], patches: frozenset[str]) -> "Work":
        prompts, usable = [each.prompt for each in asked], runner.usable(patches)
        shareable = any(prompt.attention != "noncausal_full_attention" for prompt in prompts)
        short = all(len(prompt.state) <= _STATE_ONCE_TOKENS for prompt in prompts)
        shared = shareable and ("longcache" in usable or ("state_once" in usable and short))
        return cls(runner, asked, plan(prompts, shared, request.ubatch), shared)

    @property
    def tokens(self) -> int:
        return sum(tree.size for tree in self.passes)

    @property
    def reads(self) -> int:
        return sum(len(tree.rows) for tree in self.passes)


@dataclass(frozen=True)
class Outcome:
    """What one model's passes gave for one request."""

    reads: np.ndarray
    ms: float
    replayed: bool


@dataclass(eq=False)
class Job:
    line: bytes
    reply: Callable[[bytes], None]
    arrived: float = field(default_factory=time.perf_counter)
    id: Any = None
    request: Request = field(default_factory=Request.model_construct)
    patches: frozenset[str] = frozenset()
    # By role. A probe has none.
    work: dict[str, Work] = field(default_factory=dict)
    # Set once a batch that held it has failed.
    alone: bool = False
    _cancelled: bool = False

    def cancel(self) -> None:
        """It will get no reply, and is dropped unless it is already running."""
        self._cancelled = True

    def check(self) -> None:
        """Raises if nobody waits for its answer any more."""
        if self._cancelled:
            raise Cancelled
        deadline = self.request.deadline_ms
        if deadline and 1e3 * (time.perf_counter() - self.arrived) > deadline:
            raise DeadlineExceeded(f"_deadline_ms: no answer within {deadline:g} ms")

    def prepare(self, runners: Sequence[Runner]) -> None:
        request = self.request
        if request.kind == "single_u" and len(runners) == 1:
            raise InvalidRequest("_kind: single_u needs a second model; start the worker with --scorer")
        chosen = {"single_k": runners[:1], "single_u": runners[1:], "graph_probe": []}.get(request.kind, runners)
        self.patches = presets.resolve(request.opt)
        self.work = {
            runner.role: Work.of(runner, request, runner.format.ask(request), self.patches) for runner in chosen
        }

    def revise(self) -> None:
        for role, work in self.work.items():
            if (asked := work.runner.format.revise(self.request, work.asked)) is not work.asked:
                self.work[role] = Work.of(work.runner, self.request, asked, self.patches)

    @property
    def in_turn(self) -> bool:
        return self.request.kind in ("serial", "sequential")

    @property
    def batch_key(self) -> tuple[frozenset[str], bool] | None:
        """Jobs with equal keys can share a pass. One without runs by itself."""
        if self.alone or not self.work or any(len(work.passes) > 1 for work in self.work.values()):
            return None
        return self.patches, self.in_turn

    def send(self, reply: Reply | ErrorReply) -> None:
        if not self._cancelled:
            self.reply(reply.line())

    def fail(self, error: BaseException) -> None:
        self.send(ErrorReply.of(error, self.id, SCOPE if self.request.kind == "graph_probe" else None))

    def scored(self, outcomes: Mapping[str, Outcome], batch: int, peaks: tuple[int | None, int | None]) -> Scored:
        """`outcomes` has each model that had a pass to run."""
        opinions = {role: self._opinion(work, outcomes.get(role)) for role, work in self.work.items()}
        duo = None
        if self.request.kind not in ("single_k", "single_u"):
            answers = [opinion.answers for opinion in opinions.values()]
            name = "+".join(work.runner.name for work in self.work.values())
            duo = Mix(model=name, answers=mix(self.request.questions, answers) if len(answers) > 1 else answers[0])
        ms = {role: outcomes[role].ms if role in outcomes else 0.0 for role in self.work}
        return Scored(
            id=self.id,
            K=opinions.get("K"),
            U=opinions.get("U"),
            Duo=duo,
            timings_ms=Timings(K=ms.get("K"), U=ms.get("U"), Duo=1e3 * (time.perf_counter() - self.arrived)),
            peak_bytes=peaks[0],
            peak_reserved_bytes=peaks[1],
            optimization=self._optimization(outcomes, batch),
        )

    def _opinion(self, work: Work, outcome: Outcome | None) -> Opinion:
        scores = np.zeros(0)
        if outcome:
            if not np.isfinite(outcome.reads).all():
                raise DuoscoreError(f"{work.runner.name} gave logits that are not finite; try another --scheme")
            scores = np.bincount(np.concatenate([tree.labels for tree in work.passes]), outcome.reads).astype(float)
        return work.runner.format.opinion(self.request, work.asked, scores)

    def _optimization(self, outcomes: Mapping[str, Outcome], batch: int) -> Optimization:
        routes, ran = {}, {}
        for role, work in self.work.items():
            replayed = role in outcomes and outcomes[role].replayed
            unused = {"graph"} if not replayed else set[str]()
            unused |= set() if work.shared else {"state_once", "longcache"}
            ran[work.runner] = work.runner.usable(self.patches) - unused if work.passes else frozenset[str]()
            routes[role] = Route(
                state_once=work.shared,
                prefix_tokens=len(work.asked[0].prompt.state) if work.shared else 0,
                computed_tokens=work.tokens,
                passes=len(work.passes),
                graph=replayed,
            )
        return Optimization(
            name=self.request.opt if isinstance(self.request.opt, str) else "+".join(self.request.opt) or "plain",
            patches=sorted(frozenset().union(*ran.values())),
            miner_ba_patched_modules=sum(r.classes["DeltaNet"] for r, used in ran.items() if "miner_ba" in used),
            compile_norm_modules=sum(2 * r.classes["Layer"] + 1 for r, used in ran.items() if "compile_norm" in used),
            conv_probe=next((r.conv_probe for r, used in ran.items() if "fastconv" in used), None),
            batch_requests=batch,
            k_route=routes.get("K"),
            u_route=routes.get("U"),
        )
