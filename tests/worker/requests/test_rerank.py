"""`classify` and `rerank`, against transformers."""

import pytest
import templates
import tiny
import torch
from duoscore.protocol.checkpoints.folder import locate
from duoscore.worker.models.padded import PADDABLE
from harness import REQUEST, Oracle, Worker
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

QUERY = "When do the seed trays that I ordered on Monday, with the labels and the compost, reach my allotment?"
DOCUMENTS = ["Trays ship on Friday.", "Café 日本語 🙂", "Compost is heavy, so it goes by road. " * 12, " late\n", "No."]
RERANK = {"_kind": "rerank", "query": QUERY, "documents": DOCUMENTS}
ENCODER = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=2)
TOKENIZERS = {"bert": "cross-encoder/ms-marco-MiniLM-L6-v2", "roberta": "FacebookAI/roberta-base"}
TOKENIZERS["bart"] = TOKENIZERS["roberta"]
TYPED = ["input_ids", "token_type_ids", "attention_mask"]
BART_SIZES = dict(layers=1, attention_heads=2, ffn_dim=48)
SPECIAL = dict(pad_token_id=0, bos_token_id=1, eos_token_id=2, cls_token_id=1, sep_token_id=2)
BART = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in BART_SIZES.items()}
CLASSIFIERS = {
    "llama": tiny.BASE | dict(pad_token_id=2),
    "qwen3_5_text": tiny.QWEN3_5,
    "gpt2": tiny.STOCK["gpt2"][1],
    "bert": ENCODER | dict(max_position_embeddings=256),
    "roberta": ENCODER | dict(max_position_embeddings=258),
    "bart": dict(d_model=32, vocab_size=50265) | BART,
    "modernbert": ENCODER | SPECIAL | dict(vocab_size=49152),
}


def classifier(folder, model_type, chat=False, **options):
    config = AutoConfig.for_model(model_type, **CLASSIFIERS[model_type] | options)
    model = tiny.randomise(AutoModelForSequenceClassification.from_config(config)).eval()
    model.save_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(locate(TOKENIZERS.get(model_type, tiny.SMOL), weights=False))
    if model_type == "llama":  # As some published ones do, although their model takes none.
        tokenizer = AutoTokenizer.from_pretrained(tokenizer.name_or_path, model_input_names=TYPED)
    tokenizer.chat_template = tokenizer.chat_template if chat else None
    tokenizer.save_pretrained(folder)

    @torch.no_grad()
    def logits(*texts, **options):
        texts = [
            tokenizer.apply_chat_template(text, tokenize=False) if isinstance(text, list) else text for text in texts
        ]
        return model(**tokenizer(*texts, return_tensors="pt", **options)).logits[0]

    return logits


def scores(ranking):
    values = [each["relevance_score"] for each in ranking["results"]]
    assert values == sorted(values, reverse=True)
    return {each["index"]: each["relevance_score"] for each in ranking["results"]}


@pytest.mark.parametrize(
    ("model_type", "problem"),
    [*((name, None) for name in CLASSIFIERS), ("bert", "multi_label_classification"), ("bert", "regression")],
)
def test_a_classifier_equals_transformers(tmp_path, model_type, problem):
    labels = dict(enumerate(["low", "middle", "high"]))
    logits = classifier(tmp_path, model_type, id2label=labels, problem_type=problem)
    pair = {"text": QUERY, "text_pair": DOCUMENTS[0]}
    with Worker(str(tmp_path)) as worker:
        assert worker.ready.k.labels == list(labels.values())
        assert (worker.ready.k.backend == "duoscore") == (model_type in ("llama", "qwen3_5_text"))
        one, several = worker.together([{"_kind": "classify", "input": each} for each in (pair, DOCUMENTS)])
        for request in (RERANK, REQUEST, {"_kind": "generate", "prompt": "a"}, {"_kind": "classify", "messages": []}):
            assert worker.ask(request)["code"] == "invalid_request"
        refusal = worker.ask({"_kind": "classify", "input": ["a", "b " * 9000]})
        assert refusal["code"] == "too_large" and refusal["error"].startswith("input.1:")
    inputs = [pair.values(), *zip(DOCUMENTS)]
    for texts, result in zip(inputs, one["K"]["results"] + several["K"]["results"], strict=True):
        expected = logits(*texts)
        probs = {None: expected.softmax(0), "regression": expected}.get(problem, expected.sigmoid())
        assert result["logits"] == pytest.approx(expected.tolist(), abs=1e-4)
        assert result["probs"] == pytest.approx(probs.tolist(), abs=1e-4)
        assert result["label"] == labels[expected.argmax().item()]


@pytest.mark.parametrize("model_type", ["bert", "roberta", "llama"])
def test_a_cross_encoder_equals_transformers_and_says_when_it_cuts_a_document(tmp_path, model_type):
    logits = classifier(tmp_path, model_type, num_labels=1)
    expected = {index: logits(QUERY, document).sigmoid().item() for index, document in enumerate(DOCUMENTS)}
    long = "Compost is heavy, so it goes by road. " * 200
    with Worker(str(tmp_path), max_tokens=256 if model_type == "llama" else None) as worker:
        assert scores(worker.score(RERANK)["Duo"]) == pytest.approx(expected, abs=1e-4)
        assert list(scores(worker.score(RERANK, top_n=2)["K"])) == sorted(expected, key=expected.get)[:-3:-1]
        assert "instruction" in worker.score(RERANK, instruction="Be strict")["warnings"][0]
        chunked = worker.score(RERANK, documents=["a", long])
        crowded = worker.ask(RERANK, query="a" + " " * 10**6, documents=[long * 5]) if model_type == "bert" else None
        first = worker.score(RERANK, documents=[long], max_chunks_per_doc=1)
        assert first["K"]["results"][0]["span"]["start"] == 0 and 200 < first["K"]["usage"]["input_tokens"] <= 256
        usage = worker.score(RERANK)["K"]["usage"]["input_tokens"]
        assert worker.ask(RERANK, query=long, max_tokens_per_doc=5)["error"].startswith("query:")
        cut = scores(worker.score(RERANK, documents=[long * 300], max_tokens_per_doc=4096)["K"])
    spans = {rank["index"]: rank.get("span") for rank in chunked["Duo"]["results"]}
    best = logits(QUERY, long[spans[1]["start"] : spans[1]["end"]]).sigmoid().item()
    assert spans[0] is None and scores(chunked["K"])[1] == pytest.approx(best, abs=1e-4)
    assert "best chunk" in chunked["warnings"][0]
    assert crowded is None or crowded["error"].startswith("documents: the prompts would hold over")
    whole = sum(map(len, AutoTokenizer.from_pretrained(tmp_path)([QUERY] * len(DOCUMENTS), DOCUMENTS).input_ids))
    assert usage < whole - 4 * 20 if model_type == "llama" else usage == whole
    assert cut[0] == pytest.approx(
        logits(QUERY, long, truncation="only_second", max_length=256).sigmoid().item(), abs=1e-4
    )


@pytest.mark.parametrize("model_type", [*(name for name in PADDABLE if name != "bart"), "convbert", "fnet"])
def test_a_longer_neighbour_does_not_change_a_classifiers_logits(tmp_path, model_type):
    sizes = ENCODER | SPECIAL | dict(vocab_size=1024, embedding_size=32, hidden_dim=48)
    sizes |= dict(num_key_value_heads=1, use_bidirectional_attention=True) if model_type == "gemma3_text" else {}
    model = tiny.randomise(AutoModelForSequenceClassification.from_config(AutoConfig.for_model(model_type, **sizes)))
    model.save_pretrained(tmp_path)
    tiny.save_word_tokenizer(tmp_path, ["pad", "end", "a", "fine", "film", "dull"])
    with Worker(str(tmp_path)) as worker:
        first, *_ = worker.score({"_kind": "classify", "input": ["a fine film", "dull " * 30]})["K"]["results"]
    assert first["logits"] == pytest.approx(model.eval()(torch.tensor([[3, 4, 5]])).logits[0].tolist(), abs=1e-4)


def test_rewards_too_large_for_a_sigmoid_are_still_ranked(tmp_path):
    logits = classifier(tmp_path, "llama", num_labels=1)
    tensors = load_file(tmp_path / "model.safetensors")
    save_file(tensors | {"score.weight": 1e5 * tensors["score.weight"]}, tmp_path / "model.safetensors")
    with Worker(str(tmp_path)) as worker:
        order = list(scores(worker.score(RERANK)["Duo"]))
    assert order == sorted(range(len(DOCUMENTS)), key=lambda index: -logits(QUERY, DOCUMENTS[index]))


def test_a_reward_model_computes_a_prompt_once_for_all_its_answers(tmp_path):
    logits = classifier(tmp_path, "llama", chat=True, num_labels=1)
    chats = [[{"role": "user", "content": QUERY * 10}, {"role": "assistant", "content": text}] for text in DOCUMENTS]
    with Worker(str(tmp_path)) as worker:
        reply = worker.score({"_kind": "classify", "messages": chats})
        alone = worker.score({"_kind": "classify", "messages": chats[0]})
        ranked = worker.score(RERANK, query=QUERY * 10)
        rendered = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(chats[0], tokenize=False)
        refusal = worker.ask({"_kind": "classify", "input": [f"Quoted: {rendered}", rendered]})
    assert refusal["field"] == "input.1" and "`messages`" in refusal["error"]
    expected = [logits(chat).item() for chat in chats]
    rewards = [result["logits"][0] for result in reply["K"]["results"] + alone["K"]["results"]]
    assert rewards == pytest.approx([*expected, expected[0]], abs=1e-4)
    assert scores(ranked["K"]) == pytest.approx(dict(enumerate(torch.tensor(expected).sigmoid().tolist())), abs=1e-4)
    assert reply["optimization"]["k_route"]["computed_tokens"] < reply["K"]["usage"]["input_tokens"] / 3


def test_rerank_warns_when_a_reward_models_template_rewrites_a_document(tmp_path):
    classifier(tmp_path, "llama", num_labels=1)
    source = "{% for turn in messages %}{{ turn.content | replace('Friday', '') }}<|im_end|>{% endfor %}"
    (tmp_path / "chat_template.jinja").write_text(source)
    with Worker(str(tmp_path)) as worker:
        (warning,) = worker.score(RERANK)["warnings"]
        assert "warnings" not in worker.score(RERANK, documents=DOCUMENTS[1:])
    assert warning.startswith("K: the model's chat template rewrote")


def test_a_decoder_is_read_at_its_last_token_that_is_not_padding(tmp_path):
    classifier(tmp_path, "llama", num_labels=1)
    (tmp_path / "chat_template.jinja").write_text("{% for turn in messages %}{{ turn.content }}<|im_end|>{% endfor %}")
    ids = AutoTokenizer.from_pretrained(tmp_path)("Good.<|im_end|>", return_tensors="pt")
    with Worker(str(tmp_path)) as worker:
        (result,) = worker.score({"_kind": "classify", "messages": [{"role": "user", "content": "Good."}]})["K"][
            "results"
        ]
    expected = AutoModelForSequenceClassification.from_pretrained(tmp_path)(**ids).logits[0]
    assert result["logits"] == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.fixture(scope="module")
def reranker(checkpoints, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reranker") / "Qwen3-Reranker-tiny"
    return templates.with_template(checkpoints("qwen3"), folder, templates.LIKE_QWEN3_5)


@pytest.mark.parametrize("instruction", [None, "Find the delivery date"])
def test_qwen3_reranker_equals_transformers_and_computes_the_query_once(reranker, instruction):
    oracle = Oracle(reranker)
    encode, task = (
        oracle.tokenizer.encode,
        instruction or "Given a web search query, retrieve relevant passages that answer the query",
    )
    before = encode(
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
        'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    )
    after = encode("<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n")
    prompts = [
        before + encode(f"<Instruct>: {task}\n<Query>: {QUERY}\n<Document>: {text}") + after for text in DOCUMENTS
    ]
    expected = [oracle.logits(ids)[0, encode("yes") + encode("no")].softmax(0)[0].item() for ids in prompts]
    with Worker(reranker) as worker:
        reply = worker.score(RERANK, instruction=instruction)
        assert worker.ask(REQUEST)["code"] == "invalid_request"
    assert scores(reply["K"]) == pytest.approx(dict(enumerate(expected)), abs=1e-4)
    assert reply["optimization"]["k_route"]["computed_tokens"] < sum(map(len, prompts)) - 4 * len(before)


@pytest.mark.parametrize("format", ["chat", "cloze"])
def test_any_other_model_reranks_by_a_noul_and_duo_is_the_mean(checkpoints, reranker, format):
    question = {"q": {"type": "noul", "instructions": "Is the document relevant to the query?"}}
    states = [f"Query: {QUERY}\n\nDocument: {document}" for document in DOCUMENTS]
    with Worker(checkpoints("qwen3_5"), reranker, target_format=format, max_tokens=512) as worker:
        reply = worker.score(RERANK)
        asked = worker.together([{"_kind": "single_k", "state": state, "questions": question} for state in states])
        assert worker.ask({"_kind": "classify", "input": "a"})["code"] == "invalid_request"
        assert "best chunk" in worker.score(RERANK, documents=["a", "b", "c " * 500])["warnings"][0]
        worker.score(RERANK, documents=["é🙂 " * 500], max_tokens_per_doc=4096)
    k, u = scores(reply["K"]), scores(reply["U"])
    assert k == pytest.approx({index: each["K"]["answers"]["q"]["noul"] for index, each in enumerate(asked)}, abs=1e-4)
    assert scores(reply["Duo"]) == pytest.approx({index: (k[index] + u[index]) / 2 for index in k})


def test_a_drafter_ranks_all_and_the_target_reranks_its_best(reranker, tmp_path):
    classifier(tmp_path, "bert", num_labels=1)
    with Worker(reranker, drafter=str(tmp_path)) as worker:
        every, three = worker.score(RERANK), worker.score(RERANK, shortlist=3)
    drafted, target = list(scores(three["U"])), scores(every["K"])
    assert len(target) == len(drafted) == 5 and three["escalated"] == sorted(drafted[:3])
    assert scores(three["K"]) == pytest.approx({index: target[index] for index in drafted[:3]}, abs=1e-4)
    assert list(scores(three["Duo"])) == [*scores(three["K"]), *drafted[3:]]
