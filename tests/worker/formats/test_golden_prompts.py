"""Prompts equal those that the checkpoints' authors' own runtimes render."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
from harness import Worker
from transformers import AutoTokenizer

GOLDEN = [json.loads(line) for line in (Path(__file__).parent / "golden_prompts.jsonl").read_bytes().splitlines()]


@pytest.mark.parametrize("format", ["knowline", "d3", "d3-header-v1"])
def test_explain_and_the_ids_fed_to_the_model_equal_the_golden_prompts(checkpoints, tmp_path, format):
    # A Llama, because transformers gives a Qwen3.5 folder Qwen's word splitting whatever its tokenizer files say.
    folder, override = shutil.copytree(checkpoints("llama"), tmp_path / "copy"), format
    if format != "knowline":
        tiny.add_readout(folder, "causal", "header-v1" if format == "d3-header-v1" else None)
        override = None
    tokenizer = AutoTokenizer.from_pretrained(folder)
    cases = [case for case in GOLDEN if case["format"] == format]
    assert len(cases) >= 22
    with Worker(folder, target_format=override) as worker:
        for case in cases:
            shown = worker.score(case["request"], _kind="explain")["K"]["prompts"]
            assert list(shown) == list(case["prompts"])
            for prompt in worker.prompts(case["request"]):
                golden, own = case["prompts"][prompt.question], shown[prompt.question]
                assert {field: own[field] for field in golden} == golden, case["id"]
                fed = [*prompt.state.tolist(), *prompt.rest.tolist()]
                assert fed == tokenizer.encode(golden["text"], add_special_tokens=False), case["id"]
