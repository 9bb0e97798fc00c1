"""Before the ready line: each patch is checked, which compiles its kernels, and the graphs are captured."""

from dataclasses import replace
from functools import partial

import torch

from ...patches.linear import Linear
from ...patches.ops import PATCHES, Ops, runs_kernels
from ...protocol import presets
from ..engine.graphs import GRAPH_TOKENS, Graphs
from ..engine.planner import Group
from ..engine.runner import Runner
from ..models.base import Model, complete
from ..models.decoder import Decoder
from ..models.sampling import SamplingParams, tops
from . import checks, fallbacks
from .compiling import compiling_only
from .load import loading
from .sharing import sharing_error

# With less arithmetic than this for a token in a layer, the host cannot both launch full batches eagerly and answer
# their requests in the time that the device takes. Such a model gets graphs for batches of any size.
_SMALL_LAYER_FLOPS = 2.6e8
_LEAST_GRAPH_TOKENS = 32


def warm_up(runner: Runner, asked_graph_tokens: int | None, batch_tokens: int) -> None:
    graph_tokens = GRAPH_TOKENS if asked_graph_tokens is None else asked_graph_tokens
    with loading(runner.name), runner.on():
        _check_attention(runner)
        if runner.stream:
            _compile(runner, graph_tokens, batch_tokens)
        _choose_patches(runner)
        if runner.format.readout:
            _try_readout(runner)
        if not runner.model.shareable_tokens:  # An encoder has no faster path that it could miss.
            runner.skipped |= dict.fromkeys(("state_once", "longcache", "graph"), "its prompts run in padded batches")
            return
        _check_sharing(runner)
        if runner.stream and runner.model.backend == "duoscore":
            _run_every_size(runner, runner.table(presets.EXACT), graph_tokens, batch_tokens)
        batched = most_graph_tokens(runner.layer_flops(1, 1), asked_graph_tokens, batch_tokens)
        if obstacle := _obstacle_to_graphs(runner, graph_tokens) or _capture(runner, graph_tokens, batched):
            runner.skipped["graph"] = obstacle
        fallbacks.note_limits(runner, wants_graphs=graph_tokens >= _LEAST_GRAPH_TOKENS)


def most_graph_tokens(layer_flops: float, asked: int | None, batch_tokens: int) -> int:
    """The largest batch that gets a graph, for a model with this much arithmetic for a token in a layer."""
    if asked is not None:
        return asked
    return max(GRAPH_TOKENS, batch_tokens) if layer_flops < _SMALL_LAYER_FLOPS else GRAPH_TOKENS


def _check_attention(runner: Runner) -> None:
    attention = runner.format.attention
    if attention != "causal" and (obstacle := runner.model.obstacle_to_bidirectional()):
        raise ValueError(
            f"the stock backend cannot run it with {attention}, since {obstacle}; "
            "use causal attention, or an architecture of duoscore's own backend without --backend stock"
        )


def _compile(runner: Runner, graph_tokens: int, batch_tokens: int) -> None:
    """Goes through the passes of the checks below without launching a kernel, to compile them all at once."""
    model = runner.model
    with compiling_only():
        _draw(model)
        if model.operations and runs_kernels(model.device, model.dtype):
            patches = [patch for patch in PATCHES.values() if patch.op in model.operations]
            versions = {patch.op: patch.version(model.device, model.dtype) for patch in patches}
            ops = replace(Ops(), **{op: version for op, version in versions.items() if version})
            sparse = ops.sparse and partial(ops.sparse, sparsity=checks.ALL_BLOCKS)
            checks.run_every_route(model.shallow(), replace(ops, sparse=sparse))
            _run_every_size(runner, replace(ops, sparse=None), graph_tokens, batch_tokens)
    _draw(model)


def _draw(model: Model) -> None:
    """Loads the kernels of sampling."""
    tops(torch.zeros(1, model.vocabulary, device=model.device), {0: SamplingParams(1, 0.9, 0, top_k=2, banned=[0])})


def _choose_patches(runner: Runner) -> None:
    for name, trial in checks.try_patches(runner.model).items():
        if isinstance(trial, str):
            runner.skipped[name] = trial
        elif trial.failure:
            fallbacks.note(runner, name, f"runs without {name}, since {trial.failure}")
            runner.skipped[name] = trial.failure
        else:
            runner.versions[name] = trial.version
            runner.conv_probe = trial.difference if name == "fastconv" else runner.conv_probe
            if trial.kernel_failure:
                fallbacks.note(runner, name, f"runs {name} in torch and not as a kernel, since {trial.kernel_failure}")
                # `sparse` changes the answers in torch too, so replies must go on listing it.
                if name in presets.EXACT:
                    runner.skipped[name] = trial.kernel_failure


def _try_readout(runner: Runner) -> None:
    """The other checks put a stand-in in its place."""
    prompts = checks.readable(checks.sample_prompts(runner.model, 4, [2]))
    prompts[0].rest[-1] = runner.format.tokenizer.end_token or 0  # BART's head reads this token.
    complete(runner.launch(runner.prepare(checks.plan_of(runner.model, Group(prompts, "nothing")), presets.EXACT)))


def _check_sharing(runner: Runner) -> None:
    ops, most = runner.table(presets.EXACT), runner.model.shareable_tokens
    runner.parity, failure = sharing_error(runner.model, ops, runner.scheme, runner.format.attention)
    if failure:
        fallbacks.note(runner, "sharing", f"runs each prompt whole, since {failure}")
        runner.skipped |= dict.fromkeys(("state_once", "longcache"), failure)
        runner.model.continues = False
    elif most < runner.format.tokenizer.context:
        cause = "its rotary embedding or its attention then depends on the prompt's length"
        fallbacks.note(runner, "sharing", f"runs each prompt of over {most} tokens whole, since {cause}")


def _run_every_size(runner: Runner, ops: Ops, graph_tokens: int, batch_tokens: int) -> None:
    """CUDA loads a library's kernel at its first use, and cuBLAS picks one by size."""
    model = runner.model.shallow()
    reading = "logits" if runner.format.readout else "tops"
    sizes = [(tokens, 2) for tokens in range(max(batch_tokens, GRAPH_TOKENS), graph_tokens - 1, -256)]
    for tokens, questions in [*sizes, *((1, 2**power) for power in range(9))]:
        checks.run(model, ops, checks.sample_prompts(model, tokens, [4] * questions), reading=reading)
    # The delta rule has other tiles for many states.
    checks.run(model, ops, checks.sample_prompts(model, 300, [4] * 3), share=False)
    # Attention has tiles for few rows under a cached prefix, and for a short pass.
    for tokens in (*range(64, 1025, 64), 2048):
        checks.run(model, ops, checks.sample_prompts(model, 1, [1, tokens]), kept=True)
    # A pass too long for a graph, also where its state is cached, and also in chunks.
    for chunk in (GRAPH_TOKENS, GRAPH_TOKENS // 3):
        for kept in (False, True):
            checks.run(model, ops, checks.sample_prompts(model, 1, [1, GRAPH_TOKENS]), kept=kept, chunk=chunk)


def _obstacle_to_graphs(runner: Runner, graph_tokens: int) -> str | None:
    model = runner.model
    if model.backend == "stock":
        return "the backend is stock"
    if not runs_kernels(model.device, model.dtype):
        return checks.NEEDS_KERNELS
    if not all(part.replays for part in model.parts() if isinstance(part, Linear)):
        return f"{runner.scheme.name} GEMMs cannot be captured"
    # The references find blocks through the host.
    for name in (*presets.BASE, "fastconv"):
        patch = PATCHES[name]
        if patch.op in model.operations and runner.versions.get(name) in (None, patch.portable):
            return f"it needs the kernel of {name}"
    return f"--graph-tokens is under {_LEAST_GRAPH_TOKENS}" if graph_tokens < _LEAST_GRAPH_TOKENS else None


def _capture(runner: Runner, graph_tokens: int, batched_tokens: int) -> str | None:
    """Returns what went wrong, if anything."""
    assert isinstance(runner.model, Decoder)
    try:
        graphs = Graphs(runner.model, runner.table(presets.EXACT), graph_tokens, batched_tokens)
        failure = checks.replay_failure(runner.model, graphs)
        runner.graphs = None if failure else graphs
    except RuntimeError as error:
        failure = str(error).partition("\n")[0]
    return failure
