"""The phrases that `chat` and `cloze` share."""

from typing import Any

from ...protocol.questions import Noul, Question
from ...protocol.requests import State
from .flatten import flatten


def about(description: Any) -> str:
    """Instructions or a description as text; empty where there are none."""
    return "" if description is None else flatten(description)


def opening(state: State) -> str:
    return f'Text: "{flatten(state)}"\n\nQuestion:'


def stem(question: Question) -> str:
    """What follows the opening. A noul's descriptions belong to it, since its labels stay Yes and No."""
    instructions = about(question.instructions)
    if not isinstance(question, Noul):
        return f" {instructions or 'Which option fits the text?'}"
    sides = {"Yes": about(question.sides.get("true")), "No": about(question.sides.get("false"))}
    meanings = "".join(f"\n{word}: {text}" for word, text in sides.items() if text)
    return f" {instructions or 'Is this true of the text?'}{meanings}"
