"""Errors as System One's and OpenAI's statuses and bodies. Their clients retry every 5xx, so bad input is a 4xx."""

import re
from typing import Any

import orjson
from fastapi import Response

from ...protocol.errors import DuoscoreError
from ...protocol.replies import Record
from .routes import OPENAI_STYLE

_BY_CODE = {
    "too_large": (400, "max_tokens_exceeded"),
    "out_of_memory": (413, "out_of_memory"),
    "overloaded": (429, "overloaded"),
    "worker_lost": (503, "worker_lost"),
    "deadline_exceeded": (504, "deadline_exceeded"),
}
_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_OPENAI_CODES = {"max_tokens_exceeded": "context_length_exceeded", "authentication_error": "invalid_api_key"}


class OpenAIError(Record):
    message: str
    type: str
    param: str | None
    code: str | None


class OpenAIProblem(Record):
    error: OpenAIError


class Failure(Exception):
    def __init__(self, status: int, detail: Any) -> None:
        self.status, self.detail = status, detail

    @classmethod
    def typed(cls, status: int, error_type: str, message: str) -> "Failure":
        return cls(status, {"error_type": error_type, "message": message})

    @classmethod
    def malformed(cls, path: list[str], cause: str) -> "Failure":
        return cls(422, [{"loc": ["body", *path], "msg": cause, "type": "value_error"}])

    @classmethod
    def of(cls, error: DuoscoreError) -> "Failure":
        """For the reply to a request whose shape and size were found good."""
        if error.code == "invalid_request":
            return cls(400, str(error))
        return cls.typed(*_BY_CODE.get(error.code, (500, error.code)), str(error))

    def response(self, route: str = "") -> Response:
        """In the shape that the clients of `route` read."""
        headers = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "2"}}
        body = self.openai_body() if route in OPENAI_STYLE else orjson.dumps({"detail": self.detail})
        return Response(body, self.status, headers.get(self.status), "application/json")

    def openai_body(self) -> bytes:
        typed = isinstance(self.detail, dict)
        message, code = (self.detail["message"], self.detail["error_type"]) if typed else (str(self.detail), "")
        field = re.match(r"([\w.]+): ", message)
        error = OpenAIError(
            message=message,
            type=_OPENAI_TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error"),
            param=field[1] if field else None,
            code=_OPENAI_CODES.get(code, code) or None,
        )
        return OpenAIProblem(error=error).line()
