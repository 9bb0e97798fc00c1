"""An evaluation in words, tables and charts. The terminal shows its main parts, and the page shows all of it."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ...protocol.answer_options import AnswerOptions, differences
from ..commands.request_options import naming_flags
from . import charts, phrases
from .cascade import Cascade
from .charts import Chart
from .compare import Comparison, QuestionDrift
from .document import Block, Section, Table, Text
from .intervals import Estimate
from .metrics import LabelScores
from .phrases import METRICS, SIGNED, TERMINAL_QUESTIONS, by_model, count, figure, rest, with_interval, wording
from .results import Role
from .run import Ints, Run
from .summary import Evaluation, Group, QuestionGroup, cascade_figures, listed_questions, scores_of

# How many questions get a section of their own on the page.
_PAGE_QUESTIONS = 100
_MOST_EXAMPLES, _FEWEST_EXAMPLES = 20, 5
_KEY = (
    "Lower is better for log loss, Brier and calibration error. Brier is the probabilities' squared error. "
    '"If perfect" is the calibration error that a perfectly calibrated model would show by chance.'
)


def blocks(run: Run, evaluation: Evaluation, page: bool) -> Iterator[Block]:
    """With `page`, also the charts, the examples and the long tables."""
    role, groups = run.final, dict(zip(listed_questions(run), evaluation.by_question, strict=True))
    detailed = listed_questions(run, _PAGE_QUESTIONS if page else TERMINAL_QUESTIONS)
    yield from (phrases.model(name, each) for name, each in evaluation.models.items())
    yield from [Text("The answers are calibrated.", "dim")] * bool(evaluation.calibrated)
    yield from [Text(phrases.options(evaluation.options), "dim")] * bool(evaluation.options)
    yield phrases.size(evaluation.overall)
    if page:
        yield from _warnings(evaluation)
        yield _overview(groups, detailed, role)
    else:
        yield from (
            _question(groups[index], role, f"question-{index}", _in_brief(groups[index], role)) for index in detailed
        )
    if more := evaluation.questions - len(detailed):
        weak = sum(group.details[role].standing == "no better" for group in groups.values())
        yield Text(
            f"For {count(more, 'more question')}, with no more labels than these, see --json. "
            f"No better than a constant answer: {weak:,} of {len(groups):,} questions."
        )
    overall = by_model({name: _metrics(evaluation.overall, name) for name in run.p})
    yield Section("overall", "All labels together", [overall, Text(_KEY, "dim")], "with 95% intervals")
    yield from phrases.verdict(evaluation.second_model)
    if evaluation.against:
        yield from _against(evaluation.against, evaluation.options, page)
    if page:
        scores, cascade = scores_of(run), Cascade(run) if run.paired else None
        for index in detailed:
            more = _in_full(run, groups[index], run.members[index], scores, cascade, len(detailed))
            yield _question(groups[index], role, f"question-{index}", more, len(detailed) > TERMINAL_QUESTIONS)
    if len(evaluation.by_type) > 1:
        yield _by_type(evaluation.by_type, page)
    if evaluation.flips:
        shares = [Text(f"{name}: {with_interval(share, '.1%')}") for name, share in evaluation.flips.items()]
        yield Section("flips", "Choices that flip when their options are reversed", shares)
    if page and run.paired:
        yield _disagreements(run)
    yield from _cascade(evaluation, page)
    if page and (problems := evaluation.problems):
        lines = [Text(f"line {problem.line}: {problem.error}") for problem in problems[:100]]
        yield Section("problems", "Rows and labels left out", lines + rest(len(problems), 100))


def _warnings(evaluation: Evaluation) -> Iterator[Text]:
    if evaluation.problems:
        yield Text(f"{count(len(evaluation.problems), 'problem')}.", "bad", link="problems")
    if evaluation.warned.replies:
        yield Text(evaluation.warned.summary(), "doubt")


def _overview(groups: Mapping[int, QuestionGroup], detailed: Sequence[int], role: Role) -> Section:
    own = {index: _own_figures(group, role) for index, group in groups.items()}
    titles = list(dict.fromkeys(title for figures in own.values() for title in figures))
    rows = [
        [
            Text(group.name, "name", _about(group), f"question-{index}" if index in detailed else ""),
            figure(group.models[role].accuracy),
            *(figure(own[index][title]) if title in own[index] else "" for title in titles),
            _standing(group, role),
        ]
        for index, group in groups.items()
    ]
    table = Table(["Question", "Accuracy", *titles, ""], rows)
    return Section("questions", f"Each question, as {role} answers it", [table], "with 95% intervals")


def _question(
    group: QuestionGroup, role: Role, id: str, more: Iterator[Text | Table | Chart], folded: bool = False
) -> Section:
    details, standing = group.details[role], _standing(group, role)
    text = (
        f"{standing.text}, by {with_interval(details.over_commonest, SIGNED)}."
        if standing.style != "bad"
        else f"{standing.text}."
    )
    ranking = details.yes.auc if details.yes else details.rank_correlation
    if details.standing != "better" and ranking and (ranking.low or 0) > (0.5 if details.yes else 0):
        text += " It does rank the rows better than chance."
    lines = [*wording("Asked", group.wording), Text(text, standing.style), *more]
    if details.accepted:
        rows = [
            [Text(option), f"{each.coverage:.1%}", figure(each.precision), figure(each.recall) if each.recall else ""]
            for option, each in details.accepted.items()
            if each.answers
        ]
        titles = ["Accepted answer", "Share of rows", "Precision", "Yeses kept" if details.yes else ""]
        lines.append(Table(titles, rows) if rows else Text("No answer is accepted.", "doubt"))
    return Section(id, group.name, lines, _about(group), folded)


def _in_brief(group: QuestionGroup, role: Role) -> Iterator[Text]:
    details, name = group.details[role], partial(_option, group.type, most=40)
    own = ", ".join(f"{title} {figure(each).text}" for title, each in _own_figures(group, role).items())
    yield Text(f"Accuracy {with_interval(group.models[role].accuracy)}, against {group.baseline:.3f}. {own}.")
    if details.confusions:
        worst = (f"{name(x.option)} {x.recall.value:.2f}" for x in details.classes[:3])
        pairs = (f"{name(x.gold)} as {name(x.picked)} ({x.labels:,})" for x in details.confusions[:3])
        yield from (Text(f"Lowest recall: {', '.join(worst)}."), Text(f"Most confused: {', '.join(pairs)}."))


def _in_full(
    run: Run,
    group: QuestionGroup,
    labels: Ints,
    scores: Mapping[Role, LabelScores],
    cascade: Cascade | None,
    sections: int,
) -> Iterator[Text | Table | Chart]:
    """No chart mixes questions, whose probabilities need not mean the same."""
    role, details, name = run.final, group.details[run.final], partial(_option, group.type)
    own: dict[Role, LabelScores] = {each: scores[each].at(labels) for each in scores}
    yield by_model({each: _metrics(group, each) | _own_figures(group, each) for each in own})
    yield from (charts.reliability(own), charts.coverage(own))
    if cascade:
        figures = cascade_figures(run, cascade.among(labels) if len(run.questions) > 1 else cascade)
        yield charts.cascade(figures, group.models["K"].accuracy.value)
    if rows := [[Text(name(x.option)), f"{x.labels:,}", figure(x.recall, ".2f")] for x in details.classes[:255]]:
        yield Table(["Label", "Rows", "Recall"], rows, f"{role}'s recall of each class, lowest first", "recalls")
    if rows := [[Text(name(x.gold)), Text(name(x.picked)), f"{x.labels:,}"] for x in details.confusions[:50]]:
        yield Table(["Label", "Answer", "Rows"], rows, f"{role}'s confusions, commonest first", "confusions")
    yield from rest(len(details.classes), 255, "classes") + rest(len(details.confusions), 50, "confusions")
    surest_first = np.argsort(-own[role].confidence, kind="stable")
    wrong = surest_first[own[role].correct[surest_first] == 0][: max(_FEWEST_EXAMPLES, _MOST_EXAMPLES // sections)]
    if rows := [_example(run, label) for label in labels[wrong].tolist()]:
        yield Table(["Request", "Label", *run.p], rows, f"{role}'s most confident mistakes", "mistakes")


def _example(run: Run, label: int) -> list[Text]:
    """A label's request, its gold, and each model's answer."""
    case, name = run.cases[run.request[label]], partial(_option, run.questions[run.question[label]][1])
    cells = [_request(case.line, case.id, case.state), Text(name(run.option(run.gold[label])))]
    for role, p in run.p.items():
        slot = run.picks[role][label]
        cells.append(Text(name(run.option(slot)), "right" if slot == run.gold[label] else "wrong", f"{p[slot]:.2f}"))
    return cells


def _request(line: int, id: Any, state: str | None) -> Text:
    return Text(state or "", "state", f"line {line}" + ("" if id is None else f", id {str(id)[:80]}"))


def _disagreements(run: Run) -> Section:
    """At most one label of each request. A distance is the probability that would have to move for both to agree."""
    distances = np.add.reduceat(np.abs(run.p["K"] - run.p["U"]), run.starts) / 2
    order = np.argsort(-distances, kind="stable")
    _, firsts = np.unique(run.request[order], return_index=True)
    rows = [
        [Text(run.questions[run.question[label]][0]), *_example(run, label), f"{distances[label]:.2f}"]
        for label in order[np.sort(firsts)[:_MOST_EXAMPLES]].tolist()
    ]
    table = Table(["Question", "Request", "Label", *run.p, "Apart"], rows)
    return Section("disagreements", "Where K and U disagree most", [table])


def _against(against: Comparison, own: AnswerOptions, page: bool) -> Iterator[Section]:
    section = partial(Section, "against", "Against the other run")
    if not against.labels:
        yield section(
            [Text(f"{against.file} has nothing in common with this run: states, labels and any ids must be equal.")]
        )
        return
    unmatched = f", leaving out {against.unmatched:,} that only one of them has" if against.unmatched else ""
    text = f"This run minus {against.file}, on {count(against.labels, 'label')}{unmatched}."
    if changed := naming_flags(differences(against.options, own)):
        text += f" Their options differ: {changed}."
    drifts: dict[Role, dict[str, Any]] = {
        role: {METRICS[key]: figure(change, SIGNED) for key, change in drift.change}
        | {"Answers changed": figure(drift.answers_changed, ".1%")}
        | {"Mean shift": f"{drift.mean_shift:.3f}", "Largest shift": f"{drift.largest_shift:.3f}"}
        for role, drift in against.models.items()
    }
    ranked = sorted(against.by_question, key=lambda each: -len(each.flipped))
    shown = ranked[: _PAGE_QUESTIONS if page else TERMINAL_QUESTIONS]
    rows = [
        [
            Text(each.name, "name", f"{each.accuracy_before:.3f} -> {each.accuracy:.3f}"),
            *(figure(change, SIGNED) for change in (each.drift.change.accuracy, each.drift.change.log_loss)),
            *(f"{number:,}" for number in (each.fixed, each.broken)),
        ]
        for each in shown
    ]
    table = Table(["Question", "Accuracy", "Log loss", "Now right", "Now wrong"], rows, "The change for each question")
    yield section([Text(text), by_model(drifts), table, *rest(len(ranked), len(shown), "questions")])
    for place, each in enumerate(shown):
        if each.flipped or each.is_reworded:
            yield _flipped(each, place, 50 if page else _FEWEST_EXAMPLES)


def _flipped(question: QuestionDrift, place: int, most: int) -> Section:
    lines: list[Text | Table] = []
    if question.is_reworded:
        lines += [*wording("Before", question.wording_before), *wording("Now", question.wording)]
    rows = [
        [
            _request(flip.line, flip.id, flip.state),
            Text(_option(question.type, flip.gold)),
            *(Text(_option(question.type, x), "right" if x == flip.gold else "wrong") for x in (flip.before, flip.now)),
        ]
        for flip in question.flipped[:most]
    ]
    lines += [Table(["Request", "Label", "Before", "Now"], rows, style="flipped")] * bool(rows) + rest(
        len(question.flipped), most
    )
    return Section(f"flipped-{place}", question.name, lines, f"{count(len(question.flipped), 'answer')} changed")


def _by_type(groups: Sequence[Group], page: bool) -> Section:
    rows = []
    for group in groups:
        lead = Text(group.name, "name", count(group.labels, "label"))
        for role in group.models:
            figures = [figure(each) if page else figure(each).text for each in _metrics(group, role).values()]
            rows.append([lead, Text(role, role), *figures])
            lead = Text("")
    return Section("by-type", "By type", [Table(["", "", *METRICS.values()], rows)])


def _cascade(evaluation: Evaluation, page: bool) -> Iterator[Section]:
    if figures := evaluation.cascade:
        text = Text(f"At the threshold {figures.current.threshold:.3g}, {phrases.escalation(figures.current)}")
        rows = [
            [
                f"{point.threshold:.4g}",
                f"{point.escalated:.0%}",
                "" if point.cost is None else f"{point.cost:.2f}",
                figure(point.accuracy),
                figure(point.accuracy_less_k, SIGNED),
            ]
            for point in figures.curve
        ]
        table = Table(["Threshold", "Escalated", "Cost", "Accuracy", "Minus K's"], rows)
        yield Section("cascade", "As a cascade", [text, table] if page else [text])
    if evaluation.escalated is not None:
        share = Text(f"K answered {evaluation.escalated:.0%} of the labelled questions.")
        advice = Text("To compare with K alone, evaluate the requests.")
        yield Section("cascade", "These are the results of a cascade or of --agreement", [share, advice])


def _about(group: QuestionGroup) -> str:
    wordings = f", in {group.wordings:,} wordings" if group.wordings > 1 else ""
    return f"{group.type}, {count(group.labels, 'label')}{wordings}"


def _standing(group: QuestionGroup, role: Role) -> Text:
    words, style = phrases.STANDINGS[group.details[role].standing]
    return Text(f'{words} "{_option(group.type, group.commonest, 40)}"', style, f"which gives {group.baseline:.3f}")


def _metrics(group: Group, role: Role) -> dict[str, Estimate | None]:
    return {title: getattr(group.models[role], key) for key, title in METRICS.items()}


def _own_figures(group: QuestionGroup, role: Role) -> dict[str, Estimate | None]:
    """By title, the figures that suit a question's type."""
    details = group.details[role]
    if yes := details.yes:
        return {"Precision": yes.precision, "Recall": yes.recall, "F1": yes.f1, "AUC": yes.auc}
    figures: dict[str, Estimate | None] = {"Macro F1": group.models[role].macro_f1}
    return figures | {"Rank correlation": details.rank_correlation} if group.type == "score" else figures


def _option(type: str | None, name: str, most: int | None = None) -> str:
    shown = {"true": "yes", "false": "no"}[name] if type == "noul" else f"level {name}" if type == "score" else name
    return shown[:most]


def omissions(run: Run) -> Iterator[Text]:
    """For stderr: what was left out."""
    problems = sorted(run.omissions.problems, key=lambda problem: problem.line)
    yield from (Text(f"line {problem.line}: {problem.error}", "bad") for problem in problems[:10])
    yield from rest(len(problems), 10)
    if run.warned.replies:
        yield Text(run.warned.summary(), "doubt")
    total = f"Used {count(len(run.cases), 'labelled request')}."
    if run.omissions.unlabelled:
        total += f" Skipped {run.omissions.unlabelled:,} without a label."
    if problems:
        total += f" Left out for problems: all or part of {count(len({each.line for each in problems}), 'row')}."
    yield Text(total, "bad" if problems else "")
