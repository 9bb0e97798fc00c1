"""Formats: how each family of checkpoints is prompted and read out."""

from collections.abc import Callable

from ...protocol.checkpoints.families import JOINT_CONFIG, is_reax_part_g
from ...protocol.errors import StartupError
from ...protocol.settings import FormatName, ModelSpec, Settings
from ..loading.checkpoint import Checkpoint
from ..text.tokenizer import Tokenizer
from .base import Format
from .chat import Chat
from .classifier import Classifier
from .clef import Clef
from .cloze import Cloze
from .d3 import D3
from .decision import Templated
from .decision_files import Decision
from .kev import Kev
from .knowline import KnowLine
from .pplx import Pplx, Pplx4
from .ranker import Qwen3Reranker
from .slot import Slot

# The number of layers times the square of the hidden size. Smaller models cannot follow lettered options.
_FOLLOWS_LETTERS = 5e7
# These formats write their control tokens themselves, and the next leave that to the chat template.
_WITH_SIGNS = ("template", "kev", "clef", "classifier", "qwen3-reranker")
_WITH_CHAT_TEMPLATE = ("knowline", "d3", "pplx", "slot")


def load(checkpoint: Checkpoint, spec: ModelSpec, settings: Settings) -> Format:
    contents = checkpoint.contents
    name = checkpoint.parts.format(spec.format) if checkpoint.parts else spec.format
    reax = spec.reax or bool(contents and is_reax_part_g(contents))
    protocol_4 = name == "pplx" and checkpoint.has(JOINT_CONFIG)
    context = min(limit for limit in (checkpoint.context, settings.max_tokens, 2**31 - 1) if limit)
    tokenizer = Tokenizer(checkpoint.tokenizer_folder, context, signs=protocol_4 or name in _WITH_SIGNS)
    if name in _WITH_CHAT_TEMPLATE and not (tokenizer.has_template or protocol_4):
        raise StartupError(f"{checkpoint.name} has no chat template, which the {name} format needs")
    builders: dict[FormatName, Callable[[], Format]] = {
        "chat": lambda: Chat(tokenizer),
        "cloze": lambda: Cloze(tokenizer),
        "template": lambda: Templated(tokenizer, Decision.of(checkpoint, spec)),
        "knowline": lambda: KnowLine(tokenizer, checkpoint, reax),
        "d3": lambda: D3(tokenizer, checkpoint, settings),
        "pplx": lambda: (Pplx4 if protocol_4 else Pplx)(tokenizer, checkpoint, settings),
        "slot": lambda: Slot(tokenizer, checkpoint),
        "kev": lambda: Kev(tokenizer),
        "clef": lambda: Clef(tokenizer),
        "classifier": lambda: Classifier(tokenizer, checkpoint),
        "qwen3-reranker": lambda: Qwen3Reranker(tokenizer),
    }
    return builders[name or _by_size(checkpoint, tokenizer)]()


def _by_size(checkpoint: Checkpoint, tokenizer: Tokenizer) -> FormatName:
    """The format of an ordinary language model."""
    size = getattr(checkpoint.config, "num_hidden_layers", 0) * getattr(checkpoint.config, "hidden_size", 0) ** 2
    return "chat" if tokenizer.has_template and size >= _FOLLOWS_LETTERS else "cloze"
