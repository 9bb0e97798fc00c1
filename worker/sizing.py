"""The memory that a model will need on a GPU, predicted as the engine does it, from a copy that has no storage."""

import copy
import functools
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..patches import int4
from ..patches.linear import Linear, Weight
from ..patches.ops import PATCHES, Ops, row_alignment, runs_kernels
from ..protocol import presets
from ..protocol.checkpoints.folder import Contents
from ..protocol.errors import StartupError, TooLarge
from ..protocol.questions import Choice
from ..protocol.requests import QuestionRequest
from ..protocol.settings import ModelSpec, Settings
from . import formats
from .engine.graphs import GRAPH_TOKENS, capacities
from .engine.memory import LEAST_CHUNK
from .engine.planner import Group, Plan, Sharing
from .engine.prompt import Prompt
from .formats.base import Format
from .formats.ranker import TextsFormat
from .loading.checkpoint import Checkpoint
from .loading.layouts import plain_name
from .loading.lora import path_of
from .loading.model import build, obstacle_to_our_backend
from .loading.schemes import SCHEMES
from .loading.shapes import Random
from .loading.tensors import keys_in
from .models.footprint import Footprint
from .models.passes import CHUNK_ROWS
from .requests.passes import BUDGETS
from .startup.checks import census, readable
from .startup.load import loading
from .startup.start import GPU_BATCH_TOKENS
from .startup.warmup import most_graph_tokens

META = torch.device("meta")
# The length of each question, of which half is its four options.
QUESTION_TOKENS = 60
# What converting a quantized weight to a scheme takes for each element: the weight in fp32, and its codes as indices.
_CONVERSION_BYTES = 7
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.json", "vocab.txt")


class SizingInput:
    """A model's configuration and format, and the prompts of one request to it."""

    def __init__(self, spec: ModelSpec, settings: Settings, questions: int) -> None:
        self.spec, self.settings, self._questions = spec, settings, questions
        with loading(spec.name):
            self.checkpoint = checkpoint = Checkpoint.open(spec.name, spec.tokenizer, spec.adapter)
            has_tokenizer = any((checkpoint.tokenizer_folder / name).is_file() for name in _TOKENIZER_FILES)
            self.format: Format | None = formats.load(checkpoint, spec, settings) if has_tokenizer else None
        self.context = min(filter(None, (checkpoint.context, settings.max_tokens, 2**20)))
        self.prompts = functools.cache(self._prompts)

    def _prompts(self, state: int) -> list[Prompt] | None:
        """For a state of about this many tokens. None if a prompt would be longer than the context."""
        if self.format and not isinstance(self.format, TextsFormat):
            options = {name: " the" * (QUESTION_TOKENS // 8 - 2) for name in ("first", "second", "third", "fourth")}
            questions: dict[str, Any] = {
                f"q{number}": Choice(instructions=f"{number}" + " the" * (QUESTION_TOKENS // 2), criteria=options)
                for number in range(self._questions)
            }
            text = " the" * round(state * 1000 / len(self.format.tokenizer.encode(" the" * 1000)))
            (asked,) = self.format.ask_all([QuestionRequest(state=text, questions=questions)])
            if isinstance(asked, TooLarge):
                return None
            if isinstance(asked, Exception):
                raise StartupError(f"{self.spec.name} cannot be asked a choice: {asked}")
            return [each.prompt for each in asked]
        shared, rests = np.zeros(state, np.int32), np.arange(self._questions, dtype=np.int32)
        prompts = [Prompt(str(n), shared, rests[n : n + 1].repeat(QUESTION_TOKENS), [[0]]) for n in rests]
        return prompts if state + QUESTION_TOKENS <= self.context else None


class _Int4(Random):
    """A checkpoint of 4-bit integers as it would load, without storage: the modules that it leaves out are not packed.

    If its weights are one file that is not downloaded, nothing lists them, and every projection counts as packed.
    """

    def __init__(self, contents: Contents, group: int) -> None:
        self._groups = int4.BLOCK // group
        files = [path for shard in contents.shards if (path := contents.folder / shard).is_file()]
        keys = [*contents.weight_map] or [key for path in files for key in keys_in(path)]
        self._packed = {path_of(plain_name(key)) for key in keys if plain_name(key) != key}

    def weight(self, name: str, shape: tuple[int, ...], device: torch.device, expert: int | None = None) -> Weight:
        if not (name in self._packed if self._packed else "_proj" in name and len(shape) == 2):
            return super().weight(name, shape, device)
        size = -(-shape[1] // int4.BLOCK), shape[0]
        codes = torch.empty(*size, 64, dtype=torch.uint8, device=device)
        return int4.Packed(codes, codes.new_empty(*size, self._groups, dtype=torch.int32), shape[1])


class MetaModel:
    """A model under one scheme. Sizes are in bytes, and a request does not use the prefix cache."""

    def __init__(self, subject: SizingInput, scheme_name: str) -> None:
        self._subject, settings, format = subject, subject.settings, subject.format
        checkpoint, readout = subject.checkpoint, format and format.readout
        scheme = replace(SCHEMES[scheme_name], linear=_once(SCHEMES[scheme_name].linear))
        stored, contents = checkpoint.quantization, checkpoint.contents
        with loading(checkpoint.name):
            if obstacle := obstacle_to_our_backend(checkpoint, readout, scheme):
                raise StartupError(
                    f"{checkpoint.name} uses {obstacle}, so it runs on the stock backend, whose memory is not "
                    "predicted; start it, and read `memory` in the reply to `stats`"
                )
            # Without its files, a checkpoint gives random tensors, which on this device have only a shape.
            random = _Int4(contents, stored.group) if contents and scheme_name == stored.scheme == "int4" else None
            model = build(replace(checkpoint, parts=None), scheme, META, readout, subject.spec.mtp, random)
        self._model = model
        self.weights = census(model)[2]
        linears = [part for part in model.parts() if isinstance(part, Linear)]
        widest = max(part.stop - part.start for layer in linears for part in layer.parts) * model.embedding.shape[1]
        self._conversion = _CONVERSION_BYTES * widest if stored.method else 0
        self._footprint = Footprint(model)
        kernels = runs_kernels(META, model.dtype)
        # The prediction asks only which operations are patched, and never calls one.
        patched = {patch.op: object() for name, patch in PATCHES.items() if name in presets.EXACT and kernels}
        self._ops = replace(Ops(), **patched)
        self._graphs, self.graph_pool = [], 0
        if kernels and all(layer.replays for layer in linears):
            most = GRAPH_TOKENS if settings.graph_tokens is None else settings.graph_tokens
            layer_flops = self._footprint.flops(1) / len(model.places)
            batched = most_graph_tokens(layer_flops, settings.graph_tokens, settings.batch_tokens or GPU_BATCH_TOKENS)
            self._graphs = capacities(most, 0, "delta" in model.operations)
            if self._graphs:
                # All graphs share one pool, which is as large as the eager pass of the largest.
                largest = Prompt("", np.zeros(batched - 1, np.int32), np.zeros(1, np.int32), [[0]])
                self.graph_pool = self._bytes(self._plan(readable([largest])), self._footprint.pass_bytes, CHUNK_ROWS)

    def peak(self, state: int) -> int | None:
        """What a request is expected to take above the weights and the graphs' pool. None if it is too long."""
        if not (prompts := self._subject.prompts(state)):
            return None
        plan = self._plan(prompts)
        replayed = any(graph.holds(plan.shape.capacity) for graph in self._graphs)
        return self._bytes(plan, self._footprint.peak_bytes, CHUNK_ROWS, replayed)

    def least(self, state: int) -> int | None:
        """The free memory without which the worker would refuse that request, or could not convert its last weight."""
        if not (prompts := self._subject.prompts(state)):
            return None
        request = self._bytes(self._plan(prompts), self._footprint.pass_bytes, LEAST_CHUNK)
        return max(request, self._conversion - self.graph_pool)

    def _plan(self, prompts: Sequence[Prompt]) -> Plan:
        format, page = self._subject.format, self._subject.settings.page_size
        sharing: Sharing = "labels" if prompts[0].attention == "noncausal_full_attention" else "prefixes"
        # Prompts that share nothing are split over several passes.
        count = len(prompts) if sharing == "prefixes" else max(1, BUDGETS[0] // prompts[0].tokens)
        reading = format.reading if format else "logits"
        return Plan([Group(prompts[:count], sharing)], self._model.kinds, page, row_alignment(META), reading)

    def _bytes(self, plan: Plan, predict: Callable[..., int], chunk: int, replayed: bool = False) -> int:
        return predict(plan.shape, plan.reads, self._ops, chunk, replayed) + sum(each.nbytes for each in plan.blocks)


def longest_state(models: Sequence[MetaModel], limit: int, context: int) -> tuple[int, bool]:
    """The most tokens that fit, with the models in turn, and whether the context is what bounds them."""
    room = limit - sum(model.weights + model.graph_pool for model in models)

    def needs(state: int) -> list[int | None]:
        return [model.least(state) for model in models]

    step = max(1, context // 512)
    states = range(step, context + step + 1, step)
    count = bisect_left(states, True, key=lambda state: any(size is None or size > room for size in needs(state)))
    return count * step, bool(count) and None in needs(states[count])


def _once(make: Callable[..., Linear]) -> Callable[..., Linear]:
    """Builds one linear layer of each shape and copies it, since quantizing takes long even without storage."""
    made: dict[tuple[object, ...], Linear] = {}

    def linear(
        weights: Iterable[Weight], inputs: int, outputs: Sequence[int], bias: Tensor | None, *rest: Any, **options: Any
    ) -> Linear:
        # A checkpoint may pack some of q, k and v and not the others. A stack's experts are all alike.
        first = list(islice(weights := iter(weights), 3))
        if (key := (inputs, *outputs, bias is None, *map(type, first))) not in made:
            made[key] = make(chain(first, weights), inputs, outputs, bias, *rest, **options)
        return copy.deepcopy(made[key])

    return linear
