"""A request that is too large is refused with little work, and one that expands keeps nobody waiting."""

import json
import threading
import tracemalloc
from collections import Counter

import pytest
import templates
from duoscore.protocol.link.lines import count_values
from duoscore.protocol.size import flattened_length
from duoscore.worker.formats.wording import flatten
from harness import Worker
from hypothesis import given
from hypothesis import strategies as st

NOUL = {"type": "noul", "instructions": "Is it late?"}
CONTEXT = 2000
# Each is over the limit, and no two have a piece in common.
LONG = [f"w{number} " * 3000 for number in range(250)]


def scoring(state="s", questions=None, **fields):
    return {"state": state, "questions": questions or {"q": NOUL}, **fields}


def choice(*descriptions):
    return {"type": "choice", "criteria": dict(zip(map(str, range(255)), descriptions, strict=False))}


def many(questions):
    return {f"q{number}": question for number, question in enumerate(questions)}


def likelihood(context, continuations):
    return {"_kind": "loglikelihood", "context": context, "continuations": continuations}


def nested(value, depth):
    return nested([value], depth - 1) if depth else value


def chat(turns, text="hi"):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number in range(turns)]


@pytest.fixture(scope="module")
def workers(checkpoints, tmp_path_factory):
    """Between them they have every format. The second one's template loops over all earlier turns for each turn."""
    llama = checkpoints("llama")
    gemma = templates.with_template(llama, tmp_path_factory.mktemp("size") / "gemma", templates.LIKE_GEMMA4)
    with (
        Worker(llama, llama, target_format="chat", max_tokens=CONTEXT) as untrained,
        Worker(gemma, gemma, target_format="knowline", scorer_format="d3", d3_layout="header-v1") as trained,
    ):
        yield {"untrained": untrained, "trained": trained}


@pytest.fixture
def work(workers, monkeypatch):
    """Counts the characters that are tokenized and the turns that are rendered, and notes on which threads."""
    counts = Counter()

    class Counting:
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            def call(given, **options):
                if name == "apply_chat_template":
                    counts["turns"] += len(given)
                else:
                    counts["characters"] += len(given) if name == "encode" else sum(map(len, given))
                counts[threading.current_thread()] += 1
                return getattr(self.inner, name)(given, **options)

            return call if name.startswith(("encode", "apply")) else getattr(self.inner, name)

    for runner in (runner for worker in workers.values() for runner in worker.service.runners):
        ours = runner.format.tokenizer
        for owner, name in ((ours, "_plain"), (ours.pieces, "_tokenizer"), (ours.template, "_stock")):
            monkeypatch.setattr(owner, name, Counting(getattr(owner, name)))
    return counts


OVER = f"the prompt is over the limit of {CONTEXT} tokens (the model's maximum context length"
TEXT, VALUES = "the prompts would hold over 33554432 characters", "the line has over 524288 JSON values"
FIRST = {"_prompt_order": "question-first"}
REFUSED = {
    "options": ("untrained", lambda: scoring(questions={"q": choice(*LONG)}), f"questions: {OVER}"),
    "questions": ("untrained", lambda: scoring(questions=many(choice(x, "b") for x in LONG)), f"questions: {OVER}"),
    "a state and each question": (
        "untrained",
        lambda: scoring("a " * 1500, many(choice(x[:2500], "b") for x in LONG)),
        f"questions: {OVER}",
    ),
    "a state before short questions": (
        "untrained",
        lambda: scoring("a " * 2500, many(choice(x[:2500], "b") for x in LONG)),
        f"state: {OVER}",
    ),
    "continuations": ("untrained", lambda: likelihood("a", LONG), f"continuations: {OVER}"),
    "continuations that are just too long": (
        "untrained",
        lambda: likelihood("a", [f"{number:0{CONTEXT + 5}}" for number in range(250)]),
        f"continuations: {OVER}",
    ),
    "questions that are just too long": (
        "untrained",
        lambda: scoring(questions=many(NOUL | {"instructions": f"{n:0{CONTEXT - 30}}"} for n in range(250))),
        f"questions: {OVER}",
    ),
    "_system": ("untrained", lambda: scoring(_system="".join(LONG)), f"_system: {OVER}"),
    "a repeated state": (
        "untrained",
        lambda: scoring("語" * 9000, many(NOUL | {"instructions": f"{n}?"} for n in range(200)), **FIRST),
        OVER,
    ),
    "a header": (
        "trained",
        lambda: scoring(questions=many(choice(x[:4000], "b") for x in LONG), _kind="single_u"),
        "questions: the prompt is over",
    ),
    "newlines": (
        "untrained",
        lambda: scoring(nested("\n" * 2_000_000, 60)),
        f"state: {TEXT}; send less text, or nest it less",
    ),
    "other line breaks": ("trained", lambda: scoring(nested("\u2028" * 500_000, 60)), f"state: {TEXT}"),
    "nested instructions": (
        "trained",
        lambda: scoring(questions={"q": NOUL | {"instructions": nested("\n" * 500_000, 50)}}),
        f"questions: {TEXT}",
    ),
    "spaces": ("untrained", lambda: likelihood("a" + " " * 2**20, ["b"] * 1024), f"context: {TEXT}; cut the white"),
    "question-first": (
        "untrained",
        lambda: scoring(LONG[0] * 9, many([NOUL] * 500), **FIRST),
        f"_prompt_order: {TEXT}",
    ),
    "question-first, twice, with _system": (
        "untrained",
        lambda: scoring("s", many([NOUL] * 250), _system=LONG[0] * 9, _debias=True, **FIRST),
        f"_prompt_order: {TEXT}",
    ),
    "300,000 turns": ("trained", lambda: scoring(chat(300_000)), VALUES),
    "numbers": ("trained", lambda: scoring([0] * 600_000), VALUES),
    "turns for a slow template": (
        "trained",
        lambda: scoring(chat(2049)),
        "state: 2049 turns are over the limit of 2048",
    ),
    "turns that are too long": ("trained", lambda: scoring(chat(2000, "a b c " * 20)), "state: the prompt is over"),
    "messages": ("untrained", lambda: {"_kind": "generate", "messages": chat(1001)}, "messages: 1001 turns are over"),
}


@pytest.mark.parametrize(("which", "make", "cause"), REFUSED.values(), ids=REFUSED)
def test_a_refusal_tokenizes_little_and_renders_no_chat(workers, work, which, make, cause):
    reply = workers[which].ask(make())
    assert reply["code"] == "too_large"
    assert cause in reply["error"]
    # A slice or two for each model.
    assert work["characters"] <= 2**18
    assert work["turns"] == 0


@pytest.mark.parametrize("case", ["newlines", "spaces", "question-first", "options"])
def test_a_refusal_takes_memory_in_proportion_to_its_line_and_keeps_none(workers, case):
    which, make, _ = REFUSED[case]
    line = json.dumps(make()).encode()
    tracemalloc.start()
    try:
        assert workers[which].ask(line)["code"] == "too_large"
        workers[which].ask(b" " * 2**16)  # The reading thread has moved on.
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 8 * len(line) + 2**20
    assert kept < 2**19


EXPANDING = {
    "nested lines": ("trained", scoring(nested("\n" * 1200, 60), _kind="single_u")),
    "spaces": ("untrained", likelihood("a" + " " * 4000, ["b"] * 40)),
    "question-first": ("untrained", scoring("a" + " " * 4000, many([NOUL] * 40), _kind="single_k", **FIRST)),
    "explain": ("untrained", scoring("a" + " " * 4000, many([NOUL] * 40), _kind="explain")),
    "turns": ("trained", scoring(chat(40), _kind="single_k")),
}


@pytest.mark.parametrize(("which", "request_"), EXPANDING.values(), ids=EXPANDING)
def test_a_short_line_that_expands_is_answered_but_not_read_on_the_engines_thread(workers, work, which, request_):
    worker = workers[which]
    assert len(json.dumps(request_)) < 2**15
    assert worker.score(request_, id=7)["id"] == 7
    assert work["characters"] and not work[worker.service._engine]
    worker.score(scoring(f"A new state, after {work['characters']} characters"))
    assert work[worker.service._engine]


def test_closing_answers_a_line_that_is_on_its_way_to_the_second_thread(checkpoints):
    with Worker(checkpoints("llama")) as worker, worker.held():
        reply = worker.submit(scoring(chat(40)))
        closing = threading.Thread(target=worker.service.close)
        closing.start()
        while worker.service._loop.inbox.qsize() < 2:
            closing.join(0.01)
    assert reply.result(60)["status"] == "ok"


def test_much_text_in_prompts_that_each_fit_is_answered(workers):
    request = scoring("a " * 900, many(choice(text[:1200], "b") for text in LONG[:100]), _kind="explain")
    prompts = workers["untrained"].score(request)["K"]["prompts"]
    assert len(prompts) == 100
    assert max(prompt["tokens"] for prompt in prompts.values()) > 0.9 * CONTEXT


def flatten_by_levels(value, depth=0):
    """The plain way to write `flatten`, which copies the text at every level."""
    indent = "  " * depth
    if isinstance(value, str):
        return "\n".join(indent + line for line in value.splitlines()) if depth else value
    if isinstance(value, dict):
        return "\n".join(
            f"{indent}{key}:\n{flatten_by_levels(item, depth + 1)}"
            if isinstance(item, dict | list) or (isinstance(item, str) and "\n" in item)
            else f"{indent}{key}: {item}"
            for key, item in value.items()
        )
    if isinstance(value, list):
        items = (flatten_by_levels(item, depth + 1) for item in value)
        return "\n".join(f"{indent}-\n{item}" if "\n" in item else f"{indent}- {item.strip()}" for item in items)
    return f"{indent}{value}"


WORDS = st.text("a \n\r\x1c\u2028", max_size=12)


@given(
    st.recursive(
        WORDS | st.integers() | st.none(),
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    )
)
def test_the_size_that_is_counted_bounds_the_flattened_text(value):
    assert flatten(value) == flatten_by_levels(value)
    characters, values = flattened_length(value), 1 + count_values(json.dumps(value).encode())
    assert len(flatten(value)) <= 1.5 * characters + 8 * values
