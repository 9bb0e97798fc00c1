"""Formats: how each family of checkpoints is prompted and read out."""

from ...protocol.checkpoints.families import JOINT_CONFIG
from ...protocol.errors import StartupError
from ...protocol.settings import FormatName, ModelSpec, Settings
from ..loading.checkpoint import Checkpoint
from ..text.tokenizer import Tokenizer
from .base import Format, Source
from .chat import Chat
from .clef import Clef
from .cloze import Cloze
from .d3 import D3, Pplx, Pplx4
from .decision import Templated
from .embedder import Embedder
from .knowline import KnowLine
from .ranker import Classifier, CrossEncoder, Qwen3Reranker
from .trained import Kev, Slot

_ANSWERING = Chat, Cloze, Templated, KnowLine, D3, Pplx, Slot, Kev, Clef
FORMATS: dict[FormatName, type[Format]] = {
    each.name: each for each in (*_ANSWERING, Classifier, CrossEncoder, Qwen3Reranker, Embedder)
}
# The number of layers times the square of the hidden size. Smaller models cannot follow lettered options.
_FOLLOWS_LETTERS = 5e7


def load(checkpoint: Checkpoint, spec: ModelSpec, settings: Settings) -> Format:
    if checkpoint.parts:
        name = checkpoint.parts.format(spec.format)
    else:
        name = spec.format or ("embedding" if checkpoint.config.model_type == "bert" else None)
    kind = Pplx4 if name == "pplx" and checkpoint.has(JOINT_CONFIG) else name and FORMATS[name]
    context = min(limit for limit in (checkpoint.context, settings.max_tokens, 2**31 - 1) if limit)
    tokenizer = Tokenizer(checkpoint.tokenizer_folder, context, signs=bool(kind and kind.writes_controls))
    kind = kind or FORMATS[_by_size(checkpoint, tokenizer)]
    if kind.needs_chat_template and not tokenizer.has_template:
        raise StartupError(f"{checkpoint.name} has no chat template, which the {name} format needs")
    return kind(tokenizer, Source(checkpoint, spec, settings))


def _by_size(checkpoint: Checkpoint, tokenizer: Tokenizer) -> FormatName:
    """The format of an ordinary language model."""
    size = getattr(checkpoint.config, "num_hidden_layers", 0) * getattr(checkpoint.config, "hidden_size", 0) ** 2
    return "chat" if tokenizer.has_template and size >= _FOLLOWS_LETTERS else "cloze"
