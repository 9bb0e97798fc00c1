import json

import numpy as np
import pytest
from duoscore.coordinator.api.calls import encode
from duoscore.protocol.errors import InvalidRequest
from duoscore.protocol.requests import validate
from duoscore.protocol.settings import Limits


def generation(**fields):
    return validate(json.loads(encode({"_kind": "generate", "prompt": "a", **fields})), Limits())


@pytest.mark.parametrize("four", [4.0, np.int64(4), np.float64(4)])
@pytest.mark.parametrize("name", ["max_tokens", "top_k", "seed", "_ubatch"])
def test_an_integer_may_be_written_as_pandas_holds_it(name, four):
    value = getattr(generation(**{name: four}), name.lstrip("_"))
    assert (value, type(value)) == (4, int)


@pytest.mark.parametrize("seed", [4.5, True, float(2**53)])
def test_a_number_that_is_not_surely_an_integer_is_refused(seed):
    with pytest.raises(InvalidRequest, match="seed: must be a valid integer"):
        generation(seed=seed)
