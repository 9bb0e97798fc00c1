"""Whatever happens to a file between runs, reused results equal a fresh run's, and no answer is computed twice."""

import json
import random
from collections import Counter
from concurrent.futures import Future

import pyarrow as pa
import pytest
from duoscore.coordinator import Coordinator
from duoscore.coordinator.runs.backends import Backend
from duoscore.coordinator.runs.score import score_file
from duoscore.coordinator.supervision.description import Description
from duoscore.coordinator.supervision.settings import CoordinatorSettings
from duoscore.coordinator.tables import Source
from result_files import read_results
from services import QUESTIONS

ROUNDS = 6


class Counting(Backend):
    """A shared worker. It notes each answer that it computes, by all that the answer depends on."""

    window = 4

    def __init__(self, duo, settings, computed):
        super().__init__()
        self.duo, self.settings, self.computed = duo, settings, computed

    def planned(self):
        return Description.of(self.settings)

    def _start(self):
        def submit(line):
            (reply := Future()).set_result(self.duo.submit(line).result())
            self.computed += answered(json.loads(line), json.loads(reply.result()), self.duo)
            return reply

        return submit, self.duo.describe()


def answered(request, reply, duo):
    parts = ("type", "instructions", "criteria")
    questions = {name: [question.get(part) for part in parts] for name, question in request["questions"].items()}
    return [
        json.dumps([role, request["state"], questions[name], [name, questions] if is_joint(duo, role) else None])
        for role in ("K", "U")
        for name in (reply[role] or {}).get("answers", ())
    ]


def is_joint(duo, role):
    return (duo.ready.k if role == "K" else duo.ready.u).format in ("knowline", "d3")


def leaves(value, path=()):
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {leaf: x for key, item in items for leaf, x in leaves(item, (*path, key)).items()}
    return {path: value}


def comparable(result):
    fields = {role: result[role] and result[role]["answers"] for role in ("K", "U", "Duo")}
    return leaves(fields | {name: str(result.get(name)) for name in ("escalated", "calibrated", "options", "warnings")})


def calibration(path, target, scorer, **more):
    models = {
        role: {"name": name, "temperatures": {"noul": 0.5, "choice": 2}}
        for role, name in zip("KU", (target, scorer), strict=True)
    }
    path.write_text(json.dumps({"version": 2, **models, "weight": 0.7, "precision": 0.9} | more))
    return path


@pytest.fixture(scope="module", params=["independent", "joint"])
def models(request, checkpoints, tmp_path_factory):
    """The joint pair is calibrated, so its runs store other probabilities than they show."""
    k, folder = checkpoints("llama"), tmp_path_factory.mktemp("fit")
    options = {"target": k, "scorer": k, "target_format": "chat", "scorer_format": "cloze", "device": "cpu"}
    if request.param == "joint":
        options |= {"target_format": "knowline", "scorer_format": "d3", "d3_layout": "header-v1"}
        options["calibration"] = calibration(folder / "fit.json", k, k)
    with Coordinator(**options) as duo:
        yield duo, CoordinatorSettings.of(**options)


def change(states, questions, chance):
    for _ in range(chance.randrange(3)):
        states.insert(chance.randrange(len(states)), chance.choice([f"Order {chance.random():.3f}", *states[:1]]))
    if len(states) > 5:
        states.pop(chance.randrange(len(states)))
    chance.shuffle(states)
    name = chance.choice(list(questions))
    match chance.choice(["reword", "rename", "reverse", "keep"]):
        case "reword":
            questions[name] = questions[name] | {"instructions": f"Question {chance.random():.3f}?"}
        case "rename":
            questions[name + "x"] = questions.pop(name)
        case "reverse" if isinstance(criteria := questions[name].get("criteria"), dict):
            questions[name] = questions[name] | {"criteria": dict(reversed(criteria.items()))}


def killed_after(count, out, left):
    """A stage that stops, and keeps in `left` the files as a kill would have left them."""

    def stage(run):
        for number, answer in enumerate(run.answer()):
            if number == count:
                left.update({file: file.read_bytes() for file in out.parent.glob(f"{out.name}*")})
                raise KeyboardInterrupt
            yield answer

    return stage


@pytest.mark.parametrize("fields", [{}, {"_kind": "cascade", "_threshold": 0.1}], ids=["mixed", "cascade"])
def test_results_equal_a_fresh_runs_and_only_what_is_missing_is_computed(models, tmp_path, fields):
    (duo, settings), chance = models, random.Random(len(fields))
    states, questions, known = [f"Ticket {n}" for n in range(6)], dict(QUESTIONS), set()
    source, computed, reuse = Source(tmp_path / "in.jsonl"), [], []

    def score(out, **more):
        return score_file(
            settings,
            source,
            out,
            reuse=reuse,
            resume=True,
            backend=lambda *_: Counting(duo, settings, computed),
            **more,
        )

    for round in range(ROUNDS):
        requests = [{"state": state, "questions": questions, **fields} for state in states]
        source.path.write_text("\n".join(map(json.dumps, requests)))
        fresh = [json.loads(duo.submit(json.dumps(request).encode()).result()) for request in requests]
        needed = [answered(request, reply, duo) for request, reply in zip(requests, fresh, strict=True)]
        out, missing = tmp_path / f"out{round}.jsonl", set().union(*needed) - known
        if round % 2:
            written, left = chance.randrange(len(states)), {}
            with pytest.raises(KeyboardInterrupt):
                score(out, stage=killed_after(written, out, left))
            for file, data in left.items():
                file.write_bytes(data)
            before, computed[:] = set(computed), []
            assert score(out) == 0
            assert not set(computed) & set().union(*needed[: written + 1]) and before | set(computed) >= missing
        else:
            assert score(out) == 0
            assert set(computed) >= missing
        # A joint format computes all of a request's questions to answer one, and a cascade can need just one of K's.
        assert set(computed) <= missing or (fields and is_joint(duo, "K"))
        assert max(Counter(computed).values(), default=1) == 1
        for result, reply in zip(read_results(out), fresh, strict=True):
            assert comparable(result) == pytest.approx(comparable(reply), abs=1e-4)
        known, reuse[:], computed[:] = set().union(*needed), [out], []
        change(states, questions, chance)


@pytest.mark.parametrize("fields", [{}, {"_chunk_tokens": 32}, {"_kind": "cascade", "_threshold": 0.1}])
def test_tags_and_chunks_are_reused_tag_by_tag(models, tmp_path, fields):
    (duo, settings), source, sent = models, Source(tmp_path / "in.jsonl"), []

    if settings.calibration and "_chunk_tokens" in fields:
        pytest.skip("the calibration was fitted without chunks")

    class Noting(Counting):
        def _start(self):
            return lambda line: sent.append(list(json.loads(line)["questions"])) or duo.submit(line), duo.describe()

    for round, tags in enumerate(["ab", "abc", "abc"]):
        questions = {"team": QUESTIONS["team"], "about": {"type": "tags", "criteria": dict.fromkeys(tags)}}
        line = json.dumps({"state": "The parcel is late. " * 8, "questions": questions, **fields})
        source.path.write_text(line)
        reuse = [tmp_path / str(round - 1)] if round else []
        score_file(settings, source, tmp_path / str(round), reuse=reuse, backend=lambda *_: Noting(duo, settings, []))
        (result,), fresh = read_results(tmp_path / str(round)), json.loads(duo.submit(line.encode()).result())
        assert comparable(result) == pytest.approx(comparable(fresh), abs=1e-4) and "uncalibrated" not in result
    assert sent == [["team", "about"], ["team", "about"] if is_joint(duo, "K") else ["about.c"]]


def test_a_table_has_each_tag_and_quotes_the_evidence(models):
    duo, settings = models
    text = " ".join(f"Parcel {n} is late." for n in range(20))
    questions = {"urgent": QUESTIONS["urgent"], "about": {"type": "tags", "criteria": dict.fromkeys("ab")}}
    options = {} if settings.calibration else {"chunk_tokens": 32}
    answers = duo.score(text, questions, **options).Duo.answers
    row, duplicate = duo.score_table(pa.table({"text": [text] * 2}), questions, **options).to_pylist()
    assert row == duplicate and json.loads(row["about"]) == answers["about"].tags
    assert row["about.p.b"] == pytest.approx(answers["about"].probabilities["b"], abs=1e-4)
    if options:
        best = max(answers["urgent"].chunks, key=lambda chunk: chunk.noul)
        assert (row["urgent.evidence"], row["urgent.evidence.start"]) == (text[best.start : best.end], best.start)
    else:
        assert row["about.decision"] == "review"


def test_a_new_calibration_is_applied_without_a_model(models, tmp_path):
    duo, settings = models
    source, computed = Source(tmp_path / "in.jsonl"), []
    source.path.write_text(json.dumps({"state": "Hello", "questions": QUESTIONS}))
    flat = calibration(tmp_path / "flat.json", settings.target, settings.scorer, weight=1)
    outs = {"first": settings, "flat": settings.model_copy(update={"calibration": str(flat)})}
    outs["none"] = settings.model_copy(update={"calibration": None})
    for name, own in outs.items():
        backend = Counting(duo if name == "first" else None, own, computed)
        reuse = [] if name == "first" else [tmp_path / "first"]
        assert score_file(own, source, tmp_path / name, reuse=reuse, backend=lambda *_: backend) == 0  # noqa: B023
    (plain,), (calibrated,) = read_results(tmp_path / "none"), read_results(tmp_path / "flat")
    p = plain["K"]["answers"]["urgent"]["noul"]
    expected = {"type": "noul", "noul": pytest.approx(p**2 / (p**2 + (1 - p) ** 2)), "decision": "review"}
    assert calibrated["Duo"]["answers"]["urgent"] == expected and "calibrated" not in plain and len(computed) == 6
