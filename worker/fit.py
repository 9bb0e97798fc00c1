"""`duoscore fit`: whether models fit a GPU, before their weights are downloaded."""

import functools
import json
from importlib.util import find_spec
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Column, Table

from ..protocol.cli.help import Command
from ..protocol.cli.options import with_settings
from ..protocol.cli.terminal import printable
from ..protocol.errors import StartupError
from ..protocol.settings import Settings

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)

_GIB = 2**30
_COMMON_CARDS = (24, 48, 80)
_STATES = (1_000, 4_000, 16_000, 32_000, 128_000)
# The settings that change the prediction. The others are accepted, so that one config file serves several commands.
_SHOWN = {
    "target", "scorer", "drafter", "target_format", "scorer_format", "drafter_format", "scheme", "tokenizer", "device",
    "d3_attention", "d3_layout", "memory_limit", "graph_tokens", "batch_tokens", "max_tokens", "log_level",
}  # fmt: skip


@app.command(cls=Command)
@functools.partial(with_settings, shown=_SHOWN)
def fit(
    settings: Settings,
    state_tokens: Annotated[
        list[int] | None,
        typer.Option(min=1, max=2**20, help="Show the peak for a state of this length; repeatable."),
    ] = None,
    question_count: Annotated[int, typer.Option(min=1, max=128, help="The questions in a request.")] = 8,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON, in bytes.")] = False,
) -> None:
    """Predict the size of the weights under each scheme, and the longest state that fits. Downloads no weights."""
    from .engine.memory import size_text
    from .loading.schemes import SCHEMES
    from .sizing import QUESTION_TOKENS, MetaModel, SizingInput, longest_state

    if settings.backend == "stock" or (settings.device or "").lower() == "cpu":
        raise StartupError("fit predicts duoscore's own backend on a GPU; leave out --backend stock and --device cpu")
    limits, states = _limits(settings), list(dict.fromkeys(state_tokens or _STATES))
    inputs = [SizingInput(spec, settings, question_count) for spec in settings.models()]
    context, routed = min(each.context for each in inputs), any(each.checkpoint.has_experts for each in inputs)
    usable = [name for name, scheme in SCHEMES.items() if scheme.experts or not routed]
    usable = [name for name in usable if name != "int8" or find_spec("bitsandbytes")]
    choices = [tuple(each.spec.scheme or each.checkpoint.scheme or name for each in inputs) for name in usable]

    fits: list[dict[str, Any]] = []
    sizes = _table("Scheme", "Weights", "CUDA graphs", *limits)
    peaks = _table("Scheme", "Model", *(f"{state:,}" for state in states))
    for names in dict.fromkeys(choices):
        scheme = ",".join(dict.fromkeys(names))
        models = {each.spec.role: MetaModel(each, name) for each, name in zip(inputs, names, strict=True)}
        weights = {role: model.weights for role, model in models.items()}
        graphs = sum(model.graph_pool for model in models.values())
        peak = {role: {state: model.peak(state) for state in states} for role, model in models.items()}
        longest, cells = {}, []
        for title, limit in limits.items():
            tokens, is_context = longest_state([*models.values()], limit, context)
            longest[title] = {"limit_bytes": limit, "tokens": tokens, "is_context": is_context}
            cells.append("whole context" if is_context else f"{tokens:,}" if tokens else "does not fit")
        figures = {"weight_bytes": weights, "graph_bytes": graphs, "peak_bytes": peak, "longest_state": longest}
        fits.append({"scheme": scheme, **figures})
        sizes.add_row(scheme, size_text(sum(weights.values())), size_text(graphs), *cells)
        for role, own in peak.items():
            peaks.add_row(scheme, role, *("too long" if size is None else size_text(size) for size in own.values()))
    if as_json:
        print(json.dumps(fits, indent=2))
        return

    screen = Console(highlight=False, markup=False)
    for each in inputs:
        format = each.format.name if each.format else "no tokenizer, so plain prompts and an LM head are assumed"
        screen.print(printable(f"{each.spec.role} is {each.spec.name} ({format})."), soft_wrap=True)
    screen.print(f"A request has {question_count} questions of {QUESTION_TOKENS} tokens each.")
    screen.print(f"The context is {context:,} tokens.\n")
    screen.print("Memory that stays taken, and the longest state in tokens:", sizes, sep="\n")
    screen.print("\nA request's peak above that, by the tokens of its state:", peaks, sep="\n")


def _limits(settings: Settings) -> dict[str, int]:
    """--memory-limit, or else this machine's GPU, or else common cards; each under its column's title."""
    import torch

    from .engine.memory import DRIVER_BYTES, size_text
    from .startup.start import choose_device

    if settings.memory_limit:
        return {size_text(settings.memory_limit): int(settings.memory_limit)}
    if (device := choose_device(settings.device)).type == "cuda":
        return {torch.cuda.get_device_name(device): torch.cuda.mem_get_info(device)[0] - DRIVER_BYTES}
    return {f"{size} GiB card": size * _GIB - DRIVER_BYTES for size in _COMMON_CARDS}


def _table(first: str, *others: str) -> Table:
    return Table(first, *(Column(title, justify="right") for title in others), box=None, pad_edge=False)


if __name__ == "__main__":
    app(prog_name="duoscore fit")
