"""A field that could change the answer is read or refused."""

import enum
import json
import string

import pytest
from duoscore.coordinator import Choice
from duoscore.coordinator.api.calls import encode
from duoscore.protocol.errors import InvalidRequest, TooLarge
from duoscore.protocol.link import lines
from duoscore.protocol.requests import OPTIONS, Validator, model_of, validate
from duoscore.protocol.settings import Limits, Settings
from hypothesis import given
from hypothesis import strategies as st
from services import QUESTIONS, request

RERANK = {"_kind": "rerank", "query": "Which?", "documents": ["a"]}
GENERATE = {"_kind": "generate", "prompt": "a"}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (request(system="Be strict."), "system: the option is spelt _system"),
        (request(prompt_order="question-first"), "prompt_order: the option is spelt _prompt_order"),
        (request(deadline_ms=5), "deadline_ms: the option is spelt _deadline_ms"),
        (request(cache=False), "cache: the option is spelt _cache"),
        (request(kind="single_k"), "kind: the option is spelt _kind"),
        (request(promptOrder="question-first"), "promptOrder: unknown field; did you mean _prompt_order?"),
        (request(image="iVBORw0KGgo"), "image: not supported; leave it out, or send a list as `images`"),
        (request(Images=["iVBORw0KGgo"]), "Images: unknown field; did you mean images?"),
        (request(instructions="Be strict."), "instructions: not supported"),
        (request(videos=["a"]), "videos: not supported"),
        (request(audio="a"), "audio: not supported"),
        (request(chat_template_kwargs={"enable_thinking": True}), "chat_template_kwargs: not supported"),
        (request(cache_salt=202), "cache_salt: must be a valid string"),
        (request(cache_slat="a", _cache_salt=None), "cache_slat: unknown field; did you mean _cache_salt?"),
        (request(_cache_salt="a", cache_salt="b"), "cache_salt: it is given twice"),
        (request(questions={"q": QUESTIONS["urgent"] | {"_system": "a"}}), "questions.q: unknown field '_system'"),
        (request(questions={"q": QUESTIONS["urgent"] | {"examples": ["a"]}}), "questions.q: unknown field 'examples'"),
        (GENERATE | {"do_sample": True}, "do_sample: not supported"),
        (request(_stream=True), "_stream: a request with questions does not take it; generate"),
        (GENERATE | {"_debias": True}, "_debias: generate does not take it"),
        (GENERATE | {"system": "Be brief."}, "system: not supported"),
        (GENERATE | {"temprature": 1}, "temprature: unknown field; did you mean temperature?"),
        (GENERATE | {"logit_bias": {"1": 5}}, "logit_bias: not supported"),
        (RERANK | {"raw_scores": True}, "raw_scores: not supported"),
        (RERANK | {"truncation_side": "left"}, "truncation_side: not supported"),
        (RERANK | {"top_k": "1"}, "top_k: must be a valid integer"),
    ],
)
def test_a_field_that_would_be_dropped_is_refused_by_name(fields, message):
    validator = Validator(Limits())
    validator.validate(request(**dict.fromkeys(fields.keys() & {"system", "cache_salt", "instructions"})))
    with pytest.raises(InvalidRequest) as refusal:
        validator.validate(fields)
    assert (str(refusal.value)[: len(message)], refusal.value.field) == (message, message.partition(":")[0])


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (request(cache_salt="a", _cache_salt=None), {"cache_salt": "a"}),
        (request(prompt_cache_key="a", cache_prompt=False), {"cache_salt": "a", "cache": False}),
        (RERANK | {"instruct": "Prose.", "top_k": 1}, {"instruction": "Prose.", "top_n": 1}),
        (RERANK | {"documents": None, "texts": "one", "add_special_tokens": True}, {"documents": ["one"]}),
        (GENERATE | {"max_completion_tokens": 3, "n": 1, "_debias": False}, {"max_tokens": 3}),
    ],
)
def test_other_servers_names_are_read(fields, expected):
    assert dict(validate(fields, Limits())).items() >= expected.items()


@pytest.mark.parametrize("name", ["batch", "priority", "deadline", "cached", "question", "asset", "query", "image_id"])
def test_a_users_own_field_is_ignored_in_a_line_and_refused_by_a_route(name):
    assert validate(request(**{name: "mine"}), Limits()) == validate(request(), Limits())
    with pytest.raises(InvalidRequest, match=f"{name}: unknown field"):
        validate(request(**{name: "mine"}), Limits(), closed=True)
    fields = request(questions={"q": QUESTIONS["urgent"] | {name: "mine"}})
    assert (
        validate(fields, Limits()).questions
        == validate(request(questions={"q": QUESTIONS["urgent"]}), Limits()).questions
    )
    with pytest.raises(InvalidRequest, match=f"unknown field '{name}'"):
        validate(fields, Limits(), closed=True)


@given(st.sampled_from([name for name in OPTIONS if len(name.replace("_", "")) > 8]), st.data())
def test_no_single_slip_in_a_long_options_name_drops_it(option, data):
    base = next(each for each in (request(), GENERATE) if option in model_of(each).wire_fields())
    name = option[data.draw(st.integers(0, 1)) :]
    at, letter = data.draw(st.integers(1, len(name) - 2)), data.draw(st.sampled_from(["", *string.ascii_letters]))
    swapped = name[:at] + name[at + 1] + name[at] + name[at + 2 :]
    slip = data.draw(st.sampled_from([name[:at] + letter + name[at + skip :] for skip in (0, 1)] + [swapped]))
    with pytest.raises(InvalidRequest):
        validate(base | {slip: ["no option takes this"]}, Limits())


@pytest.mark.parametrize("extra", [{"criterion": "a"}, {"weight": 2}])
def test_reaxs_worker_ignores_the_fields_that_it_does_not_know(extra, monkeypatch):
    fields = request(questions={"q": {"type": "noul", **extra}}, system="mine")
    with pytest.raises(InvalidRequest):
        validate(fields, Settings())
    monkeypatch.setenv("REAX_PART_G", "g")
    monkeypatch.setenv("REAX_PART_Q", "q")
    assert validate(fields, Settings()) == validate(request(questions={"q": {"type": "noul"}}), Settings())


def test_a_choice_takes_an_enum_or_a_list_of_names():
    teams, numbered = enum.Enum("Team", {"BILLING": "billing", "TECH": "tech"}), enum.Enum("Team", "billing tech")
    for criteria in (teams, numbered, ["billing", "tech"], ("billing", "tech")):
        for question in (Choice(criteria=criteria), {"type": "choice", "criteria": criteria}):
            asked = validate(json.loads(encode(request(questions=QUESTIONS | {"q": question}))), Limits())
            assert asked.questions["q"].criteria == {"billing": None, "tech": None}
    with pytest.raises(ValueError, match="names an option twice"):
        Choice(criteria=["a", "a"])


JSON = st.recursive(st.text('\\"[{:,a'), lambda inner: st.lists(inner) | st.dictionaries(st.text('\\":'), inner))


@given(JSON)
def test_values_are_counted_without_decoding_them_and_text_is_not(value):
    def count(value):
        inner = [*value, *value.values()] if isinstance(value, dict) else value if isinstance(value, list) else []
        return sum(1 + count(each) for each in inner) + (value in ([], {}))

    assert lines.count_values(json.dumps(["a," * 40_000, value]).encode()) == 2 + count(value)


def test_a_line_of_too_many_values_is_refused_before_it_is_decoded():
    with pytest.raises(TooLarge, match="over 524288 JSON values"):
        lines.decode(b'{"own": [' + b"[]," * 300_000 + b"not JSON", Limits())
