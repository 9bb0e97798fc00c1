"""`generate` and `loglikelihood`, against transformers."""

import json
import shutil
from collections import Counter
from concurrent.futures import Future
from pathlib import Path
from unittest.mock import Mock

import pytest
import tiny
import torch
from duoscore.protocol.checkpoints.folder import locate
from duoscore.worker.models.readout import Head
from duoscore.worker.models.sampling import SamplingParams, tops
from harness import REQUEST, Oracle, Worker
from safetensors.torch import load_file, save_file
from scipy.stats import chisquare
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

PROMPTS = ["The trays", "a", "one two three " * 30]


def generate(worker, prompt, **fields):
    return worker.score({"_kind": "generate", "prompt": prompt, "return_token_ids": True, "max_tokens": 20} | fields)


def greedy(oracle, ids, count):
    ids = torch.tensor([ids], device=oracle.device)
    out = oracle.model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)
    return out[0, ids.shape[1] :].tolist()


@pytest.mark.parametrize("reading", ["normalised", "tops"])
def test_a_likely_tokens_logprob_in_bf16_is_that_of_unrounded_logits(reading):
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(500, 64, generator=generator).bfloat16()
    hidden = (0.4 * weight[:100]).bfloat16()
    exact = hidden.float() @ weight.float().T
    summary = Head(weight)._summary(hidden, 0, Mock(reading=reading, draws={}, alternatives=1))
    assert (summary[:, 0] - exact.logsumexp(1)).abs().max() < 1e-3


def changed(folder, to, change):
    shutil.copytree(folder, to)
    weights = load_file(Path(to) / "model.safetensors")
    save_file({name: change(name, tensor) for name, tensor in weights.items()}, Path(to) / "model.safetensors")
    return str(to)


def lively(folder, to, gain=1.0, noise=0.0):
    """With smaller embeddings a tied random model does not just repeat itself. With noise it drafts, often wrongly."""
    generator = torch.Generator().manual_seed(1)

    def change(name, tensor):
        tensor = tensor / 16 if "embed" in name else tensor * 16 * gain if name == "model.norm.weight" else tensor
        return tensor * (1 + noise * torch.randn(tensor.shape, generator=generator)) if "mlp" in name else tensor

    return changed(folder, to, change)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["qwen3_5", "gemma4", "dynamic_rope"])
def test_greedy_output_is_transformers_with_drafts_accepted_and_rejected(
    checkpoints, tmp_path, monkeypatch, name, device
):
    # So that a generation outgrows its room often enough for its pages to be merged and its window to move on.
    monkeypatch.setattr("duoscore.worker.requests.generation._SPARE_TOKENS", 2)
    target, drafter = (lively(checkpoints(name), tmp_path / f"{n}", 0.5, n) for n in (0, 0.1))
    oracle, drafted, accepted = Oracle(target), 0, 0
    with Worker(target, drafter=drafter, device=device, scheme="fp32") as worker:
        for prompt in PROMPTS:
            reply = generate(worker, prompt)
            assert reply["prompt_token_ids"] == oracle.tokenizer.encode(prompt)
            assert reply["token_ids"] == greedy(oracle, reply["prompt_token_ids"], 20)
            assert reply["text"] == oracle.tokenizer.decode(reply["token_ids"], skip_special_tokens=True)
            assert len(set(reply["token_ids"])) > 5
            drafted, accepted = drafted + reply["drafted"], accepted + reply["accepted"]
        plain = generate(worker, prompt, _speculate=False)
        assert (plain["token_ids"], plain["drafted"], plain["finish_reason"]) == (reply["token_ids"], 0, "length")
    assert 0 < accepted < drafted


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["bf16", "int4"])
@pytest.mark.parametrize("name", ["qwen3_5", "gemma4"])
def test_steps_replay_as_graphs_and_pick_what_a_whole_pass_would(checkpoints, tmp_path, monkeypatch, name, scheme):
    monkeypatch.setattr("duoscore.worker.requests.generation._SPARE_TOKENS", 8)
    target, drafter = (lively(checkpoints(name), tmp_path / f"{n}", 0.5, n) for n in (0, 0.1))
    with Worker(target, drafter=drafter, device="cuda", scheme=scheme, graph_tokens=256, batch_tokens=256) as worker:
        reply = generate(worker, PROMPTS[2], max_tokens=80)
        assert reply["optimization"]["k_route"]["graph"] and reply["optimization"]["u_route"]["graph"]
        assert 0 < reply["accepted"] < reply["drafted"]
        whole = worker.tops(reply["prompt_token_ids"], reply["token_ids"])
        assert sum(a == b for a, b in zip(whole, reply["token_ids"], strict=True)) > 0.8 * len(whole)


@pytest.mark.parametrize(("device", "scheme"), [("cpu", "fp32"), pytest.param("cuda", "bf16", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["qwen3_5", "gemma4"])
def test_a_drafter_makes_a_rounds_drafts_in_one_step_with_the_targets_noise(
    checkpoints, tmp_path, name, device, scheme
):
    """The drafter is the target, so in fp32 every draft is accepted. The generations end in different rounds."""
    folder = lively(checkpoints(name), tmp_path / "model", 4)
    request = {"_kind": "generate", "seed": 1, "ignore_eos": True}
    requests = [
        request | {"prompt": prompt, "max_tokens": most, "temperature": heat}
        for prompt, most, heat in zip(PROMPTS, (21, 14, 18), (0, 0.9, 0.9), strict=True)
    ]
    with Worker(folder, drafter=folder, device=device, scheme=scheme, graph_tokens=256, batch_tokens=256) as worker:
        replies = worker.together(requests)
    drafted, accepted = (sum(reply[count] for reply in replies) for count in ("drafted", "accepted"))
    assert accepted == drafted == 16 + 10 + 13 if device == "cpu" else accepted > 0.7 * drafted
    for reply in replies:
        assert reply["optimization"]["u_route"]["passes"] < reply["optimization"]["k_route"]["passes"]


def test_samples_follow_the_targets_distribution_and_a_drafter_does_not_change_them(checkpoints, tmp_path):
    target, drafter = (lively(checkpoints("llama"), tmp_path / f"{n}", 12, n) for n in (0, 0.3))
    oracle, count, temperature = Oracle(target), 400, 0.9
    with Worker(target, drafter=drafter, batch_tokens=4096) as worker:
        request = {"_kind": "generate", "prompt": "The trays", "max_tokens": 3, "return_token_ids": True}
        futures = [worker.submit(request | {"temperature": temperature, "seed": seed}) for seed in range(count)]
        replies = [future.result(300) for future in futures]
        for seed in range(5):
            plain = worker.score(request, temperature=temperature, seed=seed, _speculate=False)
            assert plain["token_ids"] == replies[seed]["token_ids"]
        # One prompt, in one batch.
        mixed = [request | {"temperature": heat, "seed": 0} for heat in (0, temperature, 50)]
        assert [each["token_ids"] for each in worker.together(mixed)] == [worker.score(x)["token_ids"] for x in mixed]
        narrow = worker.score(request, temperature=5, top_p=1e-6)
        assert narrow["token_ids"] == worker.score(request)["token_ids"]
    assert 0.1 * count < sum(reply["accepted"] for reply in replies) < 0.9 * count

    # The second token is the drafted one.
    prompt, pairs = replies[0]["prompt_token_ids"], Counter(tuple(reply["token_ids"][:2]) for reply in replies)
    expected = {}
    for p, first in zip(*(oracle.logits(prompt)[0] / temperature).softmax(0).topk(8), strict=True):
        for q, second in zip(*(oracle.logits([*prompt, first])[0] / temperature).softmax(0).topk(8), strict=True):
            if count * p * q >= 5:
                expected[int(first), int(second)] = count * float(p * q)
    seen, wanted = [pairs[pair] for pair in expected], list(expected.values())
    assert len(expected) >= 6
    assert chisquare([*seen, count - sum(seen)], [*wanted, count - sum(wanted)]).pvalue > 0.01


@pytest.mark.parametrize("cuts", [{"top_k": 5}, {"min_p": 0.3}, {"top_k": 9, "top_p": 0.8, "min_p": 0.4}], ids=str)
def test_samples_come_from_the_tokens_that_transformers_keeps(cuts):
    logits = torch.randn(1, 40, generator=torch.Generator().manual_seed(0))
    kept = logits / 0.8
    for name, warper in {"top_k": TopKLogitsWarper, "top_p": TopPLogitsWarper, "min_p": MinPLogitsWarper}.items():
        kept = warper(cuts[name])(None, kept) if name in cuts else kept
    draws = {row: SamplingParams(**{"temperature": 0.8, "top_p": 1, "seed": row} | cuts) for row in range(300)}
    assert set(tops(logits.repeat(300, 1), draws).flatten().tolist()) == set(
        kept[0].isfinite().nonzero().flatten().tolist()
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_min_tokens_and_ignore_eos_are_those_of_transformers(checkpoints, tmp_path, device):
    folder = Path(shutil.copytree(lively(checkpoints("llama"), tmp_path / "lively", 12, 0), tmp_path / "ends"))
    request = {"_kind": "generate", "prompt": "The trays", "max_tokens": 10, "return_token_ids": True}
    with Worker(str(folder), scheme="fp32", device=device) as worker:
        free = worker.score(request)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, free["token_ids"][1]]}))
    prompt = torch.tensor([free["prompt_token_ids"]])
    expected = Oracle(folder).model.generate(prompt, max_new_tokens=10, min_new_tokens=6, do_sample=False)
    with Worker(str(folder), drafter=str(folder), scheme="fp32", device=device) as worker:
        assert len(worker.score(request)["token_ids"]) <= 2
        assert worker.score(request, ignore_eos=True)["token_ids"] == free["token_ids"]
        assert worker.score(request, min_tokens=6)["token_ids"] == expected[0, prompt.shape[1] :].tolist()
        assert worker.score(request, ignore_eos=True, min_tokens=10, stop=free["text"][:2])["text"] == free["text"]
        assert worker.ask(request, min_tokens=11)["code"] == "invalid_request"


@pytest.fixture(scope="module")
def smol():
    with Worker(str(locate(tiny.SMOL))) as worker:
        yield worker, Oracle(str(locate(tiny.SMOL)))


def test_a_chat_ends_at_its_end_token_and_streams_up_to_a_stop_string(smol):
    worker, oracle = smol
    messages = [{"role": "user", "content": "What is the capital of France? Answer in one sentence."}]
    request = {"_kind": "generate", "messages": messages, "return_token_ids": True, "max_tokens": 30}
    whole = worker.score(request)
    assert (
        whole["prompt_token_ids"]
        == oracle.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    )
    assert whole["token_ids"] == greedy(oracle, whole["prompt_token_ids"], 30)
    assert (whole["finish_reason"], whole["text"]) == ("stop", "The capital of France is Paris.")

    parts, done = [], Future()
    line = json.dumps(request | {"stop": ["of Spain", "nce is P"], "_stream": True}).encode()
    worker.service.submit(line, done.set_result, lambda part: parts.append(json.loads(part)))
    reply = json.loads(done.result(60))
    assert "".join(part["text"] for part in parts) == reply["text"] == "The capital of Fra"
    assert [token for part in parts for token in part["token_ids"]] == reply["token_ids"]
    assert reply["optimization"]["k_route"]["cached_tokens"] == len(whole["prompt_token_ids"]) - 1


@pytest.mark.parametrize("name", ["smol", "qwen3_5", "gemma4", "gpt2"])
def test_likelihoods_are_transformers(checkpoints, monkeypatch, name):
    # So that the stock backend takes its logits in several pieces.
    monkeypatch.setattr("duoscore.worker.models.stock._LOGIT_ROWS", 16)
    folder = str(locate(tiny.SMOL)) if name == "smol" else checkpoints(name)
    oracle = Oracle(folder)
    texts = [" Paris", " Paris, on the Seine", " Parisian", "", " a " * 140, " é🙂"]
    with Worker(folder, checkpoints("llama")) as worker:
        for context, spaces in (("The capital of France is", ""), ("The capital of France is", " "), ("", "")):
            given = [text[len(spaces) :] for text in texts if text or not spaces]
            reply = worker.score({"_kind": "loglikelihood", "context": context + spaces, "continuations": given})
            assert len(reply["U"]["results"]) == len(given)
            before = oracle.tokenizer.encode(context) or [oracle.tokenizer.bos_token_id]
            for text, result in zip(given, reply["K"]["results"], strict=True):
                ids = oracle.tokenizer.encode(spaces + text)
                scores = oracle.logits(before + ids[:-1], len(ids) or 1).double().log_softmax(1)[: len(ids)]
                assert result["logprob"] == pytest.approx(scores[range(len(ids)), ids].sum().item(), abs=1e-3)
                assert (result["tokens"], result["is_greedy"]) == (len(ids), scores.argmax(1).tolist() == ids)
            assert name != "smol" or not context or any(each["is_greedy"] for each in reply["K"]["results"])
        echoed = generate(worker, " a b" * 8 + texts[-1], echo=True, logprobs=3, max_tokens=2)["logprobs"]
    scores = oracle.logits(echoed["token_ids"][:-1], len(echoed["token_ids"])).log_softmax(1)
    assert echoed["logprobs"][1:] == pytest.approx(scores[range(len(scores)), echoed["token_ids"][1:]], abs=1e-3)
    assert echoed["top_ids"][1:] == scores.topk(3).indices.tolist()


def test_a_long_generation_does_not_block_scoring_and_frees_its_memory_when_cancelled(checkpoints):
    with Worker(checkpoints("qwen3_5"), cache_bytes=0) as worker:
        begun, ended = Future(), []
        line = json.dumps({"_kind": "generate", "prompt": "a b", "_stream": True}).encode()
        job = worker.service.submit(line, ended.append, lambda _: begun.done() or begun.set_result(None))
        begun.result(60)
        worker.score(REQUEST)
        assert not ended
        job.cancel()
    assert worker.service.memory.cache.live.bytes == 0


def test_what_cannot_generate_is_refused_with_the_reason(checkpoints, tmp_path):
    other = Path(shutil.copytree(checkpoints("llama"), tmp_path / "other"))
    spec = json.loads((other / "tokenizer.json").read_text())
    vocabulary = spec["model"]["vocab"]
    vocabulary["ing"], vocabulary["ed"] = vocabulary["ed"], vocabulary["ing"]
    (other / "tokenizer.json").write_text(json.dumps(spec))
    request = {"_kind": "generate", "prompt": "a", "max_tokens": 2}
    with Worker(checkpoints("llama"), drafter=other) as worker:
        assert "vocabularies differ" in worker.ask(request)["error"]
        assert worker.score(request, _speculate=False)["usage"] == {"input_tokens": 1, "output_tokens": 2}
        assert worker.ask(request, _speculate=False, max_tokens=9000)["code"] == "too_large"
        assert "either `prompt` or `messages`" in worker.ask(request, prompt=None)["error"]
    with Worker(checkpoints("d3:causal")) as worker:
        assert "needs an LM head" in worker.ask(request)["error"]
        assert (
            "needs an LM head"
            in worker.ask({"_kind": "loglikelihood", "context": "a", "continuations": ["b"]})["error"]
        )
