"""The file that `--questions` names, and the placeholders in its questions."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import yaml
from yaml.composer import Composer

from ...protocol.errors import DuoscoreError, InvalidRequest, StartupError, TooLarge
from ...protocol.link.lines import check, decode
from ...protocol.questions import json_type
from ...protocol.requests import validate
from ...protocol.settings import Limits
from .columns import is_empty, listed
from .streams import FENCE, IN_FENCE, open_input

_PLACEHOLDER = re.compile(r"\{\{([^{}]+)\}\}")
_SIDES = {"yes": "true", "true": "true", "no": "false", "false": "false"}
# What an alias costs for each value that it repeats, besides the value's text. Many tiny values are slow to check.
_VALUE_BYTES = 32
_NO_BREAK = "YAML does not take a no-break space, as web pages have, for a space; replace each one outside quotes"


class _TextLoader(Composer, yaml.CSafeLoader):  # pyright: ignore[reportIncompatibleMethodOverride]
    """Keeps what was typed. Plain YAML makes `no` false, `010` eight and `1.10` 1.1, which would rename options.

    libyaml parses the text. PyYAML's `Composer` builds the nodes, since the C one cannot be extended.
    """

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, text: str, limits: Limits) -> None:
        yaml.CSafeLoader.__init__(self, text)
        Composer.__init__(self)
        self._limits, self._size, self._repeated = limits, 0, 0
        self._sizes: dict[yaml.Node | None, int] = {}

    def compose_node(self, parent: Any, index: Any) -> yaml.Node | None:
        """Adds up what aliases repeat without expanding them, since a few can stand for an enormous value."""
        is_alias, before = self.check_event(yaml.AliasEvent), self._size
        node = super().compose_node(parent, index)
        if is_alias:
            if node not in self._sizes:
                raise InvalidRequest("an alias stands inside the value that it names")
            self._size += self._sizes[node]
            self._repeated += self._sizes[node]
            if self._repeated > self._limits.max_line_bytes:
                raise _too_large(self._limits)
        else:
            self._size += _VALUE_BYTES + (len(node.value) if isinstance(node, yaml.ScalarNode) else 0)
            self._sizes[node] = self._size - before
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set[str]()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and not key.tag.endswith(":merge"):
                if key.value in seen:
                    raise InvalidRequest(f"line {key.start_mark.line + 1}: the key {key.value!r} appears twice")
                if ":\xa0" in key.value:
                    raise InvalidRequest(f"line {key.start_mark.line + 1}: {_NO_BREAK}")
                seen.add(key.value)
                key.tag = self.DEFAULT_SCALAR_TAG
        if node.flow_style:
            _check_commas(node)
        return node


def _check_commas(node: yaml.MappingNode) -> None:
    """Between braces a comma ends a text, so the rest of `instructions: Late, or lost?` would become a key."""
    for (name, text), (key, value) in itertools.pairwise(node.value):
        is_bare = isinstance(text, yaml.ScalarNode) and text.value and not text.style
        if is_bare and value.value == "" and not value.style and (" " in key.value or name.value == "instructions"):
            raise InvalidRequest(
                f"line {key.start_mark.line + 1}: a comma cuts {key.value!r} off the text before it; "
                "put that text in quotes, or if this is a name, write `: null` after it"
            )


def read_questions(path: Path, limits: Limits) -> dict[str, Any]:
    """Valid questions by their ids, in their wire form."""
    with open_input(path) as file:
        data = file.read(limits.max_line_bytes + 1)
    try:
        if len(data) > limits.max_line_bytes:
            raise _too_large(limits)
        text = data.decode("utf-8-sig")
        if path.suffix.lower() == ".json":
            json.loads(text)  # For a syntax error's line and column.
        else:
            text = json.dumps(_TextLoader(text, limits).get_single_data(), ensure_ascii=False)
        questions = decode(b'{"questions":%s}' % text.encode(), limits)["questions"]
        check({"questions": questions}, limits)
        if not isinstance(questions, dict):
            raise InvalidRequest(f"it must hold questions by their ids, not {json_type(questions)}")
        if isinstance(inner := questions.get("questions"), dict) and not isinstance(inner.get("type"), str):
            questions = inner  # Copied from a request.
        for id, question in questions.items():
            tidy(id, question)
        validate({"state": "", "questions": questions}, limits)
    except UnicodeDecodeError:
        raise StartupError(f"{path} is not UTF-8; save it as UTF-8") from None
    except RecursionError:
        raise StartupError(f"{path} is nested deeper than the limit of {limits.max_depth} (--max-depth)") from None
    except (DuoscoreError, yaml.YAMLError, ValueError, TypeError) as error:
        if FENCE.search(data):
            raise StartupError(f"{path} {IN_FENCE}") from None
        doubt = f"; {_NO_BREAK}" if "\xa0".encode() in data and isinstance(error, yaml.YAMLError) else ""
        raise StartupError(f"{path}: {_cause(error)}{doubt}") from None
    return questions


def tidy(id: str, question: Any) -> None:
    """People type `Choice`, a noul's sides as `yes` and `no`, and options as a list."""
    if isinstance(question, dict) and isinstance(question.get("type"), str):
        question["type"] = question["type"].strip().lower()
    match question:
        case {"type": "noul", "criteria": dict(sides)}:
            if len(named := {_SIDES.get(side.lower(), side): text for side, text in sides.items()}) == len(sides):
                question["criteria"] = named
        case {"type": "choice" | "tags", "criteria": list(items)}:
            question["criteria"] = _options(items, f"questions.{id}.criteria")


def _options(items: list[Any], where: str) -> dict[str, Any]:
    options = {}
    for item in items:
        if type(item) in (str, int, float):
            item = {str(item): None}
        if not (isinstance(item, dict) and len(item) == 1):
            raise InvalidRequest(f"{where}: each item of the list is a name, or `name: description`")
        if repeated := item.keys() & options.keys():
            raise InvalidRequest(f"{where}: the option {repeated.pop()!r} appears twice")
        options |= item
    return options


def _cause(error: Exception) -> str:
    if isinstance(error, yaml.MarkedYAMLError) and (mark := error.problem_mark):
        advice = "indent with spaces, and put text that holds `: ` or begins with `{{` in quotes"
        return f"line {mark.line + 1}, column {mark.column + 1}: {error.problem}; {advice}"
    return str(error).partition("\n")[0] if isinstance(error, yaml.YAMLError) else str(error)


def _too_large(limits: Limits) -> TooLarge:
    return TooLarge(f"the questions are over the limit of {limits.max_line_bytes} bytes (--max-line-bytes)")


class Placeholders:
    """`{{column}}` in instructions and descriptions, which `--fill` replaces with a row's cells."""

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
        id: {key: changed(x) if key in ("instructions", "criteria") else x for key, x in question.items()}
        for id, question in questions.items()
    }
