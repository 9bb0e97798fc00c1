"""What a job asks of one model in one step, and what it gets back."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ...protocol.errors import InvalidRequest
from ...protocol.replies import Route
from ..cache.prefix_cache import Lease, Match, PrefixCache
from ..cache.prefix_tree import TOKEN, Key, common_bytes
from ..models.base import Reading
from ..models.sampling import SamplingParams
from .planner import Sharing
from .prompt import Prompt
from .runner import Runner

# `state_once` shares states up to this length, and `longcache` all.
_STATE_ONCE_TOKENS = 16384


def runs_whole(runner: Runner, prompts: Sequence[Prompt]) -> bool:
    """Whether sharing would change the values of one of the prompts, with its longest label."""
    most = runner.model.shareable_tokens
    lengths = (prompt.tokens + max(map(len, prompt.labels)) - 1 for prompt in prompts)
    return "longcache" in runner.skipped or (most < math.inf and any(length > most for length in lengths))


def sharing_of(runner: Runner, patches: frozenset[str], prompts: Sequence[Prompt]) -> Sharing:
    """Raises if no pass gives these prompts' values."""
    if not runner.model.causal and any(prompt.reads > len(prompt.labels) for prompt in prompts):
        raise InvalidRequest(
            f"{runner.name} has no causal mask, so each token of a continuation or of an option's text would see "
            "the next ones; ask questions in the chat format, or use a causal model"
        )
    if runs_whole(runner, prompts):
        return "nothing"
    if all(prompt.attention == "noncausal_full_attention" for prompt in prompts):
        return "labels"
    short = "state_once" in patches and all(len(prompt.state) <= _STATE_ONCE_TOKENS for prompt in prompts)
    return "prefixes" if short or "longcache" in patches else "labels"


@dataclass(eq=False, slots=True)
class Work:
    """Prompts for one pass."""

    runner: Runner
    patches: frozenset[str]
    reading: Reading
    prompts: Sequence[Prompt]
    sharing: Sharing
    # Works share tokens, in a batch and through the cache, if their scopes are equal. None shares with no other.
    scope: Hashable
    # The first prompt's state resumes from the job's lease, if that holds a prefix.
    lease: Lease | None = None
    # Whether the lease then moves on to the last prompt's state. Otherwise it ends.
    holds: bool = False
    # For a generation: the spare tokens of KV cache that the lease allocates whenever it is full.
    spare: int = 0
    draws: Mapping[int, SamplingParams] = field(default_factory=dict)
    # Under `tops`, how many of the likeliest tokens each read gives.
    alternatives: int | None = None
    # For a generation that `holds`: how many tokens its model drafts after each pick, and their draws by number.
    drafts: int = 0
    draft_draws: Mapping[int, SamplingParams] = field(default_factory=dict)

    # `look_up` sets these: the remembered values of prompts, by number, and each state's match, by the state's `id`.
    known: dict[int, np.ndarray] = field(default_factory=dict)
    matches: dict[int, tuple[Key, Match]] = field(default_factory=dict)

    @property
    def leased(self) -> int:
        """The tokens that its lease holds."""
        return self.lease.prefix.length if self.lease and self.lease.prefix else 0

    @property
    def grows(self) -> bool:
        """Whether its lease needs new KV pages."""
        room = self.lease.prefix.span.room if self.lease and self.lease.prefix else 0
        return self.holds and len(self.prompts[-1].state) > room

    @property
    def shares_only_in_batch(self) -> bool:
        """After `look_up`: whether others may share its state's prefixes, although the cache cannot store them."""
        shares = self.sharing == "prefixes" and self.scope is not None and not (self.matches or self.leased)
        return shares and bool(self.prompts) and self.prompts[0].attention == "causal" and 0 not in self.known

    def tokens_shared_with(self, other: "Work") -> int:
        """The tokens that `look_up` counts for both, and that one batch computes once."""
        if not (self.shares_only_in_batch and other.shares_only_in_batch and self.scope == other.scope):
            return 0
        return common_bytes(self.prompts[0].state.tobytes(), other.prompts[0].state.tobytes()) // TOKEN

    def look_up(self, cache: PrefixCache) -> int:
        """Looks its prompts up in the caches. Returns the most tokens that are left to compute."""
        shared, scope = self.sharing == "prefixes", self.scope
        cacheable = shared and scope is not None and cache.budget and self.runner.footprint
        before, self.matches, self.known = self.matches, {}, {}
        tokens, seen = -self.leased, set()
        for number, prompt in enumerate(self.prompts):
            if prompt.constant and (values := self.runner.constants.get(scope, prompt)) is not None:
                self.known[number] = values
                continue
            tokens += prompt.own_tokens
            if shared and id(prompt.state) in seen:
                continue
            seen.add(id(prompt.state))
            tokens += len(prompt.state)
            # Without a rest, the state's last row is read, and must be computed.
            if cacheable and len(prompt.state) and len(prompt.rest) and not (number == 0 and self.leased):
                key = Key(scope, prompt.state.tobytes(), prompt.attention != "causal" or "sparse" in self.patches)
                match = cache.match(key, is_new=id(prompt.state) not in before)
                self.matches[id(prompt.state)] = key, match
                tokens -= match.prefix.length if match.prefix else 0
        return tokens


@dataclass(slots=True)
class Outcome:
    """`values` has an array for each prompt, with a row for each token of each label: see `Model.score`."""

    values: list[np.ndarray]
    ms: float
    route: Route
    # If the work asked for drafts: a row of at least that many for each read.
    drafts: np.ndarray | None = None
