"""One model with its format, its stream, and the patches that it has been seen to run correctly."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..patches.layout import Shape
from ..patches.linear import Linear
from ..patches.ops import PATCHES, Ops, row_alignment, runs_kernels
from ..protocol import presets
from ..protocol.errors import StartupError
from ..protocol.replies import Difference, ModelInfo
from ..protocol.settings import ModelSpec, Settings
from . import checks, formats, models
from .checkpoint import Checkpoint
from .graphs import GRAPH_TOKENS, Graphs
from .models import schemes
from .models.base import Reads, Resident
from .models.blocks import Decoder
from .plan import Tree, plan


class Clock:
    """A point in a stream's work, or on the CPU, where work is done as it is launched, in time."""

    def __init__(self, stream: torch.cuda.Stream | None) -> None:
        self.event = torch.cuda.Event(enable_timing=True) if stream else None
        if self.event:
            self.event.record(stream)
        self.time = time.perf_counter()

    def wait(self) -> None:
        if self.event:
            self.event.synchronize()

    def ms_since(self, start: "Clock") -> float:
        self.wait()
        return start.event.elapsed_time(self.event) if start.event and self.event else 1e3 * (self.time - start.time)


@dataclass(frozen=True)
class Launched:
    """Passes that are on their way. `scores` holds the reads of each, on the host, once `end` is reached."""

    scores: list[Tensor]
    start: Clock
    end: Clock
    replayed: bool

    def reads(self) -> np.ndarray:
        self.end.wait()
        return np.concatenate([scores.numpy() for scores in self.scores])


@contextmanager
def _loading(name: str) -> Iterator[None]:
    """Whatever a library raises about a checkpoint, as one sentence that names it."""
    try:
        yield
    except StartupError:
        raise
    except torch.OutOfMemoryError:
        raise StartupError(f"{name} does not fit in the device's memory; try a smaller model or scheme") from None
    except Exception as error:
        cause = (str(error).strip() or repr(error)).partition("\n")[0]
        raise StartupError(f"{name} cannot be loaded: {cause}") from error


class Runner:
    def __init__(self, spec: ModelSpec, settings: Settings, device: torch.device) -> None:
        """Opens the checkpoint, so that a mistake in it shows before any model's weights are read."""
        self.role, self.name, self.device = spec.role, spec.name, device
        self.scheme = schemes.choose(spec.scheme, device)
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.graphs: Graphs | None = None
        self._stock = settings.backend == "stock"
        self._versions: dict[str, Callable[..., Any]] = {}
        self._tables: dict[frozenset[str], Ops] = {}
        self.skipped = {"sparse": "it is not implemented"}
        self.conv_probe: Difference | None = None
        with _loading(self.name):
            self.checkpoint = Checkpoint.open(spec.name, settings.tokenizer)
            self.format = formats.load(self.checkpoint, spec, settings)

    def load(self) -> None:
        with _loading(self.name), self._on_stream():
            self.model = models.load(
                self.checkpoint, self.scheme, self.device, readout=self.format.readout, stock=self._stock
            )
            if self.format.tokenizer.largest_id >= self.model.vocabulary:
                raise ValueError(f"its tokenizer has more tokens than its {self.model.vocabulary} embeddings")
            checks.check_weights(self.model, self.scheme)
        self.classes, self._dtypes, self._bytes = checks.census(self.model)

    def warm_up(self, graph_tokens: int, batch_tokens: int) -> None:
        """Checks each patch, which also compiles its kernels, then captures the graphs."""
        with _loading(self.name), self._on_stream():
            for name, trial in checks.try_patches(self.model).items():
                if isinstance(trial, str):
                    self.skipped[name] = trial
                elif trial.failure:
                    logging.warning("%s will not use %s: %s", self.name, name, trial.failure)
                    self.skipped[name] = trial.failure
                else:
                    self._versions[name] = trial.version
                    self.conv_probe = trial.difference if name == "fastconv" else self.conv_probe
            best = self.table(presets.EXACT)
            self.parity, failure = checks.sharing_error(self.model, best, self.scheme)
            if failure:
                logging.warning("%s will run each prompt whole: %s", self.name, failure)
                self.skipped |= dict.fromkeys(("state_once", "longcache"), failure)
            if self.stream and isinstance(self.model, Decoder):
                self._run_every_size(graph_tokens, batch_tokens)
            if obstacle := self._obstacle_to_graphs(graph_tokens) or self._capture(best, graph_tokens):
                self.skipped["graph"] = obstacle

    def _capture(self, ops: Ops, graph_tokens: int) -> str | None:
        """Returns what went wrong, if anything."""
        assert isinstance(self.model, Decoder)
        try:
            graphs = Graphs(self.model, ops, graph_tokens)
            failure = checks.replay_failure(self.model, graphs)
            self.graphs = None if failure else graphs
        except RuntimeError as error:
            failure = str(error).partition("\n")[0]
        if failure:
            logging.warning("%s will not use graphs: %s", self.name, failure)
        return failure

    def _run_every_size(self, graph_tokens: int, batch_tokens: int) -> None:
        """CUDA loads a library's kernel at its first use, and cuBLAS picks one by size."""
        model, ops = self.model.shallow(), self.table(presets.EXACT)
        sizes = [(tokens, 2) for tokens in range(max(batch_tokens, GRAPH_TOKENS), graph_tokens - 1, -256)]
        for tokens, questions in [*sizes, *((1, 2**power) for power in range(9))]:
            (tree,) = plan(checks.sample_prompts(model, tokens, [4] * questions), share=True)
            model.score(*self._shape(tree), ops, {})
        # A long pass has kernels of its own, also where its state is resident.
        past: Resident = {}
        for tree in plan(checks.sample_prompts(model, 1, [1, GRAPH_TOKENS]), share=True, ubatch=1):
            past = model.score(*self._shape(tree), ops, past)[1]

    def _obstacle_to_graphs(self, graph_tokens: int) -> str | None:
        if not isinstance(self.model, Decoder):
            return "the backend is stock"
        if not runs_kernels(self.device, self.model.dtype):
            return "it needs a GPU and bf16 activations"
        if not all(part.replays for part in self.model.parts() if isinstance(part, Linear)):
            return f"{self.scheme.name} products cannot be captured"
        for name in presets.BASE:
            patch = PATCHES[name]
            if patch.op in self.model.operations and self._versions.get(name) in (None, patch.portable):
                return f"it needs the kernel of {name}"
        return "--graph-tokens is under 32" if graph_tokens < 32 else None

    def info(self) -> ModelInfo:
        return ModelInfo(
            name=self.name,
            format=self.format.name,
            backend="duoscore" if isinstance(self.model, Decoder) else "stock",
            scheme=self.scheme.name,
            random_weights=self.checkpoint.folder is None,
            context=self.format.tokenizer.context,
            classes=dict(self.classes),
            dtypes=dict(self._dtypes),
            parameter_bytes=self._bytes,
            patches=sorted(self.usable(presets.PATCHES)),
            skipped_patches=self.skipped,
        )

    def usable(self, patches: frozenset[str]) -> frozenset[str]:
        return patches.difference(self.skipped)

    def table(self, patches: frozenset[str]) -> Ops:
        names = patches.intersection(self._versions)
        if names not in self._tables:
            self._tables[names] = replace(Ops(), **{PATCHES[name].op: self._versions[name] for name in names})
        return self._tables[names]

    def launch(
        self,
        passes: Sequence[Tree],
        patches: frozenset[str],
        after: Clock | None = None,
        between: Callable[[], None] = lambda: None,
    ) -> Launched:
        """Queues passes on the model's stream without waiting for them. `between` may raise to give up."""
        ops = self.table(patches)
        graphs = self.graphs if self.graphs and "graph" in patches and ops is self.graphs.ops else None
        if self.stream and after and after.event:
            self.stream.wait_event(after.event)
        past: Resident = {}
        scores, replayed, start = [], True, Clock(self.stream)
        with self._on_stream():
            for number, tree in enumerate(passes):
                if number:
                    between()
                shape, reads = self._shape(tree)
                if graphs and (hidden := graphs.replay(shape)) is not None:
                    assert isinstance(self.model, Decoder)
                    values = self.model.head.read(hidden[: len(shape.readouts)], reads)
                else:
                    values, kept = self.model.score(shape, reads, ops, past if shape.past_bounds[-1] else {})
                    past, replayed = kept or past, False
                scores.append(values.to("cpu", non_blocking=True))
        return Launched(scores, start, Clock(self.stream), replayed)

    def _shape(self, tree: Tree) -> tuple[Shape, Reads]:
        rows, reads = Reads.of(tree.rows, tree.tokens, self.format.normalised)
        return Shape(tree.segments, rows, row_alignment(self.device)), reads

    def _on_stream(self) -> AbstractContextManager[Any]:
        return torch.cuda.stream(self.stream) if self.stream else nullcontext()
