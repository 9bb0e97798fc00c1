"""The file that `--questions` names."""

import itertools
import json
from pathlib import Path
from typing import Any

import yaml
from yaml.composer import Composer

from ...protocol.errors import DuoscoreError, InvalidRequest, StartupError, TooLarge
from ...protocol.link.lines import check, decode
from ...protocol.questions import json_type
from ...protocol.requests import validate
from ...protocol.settings import Limits
from .streams import FENCE, IN_FENCE, open_input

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
        line = _from_json(text) if path.suffix.lower() == ".json" else _from_yaml(text, limits)
        questions = decode(b'{"questions":%s}' % line.encode(), limits)["questions"]
        check({"questions": questions}, limits)
        if not isinstance(questions, dict):
            raise InvalidRequest(f"it must hold questions by their ids, not {json_type(questions)}")
        if isinstance(inner := questions.get("questions"), dict) and not isinstance(inner.get("type"), str):
            questions = inner  # Copied from a request.
        for id, question in questions.items():
            _tidy(id, question)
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


def _from_json(text: str) -> str:
    json.loads(text)  # For a syntax error's line and column.
    return text


def _from_yaml(text: str, limits: Limits) -> str:
    return json.dumps(_TextLoader(text, limits).get_single_data(), ensure_ascii=False)


def _tidy(id: str, question: Any) -> None:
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
