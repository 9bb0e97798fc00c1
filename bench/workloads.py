"""The benchmark's requests, and its files of rows. Their text is random, so that it needs no data set."""

import itertools
import json
import random
import re
from dataclasses import dataclass
from functools import cache
from typing import Any

from tokenizers import Tokenizer

_WORD = re.compile("[Ġ▁]([a-z]{2,})")
_VOCABULARY = 20_000
# The share of words that the tokenizer does not know, and of those that are followed by a comma or a full stop.
_RARE, _COMMA, _STOP = 0.06, 0.05, 0.06


class Prose:
    """Sentences of a tokenizer's own words, which follow Zipf's law. A word comes to about 1.2 tokens."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        # A tokenizer numbers its tokens roughly by their frequency.
        tokens = sorted((id, token) for token, id in tokenizer.get_vocab().items())
        self._words = [found[1] for _, token in tokens if (found := _WORD.fullmatch(token))][:_VOCABULARY]
        self._words = self._words or [token for _, token in tokens if token.isalpha()][:_VOCABULARY]
        self._weights = list(itertools.accumulate(1 / rank for rank in range(3, len(self._words) + 3)))
        self._tokens = cache(lambda word: len(tokenizer.encode(f" {word}", add_special_tokens=False)))

    def words(self, rng: random.Random, count: int) -> list[str]:
        words = rng.choices(self._words, cum_weights=self._weights, k=count)
        for number, word in enumerate(words):
            word += rng.choice(self._words) if rng.random() < _RARE else ""
            word = word.capitalize() if not number or words[number - 1].endswith(".") else word
            mark = rng.random()
            words[number] = word + ("," if mark < _COMMA else "." if mark > 1 - _STOP else "")
        return words

    def text(self, rng: random.Random, tokens: float) -> str:
        """Whole words, as many as first reach this many tokens."""
        words = self.words(rng, max(1, round(tokens)))
        totals = itertools.accumulate(map(self._tokens, words))
        return " ".join(words[: next((n for n, total in enumerate(totals, 1) if total >= round(tokens)), None)])


@dataclass(frozen=True)
class Workload:
    """Requests that are sent one at a time. Sizes are in tokens, before a format adds its own."""

    name: str
    state: int
    questions: int
    question: int
    requests: int = 15
    # Each salt gives other text.
    salt: int = 0

    def request(self, prose: Prose, seed: int) -> dict[str, Any]:
        """Each seed gives another state and other questions, of lengths within a tenth of the workload's."""
        rng = random.Random(f"{self.name}{self.salt or ''} {seed}")

        def text(about: float) -> str:
            return prose.text(rng, about * rng.uniform(0.9, 1.1))

        def question() -> dict[str, Any]:
            if self.question < 45:
                return {"type": "noul", "instructions": text(self.question - 1) + "?"}
            # Half is the question, and half four options, each of which spends two tokens on its name.
            options = {name: text(self.question / 8 - 2) for name in ("first", "second", "third", "fourth")}
            return {"type": "choice", "instructions": text(self.question / 2 - 1) + "?", "criteria": options}

        return {"state": text(self.state), "questions": {f"q{number}": question() for number in range(self.questions)}}

    def line(self, prose: Prose, seed: int, **fields: Any) -> bytes:
        return json.dumps(self.request(prose, seed) | fields).encode()


@dataclass(frozen=True)
class FileWorkload:
    """One question about each of `requests` distinct rows: a noul, or a choice if it has `options`."""

    name: str
    requests: int
    # A row has this many words, or else this many tokens.
    words: int = 0
    tokens: int = 0
    options: int = 0
    # The tokens of a system prompt.
    rubric: int = 0
    question_first: bool = False
    salt: int = 0

    def rows(self, prose: Prose) -> list[str]:
        rng, rows = random.Random(f"{self.name}{self.salt or ''}"), dict[str, None]()
        while len(rows) < self.requests:
            rows[" ".join(prose.words(rng, self.words)) if self.words else prose.text(rng, self.tokens)] = None
        return list(rows)

    def shared(self, prose: Prose) -> dict[str, Any]:
        """The fields that all its requests have."""
        rng = random.Random(f"{self.name}{self.salt or ''} question")
        question: dict[str, Any] = {"type": "noul", "instructions": prose.text(rng, 10) + "?"}
        if self.options:
            names = (f"{prose.text(rng, 3).lower().replace(' ', '_')}_{n}" for n in range(self.options))
            question |= {"type": "choice", "criteria": dict.fromkeys(names)}
        system = {"_system": prose.text(rng, self.rubric)} if self.rubric else {}
        order = {"_prompt_order": "question-first"} if self.question_first else {}
        return {"questions": {"q": question}} | system | order


def state_of(prose: Prose, tokens: int, seed: int) -> str:
    return prose.text(random.Random(f"{tokens} {seed}"), tokens)


STANDARD = [
    Workload("short", 300, 1, 60),
    Workload("typical", 100, 5, 100),
    Workload("wide", 50, 48, 25, requests=9),
    Workload("document", 4000, 5, 60, requests=9),
    Workload("long", 32000, 8, 60, requests=3),
]
# Sizes at which single small scorers are compared. In the `chat` format `six` comes to about 400 tokens,
# and each question of `follow-up` to 50.
SINGLE = [
    Workload("six", 130, 6, 32, requests=50),
    Workload("article", 2200, 5, 50, requests=30),
    Workload("follow-up", 2200, 5, 41, requests=30),
]
WORKLOADS = {workload.name: workload for workload in STANDARD + SINGLE}
FILES = {
    workload.name: workload
    for workload in (
        FileWorkload("rows", 20_000, words=30),
        FileWorkload("bulk", 20_000, words=30, question_first=True),
        FileWorkload("labels", 20_000, words=12, options=77, question_first=True),
        FileWorkload("rubric", 3_000, tokens=200, rubric=2000),
    )
}
