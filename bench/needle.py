"""Facts planted at chosen depths of a long state, and a choice that asks for each."""

import random
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean
from typing import Any

from ..protocol import presets
from .report import Row
from .session import Session
from .studies import Study

_PARTS = (
    ["The baker", "A driver", "Our neighbour", "The clerk", "An old sailor", "The nurse", "A student", "The farmer"],
    ["counted", "painted", "carried", "repaired", "sold", "cleaned", "looked for", "talked about"],
    ["the chairs", "two boats", "a fence", "the windows", "some boxes", "a long ladder", "the lamps", "three carts"],
    ["at dawn", "after lunch", "in the rain", "last spring", "near the bridge", "before dark", "all week", "in town"],
)
_SECRETS = (  # noqa: SIM905
    "walnut comet tiger violin marble pepper canyon falcon velvet cactus harbor saddle orchid copper igloo mango "
    "anchor bison cobalt dolphin ember fossil glacier hazel jasmine kettle lemon meteor nickel otter parrot quartz"
).split()


def request(length: int, depths: Sequence[float], seed: int, count: Callable[[str], int]) -> dict[str, Any]:
    """A state of about `length` tokens by `count`, with `gold`. The wrong options are words that it does not hold."""
    rng, sentences, tokens = random.Random(seed), list[str](), 12 * len(depths)
    while tokens < length:
        sentences.append(" ".join(map(rng.choice, _PARTS)) + ".")
        tokens += count(" " + sentences[-1])
    words = rng.sample(_SECRETS, len(_SECRETS))
    planted, absent = words[:-8], words[-8:]
    lockers, questions, gold = rng.sample(range(100, 1000), len(depths)), {}, {}
    filler = len(sentences)
    for number, depth in sorted(enumerate(depths), key=lambda each: -each[1]):
        name, secret = str(number), planted[number % len(planted)]
        sentences.insert(round(depth * filler), f"The password of locker {lockers[number]} is {secret}.")
        options = dict.fromkeys(rng.sample([secret, *rng.sample(absent, 3)], 4))
        asked = f"What is the password of locker {lockers[number]}?"
        questions[name], gold[name] = {"type": "choice", "instructions": asked, "criteria": options}, secret
    return {"state": " ".join(sentences), "questions": questions, "gold": gold}


def needle(study: Study) -> Iterator[Row]:
    for length in study.lengths:
        yield from _found(study.session, length, study.depths, study.workload.requests)


def _found(session: Session, length: int, depths: Sequence[float], states: int) -> Iterator[Row]:
    """A row for dense attention and one for `sparse`, on the same states."""
    tokenizer = session.runners[0].format.tokenizer
    requests = [request(length, depths, seed, lambda text: len(tokenizer.encode(text))) for seed in range(states)]
    for name, opt in (("dense", "best"), ("sparse", sorted(presets.PATCHES))):
        sent = [session.send(each | {"_opt": opt, "_cache": False, "_kind": "concurrent"}) for each in requests]
        answers = [
            (reply["Duo"]["answers"][question], gold)
            for each, (_, reply) in zip(requests, sent, strict=True)
            for question, gold in each["gold"].items()
        ]
        yield {
            "state": length,
            "attention": name,
            "found": f"{sum(given['choice'] == gold for given, gold in answers)} of {len(answers)}",
            "mean probability": fmean(given["probabilities"][gold] for given, gold in answers),
            "blocks kept": fmean(reply["optimization"]["k_route"]["sparse_share"] or 1 for _, reply in sent),
            "ms": fmean(ms for ms, _ in sent),
        }
