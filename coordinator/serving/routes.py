"""The routes to the models."""

from dataclasses import dataclass
from typing import Any

from ...protocol.replies import Explained, Weighed
from .choices import Completion
from .classify import ClassifyBody, ClassifyResponse
from .decisions import Decisions, DecisionsBody
from .embeddings import EmbeddingsBody, EmbeddingsResponse
from .failures import OpenAIProblem, Problem, ProblemShape
from .generation import ChatBody, CompletionsBody, LikelihoodBody
from .rerank import RerankBody, RerankResponse, TeiRank, TeiRerankBody
from .systemone import ExplainBody, SystemOneBody, SystemOneResponse
from .translation import Body


@dataclass(frozen=True)
class Route:
    body: type[Body]
    response: Any
    # Its label in the metrics.
    front: str
    summary: str


_RERANK = "Duo's ranking of documents by their relevance to a query, as Cohere's API gives it."

ROUTES = {
    "/v1/systemone": Route(SystemOneBody, SystemOneResponse, "http", "Answers questions about a state."),
    "/v1/decisions": Route(DecisionsBody, Decisions, "http", "The same answers, as OpenAI's API gives them."),
    "/v1/explain": Route(ExplainBody, Explained, "http", "The prompts for a System One request. No model runs."),
    "/v1/chat/completions": Route(ChatBody, Completion, "chat", "K's reply to a chat, as OpenAI's API gives it."),
    "/v1/completions": Route(CompletionsBody, Completion, "completions", "K's continuation of each prompt."),
    "/v1/loglikelihood": Route(LikelihoodBody, Weighed, "loglikelihood", "The log-probability of each continuation."),
    "/v1/rerank": Route(RerankBody, RerankResponse, "rerank", _RERANK),
    "/v2/rerank": Route(RerankBody, RerankResponse, "rerank", _RERANK),
    "/rerank": Route(TeiRerankBody, RerankResponse | list[TeiRank], "rerank", _RERANK),
    "/classify": Route(ClassifyBody, ClassifyResponse, "classify", "K's label for each text or chat, as vLLM's."),
    "/v1/embeddings": Route(EmbeddingsBody, EmbeddingsResponse, "embeddings", "K's vector for each text, as OpenAI's."),
}
MODELS = "/v1/models"
# Every other path needs the API key.
OPEN = ("/health", "/ready", "/metrics", "/openapi.json", "/docs")


def problem_shape(path: str) -> ProblemShape:
    """How the clients of a path read errors."""
    if path.startswith(f"{MODELS}/"):
        return OpenAIProblem
    return ROUTES[path].body.PROBLEM if path in ROUTES else Problem
