"""Requests: one model for each kind, and `validate`, which turns a decoded line into one of them."""

# ruff: noqa: F401

from .base import PromptedRequest, Request
from .generation import GenerateRequest, LikelihoodRequest
from .kinds import FIELDS, KINDS, OPTIONS, ProbeRequest
from .messages import Message
from .scoring import QuestionRequest, State
from .texts import ClassifyRequest, EmbedRequest, RerankRequest
from .validation import (
    REPEATED_QUESTION_BYTES,
    Validator,
    echoed_id,
    model_of,
    scores,
    unread_fields,
    validate,
)
