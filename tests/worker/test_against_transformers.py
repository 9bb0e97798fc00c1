"""In fp32, every answer is that of stock transformers run on each whole prompt alone."""

import pytest
import tiny
from duoscore.protocol.checkpoints.folder import locate
from duoscore.protocol.presets import PRESETS
from harness import REQUEST, Oracle, Worker, shares

MODES = ["causal", "prefix_bidir", "noncausal_full_attention"]
D3 = [f"d3:{mode}{layout}" for mode in MODES for layout in ("", ":header-v1")]


def check(folder, presets=PRESETS, **options):
    with Worker(folder, **options) as worker:
        expected = pytest.approx(Oracle(folder).shares(worker, REQUEST), abs=1e-4)
        for preset in presets:
            assert shares(worker.score(REQUEST, _opt=preset)["K"]) == expected, preset
        for ubatch in (1, 2):
            assert shares(worker.score(REQUEST, _ubatch=ubatch, _cache=False)["K"]) == expected, ubatch
        assert "state_once" in worker.ready.patches
        return worker.ready.k


@pytest.mark.parametrize("format", ["knowline", "d3", "chat", "cloze"])
@pytest.mark.parametrize("name", tiny.OURS)
def test_each_architecture_in_each_format_under_each_preset(checkpoints, name, format):
    assert check(checkpoints(name), target_format=format).backend == "duoscore"


@pytest.mark.parametrize("name", tiny.MIXTURES)
def test_each_mixture_of_experts(checkpoints, name):
    assert check(checkpoints(name), ["best", "reference"], target_format="chat").backend == "duoscore"


@pytest.mark.parametrize("name", D3)
def test_each_d3_attention_mode_with_and_without_the_header(checkpoints, name):
    assert check(checkpoints(name)).format == "d3"


def test_text_weights_are_found_in_the_shards_of_a_multimodal_checkpoint(checkpoints):
    assert check(checkpoints("multimodal"), ["best"]).backend == "duoscore"


@pytest.mark.parametrize("format", ["chat", "cloze"])
@pytest.mark.parametrize("name", tiny.STOCK)
def test_other_models_and_unimplemented_options_run_on_the_stock_backend(checkpoints, name, format):
    assert check(checkpoints(name), ["best", "plain"], target_format=format).backend == "stock"


@pytest.mark.parametrize("name", ["qwen3_5", "d3:prefix_bidir", "d3:noncausal_full_attention"])
def test_the_stock_backend_shares_recurrent_and_bidirectional_states(checkpoints, name):
    assert check(checkpoints(name), ["best"], backend="stock").backend == "stock"


@pytest.mark.parametrize("format", ["knowline", "d3", "chat", "cloze"])
def test_real_weights(format):
    check(str(locate(tiny.SMOL)), ["best", "reference"], target_format=format)
