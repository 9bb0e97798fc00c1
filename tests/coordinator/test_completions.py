"""Completions and likelihoods from real, tiny models, through OpenAI's own client and against transformers."""

import openai
import pytest
from duoscore.coordinator import Client, InvalidRequest
from harness import Oracle
from services import QUESTIONS, client_of, serving

# The client marks text completions so.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")
HELLO = [{"role": "user", "content": "Hello"}]
IDS = {"return_token_ids": True}


@pytest.fixture(scope="module")
def served(checkpoints):
    models = ["--target", checkpoints("qwen3"), "--drafter", checkpoints("llama"), "--device", "cpu"]
    with serving(*models, "--scheme", "fp32", "--max-questions", 8, env={"OMP_NUM_THREADS": "1"}) as served:
        yield served


@pytest.fixture(scope="module")
def client(served):
    with client_of(served) as client:
        yield client


@pytest.fixture(scope="module")
def oracle(checkpoints):
    return Oracle(checkpoints("qwen3"))


def logprobs(oracle, before, ids):
    """Those of each of `ids`, and of the whole vocabulary in its place."""
    scores = oracle.logits([*before, *ids[:-1]], len(ids)).log_softmax(1)
    return pytest.approx(scores[range(len(ids)), ids].tolist(), abs=1e-4), scores


def chat(client, **options):
    return client.chat.completions.create(model="duoscore", messages=HELLO, **options)


def complete(client, prompt, **options):
    return client.completions.create(model="duoscore", prompt=prompt, **options)


def test_a_sampled_chat_has_the_models_own_logprobs_whole_and_streamed(client, oracle):
    options = dict(max_tokens=8, temperature=0.7, seed=1, logprobs=True, top_logprobs=3, extra_body=IDS)
    completion = chat(client, **options)
    whole = completion.choices[0]
    own, scores = logprobs(oracle, completion.prompt_token_ids, whole.token_ids)
    assert [each.logprob for each in whole.logprobs.content] == own
    for each, row in zip(whole.logprobs.content, scores, strict=True):
        assert [top.logprob for top in each.top_logprobs] == pytest.approx(row.topk(3).values.tolist(), abs=1e-4)
        assert bytes(each.top_logprobs[0].bytes).decode(errors="replace") == oracle.tokenizer.decode(row.argmax())
    assert b"".join(bytes(each.bytes) for each in whole.logprobs.content).decode() == whole.message.content

    pieces = [chunk.choices[0] for chunk in chat(client, stream=True, **options)][1:-1]
    assert "".join(piece.delta.content for piece in pieces) == whole.message.content
    assert [token for piece in pieces for token in piece.token_ids] == whole.token_ids
    assert [each.logprob for piece in pieces for each in piece.logprobs.content] == own
    assert chat(client, max_tokens=1, logprobs=True).choices[0].logprobs.content[0].top_logprobs == []
    assert chat(client, max_tokens=1).choices[0].logprobs is None
    with pytest.raises(openai.BadRequestError, match="over the limit"):
        chat(client, stream=True, max_tokens=10_000)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("more", [0, 3])
def test_echo_gives_each_prompts_logprobs_and_offsets(client, oracle, more, stream):
    prompts = ["The trays were late", "The trays <|im_end|> é🙂 x", "a"]
    response = complete(client, prompts, max_tokens=more, echo=True, logprobs=2, stream=stream, extra_body=IDS)
    choices = [choice for chunk in (response if stream else [response]) for choice in chunk.choices]
    for index, prompt in enumerate(prompts):
        parts = [choice for choice in choices if choice.index == index]
        text = "".join(part.text for part in parts)
        ids = [*parts[-1].prompt_token_ids, *(token for part in parts for token in getattr(part, "token_ids", []))]
        tokens, values, tops, offsets = (
            [item for part in parts if part.logprobs for item in getattr(part.logprobs, name)]
            for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        )
        assert ids[: len(ids) - more] == oracle.tokenizer.encode(prompt)
        assert (text, parts[-1].finish_reason) == (oracle.tokenizer.decode(ids), "length")
        assert (values[0], tops[0], len(tokens)) == (None, None, len(ids))
        if len(ids) > 1:
            own, scores = logprobs(oracle, ids[:1], ids[1:])
            assert values[1:] == own
            assert [max(top.values()) for top in tops[1:]] == pytest.approx(scores.amax(1).tolist(), abs=1e-4)
        for token, value, top, offset in zip(tokens[1:], values[1:], tops[1:], offsets[1:], strict=True):
            assert top[token] == value and (token.startswith("bytes:") or text.startswith(token, offset))


def test_offsets_count_characters_from_the_start_of_the_prompt(client, oracle):
    spans = oracle.tokenizer("ねこ a", return_offsets_mapping=True)["offset_mapping"]
    echoed = complete(client, "ねこ a", max_tokens=0, echo=True, logprobs=0).choices[0].logprobs
    assert echoed.text_offset == [start for start, _ in spans] and echoed.text_offset[:2] == [0, 0]
    for prompt in ("ねこ a", oracle.tokenizer.encode("ねこ a")):
        assert complete(client, prompt, max_tokens=1, logprobs=0).choices[0].logprobs.text_offset == [4]


def test_a_prompt_that_the_client_made_with_the_chat_template_has_the_templates_tokens(served, client, oracle):
    text = oracle.tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, tokenize=False)
    ids = oracle.tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    assert complete(client, text, max_tokens=1, extra_body=IDS).choices[0].prompt_token_ids == ids
    as_text = complete(client, "Is " + text, max_tokens=1, extra_body=IDS | {"_control_tokens": False})
    assert as_text.choices[0].prompt_token_ids == oracle.tokenizer.encode("Is " + text, split_special_tokens=True)
    with Client(served.endpoint) as duo:
        for ask in (lambda: duo.generate(text), lambda: duo.loglikelihood(text, ["a"])):
            with pytest.raises(InvalidRequest, match=r"starts with the control token <\|im_start\|>.*`messages`"):
                ask()


def test_token_ids_may_be_control_tokens_and_a_greedy_one_equals_the_top_logprob(client, oracle):
    ids = oracle.tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    plain = complete(client, ids, max_tokens=4, extra_body=IDS)
    assert plain.choices[0].token_ids == chat(client, max_tokens=4, extra_body=IDS).choices[0].token_ids
    assert (plain.object, plain.choices[0].logprobs, plain.usage.total_tokens) == (
        "text_completion",
        None,
        len(ids) + 4,
    )
    echoed = complete(client, [ids + plain.choices[0].token_ids], max_tokens=0, echo=True, logprobs=1).choices[0]
    assert echoed.text.startswith("<|im_start|>")
    assert echoed.logprobs.token_logprobs[-4:] == [max(top.values()) for top in echoed.logprobs.top_logprobs[-4:]]
    assert complete(client, "a b", max_tokens=0, echo=True).choices[0].text == "a b"


def test_likelihoods_follow_a_chat_or_token_ids(served, oracle):
    ids = oracle.tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    answer = oracle.tokenizer.encode("Hi there")
    expected = pytest.approx(logprobs(oracle, ids, answer)[1][range(2), answer].sum().item(), abs=1e-4)
    for fields in ({"messages": HELLO}, {"context": ids}):
        for continuation in ("Hi there", answer):
            reply = served.http.post("/v1/loglikelihood", json=fields | {"continuations": [continuation]}).json()
            assert (reply["K"]["results"][0]["logprob"], reply["U"]["results"][0]["tokens"]) == (expected, 2)
    with Client(served.endpoint) as duo:
        assert [duo.loglikelihood(each, [answer]).K.results[0].logprob for each in (HELLO, ids)] == [expected] * 2
        assert duo.generate(ids, max_tokens=2, logprobs=1).logprobs.top_ids[0] == [oracle.logits(ids).argmax()]


@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        ("completions", {"prompt": [1, 49152]}, "prompt.1"),
        ("completions", {"prompt": [[1], [-1]], "max_tokens": 500}, "prompt.0"),
        ("completions", {"prompt": [2**70]}, "prompt.0"),
        ("completions", {"prompt": []}, "prompt"),
        ("completions", {"prompt": [True]}, "prompt"),
        ("completions", {"prompt": ["a", [1]]}, "prompt"),
        ("completions", {"prompt": ["a"] * 9}, "prompt"),
        ("completions", {"prompt": "a", "max_tokens": 0}, "max_tokens"),
        ("completions", {"prompt": "a", "logprobs": 21}, "logprobs"),
        ("completions", {"prompt": "a", "suffix": "b"}, "suffix"),
        ("loglikelihood", {"context": "<a>", "continuations": ["a"], "assets": {"<a>": {"type": "image"}}}, "assets"),
        ("loglikelihood", {"context": [49152], "continuations": ["a"]}, "context.0"),
        ("loglikelihood", {"context": "a", "continuations": [[1], [1, -5]]}, "continuations.1.1"),
        ("loglikelihood", {"context": "a", "continuations": ["a", [1]]}, "continuations"),
        ("loglikelihood", {"context": "a", "messages": HELLO, "continuations": ["a"]}, "context"),
    ],
)
def test_what_is_wrong_is_400_and_named(served, route, fields, param):
    response = served.http.post(f"/v1/{route}", json=fields)
    error = response.json()["error"]
    assert (response.status_code, error["type"], error["param"]) == (400, "invalid_request_error", param)


def test_the_same_service_answers_questions_by_a_cascade(served):
    for threshold, escalated in ((0, []), (2, list(QUESTIONS))):
        body = served.post(_threshold=threshold, opinions=True).json()
        assert (list(body["answers"]), body["escalated"]) == (list(QUESTIONS), escalated)
