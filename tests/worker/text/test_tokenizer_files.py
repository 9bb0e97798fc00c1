"""Tokenizers and chat templates, in the forms that checkpoints have them."""

import json

import pytest
import sentencepiece
import tiny
from duoscore.worker.text.tokenizer import Tokenizer
from tokenizers import pre_tokenizers
from transformers import AutoConfig, AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

TEXT = "the parcel is late and the card was charged twice"
PLAIN = "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}\n{% endfor %}assistant:"
# As processors' templates do, the first leaves out a content that is text, and the second fails on one.
SELECTS_PARTS = PLAIN.replace(
    "{{ turn.content }}", "{% for part in turn.content | selectattr('type', 'eq', 'text') %}{{ part.text }}{% endfor %}"
)
INDEXES_PARTS = PLAIN.replace("turn.content", "turn.content[0]['text'] + ''")


def test_a_sentencepiece_model_alone_gives_sentencepieces_ids_or_is_refused(tmp_path, monkeypatch):
    with (tmp_path / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([TEXT] * 9), model_writer=file, model_type="bpe", vocab_size=300,
            byte_fallback=True, normalization_rule_name="identity", minloglevel=2,
        )  # fmt: skip
    AutoConfig.for_model("llama").save_pretrained(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    expected = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model")).encode(TEXT + " été")
    assert Tokenizer(tmp_path, 100).encode(TEXT + " été").tolist() == expected

    miscast = AutoTokenizer.from_pretrained(tmp_path)
    miscast.backend_tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    monkeypatch.setattr(AutoTokenizer, "from_pretrained", lambda *_, **__: miscast)
    with pytest.raises(ValueError, match=r"converts its tokenizer\.model wrongly"):
        Tokenizer(tmp_path, 100)


def test_a_wordpiece_vocabulary_alone_gives_transformers_ids(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "##d", "charge", "the", "parcel", "is", "late"]
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer"}')
    AutoConfig.for_model("gpt2", tokenizer_class="BertTokenizer").save_pretrained(tmp_path)
    expected = AutoTokenizer.from_pretrained(tmp_path).encode(TEXT, add_special_tokens=False)
    assert Tokenizer(tmp_path, 100).encode(TEXT).tolist() == expected
    assert expected[:4] == [7, 8, 9, 10]


def opened(folder, file, template):
    tiny.save_word_tokenizer(folder, TEXT.split())
    fields = json.loads((folder / file).read_text()) if (folder / file).exists() else {}
    (folder / file).write_text(json.dumps(fields | {"chat_template": template}))
    return Tokenizer(folder, 100)


def named(**templates):
    return [{"name": name, "template": template} for name, template in templates.items()]


@pytest.mark.parametrize(
    ("file", "template", "meant"),
    [
        ("chat_template.json", PLAIN, PLAIN),
        ("chat_template.json", SELECTS_PARTS, SELECTS_PARTS),
        ("tokenizer_config.json", INDEXES_PARTS, INDEXES_PARTS),
        ("tokenizer_config.json", named(tool_use="tools", default=PLAIN), PLAIN),
        ("tokenizer_config.json", named(only=PLAIN), PLAIN),
    ],
    ids=["legacy file", "selects parts", "indexes parts", "several with a default", "one with a name"],
)
def test_a_template_that_transformers_can_render_is_used(tmp_path, file, template, meant):
    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": TEXT}]
    parts = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
    (expected,), _ = render_jinja_template([turns if meant is PLAIN else parts], chat_template=meant)
    assert opened(tmp_path, file, template).render(turns) == [expected]
    assert TEXT in expected


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("\n{% for turn in %}", "line 2"),
        ("{{ raise_exception('Needs tools') }}", "Needs tools"),
        ("assistant:", "the turn's text is left out"),
        (named(rag=PLAIN, tool_use=PLAIN), "templates are rag, tool_use; save one"),
    ],
)
def test_a_template_that_cannot_be_used_says_why(tmp_path, template, cause):
    with pytest.raises(ValueError, match=cause):
        opened(tmp_path, "tokenizer_config.json", template)
