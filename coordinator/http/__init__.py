"""The HTTP front: the System One API, health and metrics."""
