"""Each setting of sentence-transformers that duoscore does not run is refused by name, without the weights."""

import json
import shutil

import pytest
import sentences
from duoscore.protocol.checkpoints.parts import Parts
from duoscore.protocol.errors import StartupError
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling

MODEL, TRANSFORMER = "config_sentence_transformers.json", "sentence_bert_config.json"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("modules")
    modules = [sentences.transformer(folder, "bert"), Pooling(32), Dense(32, 8), Normalize()]
    SentenceTransformer(modules=modules).save(str(folder / "saved"), create_model_card=False)
    (folder / "saved" / "model.safetensors").unlink()
    return folder / "saved"


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "model")


def refusal(folder):
    with pytest.raises(StartupError) as caught:
        Parts.of(str(folder)).format(None)
    return str(caught.value)


@pytest.mark.parametrize(
    ("file", "setting", "value"),
    [
        (MODEL, "model_type", "SparseEncoder"),
        (MODEL, "activation_fn", "torch.nn.modules.activation.Tanh"),
        (MODEL, "a_future_setting", 1),
        (TRANSFORMER, "query_length", 32),
        (TRANSFORMER, "transformer_task", "fill-mask"),
        (TRANSFORMER, "processing_kwargs", {"text": {"max_length": 8}}),
        (TRANSFORMER, "modality_config", {"text": {"method": "forward", "method_output_name": "pooler_output"}}),
        (TRANSFORMER, "config_args", {"num_hidden_layers": 1}),
        ("1_Pooling/config.json", "pooling_mode", "median"),
        ("2_Dense/config.json", "activation_function", "my_code.Tanh"),
        ("2_Dense/config.json", "module_input_name", "token_embeddings"),
        ("2_Dense/config.json", "use_residual", True),
        ("tokenizer_config.json", "truncation_side", "left"),
    ],
)
def test_a_setting_that_is_not_used_is_refused(folder, file, setting, value):
    assert Parts.of(str(folder)).format(None) == "embedding"
    sentences.edit(folder / file, **{setting: value})
    assert f"{file} sets {setting}" in refusal(folder)


@pytest.mark.parametrize("type", ["sentence_transformers.models.LSTM", "my_code.Dense"])
def test_another_module_is_refused_unless_a_format_is_named(folder, type):
    modules = json.loads((folder / "modules.json").read_text())
    modules[2]["type"] = type
    (folder / "modules.json").write_text(json.dumps(modules))
    assert type in refusal(folder)
    assert Parts.of(str(folder)).format("cloze") == "cloze"


def test_a_stack_that_gives_no_score_and_pickled_layers_are_refused(folder):
    sentences.edit(folder / MODEL, model_type="CrossEncoder")
    assert "a CrossEncoder of Transformer, Pooling, Dense, Normalize" in refusal(folder)
    (folder / "2_Dense/model.safetensors").rename(folder / "2_Dense/pytorch_model.bin")
    assert "only safetensors" in refusal(folder)
