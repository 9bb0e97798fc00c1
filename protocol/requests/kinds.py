"""The table of all kinds of request, and the two that only look at the worker."""

from typing import Literal, get_args

from pydantic import (
    Field,
)

from .base import Integer, Request
from .generation import GenerateRequest, LikelihoodRequest
from .options import option, option_of
from .scoring import QuestionRequest, ScoringKind
from .texts import ClassifyRequest, EmbedRequest, RerankRequest


class ProbeRequest(Request):
    """The time of one pass, eager and as a CUDA graph."""

    kind: Literal["graph_probe"] = option("_kind", "graph_probe", "What to do.", record=None)
    tokens: Integer | None = Field(default=None, ge=1)


class StatsRequest(Request):
    """The worker's counters."""

    kind: Literal["stats"] = option("_kind", "stats", "What to do.", record=None)


# By `_kind`.
KINDS: dict[str, type[Request]] = {
    **dict.fromkeys([*get_args(ScoringKind), "explain"], QuestionRequest),
    "graph_probe": ProbeRequest,
    "loglikelihood": LikelihoodRequest,
    "generate": GenerateRequest,
    "rerank": RerankRequest,
    "classify": ClassifyRequest,
    "embed": EmbedRequest,
    "stats": StatsRequest,
}
# The fields of all kinds, and the options among them, by their names on the wire.
FIELDS = {name: field for model in (*KINDS.values(), Request) for name, field in model.wire_fields().items()}
OPTIONS = {name: declared for name, field in FIELDS.items() if (declared := option_of(field))}
