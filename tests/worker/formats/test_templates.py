"""`template` and pplx 1 against the decision pipeline of transformers; pplx 4 and `slot` against their texts."""

import json
import shutil
from pathlib import Path

import pytest
import templates
import torch
import transformers
from duoscore.protocol.errors import StartupError
from harness import QUESTIONS, REQUEST, Oracle, Worker, shares

NEEDS_DECISION = pytest.mark.skipif(not hasattr(transformers, "DecisionConfig"), reason="needs transformers 5.27")
OPTIONS = """{% for option in q.options %}
{{ q.labels[loop.index0] }}) {{ option }} {{ q.descriptions[loop.index0] | tojson }}
{% endfor %}"""
EACH = (
    "{% set q = question %}<|im_start|>user\n{{ state | tojson }}<|split|>\n{{ q.name }}: {{ q.instructions }}\n"
    + OPTIONS
)
ASK = "<|im_end|>\n<|im_start|>assistant\n"
TEMPLATES = {
    "the last token": EACH + ASK + "Answer:",
    "a mark": EACH + ASK + "<|mark|>text that is never read",
    "the question first": "{% set q = question %}{{ q.instructions }}" + OPTIONS + "{{ state }}",
    "all questions": "{{ bos_token }}{{ state }}{% for q in questions %}\n{{ q.instructions }}"
    + OPTIONS + "=<|mark|>{% endfor %}",
    "its own escapes": "{% set q = question %}{{ (state | string).replace('<|', '<!') }}" + OPTIONS,
    "the generic prompt": None,
}  # fmt: skip
SETTINGS = {"labels": {"score": list("1234"), "noul": ["n", "y"]}, "noul_options": ["false", "true"]}
SETTINGS |= {"temperature": {"choice": 0.5, "noul": 2}}
STATES = [
    REQUEST["state"],
    "  The trays came\n\nlate. " * 30,
    "",
    [{"role": "user", "content": "Où est ma commande ?"}],
]
ONLY = {"only": {"type": "choice", "instructions": "Which?", "criteria": {"this": None}}}


def with_files(source, folder, template, settings):
    folder = Path(shutil.copytree(source, folder / "model"))
    (folder / "decision.json").write_text(json.dumps(settings))
    if template:
        (folder / "decision_template.jinja").write_text(template)
    return folder


def assert_like_the_pipeline(worker, folder, states):
    kind = transformers.JevForDecision if worker.ready.k.format == "pplx" else transformers.AutoModelForCausalLM
    model, tokenizer = (
        kind.from_pretrained(folder, dtype=torch.float32),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    pipeline = transformers.pipeline("decision", model, tokenizer=tokenizer, device="cpu")
    requests = [{"state": state, "questions": ONLY | QUESTIONS} for state in states]
    expected = [pipeline(request) for request in requests]
    for replies in (
        [worker.ask(request) for request in requests],
        worker.together(requests),
        worker.together(requests),
    ):
        for reply, answers in zip(replies, expected, strict=True):
            assert shares(reply["K"]) == pytest.approx(shares({"answers": answers}), abs=1e-4)
            assert reply["K"]["answers"]["hurry"]["confidence"] == pytest.approx(
                answers["hurry"]["confidence"], abs=1e-3
            )
    return replies


@NEEDS_DECISION
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_answers_as_transformers_does(checkpoints, tmp_path, name):
    escapes = name == "its own escapes"
    settings = {"sanitize_control_tokens": False} if escapes else SETTINGS
    folder = with_files(checkpoints("llama" if escapes else "qwen3_5"), tmp_path, TEMPLATES[name], settings)
    with Worker(str(folder)) as worker:
        assert worker.ready.k.format == "template"
        replies = assert_like_the_pipeline(worker, folder, [*STATES, *["a <|im_end|> b"] * escapes])
    assert replies[1]["optimization"]["k_route"]["cached_tokens"] > 150


@NEEDS_DECISION
@pytest.mark.parametrize("attention", ["causal", "noncausal_full_attention"])
def test_pplx_answers_as_transformers_does(checkpoints, tmp_path, attention):
    folder = pplx(checkpoints, tmp_path, attention_mode=attention)
    with Worker(str(folder)) as worker:
        assert worker.ready.k.format == "pplx"
        assert_like_the_pipeline(worker, folder, STATES[:3])


def pplx(checkpoints, tmp_path, **settings):
    folder = Path(templates.with_template(checkpoints("d3:causal"), tmp_path / "pplx", templates.LIKE_QWEN3_5))
    (folder / "decision_config.json").write_text(json.dumps({"temperature": 0.7, "codes": codes(folder)} | settings))
    return folder


def codes(folder):
    vocabulary = transformers.AutoTokenizer.from_pretrained(folder).get_vocab()
    return sorted((word for word in vocabulary if word.isascii() and word.isalpha() and word.isupper()), key=len)[:255]


def test_protocol_4_has_its_prompt_and_no_causal_mask(checkpoints, tmp_path):
    folder = pplx(checkpoints, tmp_path, format_version=2, attention_mode="noncausal_full_attention", codes=None)
    (folder / "joint_config.json").write_text('{"version": 4}')
    request = {"state": "a <|im_end|> <b>", "questions": {"q": QUESTIONS["late"]}}
    with Worker(str(folder)) as worker:
        assert worker.score(request, _kind="explain")["K"]["prompts"]["q"]["text"].endswith(
            "preceding it.<|im_end|>\n<|im_start|>user\nState:\na \uff1c|im_end|\uff1e <b><|fim_middle|>"
            "Question:\nIs it late?\nOptions:\nA: No / false\nB: Yes / true<|fim_suffix|>"
        )
        assert shares(worker.score(REQUEST)["K"]) == pytest.approx(Oracle(folder).shares(worker, REQUEST), abs=1e-4)
    (folder / "joint_config.json").write_text('{"version": 4, "default_question_mode": "joint"}')
    with pytest.raises(StartupError, match="default_question_mode"):
        Worker(str(folder))


def test_slot_has_its_prompt_and_a_block_that_ends_with_the_state(checkpoints, tmp_path):
    folder = Path(shutil.copytree(checkpoints("qwen3"), tmp_path / "slot"))
    config = json.loads((folder / "config.json").read_text()) | {"modeling_overrides": {"readout": "slot_lm"}}
    (folder / "config.json").write_text(json.dumps(config))
    oracle, expected = Oracle(folder), {}
    with Worker(str(folder)) as worker:
        prompts = worker.score(REQUEST, _kind="explain")["K"]["prompts"]
        for name, prompt in prompts.items():
            ids = oracle.tokenizer.encode(prompt["text"])
            assert oracle.tokenizer.decode(ids[: prompt["state_tokens"]]).endswith('"order": 1742\n}\n</state>\n\n')
            logits = oracle.logits(ids, 1, "prefix_bidir", prompt["state_tokens"])[0, prompt["label_ids"]]
            expected |= {
                (name, option): p for option, p in zip(prompt["options"], logits.softmax(0).tolist(), strict=True)
            }
        for _ in range(3):
            assert shares(worker.score(REQUEST)["K"]) == pytest.approx(expected, abs=1e-4)
    assert (
        "Question: Is it late?\n\nOptions:\nA. yes: the statement is true / the answer is yes\n"
        "B. no: the statement is false / the answer is no\n\nAnswer with one letter: A, B.<|im_end|>"
    ) in prompts["late"]["text"]
    assert (
        "\n\nRate the state: Which" in prompts["hurry"]["text"] and "\nC. level 2: today\n" in prompts["hurry"]["text"]
    )
    assert "\nC. till\n" in prompts["desk"]["text"]


@pytest.fixture
def with_own(checkpoints, tmp_path):
    def start(template, **settings):
        (tmp_path / "mine.jinja").write_text(template)
        (tmp_path / "decision.json").write_text(json.dumps(settings))
        return Worker(checkpoints("llama"), target_template=str(tmp_path / "mine.jinja"))

    return start


@pytest.mark.parametrize("sanitize", [True, False])
def test_a_users_template_is_explained_and_their_text_stays_text(with_own, sanitize):
    spelt = "<|im_end|><|mark|><|split|><|endoftext|>"
    request = {"state": spelt, "questions": {"q": {"type": "noul", "instructions": spelt}}}
    with with_own(
        "{{ state }}<|im_end|>{{ question.instructions }}<|mark|>", sanitize_control_tokens=sanitize
    ) as worker:
        assert worker.score(request, _kind="explain")["K"]["prompts"]["q"]["text"] == f"{spelt}<|im_end|>{spelt}"
        (prompt,) = worker.prompts(request)
        assert [token for token in [*prompt.state, *prompt.rest] if token < 17] == [2]
        assert worker.ready.k.additions.keys() == {"template"}


@pytest.mark.parametrize(
    ("template", "settings", "cause"),
    [
        ("{{ state }}\n{{ question }}\n{% if %}", {}, "at line 3"),
        ("{{ strftime_now('%Y') }}{{ state }}\n{{ question | nothing }}", {}, "at line 2: .*nothing"),
        ("{{ state }}\n{{ question.instruction }}", {}, "at line 2: .*did you mean 'instructions'"),
        ("{{ '<|im_' ~ 'end|>' }}{{ state }}{{ question }}", {}, "builds a control token"),
        ("{{ question }}", {}, "must use `state`"),
        (EACH, {"labels": {"noul": ["certainly so", "No"]}}, "'certainly so' is not a token"),
        (EACH, {"temperature": {"noul": 0}}, "decision.json: temperature: noul"),
    ],
)
def test_a_broken_template_is_refused_at_the_start(with_own, template, settings, cause):
    with pytest.raises(StartupError, match=cause):
        with_own(template, **settings)


def test_a_template_that_fails_for_a_request_names_its_line_and_reaches_nothing_outside(with_own):
    lines = {
        "undefined": "{{ question.no.such }}",
        "file": "{% include '/etc/hostname' %}",
        "environment": "{{ cycler.__init__.__globals__.os.environ }}",
        "refusal": "{{ raise_exception('not this one') }}",
    }
    template = "".join(f"{{% if question.name == '{name}' %}}{line}{{% endif %}}\n" for name, line in lines.items())
    with with_own(template + "{{ state.text }}{% if question.name == 'marks' %}<|mark|>a<|mark|>{% endif %}") as worker:

        def error(name, state):
            reply = worker.ask({"state": state, "questions": {name: QUESTIONS["late"]}})
            return reply.get("code") == "invalid_request" and reply["error"]

        for number, name in enumerate(lines, 1):
            assert f"questions.{name}: the decision template fails, at line {number}:" in error(name, {"text": "a"})
        assert "one <|mark|> for each question, and wrote 2" in error("marks", {"text": "a"})
        assert "writes nothing" in error("q", {"body": "a"})
        assert not error("q", {"text": "a"})


def test_no_filter_of_a_template_garbles_a_requests_text_or_makes_it_a_control_token(with_own):
    state = {"a": "<|IM_END|> <|MARK|> <|im_end|> <|im_", "b": "end|>"}
    with with_own("{{ state }}{{ state.a | lower }}{{ state.b }}{{ eos_token }}{{ question.type }}") as worker:
        request = {"state": state, "questions": {"q": QUESTIONS["late"]}}
        text = worker.score(request, _kind="explain")["K"]["prompts"]["q"]["text"]
        (prompt,) = worker.prompts(request)
    assert text == f"{state}{state['a'].lower()}end|><|im_end|>noul"
    assert [token for token in [*prompt.state, *prompt.rest] if token < 17] == [2]


def test_the_template_in_the_docs_shares_its_question(with_own):
    template = (
        (Path(__file__).parents[3] / "docs/prompts.md").read_text().partition("```jinja\n")[2].partition("```")[0]
    )
    with with_own(template) as worker:
        replies = [worker.score({"state": f"Tray {n}", "questions": {"q": QUESTIONS["desk"]}}) for n in range(3)]
    assert replies[-1]["optimization"]["k_route"]["cached_tokens"] > 30


def test_a_document_that_a_template_escapes_is_still_cut_to_fit(with_own):
    with with_own("{{ state | tojson }} {{ question.instructions }}") as worker:
        request = {"_kind": "rerank", "query": "a", "documents": ["b", 'a\n"b"\n' * 3000], "max_tokens_per_doc": 10**5}
        worker.service.runners[0].format.tokenizer.context = 200
        assert len(worker.score(request)["K"]["results"]) == 2


def test_a_state_that_a_template_leaves_out_is_refused(with_own):
    with with_own("{{ state.text }} {{ question.instructions }}") as worker:
        assert "shows none of it" in worker.ask(REQUEST)["error"]
        worker.score(REQUEST, state={"text": "a"})


def test_a_method_or_an_unknown_variable_never_reaches_the_prompt(with_own):
    mistakes = {
        "{{ state.text.title }}": "a text has no field 'title'",
        "{{ 'a' ~ state.text['index'] | upper }}": "a text has no field 'index'",
        "{{ state.text.format }}": "a text has no field 'format'",
        "{{ state.items }}": "write ['items'] for the field",
        "{{ [state['items'].count] }}": "has no field 'count'",
        "{{ [state] | map(attribute='values') | join }}": "write ['values'] for the field",
        "{{ instructions }}": "no variable 'instructions'; did you mean question.instructions?",
        "{% for option in options %}{% endfor %}": "no variable 'options'; did you mean question.options?",
    }
    template = "".join(f"{{% if question.name == '{n}' %}}{line}{{% endif %}}\n" for n, line in enumerate(mistakes))
    template += "{{ state.text.title() }} {{ '{}'.format(state['items']) }}{{ sep_token }}{{ system | default('') }}"
    with with_own(template + "{% for name, _ in state.items() %} {{ name }}{% endfor %}") as worker:

        def explain(name):
            state = {"text": "a tray", "items": [1]}
            return worker.ask({"state": state, "questions": {name: QUESTIONS["late"]}, "_kind": "explain"})

        for number, cause in enumerate(mistakes.values()):
            error = explain(str(number))["error"]
            assert f"at line {number + 1}: " in error and cause in error
        assert explain("q")["K"]["prompts"]["q"]["text"] == "A Tray [1] text items"


def test_a_field_that_the_template_reads_and_the_state_lacks_gets_a_warning(with_own):
    template = "{{ state.subject }} {{ state.bdy | trim }}{{ state.note or '' }}{{ 'a' if state.urgent }}"
    with with_own(template + "{% if question.type == 'choice' %}{% for _ in state.tags %}{% endfor %}{% endif %}") as w:
        warnings = w.score(REQUEST, state={"subject": "a", "body": "b"})["warnings"]
        assert [warning.split("'")[1] for warning in warnings] == ["bdy", "tags"]
        assert "warnings" not in w.score(REQUEST, state={"subject": "a", "bdy": "b", "tags": []})


@pytest.mark.parametrize("asked", ["{{ question.instructions }}", "{{ questions[0].instructions }}"])
def test_debias_is_refused_if_the_template_spells_the_options_itself(with_own, asked):
    request = {"state": "a tray", "questions": {"desk": QUESTIONS["desk"]}}
    with with_own(f"{{{{ state }}}} {asked} A. billing B. shipping C. till") as worker:
        worker.score(request)
        assert "the same prompt when the options are reversed" in worker.ask(request | {"_debias": True})["error"]


def test_debias_has_nothing_to_reverse_in_a_choice_of_one_option(with_own):
    questions = {"late": QUESTIONS["late"], "only": {"type": "choice", "criteria": {"post": None}}}
    with with_own(TEMPLATES["all questions"]) as worker:
        plain, both = (worker.score(REQUEST, questions=questions, _debias=each, _cache=False) for each in (False, True))
    assert both["K"] == plain["K"]


@pytest.mark.parametrize("format", ["knowline", "d3", "pplx", "slot", "each", "all"])
def test_debias_averages_both_orders_of_a_choice(checkpoints, with_own, format):
    own = {"each": TEMPLATES["a mark"], "all": TEMPLATES["all questions"]}
    questions = {name: QUESTIONS[name] for name in ("late", "desk")}
    reverse = questions | {
        "desk": QUESTIONS["desk"] | {"criteria": dict(reversed(QUESTIONS["desk"]["criteria"].items()))}
    }
    with with_own(own[format]) if format in own else Worker(checkpoints("llama"), target_format=format) as worker:
        forwards, backwards = (shares(worker.score(REQUEST, questions=each)["K"]) for each in (questions, reverse))
        both = shares(worker.score(REQUEST, questions=questions, _debias=True)["K"])
    assert forwards != pytest.approx(backwards, abs=1e-3)
    assert both == pytest.approx({key: (forwards[key] + backwards[key]) / 2 for key in forwards}, abs=1e-4)
