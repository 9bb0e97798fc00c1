"""One model with its format, its stream, and the patches that it has been seen to run correctly."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from ...patches.layout import Shape
from ...patches.ops import PATCHES, Ops
from ...patches.packing import lay_out
from ...patches.sparse import Sparsity
from ...protocol import presets
from ...protocol.errors import InvalidRequest, StartupError
from ...protocol.replies import Difference, ModelInfo
from ...protocol.settings import ModelSpec, Settings
from .. import formats
from ..cache.host_tier import Arrivals
from ..loading import schemes
from ..loading.checkpoint import Checkpoint
from ..loading.model import is_ours, load
from ..loading.stock import has_unquantized_experts
from ..models.base import Layers, Reads
from ..models.decoder import Decoder
from ..models.footprint import Footprint
from ..models.passes import CHUNK_ROWS, Pass
from ..startup import checks
from ..vision.placement import Placement
from .chains import with_chains
from .constants import Constants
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
    # Only if it computes tokens of images.
    placement: Placement | None = None
    # The model's graphs, if its patches allow them.
    graphs: Graphs | None = None


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Whatever a library raises about a checkpoint, as one sentence that names it."""
    try:
        yield
    except StartupError:
        raise
    except torch.OutOfMemoryError:
        cause = "does not fit in the device's memory or under --memory-limit"
        raise StartupError(f"{name} {cause}; try a smaller model or scheme") from None
    except Exception as error:
        cause = (str(error).strip() or repr(error)).partition("\n")[0]
        raise StartupError(f"{name} cannot be loaded: {cause}") from error


class Runner:
    def __init__(self, spec: ModelSpec, settings: Settings, device: torch.device) -> None:
        """Opens the checkpoint, so that a mistake in it shows before any model's weights are read."""
        self.role: Literal["K", "U"] = spec.role
        self.name, self.device = spec.name, device
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.current_stream = self.stream
        self._mtp = spec.mtp
        self._settings, self._stock = settings, settings.backend == "stock"
        # Its vision tower, once that has been needed; or why it has none.
        self.tower: Tower | None = None
        self._no_tower: str | None = None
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
        with loading(self.name):
            self.checkpoint = Checkpoint.open(spec.name, spec.tokenizer, spec.adapter)
            self.format = formats.load(self.checkpoint, spec, settings)
            self.format.tower = self.need_tower
            # Encoders are too small to gain from FP8.
            quantizes = self.format.readout != "score" or is_ours(self.checkpoint)
            self.scheme = schemes.choose(spec.scheme or self.checkpoint.scheme, device, quantizes)

    def load(self) -> None:
        with loading(self.name), self.on():
            self.model = model = load(
                self.checkpoint,
                self.scheme,
                self.device,
                readout=self.format.readout,
                stock=self._stock,
                drafts=self._mtp,
            )
            if self.format.tokenizer.largest_id >= model.vocabulary:
                raise ValueError(f"its tokenizer has more tokens than its {model.vocabulary} embeddings")
            checks.check_weights(model, self.scheme)
            self._additions = self.checkpoint.digests() | self.format.digests
        self.format.tokenizer.context = min(self.format.tokenizer.context, model.context)
        self.classes, self._dtypes, self.parameter_bytes = checks.census(model)
        self.footprint = Footprint(model) if isinstance(model, Decoder) else None
        self.places = model.places if isinstance(model, Decoder) else []

    def need_tower(self) -> "Tower":
        """Loads it to the host the first time. Raises if the model cannot read images."""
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

    def _load_tower(self) -> "Tower":
        if self._settings.vision == "off":
            raise ValueError("the service runs with --vision off")
        if not self.format.takes_images:
            raise ValueError(f"the {self.format.name} format has no place for them")
        if not getattr(self.checkpoint.whole_config, "vision_config", None):
            raise ValueError("it has no vision tower")
        if not isinstance(self.model, Decoder):
            raise ValueError("it runs on the stock backend, which reads only text")
        # This imports transformers' modelling code, which takes seconds.
        from ..vision.tower import Tower

        format = self.format
        return Tower(
            self.checkpoint, format.tokenizer, format.image_pixels, self.device, self.model.dtype, self._settings
        )

    def info(self) -> ModelInfo:
        return ModelInfo(
            name=self.name,
            format=self.format.name,
            backend="duoscore" if isinstance(self.model, Decoder) else "stock",
            scheme=self.scheme.name,
            unquantized_experts=has_unquantized_experts(self.model.parts(), self.scheme),
            random_weights=self.checkpoint.folder is None,
            context=self.format.tokenizer.context,
            classes=dict(self.classes),
            dtypes=dict(self._dtypes),
            parameter_bytes=self.parameter_bytes,
            patches=sorted(self.usable(presets.PATCHES)),
            skipped_patches=self.skipped,
            fallbacks=self.fallbacks,
            labels=self.format.classes,
            additions=self._additions or None,
            depends_on=self.format.depends_on,
            confidence=self.format.confidence and self.format.confidence.__name__,
        )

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

    def layer_flops(self, shape: Shape) -> float:
        """Roughly what one layer of a pass takes."""
        longest = max(segment.end for segment in shape.segments)
        return self.flops(longest) * shape.capacity.rows / longest / max(1, len(self.places))

    def graphs_for(self, patches: frozenset[str]) -> Graphs | None:
        """Its graphs, if a request with these patches may replay them."""
        return self.graphs if self.graphs and "graph" in patches and self.table(patches) is self.graphs.ops else None

    def prepare(self, plan: Plan, patches: frozenset[str], chunk: int = CHUNK_ROWS) -> Prepared:
        ops, shape, reads = self.table(patches), plan.shape, plan.reads
        graphs = self.graphs_for(patches)
        placement = plan.placement if plan.placement and plan.placement.images else None
        graph = graphs.find(shape) if graphs and not placement else None
        size = self.footprint.pass_bytes(shape, reads, ops, chunk, graph is not None) if self.footprint else 0
        if placement:
            size = self.need_tower().pass_bytes(placement, shape.capacity.rows, size)
        return Prepared(shape, reads, ops, chunk, graph, size, placement, graphs)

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
            assert isinstance(self.model, Decoder)
            fetch(False)
            values = self.model.read(each.graph.replay(each.shape), each.reads, each.shape, each.ops, each.chunk)
        else:
            # The layout goes first, or it would wait on the bus behind gigabytes.
            run = Pass(lay_out(each.shape, self.device), each.ops, each.chunk, fetch(True))
            if each.placement:
                run = yield from self.need_tower().enter(run, each.placement)
            values = yield from self.model.score(run, each.reads)
            if run.sparse_shares and shares is not None:
                shares.append(torch.stack(run.sparse_shares).mean().to("cpu", non_blocking=True))
        if chains := each.reads.chains:
            assert isinstance(self.model, Decoder)
            values = with_chains(values, chains, self.model, each.ops, each.graphs)
        return values.to("cpu", non_blocking=True)
