"""One model's vision tower.

1. `read`, on the thread for large lines, gives each of a request's files its id, and decodes those that are new.
2. The prompts hold that id for each of the image's tokens, so the prefix cache finds them as it finds text.
3. If a pass computes such tokens, `enter` runs the tower and hands the pass their embeddings and positions.
"""

import binascii
import itertools
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from hashlib import sha256
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from ...patches.layout import Shape, upload
from ...patches.ops import row_alignment
from ...patches.packing import lay_out
from ...protocol.errors import InvalidRequest, TooLarge
from ...protocol.images import NOT_FETCHED, Encoded
from ...protocol.settings import Limits
from ..loading.checkpoint import Checkpoint
from ..loading.stock import hide_gpu_kernels
from ..loading.tower import family_of, load_modules, load_processor
from ..models.base import Layers
from ..models.passes import Pass
from ..text.tokenizer import Tokenizer
from .decoding import decoded, opened
from .families import Processed
from .image import FIRST_ID, Image, Outline
from .placement import Placement

# The outlines that are remembered hold at most this many tokens.
_OUTLINE_TOKENS = 2**23
# Waiting requests hold at most this much of decoded images. A further one is decoded again when its turn comes.
_PIXEL_BYTES = 2**30
# A tower's peak for each patch: the bytes for each hidden unit, and the number of copies of the MLP's width.
_HIDDEN_BYTES, _INNER_COPIES = 64, 3


class Tower:
    def __init__(
        self,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer,
        pixels: tuple[int, int] | None,
        device: torch.device,
        dtype: torch.dtype,
        limits: Limits,
    ) -> None:
        """Loads it to the host. `pixels` is `Format.image_pixels`."""
        self._tokenizer, self._device, self._dtype, self._max_pixels = tokenizer, device, dtype, limits.max_image_pixels
        hide_gpu_kernels(device)
        self.family = family_of(checkpoint, lambda text: tokenizer.decoder.encode(text, add_special_tokens=False).ids)
        self._modules: Any = load_modules(checkpoint, self.family, dtype)
        self.processor = load_processor(checkpoint, self.family, pixels)
        self._weight_bytes = sum(tensor.nbytes for tensor in self._modules.state_dict().values())
        self._row_bytes, self._vocabulary = checkpoint.config.hidden_size * dtype.itemsize, checkpoint.config.vocab_size
        # What the memory plan counts as taken for good: the weights, once they are on the device.
        self.resident_bytes = 0
        self._ids, self._waiting = itertools.count(FIRST_ID), WeakSet[Image]()
        self._outlines: OrderedDict[Hashable, Outline] = OrderedDict()
        self._outline_tokens = 0

    def read(self, files: Sequence[Encoded], scope: Hashable) -> list[Image]:
        """Files with equal bytes get one id, within a request and among the requests of a `scope` other than None."""
        images, tokens, datas = dict[bytes, Image](), 0, [_bytes_of(file) for file in files]
        digests = [sha256(data).digest() for data in datas]
        for file, data, digest in zip(files, datas, digests, strict=True):
            if (scope, digest) not in self._outlines:
                opened(data, file.field, self._max_pixels)
        for file, data, digest in zip(files, datas, digests, strict=True):
            if digest not in images:
                images[digest] = self._image(data, file.field, None if scope is None else (scope, digest))
            # A prompt is over the limit with these images alone, so the others need not be decoded.
            if (tokens := tokens + len(images[digest].outline.tokens)) > self._tokenizer.context:
                raise TooLarge(f"with it the images have {tokens} tokens, over {self._tokenizer.limit}", file.field)
        return [images[digest] for digest in digests]

    def _image(self, data: bytes, field: str, key: Hashable) -> Image:
        if outline := self._outlines.get(key):
            self._outlines.move_to_end(key)
            return Image(outline, data, field)
        processed = self._processed(data, field)
        image = Image(outline := self._outline(processed), data, field)
        if sum(each.outline.pixel_bytes for each in self._waiting if each.pixels) < _PIXEL_BYTES:
            image.pixels = processed.pixels
            self._waiting.add(image)
        if key is not None:
            self._outlines[key] = outline
            self._outline_tokens += len(outline.tokens)
        while self._outline_tokens > _OUTLINE_TOKENS:
            self._outline_tokens -= len(self._outlines.popitem(last=False)[1].tokens)
        return image

    def _processed(self, data: bytes, field: str) -> Processed:
        picture = decoded(data, field, self._max_pixels)
        try:
            return self.family.process(self.processor, picture)
        except ValueError as error:
            size = f"{picture.width} x {picture.height} pixels"
            raise InvalidRequest(f"the model's image processor refuses {size}: {error}", field) from None

    def _outline(self, processed: Processed) -> Outline:
        tokens, vision = np.array(processed.tokens, np.int32), self.family.config.vision_config
        if tokens.max() >= self._vocabulary:
            raise InvalidRequest("the model's config.json gives image tokens ids outside its vocabulary", "images")
        own, id = tokens == self.family.token, next(self._ids)
        # After two billion images numpy refuses the id, so that none is ever used twice.
        tokens[own] = np.int32(id)
        pixel_bytes = sum(tensor.nbytes for each in processed.pixels for tensor in each.values())
        inputs = max(tensor.numel() for each in processed.pixels for tensor in each.values())
        patch = _HIDDEN_BYTES * vision.hidden_size + _INNER_COPIES * vision.intermediate_size * self._dtype.itemsize
        tower_bytes = 24 * inputs + processed.patches * patch + 8 * processed.mask
        return Outline(id, self.family.token, tokens, int(own.sum()), processed.grid, tower_bytes, pixel_bytes)

    def pass_bytes(self, placement: Placement, rows: int, text_bytes: int) -> int:
        """The peak of a pass of `rows` rows that would take `text_bytes` without its images."""
        outlines = [image.outline for image in placement.images.values()]
        held = sum(outline.rows for outline in outlines) * self._row_bytes + rows * (64 + 4 * len(self.family.axes()))
        running = max(outline.tower_bytes + outline.rows * self._row_bytes for outline in outlines)
        return self._weight_bytes - self.resident_bytes + held + max(text_bytes, running)

    def place(self) -> None:
        """Moves its weights to the device."""
        self._modules.to(self._device)
        self.resident_bytes = self._weight_bytes

    def enter(self, run: Pass, placement: Placement) -> Layers[Pass]:
        """The pass with its images. It pauses after each call of the tower."""
        if not self.resident_bytes:
            self.place()
        embeddings = {}
        for id, image in placement.images.items():
            if image.embeddings is None:
                embeddings[id] = yield from self._embed(image)
                image.pixels, image.embeddings = None, embeddings[id].to("cpu", non_blocking=True)
                placement.computed.add(image)
            else:
                embeddings[id] = image.embeddings.to(self._device, non_blocking=True)
        shape = run.layout.shape
        run = replace(run, images=[(rows, embeddings[id][own]) for rows, id, own in placement.rows])
        if axes := self.family.axes():
            run = replace(run, positions=upload(placement.positions(shape)[:, axes], self._device))
        if self.family.bidirectional:
            blocked = Shape(placement.with_blocks(shape), shape.readouts, row_alignment(self._device))
            run = replace(run, window_layout=lay_out(blocked, self._device))
        return run

    def _embed(self, image: Image) -> Layers[Tensor]:
        parts = []
        for pixels in image.pixels or self._processed(image.data, image.field).pixels:
            parts.append(self.family.embed(self._modules, **{name: x.to(self._device) for name, x in pixels.items()}))
            yield
        return torch.cat(parts)


def _bytes_of(file: Encoded) -> bytes:
    try:
        return binascii.a2b_base64(file.base64 + "=" * (-len(file.base64) % 4), strict_mode=True)
    except ValueError:
        raise InvalidRequest(f"it is not base64; {NOT_FETCHED}", file.field) from None
