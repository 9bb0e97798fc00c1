"""The worker as a process: its stdout, its start and its end."""

import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from ...protocol.settings import Settings

if TYPE_CHECKING:
    from ..service import Service

FAULT_STATUS = 3


class Output:
    """The real stdout. From its creation on, whatever else is printed, even from C, goes to stderr."""

    def __init__(self) -> None:
        self._stream = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        sys.stdout = sys.stderr

    def write(self, data: bytes) -> None:
        try:
            self._stream.write(data)
            self._stream.flush()
        except BrokenPipeError:
            os._exit(0)  # The reader has what it wanted, as with `| head`.


def load(settings: Settings, output: Output, on_fault: Callable[[BaseException], object]) -> "Service":
    """Imports torch, loads the models and writes the ready line."""
    from ..service import Service

    service = Service(settings, on_fault)
    output.write(service.ready.line() + b"\n")
    return service


def abort(fault: BaseException) -> NoReturn:
    """Ends the process with no clean-up, which could hang on a broken device."""
    print(f"duoscore: {describe(fault)}", file=sys.stderr, flush=True)
    os._exit(FAULT_STATUS)


def describe(fault: BaseException) -> str:
    cause = str(fault).strip().partition("\n")[0]
    return f"the worker stopped after a device fault: {cause}"
