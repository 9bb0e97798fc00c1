"""How much text a request expands to, counted before it is validated, rendered or tokenized.

A short line can stand for a lot of text. Flattening indents every line of a nested value, `question-first` repeats
the state for each question, and each continuation takes the whitespace that ends its context.
"""

from typing import Any, NamedTuple

from ...protocol.errors import TooLarge
from ...protocol.settings import Limits

# A request may expand to twice the longest line, or to twice the default for that if it is more.
_LEAST_LINE_BYTES = Limits().max_line_bytes
# Handling a JSON value takes about as long as handling this many characters of a string.
_CHARACTERS_PER_VALUE = 64
# Past one of these, reading a request can take tens of milliseconds.
_QUICK_CHARACTERS, _QUICK_VALUES, _QUICK_TURNS = 2**17, 2**11, 32
# Where `str.splitlines` breaks.
_BREAKS = "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"


class Size(NamedTuple):
    characters: int
    values: int


class SizeCheck:
    def __init__(self, limits: Limits) -> None:
        self._characters = 2 * max(limits.max_line_bytes, _LEAST_LINE_BYTES)
        self._values, self._depth = self._characters // _CHARACTERS_PER_VALUE, limits.max_depth
        # The last questions that were small, since a file's rows repeat theirs.
        self._questions: tuple[Any, Size] = None, Size(0, 1)

    def is_quick(self, fields: dict[str, Any]) -> bool:
        """Whether a decoded line, valid or not, is sure to be read in a moment. Raises if it expands too far."""
        kind, turns, advice = fields.get("_kind"), None, "send less text"
        if kind == "loglikelihood":
            name, continuations = "continuations", fields.get("continuations")
            turns, given = fields.get("messages"), fields.get("context")
            context = given if isinstance(given, str) else ""
            characters, values = self._total({name: continuations, "context": given, "messages": turns})
            if spaces := (len(context) - len(context.rstrip())) * _count(continuations):
                name, advice = "context", "cut the whitespace at its end, which goes before each continuation"
            characters += spaces
        elif kind == "generate":
            name, turns = "messages", fields.get("messages")
            ids = prompt if isinstance(prompt := fields.get("prompt"), list) else None
            characters, values = self._total({name: turns, "prompt": ids})
        elif kind == "rerank":
            name, documents = "documents", fields.get("documents")
            characters, values = self._size(documents, name)
            repeated = (fields.get(key) for key in ("query", "instruction", "_system"))
            characters += sum(len(text) for text in repeated if isinstance(text, str)) * _count(documents)
            advice = "each one repeats the query, so send fewer at a time"
        elif kind == "classify":
            name = "messages" if fields.get("input") is None else "input"
            characters, values = self._size(turns := fields.get(name), name)
            # Each chat goes through the template.
            values *= _QUICK_VALUES // (4 * _QUICK_TURNS) if name == "messages" else 1
        elif kind in ("stats", "graph_probe"):
            return True
        else:
            name, state, questions = "state", fields.get("state"), fields.get("questions")
            characters, values = self._size(state, name)
            turns = state.get("messages") if isinstance(state, dict) else state
            if isinstance(system := fields.get("_system"), str):
                characters += len(system)
            if fields.get("_prompt_order") == "question-first":
                characters *= _count(questions) * (2 if fields.get("_debias") else 1)
                name, advice = "_prompt_order", "question-first repeats the state, so ask fewer questions at a time"
            # `_debias`, d3's header and knowline's second reading each write a question twice.
            asked = self._size_of_questions(questions)
            characters, values = characters + 2 * asked.characters, values + asked.values
        if characters > self._characters:
            raise self._too_much_text(name, advice)
        is_long_chat = isinstance(turns, list) and len(turns) > _QUICK_TURNS and _has_role(turns[0])
        if kind == "explain":  # Its reply repeats the state for each question, up to a limit of its own.
            characters *= _count(fields.get("questions"))
        return characters <= _QUICK_CHARACTERS and values <= _QUICK_VALUES and not is_long_chat

    def _total(self, by_name: dict[str, Any]) -> Size:
        sizes = [self._size(value, name) for name, value in by_name.items() if value is not None]
        return Size(sum(size.characters for size in sizes), sum(size.values for size in sizes))

    def _size_of_questions(self, questions: Any) -> Size:
        last, size = self._questions
        if questions != last:
            size = self._size(questions, "questions")
            if size.characters <= _QUICK_CHARACTERS:
                self._questions = questions, size
        return size

    def _size(self, value: Any, name: str) -> Size:
        """About the size of `flatten(value)`, and never much less. It stops at the first level that is too large."""
        if isinstance(value, str):
            return Size(len(value), 1)
        characters, values, level = 0, 0, [value]
        # Validation refuses what is nested deeper.
        for depth in range(self._depth):
            if (values := values + len(level)) > self._values:
                raise TooLarge(f"it has over {self._values} JSON values; send fewer, or raise --max-line-bytes", name)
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
            if characters > self._characters:
                raise self._too_much_text(name, "nest it less deeply, since each level indents every line")
            if not (level := inner):
                break
        return Size(characters, values)

    def _too_much_text(self, name: str, advice: str) -> TooLarge:
        return TooLarge(
            f"the prompts would hold over {self._characters} characters; {advice}, or raise --max-line-bytes", name
        )


def _has_role(item: Any) -> bool:
    return isinstance(item, dict) and "role" in item


def _count(items: Any) -> int:
    return len(items) if isinstance(items, dict | list) else 1
