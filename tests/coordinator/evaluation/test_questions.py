import io
import re

import numpy as np
import pytest
from duoscore.coordinator.evaluation.document import for_terminal
from duoscore.coordinator.evaluation.questions import auc, spearman
from duoscore.coordinator.evaluation.report import blocks
from duoscore.coordinator.evaluation.summary import evaluate
from labelled import ORIGIN, alone, load, result, results
from rich.console import Console
from scipy import stats
from sklearn import metrics


def evaluated(tmp_path, rows):
    evaluation = evaluate(run := load(tmp_path / "results.jsonl", rows))
    console = Console(file=io.StringIO(), width=200)
    console.print(for_terminal(blocks(run, evaluation, page=False)))
    return {group.name: group for group in evaluation.by_question}, console.file.getvalue()


@pytest.mark.parametrize("role", ["K", "U", "Duo"])
def test_the_figures_equal_scikit_learns_and_scipys(tmp_path, role):
    rows = results(120, leans={"urgent": 1})
    # Repeated answers with other labels make ties in the ranks.
    rows += [row | {"gold": other["gold"]} for row, other in zip(rows[:30], rows[30:60], strict=True)]
    groups, _ = evaluated(tmp_path, [ORIGIN, *rows])

    def column(name, field):
        return [row["gold"][name] for row in rows], [row[role]["answers"][name][field] for row in rows]

    gold, p = map(np.array, column("urgent", "noul"))
    expected = metrics.precision_recall_fscore_support(gold == "true", p >= 0.5, average="binary")[:3]
    found = [estimate.value for _, estimate in groups["urgent"].details[role].yes]
    assert found == pytest.approx([*expected, metrics.roc_auc_score(gold == "true", p)], abs=1e-12)

    (gold, picked), details = column("topic", "choice"), groups["topic"].details[role]
    recalls = dict(zip("abcde", metrics.recall_score(gold, picked, average=None), strict=True))
    assert {each.option: each.recall.value for each in details.classes} == pytest.approx(recalls)
    assert details.classes[0].recall.value == min(recalls.values())
    matrix = metrics.confusion_matrix(gold, picked)
    cells = {("abcde"[a], "abcde"[b]): matrix[a, b] for a, b in np.argwhere(matrix) if a != b}
    assert {(each.gold, each.picked): each.labels for each in details.confusions} == cells
    assert details.confusions[0].labels == max(cells.values())

    gold, levels = column("anger", "score")
    expected = stats.spearmanr(list(map(int, gold)), levels).statistic
    assert groups["anger"].details[role].rank_correlation.value == pytest.approx(expected, abs=1e-12)


def test_the_intervals_of_auc_and_rank_correlation_cover():
    random, is_yes = np.random.default_rng(0), np.arange(100) < 30
    areas = [auc(random.normal(size=100) + is_yes, is_yes) for _ in range(300)]
    assert 0.91 < np.mean([each.low <= stats.norm.cdf(0.5**0.5) <= each.high for each in areas]) < 0.99
    ranks = [spearman(a, 0.6 * a + 0.8 * b) for a, b in random.normal(size=(300, 2, 100))]
    assert 0.91 < np.mean([each.low <= 6 / np.pi * np.arcsin(0.3) <= each.high for each in ranks]) < 0.99


def test_figures_that_the_labels_leave_undefined_are_null(tmp_path):
    p = {"urgent": [0.2, 0.8], "anger": [0.5, 0.25, 0.25]}
    groups, shown = evaluated(tmp_path, [result(line, p, p, {"urgent": False, "anger": line % 3}) for line in range(6)])
    assert [estimate for _, estimate in groups["urgent"].details["K"].yes] == [None] * 4
    assert groups["anger"].details["K"].rank_correlation is None and "AUC n/a" in shown


def test_a_question_that_is_no_better_than_its_commonest_label_is_called_so(tmp_path):
    groups, shown = evaluated(tmp_path, alone(results(200, leans={"urgent": 25})))
    assert [group.details["K"].standing for group in groups.values()] == ["no better", *["better"] * 3]
    assert len(re.findall(r'No better than always answering "(?:yes|no)"\. It does rank the rows better', shown)) == 1
    p = [{"urgent": [0.9, 0.1] if line < 6 else [0.1, 0.9]} for line in range(10)]
    groups, _ = evaluated(tmp_path, [result(n, p[n], p[n], {"urgent": n < 4 or n == 9}) for n in range(10)])
    assert groups["urgent"].details["K"].standing == "unclear"
