"""`{{column}}` in the instructions and descriptions of questions, which `--fill` replaces with a row's cells."""

import json
import re
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from ...protocol.errors import InvalidRequest, TooLarge
from ...protocol.settings import Limits
from .columns import is_empty, listed

_PLACEHOLDER = re.compile(r"\{\{([^{}]+)\}\}")


class Placeholders:
    def __init__(self, questions: Mapping[str, Any]) -> None:
        self._questions, texts = questions, list[str]()
        _with_texts(questions, texts.append)
        # How often each name stands in the questions.
        self.names = Counter(name.strip() for text in texts for name in _PLACEHOLDER.findall(text))

    def to_fill(self) -> list[str]:
        """The names of the columns that `--fill` needs."""
        for id, question in self._questions.items():
            options = question["criteria"] if question["type"] in ("choice", "tags") else ()
            if name := next(filter(_PLACEHOLDER.search, options), None):
                raise InvalidRequest(
                    f"questions.{id}: an option's name is never filled, since it names a column of the results; "
                    f'put the placeholder in its description, as in `A: "{name}"`'
                )
        if not self.names:
            raise InvalidRequest("--fill: no instructions or description holds a {{column}}; add one, or leave it out")
        return list(self.names)

    def filled(self, cells: Mapping[str, Any], limits: Limits) -> dict[str, Any]:
        """The questions of one row. `cells` has a value for each name, and its own braces stay as they are."""
        if empty := [name for name, cell in cells.items() if is_empty(cell)]:
            raise InvalidRequest(f"a question cannot be filled: there is nothing in {listed(empty)}")
        texts = {name: x if isinstance(x, str) else json.dumps(x, ensure_ascii=False) for name, x in cells.items()}
        if sum(count * len(texts[name]) for name, count in self.names.items()) > (limit := limits.max_line_bytes):
            raise TooLarge(f"once filled, the questions are over the limit of {limit} bytes (--max-line-bytes)")
        return _with_texts(self._questions, lambda text: _PLACEHOLDER.sub(lambda name: texts[name[1].strip()], text))


def _with_texts(questions: Mapping[str, Any], change: Callable[[str], Any]) -> dict[str, Any]:
    """The questions, with `change` applied to each text in their instructions and descriptions."""

    def changed(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: changed(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(changed, value))
        return change(value) if isinstance(value, str) else value

    return {
        id: question and {key: changed(x) if key in ("instructions", "criteria") else x for key, x in question.items()}
        for id, question in questions.items()
    }
