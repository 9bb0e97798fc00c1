"""The file that `--questions` names."""

import json
from pathlib import Path
from typing import Any

import yaml

from ...protocol.errors import DuoscoreError, InvalidRequest, StartupError, TooLarge
from ...protocol.lines import check, decode
from ...protocol.questions import json_type
from ...protocol.requests import validate
from ...protocol.settings import Limits
from .paths import open_input

_SIDES = {"yes": "true", "true": "true", "no": "false", "false": "false"}


class _TextLoader(yaml.SafeLoader):
    """Keeps what was typed. Plain YAML makes `no` false, `010` eight and `1.10` 1.1, which would rename options."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set[str]()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and not key.tag.endswith(":merge"):
                if key.value in seen:
                    raise InvalidRequest(f"line {key.start_mark.line + 1}: the key {key.value!r} appears twice")
                seen.add(key.value)
                key.tag = self.DEFAULT_SCALAR_TAG
        return node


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
        for question in questions.values():
            _tidy(question)
        validate({"state": "", "questions": questions}, limits)
    except UnicodeDecodeError:
        raise StartupError(f"{path} is not UTF-8; save it as UTF-8") from None
    except RecursionError:
        raise StartupError(f"{path} is nested deeper than the limit of {limits.max_depth} (--max-depth)") from None
    except (DuoscoreError, yaml.YAMLError, ValueError, TypeError) as error:
        raise StartupError(f"{path}: {_cause(error)}") from None
    return questions


def _from_json(text: str) -> str:
    json.loads(text)  # For a syntax error's line and column.
    return text


def _from_yaml(text: str, limits: Limits) -> str:
    parts, size = [], 0
    # Piece by piece, since a small file of aliases can stand for an enormous value.
    for part in json.JSONEncoder(ensure_ascii=False).iterencode(yaml.load(text, _TextLoader)):
        if (size := size + len(part)) > limits.max_line_bytes:
            raise _too_large(limits)
        parts.append(part)
    return "".join(parts)


def _tidy(question: Any) -> None:
    """People type `Choice`, and a noul's sides as `yes` and `no`, or `True` and `False`."""
    if isinstance(question, dict) and isinstance(question.get("type"), str):
        question["type"] = question["type"].strip().lower()
    match question:
        case {"type": "noul", "criteria": dict(sides)}:
            if len(named := {_SIDES.get(side.lower(), side): text for side, text in sides.items()}) == len(sides):
                question["criteria"] = named


def _cause(error: Exception) -> str:
    if isinstance(error, yaml.MarkedYAMLError) and (mark := error.problem_mark):
        advice = "indent with spaces, and put text that holds `: ` in quotes"
        return f"line {mark.line + 1}, column {mark.column + 1}: {error.problem}; {advice}"
    return str(error).partition("\n")[0]


def _too_large(limits: Limits) -> TooLarge:
    return TooLarge(f"the questions are over the limit of {limits.max_line_bytes} bytes (--max-line-bytes)")
