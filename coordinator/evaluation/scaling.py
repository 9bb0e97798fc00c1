"""Fitting a model's temperatures and biases by log loss."""

import math
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from ...protocol.question_fit import MOST_BIAS, Scaling
from .results import Role
from .run import Flags, Floats, Ints, Run, log_tempered

_LOG_TEMPERATURES = math.log(0.01), math.log(100)
# Standard deviations of normal priors. That of the type's log temperature is 1, which keeps a few labels that are all
# right from making the model certain.
_OWN_LOG_TEMPERATURE = 0.5
_SHARED_LEAN = 2.0
_OWN_BIAS_RANGE = 0.05, 3.0


class _Sample(NamedTuple):
    """Some labels of a run. `p` and `option` are `[slots]`, and the others `[labels]`. Indices count within it."""

    p: Floats
    option: Ints
    sizes: Ints
    gold: Ints
    question: Ints

    @classmethod
    def of(cls, run: Run, role: Role, labels: Flags) -> "_Sample":
        slots, sizes = np.repeat(labels, run.sizes), run.sizes[labels]
        gold = np.cumsum(sizes) - sizes + (run.gold - run.starts)[labels]
        option, question = (np.unique(x, return_inverse=True)[1] for x in (run.slot_class[slots], run.question[labels]))
        return cls(run.p[role][slots], option, sizes, gold, question)


def type_temperature(run: Run, role: Role, labels: Flags) -> float:
    """One temperature for all these labels, with no bias."""
    sample = _Sample.of(run, role, labels)
    temperatures, _, _ = _solve(sample, np.zeros(sample.option.max() + 1, bool), 0, 0)
    return round(float(temperatures[0]), 4)


def question_scalings(run: Run, role: Role, labels: Flags) -> dict[int, Scaling]:
    """By index in `run.questions`, for labels of one type. Each question is shrunk toward what they all share.

    They share a temperature, and nouls also share a lean toward yes or no. The first fit finds only those. What it
    leaves unexplained sets how far a question's own biases may go in the second.
    """
    sample = _Sample.of(run, role, labels)
    questions = np.unique(run.question[labels]).tolist()
    classes = [run.classes[index] for index in np.unique(run.slot_class[np.repeat(labels, run.sizes)])]
    is_yes = np.array([run.questions[question][1] == "noul" and name == "true" for question, name in classes])
    _, _, p = _solve(sample, is_yes, 0, 0)
    temperatures, biases, _ = _solve(sample, is_yes, _OWN_LOG_TEMPERATURE, _bias_spread(sample, p))
    by_question: dict[int, dict[str, float]] = {question: {} for question in questions}
    for (question, name), bias in zip(classes, biases.clip(-MOST_BIAS, MOST_BIAS).tolist(), strict=True):
        by_question[question][name] = round(bias, 4)
    return {
        question: Scaling(temperature=round(temperature, 4), bias=by_question[question])
        for question, temperature in zip(questions, temperatures.tolist(), strict=True)
    }


def _bias_spread(sample: _Sample, p: Floats) -> float:
    """A moment estimate of the true biases' standard deviation, from how far each option's count is from `p`'s.

    Without it, a choice of many options and few labels would learn a bias from the noise in each count.
    """
    expected, variance = np.bincount(sample.option, p), np.bincount(sample.option, p * (1 - p)) + 1e-9
    surplus = np.bincount(sample.option[sample.gold], minlength=len(expected)) - expected
    excess = (surplus**2 / variance - 1).sum() / variance.sum()
    return float(np.clip(math.sqrt(max(0, excess)), *_OWN_BIAS_RANGE))


def _solve(sample: _Sample, is_yes: Flags, own_temperature: float, own_bias: float) -> tuple[Floats, Floats, Floats]:
    """The likeliest temperatures `[questions]` and biases `[options]`, and the probabilities `[slots]` that they give.

    The last two arguments are the priors' standard deviations. At 0, a question has only what is shared.
    """
    counts, appearances = np.bincount(sample.question), np.bincount(sample.option)
    slot_question, total = np.repeat(sample.question, sample.sizes), len(sample.sizes)
    log_p = np.log(sample.p, out=np.zeros_like(sample.p), where=sample.p > 0)
    # The parameters, each in units of its prior: shared log temperature, shared lean, own log temperatures, own biases.
    priors = np.repeat([1, _SHARED_LEAN, own_temperature, own_bias], [1, 1, len(counts), len(appearances)])
    # L-BFGS needs far fewer steps if the loss curves about equally along each parameter.
    rights = np.bincount(sample.option[sample.gold], minlength=len(appearances))
    steps = 1 / np.sqrt(1 + priors**2 * np.concatenate([[total, total], counts, rights]) / 4)

    def forward(x: Floats) -> tuple[Floats, Floats, Floats]:
        (shared, lean), own, bias = np.split(x * steps * priors, [2, 2 + len(counts)])
        temperatures, biases = np.exp((shared + own).clip(*_LOG_TEMPERATURES)), lean * is_yes + bias
        scores = log_tempered(sample.p, sample.sizes, temperatures[sample.question], biases[sample.option])
        return temperatures, biases, scores

    def loss(x: Floats) -> tuple[float, Floats]:
        temperatures, _, scores = forward(x)
        error = np.exp(scores)
        error[sample.gold] -= 1
        by_own, by_bias = -np.bincount(slot_question, error * log_p) / temperatures, np.bincount(sample.option, error)
        by_own[np.abs(np.log(temperatures)) > _LOG_TEMPERATURES[1] - 1e-9] = 0
        gradient = np.concatenate([[by_own.sum(), by_bias @ is_yes], by_own, by_bias])
        return ((x * steps) ** 2).sum() / 2 - scores[sample.gold].sum(), (x * steps + gradient * priors) * steps

    best = minimize(loss, np.zeros(len(priors)), jac=True, method="L-BFGS-B", options={"maxiter": 200, "ftol": 1e-7})
    temperatures, biases, scores = forward(best.x)
    return temperatures, biases, np.exp(scores)
