"""The benchmark's requests. Their texts are common words, which any tokenizer makes one token each."""

import json
import random
from dataclasses import dataclass
from typing import Any

_WORDS = (  # noqa: SIM905
    "order late price team account week paid call open close part line note report water light road house city plan "
    "before after with from about over under never always again today later good poor new old large small first last "
    "send take keep move work read show help need want find check change return start stop wait ask tell give make"
).split()


@dataclass(frozen=True)
class Workload:
    """Sizes are in tokens, before a format adds its own."""

    name: str
    state: int
    questions: int
    question: int
    requests: int = 15

    def request(self, seed: int) -> dict[str, Any]:
        """Each seed gives another state, and other lengths within a tenth of the workload's."""
        rng = random.Random(f"{self.name} {seed}")

        def words(about: float) -> str:
            return " ".join(rng.choices(_WORDS, k=max(1, round(about * rng.uniform(0.9, 1.1)))))

        def question() -> dict[str, Any]:
            if self.question < 45:
                return {"type": "noul", "instructions": words(self.question - 1) + "?"}
            # Half is the question, and half four options, each of which spends two tokens on its name.
            options = {name: words(self.question / 8 - 2) for name in rng.sample(_WORDS, 4)}
            return {"type": "choice", "instructions": words(self.question / 2 - 1) + "?", "criteria": options}

        return {"state": words(self.state), "questions": {f"q{number}": question() for number in range(self.questions)}}

    def line(self, seed: int, **fields: Any) -> bytes:
        return json.dumps(self.request(seed) | fields).encode()


def state_of(tokens: int, seed: int) -> str:
    return " ".join(random.Random(f"{tokens} {seed}").choices(_WORDS, k=tokens))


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
