"""The planner: folds a batch's prompts into one tree of segments, so that each shared token runs once.

It inserts every prompt into a radix tree, under the cached prefix from which the prompt resumes, and flattens that
tree depth first. It takes no memory and changes nothing in the cache.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Literal

import numpy as np

from ...patches.kv_cache import Block
from ...patches.layout import NO_TOKENS, ROOT, Segment, Shape
from ..cache.prefix_tree import TOKEN, Node
from ..cache.spans import Kinds, Prefix, Span, extend
from ..models.base import Marked, Reading, Reads
from ..models.sampling import SamplingParams
from ..vision.placement import Placement
from .prompt import Prompt

# What may run once for several readers: any common prefix; a prompt, for its own labels; or nothing.
Sharing = Literal["prefixes", "labels", "nothing"]

# The tokens that a common prefix must save to become a segment, by how many such segments stand above it. Each costs
# a kernel launch in every recurrent layer, and a tree that is too deep cannot replay as a graph.
_MIN_SAVING = (16, 32, 256)


@dataclass(eq=False, slots=True)
class Start:
    """How one state enters a pass. It resumes after `prefix`, and the pass stores its prefixes of `cuts` tokens."""

    prefix: Prefix | None = None
    cuts: Sequence[int] = ()
    # Room for more tokens after the last cut.
    spare: int = 0
    # Whether the state must be one segment.
    whole: bool = False


@dataclass(slots=True)
class Group:
    """One request's prompts."""

    prompts: Sequence[Prompt]
    sharing: Sharing = "prefixes"
    # Groups share tokens if their scopes are equal and not None.
    scope: Hashable = None
    # By the `id` of a state.
    starts: Mapping[int, Start] = field(default_factory=dict)
    # By the number of a read, among the group's.
    draws: Mapping[int, SamplingParams] = field(default_factory=dict)
    alternatives: int | None = None


class _Node(Node):
    # A cached part of a prefix has no tokens here.
    cached: Prefix | None = None
    bidirectional = ends_state = whole = False
    # The start that stores the prefix which ends here.
    keeper: Start | None = None
    # The first segment that holds its last token.
    segment = ROOT


class Plan:
    """One pass. It reads each token of each label of each prompt, in the order of the groups."""

    def __init__(self, groups: Sequence[Group], kinds: Kinds, page: int, align: int, reading: Reading) -> None:
        self.segments: list[Segment] = []
        # The blocks that the pass reads; those and the ones that it fills; and its new spans by segment.
        self.cached_blocks: set[Block] = set()
        self.blocks: set[Block] = set()
        self.spans: dict[int, Span] = {}
        self._top = _Node()
        self._resumed: dict[Prefix | None, _Node] = {None: self._top}
        self._last_cuts: dict[Start, _Node] = {}
        # For each group: the nodes at which its prompts and labels end, each with its reads.
        ends = [self._insert(group) for group in groups]
        self._keep(self._flatten(), kinds, page)
        self._read(groups, ends, align, reading)
        with_images = [(node.segment, prompt.images) for own in ends for node, prompt, _ in own if prompt.images]
        self.placement = Placement(self.shape, with_images) if with_images else None
        # For each group, the tokens that it is the first to need, and those that the cache or another group gives it.
        self.computed: list[int] = []
        self.borrowed: list[int] = []
        self._count(ends)

    def stored(self, start: Start) -> list[Span]:
        """The new spans of a state's stored prefixes, shortest first."""
        node = self._last_cuts.get(start)
        return [self.spans[index] for index in self.shape.path(node.segment) if index in self.spans] if node else []

    def _insert(self, group: Group) -> list[tuple[_Node, Prompt, Sequence[int] | None]]:
        """A prompt whose labels are all one token has one end. Otherwise each of its labels has its own."""
        ends, states = [], {}
        for prompt in group.prompts:
            if group.sharing == "prefixes" and prompt.attention != "noncausal_full_attention":
                if not (state := states.get(id(prompt.state))):
                    state = states[id(prompt.state)] = self._state(group, prompt)
                # A row has one pick, so a row at which a token is drawn is shared with no other group.
                above = state.child(id(group)) if group.draws and len(prompt.rest) else state
                end = _append(above, prompt.rest.tobytes(), prompt.attention != "causal")
            else:
                end = self._alone(prompt)
            if prompt.reads == len(prompt.labels):
                ends.append((end, prompt, None))
                continue
            for number, label in enumerate(prompt.labels):
                end = self._alone(prompt) if number and group.sharing == "nothing" else end
                ends.append((end.insert(np.array(label[:-1], np.int32).tobytes()), prompt, label))
        return ends

    def _state(self, group: Group, prompt: Prompt) -> _Node:
        start, tokens = group.starts.get(id(prompt.state)) or Start(), prompt.state.tobytes()
        bidirectional = prompt.attention != "causal"
        node = self._resume(start.prefix).child(id(group) if group.scope is None else group.scope)
        at = start.prefix.length if start.prefix else 0
        for cut in start.cuts:
            node = _append(node, tokens[TOKEN * at : TOKEN * cut], bidirectional)
            node.keeper, self._last_cuts[start], at = start, node, cut
        node = _append(node, tokens[TOKEN * at :], bidirectional)
        node.ends_state, node.whole = True, start.whole
        return node

    def _resume(self, prefix: Prefix | None) -> _Node:
        if prefix and prefix not in self._resumed:
            node = self._top
            for part in prefix.parts():
                node = node.child(part)
                node.cached = part
            self._resumed[prefix] = node
            self.cached_blocks.update(prefix.blocks())
        return self._resumed[prefix]

    def _alone(self, prompt: Prompt) -> _Node:
        node, state, rest = self._top.child(object()), prompt.state.tobytes(), prompt.rest.tobytes()
        if prompt.attention == "prefix_bidir":
            return _append(_append(node, state, True), rest, True)
        return _append(node, state + rest, prompt.attention != "causal")

    def _flatten(self) -> list[_Node]:
        """Makes the segments, and returns the node at which each ends.

        A node that does not end a segment hands its tokens down to each of its children.
        """
        nodes: list[_Node] = []
        # A node; the segment above it; the tokens handed down, and their nodes; how many common prefixes are above it.
        pending: list[tuple[_Node, int, bytes, tuple[_Node, ...], int]] = [(self._top, ROOT, b"", (), 0)]
        while pending:
            node, parent, tokens, above, depth = pending.pop()
            tokens, branches = tokens + node.tokens, len(node.children)
            position, index = 0 if parent == ROOT else self.segments[parent].end, len(self.segments)
            needed = (
                node.keeper or node.bidirectional or node.whole or not branches or (node.ends_state and branches > 1)
            )
            pays = (branches - 1) * len(tokens) >= TOKEN * _MIN_SAVING[min(depth, len(_MIN_SAVING) - 1)]
            if node.cached:
                span, end = node.cached
                blocks = [block if block in self.cached_blocks and block.first < end else None for block in span.blocks]
                self.segments.append(Segment(NO_TOKENS, parent, position, cached=end - position, blocks=blocks))
            elif tokens and (needed or pays):
                ids, whole = np.frombuffer(tokens, np.int32), node.whole and not position
                self.segments.append(Segment(ids, parent, position, node.bidirectional, whole))
                depth += not needed
            if len(self.segments) > index:
                nodes.append(node)
                for each in (*above, node):
                    each.segment = index if each.segment == ROOT else each.segment
                parent, tokens, above = index, b"", ()
            else:
                above = (*above, node)
            pending += [(child, parent, tokens, above, depth) for child in reversed(node.children.values())]
            node.children.clear()  # Without cycles, the tree is freed with no garbage collection.
        return nodes

    def _keep(self, nodes: Sequence[_Node], kinds: Kinds, page: int) -> None:
        """Gives a span to each segment that ends a stored prefix, and to the computed segments above it."""
        kept: set[int] = set()
        self.blocks |= self.cached_blocks
        for index in (index for index, node in enumerate(nodes) if node.keeper):
            while index != ROOT and index not in kept and not nodes[index].cached:
                kept.add(index)
                index = self.segments[index].parent
        for index in sorted(kept):
            segment, keeper = self.segments[index], nodes[index].keeper
            above = self.spans.get(segment.parent)
            base = (
                Prefix(above, above.end) if above else None if segment.parent == ROOT else nodes[segment.parent].cached
            )
            span = extend(kinds, base, segment.end, page, keeper.spare if keeper else 0, computed=not above)
            self.spans[index], segment.blocks = span, span.blocks
            self.blocks.update(span.blocks)

    def _read(
        self,
        groups: Sequence[Group],
        ends: Sequence[Sequence[tuple[_Node, Prompt, Sequence[int] | None]]],
        align: int,
        reading: Reading,
    ) -> None:
        segments, offsets, row = self.segments, [], 0
        for segment in segments:
            offsets.append(row - segment.position)
            row += len(segment.tokens)
        rows, tokens, draws = list[int](), list[int](), dict[int, SamplingParams]()
        marked: list[Marked] = []
        for group, own in zip(groups, ends, strict=True):
            draws |= {len(rows) + read: draw for read, draw in group.draws.items()}
            for node, prompt, label in own:
                index, last = node.segment, prompt.tokens - 1
                tokens += label or chain.from_iterable(prompt.labels)
                if prompt.marks is not None:
                    marked.append(Marked(prompt.marks, index, offsets[index] + last))
                    positions = prompt.marks[:, 0].tolist()
                elif label:
                    positions = range(last, last + len(label))
                else:
                    rows += [offsets[index] + last] * len(prompt.labels)
                    continue
                backwards = []
                for position in reversed(positions):
                    while position < segments[index].position:
                        index = segments[index].parent
                    backwards.append(offsets[index] + position)
                rows += backwards[::-1]
        # The distinct rows that are read become the pass's readouts.
        numbers = {row: number for number, row in enumerate(sorted({*rows, *(each.last for each in marked)}))}
        readouts = list(map(numbers.__getitem__, rows))
        self.shape = Shape(segments, np.array(list(numbers), np.int32), align)
        draws = {readouts[read]: draw for read, draw in draws.items()}
        marked = [each._replace(last=numbers[each.last]) for each in marked]
        most = max((group.alternatives for group in groups if group.alternatives is not None), default=None)
        self.reads = Reads(np.array(readouts, np.int32), np.array(tokens, np.int32), reading, draws, marked, most)

    def _count(self, ends: Sequence[Sequence[tuple[_Node, Prompt, Sequence[int] | None]]]) -> None:
        # The last group that was seen to need each segment.
        users = [-1] * len(self.segments)
        for number, own in enumerate(ends):
            computed = borrowed = 0
            for node, _, _ in own:
                index = node.segment
                while index != ROOT and users[index] != number:
                    segment = self.segments[index]
                    if segment.cached or users[index] >= 0:
                        borrowed += segment.end - segment.position
                    else:
                        computed += len(segment.tokens)
                    users[index], index = number, segment.parent
            self.computed.append(computed)
            self.borrowed.append(borrowed)


def _append(node: _Node, tokens: bytes, bidirectional: bool) -> _Node:
    """Bidirectional tokens are shared only as a whole block."""
    if not (bidirectional and tokens):
        return node.insert(tokens)
    node = node.child(tokens, tokens)
    node.bidirectional = True
    return node
