"""The unordered link between a client, the coordinator and a worker."""

from .errors import DuoscoreError
from .lines import decode
from .replies import ErrorReply
from .requests import echoed_id
from .settings import Limits


def refusal(error: DuoscoreError, line: bytes, limits: Limits) -> bytes:
    """The reply to a line that no model will see, with its id if it has one."""
    try:
        id = echoed_id(decode(line, limits), limits)
    except DuoscoreError:
        id = None
    return ErrorReply.of(error, id).line()
