"""How much text a request expands to, counted before it is rendered or tokenized.

A short line can stand for a lot of text. Flattening indents every line of a nested value, `question-first` repeats
the state for each question, and each continuation takes the whitespace that ends its context.
"""

from typing import Any, NamedTuple

from .errors import TooLarge
from .settings import Limits

# Where `str.splitlines` breaks.
_BREAKS = "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"


class Expansion(NamedTuple):
    # Of all the request's prompts together.
    characters: int = 0
    # How many turns go through a chat template.
    turns: int = 0
    # The field to blame for too many characters, and what to do about it.
    field: str = "state"
    advice: str = "send less text"

    def check(self, limits: Limits) -> None:
        if self.characters > limits.max_characters:
            cause = f"the prompts would hold over {limits.max_characters} characters"
            raise TooLarge(f"{cause}; {self.advice}, or raise --max-line-bytes", self.field)


def flattened_length(value: Any) -> int:
    """About the length of a JSON value as indented text, and never much less."""
    if isinstance(value, str):
        return len(value)
    characters, depth, level = 0, 0, [value]
    while level:
        texts, inner = [], []
        for item in level:
            if isinstance(item, str):
                texts.append(item)
            elif isinstance(item, dict):
                characters += sum(map(len, item))
                inner += item.values()
            elif isinstance(item, list):
                inner += item
            elif isinstance(item, int):
                characters += item.bit_length() // 3
        text = "".join(texts)
        lines = len(level) + (0 if text.isprintable() else sum(map(text.count, _BREAKS)))
        characters += len(text) + 2 * depth * lines
        depth, level = depth + 1, inner
    return characters
