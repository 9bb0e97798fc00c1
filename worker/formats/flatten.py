"""JSON values as indented text, the way KnowLine checkpoints saw them in training."""

from typing import Any


def flatten(value: Any, depth: int = 0) -> str:
    indent = "  " * depth
    if isinstance(value, str):
        return "\n".join(indent + line for line in value.splitlines()) if depth else value
    if isinstance(value, dict):
        return "\n".join(
            f"{indent}{key}:\n{flatten(item, depth + 1)}"
            if isinstance(item, dict | list) or (isinstance(item, str) and "\n" in item)
            else f"{indent}{key}: {item}"
            for key, item in value.items()
        )
    if isinstance(value, list):
        items = (flatten(item, depth + 1) for item in value)
        return "\n".join(f"{indent}-\n{item}" if "\n" in item else f"{indent}- {item.strip()}" for item in items)
    return f"{indent}{value}"
