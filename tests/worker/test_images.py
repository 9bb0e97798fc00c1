"""Images in tiny checkpoints with random weights, against transformers in fp32."""

from itertools import accumulate

import pictures
import pytest
import torch
from duoscore.protocol.images import PLACEHOLDER
from duoscore.protocol.requests import validate
from duoscore.protocol.settings import Limits
from duoscore.worker.models.base import complete
from duoscore.worker.requests.scoring import prompts_of
from duoscore.worker.vision import tower
from harness import QUESTIONS, REQUEST, Worker, shares
from pictures import END, START, TOKEN, asset, encoded, noise, part, url
from torch.profiler import ProfilerActivity, profile

GPU = torch.cuda.is_available()
DEVICE, CLOSE = (dict(device="cuda", scheme="bf16"), 0.03) if GPU else ({}, 1e-4)
pytestmark = [pytest.mark.gpu] if GPU else []
ROUTES = {"K": "k_route", "U": "u_route"}
NEW = {"red": {"type": "noul", "instructions": "Is any of it red?"}}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {family: pictures.make(family, tmp_path_factory.mktemp(family)) for family in pictures.CONFIGS}


@pytest.fixture(scope="module")
def oracles(folders):
    return {"K": pictures.Oracle(folders["qwen3_5"]), "U": pictures.Oracle(folders["gemma4"])}


@pytest.fixture(scope="module")
def pair(folders):
    formats = dict(target_format="chat", scorer_format="knowline")
    with Worker(folders["qwen3_5"], folders["gemma4"], batch_tokens=4096, **formats, **DEVICE) as worker:
        yield worker


def prompts(worker, request, role="K"):
    """As `explain`, which fails if either model refuses the request."""
    format = worker.service.runners["KU".index(role)].format
    return format.explain(prompts_of(format.ask_all([validate(request, Limits())])[0])).model_dump()["prompts"]


def check(worker, oracles, request, shown, reply=None):
    """Returns each model's route."""
    reply = reply or worker.score(request)
    for role, oracle in oracles.items():
        assert shares(reply[role]) == pytest.approx(oracle.shares(prompts(worker, request, role), shown), abs=CLOSE)
    return [reply["optimization"][ROUTES[role]] for role in oracles]


def towers_ran(routes):
    return [route["computed_images"] for route in routes]


def test_a_tower_loads_with_the_first_image_and_then_counts_as_resident(pair):
    pair.score(REQUEST)
    before = pair.ask({"_kind": "stats"})["memory"]["resident_bytes"]
    assert [runner.tower for runner in pair.service.runners] == [None, None]
    request = REQUEST | {"images": [encoded(noise(40, 40))], "_kind": "single_k", "_cache": False}
    first, second = (pair.score(request)["optimization"]["k_route"]["predicted_bytes"] for _ in range(2))
    assert pair.ask({"_kind": "stats"})["memory"]["resident_bytes"] - before == first - second > 0
    assert pair.service.runners[1].tower is None


@pytest.mark.parametrize("sizes", [[(330, 220)], [(64, 200), (290, 250), (3, 3)]], ids=["one", "several"])
def test_cold_then_cached_equals_transformers(pair, oracles, sizes):
    shown = [noise(*size) for size in sizes]
    request = {"state": "The seed trays.", "questions": QUESTIONS, "images": [url(each) for each in shown]}
    assert towers_ran(check(pair, oracles, request, shown)) == [len(shown)] * 2
    pair.score(request)
    routes = check(pair, oracles, request | {"questions": NEW}, shown)
    assert towers_ran(routes) == [0, 0]
    assert all(route["computed_tokens"] < 50 and route["graph"] == GPU for route in routes)


def test_a_new_text_after_a_cached_image_needs_no_tower(pair, oracles):
    shown = [noise(300, 260, 1)]
    request = {"questions": NEW, "images": [encoded(shown[0])], "state": "one"}
    pair.score(request)
    assert towers_ran(check(pair, {"K": oracles["K"]}, request | {"state": "two"}, shown)) == [0]


def test_images_of_one_size_beside_each_other_beside_text_and_beside_a_broken_one(pair, oracles, monkeypatch):
    # As when a long queue has used up the memory for decoded images.
    monkeypatch.setattr(tower, "_PIXEL_BYTES", 1)
    shown = [[noise(96, 64, 2)], [], [noise(96, 64, 3)], [noise(96, 64, 2), noise(96, 64, 3)], [noise(96, 64, 2)]]
    requests = [
        {"state": f"Tray {number // 4}", "questions": NEW, "images": [*map(encoded, own)], "_read_twice": False}
        for number, own in enumerate(shown)
    ]
    # A long line is read on a second thread without the engine's help, and in order.
    requests = [request | {"note": " " * 2**15} for request in requests]
    broken = requests[0] | {"images": [encoded(pictures.file_of(noise(96, 64))[:-999])]}
    with pair.held():
        replies = [pair.submit(request) for request in requests]
        assert pair.ask(broken)["error"].startswith("images.0: the image is damaged or cut short")
    for request, own, reply in zip(requests, shown, replies, strict=True):
        assert reply.result(60)["optimization"]["batch_requests"] == len(requests)
        check(pair, oracles, request, own, reply.result())


@pytest.mark.parametrize("options", [{"_ubatch": 1}, {"_opt": []}, {"_prompt_order": "question-first"}])
def test_the_tower_runs_once_however_the_questions_run(pair, oracles, options):
    shown, roles = [noise(80, 50, 4)], "K" if "_prompt_order" in options else "KU"
    request = REQUEST | {"images": [encoded(shown[0])], "_cache": False} | options
    reply = pair.score(request, _kind="single_k" if roles == "K" else "concurrent")
    assert towers_ran(check(pair, {role: oracles[role] for role in roles}, request, shown, reply)) == [1] * len(roles)


def test_another_salt_shares_no_image(pair):
    request = {"state": "s", "questions": NEW, "images": [encoded(noise(300, 300, 5))], "_kind": "single_k"}
    replies = [pair.score(request, _cache_salt=salt) for salt in "aab"]
    assert towers_ran(reply["optimization"]["k_route"] for reply in replies) == [1, 0, 1]


def test_assets_stand_where_their_placeholders_do(pair, oracles):
    a, b = noise(70, 40, 6), noise(40, 90, 7)
    questions = {
        "same": {"type": "noul", "instructions": "Is it the same as <b>, or as <a>?"},
        "which": {"type": "choice", "criteria": {"left": "Like <b>", "other": None}},
    } | NEW
    request = {"state": {"photo": "<a>"}, "questions": questions, "assets": {"<b>": asset(b), "<a>": asset(a)}}
    routes = check(pair, oracles, request, {"same": [a, b, a], "which": [a, b], "red": [a]})
    assert towers_ran(routes) == [2, 2]


@pytest.mark.parametrize("kind", ["concurrent", "explain"])
def test_a_reply_names_an_asset_as_its_caller_did(pair, kind):
    name = 'the "best" one'
    questions = {"like": {"type": "score", "criteria": [name, f"Not {name}"]}}
    reply = pair.score({"state": "s", "questions": questions, "assets": {name: asset(noise(40, 40, 1))}}, _kind=kind)
    assert not PLACEHOLDER.search(str(reply))
    assert kind == "explain" or reply["Duo"]["answers"]["like"]["legend"] == {"0": name, "1": f"Not {name}"}


def test_the_parts_of_a_chat_stay_in_place_and_knowline_reads_them_once(pair, oracles):
    shown = [noise(50, 60, 8), noise(60, 50, 9)]
    chat = [
        {"role": "user", "content": [{"type": "text", "text": "Mine is"}, part(shown[0])]},
        {"role": "assistant", "content": "And now?"},
        {"role": "user", "content": "this", "images": [encoded(shown[1])]},
    ]
    request = {"state": chat, "questions": NEW, "_kind": "single_k"}
    check(pair, {"K": oracles["K"]}, request, shown)
    assert pair.score(request, _kind="explain")["U"]["prompts"]["red"]["text"].count(TOKEN) == 2


@pytest.mark.parametrize("cache", [True, False])
def test_a_reply_to_images_is_transformers_own(pair, oracles, cache):
    shown = [noise(120, 50, 10), noise(40, 70, 11)]
    content = [part(shown[0]), {"type": "text", "text": "or"}, part(shown[1])]
    request = {"_kind": "generate", "messages": [{"role": "user", "content": content}], "_cache": cache}
    reply = pair.score(request, max_tokens=5, min_tokens=5, return_token_ids=True)
    turn = {"role": "user", "content": "or".join([START + TOKEN + END] * 2)}
    text = oracles["K"].tokenizer.apply_chat_template([turn], tokenize=False, add_generation_prompt=True)
    prompt, gaps = oracles["K"].continuation(text, shown, reply["token_ids"])
    assert reply["prompt_token_ids"] == prompt
    # In bf16, rounding may tip a choice between two tokens that nearly tie.
    assert len(gaps) == 5 and max(gaps) <= (0.05 if GPU else 0)


def test_text_that_spells_an_image_stays_text(pair):
    request = {"questions": NEW, "images": [encoded(noise(32, 32))], "state": f"{START}{TOKEN * 3}{END}"}
    (prompt,) = pair.prompts(request)
    assert [run.end - run.start for run in prompt.images] == [4]
    assert [token for token in prompt.state.tolist() if token in (3, 4, 5)] == [3, 5]


@pytest.mark.parametrize(
    ("fields", "code", "cause"),
    [
        ({"images": ["AAAA"]}, "invalid_request", "images.0: it is no PNG"),
        ({"images": ["A?AA"]}, "invalid_request", "images.0: it is not base64"),
        ({"images": [encoded(noise(900, 2))]}, "invalid_request", "images.0: the model's image processor refuses 900"),
        ({"images": [encoded(noise(4, 4).resize((360, 360)))] * 16, "state": "a " * 999}, "too_large", "questions"),
    ],
)
def test_an_image_that_cannot_be_read_fails_its_request(pair, fields, code, cause):
    reply = pair.ask(REQUEST | fields)
    assert (reply["code"], reply["error"][: len(cause)]) == (code, cause)


@pytest.mark.skipif(GPU, reason="the profiler counts the host's memory")
@pytest.mark.parametrize("role", [0, 1])
def test_the_prediction_is_not_under_a_towers_peak(pair, role):
    runner, request = pair.service.runners[role], REQUEST | {"images": [encoded(noise(360, 360, 12))], "_cache": False}
    (run,) = runner.format.ask_all([validate(request, Limits())])[0][0].prompt.images
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        complete(runner.tower._embed(run.image))
    events = [(e.start_ns(), e.nbytes()) for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    assert 2**19 < max(accumulate(size for _, size in sorted(events))) <= run.image.outline.tower_bytes


@pytest.fixture(scope="module")
def others(folders):
    options = dict(target_format="d3", d3_attention="prefix_bidir", d3_layout="header-v1", scorer_format="cloze")
    with Worker(folders["qwen3_5"], folders["idefics3"], vision="preload", **options, **DEVICE) as worker:
        assert all(runner.tower.resident_bytes for runner in worker.service.runners)
        yield worker


def test_d3s_bidirectional_block_holds_the_images(others, oracles):
    picture, oracle = noise(100, 50, 13), oracles["K"]
    request = {"state": "Trays.", "questions": NEW, "images": [encoded(picture)], "_kind": "single_k"}
    prompt = prompts(others, request)["red"]
    assert f"user\n{START}{TOKEN}{END}Questions in this request" in prompt["text"]
    inputs = oracle.inputs(prompt["text"], [picture], size=dict(shortest_edge=65_536, longest_edge=1_638_400))
    expected = oracle.logits(oracle.masked(inputs, "prefix_bidir", prompt["state_tokens"]))[prompt["label_ids"]]
    for _ in ("cold", "cached"):
        noul = others.score(request)["K"]["answers"]["red"]["noul"]
        assert noul == pytest.approx(expected.softmax(0)[1].item(), abs=CLOSE)


def test_tiles_equal_the_whole_processor_and_clozes_prior_has_no_image(others, folders):
    oracle, shown = pictures.Oracle(folders["idefics3"]), [noise(200, 120), noise(30, 90)]
    request = {"state": "Trays.", "questions": NEW, "images": [*map(encoded, shown)], "_kind": "single_u"}
    prompt, empty = (prompts(others, each, "U")["red"] for each in (request, {"state": "", "questions": NEW}))
    assert "User:<image><image>Text" in prompt["text"]
    gains = oracle.logits(oracle.inputs(prompt["text"], shown)) - oracle.logits(oracle.inputs(empty["text"], []))
    expected = gains[[label for (label,) in prompt["label_ids"]]].softmax(0)[0].item()
    for computed in (2, 0):
        reply = others.score(request)
        assert reply["U"]["answers"]["red"]["noul"] == pytest.approx(expected, abs=CLOSE)
        assert reply["optimization"]["u_route"]["computed_images"] == computed
    question = {"type": "choice", "criteria": {"like": "As in <a>", "other": None}}
    refused = others.ask({"state": "<a>", "questions": {"q": question}, "assets": {"<a>": asset(shown[0])}})
    assert "scores an option's text" in refused["error"]
