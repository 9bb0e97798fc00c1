"""Errors, one class for each code of the wire."""

from typing import ClassVar


class DuoscoreError(Exception):
    """A request failed. The message says what is wrong and where."""

    code: ClassVar[str] = "internal"


class InvalidRequest(DuoscoreError):
    code = "invalid_request"


class TooLarge(DuoscoreError):
    code = "too_large"


class Overloaded(DuoscoreError):
    code = "overloaded"


class DeadlineExceeded(DuoscoreError):
    code = "deadline_exceeded"


class OutOfMemory(DuoscoreError):
    code = "out_of_memory"


class WorkerLost(DuoscoreError):
    code = "worker_lost"


class StartupError(Exception):
    """The worker cannot start. The message is one sentence for the person who started it."""


ERRORS: dict[str, type[DuoscoreError]] = {
    error.code: error
    for error in (DuoscoreError, InvalidRequest, TooLarge, Overloaded, DeadlineExceeded, OutOfMemory, WorkerLost)
}
