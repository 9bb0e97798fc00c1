"""The turns of a chat: telling them from records, and finding their text."""

from collections.abc import Iterable
from typing import Any

Turn = dict[str, Any]


def user(content: str) -> Turn:
    return {"role": "user", "content": content}


def parts_of(turn: Turn) -> list[Any]:
    """The turn's content, if that is a list."""
    return turn["content"] if isinstance(turn.get("content"), list) else []


def texts_of(turn: Turn) -> list[str]:
    """The turn's content, or the text of each of its parts."""
    content = turn.get("content")
    return [content] if isinstance(content, str) else [part["text"] for part in parts_of(turn)]


def with_roles(state: Any) -> list[Turn]:
    """The state's objects, if it is a list of objects that each have a `role`, or such a list under `messages`."""
    if isinstance(state, dict) and list(state) == ["messages"]:
        state = state["messages"]
    if isinstance(state, list) and all(isinstance(turn, dict) and "role" in turn for turn in state):
        return state
    return []


def is_turn(turn: Turn) -> bool:
    """Whether an object with a `role` is a turn of text, and not a record such as `{"name": "A", "role": "admin"}`."""
    match turn:
        case {"role": str(), "content": list(parts)}:
            return all(_type(part) == "text" and isinstance(part.get("text"), str) for part in parts)
        case {"role": str(), "content": str() | None}:
            return True
    return turn["role"] == "assistant" and "tool_calls" in turn and "content" not in turn


def first_with_media(turns: Iterable[Turn]) -> int | None:
    """The number of the first turn with `images`, as Ollama sends them, or with a typed part that is not text."""
    for number, turn in enumerate(turns):
        has_images = "content" in turn and turn.get("images")
        if has_images or any(_type(part) not in (None, "text") for part in parts_of(turn)):
            return number
    return None


def _type(part: Any) -> Any:
    if not isinstance(part, dict):
        return None
    return part.get("type") or next((key for key in ("image", "image_url", "video", "audio") if key in part), None)
