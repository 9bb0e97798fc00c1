"""A request's text reaches the model, unchanged and as text, or its caller is told."""

import functools
import json
import logging
from pathlib import Path

import pytest
import templates
import tiny
import torch
from duoscore.protocol.checkpoints.folder import locate
from duoscore.protocol.errors import InvalidRequest
from duoscore.protocol.requests import validate
from duoscore.protocol.settings import Limits
from duoscore.worker.formats.chat import Chat
from duoscore.worker.formats.knowline import ASK
from duoscore.worker.requests.detokenize import Detokenizer
from duoscore.worker.requests.likelihood import _encode
from duoscore.worker.text.chat_template import SLOT
from duoscore.worker.text.tokenizer import Tokenizer
from harness import Oracle, Worker, shares
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

QUESTIONS = {"q": {"type": "noul", "instructions": "Is it late?"}}
ASK_TURN = {"role": "user", "content": f"{ASK}\n\nQuestion: Is it late?\nOptions:\nA. Yes: yes\nB. No: no"}
CALL = {"id": "c1", "type": "function", "function": {"name": "track", "arguments": {"parcel": 17}}}
FAMILIES = ("qwen", "gemma")


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


class Model:
    """A worker in the knowline format, and transformers' tokenizer for the same folder."""

    def __init__(self, folder):
        self.worker, self.stock = Worker(folder, target_format="knowline"), AutoTokenizer.from_pretrained(folder)

    def explain(self, state, **fields):
        return self.worker.ask(dict(state=state, questions=QUESTIONS, _kind="explain", _read_twice=False) | fields)

    def text(self, state, **fields):
        return self.explain(state, **fields)["K"]["prompts"]["q"]["text"]

    def expected(self, turns):
        options = dict(tokenize=False, add_generation_prompt=True, enable_thinking=False)
        return self.stock.apply_chat_template([*turns], **options) + "Answer:"

    def control_tokens(self, state):
        (prompt,) = self.worker.prompts({"state": state, "questions": QUESTIONS})
        return [token for token in (*prompt.state, *prompt.rest) if token in self.stock.added_tokens_decoder]

    def generate(self, messages):
        return self.worker.ask(dict(_kind="generate", messages=messages, max_tokens=1, return_token_ids=True))


@pytest.fixture(scope="module")
def family(checkpoints, tmp_path_factory):
    sources = {"qwen": templates.LIKE_QWEN3_5, "gemma": templates.LIKE_GEMMA4}
    folder = tmp_path_factory.mktemp("families")
    made = {
        name: Model(templates.with_template(checkpoints("llama"), folder / name, sources[name])) for name in FAMILIES
    }
    yield made
    for model in made.values():
        model.worker.__exit__()


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """From a template to a tokenizer that is quick to load, and transformers' own."""

    @functools.cache
    def make(template):
        backend = Backend(models.BPE())
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
        trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
        backend.train_from_iterator(["Answer: A B C Yes No"], trainer)
        backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
        backend.add_tokens(list(templates.ADDED_TOKENS))
        folder = tmp_path_factory.mktemp("small")
        PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template).save_pretrained(folder)
        return Tokenizer(folder, 8192), AutoTokenizer.from_pretrained(folder)

    return make


def chat_prompt(tokenizer, **fields):
    """The `chat` format's prompt, as text and as ids."""
    ((asked,),) = Chat(tokenizer, None).ask_all([validate({"state": "s", "questions": QUESTIONS} | fields, Limits())])
    return tokenizer.reveal(asked.draft.head.text + asked.draft.tail), [*asked.prompt.state, *asked.prompt.rest]


RECORDS = {
    "text for content": ([{"role": "user", "text": "It is late"}], "-\n  role: user\n  text: It is late"),
    "an object": ([turn("user", {"note": "late"})], "-\n  role: user\n  content:\n    note: late"),
    "a person": ([{"name": "A", "role": "admin"}], "-\n  name: A\n  role: admin"),
    "a role alone": ([{"role": "user"}], "- role: user"),
    "a number": ([turn("user", 17)], "-\n  role: user\n  content: 17"),
    "a list": ([turn("user", ["eggs"])], "-\n  role: user\n  content:\n    - eggs"),
    "null content": ([turn("user", None, body="late")], "-\n  role: user\n  content: None\n  body: late"),
    "empty content": ([turn("user", "", body="late")], "-\n  role: user\n  content: \n  body: late"),
    "a role that is no text": ([turn(3, "late")], "-\n  role: 3\n  content: late"),
    "under messages": (
        {"messages": [{"role": "user", "text": "late"}]},
        "messages:\n  -\n    role: user\n    text: late",
    ),
    "a part without text": (
        [turn("user", [{"type": "text", "value": "late"}])],
        "-\n  role: user\n  content:\n    -\n      type: text\n      value: late",
    ),
}


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(("state", "flat"), RECORDS.values(), ids=RECORDS)
def test_objects_with_a_role_that_are_no_chat_are_flattened(family, name, state, flat):
    model = family[name]
    assert model.text(state) == model.expected([turn("user", flat), ASK_TURN])
    assert "warnings" not in model.explain(state)
    assert model.text(state, _read_twice=True).count(flat) == 2


CHATS = {
    "plain": [turn("system", "Be fair."), turn("user", " It is late. "), turn("assistant", "Sorry."), turn("user", "")],
    "parts": [turn("user", parts("It is ", "late."))],
    "a tool": [turn("assistant", None, tool_calls=[CALL]), turn("tool", "lost", tool_call_id="c1")],
    "qwen's thought": [turn("user", "Where?"), turn("assistant", "<think>\nHm.\n</think>\n\nIn Ely.")],
    "gemma's thought": [turn("user", "Where?"), turn("assistant", parts("<|channel>thought\nHm.<channel|> In Ely."))],
}


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("chat", CHATS)
def test_a_chat_is_shown_as_transformers_shows_it(family, name, chat):
    model = family[name]
    assert model.text(CHATS[chat]) == model.expected([*CHATS[chat], ASK_TURN])
    assert ("Hm." in model.text(CHATS[chat])) == ("thought" in chat and not chat.startswith(name))
    assert "warnings" not in model.explain(CHATS[chat])


def test_system_turns_are_joined_where_the_template_takes_only_one(family):
    state = [turn("system", "Be fair.", name="policy"), turn("system", "Be brief."), turn("assistant", "Hello.")]
    qwen, gemma = family["qwen"], family["gemma"]
    assert qwen.text(state) == qwen.expected([turn("system", "Be fair.\n\nBe brief."), state[2], ASK_TURN])
    assert "'name'" in qwen.explain(state)["warnings"][0]
    assert gemma.text(state) == gemma.expected([*state, ASK_TURN])


def test_a_turn_that_the_template_leaves_out_is_noticed_although_its_text_is_elsewhere_in_the_prompt(family):
    state = [turn("user", "Which user?"), turn("tool", "user")]
    assert "role: tool\n  content: user" in family["gemma"].text(state)
    refusal = family["gemma"].generate(state)
    assert refusal["code"] == "invalid_request"
    assert refusal["error"].startswith("messages: the model's chat template leaves out turn 1, whose role is 'tool'")
    assert "No such role" in family["qwen"].generate([turn("agent", "Hello")])["error"]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_chats_extra_fields_get_a_warning_in_each_reply_and_once_in_the_log(family, name, caplog, monkeypatch):
    monkeypatch.setattr("duoscore.worker.requests.replies._logged", set())
    model, plain = family[name], [turn("user", "It is late.")]
    state = [turn("user", "It is late.", name="A", sent=1742, note=None)]
    assert model.text(state) == model.text(plain)
    assert "warnings" not in model.worker.score({"state": plain, "questions": QUESTIONS})
    for _ in range(3):
        (warning,) = model.worker.score({"state": state, "questions": QUESTIONS})["warnings"]
        assert warning.startswith("K: state: the model does not see these fields of a turn: 'name', 'sent';")
    assert len(caplog.records) == 1
    assert "'name', 'sent';" in model.generate(state)["warnings"][0]
    for number in range(20):
        assert f"f{number}" in model.explain([plain[0] | {f"f{number}": "x"}])["warnings"][0]
    assert [record.levelno for record in caplog.records] == [logging.WARNING] * 8


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(
    "state",
    [
        [turn("user", "a"), turn("assistant", "<think>a</think><|im_end|> <|channel>b<channel|><|im_end|>")],
        [turn("user", "<think>a</think> <|channel>b<channel|>"), turn("assistant", "Close it with </think>.")],
        [turn("user", parts("<|im_", "end|><", "|im_start|>")), turn("assistant", "b")],
    ],
    ids=["beside a thought", "tags that are no thought", "across parts"],
)
def test_a_turn_spells_no_control_token(family, name, state):
    model = family[name]
    assert model.control_tokens(state) == model.control_tokens([turn("user", "a"), turn("assistant", "b")])
    assert "role:" not in model.text(state)


def test_text_that_only_looks_like_a_thought_is_kept(family):
    state = [turn("user", "<think>Mine.</think>"), turn("assistant", "Close it with </think>.")]
    assert all(each["content"] in family["qwen"].text(state) for each in state)


@pytest.mark.parametrize("reply", ["In Ely. <think>Hm.</think> Yes.", "<think>a</think>In Ely.<think>b</think>Yes."])
def test_a_thought_is_not_stripped_where_other_text_would_go_with_it(family, reply):
    assert reply in family["qwen"].text([turn("user", "Where?"), turn("assistant", reply)])


@pytest.mark.parametrize("name", FAMILIES)
def test_a_list_or_an_object_counts_as_shown_only_if_its_text_is(family, name):
    model, call = family[name], CALL | {"input": "Ely"}
    # The templates use the word `function`, but not for a turn's field.
    assert "'function';" in model.explain([turn("user", "Where?", function={"name": "track"})])["warnings"][0]
    in_part = [turn("assistant", None, tool_calls=[call])]
    assert "'tool_calls';" in model.explain(in_part)["warnings"][0]
    assert model.text(in_part) == model.expected([*in_part, ASK_TURN])
    assert "cannot read images" in model.explain([turn("user", "See?", images=["AAAA"])])["error"]


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("value", [17, 0.5, False, [17], {"cents": 17}])
def test_a_number_in_a_tool_call_is_shown_or_warned_of(family, name, value):
    model, call = family[name], CALL | {"index": 0, "function": {"name": "pay", "arguments": {"sum": value}}}
    shown = [turn("assistant", None, tool_calls=[call])]
    assert "warnings" not in model.explain(shown) and model.text(shown) == model.expected([*shown, ASK_TURN])
    assert (
        "'tool_calls';" in model.explain([turn("assistant", None, tool_calls=[call | {"sum": value}])])["warnings"][0]
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_text_named_index_in_a_tool_call_is_warned_of_if_it_is_left_out(family, name):
    state = [turn("assistant", None, tool_calls=[CALL | {"index": "orders"}])]
    assert "orders" not in family[name].text(state)
    assert "'tool_calls';" in family[name].explain(state)["warnings"][0]


@pytest.mark.parametrize("arguments", [{"id": 4711}, {"type": "refund"}, {"rows": [{"index": 3}]}])
def test_every_argument_of_a_tool_call_is_shown_or_warned_of(family, checkpoints, tmp_path, arguments):
    state = [turn("assistant", "Wait.", tool_calls=[CALL | {"function": {"name": "find", "arguments": arguments}}])]
    for model in family.values():
        assert "warnings" not in model.explain(state) and model.text(state) == model.expected([*state, ASK_TURN])
    names = "{% for call in turn.tool_calls or [] %}{{ call.function.name }}{% endfor %}{{ turn.content"
    source = templates.PLAIN.replace("{{ turn.content", names)
    model = Model(templates.with_template(checkpoints("llama"), tmp_path / "model", source))
    with model.worker:
        assert "'tool_calls';" in model.explain(state)["warnings"][0]


def test_generate_strips_earlier_thoughts_as_transformers_does(family):
    model, chat = family["qwen"], [*CHATS["qwen's thought"], turn("user", "Sure?")]
    expected = model.stock.apply_chat_template(chat, add_generation_prompt=True, enable_thinking=False)["input_ids"]
    reply = model.generate(chat)
    assert (reply["prompt_token_ids"], "warnings" in reply) == (expected, False)


def test_a_template_that_rewrites_text_is_worked_around_or_reported(checkpoints, tmp_path):
    template = templates.PLAIN.replace(
        "turn.content", "turn.content.replace('/quiet' if turn.role == 'system' else '\\n\\n\\n', '\\n') | trim"
    ).replace("| trim", "| replace('secret', '')")
    model = Model(templates.with_template(checkpoints("llama"), tmp_path / "model", template))
    with model.worker:
        assert "content: Be /quiet" in model.text([turn("system", "Be /quiet")])
        assert "user\na\nb<|im_end|>" in model.text("a\n\n\nb")
        assert model.explain("a secret")["error"].startswith("state: the model's chat template rewrites")
        (warning,) = model.generate([turn("user", "a"), turn("system", "Be /quiet")])["warnings"]
        assert warning == "messages.1: the model's chat template rewrote this turn's text"


@pytest.mark.parametrize(
    ("template", "start"),
    [
        (templates.PLAIN, "<|im_start|>system\nuser<|im_end|>"),
        (templates.PLAIN.replace("in messages", "in messages if turn.role != 'system'"), "<|im_start|>user\nuser\n\n"),
        ("{{ raise_exception('No') if messages[1] }}" + templates.PLAIN, "<|im_start|>user\nuser\n\n"),
        (
            templates.PLAIN.replace("turn.content", "turn.content.lstrip('us')"),
            "<|im_start|>user\nuser\n\n",
        ),
        (templates.PLAIN.replace("in messages", "in messages | reverse"), "<|im_start|>user\nuser\n\n"),
    ],
    ids=["shown", "left out", "refused", "cut", "after the user's turn"],
)
def test_the_system_text_comes_first_whatever_the_template_does_with_it(small, template, start):
    text, _ = chat_prompt(small(template)[0], _system="user")
    assert text.startswith(start)
    assert 'Text: "s"' in text


def test_a_template_that_repeats_the_users_turn_is_refused_in_words(small):
    with pytest.raises(InvalidRequest, match="repeats the text of a turn"):
        Chat(small(templates.PLAIN * 2)[0], None)


def test_a_thought_that_the_template_opens_is_closed_for_labels_and_left_open_for_generating(small):
    ours, stock = small(templates.OPENS_A_THOUGHT)
    text, ids = chat_prompt(ours)
    assert text.endswith("\n<think>\n\n</think>\n\nAnswer:")
    assert ids == stock.encode(text)
    chat = [turn("user", "Hello")]
    (text,), _, _ = ours.template.render(chat, may_think=True)
    assert ours.encode(text).tolist() == stock.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


def test_a_prompt_does_not_depend_on_the_date(small):
    ours, _ = small("Today is {{ strftime_now('%d %b %Y') }}." + templates.PLAIN)
    assert ours.render([turn("user", SLOT)])[0].startswith("Today is 26 Jul 2024.")


def test_ordinary_added_tokens_keep_their_ids_and_control_tokens_are_spelt_out(small):
    ours, stock = small(templates.PLAIN)
    assert ours.encode("a<table> b").tolist() == stock.encode("a<table> b")
    assert len(ours.encode("<table>")) == 1
    for control in {*templates.ADDED_TOKENS, "<|im_end|>"} - {"<table>"}:
        ids = ours.encode(control).tolist()
        assert len(ids) > 1
        assert stock.decode(ids) == control


def test_a_unigram_vocabulary_does_not_give_control_tokens_to_text(tmp_path):
    backend = Backend(models.Unigram([("<unk>", 0), ("</s>", 0), *((letter, -5) for letter in "</s>a")], 0))
    backend.add_special_tokens(["<unk>", "</s>"])
    template = "{% for turn in messages %}{{ turn.content }}</s>{% endfor %}"
    PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template).save_pretrained(tmp_path)
    ours = Tokenizer(tmp_path, 100)
    (text,) = ours.render([turn("user", "a</s>")])
    assert [backend.id_to_token(id) for id in ours.encode(text)] == [*"a</s>", "</s>"]


@pytest.mark.parametrize(
    "fields",
    [
        {"images": ["data:image/png;base64,AAAA"]},
        {"state": "<a>", "assets": {"<a>": {"type": "image", "data_base64": "AAAA"}}},
        {"_kind": "generate", "messages": [turn("user", "a", images=["AAAA"])]},
        {"state": [turn("user", [{"image_url": {"url": "AAAA"}}])]},
    ],
)
def test_a_model_without_a_tower_refuses_images(family, fields):
    worker, request = family["qwen"].worker, {"state": "s", "questions": QUESTIONS}
    # The same questions and names of fields have been accepted before.
    for harmless in ({"images": []}, {"assets": {"cash": 5}}):
        worker.score(request | harmless)
    reply = worker.ask(request | fields)
    assert reply["code"] == "invalid_request" and reply["error"].endswith("since it has no vision tower")


@pytest.fixture(scope="module")
def smol():
    with Worker(str(locate(tiny.SMOL))) as worker:
        yield worker


def test_a_format_that_flattens_a_chat_warns_of_its_sounds(smol):
    state = [turn("user", [{"type": "audio_url", "audio_url": {"url": "a.wav"}}])]
    reply = smol.score({"state": state, "questions": QUESTIONS, "_kind": "explain"})
    assert "url: a.wav" in reply["K"]["prompts"]["q"]["text"]
    assert reply["warnings"][0].startswith("K: state: turn 0 has a part such as a sound")


def test_cloze_warns_where_the_prior_cancels_the_question_and_can_do_without_it(smol):
    def ask(state, instructions, options, **fields):
        question = {"type": "choice", "instructions": instructions, "criteria": dict.fromkeys(options)}
        return smol.score({"state": state, "questions": {"q": question}}, **fields)

    capital = "What is the capital of France?", ["Berlin", "Paris", "Madrid"]
    for state in ("Geography quiz", ""):
        (warning,) = ask(state, *capital)["warnings"]
        assert warning.startswith("K: questions.q: the state barely moves the scores")
        reply = ask(state, *capital, _prior=False)
        assert (reply["K"]["answers"]["q"]["choice"], reply["options"]) == ("Paris", {"_prior": False})
        assert "warnings" not in reply
    assert "warnings" not in ask("My parcel is a week late.", "Who handles it?", ["billing", "shipping"])

    prompt = ask("", *capital, _kind="explain")["K"]["prompts"]["q"]
    scores = Oracle(str(locate(tiny.SMOL))).label_scores(prompt)
    expected = (scores / torch.tensor([2 * len(label) for label in prompt["label_ids"]])).softmax(0)
    assert list(shares(reply["K"]).values()) == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.fixture(scope="module")
def sentencepiece(checkpoints, tmp_path_factory):
    """A tiny model whose tokenizer, like Llama 2's, adds a space before a text and drops it when decoding."""
    folder = Path(templates.with_template(checkpoints("llama"), tmp_path_factory.mktemp("sp") / "m", templates.PLAIN))
    backend = Backend(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    backend.train_from_iterator(["the letters are a b c\n", "letter s"], trainers.BpeTrainer(show_progress=False))
    # Whichever token the model picks is a word that starts with a space.
    vocabulary = backend.get_vocab()
    vocabulary |= {f"▁w{id}": id for id in range(len(vocabulary), tiny.BASE["vocab_size"])}
    merges = [tuple(merge) for merge in json.loads(backend.to_str())["model"]["merges"]]
    backend.model = models.BPE(vocabulary, merges)
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
    return folder


def test_a_prompt_and_its_generated_text_are_the_decoded_ids(sentencepiece):
    stock, prompt = AutoTokenizer.from_pretrained(sentencepiece), "the letters are"
    with Worker(str(sentencepiece), target_format="cloze") as worker:
        reply = worker.score({"_kind": "generate", "prompt": prompt, "max_tokens": 4, "return_token_ids": True})
        ours = worker.service.runners[0].format.tokenizer
    assert reply["text"].startswith(" ")
    assert prompt + reply["text"] == stock.decode(reply["prompt_token_ids"] + reply["token_ids"])

    # A chat's reply starts a text, and a stop string may start with the space.
    for follows, stops, expected in ((False, [], "a b"), (True, [], " a b"), (True, [" a"], "")):
        text = Detokenizer(ours, [], stops, follows)
        text.add(stock.encode("a b"))
        assert text.release(final=False) + text.release(final=True) == expected

    # A continuation that is encoded alone gains no space.
    request = validate({"_kind": "loglikelihood", "context": "the letter", "continuations": ["s", " s"]}, Limits())
    context, labels, _ = _encode(ours, request, len(stock))
    assert [stock.decode([*context, *label]) for label in labels] == ["the letters", "the letter s"]
