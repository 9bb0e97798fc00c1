"""Marks and readouts on a GPU, eager and replayed, against the same checkpoints in fp32 on the CPU."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from duoscore.protocol.presets import EXACT
from duoscore.protocol.replies import Embeddings
from duoscore.worker.models.joint import JointHead, JointSizes
from harness import QUESTIONS, Worker, shares
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

pytestmark = pytest.mark.gpu
GPU = dict(device="cuda", scheme="bf16", graph_tokens=2048, batch_tokens=2048)
REQUESTS = [{"state": f"{n} trays came late " * (1 + 20 * n), "questions": QUESTIONS} for n in range(5)]
ALL_QUESTIONS = "{{ state }}{% for question in questions %} {{ question.instructions }} Answer:<|mark|>{% endfor %}"


def add_kev(folder):
    head = tiny.randomise(torch.nn.ModuleDict({name: torch.nn.Linear(192, 32) for name in "qk"}))
    torch.save({"weights": "full", "head_dim": 32, "head": head.state_dict()}, folder / "head.pt")


def add_clef(folder):
    sizes = JointSizes(hidden_size=192, width=64, heads=2, feedforward=96)
    save_file(tiny.randomise(JointHead(sizes)).state_dict(), folder / "joint_head.safetensors")
    (folder / "joint_head_config.json").write_text(json.dumps(sizes.model_dump()))


def add_template(folder):
    (folder / "decision_template.jinja").write_text(ALL_QUESTIONS)


@pytest.mark.parametrize("add", [add_kev, add_clef, add_template])
def test_marks_are_read_cold_cached_and_in_batches(checkpoints, tmp_path, add):
    add(folder := Path(shutil.copytree(checkpoints("qwen3_5"), tmp_path / "model")))
    with Worker(folder) as worker:
        expected = [shares(worker.score(request)["K"]) for request in REQUESTS]
    with Worker(folder, **GPU) as worker:
        for opt in ("best", sorted(EXACT - {"graph"})):
            requests = [request | {"_opt": opt, "_cache_salt": str(opt)} for request in REQUESTS]
            for replies in ([*map(worker.score, requests)], worker.together(requests), [*map(worker.score, requests)]):
                for reply, own in zip(replies, expected, strict=True):
                    assert shares(reply["K"]) == pytest.approx(own, abs=0.03)
            route = replies[-1]["optimization"]["k_route"]
            assert route["graph"] == (opt == "best") and route["cached_tokens"] > 300


@pytest.mark.parametrize("model_type", ["qwen3", "bert"])
def test_a_classifier_reranks_on_both_backends(tmp_path, model_type):
    config = AutoConfig.for_model(model_type, **tiny.BASE, num_labels=1)
    tiny.save(AutoModelForSequenceClassification.from_config(config), tmp_path)
    request = {"_kind": "rerank", "query": "Which trays were late?", "documents": [each["state"] for each in REQUESTS]}
    scores = []
    for options in ({}, GPU):
        with Worker(tmp_path, **options) as worker:
            scores.append({each["index"]: each["relevance_score"] for each in worker.score(request)["K"]["results"]})
    assert scores[1] == pytest.approx(scores[0], abs=0.03)


@pytest.mark.parametrize(("model_type", "mode"), [("qwen3", "lasttoken"), ("bert", "mean")])
def test_both_backends_embed(tmp_path, model_type, mode):
    tiny.save(AutoModel.from_config(AutoConfig.for_model(model_type, **tiny.BASE)), tmp_path)
    folders = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [{"type": f"sentence_transformers.models.{name}", "path": path} for name, path in folders.items()]
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps({"embedding_dimension": 192, "pooling_mode": mode}))
    request, vectors = {"_kind": "embed", "input": [each["state"] for each in REQUESTS]}, []
    for options in ({}, GPU):
        with Worker(tmp_path, **options) as worker:
            vectors.append(Embeddings.model_validate(worker.score(request)["K"]).vectors())
    assert vectors[1] == pytest.approx(vectors[0], abs=0.01)
