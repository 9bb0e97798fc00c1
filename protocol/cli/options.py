"""Settings as command-line options, so that every command declares them once and alike."""

import functools
import inspect
import logging
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import ByteSize

from ..errors import StartupError
from ..settings import Limits, LogLevel, Settings
from .help import HelpAll
from .terminal import printable

# The groups of `--help`, in order, and how their fields' names begin. Every other field is under "Supervision".
_PANELS = {
    "The log": ("log_level",),
    "A running service": ("server", "curve_keys"),
    "Models": (
        "target",
        "scorer",
        "drafter",
        "scheme",
        "tokenizer",
        "device",
        "backend",
        "vision",
        "calibration",
        "d3_",
    ),
    "Memory and caches": ("memory_limit", "cache_bytes", "host_cache_bytes", "page_size"),
    "Speed": ("batch_tokens", "graph_tokens", "draft_tokens", "force_opt", "sparse_", "small_tiles", "triton_gemm"),
    "Limits": tuple(Limits.model_fields),
    "Supervision": ("",),
}
# Other commands accept these, so that one config file serves all, and do not list them.
_OF_SERVE = ("served_model_name", "drain_timeout_s", "max_queue", "max_queue_bytes")


def with_settings(command: Callable[..., Any], shown: Collection[str] | None = None) -> Callable[..., Any]:
    """Turns a command's `settings` parameter into `--config` and one option for each field of its class.

    If `shown` is given, the help lists only those fields. The command starts with its log set up.
    """
    own = [parameter for name, parameter in inspect.signature(command).parameters.items() if name != "settings"]
    model: type[Settings] = inspect.signature(command).parameters["settings"].annotation
    config = typer.Option(
        metavar="FILE", is_eager=True, callback=_use_config, help="Options in YAML, by name. Flags override them."
    )
    options = [_keyword("config", None, Annotated[Path | None, config]), _keyword("help_all", False, HelpAll)]
    for name, field in sorted(model.model_fields.items(), key=lambda item: list(_PANELS).index(_panel(item[0]))):
        kind = str | None if field.annotation == ByteSize | None else field.annotation
        hidden = name not in shown if shown else name in _OF_SERVE and command.__name__ != "serve"
        option = typer.Option(help=field.description, rich_help_panel=None if shown else _panel(name), hidden=hidden)
        options.append(_keyword(name, field.default, Annotated[kind, option]))

    @functools.wraps(command)
    def run(config: Path | None, help_all: bool, **given: Any) -> Any:
        with _exit_on_error():
            if sys.platform == "win32":
                raise StartupError("duoscore needs Linux; on Windows, run it in WSL 2")
            settings = model.of(**{name: given.pop(name) for name in model.model_fields})
            set_up_log(settings.log_level or "warning")
            return command(settings=settings, **given)

    run.__dict__["__signature__"] = inspect.Signature([*own, *options])
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *options)}
    return run


def set_up_log(level: LogLevel, timestamps: bool = False) -> None:
    """Logs to stderr. Other libraries stay at `warning` or above, since their debug lines can quote a request."""
    number = logging.getLevelNamesMapping()[level.upper()]
    line = "%(asctime)s %(levelname)s %(message)s" if timestamps else "duoscore: %(message)s"
    logging.basicConfig(format=line, level=max(number, logging.WARNING), force=timestamps)
    logging.getLogger("duoscore").setLevel(number)


def as_arguments(settings: Settings) -> list[str]:
    """The options that give a worker these settings."""
    changed = settings.model_dump(include=set(Settings.model_fields), exclude_defaults=True)
    return [f"--{name.replace('_', '-')}{'' if value is True else f'={value}'}" for name, value in changed.items()]


def _keyword(name: str, default: Any, annotation: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _panel(field: str) -> str:
    return next(panel for panel, beginnings in _PANELS.items() if field.startswith(beginnings))


def _use_config(context: typer.Context, path: Path | None) -> Path | None:
    if path:
        from .config_file import read_config

        with _exit_on_error():
            context.default_map = read_config(path, context.command.params)
    return path


@contextmanager
def _exit_on_error() -> Iterator[None]:
    """A `StartupError` ends the command with its sentence and status 2. The sentence may quote a user's file."""
    try:
        yield
    except StartupError as error:
        print(printable(f"duoscore: {error}"), file=sys.stderr)
        raise typer.Exit(2) from None
