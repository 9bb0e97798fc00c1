"""Classifiers and embedding models that our backend lacks, such as BERT: through transformers, in padded batches."""

import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...patches.layout import upload
from ..loading.stock import parts_of
from .base import Layers, Model, Reads
from .passes import Pass
from .readout import Pooled

# If the tokenizer gives token types, which tell a pair's texts apart, a token holds `1 + type` from this bit on.
TYPE_SHIFT = 24
# The padded tokens of a batch. A CPU is fastest while a layer's activations stay in its cache.
_BATCH_TOKENS = {"cpu": 1024, "cuda": 16384}
# Padding is known not to change these architectures' outputs. It does change XLNet's, FNet's and ConvBERT's, so for
# all others a batch holds texts of one length.
PADDABLE = (
    "albert", "bart", "bert", "camembert", "deberta-v2", "distilbert", "electra", "gemma3_text", "modernbert", "mpnet",
    "roberta", "xlm-roberta",
)  # fmt: skip


class Padded(Model):
    """Each readout ends a text. So one prompt may hold many texts, with a mark at the last token of each."""

    shareable_tokens, causal = 0, False

    def __init__(self, module: Any, pooled: Pooled | None, device: torch.device, dtype: torch.dtype) -> None:
        """`module` is a classifier or, with `pooled`, a model without a head."""
        self.module, self.pooled, self.device, self.dtype, self.kinds = module, pooled, device, dtype, {}
        self.vocabulary = module.get_input_embeddings().num_embeddings
        config = module.config.get_text_config()
        config.use_cache = False
        # A decoder's classification head finds each text's last token by this one. Without it, texts run one at a time.
        self._pad = getattr(config, "pad_token_id", None)
        self._takes_types = "token_type_ids" in inspect.signature(module.forward).parameters
        # RoBERTa's positions start after its padding index.
        for name, table in module.named_modules():
            if name.endswith(".position_embeddings") and getattr(table, "padding_idx", None) is not None:
                self.context = table.num_embeddings - table.padding_idx - 1

    def score(self, run: Pass, reads: Reads) -> Layers[Tensor]:
        """A read's token is a classifier's label or, for a pooling, how many of the first tokens it leaves out."""
        shape = run.layout.shape
        tokens, ends = np.concatenate([segment.tokens for segment in shape.segments]), shape.readouts + 1
        lengths, skipped = np.diff(ends, prepend=0), np.zeros_like(ends)
        skipped[reads.readouts] = reads.tokens
        groups = self._groups(tokens, ends - lengths, lengths)
        order, outputs, done = np.lexsort((-lengths, groups)), [], 0
        while done < len(order):
            longest = lengths[order[done]]
            count = 1 if self._pad is None and not self.pooled else max(1, _BATCH_TOKENS[self.device.type] // longest)
            batch, positions = order[done : done + count], np.arange(longest)
            batch = batch[groups[batch] == groups[batch[0]]]
            used = positions < lengths[batch, None]
            rows = tokens.take((ends - lengths)[batch, None] + positions, mode="clip")
            pooled = used & (positions >= skipped[batch, None])
            outputs.append(self._forward(np.where(used, rows, self._pad or 0), used, pooled))
            done += len(batch)
            yield
        texts, labels = upload(np.stack([np.argsort(order)[reads.readouts], reads.tokens]), self.device)
        return torch.cat(outputs)[texts] if self.pooled else torch.cat(outputs).float()[texts, labels, None]

    def _groups(self, tokens: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Texts with equal numbers may share a batch. BART's head needs equally many end tokens in each."""
        config = self.module.config
        groups = np.zeros(len(lengths), np.int64) if config.model_type in PADDABLE else lengths.astype(np.int64) << 32
        if config.is_encoder_decoder:
            groups += np.add.reduceat(tokens % 2**TYPE_SHIFT == config.eos_token_id, starts, dtype=np.int64)
        return groups

    def _forward(self, tokens: np.ndarray, used: np.ndarray, pooled: np.ndarray) -> Tensor:
        """From three arrays `[texts, tokens]` to `[texts, labels]`, or to each text's vector."""
        arrays = [tokens % 2**TYPE_SHIFT, np.maximum((tokens >> TYPE_SHIFT) - 1, 0), used, pooled]
        ids, types, mask, counted = upload(np.stack(arrays, dtype=np.int64), self.device)
        typed = {"token_type_ids": types} if self._takes_types and tokens.max() >> TYPE_SHIFT else {}
        output = self.module(input_ids=ids, attention_mask=mask, **typed)
        return self.pooled.pool(output.last_hidden_state, counted) if self.pooled else output.logits

    def parts(self) -> Iterator[Any]:
        yield from parts_of(self.module)
        yield from self.pooled.layers.parameters() if self.pooled else ()
