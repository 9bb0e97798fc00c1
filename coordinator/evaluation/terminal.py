"""An evaluation and a calibration for a person at a terminal."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from rich.console import Group as Stack
from rich.console import RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from ...protocol.answer_options import AnswerOptions
from ..commands.display import plain
from ..tables.columns import listed
from . import words
from .compare import Comparison
from .fit import Gain
from .intervals import Estimate
from .results import Role
from .summary import Evaluation, Group, QuestionGroup
from .verdict import Verdict, in_words

_MOST_QUESTIONS = 12
_MOST_CLASSES = 3
_MOST_PROBLEMS = 10


def show_evaluation(evaluation: Evaluation) -> RenderableType:
    return Stack(*_evaluation(evaluation))


def show_gain(gain: Gain, out: Path) -> RenderableType:
    return Stack(*_gain(gain, out))


def show_omissions(outcome: Evaluation | Gain, used: int) -> Text:
    problems = outcome.problems
    lines = [plain(f"line {problem.line}: {problem.error}", "red") for problem in problems[:_MOST_PROBLEMS]]
    if len(problems) > _MOST_PROBLEMS:
        lines.append(Text(f"and {len(problems) - _MOST_PROBLEMS:,} more, which --json lists", "red"))
    if outcome.warned.replies:
        lines.append(plain(outcome.warned.summary(), "yellow"))
    total = f"Used {words.count(used, 'labelled request')}."
    if outcome.unlabelled:
        total += f" Skipped {outcome.unlabelled:,} without a label."
    if problems:
        total += f" Left out for problems: all or part of {words.count(len({each.line for each in problems}), 'row')}."
    return Text("\n").join([*lines, Text(total, "red" if problems else "")])


def _evaluation(evaluation: Evaluation) -> Iterator[RenderableType]:
    yield from (plain(words.model(role, model), "dim") for role, model in evaluation.models.items())
    if evaluation.calibrated:
        yield Text("The answers are calibrated.", "dim")
    if evaluation.options:
        yield plain(words.options(evaluation.options), "dim")
    yield Text(words.size(evaluation.overall))
    role = list(evaluation.overall.models)[-1]
    yield _heading(f"By question, for {role}")
    shown = sorted(evaluation.by_question, key=lambda group: -group.labels)[:_MOST_QUESTIONS]
    for group in shown:
        yield from _question(group, role)
    if more := evaluation.questions - len(shown):
        weak = sum(group.details[role].standing == "no better" for group in evaluation.by_question)
        yield Text(f"and {more:,} with no more labels than these; see --report or --json", "dim")
        yield Text(f"No better than their commonest label: {weak:,} of {len(evaluation.by_question):,} questions.")
    yield _heading("All labels, with 95% intervals")
    yield _overall(evaluation.overall)
    yield Text("Brier is the probabilities' squared error. In the last three rows, lower is better.", "dim")
    if len(evaluation.by_type) > 1:
        yield from (_heading("By type"), _groups(evaluation.by_type))
    yield from _verdict(evaluation.second_model)
    if evaluation.cascade:
        yield from (_heading("As a cascade"), Text(words.cascade(evaluation.cascade.current)))
    if evaluation.escalated is not None:
        yield from ("", Text(words.recorded_cascade(evaluation.escalated)))
    if evaluation.flips:
        yield _heading("Choices that flip when their options are reversed")
        yield from (Text(f"{role:4}{words.with_interval(share, '.1%')}") for role, share in evaluation.flips.items())
    if evaluation.against:
        yield from _against(evaluation.against, evaluation.options)
    yield ""


def _question(group: QuestionGroup, role: Role) -> Iterator[RenderableType]:
    details, style = group.details[role], "" if group.details[role].standing == "better" else "yellow"
    wordings = f", in {group.wordings:,} wordings" if group.wordings > 1 else ""
    yield plain(group.name, "bold", 60) + Text(f" ({group.type}, {words.count(group.labels, 'label')}{wordings})")
    accuracy = f"Accuracy {words.with_interval(group.models[role].accuracy)}"
    lines = [
        plain(f"{accuracy}; always {words.option(group.type, group.commonest)[:40]} gives {group.baseline:.3f}."),
        Text(words.standing(details), style),
        Text(", ".join(f"{title} {words.value(x)}" for title, x in words.own_figures(group, role).items()) + "."),
    ]
    if confusions := details.confusions[:_MOST_CLASSES]:
        name = partial(words.option, group.type)
        worst = (f"{name(x.option)[:40]} {x.recall.value:.2f}" for x in details.classes[:_MOST_CLASSES])
        pairs = (f"{name(x.gold)[:40]} as {name(x.picked)[:40]} ({x.labels:,})" for x in confusions)
        lines += [plain(f"Lowest recall: {', '.join(worst)}."), plain(f"Most confused: {', '.join(pairs)}.")]
    lines += [plain(words.accepted(side, figures)) for side, figures in details.accepted.items()]
    yield Padding(Text("\n").join(lines), (0, 0, 0, 2), expand=False)


def _question_gains(gain: Gain, role: Role) -> Iterator[RenderableType]:
    gains = gain.by_question
    yield _heading(f"By question, for {role}, on held-out requests")
    shown = sorted(gains, key=lambda each: -each.after.labels)[:_MOST_QUESTIONS]
    table = _table("", "Labels", "Commonest", "Accuracy", "Log loss")
    for each in shown:
        old, new = each.before.models[role], each.after.models[role]
        changes = (
            f"{a.value:.3f} -> {b.value:.3f}" for a, b in ((old.accuracy, new.accuracy), (old.log_loss, new.log_loss))
        )
        table.add_row(
            plain(each.after.name, limit=24), f"{each.after.labels:,}", f"{each.after.baseline:.3f}", *changes
        )
    yield table
    if more := len(gains) - len(shown):
        yield Text(f"and {more:,} with no more labels than these; see --json", "dim")
    notes: defaultdict[str, list[str]] = defaultdict(list)
    for each in gains:
        if (standing := each.after.details[role].standing) != "better":
            notes[f"{words.STANDINGS[standing]}, even when calibrated"].append(each.after.name)
        if (fit := gain.calibration.questions.get(each.after.name)) and not fit.digest:
            notes["Its fit applies to any question with this id, type and options"].append(each.after.name)
        if each.unfitted:
            notes[f"Gets only its type's temperature, since {each.unfitted}"].append(each.after.name)
    for note, names in notes.items():
        yield plain(f"{listed(names, _MOST_QUESTIONS)}: {note}.", "yellow")


def _operating_points(gain: Gain, role: Role) -> Iterator[RenderableType]:
    yield _heading(f"Thresholds for {role}")
    table, lacking = _table("", "Answer", "Threshold", "Held-out precision", "Coverage"), list[Text]()
    for each in gain.by_question:
        name = plain(each.after.name, limit=24)
        if each.unfitted:
            lacking.append(name + ": it has no fit of its own.")
        for side, point in each.operating_points.get(role, {}).items():
            if point.threshold is None:
                lacking.append(name + plain(f", {side}: {words.unsupported(point)}."))
            else:
                found, coverage = point.held_out.precision, f"{point.held_out.coverage:.1%}"
                figures = words.with_interval(found) if found else "too few labels to test"
                style = "yellow" if not found or found.value < (gain.calibration.precision or 0) else ""
                table.add_row(name, plain(side), f"{point.threshold:.4f}", Text(figures, style), coverage)
    if table.rows:
        yield table
    if lacking:
        yield Text("The labels cannot support that precision for these, which are all left to a person:", "yellow")
        yield Padding(Text("\n").join(lacking[: 4 * _MOST_QUESTIONS]), (0, 0, 0, 2), expand=False)
        if len(lacking) > 4 * _MOST_QUESTIONS:
            yield Text(f"and {len(lacking) - 4 * _MOST_QUESTIONS:,} more; see --json", "dim")
    counts = Counter[str]()
    for each in gain.by_question:
        for answerer, points in each.operating_points.items():
            counts[answerer] += sum(point.held_out.answers for point in points.values())
    shares = ", ".join(f"{answerer} {count / gain.after[0].labels:.1%}" for answerer, count in counts.items())
    yield Text(f"Share of all held-out answers that is accepted: {shares or 'none'}.")


def _gain(gain: Gain, out: Path) -> Iterator[RenderableType]:
    calibration, before, after = gain.calibration, gain.before[0], gain.after[0]
    for role, model in (("K", calibration.K), ("U", calibration.U)):
        if model:
            temperatures = ", ".join(f"{type} {value:.3g}" for type, value in model.temperatures.items())
            yield from (
                plain(words.model(role, model), "dim"),
                Text(f"  Temperatures by type: {temperatures or 'none'}."),
            )
    if calibration.options:
        yield plain(f"{words.options(calibration.options)} The calibration holds only for these.")
    if calibration.U:
        yield Text(f"K's share of the mix is {calibration.weight:.2f}.")
    yield _heading(f"Before and after, on held-out requests ({gain.folds} folds)")
    yield Text(words.size(before))
    table = _table("", *before.models)
    for key, title in words.METRICS.items():
        pairs = ((getattr(before.models[role], key), getattr(after.models[role], key)) for role in before.models)
        table.add_row(title, *(f"{old.value:.3f} -> {new.value:.3f}" for old, new in pairs))
    changes = gain.after_less_before
    table.add_row("Change in accuracy", *(_cell(change.accuracy, "+z.3f") for change in changes.values()))
    table.add_row("Change in log loss", *(_cell(change.log_loss, "+z.3f") for change in changes.values()))
    yield table
    if worse := [role for role, change in changes.items() if change.log_loss.value > 0]:
        yield Text(f"Log loss did not fall for {' and '.join(worse)}. More labels may help.", "yellow")
    role, final = list(changes.items())[-1]
    yield from _question_gains(gain, role)
    if calibration.decides:
        yield from _operating_points(gain, role)
    yield from _verdict(gain.second_model)
    if gain.cascade:
        yield from (_heading("As a cascade"), Text(f"The threshold is {calibration.threshold:.3g}."))
        yield Text(f"On held-out requests, each with its own fold's threshold, {words.escalation(gain.cascade)}")
    yield ""
    if final.accuracy.value < 0 or final.log_loss.value > 0:
        yield Text(f"Calibrated, {role} is not better in every respect. {in_words(final)}", "yellow")
        yield plain(f"To apply it all the same, pass --calibration {out}")
    else:
        yield plain(f"Apply it with --calibration {out}")


def _verdict(verdict: Verdict | None) -> Iterator[RenderableType]:
    if verdict:
        yield from (_heading("Is the second model worth it?"), Text(verdict.text))


def _against(against: Comparison, options: AnswerOptions) -> Iterator[RenderableType]:
    yield from (_heading("Against the other run"), plain(words.comparison(against, options)))
    if drifts := against.models.values():
        table = _table("", *against.models)
        for key in ("accuracy", "log_loss", "brier"):
            table.add_row(words.METRICS[key], *(_cell(getattr(drift.change, key), "+z.3f") for drift in drifts))
        table.add_row("Answers changed", *(_cell(drift.answers_changed, ".1%") for drift in drifts))
        table.add_row("Mean shift", *(f"{drift.mean_shift:.3f}" for drift in drifts))
        table.add_row("Largest shift", *(f"{drift.largest_shift:.3f}" for drift in drifts))
        yield table


def _overall(group: Group) -> Table:
    table = _table("", *group.models)
    for key, title in words.METRICS.items():
        table.add_row(title, *(_cell(getattr(metrics, key)) for metrics in group.models.values()))
    return table


def _groups(groups: Iterable[Group]) -> Table:
    table = _table("", "Labels", "", "Accuracy", "Macro F1", "Log loss", "Brier", "Cal. error")
    for group in groups:
        lead: list[RenderableType] = [plain(group.name, limit=18), f"{group.labels:,}"]
        for role, metrics in group.models.items():
            table.add_row(*lead, role, *(f"{getattr(metrics, key).value:.3f}" for key in words.METRICS))
            lead = ["", ""]
    return table


def _heading(title: str) -> Text:
    return Text(f"\n{title}", "bold")


def _table(*titles: str) -> Table:
    table = Table(*titles, box=None, pad_edge=False, header_style="dim")
    for column in table.columns[1:]:
        column.justify, column.overflow = "right", "fold"
    return table


def _cell(estimate: Estimate, style: str = ".3f") -> Text:
    interval = words.interval(estimate, style)
    return Text.assemble(f"{estimate.value:{style}}", (f"\n{interval}" if interval else "", "dim"))
