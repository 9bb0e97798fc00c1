"""The planner, and the tree pass over whatever it plans."""

import functools

import numpy as np
import pytest
from duoscore.protocol.presets import EXACT
from duoscore.worker.engine.graphs import batch_room, capacities
from duoscore.worker.engine.planner import Group, Plan
from duoscore.worker.engine.prompt import Prompt
from harness import Oracle, Worker
from hypothesis import given, settings
from hypothesis import strategies as st


def tokens(values):
    return np.array(values, np.int32)


# Few distinct pieces, so that prefixes are shared at every depth, some long enough to fold.
runs = st.lists(st.sampled_from([[3], [4], [5, 6], [7] * 9, list(range(10, 45))]), min_size=1, max_size=4).map(
    lambda pieces: [token for piece in pieces for token in piece]
)
labels = st.lists(st.lists(st.integers(3, 5), min_size=1, max_size=3), min_size=1, max_size=3)


@st.composite
def requests(draw, modes=("causal", "prefix_bidir", "noncausal_full_attention")):
    mode = draw(st.sampled_from(modes))
    states = [tokens(state) for state in draw(st.lists(runs, min_size=1, max_size=2))]
    own = st.tuples(st.sampled_from(states), runs, labels if mode == "causal" else st.just([[0], [1]]))
    drawn = draw(st.lists(own, min_size=1, max_size=5))
    return [Prompt(str(n), state, tokens(rest), read, mode) for n, (state, rest, read) in enumerate(drawn)]


plans = st.fixed_dictionaries(
    {"share": st.booleans(), "ubatch": st.sampled_from([None, 1, 2]), "budget": st.sampled_from([2, 30, 10**6])}
)


def plan(*groups):
    return Plan(groups, {}, 64, 1, "logits")


groups = st.builds(Group, requests(), st.sampled_from(["prefixes", "labels", "nothing"]), st.sampled_from([None, 1, 2]))


@settings(max_examples=200)
@given(st.lists(groups, min_size=1, max_size=3))
def test_each_read_follows_exactly_its_prompts_tokens(groups):
    planned, seen = plan(*groups), []
    shape = planned.shape
    for row, token in zip(shape.readouts[planned.reads.readouts], planned.reads.tokens, strict=True):
        index = int(np.searchsorted(shape.bounds, row, "right")) - 1
        *ancestors, own = (shape.segments[i].tokens.tolist() for i in shape.path(index))
        before = [token for ancestor in ancestors for token in ancestor]
        assert shape.segments[index].position == len(before)
        seen.append([*before, *own[: row - shape.bounds[index] + 1], token])
    assert seen == [
        [*prompt.state, *prompt.rest, *label[: end + 1]]
        for group in groups
        for prompt in group.prompts
        for label in prompt.labels
        for end in range(len(label))
    ]
    assert sum(planned.computed) == shape.bounds[-1]


@pytest.mark.parametrize(
    ("scopes", "computed"), [((1, 1, 1), [42, 2, 3]), ((1, 2, 1), [42, 42, 3]), ((None,) * 3, [42, 42, 43])]
)
def test_requests_of_one_scope_share_a_prefix_wherever_their_states_end(scopes, computed):
    states, rests = ([7] * 40 + [1], [7] * 30, [7] * 40 + [3, 3]), ([2], [7] * 10 + [2, 2], [2])
    prompts = [[Prompt("q", tokens(state), tokens(rest), [[0]])] for state, rest in zip(states, rests, strict=True)]
    planned = plan(*(Group(each, scope=scope) for each, scope in zip(prompts, scopes, strict=True)))
    assert planned.computed == computed
    assert [a + b for a, b in zip(planned.computed, planned.borrowed, strict=True)] == [42, 42, 43]


def test_a_model_that_shares_nothing_runs_each_label_after_its_own_whole_prompt():
    prompt = Prompt("q", tokens([1] * 30), tokens([2]), [[3, 4, 5], [3, 4, 6], [7]])
    assert [(s.parent, s.rows) for s in plan(Group([prompt], "nothing")).segments] == [(-1, 33), (-1, 33), (-1, 31)]


@pytest.fixture(scope="module")
def worker(checkpoints):
    with Worker(checkpoints("llama")) as worker:
        yield worker


@pytest.mark.parametrize("ubatch", [None, 1, 3])
@pytest.mark.parametrize("length", [1, 480])
def test_a_state_runs_once_at_any_length(worker, length, ubatch):
    state = tokens([1] * length)
    prompts = [Prompt(str(n), state, tokens([10 + n] * 20), [[0]]) for n in range(8)]
    route = worker.reads([prompts], EXACT, ubatch=ubatch)[0].route
    assert (route.passes, route.computed_tokens) == (-(-8 // (ubatch or 8)), length + 8 * 20)


def test_one_question_with_long_options_takes_several_passes(worker):
    batch = [[Prompt("q", tokens([1] * 5), tokens([2]), [[n] * 41 for n in range(10)])]]
    (whole,), (split,) = worker.reads(batch, EXACT), worker.reads(batch, EXACT, budget=100)
    assert (split.route.passes, split.route.computed_tokens) == (5, 5 + 10 * 41)
    assert split.values == pytest.approx(whole.values, abs=1e-4)


def test_causal_questions_share_their_common_prefix_and_bidirectional_ones_do_not():
    for mode, size in (("causal", 5 + 30 + 2), ("prefix_bidir", 5 + 2 * 31), ("noncausal_full_attention", 2 * 36)):
        prompts = [Prompt(str(n), tokens([1] * 5), tokens([2] * 30 + [n]), [[0]], mode) for n in range(2)]
        assert plan(Group(prompts)).computed == [size]


@pytest.mark.parametrize("name", ["llama", "qwen3_5", "gemma4", "d3:prefix_bidir"])
def test_random_trees_equal_transformers_on_each_prompt_alone(checkpoints, name):
    oracle, d3 = Oracle(checkpoints(name)), name.startswith("d3")

    @functools.cache
    def score(state, rest, label, mode):
        logits = oracle.logits([*state, *rest, *label[:-1]], len(label), mode, len(state))
        return (logits if d3 else logits.log_softmax(1))[range(len(label)), list(label)].tolist()

    with Worker(checkpoints(name), target_format="d3" if d3 else "chat") as worker:

        @settings(max_examples=20)
        @given(
            st.lists(
                requests(("prefix_bidir", "noncausal_full_attention") if d3 else ("causal",)), min_size=1, max_size=2
            ),
            plans,
            st.sampled_from([5, 4096]),
        )
        def holds(batch, options, chunk):
            for prompts, outcome in zip(
                batch, worker.reads(batch, EXACT, chunk=chunk, cache=True, **options), strict=True
            ):
                expected = [
                    value
                    for p in prompts
                    for label in p.labels
                    for value in score(tuple(p.state.tolist()), tuple(p.rest.tolist()), tuple(label), p.attention)
                ]
                assert outcome.values[:, 0].tolist() == pytest.approx(expected, abs=1e-4)

        holds()


@pytest.mark.parametrize(
    ("batched", "state", "prompt_tokens", "room"),
    [
        (8192, 80, 216, 8112),
        (8192, 80, 1000, None),
        (8192, 80, 14, None),
        (8192, 3000, 216, None),
        (3072, 80, 99, None),
    ],
)
def test_a_request_is_split_for_graphs_only_if_its_passes_would_replay(batched, state, prompt_tokens, room):
    assert batch_room(capacities(3072, batched, False)[-1], 3072, state, prompt_tokens) == room
