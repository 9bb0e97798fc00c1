"""`--drafter mtp`, against a multi-token-prediction layer that is built from transformers' Qwen3.5 layers."""

import copy
import functools

import pytest
import tiny
import torch
import torch.nn.functional as F
from duoscore.protocol.errors import StartupError
from duoscore.protocol.settings import Settings
from duoscore.worker.cache.spans import new_blocks
from duoscore.worker.engine import memory
from duoscore.worker.models.readout import Head
from edits import GPTQ, edit, edit_tensors, pack_randomly
from harness import Worker
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

SMALL = dict(vocab_size=256, num_hidden_layers=2, layer_types=["linear_attention", "full_attention"])
DRAFTS = 3
GPU = pytest.param("cuda", marks=pytest.mark.gpu)


class Reference(nn.Module):
    def __init__(self, name, **sizes):
        super().__init__()
        kind, options = (tiny.OURS | tiny.MIXTURES)[name]
        options = options | SMALL | dict(tie_word_embeddings=False, mtp_num_hidden_layers=1) | sizes
        self.config = AutoConfig.for_model(kind, **options)
        self.target = AutoModelForCausalLM.from_config(self.config)
        one_layer = options | dict(num_hidden_layers=1, layer_types=["full_attention"])
        self.mtp = mtp = AutoModel.from_config(AutoConfig.for_model(kind, **one_layer))
        mtp.pre_fc_norm_embedding, mtp.pre_fc_norm_hidden = copy.deepcopy(mtp.norm), copy.deepcopy(mtp.norm)
        mtp.fc = nn.Linear(2 * mtp.config.hidden_size, mtp.config.hidden_size, bias=False)
        del mtp.embed_tokens

    def hidden(self, ids):
        return self.target.model(ids, use_cache=False).last_hidden_state

    def predict(self, following, hidden):
        mtp, embedded = self.mtp, self.target.model.embed_tokens(following)
        inputs = mtp.fc(torch.cat([mtp.pre_fc_norm_embedding(embedded), mtp.pre_fc_norm_hidden(hidden)], -1))
        return mtp(inputs_embeds=inputs, use_cache=False).last_hidden_state

    @torch.no_grad()
    def branch(self, ids):
        """The target's pick after `ids`, and the logits of each draft after that."""
        hidden, logits = self.hidden(torch.tensor([ids])), []
        following = [*ids[1:], pick := int(self.target.lm_head(hidden[0, -1]).argmax())]
        for _ in range(DRAFTS):
            hidden = torch.cat([hidden, self.predict(torch.tensor([following]), hidden)[:, -1:]], 1)
            logits.append(self.target.lm_head(hidden[0, -1]))
            following.append(int(logits[-1].argmax()))
        return pick, torch.stack(logits)

    def save(self, folder):
        self.target.save_pretrained(folder)
        tiny.save_word_tokenizer(folder, ["yes", "no"])
        own = {f"mtp.{name}": tensor for name, tensor in self.mtp.state_dict().items()}
        edit_tensors(folder, lambda tensors: tensors.update(own))
        return str(folder)


@pytest.fixture(scope="module")
def random_model(tmp_path_factory):
    @functools.cache
    def make(name):
        reference = tiny.randomise(Reference(name))
        return reference, reference.save(tmp_path_factory.mktemp(name))

    return make


def drafting(folder, **options):
    return Worker(folder, drafter="mtp", **dict(draft_tokens=DRAFTS, scheme="fp32", target_format="cloze") | options)


def request(prompt, count, **fields):
    return dict(_kind="generate", prompt=prompt, max_tokens=count, ignore_eos=True, return_token_ids=True) | fields


def some_ids(count, seed=0):
    return torch.randint(256, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def assert_drafts_as(reference, worker, prompt):
    """In the first three rounds, the branch after each token of the text."""
    seen, top = [], Head.top
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Head, "top", lambda head, x, _: (seen.append((x @ head.weight.T).cpu()), top(head, x, {}))[1])
        reply = worker.score(request(prompt, 3 * DRAFTS + 6))
    ids, drafts = list(prompt), []
    for first in range(0, 3 * DRAFTS, DRAFTS):
        for own, draft in zip(torch.stack(seen[first : first + DRAFTS], 1), [*drafts, None], strict=True):
            pick, logits = reference.branch(ids)
            torch.testing.assert_close(own, logits, atol=2e-4, rtol=0)
            ids.append(pick)
            if pick != draft:
                break
        drafts = logits.argmax(1).tolist()
    assert ids == (prompt + reply["token_ids"])[: len(ids)]
    return reply


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe"])
def test_the_layers_logits_are_the_references(random_model, monkeypatch, name, device):
    # So that pages are merged, and that a long prompt runs in chunks.
    monkeypatch.setattr("duoscore.worker.requests.generation._SPARE_TOKENS", 1)
    monkeypatch.setattr(memory, "_FOR_ONE_JOB", [each._replace(chunk=16) for each in memory._FOR_ONE_JOB])
    reference, folder = random_model(name)
    with drafting(folder, device=device) as worker:
        assert device == "cuda" or not worker.ready.k.fallbacks
        assert_drafts_as(reference, worker, [7])
        # A request of another kind stores the prefix, with the layer's keys and values.
        prompt = some_ids(60)
        for _ in range(2):
            worker.score({"_kind": "loglikelihood", "context": prompt, "continuations": [[1, 2]]})
        reply = assert_drafts_as(reference, worker, prompt)
        assert reply["optimization"]["k_route"]["cached_tokens"] == 59
        assert_drafts_as(reference, worker, some_ids(60, seed=1))
        plain = worker.score(request(prompt, len(reply["token_ids"]), _speculate=False))
        assert (plain["token_ids"], plain["drafted"]) == (reply["token_ids"], 0)


def test_the_layer_of_a_gptq_checkpoint_is_read_packed_or_not(random_model, tmp_path):
    torch.manual_seed(0)
    reference = copy.deepcopy(random_model("qwen3_5")[0])
    tensors = load_file(path := f"{reference.save(tmp_path)}/model.safetensors")
    for name in [name for name in tensors if ".mlp." in name or name == "mtp.fc.weight"]:
        weight = reference.get_parameter(name if name.startswith("mtp") else f"target.{name}")
        weight.data = pack_randomly(tensors, name.removesuffix(".weight"))
    save_file(tensors, path)
    edit(tmp_path, quantization_config=GPTQ)
    with drafting(tmp_path) as worker:
        assert_drafts_as(reference, worker, some_ids(9))
    with drafting(tmp_path, scheme=None) as worker:
        assert (worker.ready.k.scheme, worker.score(request([1, 2], 6))["drafted"] > 0) == ("int4", True)


def test_a_prefix_from_the_host_brings_the_layers_keys_and_values(random_model):
    reference, folder = random_model("qwen3_5")
    with drafting(folder, host_cache_bytes="64MiB") as worker:
        for _ in range(2):
            worker.score(request(prompt := some_ids(40), 1))
        with worker.held():
            worker.service.memory.release()
        assert assert_drafts_as(reference, worker, prompt)["optimization"]["k_route"]["cache_tier"] == "host"


# With period 14, and no token that alone tells the next.
PATTERN = [3, 4, 5, 6, 7, 8, 9, 3, 5, 7, 9, 4, 6, 8]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    torch.manual_seed(0)
    heads = dict(num_attention_heads=2, num_key_value_heads=1, linear_num_key_heads=1, linear_num_value_heads=2)
    model = Reference("qwen3_5", hidden_size=64, intermediate_size=64, **heads)
    optimizer, head = torch.optim.Adam(model.parameters(), 5e-3), model.target.lm_head
    ids = torch.tensor([(PATTERN * 4)[start : start + 32] for start in (0, 4, 7, 11)])
    with torch.enable_grad():
        for _ in range(30):
            state, loss = model.hidden(ids[:, :-1]), 0
            for ahead in range(1, DRAFTS + 2):
                state = state if ahead == 1 else model.predict(ids[:, ahead - 1 : -1], state[:, :-1])
                loss += F.cross_entropy(head(state).mT, ids[:, ahead:])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return model, model.save(tmp_path_factory.mktemp("trained"))


@pytest.mark.parametrize(("device", "scheme"), [("cpu", "fp32"), pytest.param("cuda", "bf16", marks=pytest.mark.gpu)])
def test_a_trained_layers_drafts_are_accepted_and_a_round_is_one_pass(trained, device, scheme):
    with drafting(trained[1], device=device, scheme=scheme, graph_tokens=64, batch_tokens=256) as worker:
        reply = worker.score(request(PATTERN[2:9], 61))
    assert reply["token_ids"] == (PATTERN * 6)[9:70]
    assert reply["accepted"] > 0.8 * reply["drafted"] > 30
    route = reply["optimization"]["k_route"]
    assert "fast_attention" in reply["optimization"]["patches"]
    assert (route["passes"], route["graph"]) == (61 - reply["accepted"], device == "cuda")


def test_a_batch_of_any_requests_gets_the_targets_own_text_beside_a_scorer(trained):
    reference, folder = trained
    requests = [
        request(PATTERN[:5], 20),
        request(PATTERN[:5], 20, temperature=1.5, seed=1, logprobs=2),
        request(PATTERN[:5], 3, echo=True, logprobs=0),
        request(some_ids(20), 12, _cache=False),
        *(request([4], count) for count in (1, 2, 3, 4)),
    ]
    with drafting(folder, scorer=folder, scorer_format="cloze") as worker:
        assert (worker.ready.mode, worker.ready.default_kind) == ("duo", "concurrent")
        assert assert_drafts_as(reference, worker, PATTERN[:5])["accepted"] >= 3 * DRAFTS
        for each, reply in zip(requests, worker.together(requests), strict=True):
            alone, plain = worker.score(each), worker.score(each, _speculate=False)
            assert (reply["token_ids"], reply["accepted"]) == (plain["token_ids"], alone["accepted"])
            assert "temperature" not in each or 0 < reply["accepted"] < reply["drafted"]
            if "logprobs" in each:
                assert reply["logprobs"]["logprobs"] == pytest.approx(plain["logprobs"]["logprobs"], abs=1e-4)
        both = worker.score({"_kind": "loglikelihood", "context": PATTERN, "continuations": [[3, 4], [9]]})
        with_layer, without = ([each["logprob"] for each in both[role]["results"]] for role in "KU")
        assert with_layer == pytest.approx(without, abs=1e-4)


def test_a_generation_that_gives_up_its_lease_drafts_as_before(trained, monkeypatch):
    requests = [request(PATTERN * 9, 12, temperature=0.1, seed=seed, _cache=False) for seed in range(3)]
    with drafting(trained[1], batch_tokens=1024) as worker:
        expected = [worker.score(each) for each in requests]
        runner, own = worker.service.runners[0], worker.service.memory
        monkeypatch.setattr(runner.footprint, "pass_bytes", lambda *_: 0)
        # The prompts fit together, and leave no room for any of them to grow.
        held = sum(block.nbytes for block in new_blocks(runner.model.kinds, 0, 125, 125, 64))
        monkeypatch.setattr(own, "_limit", own.stats().resident_bytes + 3 * held)
        replies = worker.together(requests)
    assert [(x["token_ids"], x["accepted"]) for x in replies] == [(x["token_ids"], x["accepted"]) for x in expected]
    assert replies[-1]["optimization"]["k_route"]["computed_tokens"] > 250


def test_what_has_no_such_layer_fails_at_start_up_with_the_reason(checkpoints, random_model, tmp_path):
    reference, folder = random_model("qwen3_5")
    reference.save(tmp_path)
    edit(tmp_path, mtp_num_hidden_layers=2)
    for target, options, reason in (
        (checkpoints("qwen3_5"), {}, "has no multi-token-prediction layer"),
        (checkpoints("llama"), {}, "is a llama, and only Qwen3.5's"),
        (checkpoints("gpt2"), {}, "runs on the stock backend"),
        (checkpoints("d3:causal"), {"target_format": "d3"}, "no LM head"),
        (tmp_path, {}, "has 2 multi-token-prediction layers"),
    ):
        with pytest.raises(StartupError, match=f"--drafter mtp.*{reason}"):
            drafting(target, **options)
    for options, reason in (
        ({"backend": "stock"}, "leave out --backend stock"),
        ({"drafter_format": "chat"}, "leave out --drafter-format"),
        ({"target": None}, "--drafter needs --target"),
    ):
        with pytest.raises(StartupError, match=reason):
            Settings.of(**dict(target=folder, drafter="mtp") | options)
