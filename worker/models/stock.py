"""Any other causal language model, through transformers' own code: one forward for each segment."""

import copy
import inspect
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...patches.kv_cache import RecurrentKind
from ...patches.layout import ROOT, Segment, upload
from ..loading.stock import parts_of
from .architectures import STATIC_ROPE_TYPES, ropes
from .base import Layers, Model, Reads
from .passes import Pass
from .readout import Readout, for_any_token
from .sampling import PICK, columns, summary

_SAMPLE_TOKENS = 8
# A forward returns the logits of at most this many rows, if the segment can be cut.
_LOGIT_ROWS = 512
# How many keys a query may select. Past that, ties between keys are broken differently in passes of different lengths.
_TOP_K_SETTINGS = ("index_topk", "indexer_budget", "keep_window_size")
# Settings by which transformers' cache drops old keys: the layers that they apply to, and the function for their mask.
_WINDOWS = {
    "sliding_window": ("sliding", "create_sliding_window_causal_mask"),
    "attention_chunk_size": ("chunked", "create_chunked_causal_mask"),
}


def cache_name(module: Any) -> str:
    """The argument and the output that hold a module's KV cache. Newer versions of transformers have renamed them."""
    return "cache" if "cache" in inspect.signature(module.forward).parameters else "past_key_values"


def _part(segment: Segment, start: int, end: int) -> Segment:
    return Segment(segment.tokens[start:end], position=segment.position + start)


class Stock(Model):
    def __init__(self, module: Any, readout: Readout | None, device: torch.device, dtype: torch.dtype) -> None:
        """`module` is loaded and on the device. With a `readout` it is a bare text model, with no head."""
        self.module, self.readout, self.device, self.dtype = module, readout, device, dtype
        self.vocabulary = module.get_input_embeddings().num_embeddings
        self.cache_name = cache_name(module)
        # Like a recurrent state, transformers' cache can be continued only from its end.
        self.kinds = {RecurrentKind(0, 0): 1}
        self.config = module.config.get_text_config()
        self.shareable_tokens = _shareable_tokens(module)
        # Bamba starts again at position 0 after a cache, unless it is told the positions. RoBERTa's have an offset.
        self._takes_positions = "position_ids" in inspect.signature(module.forward).parameters and not any(
            hasattr(part, "create_position_ids_from_input_ids") for part in module.modules()
        )
        self.causal = self._is_causal()

    def score(self, run: Pass, reads: Reads) -> Layers[Tensor]:
        shape = run.layout.shape
        width = columns(reads.alternatives) if reads.reading == "tops" else 1
        values = torch.empty(len(reads.tokens), width, device=self.device)
        # For a readout: the hidden states of the readout rows, in their order.
        hidden: list[Tensor] = []
        rows, children = shape.readouts[reads.readouts], Counter(segment.parent for segment in shape.segments)
        caches: dict[int, Any] = {}
        following = 0
        for index, segment in enumerate(shape.segments):
            # A bidirectional state that only one question reads runs in that question's forward, and needs no cache.
            if segment.bidirectional and children[index] == 1 and not segment.blocks:
                continue
            start, following = following, index + 1
            segments, end_row = shape.segments[start:following], shape.bounds[following]
            # Depth first, only the ancestors' caches are still needed.
            caches = {ancestor: caches.get(ancestor) for ancestor in shape.path(start)[:-1]}
            if segment.cached:
                caches[index] = segment.blocks[0] and segment.block(0).stock_cache
                continue
            if (parent := segments[0].parent) != ROOT and caches[parent] is None:
                raise ValueError("the model returns no cache to continue from")
            begin, cache = shape.bounds[start], caches.get(parent)
            read = shape.readouts[(begin <= shape.readouts) & (shape.readouts < end_row)]
            # Readouts are counted from the first row that is read, since a model keeps its last rows' logits.
            first = int(read.min(initial=end_row - 1))
            cuts = range(first + _LOGIT_ROWS, end_row, _LOGIT_ROWS) if self._can_cut(segments) else ()
            use_cache = bool(parent != ROOT or children[index] or segment.blocks or cuts)
            for end in (*cuts, end_row):
                part = [_part(segment, begin - shape.bounds[start], end - shape.bounds[start])] if cuts else segments
                final, cache = self._forward(part, end - first, cache, use_cache)
                if self.readout:
                    hidden.append(final[upload(read - first, self.device)])
                else:
                    (own,) = np.nonzero((begin <= rows) & (rows < end))
                    draws = {int(shape.readouts[readout]) - first: draw for readout, draw in reads.draws.items()}
                    own_reads = replace(reads, readouts=rows[own] - first, tokens=reads.tokens[own], draws=draws)
                    values[upload(own, self.device)] = self._read(final, own_reads)
                del final
                begin = first = end
                yield
            caches[index] = cache
            if segment.blocks:
                segment.block(0).stock_cache = cache
        return (yield from self.readout.read(torch.cat(hidden), reads, shape)) if self.readout else values

    def _can_cut(self, segments: Sequence[Segment]) -> bool:
        shareable = self.causal and self.continues and segments[-1].end <= self.shareable_tokens
        return shareable and not (self.readout or segments[0].bidirectional)

    def _forward(
        self, segments: Sequence[Segment], last: int, cache: Any = None, use_cache: bool = True
    ) -> tuple[Tensor, Any]:
        """Runs a chain of segments after a copy of `cache`. Returns the `last` rows' output, and the new cache.

        The output is logits or, for a readout, hidden states.
        """
        tokens = np.concatenate([segment.tokens for segment in segments], dtype=np.int64)
        inputs = {"input_ids": upload(tokens[None], self.device), "use_cache": use_cache}
        if cache is not None:
            inputs[self.cache_name] = copy.deepcopy(cache)
            if self._takes_positions:
                inputs["position_ids"] = torch.arange(segments[0].position, segments[-1].end, device=self.device)[None]
        if segments[0].bidirectional:
            inputs["attention_mask"] = self._bidirectional_mask(segments)
        out = self.module(**inputs) if self.readout else self.module(**inputs, logits_to_keep=last)
        return (out.last_hidden_state if self.readout else out.logits)[0, -last:], out.get(self.cache_name)

    def _bidirectional_mask(self, segments: Sequence[Segment]) -> Any:
        """Each segment sees all of itself and what comes before it. Recurrent layers stay causal."""
        start, end = segments[0].position, segments[-1].end
        mask = torch.zeros(1, 1, end - start, end, device=self.device, dtype=self.dtype)
        for segment in segments[:-1]:
            mask[..., : segment.end - start, segment.end :] = -torch.inf
        recurrent = "linear_attention" in (getattr(self.config, "layer_types", None) or ())
        return {"full_attention": mask, "linear_attention": None} if recurrent else mask

    def _read(self, final: Tensor, reads: Reads) -> Tensor:
        logits = final.float()
        readouts, tokens = upload(np.stack([reads.readouts, reads.tokens]), self.device)
        values = (logits if reads.reading == "logits" else logits.log_softmax(1))[readouts, tokens, None]
        if reads.reading != "tops":
            return values
        return torch.cat([values, summary(logits, reads.draws, reads.alternatives)[readouts, PICK:]], 1)

    @torch.no_grad()
    def _is_causal(self) -> bool:
        gemma_setting = getattr(self.config, "use_bidirectional_attention", None)
        if getattr(self.config, "is_causal", True) is False or gemma_setting in (True, "all"):
            return False
        # With a mixture of experts or int8, later tokens change how earlier ones round. So only a model that returns
        # no cache, as an encoder does, is suspected of a small change.
        try:
            cached = self._forward([self._sample(0)], 1)[1] is not None
        except Exception:  # The sharing check reports it.
            cached = True
        return self._look_ahead(False) <= (1e-3 if self.dtype == torch.float32 else 0.3 if cached else 0.02)

    def obstacle_to_sharing(self) -> str | None:
        """These faults can cost less than bf16 or FP8 rounding does, so their tests have no tolerance."""
        if not self.causal:
            return "it has no causal mask"
        cache, following = self._forward([self._sample(0)], 1)[1], [self._sample(1, _SAMPLE_TOKENS)]
        attends = any(getattr(layer, "keys", None) is not None for layer in getattr(cache, "layers", ()))
        if attends and cache.get_seq_length() != _SAMPLE_TOKENS:
            return "its cache miscounts its tokens"
        for name in ("recurrent_states", "conv_states"):
            blank = copy.deepcopy(cache)
            by_layer = (getattr(layer, name, {}) for layer in getattr(blank, "layers", ()))
            zeroed = [state.zero_() for states in by_layer for state in states.values() if state is not None]
            if zeroed and torch.equal(*(self._forward(following, _SAMPLE_TOKENS, each)[0] for each in (cache, blank))):
                return f"a continuation of several tokens ignores the {name} in its cache"
        return None

    def obstacle_to_bidirectional(self) -> str | None:
        windows = [f"{_WINDOWS[name][0]}_attention" for name in _windows(self.config)]
        # Other kinds of layer have a mask of their own, which a bidirectional mask would replace.
        if kinds := set(getattr(self.config, "layer_types", None) or windows) - {"full_attention", "linear_attention"}:
            return f"it has {min(kinds)} layers"
        try:
            return "its layers ignore the mask" if self._look_ahead(True) < 1e-3 else None
        except Exception as error:  # It takes only a padding mask.
            return f"its layers reject the mask ({error})"

    def _sample(self, seed: int, position: int = 0) -> Segment:
        tokens = np.random.default_rng(seed).integers(self.vocabulary, size=_SAMPLE_TOKENS, dtype=np.int32)
        return Segment(tokens, position=position)

    def _look_ahead(self, bidirectional: bool) -> float:
        """The relative change in the first token's output when all later tokens change."""
        samples = [replace(self._sample(seed), bidirectional=bidirectional) for seed in (0, 1)]
        samples[1].tokens[0] = samples[0].tokens[0]
        one, other = (self._forward([sample], _SAMPLE_TOKENS, use_cache=False)[0][0].float() for sample in samples)
        return ((one - other).std() / one.std()).item()

    def shallow(self) -> "Stock":
        model = copy.copy(self)
        model.readout = self.readout and for_any_token(self.readout, self.module.get_input_embeddings().weight)
        return model

    def parts(self) -> Iterator[Any]:
        return parts_of(self.module)


def _shareable_tokens(module: Any) -> float:
    """The longest prompt whose tokens have the same values whether it runs whole or in segments.

    The config says what start-up's short sample prompts cannot show.
    """
    config = module.config.get_text_config()
    limits = [*_rope_limits(config), *(getattr(config, name, None) or math.inf for name in _TOP_K_SETTINGS)]
    sources = {inspect.getmodule(kind) for kind in set(map(type, module.modules()))}
    for name in _windows(config):
        # A model that builds no mask for its window attends, in a whole pass, to keys that its cache has dropped.
        if not any(hasattr(source, _WINDOWS[name][1]) for source in sources):
            limits.append(getattr(config, name))
    return min(limits)


def _windows(config: Any) -> list[str]:
    """The window settings that apply to one of its layers."""
    kinds = getattr(config, "layer_types", None)
    return [
        name
        for name, (word, _) in _WINDOWS.items()
        if (not kinds or any(word in kind for kind in kinds)) and getattr(config, name, None)
    ]


def _rope_limits(config: Any) -> Iterator[int]:
    """The lengths past which a rotary embedding changes for every token of the prompt, the first ones too."""
    for rope in ropes(config):
        kind = rope.get("rope_type", "default")
        # Phi-MoE switches its scale at this length under every type but the default.
        if kind == "longrope" or (kind != "default" and "long_mscale" in rope):
            yield rope["original_max_position_embeddings"]
        elif kind == "dynamic":
            yield config.max_position_embeddings
        elif kind not in STATIC_ROPE_TYPES:
            yield 0
