"""Embeddings over HTTP, in Python and for files, against sentence-transformers."""

import asyncio
import csv
import json

import httpx
import numpy as np
import openai
import pyarrow.parquet as pq
import pytest
import sentences
from duoscore.coordinator import Client
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling
from services import PATIENCE_S, run, serving

TEXTS = ["Trays ship on Friday.", "=Café 日本語", "Compost is heavy, so it goes by road. " * 12]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    modules = [sentences.transformer(folder, "bert", max_seq_length=64), Pooling(32), Normalize()]
    saved, oracle = sentences.saved(SentenceTransformer(modules=modules, prompts={"query": "Find: "}), folder)
    with serving("--target", saved, "--device", "cpu") as served:
        served.oracle = oracle
        yield served


def close(expected):
    return pytest.approx(expected, abs=1e-4)


def test_openais_client_gets_the_vectors_in_either_encoding(served):
    with httpx.Client(trust_env=False, timeout=PATIENCE_S) as http:
        create = openai.OpenAI(base_url=f"{served.url}/v1", api_key="local", http_client=http).embeddings.create
        for options in ({}, {"encoding_format": "float", "user": "me"}):
            response = create(model="duoscore", input=TEXTS, **options)
            assert np.array([each.embedding for each in response.data]) == close(served.oracle.encode(TEXTS))
            assert [each.index for each in response.data] == [0, 1, 2] and "cut off" in response.warnings[0]
        assert len(create(model="duoscore", input="a", dimensions=8).data[0].embedding) == 8
        with pytest.raises(openai.BadRequestError, match="not token ids"):
            create(model="duoscore", input=[[1, 2]])


def test_python_embeds(served):
    with Client(served.endpoint) as duo:
        assert duo.embed(tuple(TEXTS), prompt_name="query").K.vectors() == close(served.oracle.encode_query(TEXTS))
        reply = asyncio.run(duo.aembed(TEXTS[0], encoding_format="base64"))
    assert reply.K.vectors() == close(served.oracle.encode(TEXTS[:1]))


def test_a_files_rows_are_embedded_together_and_a_bad_row_fails_alone(served, tmp_path):
    texts = [*TEXTS, *(f"Tray {number}" for number in range(600))]
    names = ["nonesuch" if number == 300 else "query" if number % 200 == 9 else "" for number in range(len(texts))]
    with open(tmp_path / "in.csv", "w", newline="") as file:
        csv.writer(file).writerows([("text", "prompt_name"), *zip(texts, names, strict=True)])
    expected = served.oracle.encode(
        [("Find: " if name else "") + text for text, name in zip(texts, names, strict=True)]
    )
    with Client(served.endpoint) as duo:
        before = duo.stats().work.batched_requests
        for suffix in ("parquet", "csv", "jsonl"):
            out = tmp_path / f"out.{suffix}"
            done = run("score", tmp_path / "in.csv", "--kind", "embed", "--server", served.endpoint, "-o", out)
            assert done.returncode == 1 and b"1 failed" in done.stderr, done.stderr
        assert duo.stats().work.batched_requests - before < len(texts) / 4
    rows = pq.read_table(tmp_path / "out.parquet").to_pylist()
    assert rows[300]["error"].startswith("prompt_name") and [row["line"] for row in rows if row["warnings"]] == [4]
    cells = [row["embedding"] for row in csv.DictReader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines())]
    replies = [json.loads(line).get("K") for line in (tmp_path / "out.jsonl").read_bytes().splitlines()]
    assert replies[0]["usage"]["input_tokens"] == len(served.oracle.tokenizer.encode(TEXTS[0]))
    for vectors in (
        [row["embedding"] for row in rows if row["embedding"]],
        [json.loads(cell) for cell in cells if cell],
        [reply["results"][0]["embedding"] for reply in replies if reply],
    ):
        assert np.array(vectors) == close(np.delete(expected, 300, 0))
