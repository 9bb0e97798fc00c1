"""Rerank, classify and explain over HTTP and in Python. To the scripted worker a longer document is more relevant."""

import asyncio
import math

import cohere
import httpx
import pytest
from duoscore.coordinator import Client, InvalidRequest, TooLarge
from services import PATIENCE_S, Stage, line, request, serving

DOCUMENTS = ["four", "the longest", "a", "longer"]
ASKED = {"query": "Which?", "documents": DOCUMENTS}
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello there"}]


def cohere_client(served, version=cohere.ClientV2, key="local"):
    return version(key, base_url=served.url, httpx_client=httpx.Client(trust_env=False, timeout=PATIENCE_S))


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    """A service with a key, whose labels are `=short` and `long`."""
    stage = Stage(tmp_path_factory.mktemp("stage"))
    stage.set("classifier")
    more = ["--insecure", "--max-questions", 4]
    with serving(*stage.arguments, "--api-key", "local", *more, env=stage.environment) as served:
        served.stage, served.http.headers["authorization"] = stage, "Bearer local"
        yield served


def test_coheres_v2_client_gets_duos_best_documents(scripted):
    response = cohere_client(scripted).rerank(model="triage", **ASKED, top_n=2, max_tokens_per_doc=9)
    assert [(rank.index, rank.relevance_score) for rank in response.results] == [(1, 0.018), (3, 0.012)]
    assert response.usage["total_tokens"] == 4, "K's tokens and U's"


def test_coheres_v1_client_gets_its_documents_back_whole(scripted):
    client, documents = cohere_client(scripted, cohere.Client), ["a", {"text": "naïve", "url": "/n"}]
    best, other = client.rerank(query="Which?", documents=documents, return_documents=True).results
    assert (best.document.text, best.document.url, other.document.text) == ("naïve", "/n", "a")
    assert scripted.stage.received()[-1]["documents"] == ["a", "naïve"]
    assert [rank.document for rank in client.rerank(query="Which?", documents=documents).results] == [None, None]


def test_coheres_client_raises_its_own_errors(classifier):
    with pytest.raises(cohere.UnauthorizedError):
        cohere_client(classifier, key="wrong").rerank(model="duoscore", **ASKED)
    with pytest.raises(cohere.NotFoundError, match="--served-model-name"):
        cohere_client(classifier).rerank(model="rerank-v3.5", **ASKED)
    with pytest.raises(cohere.BadRequestError, match="rank_fields: not supported"):
        cohere_client(classifier, cohere.Client).rerank(**ASKED, rank_fields=["title"])


def test_vllms_fields_and_ours_reach_the_worker_and_warnings_come_back(scripted):
    more = {"instruction": "Prefer prose.", "shortlist": 3, "_cache": False}
    body = ASKED | more | {"query": "warn me", "top_n": 0, "cache_salt": "s"}
    response = scripted.http.post("/rerank", json=body).json()
    assert ([rank["index"] for rank in response["results"]], response["warnings"][0]) == ([1, 3, 0, 2], "warn me")
    assert scripted.stage.received()[-1].items() >= (more | {"_kind": "rerank", "cache_salt": "s"}).items()
    assert scripted.metric('duoscore_http_responses_total{route="/rerank",status="200"}') == 1


@pytest.mark.parametrize(
    ("route", "body", "start"),
    [
        ("/v2/rerank", [], "the body must be a JSON object, such as"),
        ("/v2/rerank", {"documents": ["a"]}, "query: "),
        ("/v2/rerank", ASKED | {"query": " "}, "query: "),
        ("/v2/rerank", ASKED | {"documents": []}, "documents: "),
        ("/v2/rerank", ASKED | {"documents": 1}, "documents: "),
        ("/v2/rerank", ASKED | {"documents": ["a", None]}, "documents.1: "),
        ("/v2/rerank", ASKED | {"documents": ["a", {"title": "b"}]}, "documents.1.text: "),
        ("/v2/rerank", ASKED | {"documents": ["a"] * 5}, "documents: 5 is over the limit of 4"),
        ("/v2/rerank", ASKED | {"top_n": -1}, "top_n: "),
        ("/v2/rerank", ASKED | {"max_tokens_per_doc": "9"}, "max_tokens_per_doc: "),
        ("/v2/rerank", ASKED | {"truncation_side": "left"}, "truncation_side: not supported"),
        ("/v2/rerank", ASKED | {"images": ["AAAA"]}, "images: rerank reads only text"),
        ("/v2/rerank", ASKED | {"assets": {"<a>": {"type": "image"}}}, "assets: rerank reads only text"),
        ("/classify", {"input": "<a>", "assets": {"<a>": {"type": "image"}}}, "assets: classify reads only text"),
        ("/classify", {}, "input: "),
        ("/classify", {"input": "a", "messages": CHAT}, "input: "),
        ("/classify", {"input": [101, 102]}, "input.0: "),
        ("/classify", {"input": ["a"] * 5}, "input: 5 is over the limit of 4"),
        ("/classify", {"messages": [CHAT, [{"role": "tool", "content": "a"}]]}, "messages.1.0: tools"),
        (
            "/classify",
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages: classify reads only text",
        ),
        ("/classify", {"messages": [{"role": "user", "content": 7}]}, "messages.0.content: "),
        ("/classify", {"messages": [CHAT, []]}, "messages.1: "),
        ("/classify", {"input": "a", "softmax": False}, "softmax: not supported"),
    ],
)
def test_a_bad_body_is_400_and_names_its_field(classifier, route, body, start):
    response = classifier.http.post(route, json=body)
    assert (response.status_code, response.json()["error"]["message"][: len(start)]) == (400, start)


@pytest.mark.parametrize("route", ["/v1/rerank", "/v2/rerank", "/rerank", "/rerank%0A", "/classify", "/v1/explain"])
def test_every_route_needs_the_key(classifier, route):
    assert classifier.http.post(route, json=ASKED, headers={"authorization": ""}).status_code == 401


def test_classify_gives_probabilities_or_logits_for_texts_and_chats(classifier):
    def data(**body):
        return classifier.http.post("/classify", json=body).json()["data"]

    short, long = data(input=["tiny", "lengthy"])
    assert short == {"index": 0, "label": "=short", "probs": short["probs"], "num_classes": 2}
    assert (long["index"], long["label"], long["probs"][1]) == (1, "long", pytest.approx(1 / (1 + math.exp(-2))))
    assert [each["probs"] for each in data(input="lengthy", use_activation=False)] == [[0, 2]]
    assert [each["label"] for each in data(messages=CHAT)] == ["long"]
    assert [each["label"] for each in data(messages=[CHAT[:1], CHAT])] == ["=short", "long"]


def test_a_model_that_is_no_classifier_is_400(scripted):
    response = scripted.http.post("/classify", json={"input": "a"})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "_kind")


def test_explain_takes_a_system_one_body_and_runs_no_model(scripted):
    for kind in (None, "single_k", "explain"):
        explained = scripted.http.post("/v1/explain", content=line("explained", _kind=kind)).json()
        assert (explained["id"], explained["K"]) == ("explained", {"prompts": {}})
    assert "explained" not in scripted.stage.started()
    for bad in (request(state=7), request(_kind="stats")):
        assert scripted.http.post("/v1/explain", json=bad).status_code == 422


def test_python_reranks(scripted):
    options = {"instruction": "Prefer prose.", "top_n": 2, "max_tokens_per_doc": 9, "shortlist": 3}
    with Client(scripted.endpoint) as duo:
        reply = duo.rerank("Which?", tuple(DOCUMENTS), id=7, **options)
        assert (reply.id, [rank.index for rank in reply.Duo.results]) == (7, [1, 3])
        assert scripted.stage.received()[-1].items() >= options.items()
        assert asyncio.run(duo.arerank("Which?", DOCUMENTS, **options)).Duo == reply.Duo
        with pytest.raises(InvalidRequest, match=r"documents\.0: "):
            duo.rerank("Which?", [1])
        with pytest.raises(TooLarge, match="documents: "):
            duo.rerank("Which?", ["a"] * 9)
        with pytest.raises(InvalidRequest, match="their own methods"):
            list(duo.score_many([ASKED | {"_kind": "rerank"}]))


@pytest.mark.parametrize(
    ("inputs", "labels"),
    [("tiny", ["=short"]), (("tiny", "lengthy"), ["=short", "long"]), (CHAT, ["long"]), ([CHAT, CHAT], ["long"] * 2)],
)
def test_python_classifies_texts_and_chats(classifier, inputs, labels):
    with Client(classifier.endpoint) as duo:
        for reply in (duo.classify(inputs), asyncio.run(duo.aclassify(inputs))):
            assert [result.label for result in reply.K.results] == labels


def test_teis_clients_get_a_bare_list_and_an_image_is_not_dropped(scripted):
    body = {"query": "Which?", "texts": ["a", "longer"], "truncate": True, "return_text": True, "raw_scores": False}
    assert scripted.http.post("/rerank", json=body).json()[0] == {"index": 1, "score": 0.012, "text": "longer"}
    assert scripted.stage.received()[-1]["truncate_prompt_tokens"] == -1
    pictured = ASKED | {"documents": [{"text": "a", "image": "data:image/png;base64,AAAA"}]}
    assert scripted.http.post("/v2/rerank", json=pictured).json()["error"]["param"] == "documents.0"
