"""`embed`, against sentence-transformers."""

import json

import numpy as np
import pytest
import sentences
import tiny
from duoscore.protocol.replies import Embeddings
from harness import REQUEST, Worker
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Dropout, LayerNorm, Normalize, Pooling

TEXTS = ["Trays ship on Friday.", "Café 日本語 🙂", "Compost is heavy, so it goes by ROAD. " * 12, " late\n", "No."]
EMBED = {"_kind": "embed", "input": TEXTS}
PROMPTS = {"query": "Find this: ", "document": "A note: "}
CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>\n{% endfor %}"


def vectors(reply):
    return Embeddings.model_validate(reply["K"]).vectors()


def close(expected):
    return pytest.approx(expected, abs=1e-4)


def test_every_pooling_and_layer_equals_the_library_with_each_prompt(tmp_path):
    modes = Pooling.POOLING_MODES
    layers = [Dense(32 * len(modes), 24), Dropout(), LayerNorm(24), Normalize()]
    first = sentences.transformer(tmp_path, "bert", max_seq_length=64)
    modules = [first, Pooling(32, modes, include_prompt=False), *layers]
    model = SentenceTransformer(modules=modules, prompts=PROMPTS, default_prompt_name="document")
    for layer in layers:
        tiny.randomise(layer)
    folder, oracle = sentences.saved(model, tmp_path)
    with Worker(folder) as worker:
        assert (worker.ready.k.format, worker.ready.k.context) == ("embedding", 64)
        options = [{}, {"prompt_name": "query"}, {"prompt": "Sort it: "}, {"prompt": ""}]
        for own, reply in zip(options, worker.together([EMBED | own for own in options]), strict=True):
            assert vectors(reply) == close(oracle.encode(TEXTS, **own))
            assert [each.get("truncated") for each in reply["K"]["results"]] == [None, None, True, None, None]
            assert "cut off" in reply["warnings"][0]
        short = worker.score(EMBED, dimensions=8, encoding_format="base64")
        assert vectors(short) == close(oracle.encode(TEXTS, truncate_dim=8, normalize_embeddings=True))
        many = [f"Tray {number} {'is late ' * (number % 9)}" for number in range(600)] + ["", "late " * 10**5]
        assert vectors(worker.score(EMBED, input=many)) == close(oracle.encode(many))
        refused = {"dimensions": 25, "prompt_name": "passage", "prompt": "a " * 64, "input": [[1, 2]]}
        for field, value in refused.items():
            assert worker.ask(EMBED, **{field: value})["error"].startswith(field)
        for request in (REQUEST, {"_kind": "rerank", "query": "a", "documents": ["b"]}):
            assert "send it embed" in worker.ask(request)["error"]


@pytest.mark.parametrize(
    ("mode", "template", "backend"),
    [("lasttoken", None, "duoscore"), ("lasttoken", CHATML, "duoscore"), ("mean", None, "stock")],
)
def test_a_decoder_equals_the_library_cold_and_cached(tmp_path, mode, template, backend):
    first = sentences.transformer(tmp_path, "qwen3", template=template, max_seq_length=96, do_lower_case=not template)
    model = SentenceTransformer(modules=[first, Pooling(32, mode), Normalize()], prompts=PROMPTS, truncate_dim=20)
    folder, _ = sentences.saved(model, tmp_path)
    if not template:  # Only older versions save it.
        sentences.edit(tmp_path / "saved" / "sentence_bert_config.json", do_lower_case=True)
    expected = SentenceTransformer(folder, device="cpu").encode_query(TEXTS)
    with Worker(folder) as worker:
        assert worker.ready.k.backend == backend
        replies = [worker.score(EMBED, prompt_name="query") for _ in range(3)]
    for reply in replies:
        assert vectors(reply) == close(expected)
    assert bool(replies[-1]["optimization"]["k_route"]["cached_tokens"]) == (backend == "duoscore")


def test_the_real_minilm_equals_the_library():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    texts = [*TEXTS, "Seeds sprout in spring. " * 100]
    with Worker(name) as worker:
        reply = worker.score(EMBED, input=texts)
    oracle = SentenceTransformer(name, device="cpu")
    assert vectors(reply) == close(oracle.encode(texts))
    assert reply["K"]["usage"]["input_tokens"] == oracle.preprocess(texts)["attention_mask"].sum()
    assert len(json.dumps(reply)) < 10**5


def test_the_random_shape_gives_unit_vectors_and_a_language_model_none(checkpoints):
    with Worker("random:minilm-l6", tokenizer=sentences.BERT_TOKENIZER) as worker:
        embedded = vectors(worker.score(EMBED))
    assert embedded.shape == (5, 384) and np.linalg.norm(embedded, axis=1) == close([1] * 5)
    with Worker(checkpoints("llama")) as worker:
        assert "needs a sentence-transformers embedding model" in worker.ask(EMBED)["error"]
