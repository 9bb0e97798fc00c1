import json
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pictures
import pytest
import torch
from duoscore.bench import baselines, needle
from duoscore.bench.__main__ import app
from duoscore.bench.floor import Necessary, experts_ms, gemms_ms
from duoscore.bench.prompts import Prompts, Sample
from duoscore.bench.routing import experts_reached
from duoscore.bench.studies import Study
from duoscore.bench.workloads import FILES, WORKLOADS, Prose
from duoscore.protocol.settings import ModelSpec, Settings
from duoscore.worker.engine.prompt import Prompt
from duoscore.worker.loading.checkpoint import Checkpoint
from duoscore.worker.loading.model import build
from duoscore.worker.loading.schemes import SCHEMES
from harness import Worker
from services import serving
from transformers import AutoModel, AutoTokenizer
from typer.testing import CliRunner


def prompts(mode):
    state = np.array([1, 2, 3], np.int32)
    return [Prompt("q", state, np.array(rest, np.int32), [[0]], mode) for rest in ([4, 5], [4, 6])]


@pytest.mark.parametrize(
    ("mode", "keys"),
    [("causal", [1, 2, 3, 4, 5, 5]), ("prefix_bidir", [3, 3, 3, 5, 5, 5, 5]), ("noncausal_full_attention", [5] * 10)],
)
def test_the_floor_counts_each_distinct_token_and_the_keys_it_sees(mode, keys):
    assert sorted(Necessary.of(prompts(mode)).keys) == keys


def test_the_floors_attention_stops_at_the_window(checkpoints):
    with Worker(checkpoints("gemma4")) as worker:
        need = Necessary.of([Prompt("q", np.zeros(99, np.int32), np.zeros(1, np.int32), [[0]])])
        # The full layer is the last, in which only the row that is read attends.
        pairs = {"sliding": sum(min(n, 24) for n in range(1, 101)), "full": 100}
        flops = 4 * 4 * (2 * 64 * pairs["sliding"] + 128 * pairs["full"])
        assert need.attention_ms(worker.service.runners[0].model) == pytest.approx(flops / 600e9)


def test_the_floor_reads_the_experts_that_are_reached_or_else_does_their_arithmetic(checkpoints):
    model = build(Checkpoint.open(checkpoints("granitemoe")), SCHEMES["bf16"], torch.device("cpu"), None)
    # Two layers of six experts, of which a token takes two. The last layer runs on the rows that are read.
    expert = 3 * 192 * 80
    assert experts_ms(model, 1, 1) == pytest.approx(1e3 * 2 * (2 * expert * 2) / 3e12)
    assert experts_ms(model, 10**6, 1) == pytest.approx(1e3 * (10**6 * 2 * expert * 2 / 550e12 + 2 * expert * 2 / 3e12))
    assert gemms_ms(model, [(32, 1)])[0] > experts_ms(model, 32, 1)


def test_a_request_reaches_the_experts_that_transformers_routes_it_to(checkpoints):
    folder, tokens = checkpoints("granitemoe"), np.array([5, 900], np.int32)
    with Worker(folder) as worker:
        reached = experts_reached(worker.service.runners[0], [Prompt("q", tokens[:1], tokens[1:], [[0]])])
    model, chosen = AutoModel.from_pretrained(folder), set()
    experts = next(module for name, module in model.named_modules() if name.endswith(".experts"))
    experts.register_forward_pre_hook(lambda _, arguments: chosen.update(arguments[1].flatten().tolist()))
    model(torch.from_numpy(tokens)[None].long())
    assert reached == len(chosen) / 6


@pytest.mark.parametrize(("times", "kept"), [([2, 1], "grouped_mm"), ([1, 2], "eager")])
def test_the_baseline_keeps_its_fastest_experts(checkpoints, monkeypatch, times, kept):
    stock, times = baselines._Stock(AutoModel.from_pretrained(checkpoints("granitemoe"))), iter(times)
    monkeypatch.setattr(baselines, "_ms", lambda *_: next(times))
    stock.choose_experts([5, 900, 7])
    assert stock.model.config._experts_implementation == kept


def test_each_request_has_a_new_state_of_about_the_workloads_size_and_of_thousands_of_words(checkpoints):
    tokenizer = AutoTokenizer.from_pretrained(checkpoints("llama"))
    prose = Prose(tokenizer.backend_tokenizer)
    states = [WORKLOADS["document"].request(prose, seed)["state"] for seed in range(9)]
    lengths, words = {len(tokenizer.encode(state)) for state in states}, " ".join(states).split()
    assert len({state[:60] for state in states}) == 9 == len(lengths)
    assert 3600 <= min(lengths) < max(lengths) <= 4405
    assert len(set(words)) > 5000
    assert 1.1 < sum(lengths) / len(words) < 1.4


def test_the_shared_baseline_runs_the_state_once_and_a_common_opening_not_at_all(checkpoints, monkeypatch):
    tokens, forward = [], baselines._Stock._forward

    def counted(self, rows, *arguments, **options):
        tokens.append(sum(map(len, rows)))
        return forward(self, rows, *arguments, **options)

    monkeypatch.setattr(baselines._Stock, "_forward", counted)
    monkeypatch.setattr(baselines, "_ms", lambda run, _: (tokens.clear(), run(), sum(tokens))[2])
    monkeypatch.setitem(sys.modules, "fla", None)
    prompts = [[5] * 20 + [6] * 30 + [n] * 4 for n in range(3)]
    samples = {"request": Sample(prompts, 20), "rows": Sample(prompts, 50, are_rows=True)}
    measured = baselines.measure(ModelSpec("K", checkpoints("llama")), "cpu", samples)
    assert list(measured.values()) == [(3 * 54, 30 + 3 * 4), (54, 4)]


@pytest.fixture(scope="module")
def peer(checkpoints):
    with serving("--target", checkpoints("llama"), "--device=cpu") as served:
        yield served


def test_a_file_workload_goes_through_the_score_command(checkpoints, peer, tmp_path):
    options = ["--target", checkpoints("llama"), "--target-format=chat", "--workloads=labels", "--requests=60"]
    command = [sys.executable, "-m", "duoscore.bench", *options, "--no-baselines", "--json", tmp_path / "out.json"]
    shown = subprocess.check_output([*command, "--peer", peer.url, "--peer-way=prefix-list"], text=True)
    (row,) = json.loads((tmp_path / "out.json").read_text())["files"]
    assert (row["rows"], row["computed tokens a row"] < 60, row["cached"] > 700) == (60, True, True)
    assert f"{row['peer']['ms']:,.2f}" in shown
    assert "the common prefix first, then up to 64 prompts a call" in shown
    assert subprocess.check_output([*command[:3], "--saved", tmp_path / "out.json"], text=True) == shown


def test_rows_are_in_the_default_order_and_so_share_no_question(checkpoints):
    prompts = Prompts.open(Settings.of(target=checkpoints("llama"), target_format="chat"))
    rows, bulk = (prompts.sample(replace(FILES[name], requests=3), 0, "K") for name in ("rows", "bulk"))
    assert rows.opening + 10 < bulk.opening


def test_the_command_writes_results_and_draws_them(checkpoints, peer, tmp_path):
    bench, out = [sys.executable, "-m", "duoscore.bench"], tmp_path / "results.json"
    options = ["--target", checkpoints("qwen3_5"), "--target-format=chat", "--workloads=six,long", "--requests=2"]
    subprocess.run([*bench, *options, "--load=six", "--steady=1", "--peer", peer.url, "--json", out], check=True)
    results = json.loads(out.read_text())
    (latency,) = results["latencies"]
    assert 0 < latency["baselines"]["shared_ms"] <= latency["baselines"]["per_question_ms"]
    assert 350 < latency["distinct_tokens"]["K"] < 450
    assert [row["patch"] for row in results["contributions"]] == ["miner_ba", "state_once"]
    shown = subprocess.run([*bench, "--saved", out, "--chart", tmp_path / "chart.svg"], capture_output=True, text=True)
    assert f"{latency['median_ms']:,.2f}" in shown.stdout
    assert latency["peer"]["way"] in shown.stdout and len(latency["peer"]["trials_ms_per_1000_tokens"]) == 5
    assert all(bar in (tmp_path / "chart.svg").read_text() for bar in ("hardware floor", "<!-- peer -->"))


@pytest.mark.parametrize("lacks", [(), ("peer", "experts_reached")], ids=["second release", "first release"])
def test_the_results_of_earlier_releases_are_shown_drawn_and_saved_whole(tmp_path, lacks):
    results = json.loads(Path(__file__).with_name("released.json").read_text())
    (latency,) = results["latencies"] = [{k: v for k, v in results["latencies"][0].items() if k not in lacks}]
    (saved := tmp_path / "saved.json").write_text(json.dumps(results), "utf-8-sig")
    shown = CliRunner().invoke(app, f"--saved {saved} --chart {tmp_path}/chart.svg --json {tmp_path}/again.json")
    figures = [latency["median_ms"], *latency["baselines"].values(), results["throughput"]["requests_per_s"]]
    assert all(f"{figure:,.2f}" in shown.stdout for figure in figures)
    assert "transformers, shared state" in (tmp_path / "chart.svg").read_text()
    assert json.loads((tmp_path / "again.json").read_text()) == results


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('{"requests": 5, "direct_ms": 1.5, "zmq_added_ms": 0.25, "http_added_ms": 2.0}', "0.25"),
        ('{"format_version": 1, "cache": []}', ""),
        ('{"format_version": 1, "latencies": [1]}', "is damaged"),
        ('{"format_version": 2}', "a later release"),
        ("[]", "was not written by"),
        ('{"format_version": 1, "laten', "is not JSON"),
    ],
)
def test_other_saved_files_are_shown_or_refused_with_the_cause(tmp_path, text, said):
    (saved := tmp_path / "saved.json").write_text(text)
    shown = CliRunner().invoke(app, f"--saved {saved}")
    assert said in shown.output and shown.exit_code == 2 * (" " in said)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--chart out.txt", "must end in .png"),
        ("--json .", "is a folder"),
        ("--saved none.json", "No such file"),
        ("--saved none.json --overhead", "only one of"),
        ("--overhead --workloads rows", "go with no other workload"),
        ("--study cache --chart out.png", "--chart draws workloads"),
        ("--study sparse --device cpu", "timed on a CUDA device"),
        ("--peer localhost", "compares one model"),
        ("--peer localhost --target model", "needs a URL like"),
    ],
)
def test_options_that_cannot_work_are_refused_before_the_run(options, cause, tmp_path):
    command = [sys.executable, "-m", "duoscore.bench", *options.split()]
    refused = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert refused.returncode == 2
    assert cause in refused.stderr


def test_a_needle_lies_at_its_depth_and_the_wrong_options_nowhere():
    request = needle.request(2000, [0.9, 0.25], 0, lambda text: len(text.split()))
    words = request["state"].split()
    assert len(words) == pytest.approx(2000, abs=20)
    for name, depth in (("0", 0.9), ("1", 0.25)):
        gold = request["gold"][name]
        assert words.index(f"{gold}.") / len(words) == pytest.approx(depth, abs=0.02)
        assert [option for option in request["questions"][name]["criteria"] if option in request["state"]] == [gold]


def test_the_study_of_images_times_a_new_image_and_a_cached_one(tmp_path):
    settings = Settings.of(target=pictures.make("qwen3_5", tmp_path), target_format="chat", device="cpu")
    with closing((study := Study(settings, replace(WORKLOADS["six"], requests=1))).session.service):
        new, cached = study.run("images")
    assert (new["tower runs"], cached["tower runs"]) == (1, 0)
    assert new["computed tokens"] > cached["computed tokens"] + 400 and new["transformers"] > 0


def test_the_studies_run_and_write_their_tables(checkpoints, tmp_path):
    models = ["--target", checkpoints("qwen3_5"), "--drafter", checkpoints("llama"), "--host-cache-bytes=64MiB"]
    options = ["--target-format=d3", "--drafter-format=d3", "--workloads=follow-up", "--lengths=700", "--requests=1"]
    command = [sys.executable, "-m", "duoscore.bench", *models, *options]
    command += ["--study=memory,cache,needle,decode,mixed,sampling"]
    subprocess.run([*command, "--sparse-threshold=0.3", "--json", tmp_path / "out.json"], check=True)
    tables = json.loads((tmp_path / "out.json").read_text())
    assert [row["predicted MiB"] is None for row in tables["memory"]] == [False, False, True]
    assert {row["state"] for row in tables["cache"]} == {700}
    cold = tables["cache"][0]["computed tokens"]
    assert [(row["from"], row["computed tokens"] > cold - 200) for row in tables["cache"]] == [
        *[("cold", True), ("device", False), ("host", False)]
    ]
    assert [row["blocks kept"] < 1 for row in tables["needle"]] == [False, True]
    assert [row["drafts"] for row in tables["decode"]] == [0, 4]
    assert len(tables["mixed"]) == 7
    assert [(row["generations"], row["times greedy"] == 1) for row in tables["sampling"]] == [(1, 1), (1, 0), (1, 0)]


def test_a_study_whose_request_is_refused_says_why_and_shows_its_finished_rows(checkpoints):
    command = [sys.executable, "-m", "duoscore.bench", "--target", checkpoints("llama"), "--target-format=chat"]
    for study, has_rows in (("mixed", False), ("memory", True)):
        options = [f"--study={study}", "--max-tokens=1000", "--lengths=100,2000"]
        refused = subprocess.run([*command, *options], capture_output=True, text=True)
        assert refused.returncode == 2 and "choose other sizes" in refused.stderr
        assert ("single_k" in refused.stdout) == has_rows
