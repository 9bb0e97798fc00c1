"""Which rows a cheap stage may answer: a pilot, rounds of the least sure rows, and one certifying sample."""

import io
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from .certify import FAILED, FEWEST_RANDOM, RATES, UNASKED, Flags, Floats, Guesses, Ints, Trial, certify, forecast
from .promise import RISK
from .stages import MOST_EXAMPLES, Stage

# The pilot takes this share of the file. It doubles until the stage pays or it has enough rows.
_PILOT_SHARE, _LARGEST_PILOT, _ENOUGH = 0.02, 8192, 2000
# While a student learns the pilot, the reference may go on with this share of the file.
_AHEAD_SHARE = 0.05
# A stage pays for a question if it is expected to answer this share of the rows that are left.
_LEAST_SAVING = 0.1
# A round adds this share to the rows that were asked before it. It picks them from a pool of random rows.
_GROWTH, _SMALLEST_ROUND, _POOL_SIZES = 0.2, 128, (2**14, 2**16)
# The rounds go on while doubling the rows that were asked spares the reference this share of the file.
_LEAST_GAIN = 0.01
_BLOCK = 2**13


class File(NamedTuple):
    """The rows, numbered from 0, and their reference. The options of all questions stand side by side."""

    # For each row, the first that is the same request.
    first: Ints
    # For rows and the name of a phase: the reference's probabilities `[rows, options]`, with NaN where it failed.
    ask: Callable[[Ints, str], Floats]
    # The rows whose answers are stored already.
    answered: Sequence[int] = ()
    # Has the stage read every row, in one long pass. False if that was given up, for being too slow to save time.
    read_all: Callable[[], bool] = lambda: True
    # Calls a function, and may have the reference answer some of the rows meanwhile. It does not tell those answers.
    overlap: Callable[[Callable[[], Floats], Ints], Floats] = lambda learn, rows: learn()
    # Keeps the run's state, which a resumed run is given as `saved`.
    save: Callable[[bytes], None] = lambda state: None
    saved: bytes | None = None


class Question(NamedTuple):
    is_noul: bool
    # Its options' columns.
    span: slice


def side_by_side(questions: Sequence[tuple[bool, int]]) -> list[Question]:
    """From whether each question is a noul, and its number of options."""
    ends = itertools.accumulate(options for _, options in questions)
    return [Question(noul, slice(end - options, end)) for (noul, options), end in zip(questions, ends, strict=True)]


class Outcome(NamedTuple):
    """For one question."""

    # The rows that take the cheap stage's answer. The reference answers all others.
    cheap: Flags
    # For each option, the estimated share of the reference's answers that the results keep. NaN if none was seen.
    recall: Floats | None = None
    # Whether always giving the commonest answer would meet the target.
    lopsided: bool = False


class Plan(NamedTuple):
    """The forecast for a stage, at the sampling `rate` that lets it answer the most."""

    # By question.
    paying: Flags
    # The rows that the stage would answer, as a mean over the questions.
    kept: float
    rate: float
    # The rows that would go to the reference, as a mean over the paying questions.
    escalated: float
    # Those of them that are in the pool, by their place in it, least sure first.
    unsure: Ints


class Shortcut:
    def __init__(
        self, file: File, stage: Stage, questions: Sequence[Question], agreement: float, seed: int | None
    ) -> None:
        self._file, self._stage, self._questions, self._agreement = file, stage, questions, agreement
        self._rows, self._seed = len(file.first), seed
        # `[questions, rows]`: the reference's top answers.
        self._known = np.full((len(questions), self._rows), UNASKED, np.int32)
        self._lopsided = np.zeros(len(questions), bool)

    def run(self) -> list[Outcome]:
        if self._file.saved:
            state = dict(np.load(io.BytesIO(self._file.saved)))
        else:
            state = self._prepare()
            # Before the sample is asked, so that a resumed run can neither train on it nor draw another.
            np.savez_compressed(buffer := io.BytesIO(), allow_pickle=False, **state)
            self._file.save(buffer.getvalue())
        before, sample, paying, lopsided = (state.pop(name) for name in ("before", "sample", "paying", "lopsided"))
        nothing = np.zeros(self._rows, bool)
        outcomes = [Outcome(nothing, lopsided=bool(each)) for each in lopsided]
        if not paying.any():
            return outcomes
        self._stage.head, self._known = state, before.copy()
        self._file.read_all()
        self._ask(sample, "sample")
        unasked = self._unasked()
        for index, (sampled, others) in enumerate(zip(self._guess(sample), self._guess(unasked), strict=False)):
            if not paying[index]:
                continue
            question, answers = self._questions[index], self._known[index, sample]
            thresholds = certify(
                sampled, answers, before[index], question.is_noul, self._agreement, RISK / paying.sum()
            )
            totals = _totals(before[index], answers, question)
            if self._is_lopsided(totals, question):
                outcomes[index] = Outcome(nothing, lopsided=True)
            elif (accepted := others.above(thresholds)).any():
                cheap = nothing.copy()
                cheap[unasked[accepted]] = True
                lost = _counts(answers[sampled.above(thresholds) & (sampled.top != answers)], question)
                lost *= len(unasked) / len(sample)
                outcomes[index] = Outcome(cheap, 1 - lost / np.where(totals, totals, np.nan))
        return outcomes

    def _prepare(self) -> dict[str, np.ndarray]:
        """Trains the stage and draws the sample. Gives all that the rest of the run needs."""
        self._teach(np.array(self._file.answered, int), "stored answers")
        # A run that reuses the answers of another with the same seed must still draw independently of it.
        random = np.random.default_rng(None if self._seed is None else [self._seed, len(self._unasked())])
        # The sample will be the first rows in this order that are still unasked. Nothing else depends on the order,
        # so the sample is uniform, and the reference can begin on it while it would otherwise wait for the stage.
        order = random.spawn(1)[0].permutation(self._rows)
        plan, pilot = self._pilot(random, self._file.first[order[: int(_AHEAD_SHARE * self._rows)]])
        if plan.paying.any() and self._file.read_all():
            plan = self._rounds(random, plan, pilot)
        else:
            plan.paying[:] = False
        unasked = order[self._known[0, order] == UNASKED]
        sample = np.sort(unasked[: int(np.ceil(plan.rate * len(unasked)))])
        state = {"before": self._known, "sample": sample, "paying": plan.paying, "lopsided": self._lopsided}
        return state | self._stage.head if plan.paying.any() else state

    def _pilot(self, random: np.random.Generator, ahead: Ints) -> tuple[Plan, list[Trial]]:
        """Tries the stage on a few random rows, before it reads all the others."""
        # A student that has learned from earlier runs needs these rows only for the forecast.
        fewest = FEWEST_RANDOM // 2 if sum(map(len, self._stage.examples)) >= FEWEST_RANDOM else FEWEST_RANDOM
        size, asked = int(np.clip(_PILOT_SHARE * self._rows, fewest, _LARGEST_PILOT)), 0
        while True:
            rows, before = self._draw(random, size), self._known.copy()
            trials = self._teach(rows, "pilot", ahead)
            for index, question in enumerate(self._questions):
                totals = _totals(before[index], self._known[index, rows], question)
                self._lopsided[index] = self._is_lopsided(totals, question)
            plan = self._plan([trial.guesses for trial in trials], [trials])
            size = asked = asked + size
            if plan.paying.any() or asked >= _ENOUGH or not len(self._unasked()):
                return plan, trials

    def _rounds(self, random: np.random.Generator, plan: Plan, pilot: list[Trial]) -> Plan:
        """Trains on the least sure rows, which would go to the reference anyway, for as long as that pays."""
        trials, history, asked = [pilot], list[tuple[int, float]](), len(pilot[0].answers)
        for number in itertools.count(1):
            pool = self._draw(random, int(np.clip(8 * asked, *_POOL_SIZES)))
            plan = self._plan(self._guess(pool), trials)
            history.append((asked, plan.kept))
            # Early forecasts are too noisy to compare.
            earlier = [kept for rows, kept in history if _ENOUGH <= rows <= asked / 2]
            stalled = earlier and plan.kept - earlier[-1] < _LEAST_GAIN * self._rows
            # Once few rows are bound for the reference, a round would take some that are not.
            size = max(_SMALLEST_ROUND, int(_GROWTH * asked))
            if stalled or plan.escalated < 1.25 * size or asked + size > MOST_EXAMPLES:
                break
            rows = np.unique(self._file.first[pool[plan.unsure[:size]]])
            guesses = self._guess(rows)
            self._teach(rows, f"round {number}")
            latest = [Trial(each, known[rows]) for each, known in zip(guesses, self._known, strict=True)]
            trials, asked = [pilot, latest], asked + size
        return plan

    def _plan(self, pool: list[Guesses], trials: list[list[Trial]]) -> Plan:
        """Forecasts from the guesses for a uniform `pool` of unasked rows. The inner lists are by question."""
        kept, thresholds = np.zeros((len(self._questions), len(RATES))), {}
        candidates = np.flatnonzero(~self._lopsided) if (left := len(self._unasked())) else []
        for index in candidates:
            kept[index], thresholds[index] = forecast(
                pool[index], [batch[index] for batch in trials], self._known[index],
                self._questions[index].is_noul, self._agreement, RISK / len(candidates),
            )  # fmt: skip
        best, escalated = int(kept.sum(0).argmax()), 0.0
        paying, margins = kept[:, best] > _LEAST_SAVING * left, np.full(len(pool[0].top) if pool else 0, np.inf)
        for index in np.flatnonzero(paying):
            unsure = ~pool[index].above(thresholds[index][:, best]) & (pool[index].margin > -np.inf)
            margins[unsure] = np.minimum(margins, pool[index].margin)[unsure]
            escalated += left * unsure.mean() / paying.sum()
        return Plan(paying, kept[:, best].mean(), RATES[best], escalated, margins.argsort()[: (margins < np.inf).sum()])

    def _unasked(self) -> Ints:
        return np.flatnonzero(self._known[0] == UNASKED)

    def _draw(self, random: np.random.Generator, size: int) -> Ints:
        unasked = self._unasked()
        return random.choice(unasked, min(size, len(unasked)), replace=False)

    def _ask(self, rows: Ints, phase: str) -> tuple[Ints, Floats]:
        """Notes the answers of these rows and their duplicates. Gives the new, distinct rows with their answers."""
        rows = np.unique(self._file.first[rows[self._known[0, rows] == UNASKED]])
        answers = self._file.ask(rows, phase)
        for known, question in zip(self._known, self._questions, strict=True):
            p = answers[:, question.span]
            known[rows] = np.where(np.isnan(p[:, 0]), FAILED, p.argmax(1))
        self._known = self._known[:, self._file.first]
        return rows, answers

    def _teach(self, rows: Ints, phase: str, ahead: Ints | None = None) -> list[Trial]:
        """Asks the reference, and has the stage learn its answers. Gives each question's trial on those rows."""
        rows, answers = self._ask(rows, phase)
        if not (len(rows) and len(self._unasked())):
            return []
        learn, pairs = partial(self._stage.learn, rows, answers), zip(self._questions, self._known, strict=True)
        held_out = learn() if ahead is None else self._file.overlap(learn, ahead)
        return [Trial(Guesses.of(held_out[:, question.span]), known[rows]) for question, known in pairs]

    def _guess(self, rows: Ints) -> list[Guesses]:
        """By question. For no rows, the list is empty."""
        blocks = []
        for start in range(0, len(rows), _BLOCK):
            p = self._stage.probabilities(self._file.first[rows[start : start + _BLOCK]])
            blocks.append([Guesses.of(p[:, question.span]) for question in self._questions])
        return [Guesses(*map(np.concatenate, zip(*parts, strict=True))) for parts in zip(*blocks, strict=True)]

    def _is_lopsided(self, counts: Floats, question: Question) -> bool:
        """Whether always giving the commonest answer would meet the target, so that the guarantee would say nothing."""
        return not question.is_noul and counts.max() >= self._agreement * counts.sum() > 0


def _totals(before: Ints, drawn: Ints, question: Question) -> Floats:
    """Estimates how often the reference gives each option, from its answers to a uniform draw of the unasked rows."""
    return _counts(before, question) + _counts(drawn, question) * (before == UNASKED).sum() / max(len(drawn), 1)


def _counts(answers: Ints, question: Question) -> Floats:
    return np.bincount(answers[answers >= 0], minlength=question.span.stop - question.span.start).astype(float)
