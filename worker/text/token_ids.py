"""Token ids from a request: the one way in which a caller sends control tokens."""

from collections.abc import Sequence

import numpy as np

from ...patches.layout import Tokens
from ...protocol.errors import InvalidRequest


def checked(ids: Sequence[int], vocabulary: int, field: str) -> Tokens:
    if ids and not 0 <= min(ids) <= max(ids) < vocabulary:
        place = next(place for place, token in enumerate(ids) if not 0 <= token < vocabulary)
        raise InvalidRequest(f"the model's token ids go from 0 to {vocabulary - 1}", field, place)
    return np.array(ids, np.int32)
