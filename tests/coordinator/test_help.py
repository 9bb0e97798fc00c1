import io
import re
from types import SimpleNamespace

import pytest
from duoscore.coordinator.commands.cli import app
from duoscore.protocol.cli import options
from services import run
from typer.testing import CliRunner


def listed(*arguments):
    done = CliRunner().invoke(app, arguments, env={"COLUMNS": "200"})
    assert done.exit_code == 0
    return re.findall(r"^│[ *]+(--[\w-]+)", done.stdout, re.MULTILINE)


@pytest.mark.parametrize("command", ["score", "eval", "calibrate", "serve", "probe"])
def test_help_is_short_and_help_all_has_the_rest(command):
    common, every = listed(command, "-h"), listed(command, "--help-all")
    assert common == listed(command, "--help") and len(common) <= 25
    assert {"--target", "--help-all"} <= set(common) < set(every)
    assert ("--page-size" in every, "--served-model-name" in every) == (True, command == "serve")


def test_the_short_flag_works_at_the_top_and_for_the_worker():
    assert "--version" in listed("-h")
    assert b"--bind" in (shown := run("worker", "-h").stdout) and b"--page-size" not in shown


def test_on_windows_a_command_says_what_it_needs(monkeypatch):
    monkeypatch.setattr("duoscore.protocol.cli.options.sys", SimpleNamespace(platform="win32", stderr=io.StringIO()))
    assert CliRunner().invoke(app, ["score", "in.csv"]).exit_code == 2
    assert "WSL" in options.sys.stderr.getvalue()
