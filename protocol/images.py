"""A request's images: where they arrive, their limits, and the placeholders that stand for them in its text.

`gather` takes every image out of a request and leaves a placeholder in its place. From there on formats and chat
templates see only text, and `worker/formats/images.py` turns each placeholder into the image's tokens.
"""

import json
import re
import secrets
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from .errors import InvalidRequest, TooLarge
from .settings import Limits

# Digits, which survive a template that changes letter case or writes JSON. No user can spell them.
_SECRET = str(secrets.randbits(64))
# The image's number, and a caret if it is the first thing in a turn.
PLACEHOLDER = re.compile(rf"\[{_SECRET}:(\d+)(\^?)\]")
_PART_TYPES = ("image_url", "image", "input_image")
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
# A data URL of an image; or in base64, the first bytes of a PNG, a JPEG, a WebP or a GIF.
_IMAGE_DATA = re.compile(r"(?i:data:image/)|iVBORw0KGgo|/9j/|UklGR|R0lGOD")
_LONGEST_NAME = 256
NOT_FETCHED = "send the file's bytes in base64, or as a data URL; the service fetches no URL and opens no path"


class Encoded(NamedTuple):
    # Where the request has it, for error messages.
    field: str
    base64: str
    # Of an asset: what stood in the caller's text.
    name: str = ""


@dataclass(frozen=True)
class Images:
    # By their placeholders' numbers.
    files: list[Encoded]
    # The placeholders of the field `images`, which the format puts at the start of the user's turn.
    leading: str

    def restored(self, line: bytes) -> bytes:
        """A reply with the caller's names for our placeholders. One of ours could be sent back as an image."""
        if _SECRET.encode() not in line:
            return line
        return PLACEHOLDER.sub(lambda found: json.dumps(self.files[int(found[1])].name)[1:-1], line.decode()).encode()


def has_images(fields: dict[str, Any], chat_field: str = "state") -> bool:
    """Whether a decoded line, valid or not, has any. Fields of the user's own may be named `images` or `assets` too."""
    if ("images" in fields and _is_images(fields["images"])) or ("assets" in fields and is_assets(fields["assets"])):
        return True
    chat = fields.get(chat_field)
    return not isinstance(chat, str) and (any(map(_turn_has_images, _turns(chat))) or _has_stray_image(chat))


def is_assets(assets: Any) -> bool:
    values = assets.values() if isinstance(assets, dict) else ()
    named = any(isinstance(each, dict) and each.keys() & {"type", "data_base64", "part"} for each in values)
    return named or holds_image(assets)


def gather(fields: dict[str, Any], limits: Limits, name: str = "state") -> tuple[dict[str, Any], Images]:
    """The fields with a placeholder for each image, and the images. It checks counts and sizes, and decodes nothing.

    `name` is the field that may hold a chat: `state` or `messages`.
    """
    gatherer, fields, leading = _Gatherer(limits), dict(fields), ""
    if _is_images(fields.get("images")):
        leading = "".join(gatherer.listed(fields.pop("images"), "images"))
    if any(map(_turn_has_images, turns := _turns(chat := fields.get(name)))):
        path = f"{name}.messages" if isinstance(chat, dict) else name
        turns = [gatherer.turn(turn, f"{path}.{number}") for number, turn in enumerate(turns)]
        fields[name] = {"messages": turns} if isinstance(chat, dict) else turns
    elif _has_stray_image(chat):
        raise InvalidRequest(
            "it holds an image but is not a chat, so the model would read the image's base64 as text; "
            "send a list of turns with roles, or use `images` or `assets`",
            name,
        )
    if is_assets(fields.get("assets")):
        if not isinstance(assets := fields.pop("assets"), dict):
            raise InvalidRequest("must be an object with an image for each placeholder", "assets")
        gatherer.assets(assets, fields, ("state", "questions") if name == "state" else (name,))
    if leading and name == "messages":
        fields["messages"], leading = _before_last_user(fields.get("messages"), leading), ""
    return fields, Images(gatherer.files, leading)


def _is_images(images: Any) -> bool:
    is_url = isinstance(images, str) and images.startswith("data:")
    return bool(images) and (isinstance(images, list) or is_url or holds_image(images))


def holds_image(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(holds_image, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and bool(_IMAGE_DATA.match(value))


def _has_stray_image(state: Any) -> bool:
    """Whether a list of parts, or a chat beside other fields, has an image's data. No format takes those for chats."""
    parts = state.get("messages") if isinstance(state, dict) else state
    return isinstance(parts, list) and any(
        isinstance(part, dict) and (is_image_part(part) or _turn_has_images(part)) and holds_image(part)
        for part in parts
    )


def _turns(chat: Any) -> list[dict[str, Any]]:
    if isinstance(chat, dict) and len(chat) == 1:
        chat = chat.get("messages")
    return chat if isinstance(chat, list) and all(isinstance(turn, dict) and "role" in turn for turn in chat) else []


def _turn_has_images(turn: dict[str, Any]) -> bool:
    content = turn.get("content")
    if isinstance(content, str | list) and isinstance(turn.get("images"), list) and turn["images"]:
        return True
    return isinstance(content, list) and any(map(is_image_part, content))


def is_image_part(part: Any) -> bool:
    if not isinstance(part, dict):
        return False
    return part["type"] in _PART_TYPES if "type" in part else "image_url" in part or "image" in part


def _before_last_user(messages: Any, text: str) -> list[dict[str, Any]]:
    turns = list(_turns(messages))
    for number, turn in reversed(list(enumerate(turns))):
        if turn["role"] == "user" and isinstance(content := turn.get("content"), str | list):
            turns[number] = turn | {"content": text + content if isinstance(content, str) else [_text(text), *content]}
            return turns
    raise InvalidRequest(
        "they go at the start of the last user's turn, so generate needs `messages` with one", "images"
    )


class _Gatherer:
    def __init__(self, limits: Limits) -> None:
        self._limits, self.files = limits, list[Encoded]()

    def add(self, source: Any, field: str, opens_turn: bool = False, name: str = "") -> str:
        """The placeholder of a new image."""
        limits = self._limits
        if len(self.files) == limits.max_images:
            raise TooLarge(f"the request is over the limit of {limits.max_images} images (--max-images)", field)
        if not isinstance(source, str) or not source:
            raise InvalidRequest(f"it holds no image; {NOT_FETCHED}", field)
        data = source[url.end() :] if (url := _DATA_URL.match(source)) else source
        if ":" in data[:256] or "." in data[:256]:
            raise InvalidRequest(f"it is not base64; {NOT_FETCHED}", field)
        if "\n" in data:  # As the `base64` command writes it.
            data = data.replace("\n", "").replace("\r", "")
        if (size := len(data.rstrip("=")) * 3 // 4) > limits.max_image_bytes:
            raise TooLarge(f"{size} bytes are over the limit of {limits.max_image_bytes} (--max-image-bytes)", field)
        self.files.append(Encoded(field, data, name))
        return f"[{_SECRET}:{len(self.files) - 1}{'^' * opens_turn}]"

    def listed(self, images: Any, field: str) -> list[str]:
        if not isinstance(images, list):
            raise InvalidRequest("must be a list, even of one image", field)
        return [self.add(image, f"{field}.{number}", not number) for number, image in enumerate(images)]

    def turn(self, turn: dict[str, Any], field: str) -> dict[str, Any]:
        """Each image becomes a part of text. Ollama's clients send a turn's `images`, which go first."""
        if not _turn_has_images(turn):
            return turn
        turn, content = dict(turn), turn["content"]
        parts = [_text(each) for each in self.listed(turn.pop("images", None) or [], f"{field}.images")]
        for number, part in enumerate([_text(content)] if isinstance(content, str) else content):
            is_image = is_image_part(part)
            parts.append(_text(self.add(_source(part), f"{field}.content.{number}", not parts)) if is_image else part)
        return turn | {"content": parts}

    def assets(self, assets: dict[str, Any], fields: dict[str, Any], names: tuple[str, ...]) -> None:
        """Puts placeholders of ours in the place of the client's, in the strings under the fields `names`."""
        ours = {name: self._asset(name, asset) for name, asset in assets.items()}
        # Those that are there already match first, so that no name is found inside one.
        pattern = re.compile("|".join([PLACEHOLDER.pattern, *map(re.escape, sorted(ours, key=len, reverse=True))]))
        unused, most, count = set(ours), self._limits.max_images, 0

        def placed(found: re.Match[str]) -> str:
            nonlocal count
            if (count := count + 1) > most:
                raise TooLarge(f"a text shows images over {most} times, which is the limit (--max-images)", "assets")
            unused.discard(found[0])
            return ours.get(found[0], found[0])

        def walk(value: Any) -> Any:
            if isinstance(value, dict):
                # An error may quote a type or a role.
                return {key: item if key in ("type", "role") else walk(item) for key, item in value.items()}
            if isinstance(value, list):
                return list(map(walk, value))
            return pattern.sub(placed, value) if isinstance(value, str) else value

        def apart(value: Any) -> Any:
            nonlocal count
            count = 0
            return walk(value)

        for name in filter(fields.__contains__, names):
            by_id = name == "questions" and isinstance(fields[name], dict)
            fields[name] = {id: apart(each) for id, each in fields[name].items()} if by_id else apart(fields[name])
        if unused:
            raise InvalidRequest(
                f"no text of {' or '.join(names)} holds this placeholder, so no model would see "
                "the image; write the placeholder where the image belongs",
                "assets",
                min(unused),
            )

    def _asset(self, name: str, asset: Any) -> str:
        if not 0 < len(name) <= _LONGEST_NAME:
            raise InvalidRequest(f"a placeholder has 1 to {_LONGEST_NAME} characters", "assets")
        if not isinstance(asset, dict) or asset.get("type") not in (None, "image"):
            raise InvalidRequest("must be an object whose type is 'image'", "assets", name)
        if asset.get("part") is not None:
            raise InvalidRequest("only a multipart body over HTTP has parts; send data_base64", "assets", name)
        return self.add(asset.get("data_base64"), f"assets.{name}", name=name)


def _text(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def _source(part: dict[str, Any]) -> Any:
    """The image of a part as OpenAI's, Anthropic's and transformers' clients write it."""
    source = next((part[key] for key in ("image_url", "image", "url", "base64", "source", "path") if key in part), None)
    return source.get("url") or source.get("data") if isinstance(source, dict) else source


def joined(parts: list[Any]) -> str:
    """A message's content as one string. A line break parts two texts, and nothing parts a text from an image."""
    texts, after_text = [], False
    for part in parts:
        if not (isinstance(part, dict) and part.get("type") == "text"):
            kind = part.get("type") if isinstance(part, dict) else None
            raise ValueError(f"a part of type {kind!r:.40} is not supported; only texts and images are")
        if not isinstance(text := part.get("text"), str):
            raise ValueError("a part of type 'text' needs a string as its `text`")
        is_text = bool(PLACEHOLDER.sub("", text)) or not text
        texts.append("\n" * (is_text and after_text) + text)
        after_text = is_text
    return "".join(texts)


def as_parts(content: str) -> str | list[dict[str, Any]]:
    """A message's content with each image a part of its own, since a chat template may trim each part."""
    cuts = [0, *(place for found in PLACEHOLDER.finditer(content) for place in found.span()), len(content)]
    parts = [_text(content[start:end]) for start, end in pairwise(cuts) if end > start]
    return parts if len(cuts) > 2 else content
