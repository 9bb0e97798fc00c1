import hashlib
import shutil

import pytest
from duoscore.protocol import provenance
from duoscore.protocol.calibration import Calibration
from duoscore.protocol.checkpoints import digests
from duoscore.protocol.errors import StartupError
from duoscore.protocol.provenance import Provenance
from duoscore.protocol.replies import ModelInfo
from duoscore.protocol.settings import Settings

WORKER = ModelInfo.model_construct(format="chat", scheme="fp32", depends_on="question")


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    (folder / "model.safetensors").write_bytes(bytes(10**6))
    for name in ("config.json", "tokenizer.json"):
        (folder / name).write_text("{}")
    return folder


def loaded(folder, **settings):
    return Provenance.of(Settings(target=folder, **settings)).confirmed(WORKER, None)


def fitted_on(run, **more):
    return Calibration.model_validate({"K": run.K.model_dump() | {"temperatures": {}} | more})


def test_a_model_is_known_by_its_files_and_not_by_its_place(folder, tmp_path):
    before = loaded(folder)
    (folder / "calibration.json").write_text("{}")
    moved = loaded(shutil.copytree(folder, tmp_path / "moved"))
    assert moved.digest == before.digest and not before.differences(moved)
    fitted_on(before).check_models(moved.K, None)


@pytest.mark.parametrize(
    ("file", "part"),
    [("config.json", "configuration"), ("chat_template.jinja", "tokenizer"), ("1_Dense/model.safetensors", "weights")],
)
def test_each_file_that_an_answer_depends_on_is_covered(folder, file, part):
    before = loaded(folder)
    (folder / file).parent.mkdir(exist_ok=True)
    (folder / file).write_text("{ }")
    now = loaded(folder)
    assert list(before.differences(now)) == [f"K's {part}"] and before.digest != now.digest
    with pytest.raises(StartupError, match=part):
        fitted_on(before).check_models(now.K, None)


def test_one_changed_byte_between_the_samples_is_noticed(folder, monkeypatch):
    monkeypatch.setattr(digests, "_SAMPLES", 2)
    before = loaded(folder)
    (folder / "model.safetensors").write_bytes(bytes(10**6 - 1) + b"\1")
    now = loaded(folder)
    assert now.K.fingerprint == before.K.fingerprint
    with pytest.raises(StartupError, match=r"the weights of .* have changed"):
        fitted_on(before).check_models(now.K, None)


def test_a_record_with_only_a_fingerprint_is_compared_by_that(folder):
    old = fitted_on(loaded(folder), files=None, settings=None)
    old.check_models(loaded(folder, sparse_stride=16).K, None)
    (folder / "model.safetensors").write_bytes(b"retrained")
    with pytest.raises(StartupError, match=r"the weights of .* have changed"):
        old.check_models(loaded(folder).K, None)
    (folder / "lost.safetensors").symlink_to("absent")
    with pytest.raises(StartupError, match=r"lost"):
        loaded(folder)


@pytest.mark.parametrize(
    "setting", [{"d3_attention": "causal"}, {"d3_layout": "plain"}, {"sparse_threshold": 0.5}, {"sparse_stride": 16}]
)
def test_a_calibration_refuses_other_settings_than_those_of_its_fit(folder, setting):
    with pytest.raises(StartupError, match=f"with another --{next(iter(setting)).replace('_', '-')} .none, now"):
        fitted_on(loaded(folder)).check_models(loaded(folder, **setting).K, None)


def test_the_stock_backend_has_answers_of_its_own_and_the_same_calibration(folder):
    ours, stock = loaded(folder), loaded(folder, backend="stock")
    fitted_on(ours).check_models(stock.K, None)
    assert ours.K.digest != stock.K.digest


def test_a_workers_choice_is_taken_only_from_a_run_that_left_it_the_same_choice(folder, monkeypatch):
    left_open, named = loaded(folder), loaded(folder, scheme="fp32")
    assert Provenance.of(Settings(target=folder)).confirmed_by([named, left_open]) == left_open
    assert Provenance.of(Settings(target=folder, scheme="fp32")).confirmed_by([left_open]).digest == left_open.digest
    assert Provenance.of(Settings(target=folder)).confirmed_by([named]) is None
    assert Provenance.of(Settings(target=folder, scheme="bf16")).confirmed_by([left_open, named]) is None
    monkeypatch.setitem(provenance.PROMPT_VERSIONS, "chat", 9)
    assert Provenance.of(Settings(target=folder)).confirmed_by([left_open]) is None


def test_a_large_file_is_hashed_once_for_each_of_its_versions(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(digests, "_REMEMBERED_BYTES", 1)
    monkeypatch.setattr(digests, "_SETTLED_S", 0)
    hashed, file_digest, files = [], hashlib.file_digest, [folder / "model.safetensors"]
    monkeypatch.setattr(hashlib, "file_digest", lambda *given: hashed.append(1) or file_digest(*given))
    assert (first := digests.digest_of(files)) == digests.digest_of(files) and len(hashed) == 1
    files[0].write_bytes(b"retrained")
    assert digests.digest_of(files) != first


def test_the_environment_names_models_only_when_no_option_does(monkeypatch):
    monkeypatch.setenv("REAX_PART_G", "g")
    monkeypatch.setenv("REAX_PART_Q", "q")
    assert [model.name for model in Settings().models()] == ["g", "q"]
    assert [model.name for model in Settings(target="k").models()] == ["k"]
    with pytest.raises(StartupError, match="--scorer needs --target"):
        Settings.of(scorer="u")
