"""The HTTP front: the System One API, OpenAI's chat completions, health and metrics."""
