"""A reranker and a classifier from the hub, tested against transformers."""

import csv

import cohere
import httpx
import pytest
import torch
from duoscore.protocol.checkpoints.folder import locate
from services import PATIENCE_S, run, serving
from transformers import AutoModelForSequenceClassification, AutoTokenizer

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def logits(name, *texts, **options):
    """[inputs, labels], for a list of texts or for two lists that make pairs."""
    folder = locate(name)
    batch = AutoTokenizer.from_pretrained(folder)(*texts, padding=True, return_tensors="pt", **options)
    with torch.inference_mode():
        return AutoModelForSequenceClassification.from_pretrained(folder)(**batch).logits


def test_a_cross_encoder_gives_transformers_scores_through_coheres_client():
    query = "How many people live in Berlin?"
    documents = ["Berlin is known for its museums.", "Berlin has 3.5 million inhabitants.", "", "Berlin is big. " * 30]
    expected = logits(RERANKER, [query] * len(documents), documents)[:, 0].sigmoid()
    with (
        serving("--target", RERANKER, "--device", "cpu") as served,
        httpx.Client(trust_env=False, timeout=PATIENCE_S) as http,
    ):
        for version in (cohere.Client, cohere.ClientV2):
            client = version("local", base_url=served.url, httpx_client=http)
            results = client.rerank(model=RERANKER, query=query, documents=documents).results
            assert [rank.index for rank in results] == expected.argsort(descending=True).tolist()
            scores = [rank.relevance_score for rank in results]
            assert scores == pytest.approx(sorted(expected.tolist(), reverse=True), abs=1e-4)

        long = {"model": RERANKER, "query": query, "documents": ["Short.", "word " * 600]}
        assert "best chunk" in client.rerank(**long).warnings[0]
        assert len(client.rerank(**long, max_tokens_per_doc=100).results) == 2


def test_a_sentiment_model_classifies_a_csv_as_transformers_does(tmp_path):
    texts = ["A warm, funny film.", "Dull, and far too long.", "It is a film about a café."]
    source, out = tmp_path / "reviews.csv", tmp_path / "labels.csv"
    source.write_text("id,review\n" + "".join(f'{n},"{text}"\n' for n, text in enumerate(texts)), "utf-8")
    done = run("score", source, "--target", SENTIMENT, "--device", "cpu", "-o", out, "--max-tokens-per-doc", 99)
    assert done.returncode == 0, done.stderr
    rows = list(csv.DictReader(out.read_text("utf-8-sig").splitlines()))
    assert [row["label"] for row in rows[:2]] == ["POSITIVE", "NEGATIVE"]
    probs = [float(row[f"label.p.{label}"]) for row in rows for label in ("NEGATIVE", "POSITIVE")]
    assert probs == pytest.approx(logits(SENTIMENT, texts).softmax(-1).flatten().tolist(), abs=1e-4)


def test_a_long_text_is_cut_only_when_told_and_as_transformers_cuts_it():
    texts = ["Unforgettably warm. " * 2 + "Dull, and far too long. " * 9000, "Fine."]
    with serving("--target", SENTIMENT, "--device", "cpu") as served:

        def classify(**body):
            body |= {"use_activation": False}
            return httpx.post(f"{served.url}/classify", json=body, trust_env=False, timeout=PATIENCE_S).json()

        assert classify(input=texts)["error"]["message"].endswith("set max_tokens_per_doc")
        # The first cut falls inside a word, and the second is the model's context.
        for most, length in ((3, 5), (10**6, 512)):
            got = [logit for each in classify(input=texts, max_tokens_per_doc=most)["data"] for logit in each["probs"]]
            expected = logits(SENTIMENT, texts, truncation=True, max_length=length)
            assert got == pytest.approx(expected.flatten().tolist(), abs=1e-4)
        chat = [{"role": "user", "content": "Fine."}]
        assert "cannot cut `messages`" in classify(messages=chat, max_tokens_per_doc=3)["error"]["message"]
