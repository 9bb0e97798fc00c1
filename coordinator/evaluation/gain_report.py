"""What `calibrate` tells its user: what it fitted, and what that gains on held-out requests."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from ..tables.columns import listed
from . import phrases
from .compare import in_words
from .document import Block, Section, Table, Text
from .fit import Gain
from .phrases import METRICS, SIGNED, TERMINAL_QUESTIONS, count, figure, rest
from .results import Role
from .summary import Group
from .thresholds import OperatingPoint

_MOST_OPTIONS = 48


def blocks(gain: Gain, out: Path) -> Iterator[Block]:
    calibration, before, after, changes = gain.calibration, gain.before[0], gain.after[0], gain.after_less_before
    role, final = list(changes.items())[-1]
    yield from (phrases.model(name, model) for name, model in (("K", calibration.K), ("U", calibration.U)) if model)
    if calibration.options:
        yield Text(f"{phrases.options(calibration.options)} The calibration holds only for these.")
    if calibration.U:
        yield Text(f"K's share of the mix is {calibration.weight:.2f}.")
    table = phrases.by_model(
        {
            name: {title: _arrow(before, after, name, key) for key, title in METRICS.items()}
            | {"Change in accuracy": figure(x.accuracy, SIGNED), "Change in log loss": figure(x.log_loss, SIGNED)}
            for name, x in changes.items()
        }
    )
    lines = [phrases.size(before), table]
    if worse := [name for name, change in changes.items() if change.log_loss.value > 0]:
        lines.append(Text(f"Log loss did not fall for {' and '.join(worse)}. More labels may help.", "doubt"))
    yield Section("overall", "Before and after", lines, f"on held-out requests, in {gain.folds} folds")
    yield Section("questions", f"By question, for {role}", list(_questions(gain, role)))
    if calibration.decides:
        targets = {"precision": calibration.precision, "recall": calibration.recall}
        aim = " and ".join(f"{100 * share:g}% {name}" for name, share in targets.items() if share)
        yield Section("thresholds", f"Thresholds for {aim}, for {role}", list(_thresholds(gain, role)))
    yield from phrases.verdict(gain.second_model)
    if gain.cascade:
        held_out = f"On held-out requests, each with its own fold's threshold, {phrases.escalation(gain.cascade)}"
        yield Section("cascade", "As a cascade", [Text(f"The threshold is {calibration.threshold:.3g}. {held_out}")])
    yield Text("")
    if final.accuracy.value < 0 or final.log_loss.value > 0:
        yield Text(f"Calibrated, {role} is not better in every respect. {in_words(final)}", "doubt")
        yield Text(f"To apply it all the same, pass --calibration {out}")
    else:
        yield Text(f"Apply it with --calibration {out}")


def _arrow(before: Group, after: Group, role: Role, metric: str) -> str:
    return " -> ".join(f"{getattr(group.models[role], metric).value:.3f}" for group in (before, after))


def _questions(gain: Gain, role: Role) -> Iterator[Text | Table]:
    rows = [
        [
            Text(each.after.name[:24]),
            f"{each.after.labels:,}",
            f"{each.after.baseline:.3f}",
            *(_arrow(each.before, each.after, role, metric) for metric in ("accuracy", "log_loss")),
        ]
        for each in sorted(gain.by_question, key=lambda each: -each.after.labels)[:TERMINAL_QUESTIONS]
    ]
    yield Table(["", "Labels", "Commonest", "Accuracy", "Log loss"], rows)
    yield from rest(len(gain.by_question), len(rows))
    notes: defaultdict[str, list[str]] = defaultdict(list)
    for each in gain.by_question:
        name = each.after.name
        if (standing := each.after.details[role].standing) != "better":
            notes[f"{phrases.STANDINGS[standing][0]} the commonest label, even when calibrated"].append(name)
        if (fit := gain.calibration.questions.get(name)) and not fit.digest:
            notes["Its fit applies to any question with this id, type and options"].append(name)
        if each.unfitted:
            notes[f"Gets only its type's temperature and no threshold, since {each.unfitted}"].append(name)
    yield from (Text(f"{listed(names, TERMINAL_QUESTIONS)}: {note}.", "doubt") for note, names in notes.items())


def _thresholds(gain: Gain, role: Role) -> Iterator[Text | Table]:
    calibration, rows, lacking, accepted = gain.calibration, [], [], Counter[str]()
    for each in gain.by_question:
        for answerer, points in each.operating_points.items():
            accepted[answerer] += sum(point.held_out.answers for point in points.values())
        for option, point in each.operating_points.get(role, {}).items():
            name, held_out = f"{each.after.name[:24]}, {option[:40]}", point.held_out
            if point.threshold is None:
                lacking.append(Text(f"{name}: {_why_not(point)}."))
                continue
            recall = [figure(held_out.recall) if held_out.recall else ""] * bool(calibration.recall)
            rows.append(
                [Text(name), f"{point.threshold:.4f}", figure(held_out.precision), *recall, f"{held_out.coverage:.1%}"]
            )
    if rows:
        titles = ["Answer", "Threshold", "Precision", *["Yeses kept"] * bool(calibration.recall), "Coverage"]
        yield Table(
            titles,
            rows[:_MOST_OPTIONS],
            "The figures are held out, and n/a where the other folds have too few labels.",
        )
        yield from rest(len(rows), _MOST_OPTIONS)
    if lacking:
        yield Text("The labels support no threshold for these answers, which are all left to a person:", "doubt")
        yield from lacking[:_MOST_OPTIONS] + rest(len(lacking), _MOST_OPTIONS)
    shares = ", ".join(f"{answerer} {number / gain.after[0].labels:.1%}" for answerer, number in accepted.items())
    yield Text(f"Share of all held-out answers that is accepted: {shares or 'none'}.")


def _why_not(point: OperatingPoint) -> str:
    needs = [count(point.missing_answers, "more such answer")] * bool(point.missing_answers)
    needs += [f"{count(point.missing_yeses, 'more row')} labelled yes"] * bool(point.missing_yeses)
    if needs:
        return f"it needs at least {' and '.join(needs)}"
    return f"even the surest of its {count(point.answers, 'answer')} are wrong too often"
