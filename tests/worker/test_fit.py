"""`duoscore fit`, tested against what was measured on an H100 and against a worker that really loads."""

import json
import shutil
from pathlib import Path

import pytest
from duoscore.protocol.settings import Settings
from duoscore.worker.fit import app
from duoscore.worker.sizing import MetaModel, SizingInput, longest_state
from harness import Worker
from typer.testing import CliRunner

MIB, GIB = 2**20, 2**30
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
BIG = "--target random:gemma-4-31b --target-format knowline --scorer random:qwen3.5-27b --scorer-format d3"
# By the state's tokens: a request's peak above the weights on an H100, from `duoscore bench --study memory`.
MEASURED_MIB = {
    "Gemma-4-31B": {1_000: 1_007, 4_000: 441, 16_000: 1_553, 32_000: 3_037, 128_000: 10_755},
    "Qwen3.5-27B": {1_000: 2, 4_000: 469, 16_000: 1_491, 32_000: 2_854, 128_000: 11_031},
    "Llama-3.1-8B": {1_000: 8, 16_000: 674, 128_000: 3_795},
}


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def fits(*arguments):
    done = command(*arguments, "--json")
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)


def check_peaks(predicted, model):
    measured = {str(state): size * MIB for state, size in MEASURED_MIB[model].items()}
    assert {state: predicted[state] for state in measured} == pytest.approx(measured, rel=0.05, abs=MIB)


def test_the_big_pair_is_within_5_percent_of_its_measured_weights_and_peaks():
    options = ["--tokenizer", TOKENIZER, "--scheme", "fp8", "--memory-limit", "76GiB"]
    (fit,) = fits(*BIG.split(), *options)
    assert sum(fit["weight_bytes"].values()) == pytest.approx(55.0 * GIB, rel=0.005)
    check_peaks(fit["peak_bytes"]["K"], "Gemma-4-31B")
    check_peaks(fit["peak_bytes"]["U"], "Qwen3.5-27B")
    assert fit["longest_state"]["76.0 GiB"]["tokens"] >= 128_000


def test_a_mixture_counts_every_expert_in_the_schemes_that_run_them(checkpoints):
    by_scheme = {fit["scheme"]: fit for fit in fits("--target", checkpoints("granitemoe"), "--state-tokens", 100)}
    assert list(by_scheme) == ["fp32", "bf16", "fp8", "fp8-64", "int8-block", "int4"]
    with Worker(checkpoints("granitemoe"), scheme="int8-block") as worker:
        assert by_scheme["int8-block"]["weight_bytes"]["K"] == worker.ready.k.parameter_bytes


def test_llama_is_within_5_percent_of_its_measured_peaks():
    model = ["--target", "random:llama-3.1-8b", "--target-format", "chat", "--tokenizer", TOKENIZER]
    (fit,) = fits(*model, "--scheme", "bf16", "--memory-limit", "24GiB")
    check_peaks(fit["peak_bytes"]["K"], "Llama-3.1-8B")


def test_the_longest_state_is_the_last_that_fits():
    settings = Settings(target="random:qwen3-0.6b", tokenizer=TOKENIZER)
    subject = SizingInput(settings.models()[0], settings, questions=2)
    sketch = MetaModel(subject, "bf16")
    fixed = sketch.weights + sketch.graph_pool
    tokens, is_context = longest_state([sketch], fixed + sketch.least(10_000), subject.context)
    assert 9_900 < tokens <= 10_000 and not is_context
    assert longest_state([sketch], fixed, subject.context) == (0, False)


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
def test_from_config_json_alone_each_scheme_has_the_size_that_a_worker_loads(checkpoints, tmp_path, name):
    shutil.copy(Path(checkpoints(name)) / "config.json", tmp_path)
    sizes = {fit["scheme"]: fit["weight_bytes"]["K"] for fit in fits("--target", tmp_path, "--state-tokens", 10)}
    assert sizes["fp32"] > sizes["bf16"] > sizes["int4"]
    with Worker(target=checkpoints(name), scheme="fp32") as worker:
        assert sizes["fp32"] == worker.ready.k.parameter_bytes


def test_what_cannot_be_predicted_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    for arguments, cause in [((), "stock backend"), (("--device", "cpu"), "on a GPU")]:
        done = command("--target", tmp_path, *arguments)
        assert done.exit_code == 2 and cause in done.stderr


def test_a_pooling_that_only_the_stock_backend_runs_gets_no_prediction(checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints("llama"), tmp_path / "model")
    paths = {"Transformer": "", "Pooling": "1_Pooling"}
    modules = [{"type": f"sentence_transformers.models.{name}", "path": path} for name, path in paths.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    for mode, status in (("lasttoken", 0), ("mean", 2)):
        (folder / "1_Pooling/config.json").write_text(json.dumps({"embedding_dimension": 192, "pooling_mode": mode}))
        done = command("--target", folder, "--scheme", "bf16", "--memory-limit", "1GiB")
        assert done.exit_code == status and ("stock backend" in done.stderr) == bool(status), done.output
