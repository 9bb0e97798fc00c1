"""/v1/decisions, through OpenAI's own client."""

import openai
import pytest
from services import DECISIONS, client_of


@pytest.fixture(scope="module")
def client(scripted):
    with client_of(scripted) as client:
        yield client


def test_values_keep_their_types_and_a_question_needs_no_name(client):
    either = {"type": "choice", "instructions": "?", "choices": [{"value": False}, {"value": True}]}
    predicate, _, score, choice = client.decisions.create(
        model="duoscore", input="a", questions=[*DECISIONS, either]
    ).answers
    assert (choice.name, choice.choice, [each.value for each in choice.probabilities]) == (None, True, [False, True])
    assert (predicate.name, [(x.value, x.label) for x in score.probabilities][2]) == ("urgent", (2, "furious"))


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"questions": []}, "questions"),
        ({"questions": DECISIONS[:1] * 2}, "questions.1.name"),
        ({"questions": [DECISIONS[0] | {"type": "noul"}]}, "questions.0.type"),
        ({"questions": [DECISIONS[0] | {"examples": []}]}, "questions.0.examples"),
        ({"questions": [DECISIONS[1] | {"choices": [{"value": "true"}, {"value": True}]}]}, "questions.0.choices"),
        ({"questions": [DECISIONS[2] | {"levels": [{"label": 1}]}]}, "questions.0.levels.0.label"),
        ({"input": [{"role": "user", "content": "a", "images": ["AAAA"]}]}, "input.0.images"),
        ({"input": [{"type": "function_call_output", "call_id": "a", "output": "b"}]}, "input.0"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input.0.content.0"),
    ],
)
def test_what_cannot_be_asked_is_named(client, fields, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.decisions.create(**{"model": "duoscore", "input": "a", "questions": DECISIONS} | fields)
    assert refusal.value.param == param


def test_a_name_may_be_the_number_of_a_question_without_one(client):
    asked = [DECISIONS[0] | {"name": "1"}, {"type": "predicate", "instructions": "?"}]
    assert [x.name for x in client.decisions.create(model="duoscore", input="a", questions=asked).answers] == [
        "1",
        None,
    ]


def test_a_model_is_retrieved_by_any_of_its_names(scripted, client):
    assert [client.models.retrieve(name).id for name in ("triage", "jev-1.14.0")] == ["triage", "jev-1.14.0"]
    with pytest.raises(openai.NotFoundError, match="--served-model-name"):
        client.models.retrieve("gpt/6")
