"""`duoscore fit`: whether models fit a GPU, before their weights are downloaded."""

import functools
import json
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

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


@dataclass(frozen=True)
class Longest:
    """`tokens` is 0 if no state fits."""

    limit_bytes: int
    tokens: int
    is_context: bool


@dataclass(frozen=True)
class Fit:
    """The models under one scheme. `peak_bytes` is by model and state, and None for a state over the context."""

    scheme: str
    weight_bytes: dict[str, int]
    graph_bytes: int
    peak_bytes: dict[str, dict[int, int | None]]
    longest_state: dict[str, Longest]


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
    from .sizing import QUESTION_TOKENS, MetaModel, SizingInput, longest_state

    if settings.backend == "stock" or (settings.device or "").lower() == "cpu":
        raise StartupError("fit predicts duoscore's own backend on a GPU; leave out --backend stock and --device cpu")
    limits, states = _limits(settings), state_tokens or _STATES
    subjects = [SizingInput(spec, settings, question_count) for spec in settings.models()]
    context, fits = min(subject.context for subject in subjects), []
    every = [None] if settings.scheme else _possible_schemes(any(each.checkpoint.has_experts for each in subjects))
    for names in dict.fromkeys(
        tuple(each.spec.scheme or each.checkpoint.scheme or scheme or "" for each in subjects) for scheme in every
    ):
        models = {each.spec.role: MetaModel(each, name) for each, name in zip(subjects, names, strict=True)}
        sketches = list(models.values())
        fits.append(
            Fit(
                ",".join(dict.fromkeys(names)),
                {role: sketch.weights for role, sketch in models.items()},
                sum(sketch.graph_pool for sketch in sketches),
                {role: {state: sketch.peak(state) for state in states} for role, sketch in models.items()},
                {name: Longest(limit, *longest_state(sketches, limit, context)) for name, limit in limits.items()},
            )
        )
    if as_json:
        return print(json.dumps(list(map(asdict, fits)), indent=2))
    screen = Console(highlight=False, markup=False)
    for each in subjects:
        format = each.format.name if each.format else "no tokenizer, so plain prompts and an LM head are assumed"
        screen.print(printable(f"{each.spec.role} is {each.spec.name} ({format})."), soft_wrap=True)
    screen.print(f"A request has {question_count} questions of {QUESTION_TOKENS} tokens each.")
    screen.print(f"The context is {context:,} tokens.\n")
    screen.print("Memory that stays taken, and the longest state in tokens:", _sizes(fits), sep="\n")
    screen.print("\nA request's peak above that, by the tokens of its state:", _peaks(fits), sep="\n")
    return None


def _possible_schemes(routed: bool) -> list[str]:
    """Those in which our backend can run the models, which have experts if `routed`, with the installed packages."""
    from .loading.schemes import SCHEMES

    names = [name for name, scheme in SCHEMES.items() if scheme.experts or not routed]
    return [name for name in names if name != "int8" or find_spec("bitsandbytes")]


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


def _table(titles: list[str], rows: list[list[str]]) -> Table:
    table = Table(*titles, box=None, pad_edge=False)
    for column in table.columns[1:]:
        column.justify = "right"
    for row in rows:
        table.add_row(*row)
    return table


def _sizes(fits: list[Fit]) -> Table:
    from .engine.memory import size_text

    def longest(state: Longest) -> str:
        return "whole context" if state.is_context else f"{state.tokens:,}" if state.tokens else "does not fit"

    rows = [
        [
            each.scheme,
            size_text(sum(each.weight_bytes.values())),
            size_text(each.graph_bytes),
            *map(longest, each.longest_state.values()),
        ]
        for each in fits
    ]
    return _table(["Scheme", "Weights", "CUDA graphs", *fits[0].longest_state], rows)


def _peaks(fits: list[Fit]) -> Table:
    from .engine.memory import size_text

    rows = [
        [each.scheme, role, *("too long" if size is None else size_text(size) for size in peaks.values())]
        for each in fits
        for role, peaks in each.peak_bytes.items()
    ]
    return _table(["Scheme", "Model", *(f"{state:,}" for state in fits[0].peak_bytes["K"])], rows)


if __name__ == "__main__":
    app(prog_name="duoscore fit")
