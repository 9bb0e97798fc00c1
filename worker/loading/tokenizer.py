"""Opens a checkpoint's tokenizer with transformers, and finds the chat template that goes with it."""

import json
from itertools import product
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

# Where the processors of multimodal checkpoints used to save their template. Tokenizers do not read it.
_PROCESSOR_TEMPLATE = "chat_template.json"
# Processors' templates take a turn's content only as a list of parts. This, put before one, makes text such a list.
_TEXT_AS_PARTS = (
    "{% set as_parts = namespace(turns=[]) %}{% for turn in messages %}"
    "{% set parts = [{'type': 'text', 'text': turn.content}] if turn.content is string else turn.content %}"
    "{% set as_parts.turns = as_parts.turns + [dict(turn, content=parts)] %}"
    "{% endfor %}{% set messages = as_parts.turns %}"
)
_VOCABULARIES = ("tokenizer.json", "*.model", "vocab.*")
NO_TOKENIZER = "its tokenizer files are missing; save them in its folder, with the tokenizer's save_pretrained()"
_PROBE = "Does this text reach the prompt"


def open_tokenizer(folder: Path) -> Any:
    """transformers' tokenizer. Its `chat_template` is None, or one template that takes a turn's content as text."""
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception:  # Each tokenizer class fails in its own way without its files.
        if any(any(folder.glob(pattern)) for pattern in _VOCABULARIES):
            raise
        raise ValueError(NO_TOKENIZER) from None
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError(f"its {type(tokenizer).__name__} is not a fast tokenizer; add a tokenizer.json")
    if (folder / "tokenizer.model").is_file() and not (folder / "tokenizer.json").is_file():
        _check_conversion(tokenizer, folder / "tokenizer.model")
    template = tokenizer.chat_template
    if not template and (folder / _PROCESSOR_TEMPLATE).is_file():
        template = json.loads((folder / _PROCESSOR_TEMPLATE).read_bytes()).get("chat_template")
    if isinstance(template, list):
        template = {each["name"]: each["template"] for each in template}
    if isinstance(template, dict):
        if "default" not in template and len(template) != 1:
            raise ValueError(f"its chat templates are {', '.join(template)}; save one as chat_template.jinja")
        template = template.get("default", next(iter(template.values())))
    tokenizer.chat_template = _taking_text(tokenizer, template) if template else None
    return tokenizer


def _check_conversion(tokenizer: Any, model: Path) -> None:
    """transformers 5.17 converts some SentencePiece models without the space that they put before a text."""
    from sentencepiece import SentencePieceProcessor

    try:
        pieces = SentencePieceProcessor(str(model)).Encode(_PROBE, out_type=str)
    except RuntimeError:  # The file is in tiktoken's format.
        return
    if tokenizer.init_kwargs.get("add_prefix_space") is not False and tokenizer.tokenize(_PROBE) != pieces:
        raise ValueError("transformers converts its tokenizer.model wrongly; upgrade it, or add a tokenizer.json")


def _taking_text(tokenizer: Any, template: str) -> str:
    """A cross-encoder's template may show only a query and a document."""
    causes = []
    for roles, candidate in product((["user"], ["query", "document"]), (template, _TEXT_AS_PARTS + template)):
        try:
            turns = [{"role": role, "content": _PROBE} for role in roles]
            options = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": False}
            if _PROBE in tokenizer.apply_chat_template(turns, chat_template=candidate, **options):
                return candidate
            causes.append("the turn's text is left out")
        except Exception as error:  # A template can raise any error.
            causes.append(f"line {line}: {error}" if (line := getattr(error, "lineno", None)) else str(error))
    raise ValueError(f"its chat template cannot show a user's turn ({causes[0]}); correct it in chat_template.jinja")
