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
from ..protocol.replies import Generated, Partial, Scored, Stats, Weighed
from .client import Client
from .local import Coordinator

__all__ = [
    "Choice",
    "Client",
    "Coordinator",
    "DeadlineExceeded",
    "DuoscoreError",
    "Generated",
    "InvalidRequest",
    "Noul",
    "OutOfMemory",
    "Overloaded",
    "Partial",
    "Score",
    "Scored",
    "StartupError",
    "Stats",
    "TooLarge",
    "Weighed",
    "WorkerLost",
]
