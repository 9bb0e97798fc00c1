"""The worker as a process: its stdout and its end."""

import os
import sys
import threading
from typing import NoReturn

FAULT_STATUS = 3


class Output:
    """The real stdout. From its creation on, whatever else is printed, even from C, goes to stderr."""

    def __init__(self) -> None:
        self._stream = os.fdopen(os.dup(1), "wb")
        self._turn = threading.Lock()
        os.dup2(2, 1)
        sys.stdout = sys.stderr

    def write(self, data: bytes) -> None:
        try:
            with self._turn:
                self._stream.write(data)
                self._stream.flush()
        except BrokenPipeError:
            os._exit(0)  # The reader has what it wanted, as with `| head`.


def abort(fault: BaseException) -> NoReturn:
    """Ends the process with no clean-up, which could hang on a broken device."""
    print(f"duoscore: {describe(fault)}", file=sys.stderr, flush=True)
    os._exit(FAULT_STATUS)


def describe(fault: BaseException) -> str:
    cause = str(fault).strip().partition("\n")[0]
    return f"the worker stopped after a device fault: {cause}"
