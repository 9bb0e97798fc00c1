"""Takes a format's signs (see `controls.py`) out of its tokenized prompts, and finds what the marks point to."""

from collections.abc import Iterator, Sequence

import numpy as np

from ...patches.layout import Tokens
from .controls import READOUT, SIGNS


def without_signs(prompts: Sequence[tuple[Tokens, Tokens]]) -> Iterator[tuple[Tokens, Tokens, Tokens]]:
    """Each prompt's state and rest, and the position of the token before each mark. Equal states stay one array.

    A state comes from the cache without its hidden states, so it ends before the first token that is read.
    """
    states: dict[int, tuple[Tokens, list[int]]] = {}
    for state, rest in prompts:
        if id(state) not in states:
            states[id(state)] = _split(state, 0)
        state, early = states[id(state)]
        rest, late = _split(rest, len(state))
        if (positions := early + late) and (first := positions[0]) < len(state):
            state, rest = state[:first], np.concatenate([state[first:], rest])
        yield state, rest, np.array(positions, np.int32)


def _split(tokens: Tokens, start: int) -> tuple[Tokens, list[int]]:
    (signs,) = (tokens < 0).nonzero()
    if not len(signs):
        return tokens, []
    places = enumerate(zip(signs.tolist(), tokens[signs].tolist(), strict=True), 1 - start)
    return tokens[tokens >= 0], [place - before for before, (place, sign) in places if sign == SIGNS[READOUT]]
