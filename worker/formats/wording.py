"""The wording that `chat` and `cloze` share."""

from collections.abc import Sequence

from ...protocol.questions import Choice, Noul, Question
from ...protocol.requests import State
from .flatten import flatten


def state(state: State) -> str:
    return f'Text: "{flatten(state)}"\n\nQuestion:'


def stem(question: Question) -> str:
    return " " + (flatten(question.instructions) if question.instructions not in (None, "") else "Which fits the text?")


def yes_or_no(question: Noul, words: Sequence[str] = ("Yes", "No")) -> str:
    sides = {"Yes": question.sides.get("true"), "No": question.sides.get("false")}
    meanings = "".join(f"\n{word}: {flatten(sides[word])}" for word in words if sides[word] not in (None, ""))
    return f"{stem(question)}{meanings}\nAnswer {' or '.join(words)}."


def option_texts(question: Question) -> dict[str, str]:
    if isinstance(question, Choice):
        return {k: k if v in (None, "") else f"{k}: {flatten(v)}" for k, v in question.criteria.items()}
    return {str(level): flatten(about) for level, about in enumerate(question.criteria or ())}
