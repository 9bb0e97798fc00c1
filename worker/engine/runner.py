"""One model with its format, its stream, and the patches that it has been seen to run correctly."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
from torch import Tensor

from ...patches.layout import Shape
from ...patches.ops import PATCHES, Ops
from ...patches.packing import lay_out
from ...patches.sparse import Sparsity
from ...protocol import presets
from ...protocol.errors import InvalidRequest
from ...protocol.replies import Difference, ModelInfo
from ...protocol.settings import ModelSpec, Settings
from ..cache.host_tier import Arrivals
from ..formats.base import Format
from ..loading.checkpoint import Checkpoint
from ..loading.schemes import Scheme
from ..models.base import Layers, Model, Reads, complete
from ..models.passes import CHUNK_ROWS, Pass
from ..vision.placement import Placement
from .constants import Constants
from .drafts import with_chains
from .graphs import Graph, Graphs
from .planner import Plan

if TYPE_CHECKING:
    from ..vision.tower import Tower


@dataclass(frozen=True)
class Prepared:
    """A pass that is ready to launch, as `graph` or eagerly, and will take at most `bytes`; 0 if that is not known."""

    shape: Shape
    reads: Reads
    ops: Ops
    chunk: int
    graph: Graph | None
    bytes: int
    # Roughly the arithmetic of one layer; 0 for a graph, which cannot pause.
    layer_flops: float
    # Only if it computes tokens of images.
    placement: Placement | None = None
    # The model's graphs, if its patches allow them.
    graphs: Graphs | None = None


class OpenedModel(NamedTuple):
    """All that is known of a model before its weights are read."""

    spec: ModelSpec
    checkpoint: Checkpoint
    format: Format
    scheme: Scheme


class Runner:
    def __init__(
        self,
        opened: OpenedModel,
        model: Model,
        stream: torch.cuda.Stream | None,
        info: ModelInfo,
        settings: Settings,
        load_tower: Callable[[], "Tower"],
    ) -> None:
        """`startup/load.py` makes it. `info` lacks what warming up will find."""
        spec, self.checkpoint, self.format, self.scheme = opened
        self.role: Literal["K", "U"] = spec.role
        self.name, self.model, self.device, self.footprint = spec.name, model, model.device, model.footprint()
        self.stream = self.current_stream = stream
        self._info, self.classes, self.parameter_bytes = info, Counter(info.classes), info.parameter_bytes
        # The vision tower, once a request has needed it; or why the model has none.
        self.tower: Tower | None = None
        self._no_tower: str | None = None
        self._load_tower, self.format.tower = load_tower, self.need_tower
        self._sparsity = Sparsity(settings.sparse_threshold, settings.sparse_stride)
        self._tables: dict[frozenset[str], Ops] = {}
        self.constants = Constants()
        # Warming up sets these.
        self.versions: dict[str, Callable[..., Any]] = {}
        self.skipped: dict[str, str] = {}
        self.fallbacks: dict[str, str] = {}
        self.graphs: Graphs | None = None
        self.conv_probe: Difference | None = None
        self.parity = 0.0

    def need_tower(self) -> "Tower":
        """Loads the vision tower to the host the first time. Raises if the model cannot read images."""
        if not (self.tower or self._no_tower):
            try:
                self.tower = self._load_tower()
            except MemoryError:
                raise
            except Exception as error:  # A library can raise any error about a checkpoint.
                self._no_tower = (str(error).strip() or repr(error)).partition("\n")[0]
        if not self.tower:
            raise InvalidRequest(f"{self.name} cannot read images, since {self._no_tower}", "images")
        return self.tower

    def info(self) -> ModelInfo:
        patches = sorted(self.usable(presets.PATCHES))
        found = {"patches": patches, "skipped_patches": self.skipped, "fallbacks": self.fallbacks}
        return self._info.model_copy(update=found)

    def need_head(self, kind: str) -> None:
        if self.format.readout:
            raise InvalidRequest(f"{kind} needs an LM head, and {self.name} has only a readout of labels", "_kind")

    def usable(self, patches: frozenset[str]) -> frozenset[str]:
        return patches.difference(self.skipped)

    def usable_ops(self, patches: frozenset[str]) -> frozenset[str]:
        """Those that replace an operation of this model, and so change how its values round."""
        return patches.intersection(self.versions)

    def table(self, patches: frozenset[str]) -> Ops:
        names = self.usable_ops(patches)
        if names not in self._tables:
            ops = replace(Ops(), **{PATCHES[name].op: self.versions[name] for name in names})
            self._tables[names] = replace(ops, sparse=ops.sparse and partial(ops.sparse, sparsity=self._sparsity))
        return self._tables[names]

    def flops(self, tokens: int) -> float:
        return self.footprint.flops(tokens) if self.footprint else 0.0

    def layer_flops(self, rows: int, longest: int) -> float:
        """Roughly what one layer takes in a pass of `rows` rows, whose longest prompt has `longest` tokens."""
        return self.flops(longest) * rows / longest / max(1, len(self.model.places))

    def graphs_for(self, patches: frozenset[str]) -> Graphs | None:
        """Its graphs, if a request with these patches may replay them."""
        return self.graphs if self.graphs and "graph" in patches and self.table(patches) is self.graphs.ops else None

    def prepare(self, plan: Plan, patches: frozenset[str], chunk: int = CHUNK_ROWS) -> Prepared:
        ops, shape, reads = self.table(patches), plan.shape, plan.reads
        graphs = self.graphs_for(patches)
        placement = plan.placement if plan.placement and plan.placement.images else None
        graph = graphs.find(shape) if graphs and not placement else None
        chunk = self.footprint.chunk_for(shape, ops, chunk) if self.footprint else chunk
        size = self.footprint.pass_bytes(shape, reads, ops, chunk, graph is not None) if self.footprint else 0
        if placement:
            size = self.need_tower().pass_bytes(placement, shape.capacity.rows, size)
        flops = 0.0 if graph else self.layer_flops(shape.capacity.rows, max(each.end for each in shape.segments))
        return Prepared(shape, reads, ops, chunk, graph, size, flops, placement, graphs)

    @contextmanager
    def on(self, borrowed: torch.cuda.Stream | None = None) -> Iterator[None]:
        """Makes its stream current or, in the same order as its other work, another model's."""
        own, stream = self.stream, borrowed or self.stream
        if not (own and stream):
            yield
            return
        if stream is not own:
            stream.wait_stream(own)
        # Not `torch.cuda.stream`, which first asks the driver three questions.
        torch.cuda.set_stream(stream)
        self.current_stream = stream
        try:
            yield
        finally:
            torch.cuda.set_stream(torch.cuda.default_stream(self.device))
            if stream is not own:
                own.wait_stream(stream)

    def launch(
        self, each: Prepared, fetch: Callable[[bool], Arrivals] = lambda _: {}, shares: list[Tensor] | None = None
    ) -> Layers[Tensor]:
        """Queues a pass, within `on`. Its result is on the host once the stream has done that work.

        `fetch` starts the copies of blocks that come from the host, and is told whether the pass can wait for them
        layer by layer. Under `sparse`, the share of attention blocks that were kept is added to `shares`.
        """
        if each.graph:
            fetch(False)
            # The readout must not pause, since the next replay overwrites this one's result.
            hidden = each.graph.replay(each.shape)
            values = complete(self.model.read(hidden, each.reads, each.shape, each.ops, each.chunk))
        else:
            # The layout goes first, or it would wait on the bus behind gigabytes.
            run = Pass(lay_out(each.shape, self.device), each.ops, each.chunk, fetch(True))
            if each.placement:
                run = yield from self.need_tower().enter(run, each.placement)
            values = yield from self.model.score(run, each.reads)
            if run.sparse_shares and shares is not None:
                shares.append(torch.stack(run.sparse_shares).mean().to("cpu", non_blocking=True))
        if chains := each.reads.chains:
            values = with_chains(values, chains, self.model, each.ops, each.graphs)
        return values.to("cpu", non_blocking=True)
