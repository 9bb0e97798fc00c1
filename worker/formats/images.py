"""Tokenizes prompts whose text holds placeholders of images (see `protocol/images.py`).

An image's tokens start and end with a control token, so the text on each side of it is tokenized apart.
"""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ...patches.layout import NO_TOKENS, Tokens
from ...protocol.errors import InvalidRequest, TooLarge
from ...protocol.images import PLACEHOLDER, Images
from ..engine.prompt import Prompt
from ..text.pieces import PromptPrefix
from ..text.tokenizer import Tokenizer
from ..vision.image import Image, Run, runs_in

if TYPE_CHECKING:
    from ..vision.tower import Tower


class PromptImages:
    """One request's images, for one model."""

    def __init__(self, images: Images, salt: object, tower: "Tower", tokenizer: Tokenizer) -> None:
        """Requests with an equal `salt` other than None can share an image."""
        self._images, self._family, self._tokenizer = tower.read(images.files, salt), tower.family, tokenizer
        self._fields = [file.field for file in images.files]
        self._by_id = {image.outline.id: image for image in self._images}

    def check_shown(self, texts: Iterable[str], labels: Iterable[str] = ()) -> None:
        """Raises unless the model sees every image in one of these texts."""
        if any(map(PLACEHOLDER.search, labels)):
            raise InvalidRequest("this format scores an option's text, so it can hold no image; use chat", "questions")
        shown = {int(found[1]) for text in set(texts) for found in PLACEHOLDER.finditer(text)}
        if missing := [field for number, field in enumerate(self._fields) if number not in shown]:
            raise InvalidRequest("the model's prompt leaves out the text in which this image stands", missing[0])

    def encode(self, text: str) -> Tokens:
        self.check_shown([text])
        return self._joined(self._split(text))

    def encode_prompts(self, head: PromptPrefix, tails: Sequence[str]) -> list[tuple[Tokens, Tokens]]:
        """As `Pieces.encode_prompts`. The state has all the images of the head."""
        *before, last = self._split(head.text)
        split, last = [self._split(tail) for tail in tails], str(last)
        state_end = len(head.text) - 1 if head.state_end is None else head.state_end
        inner = PromptPrefix(last, max(0, state_end - len(head.text) + len(last)))
        (encoded,) = self._tokenizer.pieces.encode_prompts([(inner, [str(parts[0]) for parts in split])])
        states = {id(end): end for end, _ in encoded}
        states = {key: self._joined(before, end) for key, end in states.items()}
        return [
            (states[id(end)], np.concatenate([lead, self._joined(parts[1:])]))
            for (end, lead), parts in zip(encoded, split, strict=True)
        ]

    def locate(self, prompts: Sequence[Prompt]) -> None:
        """Sets each prompt's `images`."""
        states = {id(prompt.state): prompt.state for prompt in prompts}
        runs = {key: self.runs(state) for key, state in states.items()}
        for prompt in prompts:
            prompt.images = runs[id(prompt.state)] + self.runs(prompt.rest, len(prompt.state))

    def runs(self, tokens: Tokens, offset: int = 0) -> list[Run]:
        return runs_in(tokens, self._by_id, offset)

    def plain(self, tokens: Tokens) -> Tokens:
        """With the checkpoint's own id for each token of an image."""
        return np.where(np.isin(tokens, list(self._by_id)), self._family.token, tokens)

    def reveal(self, text: str) -> str:
        """With each image as the checkpoint's chat template writes one."""
        written = self._tokenizer.decoder.decode(self._family.written, skip_special_tokens=False)
        return "".join(part if isinstance(part, str) else written for part in self._split(text))

    def _split(self, text: str) -> list[str | Image]:
        """Texts, with an image between each two."""
        parts, start = list[str | Image](), 0
        for found in PLACEHOLDER.finditer(text):
            before = text[start : found.start()]
            if found[2] and self._family.drops_space and before.endswith(": "):
                before = before[:-1]
            parts += before, self._images[int(found[1])]
            start = found.end()
        return [*parts, text[start:]]

    def _joined(self, parts: Sequence[str | Image], *more: Tokens) -> Tokens:
        tokenizer = self._tokenizer
        if (count := sum(len(part.outline.tokens) for part in parts if isinstance(part, Image))) > tokenizer.context:
            raise TooLarge(f"a prompt's images have {count} tokens, over {tokenizer.limit}", "assets")
        arrays = [tokenizer.encode(part) if isinstance(part, str) else part.outline.tokens for part in parts]
        return np.concatenate([NO_TOKENS, *arrays, *more])
