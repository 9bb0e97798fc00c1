"""The joint head of Cloudflare's Clef: it scores all of a request's options together, attending to every token.

A prompt's marks have a row for each option: the first and last position of the option's text, then those of its
question's text. The option's label is its question's type.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import BaseModel, ConfigDict, PositiveInt
from torch import Tensor, nn

from ...patches.kv_cache import KeysKind, Place
from ...patches.layout import Shape, Tokens, upload
from .base import Layers, Marked, Reads
from .readout import Readout

# Prompts go through the head together, padded to the longest, up to this many tokens.
_GROUP_TOKENS = 16384


class JointSizes(BaseModel):
    """`joint_head_config.json`. The defaults are those of the published checkpoints."""

    model_config = ConfigDict(extra="forbid")

    hidden_size: PositiveInt
    width: PositiveInt = 1024
    routing_layers: int = 2
    layers: int = 4
    heads: PositiveInt = 16
    feedforward: PositiveInt = 4096
    # Of training.
    dropout: float = 0


def _mlp(inputs: int, inner: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, inner), nn.GELU(), nn.Identity(), nn.Linear(inner, outputs))


class _Evidence(nn.Module):
    """Options attend to the prompt's tokens."""

    def __init__(self, sizes: JointSizes) -> None:
        super().__init__()
        self.query_norm, self.memory_norm, self.feedforward_norm = (nn.LayerNorm(sizes.width) for _ in range(3))
        self.attention = nn.MultiheadAttention(sizes.width, sizes.heads, batch_first=True)
        self.feedforward = _mlp(sizes.width, sizes.feedforward, sizes.width)

    def forward(self, options: Tensor, memory: Tensor, padding: Tensor | None) -> Tensor:
        memory = self.memory_norm(memory)
        options = options + self.attention(self.query_norm(options), memory, memory, padding, need_weights=False)[0]
        return options + self.feedforward(self.feedforward_norm(options))


class _Ragged(NamedTuple):
    """How a flat list of tokens, questions or options is dealt to a group's prompts."""

    # `[prompts, most]`: each place's item; and whether it is padding, or None if no place is.
    items: Tensor
    padding: Tensor | None
    # For each item, its place among all places.
    places: Tensor

    @classmethod
    def of(cls, by_prompt: Sequence[Tokens], device: torch.device) -> "_Ragged":
        counts = np.array([len(own) for own in by_prompt])
        used = np.arange(counts.max()) < counts[:, None]
        items = np.zeros(used.shape, np.int32)
        items[used] = np.concatenate(by_prompt)
        padding = None if used.all() else upload(np.logical_not(used).astype(np.int8), device).bool()
        return cls(upload(items, device), padding, upload(np.flatnonzero(used), device))

    def flat(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1)[self.places]


class _Inputs(NamedTuple):
    # `[prompts, tokens, width]`, with its padding.
    memory: Tensor
    padding: Tensor | None
    # `[questions, hidden]`: the mean over each question's text, and its prompt's last token. Then its type.
    question: Tensor
    last: Tensor
    type: Tensor
    questions: _Ragged
    # `[options, hidden]`: the mean over each option's text, and over the LM head's rows for it. Then its question.
    option: Tensor
    lexical: Tensor
    owner: Tensor
    options: _Ragged


class JointHead(nn.Module):
    """Its attributes are named as the checkpoint's tensors are."""

    def __init__(self, sizes: JointSizes) -> None:
        super().__init__()
        self.sizes, width = sizes, sizes.width

        def projection() -> nn.Module:
            return nn.Linear(sizes.hidden_size, width, bias=False)

        self.hidden_norm = nn.LayerNorm(sizes.hidden_size)
        self.memory_projection, self.question_projection = projection(), projection()
        self.option_context_projection, self.option_lexical_projection = projection(), projection()
        self.option_question_projection, self.global_projection = projection(), projection()
        self.type_embedding = nn.Embedding(3, width)
        self.evidence_layers = nn.ModuleList(_Evidence(sizes) for _ in range(sizes.routing_layers))
        self.layers = nn.ModuleList(
            nn.TransformerDecoderLayer(width, sizes.heads, sizes.feedforward, 0, "gelu", 1e-5, True, norm_first=True)
            for _ in range(sizes.layers)
        )
        self.option_summary_norm, self.field_norm, self.option_norm = (nn.LayerNorm(width) for _ in range(3))
        self.residual_scorer = _mlp(4 * width, width, 1)
        self.prior_logit_scale, self.joint_logit_scale, self.residual_gate = (
            nn.Parameter(torch.zeros(())) for _ in range(3)
        )

    def forward(self, x: _Inputs) -> Tensor:
        """Each option's score."""
        options = self.option_context_projection(x.option) + self.option_lexical_projection(x.lexical)
        options = (options + self.option_question_projection(x.question)[x.owner])[x.options.items]
        for layer in self.evidence_layers:
            options = layer(options, x.memory, x.padding)
        options = x.options.flat(options)

        fields = self.question_projection(x.question)
        foreign = x.owner != torch.arange(len(fields), device=fields.device)[:, None]
        weights = (fields @ options.T / math.sqrt(self.sizes.width)).masked_fill(foreign, -torch.inf).softmax(1)
        fields = fields + self.option_summary_norm(weights @ options) + self.global_projection(x.last)
        fields = (fields + self.type_embedding(x.type))[x.questions.items]
        for layer in self.layers:
            fields = layer(fields, x.memory, None, None, x.questions.padding, x.padding)

        field, option = self.field_norm(x.questions.flat(fields))[x.owner], self.option_norm(options)
        prior = _scale(self.prior_logit_scale) * F.cosine_similarity(x.lexical, (x.question + x.last)[x.owner])
        joint = _scale(self.joint_logit_scale) * F.cosine_similarity(field, option)
        residual = self.residual_scorer(torch.cat([field, option, field * option, (field - option).abs()], 1))[:, 0]
        return prior + self.residual_gate.sigmoid() * (joint + residual)


def _scale(logarithm: Tensor) -> Tensor:
    return logarithm.clamp(max=math.log(100)).exp()


@dataclass(frozen=True)
class Joint(Readout):
    """The head runs in fp32. What it attends to is cached like one more layer's keys and values, half in each."""

    head: JointHead
    lm_head: Tensor

    @property
    def stores(self) -> KeysKind:
        return KeysKind(1, self.head.sizes.width // 2, None, torch.float32)

    def read(self, hidden: Tensor, reads: Reads, shape: Shape, place: Place | None = None) -> Layers[Tensor]:
        assert place
        normed = self.head.hidden_norm(hidden[: shape.bounds[-1]].float())
        memory = [self.head.memory_projection(normed)]
        # The rows of `memory` that hold each segment. Cached segments follow the computed ones.
        rows, end = [np.arange(*shape.bounds[n : n + 2]) for n in range(len(shape.segments))], len(normed)
        for index in (*shape.kept, *shape.cached):
            segment = shape.segments[index]
            stored = segment.block(place.kind).keys_values(place.layer, segment.position, segment.end).transpose(0, 1)
            if segment.cached:
                memory.append(stored.flatten(1))
                rows[index], end = np.arange(end, end + segment.cached), end + segment.cached
            else:
                stored.copy_(memory[0][shape.rows(index)].view_as(stored))
        tokens, whole = np.concatenate([segment.tokens for segment in shape.segments]), torch.cat(memory)
        scores, first = [], 0
        for group in _groups(reads.marked, shape):
            if first:
                yield
            paths = [np.concatenate([rows[index] for index in shape.path(each.segment)]) for each in group]
            count = sum(len(each.marks) for each in group)
            inputs = self._inputs(group, paths, reads.tokens[first : first + count], tokens, normed, whole)
            scores.append(self.head(inputs))
            first += count
        return torch.cat(scores)[:, None]

    def _inputs(
        self,
        group: Sequence[Marked],
        paths: Sequence[Any],
        types: Tokens,
        tokens: Tokens,
        normed: Tensor,
        memory: Tensor,
    ) -> _Inputs:
        """`paths` has each prompt's rows by position, `types` is by option, and `tokens` by row."""
        device, question_rows, option_rows = normed.device, [], []
        owners, first_options, last_rows, by_prompt = [], [], [], []
        for each, path in zip(group, paths, strict=True):
            before, previous = (len(question_rows), len(option_rows)), None
            for first, last, *question in each.marks.tolist():
                if question != previous:
                    question_rows.append(path[question[0] : question[1] + 1])
                    first_options.append(len(option_rows))
                    last_rows.append(path[-1])
                option_rows.append(path[first : last + 1])
                owners.append(len(question_rows) - 1)
                previous = question
            by_prompt.append((np.arange(before[0], len(question_rows)), np.arange(before[1], len(option_rows))))

        def means(table: Tensor, bags: Sequence[Any]) -> Tensor:
            starts = np.cumsum([0, *map(len, bags[:-1])])
            return F.embedding_bag(upload(np.concatenate(bags, dtype=np.int64), device), table, upload(starts, device))

        questions, options = (_Ragged.of(items, device) for items in zip(*by_prompt, strict=True))
        prompts = _Ragged.of(paths, device)
        return _Inputs(
            memory=memory[prompts.items],
            padding=prompts.padding,
            question=means(normed, question_rows),
            last=normed[upload(np.array(last_rows), device)],
            type=upload(types[first_options], device),
            questions=questions,
            option=means(normed, option_rows),
            lexical=means(self.lm_head, [tokens[own] for own in option_rows]).float(),
            owner=upload(np.array(owners), device),
            options=options,
        )

    def read_bytes(self, shape: Shape, reads: Reads) -> int:
        sizes, rows = self.head.sizes, shape.capacity.rows
        cached = sum(shape.segments[index].cached for index in shape.cached)
        groups = list(_groups(reads.marked, shape))
        tokens = max(len(group) * max(shape.segments[each.segment].end for each in group) for group in groups)
        options = max(len(group) * max(len(each.marks) for each in group) for group in groups)
        by_option = 4 * sizes.hidden_size + 2 * sizes.feedforward + 12 * sizes.width + options
        return 4 * (
            3 * rows * sizes.hidden_size + sizes.width * (2 * (rows + cached) + 8 * tokens) + options * by_option
        )


def _groups(prompts: Sequence[Marked], shape: Shape) -> Iterator[list[Marked]]:
    group, longest = list[Marked](), 0
    for prompt in prompts:
        length = shape.segments[prompt.segment].end
        if group and (len(group) + 1) * max(longest, length) > _GROUP_TOKENS:
            yield group
            group, longest = [], 0
        group.append(prompt)
        longest = max(longest, length)
    yield group
