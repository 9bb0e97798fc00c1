"""typesafe-sdk's multipart body, as the JSON request that it stands for."""

import base64
from collections import Counter

from pydantic_core import to_json
from python_multipart import FormParser
from python_multipart.multipart import Field, File, parse_options_header

from ...protocol.errors import DuoscoreError
from ...protocol.link import lines
from ...protocol.settings import Limits
from .failures import Failure


def as_json(body: bytes, content_type: bytes, limits: Limits) -> bytes:
    """The part `request`, in which each asset that names a part has that part as its `data_base64`."""
    parts = _parts(body, content_type, limits.max_images)
    if "request" not in parts:
        raise Failure(400, "a multipart body needs the request's JSON as a part named `request`")
    try:
        fields = lines.decode(parts.pop("request"), limits)
        lines.check(fields, limits)
    except DuoscoreError as error:
        raise Failure(400, f"request: {error}") from None
    assets, uses = fields.get("assets"), Counter[str]()
    for name, asset in assets.items() if isinstance(assets, dict) else ():
        if isinstance(asset, dict) and (part := asset.pop("part", None)) is not None:
            if not isinstance(part, str) or part not in parts:
                raise Failure(400, f"assets.{name}: the body has no part {part!r:.80}")
            uses[part] += 1
            if uses[part] > 1:
                raise Failure(400, f"assets.{name}: another asset has the part {part!r:.80}; send it once for each")
            asset["data_base64"] = base64.b64encode(parts[part]).decode()
    if unused := parts.keys() - uses:
        raise Failure(400, f"no asset names the part {min(unused)!r:.80}, so no model would see it")
    return to_json(fields)


def _parts(body: bytes, content_type: bytes, most_images: int) -> dict[str, bytes]:
    parts, ended = dict[str, bytes](), []

    def add(part: Field | File) -> None:
        if (name := (part.field_name or b"").decode(errors="replace")) in parts:
            raise Failure(400, f"the body has the part {name!r:.80} twice")
        if len(parts) > most_images:
            raise Failure(400, f"the body is over the limit of {most_images} images (--max-images)")
        if isinstance(part, File):
            part.file_object.seek(0)
        parts[name] = part.file_object.read() if isinstance(part, File) else part.value or b""

    try:
        boundary = parse_options_header(content_type)[1].get(b"boundary")
        # No part is written to a temporary file.
        config = {"MAX_MEMORY_FILE_SIZE": len(body)}
        FormParser("multipart/form-data", add, add, lambda: ended.append(True), boundary, config=config).write(body)
    except ValueError as error:
        raise Failure(400, f"the body is not valid multipart: {error}") from None
    if not ended:
        raise Failure(400, "the multipart body is cut short")
    return parts
