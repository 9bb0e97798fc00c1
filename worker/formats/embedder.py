"""sentence-transformers' embedding models, with their own prompts, pooling and normalization."""

from collections.abc import Sequence

import numpy as np

from ...patches.layout import NO_TOKENS, Tokens
from ...protocol.checkpoints.modules import Normalize
from ...protocol.errors import InvalidRequest, TooLarge
from ...protocol.requests import EmbedRequest
from ..engine.prompt import Prompt
from ..loading.model import runs_padded
from ..loading.readouts import pooled_modules
from ..text.tokenizer import Tokenizer
from .base import Source
from .framing import Framing
from .ranker import TextsFormat

# For padded batches, a prompt holds texts of about this many tokens. The engine then plans a few prompts for a
# thousand short texts, where planning each would take longer than a GPU takes to embed it.
_BUNDLE_TOKENS = 2048


class Embedder(TextsFormat):
    name = "embedding"
    readout = "pooled"
    kinds = "embed"

    def __init__(self, tokenizer: Tokenizer, source: Source) -> None:
        super().__init__(tokenizer, source)
        modules, self._pooling = pooled_modules(source.checkpoint)
        self._padded = runs_padded(source.checkpoint, self.readout, source.settings.backend == "stock")
        self._framing = Framing(tokenizer, modules, self._padded)
        self._width = min(modules.width, modules.model.truncate_dim or modules.width)
        self._normalizes = any(isinstance(layer, Normalize) for layer in modules.layers.values())

    def inputs(self, request: EmbedRequest) -> tuple[list[Prompt], list[int], list[bool]]:
        """Prompts with a read for each text; each text's tokens; and which texts were cut, as the library cuts them."""
        framing = self._framing
        if (request.dimensions or 0) > self._width:
            raise InvalidRequest(f"the model's vectors have only {self._width}", "dimensions")
        if request.prompt_name not in (None, *framing.prompts):
            known = f"its prompts are {', '.join(framing.prompts)}" if framing.prompts else "send its text as `prompt`"
            raise InvalidRequest(f"the model has no such prompt; {known}", "prompt_name")
        prompt = framing.prompts[request.prompt_name] if request.prompt_name else framing.default_prompt
        prompt = prompt if request.prompt is None else request.prompt
        if self.tokenizer.is_endless(prompt) or len(framing.encode([[""]], prompt)[0]) >= self.tokenizer.context:
            raise TooLarge(f"it leaves no room for a text under {self.tokenizer.limit}", "prompt")
        texts, cut = framing.encode_cut([[text] for text in request.input], request.tokens_per_text, prompt)
        if 0 in (lengths := list(map(len, texts))):
            raise InvalidRequest("it is empty, and the tokenizer adds no token to a text", "input", lengths.index(0))
        if not self._padded:
            return [Prompt(str(number), own[:-1], own[-1:], [[0]]) for number, own in enumerate(texts)], lengths, cut
        skipped = 0 if self._pooling.include_prompt else framing.prompt_length(prompt)
        return _bundled(texts, lengths, skipped), lengths, cut

    def vectors(self, request: EmbedRequest, values: Sequence[np.ndarray]) -> np.ndarray:
        """`[texts, dimensions]`. A model's unit vectors stay unit vectors if the request shortens them."""
        vectors = np.concatenate(values)[:, : request.dimensions or self._width]
        if request.dimensions and self._normalizes:
            return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
        return vectors


def _bundled(texts: Sequence[Tokens], lengths: Sequence[int], skipped: int) -> list[Prompt]:
    """See `Padded`."""
    tokens, ends = np.concatenate(texts), np.cumsum(lengths, dtype=np.int32)
    prompts, start = [], 0
    for own in np.split(ends, np.flatnonzero(np.diff(ends // _BUNDLE_TOKENS)) + 1):
        marks = own[:, None] - 1 - start
        prompts.append(
            Prompt(str(len(prompts)), NO_TOKENS, tokens[start : own[-1]], [[skipped]] * len(own), marks=marks)
        )
        start = own[-1]
    return prompts
