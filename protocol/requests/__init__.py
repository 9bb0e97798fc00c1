"""Requests: one model for each kind, and `validate`, which turns a decoded line into one of them."""

from .base import PromptedRequest, Request
from .kinds import (
    FIELDS,
    KINDS,
    OPTIONS,
    ClassifyRequest,
    EmbedRequest,
    GenerateRequest,
    LikelihoodRequest,
    ProbeRequest,
    QuestionRequest,
    RerankRequest,
    State,
    StatsRequest,
)
from .messages import Message
from .validation import (
    REPEATED_QUESTION_BYTES,
    Validator,
    echoed_id,
    model_of,
    salt_of,
    scores,
    unread_fields,
    validate,
)

__all__ = [
    "FIELDS",
    "KINDS",
    "OPTIONS",
    "REPEATED_QUESTION_BYTES",
    "ClassifyRequest",
    "EmbedRequest",
    "GenerateRequest",
    "LikelihoodRequest",
    "Message",
    "ProbeRequest",
    "PromptedRequest",
    "QuestionRequest",
    "Request",
    "RerankRequest",
    "State",
    "StatsRequest",
    "Validator",
    "echoed_id",
    "model_of",
    "salt_of",
    "scores",
    "unread_fields",
    "validate",
]
