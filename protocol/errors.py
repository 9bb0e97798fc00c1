"""Errors, one class for each code of the wire."""

from typing import ClassVar


class DuoscoreError(Exception):
    """A request failed. The message says what is wrong and where.

    `path` leads to the field at fault, as in `InvalidRequest("missing", "questions", "team", "criteria")`.
    """

    code: ClassVar[str] = "internal"

    def __init__(self, cause: str = "", *path: str | int) -> None:
        super().__init__(cause, *path)
        self.cause, self.path = cause, path

    @property
    def field(self) -> str | None:
        """The path as a message shows it, such as `questions.team.criteria`."""
        return ".".join(map(str, self.path)) if self.path else None

    def __str__(self) -> str:
        return f"{self.field}: {self.cause}" if self.path else self.cause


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
