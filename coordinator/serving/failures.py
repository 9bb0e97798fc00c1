"""Errors as System One's and OpenAI's statuses and bodies. Their clients retry every 5xx, so bad input is a 4xx."""

from typing import ClassVar

from fastapi import Response

from ...protocol.errors import DuoscoreError
from ...protocol.replies import Record

_BY_CODE = {
    "invalid_request": (400, None),
    "too_large": (400, "max_tokens_exceeded"),
    "out_of_memory": (413, "out_of_memory"),
    "overloaded": (429, "overloaded"),
    "worker_lost": (503, "worker_lost"),
    "deadline_exceeded": (504, "deadline_exceeded"),
}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "2"}}
_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_OPENAI_CODES = {"max_tokens_exceeded": "context_length_exceeded", "authentication_error": "invalid_api_key"}


class Failure(Exception):
    """`code` is for programs, and `error` is what a request's validation or the worker found."""

    def __init__(self, status: int, error: DuoscoreError | str, code: str | None = None) -> None:
        self.status, self.code = status, code
        # A new one, since an error's traceback holds the decoded body.
        self.error = DuoscoreError(error) if isinstance(error, str) else DuoscoreError(error.cause, *error.path)

    @classmethod
    def of(cls, error: DuoscoreError) -> "Failure":
        """For the worker's reply to a request whose shape and size were found good."""
        status, code = _BY_CODE.get(error.code, (500, error.code))
        return cls(status, error, code)

    def response(self, shape: "ProblemShape") -> Response:
        status = shape.STATUSES.get(self.status, self.status)
        return Response(shape.of(self).line(), status, _HEADERS.get(status), "application/json")


class Cause(Record):
    error_type: str
    message: str


class Mistake(Record):
    loc: list[str]
    msg: str
    type: str = "value_error"


class Problem(Record):
    """System One's error."""

    # The statuses that it gives in the place of a failure's.
    STATUSES: ClassVar = {404: 400}

    detail: str | Cause | list[Mistake]

    @classmethod
    def of(cls, failure: Failure) -> "Problem":
        error, code = failure.error, "api_usage_error" if failure.status == 404 else failure.code
        if failure.status == 422:
            return cls(detail=[Mistake(loc=["body", *map(str, error.path)], msg=error.cause)])
        return cls(detail=Cause(error_type=code, message=str(error)) if code else str(error))


class OpenAIError(Record):
    message: str
    type: str
    param: str | None
    code: str | None


class OpenAIProblem(Record):
    STATUSES: ClassVar = {422: 400}

    error: OpenAIError

    @classmethod
    def of(cls, failure: Failure) -> "OpenAIProblem":
        kind = _OPENAI_TYPES.get(failure.status, "invalid_request_error" if failure.status < 500 else "server_error")
        code = failure.code and _OPENAI_CODES.get(failure.code, failure.code)
        return cls(error=OpenAIError(message=str(failure.error), type=kind, param=failure.error.field, code=code))


ProblemShape = type[Problem | OpenAIProblem]
