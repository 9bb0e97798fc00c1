"""Rerankers and classifiers that sentence-transformers saved, against that library."""

import pytest
import sentences
import tiny
import torch
from harness import Worker
from sentence_transformers import CrossEncoder
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer.modules import Dense, LayerNorm, Pooling
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

QUERY = "When do the seed trays that I ordered on Monday, with the labels and the compost, reach my allotment?"
DOCUMENTS = ["Trays ship on Friday.", "Café 日本語 🙂", "Compost is heavy, so it goes by road. " * 12, " late\n", "No."]
RERANK = {"_kind": "rerank", "query": QUERY, "documents": DOCUMENTS}
PAIRS = [(QUERY, document) for document in DOCUMENTS]
# It shows no user's turn.
PAIR_ONLY = (
    "{% macro said(role) %}{{ messages | selectattr('role', 'eq', role) | map(attribute='content') | first }}"
    "{% endmacro %}<|im_start|>user\nTask: {{ said('system') or 'Match them' }}\nAsked: {{ said('query') }}\n"
    "Found: {{ said('document') }}<|im_end|>\n{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
ANY_ROLE = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>\n{% endfor %}"


def by_logits(folder, template, false_token=20, **options):
    options |= {"processing_kwargs": {"chat_template": {"add_generation_prompt": True}}}
    first = sentences.transformer(
        folder, "qwen3", AutoModelForCausalLM, template, transformer_task="text-generation", **options
    )
    return [first, LogitScore(33, false_token)]


def by_head(folder, model_type, template=None, labels=1):
    options = dict(config={"num_labels": labels}, transformer_task="sequence-classification")
    return [sentences.transformer(folder, model_type, AutoModelForSequenceClassification, template, **options)]


def by_layers(folder):
    layers = Dense(32, 32, False, torch.nn.GELU()), LayerNorm(32), Dense(32, 1, True, None, module_output_name="scores")
    return [sentences.transformer(folder, "modernbert"), Pooling(32, "cls"), *map(tiny.randomise, layers)]


MODULES = {
    "logits of yes and no": lambda folder: by_logits(folder, PAIR_ONLY),
    "the logit of yes": lambda folder: by_logits(folder, ANY_ROLE, None),
    "a decoder's head, with a template": lambda folder: by_head(folder, "llama", ANY_ROLE),
    "layers after a pooling": by_layers,
}


@pytest.mark.parametrize("kind", MODULES)
def test_a_reranker_equals_the_library_cold_cached_and_beside_other_requests(tmp_path, kind):
    model = CrossEncoder(modules=MODULES[kind](tmp_path), prompts={"task": "Be fair. "}, default_prompt_name="task")
    folder, oracle = sentences.saved(model, tmp_path)
    with Worker(folder) as worker:
        replies = [worker.score(RERANK) for _ in range(3)]
        beside, instructed = worker.together([RERANK, RERANK | {"instruction": "Find the date. "}])
        pair = worker.score({"_kind": "classify", "input": {"text": QUERY, "text_pair": DOCUMENTS[0]}})
        shares = worker.ready.k.backend == "duoscore"
    for reply, prompt in [*((each, None) for each in (*replies, beside)), (instructed, "Find the date. ")]:
        ranks = sorted(reply["Duo"]["results"], key=lambda rank: rank["index"])
        expected = torch.tensor(oracle.predict(PAIRS, prompt=prompt, activation_fn=torch.nn.Identity()))
        assert [rank["logit"] for rank in ranks] == pytest.approx(expected.tolist(), abs=1e-4)
        assert [rank["relevance_score"] for rank in ranks] == pytest.approx(expected.sigmoid().tolist(), abs=1e-4)
        assert "warnings" not in reply
    assert pair["K"]["results"][0]["probs"] == pytest.approx([oracle.predict(PAIRS[0])], abs=1e-4)
    assert shares == (kind != "layers after a pooling")
    assert bool(replies[-1]["optimization"]["k_route"]["cached_tokens"]) == shares


def test_a_saved_sigmoid_and_length_are_used(tmp_path):
    model = CrossEncoder(modules=by_head(tmp_path, "bert", labels=3), activation_fn=torch.nn.Sigmoid())
    model.max_seq_length = 48
    folder, oracle = sentences.saved(model, tmp_path)
    pairs = [*PAIRS, (DOCUMENTS[2], "No."), (DOCUMENTS[2], DOCUMENTS[2] * 2), (DOCUMENTS[2] * 2, DOCUMENTS[2])]
    request = {"_kind": "classify", "input": [{"text": text, "text_pair": other} for text, other in pairs]}
    with Worker(folder) as worker:
        assert worker.ask(request)["error"].startswith("input.2: it has")
        results = worker.score(request, truncate_prompt_tokens=-1)["K"]["results"]
    assert torch.tensor([each["probs"] for each in results]).numpy() == pytest.approx(oracle.predict(pairs), abs=1e-4)
    assert [number for number, each in enumerate(results) if each.get("truncated")] == [2, 5, 6, 7]


def test_the_real_ms_marco_gives_its_logit_and_finds_an_answer_at_the_end_of_a_long_document():
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "What is the capital of France?"
    filler = "\n\n".join(f"Bed {n} of the allotment was dug over in March. Beans will go in later." for n in range(150))
    documents = [
        "Paris is the capital of France.",
        "Rome is old.",
        filler,
        f"{filler}\n\nParis is the capital of France.",
    ]
    request = {"_kind": "rerank", "query": query, "documents": documents}
    with Worker(name) as worker:
        reply, cut = worker.score(request), worker.score(request, max_tokens_per_doc=4096)
    ranks, oracle = {rank["index"]: rank for rank in reply["Duo"]["results"]}, CrossEncoder(name, device="cpu")
    assert list(ranks)[:2] == [0, 3] and "span" not in ranks[0] and "best chunk" in reply["warnings"][0]
    start, end = ranks[3]["span"].values()
    assert end == len(documents[3]) and ranks[3]["logit"] > ranks[2]["logit"] + 5
    expected = oracle.predict([(query, documents[0]), (query, documents[3][start:])])
    assert [ranks[0]["logit"], ranks[3]["logit"]] == pytest.approx(expected.tolist(), abs=1e-4)
    lost = next(rank for rank in cut["Duo"]["results"] if rank["index"] == 3)
    assert lost["logit"] == pytest.approx(oracle.predict((query, documents[3])), abs=1e-4)
    assert lost["span"]["start"] == 0 and "cut off" in cut["warnings"][0]
