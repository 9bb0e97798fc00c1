"""A checkpoint's family and quantization, told from its small files."""

import json

import pytest
from duoscore.protocol.checkpoints.families import detect, is_reax_part_g
from duoscore.protocol.checkpoints.folder import Contents
from duoscore.protocol.checkpoints.quantization import Quantization, quantization_of
from duoscore.protocol.errors import StartupError
from transformers import AwqConfig, FineGrainedFP8Config, GPTQConfig, Mxfp4Config

D3 = {"decision_config.json": {"prompt": "d3"}, "readout.safetensors": {}}


@pytest.fixture
def contents(tmp_path):
    def make(files, name="model"):
        (tmp_path / name).mkdir()
        for file, fields in files.items():
            (tmp_path / name / file).write_text(json.dumps(fields))
        return Contents.of(str(tmp_path / name))

    return make


def saved_by(architecture):
    return {"config.json": {"architectures": [architecture]}}


@pytest.mark.parametrize(
    ("files", "family", "overridable"),
    [
        ({"decision.json": {}, "joint_config.json": {"version": 3}}, "pplx-decider of another protocol", False),
        ({"rl_agent_config.json": {}}, "Laya", False),
        ({"judge_config.json": {}}, "JEV", False),
        ({"config.json": {"modeling_overrides": {"readout": "pooled"}}}, "changes its architecture", False),
        (saved_by("Qwen2ForRewardModel"), "Qwen2ForRewardModel", True),
        (saved_by("BertForMaskedLM"), "BertForMaskedLM", True),
        ({"config.json": {"is_encoder_decoder": True}}, "encoder-decoder", False),
        ({"value_head.safetensors": {}}, "nothing would read value_head", False),
        ({"model.head.safetensors": {}}, "nothing would read model.head", False),
        ({"model_head.pkl": {}}, "nothing would read model_head", False),
        ({"adapter_model.bin": {}} | D3, "nothing would read adapter_model", False),
    ],
)
def test_a_family_that_does_not_run_is_refused_by_name(contents, files, family, overridable):
    checkpoint = contents(files)
    with pytest.raises(StartupError, match=family) as caught:
        detect(checkpoint, overridden=False)
    assert ("--target-format" in str(caught.value)) == overridable
    if overridable:
        assert detect(checkpoint, overridden=True) in (None, "d3")
    else:
        with pytest.raises(StartupError, match=family):
            detect(checkpoint, overridden=True)


def test_a_local_copy_of_reax_is_known_like_the_hubs(contents, tmp_path):
    (tmp_path / "REAX-1.3").mkdir()
    assert is_reax_part_g(contents({}, "REAX-1.3/part-g")) and not is_reax_part_g(contents({}, "part-g"))


def test_a_reranker_is_known_by_its_name(contents):
    assert detect(contents(saved_by("Qwen3ForCausalLM"), "Qwen3-Reranker-0.6B"), overridden=False) == "qwen3-reranker"


@pytest.mark.parametrize(
    ("files", "format"),
    [
        ({"decision_template.jinja": {}}, "template"),
        ({"decision.json": {}, "joint_config.json": {"version": 4}}, "pplx"),
        ({"joint_head_config.json": {}, "joint_head.safetensors": {}, "decision.json": {}}, "clef"),
        ({"head.pt": {}, "adapter_config.json": {}}, "kev"),
        ({"config.json": {"modeling_overrides": {"readout": "slot_lm"}}}, "slot"),
        (D3 | {"decision_config.json": {"format_version": 1}}, "pplx"),
        (saved_by("LlamaForSequenceClassification") | {"temperatures.json": {}}, "classifier"),
        ({"decision.json": {}} | D3, "d3"),
        (D3 | saved_by("Qwen3_5ForDecision"), "d3"),
        (D3 | {"decision_config.json": {"format_id": "any"}}, "d3"),
        (saved_by("Gemma4ForConditionalGeneration") | {"temperatures.json": {}}, "knowline"),
        (
            saved_by("GPT2LMHeadModel") | dict.fromkeys(["pytorch_model-1-of-2.bin", "._model.safetensors"]),
            None,
        ),
        (dict.fromkeys(["optimizer.pt", "scheduler.pt", "rng_state_0.pth", "training_args.bin"]), None),
    ],
)
def test_a_family_that_runs_gives_its_format(contents, files, format):
    assert detect(contents(files), overridden=False) == format


def compressed(format="float-quantized", **weights):
    group = {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8, "strategy": "channel"} | weights}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (compressed("int-quantized", type="int", symmetric=False), "to asymmetric int8"),
        (compressed("pack-quantized", type="int", num_bits=3), "to int3 as pack-quantized"),
        (compressed("marlin-24", type="int", num_bits=4), "to int4 as marlin-24"),
        (compressed("pack-quantized", type="int", strategy="group", actorder="group"), "in activation order"),
        ({"quant_algo": "FP8", "smoothed": True}, "sets smoothed"),
        (compressed("mxfp8-quantized"), "as mxfp8-quantized"),
        (compressed(strategy="tensor_group"), "the strategy tensor_group"),
        (compressed(strategy="block", block_structure=[0, 128]), "block size"),
        (compressed(strategy="block"), "malformed"),
        (compressed(shuffled=True), "sets shuffled"),
        (compressed() | {"transform_config": {"config_groups": {"R1": {}}}}, "sets transform_config"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "stored as sparse-24-bitmask"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt e5m2"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "expert_dtype fp4"),
        ({"quant_method": "fp8", "hadamard": 128}, "sets hadamard"),
        ({"quant_method": "gptq", "bits": 4, "smoothed": True}, "sets smoothed"),
        ({"bits": 4, "group_size": 64}, "a method that config.json does not name"),
        ("fp8", "malformed"),
    ],
)
def test_a_quantization_key_that_is_not_read_is_refused_by_name(contents, config, cause):
    with pytest.raises(StartupError, match=cause):
        quantization_of(contents({"config.json": {"text_config": {"quantization_config": config}}}))


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (
            GPTQConfig(4, desc_act=True, dataset="c4", model_seqlen=2048),
            Quantization("gptq", "int4", ordered=True, offset_zeros=True),
        ),
        (AwqConfig(4, 64), Quantization("awq", "int4", group=64)),
        (Mxfp4Config(["lm_head"]), Quantization("mxfp4")),
        (
            FineGrainedFP8Config(weight_block_size=(64, 32)),
            Quantization("fp8", blocks=((64, 32), (None, None), (1, None))),
        ),
    ],
)
def test_every_key_that_transformers_writes_is_known(contents, config, expected):
    assert quantization_of(contents({"config.json": {"quantization_config": config.to_dict()}})) == expected
