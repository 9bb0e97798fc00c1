"""`-h` and `--help` list the options that most users need, and `--help-all` lists all of a command's."""

from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

# `--help` lists a command's options that belong to no group, and of the others only these.
_COMMON = {
    "--target", "--scorer", "--scheme", "--calibration", "--memory-limit", "--server", "--limit", "--keep",
    "--system-file", "--chunk-tokens",
}  # fmt: skip
HELP_OPTIONS = {"help_option_names": ["-h", "--help"]}
_SHOWS_ALL = "duoscore.shows_all"


class Command(TyperCommand):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.context_settings = {**HELP_OPTIONS, **self.context_settings}

    def format_help(self, ctx: Any, formatter: Any) -> None:
        for option in self.params:
            if isinstance(option, TyperOption) and option.is_flag:
                option.metavar = " "  # typer would show `<bool>`, as if a value followed.
            if isinstance(option, TyperOption) and option.rich_help_panel and not ctx.meta.get(_SHOWS_ALL):
                option.hidden |= _COMMON.isdisjoint(option.opts)
                option.rich_help_panel = None
        super().format_help(ctx, formatter)


def _show_all(context: typer.Context, asked: bool) -> None:
    if asked:
        context.meta[_SHOWS_ALL] = True
        print(context.get_help())
        raise typer.Exit


HelpAll = Annotated[bool, typer.Option("--help-all", is_eager=True, callback=_show_all, help="Show all options.")]
