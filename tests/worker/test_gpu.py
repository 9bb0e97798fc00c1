"""Whole models on a GPU: against transformers, eager and replayed, with patches toggled between requests."""

import numpy as np
import pytest
import tiny
import torch
from duoscore.patches import card
from duoscore.protocol.presets import EXACT, PRESETS
from duoscore.worker.startup.checks import LABELS, sample_prompts
from harness import QUESTIONS, REQUEST, Oracle, Worker, shares
from transformers import AutoConfig, AutoModelForCausalLM

pytestmark = pytest.mark.gpu
GPU = dict(device="cuda", graph_tokens=1024, batch_tokens=1024)
MODELS = [*tiny.OURS, *tiny.VARIANTS, "d3:prefix_bidir:header-v1", "d3:noncausal_full_attention"]


def centred(logits):
    return logits - logits.mean(-1, keepdim=True)


@pytest.mark.parametrize("name", MODELS)
def test_bf16_logits_err_at_most_one_and_a_half_times_as_much_as_transformers_own(checkpoints, name):
    folder = checkpoints(name)
    with Worker(folder, scheme="bf16", **GPU) as worker:
        info, runner = worker.ready.k, worker.service.runners[0]
        skipped = {patch for patch, why in info.skipped_patches.items() if "use its operation" not in why}
        assert skipped <= (set() if card.is_roomy(runner.device) else {"fused_mlp", "long_attention"})
        mode = name.split(":")[1] if ":" in name else "causal"
        rests = [1, 2, 5, 17, 40, 64, 70, 130]
        prompts = sample_prompts(runner.model, 60 if "noncausal" in mode else 300, rests, mode)

        def stock(dtype):
            oracle = Oracle(folder, dtype, "cuda")
            logits = [oracle.logits([*p.state.tolist(), *p.rest.tolist()], 1, mode, len(p.state)) for p in prompts]
            return centred(torch.cat(logits)[:, list(LABELS)])

        exact = stock(torch.float32)
        allowed = 1.5 * (stock(torch.bfloat16) - exact).norm()
        runs = [(EXACT, True, None), (EXACT - {"graph"}, True, None), (EXACT, True, 3), (EXACT, False, None)]
        runs += [(patches, True, None) for patches in PRESETS.values()]
        runs = [(*run, False, 4096) for run in runs]
        # In chunks; then filling the cache and reading it, by a graph and eagerly.
        runs += [(EXACT - {"graph"}, True, None, False, 32)]
        runs += [(patches, True, None, True, 4096) for patches in (EXACT, EXACT, EXACT - {"graph"})]
        for patches, share, ubatch, cache, chunk in runs:
            (outcome,) = worker.reads([prompts], patches, share, ubatch=ubatch, cache=cache, chunk=chunk)
            ours = centred(torch.from_numpy(outcome.values).view(len(prompts), -1))
            assert (ours - exact).norm() <= allowed, (sorted(patches), share, ubatch)
            if share and "noncausal" not in mode:
                assert outcome.route.graph == ("graph" in patches)


@pytest.mark.parametrize("scheme", ["fp8", "fp8-64", "fp8-row", "int8", "int8-block"])
@pytest.mark.parametrize("name", ["gemma4", "qwen3_5"])
def test_each_scheme_drifts_from_fp32_no_more_than_its_plain_torch_rounding_on_the_cpu(checkpoints, name, scheme):
    def logits(presets, **options):
        with Worker(checkpoints(name), **options) as worker:
            runner = worker.service.runners[0]
            prompts = sample_prompts(runner.model, 100, list(range(1, 25)))
            return [centred(torch.from_numpy(worker.reads([prompts], each)[0].values).view(24, -1)) for each in presets]

    (exact,), (on_cpu,) = logits([EXACT], scheme="fp32"), logits([EXACT], scheme=scheme)
    for ours in logits(PRESETS.values(), scheme=scheme, **GPU):
        assert (ours - exact).norm() <= 1.3 * (on_cpu - exact).norm()


@pytest.mark.parametrize("scheme", ["bf16", "fp8", "int8-block", "int4"])
@pytest.mark.parametrize("name", tiny.MIXTURES)
def test_a_mixture_replays_in_a_graph_and_drifts_no_more_than_on_the_cpu(checkpoints, name, scheme):
    """By the median over 21 states of 100 tokens, each shared by four prompts.

    Rounding now and then tips a random router's choice, and one tipped choice in a state moves all its prompts.
    """

    def logits(**options):
        values = []
        with Worker(checkpoints(name), **options) as worker:
            model = worker.service.runners[0].model
            for start in (0, 7, 14):
                batch = [sample_prompts(model, 100, [1, 5, 10, 20]) for _ in range(7)]
                for number, prompts in enumerate(batch, start):
                    prompts[0].state[:] = (prompts[0].state + 101 * number) % model.vocabulary
                first, second = (worker.reads(batch, EXACT) for _ in range(2))
                for one, other in zip(first, second, strict=True):
                    assert np.array_equal(one.values, other.values) and one.route.graph == ("device" in options)
                    assert one.route.computed_tokens == 136
                    values.append(torch.from_numpy(one.values).view(4, -1))
        return centred(torch.cat(values))

    exact = logits(scheme="fp32")
    on_cpu, ours = ((logits(scheme=scheme, **device) - exact).norm(dim=1).median() for device in ({}, GPU))
    assert ours <= 1.5 * on_cpu


@pytest.mark.parametrize("scheme", ["fp32", "bf16", "fp8", "int8"])
def test_two_streams_give_what_each_model_gives_alone(checkpoints, scheme):
    folders = {"K": checkpoints("gemma4"), "U": checkpoints("d3:prefix_bidir:header-v1")}
    with Worker(*folders.values(), target_format="knowline", scheme=scheme, **GPU) as worker:
        for preset in [*PRESETS, "best"]:
            for _ in range(2):  # From here on its state is cached.
                worker.score(REQUEST, _opt=preset)
            both = worker.score(REQUEST, _opt=preset)
            assert worker.score(REQUEST, _opt=preset, _kind="serial")["Duo"] == both["Duo"]
            for role, folder in folders.items():
                assert worker.score(REQUEST, _opt=preset, _kind=f"single_{role.lower()}")[role] == both[role]
                if scheme == "fp32" and preset == "best":
                    assert shares(both[role]) == pytest.approx(Oracle(folder).shares(worker, REQUEST, role), abs=1e-4)
        graphs = scheme in ("bf16", "fp8")
        assert both["optimization"]["k_route"]["graph"] == both["optimization"]["u_route"]["graph"] == graphs
        probed = worker.ask({"_kind": "graph_probe", "tokens": 256})
        assert probed["status"] == ("ok" if graphs else "error")
        if graphs:
            assert max(probed["max_abs_logit_diff"], probed["U"]["max_abs_logit_diff"]) < 0.1
            overlap = probed["overlap"]
            assert overlap["speedup"] == pytest.approx(overlap["serial_ms"] / overlap["concurrent_ms"])
            assert (probed["tokens"], probed["U"]["tokens"]) == (256, 256)


@pytest.mark.parametrize(("name", "scheme"), [("dynamic_rope", "bf16"), ("gpt2", "fp8"), ("llama", "bf16")])
@pytest.mark.parametrize("format", ["chat", "cloze"])
def test_formats_that_read_the_whole_vocabulary_on_both_backends(checkpoints, name, scheme, format):
    with Worker(checkpoints(name), target_format=format, scheme=scheme, **GPU) as worker:
        expected = Oracle(checkpoints(name)).shares(worker, REQUEST)
        assert shares(worker.score(REQUEST)["K"]) == pytest.approx(expected, abs=0.15 if scheme == "fp8" else 0.03)


@pytest.mark.parametrize("scheme", ["bf16", "fp8", "fp8-64", "fp8-row", "int8-block"])
@pytest.mark.parametrize("name", ["gemma4", "qwen3_5"])
def test_changing_a_requests_neighbours_changes_none_of_its_bits(checkpoints, name, scheme):
    with Worker(checkpoints(name), scheme=scheme, **GPU) as worker:
        runner = worker.service.runners[0]
        batch = [sample_prompts(runner.model, state, [1, 9, 30]) for state in (70, 100, 5)]
        for patches in (EXACT, EXACT - {"graph"}):
            before = worker.reads(batch, patches)
            for prompts in (batch[0], batch[2]):
                for tokens in (prompts[0].state, *(prompt.rest for prompt in prompts)):
                    tokens[:] = (tokens * 7 + 1) % 49152
            after = worker.reads(batch, patches)
            assert np.array_equal(before[1].values, after[1].values)
            assert not np.array_equal(before[0].values, after[0].values)


def test_requests_in_flight_together_get_their_own_answers(checkpoints):
    requests = [{"state": f"{n} trays " * (1 + 9 * n), "questions": QUESTIONS} for n in range(40)]
    with Worker(checkpoints("qwen3_5"), checkpoints("gemma4"), scheme="bf16", scorer_format="chat", **GPU) as worker:
        alone = [worker.score(request) for request in requests]
        together = [reply.result(120) for reply in [worker.submit(request) for request in requests]]
    for one, other in zip(alone, together, strict=True):
        assert shares(other["Duo"]) == pytest.approx(shares(one["Duo"]), abs=0.03)


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4", "llama"])
def test_one_graph_serves_64_cached_prefixes_or_generations(checkpoints, name):
    with Worker(checkpoints(name), target_format="chat", scheme="bf16", cache_bytes="1GiB", device="cuda") as worker:
        rubric, short = "the trays " * 100, {"late": QUESTIONS["late"]}
        requests = [{"_system": rubric, "state": f"{n} late" * 150, "questions": short} for n in range(70)]
        cold = [worker.score(request, _cache=False) for request in requests]
        for _ in range(2):
            worker.together(requests)
        warm = worker.together(requests)
        for one, other in zip(cold, warm, strict=True):
            assert shares(other["K"]) == pytest.approx(shares(one["K"]), abs=0.03)
        assert warm[0]["optimization"]["batch_requests"] >= 64
        assert warm[0]["optimization"]["k_route"]["graph"]

        streams = [{"_kind": "generate", "prompt": f"{rubric}{n}", "max_tokens": 40} for n in range(70)]
        for reply in worker.together(streams):
            assert reply["optimization"]["batch_requests"] >= 64 and reply["optimization"]["k_route"]["graph"]


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4"])
def test_a_prefix_comes_back_from_the_host_as_it_left(checkpoints, name):
    request = {"state": "the seed trays were late " * 300, "questions": QUESTIONS}
    with Worker(checkpoints(name), target_format="chat", scheme="bf16", host_cache_bytes="64MiB", **GPU) as worker:
        for opt in ("best", sorted(EXACT - {"graph"})):
            _, on_device = (worker.score(request, _opt=opt) for _ in range(2))
            worker.service.memory.release()
            restored = worker.score(request, _opt=opt)
            assert (restored["optimization"]["k_route"]["cache_tier"], restored["K"]) == ("host", on_device["K"])


def test_heads_that_no_kernel_serves_run_eagerly_in_torch(tmp_path):
    config = AutoConfig.for_model("llama", **tiny.BASE | {"head_dim": 48})
    tiny.save(AutoModelForCausalLM.from_config(config), tmp_path)
    with Worker(tmp_path, target_format="chat", scheme="bf16", **GPU) as worker:
        info = worker.ready.k
        assert {"fast_attention", "fused_rope", "graph"} <= info.skipped_patches.keys() & info.fallbacks.keys()
        assert "in torch" in info.fallbacks["fast_attention"] and "fast_attention" not in worker.ready.patches
        assert shares(worker.score(REQUEST)["K"]) == pytest.approx(Oracle(tmp_path).shares(worker, REQUEST), abs=0.03)


@pytest.mark.parametrize(("head", "attention"), [(128, "causal"), (256, "prefix_bidir"), (512, "causal")])
def test_long_attention_gives_what_tree_attention_does_within_the_predicted_memory(tmp_path, head, attention):
    config = AutoConfig.for_model("llama", **tiny.BASE | {"head_dim": head})
    tiny.save(AutoModelForCausalLM.from_config(config), tmp_path)
    with Worker(tmp_path, target_format="chat", scheme="bf16", **GPU) as worker:
        if not (card.is_hopper(device := torch.device("cuda")) and card.is_roomy(device)):
            pytest.skip("needs a Hopper card")
        assert "long_attention" in worker.ready.patches
        prompts = sample_prompts(worker.service.runners[0].model, 6000, [1, 9, 200], attention)
        (tree,) = worker.reads([prompts], EXACT - {"graph", "long_attention"})
        before = torch.cuda.memory_allocated()
        (long,) = worker.reads([prompts], EXACT)
        assert not np.array_equal(long.values, tree.values)
        assert long.values == pytest.approx(tree.values, abs=0.1)
        reply = worker.score({"state": "the seed trays were late " * 1000, "questions": QUESTIONS}, _cache=False)
        assert reply["peak_bytes"] - before <= reply["optimization"]["k_route"]["predicted_bytes"]


def test_a_small_model_takes_many_questions_in_several_graphs(checkpoints):
    questions = {str(n): {"type": "noul", "instructions": f"{n} " + "were the trays late " * 50} for n in range(50)}
    with Worker(checkpoints("llama"), target_format="chat", scheme="bf16", device="cuda") as worker:
        request = {"state": "s", "questions": questions, "_cache": False}
        replayed, eager = worker.score(request), worker.score(request, _opt=sorted(EXACT - {"graph"}))
    routes = [reply["optimization"]["k_route"] for reply in (replayed, eager)]
    assert [(route["passes"], route["graph"]) for route in routes] == [(2, True), (1, False)]
    assert shares(replayed["K"]) == pytest.approx(shares(eager["K"]), abs=0.03)
