import io
from dataclasses import replace

import pytest
from duoscore.coordinator.evaluation.compare import compare
from duoscore.coordinator.evaluation.document import as_page, for_terminal
from duoscore.coordinator.evaluation.fit import calibrate
from duoscore.coordinator.evaluation.report import blocks
from duoscore.coordinator.evaluation.summary import evaluate
from labelled import alone, load, results
from rich.console import Console
from scipy import stats


def worded(run, instructions):
    return replace(run, texts={run.wordings[0].digest: {"type": "noul", "instructions": instructions}})


def test_each_question_has_its_change_its_wordings_and_the_rows_that_flipped(tmp_path):
    old, new = results(80, skills=(0.5, 1)), results(80, skills=(0.5, 1))
    for row, better in zip(new, results(80, skills=(2, 1)), strict=True):
        row["K"]["answers"]["urgent"] = better["K"]["answers"]["urgent"]
    before = worded(load(tmp_path / "old.jsonl", alone(old[::-1])), "Urgent?")
    run = worded(load(tmp_path / "new.jsonl", alone(new)), "Is <b>it</b> [red]urgent?")
    comparison = compare(run, before, "old.jsonl")
    urgent, *others = comparison.by_question
    assert [(each.flipped, each.drift.change.accuracy.value) for each in others] == [([], 0)] * 3

    was, now = (
        [(row["K"]["answers"]["urgent"]["noul"] >= 0.5) == (row["gold"]["urgent"] == "true") for row in rows]
        for rows in (old, new)
    )
    expected, change = stats.ttest_rel([*map(float, now)], [*map(float, was)]), urgent.drift.change.accuracy
    assert (change.low, change.high) == pytest.approx(expected.confidence_interval()) and change.low > 0
    assert sorted(flip.line for flip in urgent.flipped) == [n + 1 for n in range(80) if was[n] != now[n]]
    assert [flip.now == flip.gold for flip in urgent.flipped] == [False] * urgent.broken + [True] * urgent.fixed

    evaluation, console = evaluate(run, comparison), Console(file=io.StringIO(), width=200)
    console.print(for_terminal(blocks(run, evaluation, page=False)))
    for text in ("Before: Urgent?", "Now: Is <b>it</b> [red]urgent?", f"state {urgent.flipped[0].line} "):
        assert text in console.file.getvalue()
    assert "Asked: Is &lt;b&gt;it&lt;/b&gt; [red]urgent?" in as_page("new", blocks(run, evaluation, page=True))
    assert calibrate(before, before.origin, 0.01).calibration.questions["urgent"].wording["instructions"] == "Urgent?"
