"""The parent process: supervision, the fronts, the command line and the Python API. It never imports torch."""

from ..protocol.errors import (
    DeadlineExceeded,
    DuoscoreError,
    InvalidRequest,
    OutOfMemory,
    Overloaded,
    StartupError,
    TooLarge,
    WorkerLost,
)
from ..protocol.questions import Choice, Noul, Score
from ..protocol.replies import Classified, Embedded, Generated, Partial, Reranked, Scored, Stats, Weighed
from ..protocol.tags import Tags
from .api.client import Client
from .api.decide import Decided
from .api.local import Coordinator

__all__ = [
    "Choice",
    "Classified",
    "Client",
    "Coordinator",
    "DeadlineExceeded",
    "Decided",
    "DuoscoreError",
    "Embedded",
    "Generated",
    "InvalidRequest",
    "Noul",
    "OutOfMemory",
    "Overloaded",
    "Partial",
    "Reranked",
    "Score",
    "Scored",
    "StartupError",
    "Stats",
    "Tags",
    "TooLarge",
    "Weighed",
    "WorkerLost",
]
