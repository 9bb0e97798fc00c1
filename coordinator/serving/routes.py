"""The paths of the routes."""

SYSTEM_ONE, EXPLAIN, CHAT, CLASSIFY = "/v1/systemone", "/v1/explain", "/v1/chat/completions", "/classify"
COMPLETIONS, LIKELIHOOD = "/v1/completions", "/v1/loglikelihood"
RERANK = ("/v1/rerank", "/v2/rerank", "/rerank")

# These routes give errors in OpenAI's shape, as they do in vLLM.
OPENAI_STYLE = (CHAT, COMPLETIONS, LIKELIHOOD, *RERANK, CLASSIFY)
ALL = (SYSTEM_ONE, EXPLAIN, *OPENAI_STYLE, "/v1/models", "/health", "/ready", "/metrics")


def is_api(path: str) -> bool:
    """Whether a path needs the API key. Health, readiness, metrics and the schema do not."""
    # By prefix, since Starlette also routes a path that has a newline at its end.
    return path.startswith(("/v1/", *OPENAI_STYLE))
