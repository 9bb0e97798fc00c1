"""Chunks and tags become plain questions, so each answer equals that of the plain request."""

import json

import pytest
from duoscore.protocol.errors import TooLarge
from duoscore.protocol.requests import validate
from duoscore.protocol.settings import Limits
from duoscore.worker.requests import chunks
from harness import QUESTIONS, Worker, shares

TEXT = "\n\n".join(f"Order {n} left on Monday. It had {n * 7} seed trays. Nobody signed for it." for n in range(12))
TAGS = {"type": "tags", "instructions": "What is it about?", "criteria": {"post": "Parcels", "till": None}}


@pytest.fixture(scope="module")
def pair(checkpoints):
    with Worker(checkpoints("llama"), checkpoints("qwen3_5"), target_format="chat", max_questions=16) as worker:
        yield worker


def test_each_chunk_has_the_answers_of_its_text_and_they_are_joined_by_type(pair):
    reply = pair.score({"state": TEXT, "questions": QUESTIONS}, _chunk_tokens=96)
    spans = [(chunk["start"], chunk["end"]) for chunk in reply["Duo"]["answers"]["late"]["chunks"]]
    assert len(spans) > 2 and (spans[0][0], spans[-1][1], reply["options"]) == (0, len(TEXT), {"_chunk_tokens": 96})
    alone = [pair.score({"state": TEXT[start:end], "questions": QUESTIONS}) for start, end in spans]
    for model in ("K", "U", "Duo"):
        for number, plain in enumerate(alone):
            chunk = {name: given["chunks"][number] for name, given in reply[model]["answers"].items()}
            assert shares({"answers": chunk}) == pytest.approx(shares(plain[model]), abs=1e-4)
    lengths, own = [end - start for start, end in spans], [shares(plain["K"]) for plain in alone]
    expected = {key: sum(n * x[key] for n, x in zip(lengths, own, strict=True)) / sum(lengths) for key in own[0]}
    highest = max(each["late", "true"] for each in own)
    expected |= {("late", "true"): highest, ("late", "false"): 1 - highest}
    assert shares(reply["K"]) == pytest.approx(expected, abs=1e-4)


def test_a_text_beyond_the_context_is_answered_in_chunks(checkpoints):
    with Worker(checkpoints("llama"), target_format="chat", max_tokens=250) as worker:
        assert "_chunk_tokens" in worker.ask({"state": TEXT * 2, "questions": QUESTIONS})["error"]
        assert worker.score({"state": TEXT * 2, "questions": QUESTIONS}, _chunk_tokens=64)["Duo"]


def test_tags_are_the_nouls_that_explain_shows(pair):
    request = {"state": "Where is my parcel?", "questions": {"about": TAGS, "late": QUESTIONS["late"]}}
    assert list(pair.score(request, _kind="explain")["K"]["prompts"]) == ["about.post", "about.till", "late"]
    asked = {"post": 'What is it about?\nDoes "post" (Parcels) apply?', "till": 'What is it about?\nDoes "till" apply?'}
    nouls = pair.score(request, questions={tag: {"type": "noul", "instructions": x} for tag, x in asked.items()})
    reply = pair.score(request)
    for model in ("K", "U", "Duo"):
        expected = {tag: given["noul"] for tag, given in nouls[model]["answers"].items()}
        about = reply[model]["answers"]["about"]
        assert list(reply[model]["answers"]) == ["about", "late"]
        assert about["probabilities"] == pytest.approx(expected, abs=1e-4)
        assert about["tags"] == [tag for tag, share in expected.items() if share > 0.5]


def test_tags_in_chunks_in_a_cascade(pair):
    reply = pair.score({"state": TEXT, "questions": {"about": TAGS}}, _kind="cascade", _threshold=2, _chunk_tokens=96)
    about = reply["Duo"]["answers"]["about"]
    assert (reply["escalated"], about) == (["about"], reply["K"]["answers"]["about"])
    assert about["probabilities"]["post"] == max(chunk["probabilities"]["post"] for chunk in about["chunks"])


@pytest.mark.parametrize(
    ("fields", "code", "message"),
    [
        ({"state": {"a": "b"}, "_chunk_tokens": 64}, "invalid_request", "_chunk_tokens: it splits one text, and this"),
        ({"images": ["iVBORw0KGgo"], "_chunk_tokens": 64}, "invalid_request", "_chunk_tokens: it splits one text"),
        ({"state": TEXT * 9, "_chunk_tokens": 16}, "too_large", "_chunk_tokens: the state has over 16"),
        ({"state": TEXT, "_chunk_tokens": 64, "_system": "a" * 2**23}, "too_large", "_chunk_tokens: the prompts would"),
        ({"questions": {"a": TAGS, "a.post": QUESTIONS["late"]}}, "invalid_request", "questions.a: its tag 'post'"),
        ({"questions": {"a": TAGS | {"criteria": list("abcdefghijklmnopq")}}}, "too_large", "questions: 17 "),
        ({"questions": {"a": TAGS | {"instructions": "a" * 2**20}}}, "too_large", "questions.a: repeated for each"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_cannot_be_split_is_refused_with_the_reason(pair, fields, code, message):
    reply = pair.ask(json.dumps({"state": "a", "questions": QUESTIONS} | fields).encode())
    assert (reply["code"], reply["error"][: len(message)]) == (code, message)


def test_chunks_times_questions_are_bounded(pair):
    asked = {"state": "One more. " * 800, "questions": {"a": TAGS | {"criteria": list(map(str, range(255)))}}}
    request, tokenizer = validate(asked | {"_chunk_tokens": 16}, Limits()), pair.service.runners[0].format.tokenizer
    with pytest.raises(TooLarge, match="chunks times 255 questions are over 16384"):
        chunks.split(request, tokenizer, Limits())
