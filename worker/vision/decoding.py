"""From a file's bytes to an upright RGB picture. Its size is checked before its pixels are decoded."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image, ImageOps

from ...protocol.errors import DuoscoreError, InvalidRequest, TooLarge
from ...protocol.images import NOT_FETCHED

# Pillow's other readers are little used, and one of them runs Ghostscript.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")


def opened(data: bytes, field: str, max_pixels: int) -> Image.Image:
    """Reads the header alone."""
    with _reading(field, max_pixels):
        file = Image.open(io.BytesIO(data), formats=_FORMATS)
        if file.width * file.height > max_pixels:
            raise _too_large(field, f"{file.width} x {file.height} pixels are", max_pixels)
        # An MPO is a camera's JPEG, whose further frames are previews.
        if file.format != "MPO" and getattr(file, "is_animated", False):
            raise InvalidRequest("it is animated, and a model would see one frame; send the frames as images", field)
        return file


def decoded(data: bytes, field: str, max_pixels: int) -> Image.Image:
    """What a viewer shows. Where the file is transparent, that is white."""
    file = opened(data, field, max_pixels)
    with _reading(field, max_pixels):
        file.load()
        ImageOps.exif_transpose(file, in_place=True)
        if file.mode.startswith("I"):  # Pillow would clip 16-bit grey to 255, and not scale it.
            levels = np.asarray(file)
            clear = levels == file.info.get("transparency", -1)
            file = Image.fromarray(np.where(clear, 255, levels >> 8).astype(np.uint8))
        if file.has_transparency_data:
            file = Image.alpha_composite(Image.new("RGBA", file.size, "white"), file.convert("RGBA"))
        return file if file.mode == "RGB" else file.convert("RGB")


@contextmanager
def _reading(field: str, max_pixels: int) -> Iterator[None]:
    try:
        yield
    except (DuoscoreError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise _too_large(field, "its size is", min(max_pixels, 2 * (Image.MAX_IMAGE_PIXELS or max_pixels))) from None
    except Image.UnidentifiedImageError:
        raise InvalidRequest(f"it is no PNG, JPEG, WebP, GIF or BMP file; {NOT_FETCHED}", field) from None
    except Exception as error:  # A damaged file can raise any error.
        raise InvalidRequest(f"the image is damaged or cut short ({str(error)[:200]})", field) from None


def _too_large(field: str, size: str, max_pixels: int) -> TooLarge:
    return TooLarge(f"{size} over the limit of {max_pixels} pixels (--max-image-pixels); scale it down", field)
