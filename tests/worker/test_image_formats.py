"""Images in the formats of decision checkpoints, against the hidden states of transformers' multimodal model."""

import json
import shutil
from pathlib import Path

import pictures
import pytest
import tiny
import torch
from duoscore.worker.models.joint import JointHead, JointSizes, _Inputs, _Ragged
from edits import edit
from harness import QUESTIONS, Worker, shares
from pictures import END, START, TOKEN, asset, encoded, noise
from safetensors.torch import load_file, save_file

IMAGE = START + TOKEN + END
SHOWN = [noise(150, 90, 1), noise(40, 70, 2)]
REQUEST = {"state": "The seed trays.", "questions": QUESTIONS, "images": [*map(encoded, SHOWN)]}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return pictures.make("qwen3_5", tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def oracle(base):
    return pictures.Oracle(base)


@pytest.fixture
def folder(base, tmp_path):
    return Path(shutil.copytree(base, tmp_path / "model"))


def slot(folder):
    edit(folder, modeling_overrides={"readout": "slot_lm"})
    return f"{IMAGE * 2}<state>\nThe seed trays.", "prefix_bidir"


def template(folder):
    source = "Ticket: {{ state }}\n{{ question.instructions }} {{ question.options }} Answer:<|mark|>"
    (folder / "decision_template.jinja").write_text(source)
    return f"Ticket: {IMAGE * 2}The seed trays.", "causal"


def pplx_1(folder):
    tiny.add_readout(folder, "causal")
    (folder / "decision_config.json").write_text('{"temperature": 1}')
    return f"user\n{IMAGE * 2}State:", "causal"


def pplx_4(folder):
    pplx_1(folder)
    settings = dict(format_version=2, temperature=1, attention_mode="noncausal_full_attention")
    (folder / "decision_config.json").write_text(json.dumps(settings))
    (folder / "joint_config.json").write_text('{"version": 4}')
    return f"user\n{IMAGE * 2}State:", "noncausal_full_attention"


def assert_cold_and_cached(worker, request, expected):
    for _ in range(3):
        assert shares(worker.score(request)["K"]) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("family", [slot, template, pplx_1, pplx_4])
def test_lettered_formats(folder, oracle, family):
    (opening, attention), expected = family(folder), {}
    readout = folder / "readout.safetensors"
    with Worker(folder) as worker:
        assert worker.ready.k.format == family.__name__.partition("_")[0]
        for name, prompt in worker.score(REQUEST, _kind="explain")["K"]["prompts"].items():
            assert opening in prompt["text"]
            inputs = oracle.masked(oracle.inputs(prompt["text"], SHOWN), attention, prompt.get("state_tokens"))
            if readout.exists():
                logits = load_file(readout)["weight"][: len(prompt["options"])] @ oracle.hidden(inputs)[-1]
            else:
                logits = oracle.logits(inputs)[prompt["label_ids"]]
            expected |= zip(((name, each) for each in prompt["options"]), logits.softmax(0).tolist(), strict=True)
        assert_cold_and_cached(worker, REQUEST, expected)


@torch.no_grad()
def test_clef_reads_images_in_its_state_and_in_an_option(folder, oracle):
    """Its head is ours, which `test_deciders` tests against its authors' answers."""
    head = tiny.randomise(JointHead(JointSizes(hidden_size=192, width=64, heads=2, feedforward=96))).eval()
    save_file(head.state_dict(), folder / "joint_head.safetensors")
    (folder / "joint_head_config.json").write_text(head.sizes.model_dump_json())
    question = {"type": "choice", "instructions": "Which?", "criteria": {"like": "As in <a>", "other": None}}
    request = REQUEST | {"questions": {"q": question}, "assets": {"<a>": asset(sample := noise(60, 60, 3))}}
    with Worker(folder) as worker:
        text = worker.score(request, _kind="explain")["K"]["prompts"]["q"]["text"]
        assert f"STATE:\n{IMAGE * 2}\nThe seed trays." in text
        # Clef tokenizes its prompt in pieces, so the ids are ours.
        (prompt,) = worker.prompts(request)
        ids = torch.tensor([*prompt.state, *prompt.rest]).long()
        ids[ids >= len(oracle.tokenizer)] = oracle.model.config.image_token_id
        inputs = oracle.inputs(text, [*SHOWN, sample])
        assert oracle.tokenizer.decode(ids) == oracle.tokenizer.decode(inputs["input_ids"][0])
        like, other, asked = (slice(a, b + 1) for a, b in [*prompt.marks[:, :2], prompt.marks[0, 2:]])
        texts = [oracle.tokenizer.decode(ids[span], skip_special_tokens=True) for span in (like, other, asked)]
        assert texts == ['{"description":"As in ","option_id":"like"}', '{"option_id":"other"}', "Which?"]

        inputs |= {"input_ids": ids[None], "mm_token_type_ids": (ids[None] == 4).int()}
        hidden, words = head.hidden_norm(oracle.hidden(inputs)), oracle.model.lm_head.weight[ids]
        scores = head(
            _Inputs(
                memory=head.memory_projection(hidden)[None],
                padding=None,
                question=hidden[asked].mean(0, keepdim=True),
                last=hidden[-1:],
                type=torch.tensor([1]),
                questions=_Ragged.of([[0]], hidden.device),
                option=torch.stack([hidden[like].mean(0), hidden[other].mean(0)]),
                lexical=torch.stack([words[like].mean(0), words[other].mean(0)]),
                owner=torch.tensor([0, 0]),
                options=_Ragged.of([[0, 1]], hidden.device),
            )
        )
        expected = dict(zip([("q", "like"), ("q", "other")], scores.softmax(0).tolist(), strict=True))
        assert_cold_and_cached(worker, request, expected)
