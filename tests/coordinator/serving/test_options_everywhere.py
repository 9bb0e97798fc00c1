"""Each option, on each interface, either reaches the worker with its value or is refused by its name."""

import csv
import json
import typing

import pytest
from duoscore.coordinator import Client, InvalidRequest
from duoscore.coordinator.serving.routes import ROUTES
from duoscore.coordinator.supervision.settings import CoordinatorSettings
from duoscore.protocol.requests import FIELDS, KINDS, OPTIONS, model_of
from openai.types import completion_create_params, decision_create_params, embedding_create_params
from openai.types.chat import completion_create_params as chat_params
from services import QUESTIONS, Stage, connected, receive, request, run, serving

# A value other than its default for each option but `_kind`, which chooses the kind.
VALUES = {
    "_opt": "plain", "_ubatch": 3, "_deadline_ms": 90_000.0, "_cache": False, "_cache_salt": "7", "_prior": False,
    "_prompt_order": "question-first", "_system": "Be strict.", "_read_twice": False, "_debias": True,
    "_threshold": 0.25, "_speculate": False, "_stream": True, "_control_tokens": True, "_chunk_tokens": 64,
    "_uncalibrated": True,
}  # fmt: skip
# By kind: the fields of a line, and the method with its arguments.
CALLS = {
    "concurrent": (request(), "score", ["Hello", QUESTIONS]),
    "generate": ({"prompt": "a"}, "generate", ["a"]),
    "loglikelihood": ({"context": "a", "continuations": ["b"]}, "loglikelihood", ["a", ["b"]]),
    "rerank": ({"query": "a", "documents": ["b"]}, "rerank", ["a", ["b"]]),
    "classify": ({"input": "a"}, "classify", ["a"]),
    "embed": ({"input": "a"}, "embed", ["a"]),
    "stats": ({}, None, None),
    "graph_probe": ({}, None, None),
}
WALKED = [name for name in OPTIONS if name != "_kind"]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    stage = Stage(tmp_path_factory.mktemp("stage"))
    stage.set("note-options")
    with serving(*stage.arguments, env=stage.environment) as served:
        served.stage = stage
        yield served


def check(stage, name, model, error, id=None):
    """`error` is the message that the caller got, if any."""
    if name in model.wire_fields():
        assert stage.options()[id][name] == VALUES[name], (name, model, error)
    else:
        assert name in error and id not in stage.options(), (name, model, error)


def with_own_text(fields, text):
    """Duplicate rows are computed once, so no two lines may have the same text."""
    return fields | {name: text for name in ("state", "query", "input", "prompt", "context") if name in fields}


def lines_for(interface):
    return [
        (name, with_own_text(fields, name) | {"_kind": kind, "id": f"{interface} {kind} {name}", name: VALUES[name]})
        for kind, (fields, _, _) in CALLS.items()
        for name in WALKED
    ]


def test_the_walk_covers_every_kind_and_no_default():
    assert {KINDS[kind] for kind in CALLS} == set(KINDS.values())
    assert [name for name in WALKED if VALUES[name] == FIELDS[name].default] == []


def test_json_lines(served):
    asked = lines_for("stdin")
    done = run("score", "-", "--server", served.endpoint, input="\n".join(json.dumps(x) for _, x in asked).encode())
    for (name, fields), reply in zip(asked, map(json.loads, done.stdout.splitlines()), strict=True):
        check(served.stage, name, model_of(fields), reply.get("error"), fields["id"])


def test_zmq(served):
    with connected(served.endpoint) as dealer:
        for name, fields in lines_for("zmq"):
            dealer.send(json.dumps(fields).encode())
            while (reply := receive(dealer))["status"] == "partial":
                pass
            check(served.stage, name, model_of(fields), reply.get("error"), fields["id"])


@pytest.mark.parametrize("path", ROUTES)
def test_http(served, path):
    body = ROUTES[path].body
    for name in WALKED:
        response = served.http.post(path, json=body.EXAMPLE | {"id": path + name, name: VALUES[name]})
        if name == "_stream" or (name, path) == ("_control_tokens", "/v1/chat/completions"):
            assert response.is_client_error and name in response.text
        else:
            check(served.stage, name, body.REQUEST, response.text, path + name)


def test_python(served):
    with Client(served.endpoint) as duo:
        for kind, (_, method, arguments) in CALLS.items():
            for name in WALKED if method else ():
                error, id = None, f"python {kind} {name}"
                try:
                    getattr(duo, method)(*arguments, id=id, **{name[1:]: VALUES[name]})
                except InvalidRequest as refusal:
                    error = str(refusal)
                check(served.stage, name, KINDS[kind], error, id)


def test_a_tables_column(served, tmp_path):
    with (tmp_path / "in.csv").open("w") as file:
        table = csv.DictWriter(file, ["id", "text", *WALKED])
        table.writeheader()
        table.writerows({"id": f"table {name}", "text": f"About {name}", name: VALUES[name]} for name in WALKED)
    (tmp_path / "q.json").write_text(json.dumps(QUESTIONS))
    done = run("score", tmp_path / "in.csv", "--questions", tmp_path / "q.json", "--server", served.endpoint)
    for name, reply in zip(WALKED, map(json.loads, done.stdout.splitlines()), strict=True):
        check(served.stage, name, KINDS["concurrent"], reply.get("error"), f"table {name}")


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize("name", ["a_field_of_next_year", "_cache_slat", "system", "videos"])
def test_a_route_refuses_a_field_that_it_does_not_read(served, path, name):
    response = served.http.post(path, json=ROUTES[path].body.EXAMPLE | {name: "a"})
    assert response.is_client_error and name in response.text


@pytest.mark.parametrize(
    ("path", "parameters"),
    [
        ("/v1/chat/completions", chat_params.CompletionCreateParamsBase),
        ("/v1/completions", completion_create_params.CompletionCreateParamsBase),
        ("/v1/embeddings", embedding_create_params.EmbeddingCreateParams),
        ("/v1/decisions", decision_create_params.DecisionCreateParams),
    ],
)
def test_no_field_of_openais_client_is_unknown(path, parameters):
    body, unknown = ROUTES[path].body, []
    for name in typing.get_type_hints(parameters):
        try:
            body.read(json.dumps({name: "a"} | body.EXAMPLE).encode(), CoordinatorSettings())
        except Exception as failure:
            unknown += [name] * ("unknown field" in str(failure.error))
    assert unknown == []
