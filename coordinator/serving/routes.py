"""The routes to the models."""

from typing import Any, NamedTuple

from ...protocol.replies import Explained, Weighed
from . import texts
from .choices import Completion
from .decisions import Decisions, DecisionsBody
from .failures import OpenAIProblem, Problem, ProblemShape
from .generation import ChatBody, CompletionsBody, LikelihoodBody
from .systemone import ExplainBody, SystemOneBody, SystemOneResponse
from .translation import Body


class Route(NamedTuple):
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
    "/v1/rerank": Route(texts.RerankBody, texts.RerankResponse, "rerank", _RERANK),
    "/v2/rerank": Route(texts.RerankBody, texts.RerankResponse, "rerank", _RERANK),
    "/rerank": Route(texts.TeiRerankBody, texts.RerankResponse | list[texts.TeiRank], "rerank", _RERANK),
    "/classify": Route(texts.ClassifyBody, texts.ClassifyResponse, "classify", "K's labels, as vLLM gives them."),
    "/v1/embeddings": Route(texts.EmbeddingsBody, texts.EmbeddingsResponse, "embeddings", "K's vectors, as OpenAI's."),
}
MODELS = "/v1/models"
# Every other path needs the API key.
OPEN = ("/health", "/ready", "/metrics", "/openapi.json", "/docs")


def problem_shape(path: str) -> ProblemShape:
    """How the clients of a path read errors."""
    if path.startswith(f"{MODELS}/"):
        return OpenAIProblem
    return ROUTES[path].body.PROBLEM if path in ROUTES else Problem
