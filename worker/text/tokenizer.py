"""A checkpoint's tokenizer, made so that a user's text stays text (see `controls.py`)."""

import json
import sys
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from ...patches.layout import NO_TOKENS, Tokens
from ...protocol.errors import InvalidRequest, TooLarge
from ..loading.tokenizer import NO_TOKENIZER, open_tokenizer
from .chat_template import SLOT, Template, has_thought
from .controls import SIGNS
from .pieces import Piece, Pieces, token_at
from .turns import Turn, texts_of

# A prompt's own part is encoded together with this many characters before it.
_OVERLAP = 32
# Text this long is first counted slice by slice, which stops as soon as it is over the limit.
_SLICE = 2**16
# A head whose last word is longer than this is not encoded again for each tail.
_SEAM = 256
SPLIT_ADVICE = "; _chunk_tokens (--chunk-tokens) splits a long text"


class PromptPrefix(NamedTuple):
    """The start of a prompt, up to about the end of its state."""

    text: str
    # The state is the tokens that end at or before this character; by default the last.
    state_end: int | None = None
    # How many of its first characters other requests are likely to have too.
    repeated: int = 0


class _Spliced(NamedTuple):
    """A seam that is encoded already."""

    end: bytes
    lead: bytes


class Tokenizer:
    def __init__(self, folder: Path, context: int, signs: bool = False) -> None:
        """`signs` is for a format that writes control tokens of its own, and may write `SIGNS`."""
        self.context, self.signs = context, signs
        self._stock: Any = open_tokenizer(folder)
        spec = json.loads(self._stock.backend_tokenizer.to_str())
        if len(spec["model"]["vocab"]) <= len(spec["added_tokens"]):
            raise ValueError(NO_TOKENIZER)
        self.decoder, self.end_token = self._stock.backend_tokenizer, self._stock.eos_token_id
        self.unknown_token, self.saved_context = self._stock.unk_token_id, int(self._stock.model_max_length)
        self.has_template = bool(self._stock.chat_template)
        self.template = Template(self._stock, spec, context, signs)
        controls = self.template.controls
        self.reveal, self.rename = controls.reveal, controls.rename
        added = controls.spec["added_tokens"]
        self._plain = _with_aliases(self.decoder, spec := controls.spec)
        renumbered: dict[Any, int] = {self._plain.token_to_id(token["content"]): token["id"] for token in added}
        renumbered |= {self._plain.token_to_id(self.rename(sign)): id for sign, id in SIGNS.items() if signs}
        self._ids = np.arange(
            max(self._plain.get_vocab_size(with_added_tokens=False), max(renumbered, default=0) + 1), dtype=np.int32
        )
        self._ids[list(renumbered)] = list(renumbered.values())
        self._pieces = Pieces(spec, self._ids, self._plain, controls, signs)
        # Stands for earlier text. SentencePiece adds a space to the start of a text, and drops it when decoding.
        self.anchor: list[int] = self.encode("a").tolist()
        self._adds_space = self.decoder.decode(self.anchor * 2) != "aa"

    @cached_property
    def vocabulary(self) -> int:
        """Equal for two tokenizers that give the same tokens the same ids."""
        return hash(frozenset(self.decoder.get_vocab(with_added_tokens=False).items()))

    @property
    def largest_id(self) -> int:
        return int(self._ids.max())

    @property
    def limit(self) -> str:
        return f"the limit of {self.context} tokens (the model's maximum context length, or --max-tokens)"

    def render(self, turns: Sequence[Turn]) -> list[str]:
        """The pieces of `Template.render`, for turns that the prompt must show unchanged, and each SLOT once."""
        pieces, changed, _ = self.template.render(turns)
        if changed is not None or len(pieces) != 1 + sum(text.count(SLOT) for turn in turns for text in texts_of(turn)):
            raise InvalidRequest("the model's chat template rewrites or repeats the text of a turn")
        return pieces

    def encode(self, text: str) -> Tokens:
        return self.encode_each([text])[0]

    def encode_each(self, texts: Sequence[str]) -> list[Tokens]:
        """All new text is tokenized in one batch."""
        cut = list(map(self._pieces.cut, texts))
        known = self._pieces.encode([piece for pieces in cut for piece in pieces])
        return [_array(b"".join([known[piece][0] for piece in pieces])) for pieces in cut]

    def token_starts(self, text: str, most: int = sys.maxsize) -> Tokens:
        """The character at which each token starts. It may stop once it has found more than `most` tokens.

        Long text is read in slices, each of which may give a few more tokens at its start than the whole text has.
        """
        starts, count, at, size = [NO_TOKENS], 0, 0, min(_SLICE, 8 * most + _SEAM)
        while at < len(text) and count <= most + _OVERLAP * bool(at):
            end = at + size
            if end < len(text) and (space := text.rfind(" ", end - _SEAM // 2, end)) > at:
                end = space
            # Unlike `encode`, this lets other threads run.
            (encoding,) = self._plain.encode_batch([text[at:end]], add_special_tokens=False)
            offsets = np.array(encoding.offsets, np.int32).reshape(-1, 2)
            starts.append(at + offsets[self._tokens(encoding) >= 0, 0])
            count, at = count + len(starts[-1]), end
        return np.concatenate(starts)

    def truncate(self, text: str, most: int) -> str:
        """The start of a text, up to the end of its first `most` tokens."""
        # No token is shorter than a byte.
        if len(text) * (1 if text.isascii() else 4) < most:
            return text
        starts = self.token_starts(text, most)
        return text[: starts[most]] if len(starts) > most else text

    def frame(self, texts: int) -> tuple[list[list[tuple[int, int]]], list[int]]:
        """What transformers puts before, between and after one text or a pair: tokens with their types.

        Then each text's own type. Types count from 1, and are 0 if the tokenizer gives none.
        """
        encoded = self._stock(*"ab"[:texts])
        types = [type + 1 for type in encoded.get("token_type_ids") or [-1] * len(encoded.input_ids)]
        around, own = [[] for _ in range(texts + 1)], dict[int, int]()
        for token, type, text in zip(encoded.input_ids, types, encoded.sequence_ids(), strict=True):
            if text is None:
                around[len(own)].append((token, type))
            else:
                own[text] = type
        return around, list(own.values())

    def encode_text(self, text: str, field: str, controls: bool = False, start: bool = True) -> Tokens:
        """A whole document, after the token that the tokenizer starts one with. An empty one is that token alone.

        With `controls`, a control token that the text spells is read as one, and a start token is not doubled.
        """
        self.refuse_endless(text, field)
        stock = self._stock
        if controls and self.template.controls.spelt.search(text):
            tokens = np.array(stock.encode(text, add_special_tokens=False, verbose=False), np.int32)
            start = start and tokens[0] != stock.bos_token_id
        else:
            self.refuse_rendered(text, field)
            tokens = self.encode(text)
        first = [token for token in stock.encode("")[:1] if start and token == stock.bos_token_id]
        if not (text or first):
            first = [token for token in (stock.bos_token_id, stock.eos_token_id) if token is not None][:1]
        return np.concatenate([np.array(first, np.int32), tokens])

    def refuse_rendered(self, text: str, *path: str | int) -> None:
        """Raises for a text that has plainly been through a chat template, whose tokens we would spell out."""
        if (found := self.template.controls.spelt.match(text[:_SEAM].lstrip())) and found[0] != self._stock.unk_token:
            cause = f"it starts with the control token {found[0]}, which the model would read as characters"
            raise InvalidRequest(f"{cause}; send the chat as `messages`, or send token ids", *path)

    def encode_alone(self, text: str) -> list[int]:
        """Text from the middle of a document, which no token joins to what is before it."""
        (inside,) = self.continuations("\n", [text]) if self._adds_space else [None]
        return inside or self.encode(text).tolist()

    def encode_prompts(self, groups: Sequence[tuple[PromptPrefix, Sequence[str]]]) -> list[list[tuple[Tokens, Tokens]]]:
        """For each head and each of its tails, the tokens of the two together, as a state and the rest.

        All new text is tokenized in one batch, and a head only once.
        """
        cut = [self._pieces_of(head, tails) for head, tails in groups]
        wanted = [piece for body, seams, rests in cut for pieces in (body, seams, *rests) for piece in pieces]
        known = self._pieces.encode([piece for piece in wanted if not isinstance(piece, _Spliced)])
        prompts = []
        for body, seams, rests in cut:
            start, states, own = b"".join([known[piece][0] for piece in body]), dict[bytes, Tokens](), []
            for seam, rest in zip(seams, rests, strict=True):
                end, lead = seam if isinstance(seam, _Spliced) else known[seam]
                # Equal states are one array, by which the engine knows them.
                if end not in states:
                    states[end] = _array(start + end)
                own.append((states[end], _array(b"".join([lead, *(known[piece][0] for piece in rest)]))))
            prompts.append(own)
        return prompts

    def _pieces_of(
        self, head: PromptPrefix, tails: Sequence[str]
    ) -> tuple[list[str], Sequence[Piece | _Spliced], list[list[str]]]:
        """The head up to the state's last word; each tail's seam, from there to its own first space; and its rest."""
        pieces, text = self._pieces, head.text
        state_end = len(text) - 1 if head.state_end is None else head.state_end
        repeated = pieces.last_boundary(text, head.repeated)
        # A state that runs up to a control token needs no seam.
        closed = state_end == len(text) and not any(pieces.first_boundary(text, tail) for tail in tails)
        at = state_end if closed else max(repeated, pieces.last_boundary(text, state_end))
        body, end, state_end = [text[:repeated], *pieces.cut(text[repeated:at])], text[at:], state_end - at
        splits = [0 if closed else pieces.first_boundary(end, tail) for tail in tails]
        leads = [tail[:split] for tail, split in zip(tails, splits, strict=True)]
        rests = [pieces.cut(tail[split:]) for tail, split in zip(tails, splits, strict=True)]
        if len(end) <= _SEAM or len(set(leads)) == 1:
            return body, [(end + lead, state_end) for lead in leads], rests
        return body, [_Spliced(a.tobytes(), b.tobytes()) for a, b in self._spliced(end, leads, state_end)], rests

    def _cut(self, text: str, character: int) -> tuple[Tokens, Tokens]:
        """The tokens that end at or before a character, and the others."""
        encoding = self._plain.encode(text, add_special_tokens=False)
        tokens, cut = self._tokens(encoding), token_at(encoding, character)
        return tokens[:cut], tokens[cut:]

    def _spliced(self, head: str, tails: Sequence[str], state_end: int) -> list[tuple[Tokens, Tokens]]:
        """`_cut` of `head + tail` for each tail. Later ones are encoded with the end of `head`, and spliced on."""
        join, start = len(head) - 1, max(0, len(head) - _OVERLAP)
        texts = [head + tails[0], *(head[start:] + tail for tail in tails[1:])]
        first, *others = self._plain.encode_batch(texts, add_special_tokens=False)
        whole = self._tokens(first)
        cut, seam = token_at(first, state_end), token_at(first, join)
        state, bridge, agreed = whole[:cut], whole[cut:seam], _span(first, whole, seam, 0)
        prompts = [(state, whole[cut:])]
        for tail, other in zip(tails[1:], others, strict=True):
            tokens, own_seam = self._tokens(other), token_at(other, join - start)
            if _span(other, tokens, own_seam, start) == agreed:
                prompts.append((state, np.concatenate([bridge, tokens[own_seam:]])))
            else:
                prompts.append(self._cut(head + tail, state_end))
        return prompts

    def continuations(self, prompt: str, texts: Sequence[str]) -> list[list[int] | None]:
        """The tokens that each text adds after `prompt`; None where it would change the prompt's own."""
        end = prompt[-2 * _OVERLAP :]
        encodings = self._plain.encode_batch_fast([end, *(end + text for text in texts)], add_special_tokens=False)
        before, *after = (self._tokens(encoding).tolist() for encoding in encodings)
        return [tokens[len(before) :] if tokens[: len(before)] == before else None for tokens in after]

    def _tokens(self, encoding: tokenizers.Encoding) -> Tokens:
        return self._ids[encoding.ids]

    def is_endless(self, text: str) -> bool:
        """Whether a text is both over the limit and too long to be worth encoding whole."""
        return len(text) > max(_SLICE, 4 * self.context) and self._is_over(text)

    def _is_over(self, text: str) -> bool:
        # A likelihood's last token is predicted, and is not an input.
        most = self.context + 1 + _OVERLAP * (len(text) // _SLICE)
        return len(self.token_starts(text, most)) > most

    def refuse_endless(self, text: str, field: str) -> None:
        self.refuse_endless_prompts([(text, [""])], field, field)

    def refuse_endless_chat(self, turns: Sequence[Turn], field: str) -> None:
        """Call before the template runs, which may strip thoughts and the whitespace around a text."""
        self.template.refuse_many(turns, field)
        texts = [text.strip() for turn in turns for text in texts_of(turn) if not has_thought(text)]
        self.refuse_endless("\n".join(texts), field)

    def refuse_endless_prompts(
        self, groups: Sequence[tuple[str, Sequence[str]]], head_field: str = "state", tail_field: str = "questions"
    ) -> None:
        """Raises if there is much text, and its longest prompt, a head and one of its tails, is over the limit.

        This only saves the time of encoding it all. Callers check each prompt's exact length afterwards.
        """
        if sum(len(head) + sum(map(len, tails)) for head, tails in groups) <= max(_SLICE, 4 * self.context):
            return
        longest = [(head, max(tails, key=len, default="")) for head, tails in groups]
        head, tail = max(longest, key=lambda prompt: sum(map(len, prompt)))
        if self._is_over(head + tail):
            field = tail_field if tail and not self._is_over(head) else head_field
            raise TooLarge(f"the prompt is over {self.limit}" + SPLIT_ADVICE * (field == "state"), field)


def _with_aliases(backend: Any, spec: dict[str, Any]) -> tokenizers.Tokenizer:
    """The tokenizer of `Controls.spec`, which adds nothing to a text. Sharing the model saves parsing it again."""
    model, saved = backend.model, spec["model"]
    if saved["type"] == "Unigram":
        model = tokenizers.models.Unigram(list(map(tuple, saved["vocab"])), saved["unk_id"], saved["byte_fallback"])
    plain: Any = tokenizers.Tokenizer(model)
    plain.normalizer, plain.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
    added = [{name: value for name, value in token.items() if name != "id"} for token in spec["added_tokens"]]
    plain.add_tokens([tokenizers.AddedToken(**token) for token in added])
    return plain


def _array(tokens: bytes) -> Tokens:
    return np.frombuffer(bytearray(tokens), np.int32)


def _span(encoding: tokenizers.Encoding, tokens: Tokens, seam: int, shift: int) -> tuple[list[int], int]:
    """The two tokens before `seam`, and the character at which they end.

    Two encodings that share two neighbouring tokens in one place can be spliced there: byte-pair encoding is
    right wherever each pair of neighbours is.
    """
    characters = encoding.token_to_chars(seam - 1) if seam else None
    return tokens[max(0, seam - 2) : seam].tolist(), (characters[1] if characters else 0) + shift
