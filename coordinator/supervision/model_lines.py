"""A worker's models in words, for a log or a terminal."""

from ...protocol.cli.terminal import printable
from ...protocol.replies import Ready


def describe_models(ready: Ready) -> list[str]:
    return [
        printable(f"{role} is {model.name} ({model.format}, {model.scheme}, on {ready.gpu or 'the CPU'}).")
        for role, model in (("K", ready.k), ("U", ready.u))
        if model
    ]
