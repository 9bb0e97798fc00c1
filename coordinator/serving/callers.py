"""Who calls, and the id by which a call is traced."""

import hmac
import os
import re
import secrets
from collections.abc import Sequence

from starlette.types import Scope

from ...protocol.link.callers import Caller
from .failures import Failure
from .routes import OPEN

_WRONG_KEY = "the API key is missing or wrong; send `Authorization: Bearer KEY`"
# Any other id is replaced, since it could forge a line of the log.
_REQUEST_ID = re.compile(rb"[ -~]{1,200}")


def api_keys(given: Sequence[str] | None = None) -> list[str]:
    """Those given, or else the lines of `DUO_API_KEY`."""
    return [key.strip() for key in given or os.environ.get("DUO_API_KEY", "").splitlines() if key.strip()]


def caller_of(scope: Scope, keys: Sequence[str]) -> Caller:
    """The number of the caller's key, and its address: one program may open many connections."""
    address = (scope.get("client") or [None])[0]
    if not keys or scope["path"] in OPEN:
        return 0, address
    scheme, _, given = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
    for number, key in enumerate(keys, 1):
        if scheme.lower() == b"bearer" and hmac.compare_digest(given.strip(), key.encode()):
            return number, address
    raise Failure(401, _WRONG_KEY, "authentication_error")


def tracing_headers(scope: Scope) -> list[tuple[bytes, bytes]]:
    """The caller's `x-request-id` or a new one, under OpenAI's name and System One's."""
    given = dict(scope["headers"]).get(b"x-request-id", b"")
    id = given if _REQUEST_ID.fullmatch(given) else f"req_{secrets.token_hex(12)}".encode()
    return [(b"x-request-id", id), (b"x-typesafe-request-id", id)]
