"""A calibration, from its fit to a real worker's replies."""

import csv
import json

import pytest
from duoscore.coordinator import Coordinator
from duoscore.coordinator.commands.display import show_reply
from duoscore.coordinator.evaluation.summary import evaluate
from duoscore.protocol import answers
from duoscore.protocol.calibration import Calibration
from duoscore.protocol.replies import Scored
from labelled import ASKED, load, write
from result_files import write_table
from rich.console import Console
from services import QUESTIONS, line, request, run


def test_a_worker_applies_the_calibration_that_was_fitted_for_it(checkpoints, tmp_path):
    target, drafter = checkpoints("llama"), checkpoints("qwen2")
    rows = [
        request(
            n, state=f"Ticket {n} is {'very ' * n}late.", gold={"urgent": n % 3 > 0, "team": "tech", "anger": n % 3}
        )
        for n in range(10)
    ]
    source, saved, out = write(tmp_path / "in.jsonl", rows), tmp_path / "saved.jsonl", tmp_path / "calibration.json"
    formats = ["--target-format", "chat", "--drafter-format", "knowline"]
    done = run(
        "calibrate",
        source,
        "--target",
        target,
        "--drafter",
        drafter,
        *formats,
        "--save",
        saved,
        "-o",
        out,
        "--precision",
        "0.5",
    )
    assert done.returncode == 0, done.stderr.decode()

    raw = [Scored.model_validate_json(line) for line in saved.read_bytes().splitlines()[1:]]
    calibration = Calibration.load(str(out))

    def calibrated(role, reply, confidence=None):
        given = getattr(reply, role).answers
        return {
            name: calibration.apply(role, ASKED[name], given[name], confidence, calibration.questions[name])
            for name in given
        }

    # Random models give no telling threshold or weight, so these are set to ones that show.
    drafts = [calibrated("U", reply, answers.entropy_confidence) for reply in raw]
    sureness = sorted(answers.sureness(given) for draft in drafts for given in draft.values())
    threshold = (sureness[14] + sureness[15]) / 2
    # Each answerer accepts all answers to a question of its own, and none to the others.
    accepting = {"urgent": ("K", "cascade"), "team": ("U",), "anger": ("Duo",)}
    fits = {
        name: fit.model_copy(
            update={"accept": {each: dict.fromkeys(["yes", "no", *fit.K.bias], 0) for each in accepting[name]}}
        )
        for name, fit in calibration.questions.items()
    }
    update = {"weight": 0.8, "threshold": threshold, "questions": fits}
    out.write_text(calibration.model_copy(update=update).model_dump_json())

    def accepted(opinion):
        assert all(given.decision for given in opinion.answers.values())
        return [name for name, given in opinion.answers.items() if given.decision == "accept"]

    with Coordinator(target, drafter=drafter, target_format="chat", drafter_format="knowline", calibration=out) as duo:
        assert duo.ready.calibrated
        mixes = list(duo.score_many(row | {"_kind": "concurrent"} for row in rows))
        cascades = list(duo.score_many(rows))
        moved = duo.score("Late.", QUESTIONS, threshold=threshold / 2)
        reworded = duo.score("Late.", QUESTIONS | {"urgent": {"type": "noul", "instructions": "Is it spam?"}})
    assert not accepted(moved.Duo) and "_threshold is not the calibration's" in moved.warnings[0]
    assert not accepted(reworded.Duo) and "'urgent' is not the one that was calibrated" in reworded.warnings[0]
    right = 0
    for row, reply, draft, mixed, cascade in zip(rows, raw, drafts, mixes, cascades, strict=True):
        expected = answers.mix({name: ASKED[name] for name in QUESTIONS}, [calibrated("K", reply), draft], 0.8)
        for name in QUESTIONS:
            found = answers.probabilities(mixed.Duo.answers[name])
            assert found == pytest.approx(answers.probabilities(expected[name]), abs=1e-3)
            p = answers.probabilities(cascade.Duo.answers[name])
            right += ASKED[name].options[p.index(max(p))] == str(row["gold"][name]).lower()
        assert [*map(accepted, (mixed.K, mixed.U, mixed.Duo, cascade.Duo))] == [
            ["urgent"],
            ["team"],
            ["anger"],
            ["urgent"],
        ]
        assert cascade.escalated == [name for name in QUESTIONS if answers.sureness(draft[name]) < threshold]
    foreseen = json.loads(run("eval", saved, "--calibration", out, "--json", "-").stdout)["cascade"]["current"]
    assert (foreseen["escalated"], foreseen["accuracy"]["value"]) == pytest.approx((0.5, right / 30))

    journal, table = tmp_path / "results.jsonl", tmp_path / "results.csv"
    scored = [each.model_dump() | {"line": n, "gold": rows[n]["gold"]} for n, each in enumerate(cascades)]
    groups = evaluate(load(journal, scored)).by_question
    assert [sum(side.answers for side in group.details["Duo"].accepted.values()) for group in groups] == [10, 0, 0]
    write_table(journal, table)
    cells = list(csv.DictReader(table.read_text("utf-8-sig").splitlines()))
    assert [row["urgent.answer"] for row in cells] == ["yes" if float(row["urgent"]) >= 0.5 else "no" for row in cells]
    assert [(row["urgent.decision"], row["team.decision"]) for row in cells] == [("accept", "review")] * 10
    with (console := Console(width=120)).capture() as shown:
        console.print(show_reply(1, line(), cascades[0].line(), 120))
    assert (shown.get().count("(accept)"), shown.get().count("(review)")) == (1, 2)
