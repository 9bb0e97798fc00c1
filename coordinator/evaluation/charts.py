"""The report's charts, as shapes on a canvas that the page draws in SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from .metrics import BINS, LabelScores
from .results import Role
from .summary import CascadeFigures

_COVERAGE_STEPS = 50


@dataclass(frozen=True)
class Axis:
    """`begin` and `end` are on the canvas, which is 360 by 300."""

    title: str
    ticks: list[float]
    begin: float
    end: float

    @classmethod
    def over(cls, title: str, values: Sequence[float], *, upright: bool = False) -> "Axis":
        low, high = min(values), max(values)
        if high - low < 0.05:
            low, high = max(0, high - 0.05), max(high, 0.05)
        steps = (digit * 10**power for power in range(-2, 309) for digit in (1, 2, 5))
        step = next(step for step in steps if (high - low) / step <= 6)
        ticks = range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)
        return cls(title, [round(tick * step, 2) for tick in ticks], *((256, 12) if upright else (52, 346)))

    def at(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.begin + share * (self.end - self.begin), 1)


@dataclass(frozen=True)
class Line:
    """`style` is a class of the page: a role, or `guide`."""

    style: str
    points: list[tuple[float, float]]


@dataclass(frozen=True)
class Dot:
    style: str
    x: float
    y: float
    tip: str
    radius: float = 2.5
    label: str = ""


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    x: Axis
    y: Axis
    lines: list[Line]
    dots: list[Dot]


def reliability(scores: Mapping[Role, LabelScores]) -> Chart:
    lines, dots = [Line("guide", [(0, 0), (1, 1)])], []
    for role, each in scores.items():
        bins, points = each.bins(), []
        for members in (bins == index for index in range(BINS)):
            if count := int(members.sum()):
                x, y = float(each.confidence[members].mean()), float(each.correct[members].mean())
                tip = f"{role}: {count:,} answers given {x:.2f} on average, of which {y:.0%} are right"
                dots.append(Dot(role, x, y, tip, round(2 + 8 * math.sqrt(count / len(bins)), 1)))
                points.append((x, y))
        lines.append(Line(f"{role} thin", points))
    axes = Axis.over("Probability of the answer", [0, 1]), Axis.over("Accuracy", [0, 1], upright=True)
    caption = "Below the diagonal a model is too sure, and above it too timid. A larger dot holds more answers."
    return Chart("Reliability", caption, *axes, lines, dots)


def coverage(scores: Mapping[Role, LabelScores]) -> Chart:
    lines = []
    for role, each in scores.items():
        order = np.argsort(-each.confidence, kind="stable")
        ranked, right = -each.confidence[order], each.correct[order].cumsum()
        # No cut-off can part answers that are equally sure.
        cuts = ranked[np.linspace(0, len(order) - 1, _COVERAGE_STEPS + 1)[2:].astype(int)]
        kept = np.unique(np.searchsorted(ranked, cuts, side="right")).tolist()
        lines.append(Line(role, [(count / len(order), float(right[count - 1]) / count) for count in kept]))
    y = Axis.over("Accuracy", [y for line in lines for _, y in line.points], upright=True)
    ends = [Dot(line.style, x, y, f"{line.style}: {y:.3f} on all") for line in lines for x, y in line.points[-1:]]
    caption = "The accuracy that remains if the least sure answers are left to a person."
    return Chart(
        "Accuracy against coverage", caption, Axis.over("Share answered, surest first", [0, 1]), y, lines, ends
    )


def cascade(figures: CascadeFigures, k: float) -> Chart:
    """`k` is the accuracy of K alone."""
    curve, current = figures.curve, figures.current
    dots = [
        Dot(
            "cascade",
            point.escalated if point.cost is None else point.cost,
            point.accuracy.value,
            f"Threshold {point.threshold:.3g}: {point.escalated:.0%} escalated, accuracy {point.accuracy.value:.3f}",
            radius=5 if point is current else 2,
            label=f"threshold {point.threshold:.2g}" if point is current else "",
        )
        for point in sorted([*curve, current], key=lambda point: point.escalated)
    ]
    line = Line("cascade", [(dot.x, dot.y) for dot in dots])
    dots += [Dot("U", dots[0].x, dots[0].y, "U alone", 5, "U"), Dot("K", 1, k, "K alone", 5, "K")]
    title = "Share escalated" if current.cost is None else "Device time, where K alone is 1"
    x = Axis.over(title, [0, *(dot.x for dot in dots)])
    y = Axis.over("Accuracy", [dot.y for dot in dots], upright=True)
    caption = "U answers first, and passes on to K what it is unsure of."
    return Chart("Cascade", caption, x, y, [Line("guide", [(0, k), (x.ticks[-1], k)]), line], dots)
