"""A stack of layers, and the pass through it."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from ...patches.kv_cache import Kind, Place
from ...patches.layout import Shape
from ...patches.linear import Linear
from ...patches.ops import Ops
from ...patches.quantized import PLAIN, exact
from ...patches.rowwise import Branch, Norm
from .base import Layers, Model, Reads
from .footprint import Footprint
from .layers.attention import Attention
from .layers.delta_net import DeltaNet
from .layers.mixture import Mixture, SideBySide
from .layers.mlp import Mlp
from .passes import Flow, Pass
from .readout import Head, Readout, for_any_token
from .sampling import SamplingParams

# The block through which tokens see each other. `project` takes some rows of `[tokens, hidden]` to the inputs of `mix`,
# which alone needs all rows at once, and in the `last` layer returns only the readout rows. `output` goes back.
Mixer = Attention | DeltaNet
# The block that takes each token alone, from the residual stream after the layer's norm. Its `width` is the elements
# that it holds for each row at its peak, its input included, with or without the `fused_mlp` patch.
FeedForward = Mlp | Mixture | SideBySide


@dataclass(frozen=True)
class Layer:
    kind: str
    mixer_norm: Norm
    mixer: Mixer
    mlp_norm: Norm
    mlp: FeedForward
    after_mixer: Norm | None = None
    after_mlp: Norm | None = None
    scale: float = 1.0


@dataclass
class Decoder(Model):
    backend = "duoscore"

    embedding: Tensor
    layers: list[Layer]
    final_norm: Norm
    head: Readout
    embedding_scale: float = 1.0

    def __post_init__(self) -> None:
        self.device, self.dtype, self.vocabulary = self.embedding.device, self.embedding.dtype, len(self.embedding)
        self.operations = frozenset({"norm"}).union(
            *(layer.mixer.operations | layer.mlp.operations for layer in self.layers)
        )
        kinds = [layer.mixer.stores(self.dtype) for layer in self.layers]
        kinds += filter(None, [self.also_stores])
        self.kinds = Counter(kinds)
        self.places = [Place(list(self.kinds).index(kind), kinds[:n].count(kind)) for n, kind in enumerate(kinds)]

    @property
    def also_stores(self) -> Kind | None:
        """If anything reads every token's final state: what the cache keeps for it, like one more layer."""
        return self.head.stores

    def forward(self, run: Pass) -> Layers[Tensor]:
        """The final hidden state of the readout rows, `[readouts, hidden]`; or of all rows, if it `also_stores`.

        Only the mixing of tokens needs all rows at once. What lies between one layer's and the next runs by rows.
        """
        residual = self.embedding.index_select(0, run.layout.tokens)
        if self.embedding_scale != 1:
            residual *= self._rounded_scale
        for rows, embeddings in run.images:
            residual[rows] = embeddings
        before, flow = None, [residual]
        del residual
        for layer, place in zip(self.layers, self.places, strict=False):
            flow = run.by_rows(partial(between_layers, run, before, layer), flow)
            if run.arrivals:
                run.arrivals[place].wait()
            last = layer is self.layers[-1] and not self.also_stores
            before, flow = layer, [run.narrow(flow[0], last), *layer.mixer.mix(flow[1:], run, place, last)]
            yield
        return run.by_rows(partial(end_of_layers, run.ops, self.layers[-1], self.final_norm), flow)[0]

    @cached_property
    def _rounded_scale(self) -> float:
        """Checkpoints are trained with the scale rounded to the embedding's type."""
        return torch.tensor(self.embedding_scale, dtype=self.dtype).item()

    def score(self, run: Pass, reads: Reads) -> Layers[Tensor]:
        hidden = yield from self.forward(run)
        if run.arrivals:
            run.arrivals[self.places[-1]].wait()
        return (yield from self.read(hidden, reads, run.layout.shape, run.ops, run.chunk))

    def read(self, hidden: Tensor, reads: Reads, shape: Shape, ops: Ops, chunk: int) -> Layers[Tensor]:
        return self.head.read(hidden, reads, shape, self.places[-1])

    def top(self, hidden: Tensor, draws: Mapping[int, SamplingParams]) -> Tensor:
        assert isinstance(self.head, Head)
        return self.head.top(hidden, draws)

    def footprint(self) -> Footprint:
        return Footprint(self)

    def shallow(self) -> "Decoder":
        kinds = [layer.kind for layer in self.layers]
        # The last layer takes only the readout rows, so one more follows the first of each kind.
        layers = self.layers[: max(map(kinds.index, kinds)) + 2]
        return replace(self, layers=layers, head=for_any_token(self.head, self.embedding))

    def parts(self) -> Iterator[Any]:
        return parts_of(self)


def parts_of(whole: Any) -> Iterator[Any]:
    """The records, linear layers and tensors in a model, or in a part of one."""
    pending = [whole]
    while pending:
        part = pending.pop()
        if isinstance(part, list):
            pending += part
        elif isinstance(part, Tensor | Linear):
            yield part
        elif isinstance(part, nn.Module):
            yield from part.parameters()
        elif is_dataclass(part):
            yield part
            pending += [getattr(part, member.name) for member in fields(part)]


def _finish(ops: Ops, layer: Layer, flow: Flow) -> tuple[Tensor, Branch]:
    """A layer after its mixing. A block's output joins the stream in the next norm, where a patch can fuse the two."""
    branch = Branch(layer.mixer.output(flow[1:], ops), layer.after_mixer)
    del flow[1:]
    residual, x = ops.norm(flow.pop(), branch, layer.mlp_norm, layer.mlp.feed)
    del branch
    return residual, Branch(layer.mlp(x, residual, ops), layer.after_mlp, layer.scale)


def between_layers(run: Pass, before: Layer | None, layer: Layer, rows: slice, flow: Flow) -> Flow:
    """From one layer's mixed tokens to what the next will mix."""
    stream = _finish(run.ops, before, flow) if before else (flow.pop(), None)
    residual, x = run.ops.norm(*stream, layer.mixer_norm, layer.mixer.feed)
    del stream
    return [residual, *layer.mixer.project(x, run, rows)]


def end_of_layers(ops: Ops, last: Layer, norm: Norm, rows: slice, flow: Flow) -> Flow:
    """From the last layer's mixed tokens to the final hidden state."""
    return [exact(ops.norm(*_finish(ops, last, flow), norm, PLAIN)[1])]
