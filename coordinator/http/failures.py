"""Errors as System One's statuses and bodies. Its client retries every 5xx, so bad input is always a 4xx."""

from typing import Any

import orjson
from fastapi import Response

from ...protocol.errors import DuoscoreError

_BY_CODE = {
    "too_large": (400, "max_tokens_exceeded"),
    "out_of_memory": (413, "out_of_memory"),
    "overloaded": (429, "overloaded"),
    "worker_lost": (503, "worker_lost"),
    "deadline_exceeded": (504, "deadline_exceeded"),
}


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

    def response(self) -> Response:
        headers = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "2"}}
        return Response(
            orjson.dumps({"detail": self.detail}), self.status, headers.get(self.status), "application/json"
        )
