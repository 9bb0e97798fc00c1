"""A decoder with a multi-token-prediction (MTP) layer, which drafts at the end of the pass that checks its last drafts.

From the final hidden state of a token and the embedding of the next, the layer predicts the token after that. Its keys
and values are cached like one more attention layer's. The host does not yet know how many drafts the pass accepts, so
the layer drafts a branch after each of them, and the host keeps one. No draft leaves the device before the pass ends.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...patches.kv_cache import Kind
from ...patches.layout import Shape, upload
from ...patches.linear import Linear
from ...patches.ops import Ops
from ...patches.packing import lay_out
from ...patches.quantized import PLAIN, exact
from ...patches.rowwise import Norm
from .base import Branches, Layers, Reads
from .decoder import Decoder, Layer, between_layers, end_of_layers
from .passes import Flow, Pass
from .sampling import PICK


@dataclass(frozen=True)
class Predictor:
    embedding_norm: Norm
    hidden_norm: Norm
    fc: Linear
    layer: Layer
    norm: Norm


@dataclass(kw_only=True)
class MtpDecoder(Decoder):
    has_mtp = True

    predictor: Predictor

    @property
    def also_stores(self) -> Kind:
        return self.predictor.layer.mixer.stores(self.dtype)

    def read(self, hidden: Tensor, reads: Reads, shape: Shape, ops: Ops, chunk: int) -> Layers[Tensor]:
        """With `reads.branches`, the last columns are the drafts that follow each read's pick."""
        values = yield from self.head.read(hidden[upload(shape.readouts, self.device)], reads, shape)
        if not (shape.kept or reads.branches):
            return values
        run = Pass(lay_out(shape, self.device), ops, chunk)
        # Depth first, a row's next token is in the next row. A leaf's last row gets a wrong one, and has no reader.
        following, hidden = run.layout.tokens.roll(-1), hidden[: shape.capacity.rows]
        if not (branches := reads.branches):
            self._attend(run, following, hidden)  # This stores keys and values, from which a generation may resume.
            return values
        places = reads.readouts[branches.reads]
        numbers, readouts, rows = upload(np.stack([branches.reads, places, shape.readouts[places]]), self.device)
        following[rows] = picks = values[numbers, PICK].int()
        own_hidden = hidden[rows]  # A pass in chunks overwrites `hidden`.
        first = self.predict(run, following, hidden)[readouts]
        drafts = values.new_zeros(len(values), branches.length)
        drafts[numbers] = self._draft(branches, picks, own_hidden, first, run).T.float()
        return torch.cat([values, drafts], 1)

    def _draft(self, branches: Branches, picks: Tensor, hidden: Tensor, state: Tensor, run: Pass) -> Tensor:
        """`[length, branches]`, from each branch's pick, its final hidden state, and the layer's output for the two."""
        # The layer's inputs. Those that are still zero lie after the row that a step reads, so it does not see them.
        tokens = picks.new_zeros(branches.length + 1, len(picks))
        states = hidden.new_zeros(branches.length + 1, *hidden.shape)
        tokens[0], states[0], tokens[1], states[1] = picks, hidden, self.top(state, {}), state
        if branches.shape:
            run = Pass(lay_out(branches.shape, self.device), run.ops, run.chunk)
            inputs = run.layout.tokens
            for step, readouts in enumerate(upload(branches.readouts, self.device), 2):
                state = self.predict(run, tokens.flatten()[inputs], states.flatten(0, 1)[inputs])[readouts]
                tokens[step], states[step] = self.top(state, {}), state
        return tokens[1:]

    def predict(self, run: Pass, tokens: Tensor, hidden: Tensor) -> Tensor:
        """The layer's output at the readouts, from each row's next token and its final hidden state."""
        end = partial(end_of_layers, run.ops, self.predictor.layer, self.predictor.norm)
        return run.by_rows(end, self._attend(run, tokens, hidden))[0]

    def _attend(self, run: Pass, tokens: Tensor, hidden: Tensor) -> Flow:
        residual, *inputs = run.by_rows(partial(self._project, run), [hidden, tokens])
        return [run.narrow(residual, True), *self.predictor.layer.mixer.mix(inputs, run, self.places[-1], True)]

    def _project(self, run: Pass, rows: slice, flow: Flow) -> Flow:
        own, (hidden, tokens) = self.predictor, flow
        halves = (self.embedding.index_select(0, tokens), own.embedding_norm), (hidden, own.hidden_norm)
        (residual,) = own.fc(torch.cat([exact(run.ops.norm(x, None, norm, PLAIN)[1]) for x, norm in halves], 1))
        return between_layers(run, None, own.layer, rows, [residual.contiguous()])
