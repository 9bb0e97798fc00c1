"""`--image COLUMN`: the cells that hold images, as bytes or as paths. Only the coordinator opens a path."""

import base64
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...protocol.errors import InvalidRequest, TooLarge
from ...protocol.images import holds_image
from ...protocol.settings import Limits
from .columns import is_empty


def images_in(cells: Mapping[str, Any], column: str, folder: Path, limits: Limits) -> list[str]:
    """Each image of the cell, as a request's `images` hold one. A relative path starts at `folder`."""
    cell = _stored(cells, column)
    images = [each for each in (cell if isinstance(cell, list) else [cell]) if not is_empty(each)]
    if len(images) > limits.max_images:
        raise TooLarge(f"{column}: {len(images)} images are over the limit of {limits.max_images} (--max-images)")
    return [_encoded(image, column, folder, limits.max_image_bytes) for image in images]


def has_request_images(cells: Mapping[str, Any]) -> bool:
    """Whether a row has the data of images in `images` or `assets`, as a request does."""
    return any(holds_image(_stored(cells, name)) for name in set(cells) & {"images", "assets"})


def _stored(cells: Mapping[str, Any], column: str) -> Any:
    # Parquet's cells would read bytes as text.
    return getattr(cells, "stored", cells.__getitem__)(column)


def _encoded(image: Any, column: str, folder: Path, most: int) -> str:
    if isinstance(image, dict) and image.keys() == {"bytes", "path"}:  # As Hugging Face's data sets store one.
        image = image["bytes"] or image["path"]
    if isinstance(image, str) and (image.startswith("data:") or (holds_image(image) and "." not in image)):
        return image
    if isinstance(image, str | os.PathLike):
        image = _read(os.fspath(image), column, folder, most)
    if not isinstance(image, bytes):
        raise InvalidRequest(f"{column}: an image is a file's bytes, its path, base64 or a data URL (--image)")
    if len(image) > most:
        raise TooLarge(f"{column}: the image is over the limit of {most} bytes (--max-image-bytes)")
    return base64.b64encode(image).decode()


def _read(name: str, column: str, folder: Path, most: int) -> bytes:
    if "://" in name[:16]:
        raise InvalidRequest(f"{column}: duoscore fetches no URL; download {name[:200]}, and give its path")
    try:
        # Reading a pipe or a device might never end.
        if not (path := folder / name).is_file():
            raise InvalidRequest(f"{column}: there is no file {str(path)[:200]!r}")
        with path.open("rb") as file:
            return file.read(most + 1)
    except OSError as error:
        raise InvalidRequest(f"{column}: {name[:200]!r} cannot be read: {error.strerror}") from None
