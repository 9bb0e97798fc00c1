"""The log-probabilities of a text's tokens. They are stored by column, since a prompt can have a million."""

from collections.abc import Iterable, Iterator

from pydantic import BaseModel

# The most alternatives that a request may ask for at each token, as at OpenAI.
MOST_ALTERNATIVES = 20
_BYTES = "bytes:"


class Logprobs(BaseModel):
    """Each list has an item for each token. A prompt's first token has a null logprob, and no alternatives."""

    token_ids: list[int]
    logprobs: list[float | None]
    # The character of the reply's text at which the token starts.
    offsets: list[int]
    # How many characters of a `prompt` come before that text.
    start: int = 0
    # The likeliest tokens in its place, best first.
    top_ids: list[list[int]]
    top_logprobs: list[list[float]]
    # The text of each id above; see `spell`.
    texts: dict[int, str]

    def rows(self) -> Iterator[tuple[int, float | None, Iterable[tuple[int, float]]]]:
        """Each token's id, its logprob, and the ids and logprobs of its alternatives."""
        return zip(self.token_ids, self.logprobs, map(zip, self.top_ids, self.top_logprobs), strict=True)


def spell(token: bytes) -> str:
    r"""A token's text or, as at OpenAI, `bytes:\xe2\x80` if it holds part of a character."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return _BYTES + "".join(f"\\x{byte:02x}" for byte in token)


def bytes_of(text: str) -> bytes:
    """The inverse of `spell`."""
    escaped = text.startswith(_BYTES + "\\x")
    return bytes.fromhex(text.removeprefix(_BYTES).replace("\\x", "")) if escaped else text.encode()
