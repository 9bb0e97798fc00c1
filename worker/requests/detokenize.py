"""A generation's tokens as text, up to its end token or a stop string."""

from collections.abc import Collection, Sequence

from tokenizers.decoders import DecodeStream

from ..text.tokenizer import Tokenizer


class Detokenizer:
    def __init__(
        self, tokenizer: Tokenizer, end_tokens: Collection[int], stops: Sequence[str], follows: bool, least: int = 0
    ) -> None:
        """`follows` is whether the text continues a prompt's, so that a space at its start must be kept.

        A stop string that ends within the first `least` tokens does not count.
        """
        self._decoder, self._stops, self._least = tokenizer.decoder, stops, least
        self._anchor = tokenizer.anchor if follows else []
        self._stream = DecodeStream(skip_special_tokens=True)
        for token in self._anchor:
            self._stream.step(self._decoder, token)
        self._end_tokens = end_tokens
        # With the token that ended it.
        self.ids: list[int] = []
        # The character at which each of them starts.
        self.offsets: list[int] = []
        self.stopped = False
        self.released = ""
        # Decoded, but perhaps the start of a stop string.
        self._held = ""
        self._cut = False

    def add(self, tokens: Sequence[int]) -> list[int]:
        """Returns those up to the end."""
        before = len(self.ids)
        for token in tokens:
            self.ids.append(token)
            self.offsets.append(len(self.released) + len(self._held))
            if token in self._end_tokens:
                self.stopped = True
            else:
                self._take(self._stream.step(self._decoder, token) or "")
            if self.stopped:
                break
        return self.ids[before:]

    def release(self, final: bool) -> str:
        """The text that is new and certain."""
        kept = 0
        if not (final or self.stopped):
            starts = (
                n
                for stop in self._stops
                for n in range(1, min(len(stop), len(self._held) + 1))
                if self._held.endswith(stop[:n])
            )
            kept = max(starts, default=0)
        elif not self._cut:
            # The stream holds back the bytes of an unfinished character.
            ids = [token for token in self.ids if token not in self._end_tokens]
            whole = self._decoder.decode(self._anchor + ids).removeprefix(self._decoder.decode(self._anchor))
            self._take(whole[len(self.released) + len(self._held) :])
        piece, self._held = self._held[: len(self._held) - kept], self._held[len(self._held) - kept :]
        self.released += piece
        return piece

    def _take(self, piece: str) -> None:
        before, self._held = len(self._held), self._held + piece
        places = (self._held.find(stop, max(0, before - len(stop) + 1)) for stop in self._stops)
        if len(self.ids) > self._least and (found := [at for at in places if at >= 0]):
            self._held, self.stopped, self._cut = self._held[: min(found)], True, True
