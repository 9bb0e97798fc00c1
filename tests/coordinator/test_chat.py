"""Chat completions, through OpenAI's own client. The scripted worker repeats the last message."""

import json
import os
import signal
import socket

import openai
import pytest
import torch
from duoscore.worker.models.sampling import SamplingParams, tops
from services import PATIENCE_S, client_of, eventually, serving

ROUTE = "/v1/chat/completions"


def said(text):
    return [{"role": "user", "content": text}]


def chat(client, text, **options):
    return client.chat.completions.create(model="duoscore", messages=said(text), **options)


def calling(served, **fields):
    """A connection that has sent its request, and takes in next to nothing until it reads."""
    body, caller = json.dumps(fields), socket.socket()
    caller.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    caller.settimeout(PATIENCE_S)
    caller.connect((served.http.base_url.host, served.http.base_url.port))
    head = f"POST {ROUTE} HTTP/1.1\r\nhost: test\r\nconnection: close\r\ncontent-length: {len(body)}"
    caller.sendall(f"{head}\r\n\r\n{body}".encode())
    return caller


@pytest.fixture(scope="module")
def client(scripted):
    with client_of(scripted) as client:
        yield client


def test_a_chat_reaches_the_worker_as_text_and_comes_back_whole(scripted, client):
    parts = [{"type": "text", "text": "naïve"}, {"type": "text", "text": "chat"}]
    completion = client.chat.completions.create(
        model=str(scripted.stage.folder),
        messages=[{"role": "developer", "content": "Be brief.", "name": "me"}, *said(parts)],
        **dict(max_tokens=2, max_completion_tokens=7, temperature=0.5, top_p=None, seed=3, stop="\n\n"),
        **dict(n=1, logprobs=False, frequency_penalty=0.0, tools=[], user="someone"),
        extra_body={
            "return_token_ids": True,
            "cache_prompt": False,
            "cache_salt": "s",
            "_speculate": False,
        },
    )
    sent, choice = scripted.stage.generations()[-1], completion.choices[0]
    assert sent["messages"] == [{"role": "system", "content": "Be brief.", "name": "me"}, *said("naïve\nchat")]
    assert [sent[name] for name in ("temperature", "seed", "stop", "_cache", "_speculate")] == [0.5, 3, ["\n\n"], 0, 0]
    assert sent["_cache_salt"] == "s"
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", "naïve\nc", "length")
    assert (choice.token_ids, len(completion.prompt_token_ids)) == (list(map(ord, "naïve\nc")), 10)
    assert (completion.usage.completion_tokens, completion.usage.total_tokens) == (7, 17)
    assert "token_ids" not in chat(client, "hi").model_dump_json()


@pytest.mark.parametrize(("stop", "stops"), [("", []), (["", "x"], ["x"])])
def test_a_top_p_of_zero_an_empty_stop_and_a_null_assistant_content_are_taken(scripted, client, stop, stops):
    silent = [{"role": "assistant", "content": None}, {"role": "assistant", "refusal": "No."}]
    completion = client.chat.completions.create(
        model="default", messages=[*silent, *said("hi")], temperature=9, top_p=0, stop=stop
    )
    sent = scripted.stage.generations()[-1]
    assert (completion.choices[0].message.content, sent["stop"]) == ("hi", stops)
    assert [message["content"] for message in sent["messages"]] == ["", "No.", "hi"]
    draws = {row: SamplingParams(sent["temperature"], sent["top_p"], seed=row) for row in range(20)}
    assert tops(torch.tensor([[0.9, 1.0, 0.8]] * 20), draws).unique().tolist() == [1]


@pytest.mark.parametrize("text", ["a\n\nb é", ""])
def test_a_stream_has_the_role_each_token_the_reason_and_the_usage(client, text):
    options = dict(stream=True, stream_options={"include_usage": True}, extra_body={"return_token_ids": True})
    first, *pieces, last, usage = chunks = list(chat(client, text, **options))
    assert (first.choices[0].delta.role, last.choices[0].finish_reason) == ("assistant", "stop")
    assert [(x.choices[0].delta.content, x.choices[0].token_ids) for x in pieces] == [(x, [ord(x)]) for x in text]
    assert (usage.choices, usage.usage.completion_tokens, len({chunk.id for chunk in chunks})) == ([], len(text), 1)
    with client.chat.completions.stream(model="duoscore", messages=said(text)) as stream:
        whole = stream.get_final_completion()
    assert (whole.choices[0].message.content, whole.usage) == (text, None)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": said([{"type": "image_url", "image_url": {"url": "data:,"}}])}, "messages.0.content.0"),
        ({"messages": said([{"type": "input_audio"}])}, "messages.0.content"),
        ({"messages": said([{"type": "text", "text": 7}])}, "messages.0.content"),
        ({"messages": said(None)}, "messages.0.content"),
        ({"messages": said("\ud800")}, "messages.0.content"),
        ({"messages": [{"role": "tool", "content": "4"}]}, "messages.0"),
        ({"messages": [{"role": "robot", "content": "4"}]}, "messages.0.role"),
        ({"messages": []}, "messages"),
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"images": ["data:,"]}, "images.0"),
        ({"messages": [{"role": "user", "content": "What is this?", "images": ["data:,"]}]}, "messages.0.images.0"),
        ({"documents": [{"text": "A fact."}]}, "documents"),
        ({"n": 2}, "n"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"min_p": 2}, "min_p"),
        ({"max_completion_tokens": 0}, "max_completion_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"top_p": -1}, "top_p"),
        ({"stop": [7]}, "stop.0"),
        ({"stream": "yes"}, "stream"),
    ],
)
def test_what_is_wrong_or_not_offered_is_400_and_named(scripted, fields, param):
    response = scripted.http.post(ROUTE, content=json.dumps({"messages": said("hi")} | fields))
    error = response.json()["error"]
    assert (response.status_code, error["type"], error["param"]) == (400, "invalid_request_error", param)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("text", "status", "code"),
    [
        ("too_large", 400, "context_length_exceeded"),
        ("invalid_request", 400, None),
        ("overloaded", 429, "overloaded"),
        ("x" * 100_000, 413, "too_large"),
    ],
    ids=range(4),
)
def test_a_failure_before_the_first_token_has_its_status(client, stream, text, status, code):
    with pytest.raises(openai.APIStatusError) as raised:
        chat(client, text, stream=stream)
    assert (raised.value.status_code, raised.value.code) == (status, code)


def test_models_are_listed_and_others_are_not_found(scripted, client):
    assert [(model.id, model.root) for model in client.models.list()] == [
        (name, str(scripted.stage.folder)) for name in ("duoscore", "triage", "triage-v2")
    ]
    assert client.chat.completions.create(model="triage", messages=said("hi")).model == "triage"
    with pytest.raises(openai.NotFoundError, match="use duoscore"):
        client.chat.completions.create(model="gpt", messages=said("hi"))


def test_a_caller_who_leaves_ends_the_generation(scripted, client):
    stage, before = scripted.stage, len(scripted.stage.cancelled())
    stage.set("hold")
    with chat(client, "then hold", stream=True) as stream:
        assert [next(stream).choices[0].delta.content for _ in range(2)] == ["", "t"]
    for streams in (False, True):
        sent = len(stage.generations())
        with calling(scripted, messages=said("hold"), stream=streams):
            eventually(lambda sent=sent: len(stage.generations()) > sent)
    eventually(lambda: len(stage.cancelled()) == before + 3)
    stage.clear("hold")
    eventually(lambda: scripted.metric('duoscore_requests_total{front="chat",outcome="cancelled"}') == 3)


def test_a_caller_who_does_not_read_holds_up_nobody_and_loses_nothing(scripted, client):
    with calling(scripted, messages=said("go on"), max_tokens=30_000, stream=True) as deaf:
        eventually(lambda: 30_000 in scripted.stage.finished())
        assert (chat(client, "hi").choices[0].message.content, scripted.post().status_code) == ("hi", 200)
        events = deaf.makefile("rb").read()
    assert (events.count(b'"content":"x"'), events.count(b"data: [DONE]\n\n")) == (30_000, 1)


def test_the_key_applies_and_a_lost_worker_ends_a_stream_with_an_error(stage):
    with serving(*stage.arguments, "--api-key", "local", zmq=False) as served, client_of(served) as client:
        with (
            client_of(served, "wrong") as stranger,
            pytest.raises(openai.AuthenticationError, match="missing or wrong"),
        ):
            chat(stranger, "hi")
        stage.set("hold")
        stream = chat(client, "then hold", stream=True)
        assert [next(stream).choices[0].delta.content for _ in range(2)] == ["", "t"]
        os.kill(stage.pids()[0], signal.SIGKILL)
        with pytest.raises(openai.APIError, match="killed by signal 9"):
            next(stream)
        assert served.metric(f'duoscore_http_responses_total{{route="{ROUTE}",status="401"}}') == 1


def test_a_deadline_also_covers_the_prompts_that_wait_for_room(scripted):
    body = {"prompt": ["slow"] * 8, "_deadline_ms": 1500}
    assert scripted.http.post("/v1/completions", json=body).status_code == 504
