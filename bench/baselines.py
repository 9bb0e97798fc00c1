"""What a scorer built on stock transformers takes for the same prompts. Masks are causal, which favours it."""

import copy
import logging
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from os.path import commonprefix
from typing import Any

import torch
from transformers import AutoModel
from transformers.utils.import_utils import is_flash_attn_2_available

from ..protocol.settings import ModelSpec
from ..worker.loading.checkpoint import Checkpoint
from ..worker.models.stock import cache_name
from .prompts import Sample

# Past this a prompt is long: one question stands for all, and it is timed once.
_LONG = 8192
# With sliding layers, sdpa takes a long prompt through the cache in pieces. Taken whole, it would be attended to in
# full under a mask, which is slower still.
_PIECE = 2048
# A batch of a file's rows has at most this many new tokens, and this many with its copies of their common prefix.
_BATCH_TOKENS, _BATCH_KEYS = 8192, 2**17


def measure(spec: ModelSpec, device: str, samples: Mapping[str, Sample]) -> dict[str, tuple[float, float]]:
    """Each sample's time per question and with a shared state, under transformers' fastest attention and experts."""
    best = dict.fromkeys(samples, (math.inf, math.inf))
    with _loaded(spec, device) as stock:
        stock.choose_experts(next(iter(samples.values())).prompts[0][:_PIECE])
        for attention in stock.attentions():
            for name, sample in samples.items():
                try:
                    times = stock.rows(attention, sample) if sample.are_rows else stock.request(attention, sample)
                except Exception as error:
                    if math.isinf(best[name][0]):
                        raise
                    logging.warning("%s cannot run %s: %s", attention, name, str(error).partition("\n")[0])
                    break
                best[name] = min(best[name][0], times[0]), min(best[name][1], times[1])
    return {name: (each, min(each, shared)) for name, (each, shared) in best.items()}


def padded_ms(spec: ModelSpec, device: str, prompts: Sequence[list[int]]) -> float:
    """Whole prompts in padded batches, of whichever size is the fastest."""
    with _loaded(spec, device) as stock:
        times = []
        for size in (16, 32, len(prompts)):
            batches = [prompts[start : start + size] for start in range(0, len(prompts), size)]
            run = partial(stock.batches, batches)
            run()
            times.append(_ms(run, 3))
        return min(times)


def images_ms(
    spec: ModelSpec, device: str, prompts: Sequence[list[int]], pixels: Callable[[], Mapping[str, torch.Tensor]]
) -> float:
    """Processing an image once, and then one forward of the multimodal model for each whole prompt."""
    with _loaded(spec, device, whole=True) as stock:
        model = stock.model

        def run() -> None:
            with torch.device("cpu"):
                inputs = pixels()
            inputs = {name: x.to(device) for name, x in inputs.items()}
            for ids in (torch.tensor([prompt]) for prompt in prompts):
                types = {"mm_token_type_ids": (ids == model.config.image_token_id).int()}
                model(input_ids=ids, use_cache=False, **inputs, **({} if "pixel_attention_mask" in inputs else types))

        run()
        return _ms(run, 1 if device == "cpu" else 5)


@contextmanager
def _loaded(spec: ModelSpec, device: str, whole: bool = False) -> Iterator["_Stock"]:
    if device == "cpu":
        sys.modules["fla"] = None  # pyright: ignore[reportArgumentType]
    checkpoint = Checkpoint.open(spec.name, spec.tokenizer)
    dtype = torch.float32 if device == "cpu" and spec.scheme in (None, "fp32") else torch.bfloat16
    with torch.device(device), torch.no_grad():
        if checkpoint.folder:
            model = AutoModel.from_pretrained(checkpoint.folder, dtype=dtype, use_kernels=False)
        else:
            model = AutoModel.from_config(checkpoint.whole_config if whole else checkpoint.config, dtype=dtype)
        yield _Stock((model if whole else getattr(model, "language_model", model)).eval())


class _Stock:
    """It stops at the last hidden state, as a scorer that reads a few labels would."""

    def __init__(self, model: Any) -> None:
        self.model, self._cache = model, cache_name(model)
        self.kinds = getattr(model.config, "layer_types", None) or ()
        self._default = self._attention = model.config._attn_implementation

    def attentions(self) -> list[str]:
        """The model's default, then those that may beat it. Without a window, sdpa's cuDNN kernel beats flex."""
        if self.model.device.type != "cuda":
            return [self._default]
        flash = ["flash_attention_2"] if is_flash_attn_2_available() else []
        return [self._default, *flash, *(["flex_attention"] if "sliding_attention" in self.kinds else [])]

    def choose_experts(self, prompt: list[int]) -> None:
        """Keeps the fastest way to run a mixture, of those that need no downloaded kernels and fit in memory."""
        if not any(name.endswith(".experts") for name, _ in self.model.named_modules()):
            return
        # `batched_mm` copies an expert's weights for each of its tokens, and only a GPU runs out of memory cleanly.
        times, on_gpu = {}, ["batched_mm"] if self.model.device.type == "cuda" else []
        for name in ("eager", "grouped_mm", *on_gpu):
            with suppress(RuntimeError, ValueError), self._warming(self._default):
                self.model.set_experts_implementation(name)
                self._forward([prompt])
                times[name] = _ms(partial(self._forward, [prompt]), 1)
        self.model.set_experts_implementation(min(times, key=times.__getitem__, default="eager"))

    def request(self, attention: str, sample: Sample) -> tuple[float, float]:
        """One forward for each question; and the state once, with the questions as a batch."""
        prompts = sample.prompts
        long = len(prompts[0]) > _LONG
        timed = prompts[:1] if long else prompts
        # The batch holds a copy of the state's cache for each question, for which a long state leaves no room.
        batch = 1 if long else len(prompts)
        with self._warming(attention):
            for prompt in {len(prompt): prompt for prompt in timed}.values():
                self._forward([prompt])
            self._shared(prompts, batch, sample.opening, self._cached(prompts[0][: sample.opening]))
        repeats = 1 if long or len(prompts) > 8 or self.model.device.type == "cpu" else 3
        each = _ms(lambda: [self._forward([prompt]) for prompt in timed], repeats) * len(prompts) / len(timed)
        opening = self._cached(prompts[0][: sample.opening])
        return each, _ms(partial(self._shared, prompts, batch, sample.opening, opening), repeats)

    def rows(self, attention: str, sample: Sample) -> tuple[float, float]:
        """For one row of a file: in batches of whole prompts; and in batches under their cached common prefix."""

        def by_batches(opening: int) -> float:
            longest = max(map(len, sample.prompts))
            size = max(1, min(_BATCH_TOKENS // (longest - opening), _BATCH_KEYS // longest))
            rows = [prompt[opening:] for prompt in sample.prompts[:size]]
            with self._warming(attention):
                self._batch(rows, self._cached(sample.prompts[0][:opening]))
            return _ms(partial(self._batch, rows, self._cached(sample.prompts[0][:opening])), 3) / len(rows)

        return by_batches(0), by_batches(sample.opening)

    def batches(self, batches: Sequence[Sequence[list[int]]]) -> None:
        for rows in batches:
            self._forward(rows)

    @contextmanager
    def _warming(self, attention: str) -> Iterator[None]:
        """fla autotunes, and cuDNN plans, anew for each size, and one layer of each kind is enough for that."""
        if attention != self._attention:
            self.model.set_attn_implementation(attention)
            self._attention = attention
        layers = getattr(self.model, "layers", None)
        if layers is not None:
            self.model.layers = layers[: max(map(self.kinds.index, self.kinds), default=0) + 1]
        try:
            yield
        finally:
            if layers is not None:
                self.model.layers = layers

    def _forward(self, rows: Sequence[list[int]], cache: Any = None, keep: bool = False) -> Any:
        width = max(map(len, rows))
        ids = torch.tensor([row + [0] * (width - len(row)) for row in rows])
        in_pieces = "sliding_attention" in self.kinds and width > _LONG and self._attention == self._default
        for piece in ids.split(_PIECE, 1) if in_pieces else [ids]:
            use_cache = keep or cache is not None or in_pieces
            cache = self.model(piece, use_cache=use_cache, **{self._cache: cache}).get(self._cache)
        return cache

    def _cached(self, tokens: list[int]) -> Any:
        return self._forward([tokens], keep=True) if tokens else None

    def _batch(self, rows: Sequence[list[int]], prefix: Any, reused: bool = True) -> None:
        cache = copy.deepcopy(prefix) if reused else prefix
        if cache is not None and len(rows) > 1:
            cache.reorder_cache(torch.zeros(len(rows), dtype=torch.long))
        self._forward(rows, cache)

    def _shared(self, prompts: Sequence[list[int]], batch: int, opening: int, cached: Any) -> None:
        """`cached` holds the first `opening` tokens, which every request has."""
        if len(prompts) == 1:
            return self._batch([prompts[0][opening:]], cached)
        cut = min(len(commonprefix(prompts)), *(len(prompt) - 1 for prompt in prompts))
        state = self._forward([prompts[0][opening:cut]], copy.deepcopy(cached), keep=True)
        for start in range(0, len(prompts), batch):
            self._batch([prompt[cut:] for prompt in prompts[start : start + batch]], state, batch < len(prompts))


def _ms(run: Callable[[], object], repeats: int) -> float:
    wait = torch.cuda.synchronize if torch.get_default_device().type == "cuda" else lambda: None
    times = []
    for _ in range(repeats):
        wait()
        start = time.perf_counter()
        run()
        wait()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times)
