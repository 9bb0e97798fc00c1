import json
import math

import pytest
from duoscore.protocol import answers, migrate
from duoscore.protocol.calibration import Calibration
from duoscore.protocol.errors import StartupError
from duoscore.protocol.provenance import ModelProvenance, Provenance
from duoscore.protocol.question_fit import question_digest
from duoscore.protocol.questions import Choice, Noul

FILE = {"version": 1, "K": {"name": "big", "format": "chat", "scheme": "fp32", "temperatures": {"choice": 0.5}}}
TEAM = Choice(instructions="Who?", criteria={"a": "Money", "b": None})
FITS = {
    "team": {
        "type": "choice",
        "digest": question_digest(TEAM.model_dump()),
        "K": {"temperature": 1, "bias": {"b": 0, "a": math.log(9)}},
        "accept": {"K": {"any": 0.8}},
    },
    "spam": {
        "type": "noul",
        "digest": None,
        "K": {"temperature": 1, "bias": {"true": 0, "false": 0}},
        "accept": {"K": {"no": 0.7}},
    },
}
SECOND = FILE | {"version": 2, "precision": 0.9, "questions": FITS}


THIRD = SECOND | {
    "version": 3,
    "questions": FITS | {"team": FITS["team"] | {"accept": {"K": {"a": 0.8}}}},
    "tempered": {"rare": question_digest(TEAM.model_dump()), "varied": None},
}


def opened(file):
    return Calibration.model_validate(migrate.calibration(file))


def info(name, format="chat", scheme="fp32"):
    return ModelProvenance(name=str(name), format=format, scheme=scheme)


def test_a_temperature_acts_on_its_own_model_and_type():
    calibration, choice = opened(FILE), Choice(criteria=dict.fromkeys("abc"))
    given = answers.answer(choice, [0.75, 0.25, 0], label_mass=0.4)
    noul = Noul(instructions="Is it?")
    fits, _ = calibration.fits({"choice": choice, "noul": noul})
    found = calibration.apply("K", choice, given, answers.entropy_confidence, fits["choice"])
    assert answers.probabilities(found) == pytest.approx([0.9, 0.1, 0]) and found.label_mass == 0.4
    assert found.confidence == pytest.approx(answers.entropy_confidence([0.9, 0.1, 0]))
    assert calibration.apply("U", choice, given, None, fits["choice"]) == given
    assert calibration.apply("K", noul, answers.answer(noul, [0.3, 0.7]), None, fits["noul"]).noul == 0.3


def answered(name, question, p, file=SECOND):
    calibration = opened(file)
    fits, warnings = calibration.fits({name: question})
    given = calibration.apply("K", question, answers.answer(question, p), None, fits.get(name))
    return calibration.decided("K", {name: given}, fits)[name], warnings


def test_a_questions_own_fit_gives_its_probabilities_and_its_decision():
    given, warnings = answered("team", TEAM, [0.5, 0.5])
    assert (given.probabilities["a"], given.decision, warnings) == (pytest.approx(0.9), "accept", [])
    assert answered("team", TEAM, [0.2, 0.8])[0].decision == "review"
    spam = [answered("spam", Noul(instructions="Any"), [p, 1 - p])[0].decision for p in (0.1, 0.4, 1.0)]
    assert spam == ["accept", "review", "review"]
    assert "decision" not in answered("team", TEAM, [0.5, 0.5], SECOND | {"precision": None})[0].model_dump()


def test_each_option_has_its_own_threshold_and_version_2_had_one_for_all():
    assert [answered("team", TEAM, [0.001, 0.999], file)[0].decision for file in (SECOND, THIRD)] == [
        "accept",
        "review",
    ]
    assert answered("team", TEAM, [0.5, 0.5], THIRD)[0].decision == "accept"


@pytest.mark.parametrize(
    ("name", "instructions", "p"),
    [
        ("new", "Who?", 0.75),
        ("team", "Why?", 0.75),
        ("rare", "Why?", 0.75),
        ("rare", "Who?", 0.9),
        ("varied", "Why?", 0.9),
    ],
)
def test_only_a_question_that_was_labelled_gets_its_types_temperature(name, instructions, p):
    given, warnings = answered(name, TEAM.model_copy(update={"instructions": instructions}), [0.75, 0.25], THIRD)
    assert (given.probabilities["a"], given.decision, bool(warnings)) == (pytest.approx(p), "review", name == "team")


def test_a_state_of_other_columns_is_refused():
    def check(fitted, read):
        Calibration.model_construct(state_columns=fitted).check_state(Provenance.model_construct(state_columns=read))

    for fitted, read in [(["text"], ["text"]), ([], ["id"]), (["text"], [])]:
        check(fitted, read)
    for read in (["ticket id"], ["body text", "subject"]):
        with pytest.raises(StartupError, match="pass --state subject --state 'body text'"):
            check(["subject", "body text"], read)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("team", {"instructions": "Who is to blame?"}),
        ("team", {"criteria": {"a": "Cars", "b": None}}),
        ("team", {"criteria": {"b": None, "a": "Money"}}),
        ("spam", {}),
        ("new", {}),
    ],
)
def test_under_version_2_another_question_gets_its_types_temperature_and_is_left_to_a_person(name, change):
    given, warnings = answered(name, TEAM.model_copy(update=change), [0.75, 0.25])
    assert (answers.probabilities(given), given.decision) == (pytest.approx([0.9, 0.1]), "review")
    assert len(warnings) == (name != "new")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "cannot read"),
        ("", "is not a file that"),
        (json.dumps(FILE | {"version": 4, "more": 1}), "has version 4"),
        (json.dumps(SECOND | {"questions": {"team": {"accept": 1}}}), "questions.team"),
        (json.dumps(SECOND | {"precision": 95}), "precision"),
        (json.dumps(SECOND).replace('"b": 0', '"b": 1e9'), "questions.team.K.bias.b"),
        (json.dumps(FILE | {"weight": 1.5}), "weight"),
        (json.dumps(FILE | {"treshold": 0.5}), "treshold"),
        (json.dumps(FILE).replace("0.5", "0"), "K.temperatures.choice"),
        (json.dumps(FILE).replace("0.5", "NaN"), "K.temperatures.choice"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, cause):
    if text is not None:
        (tmp_path / "file").write_text(text)
    with pytest.raises(StartupError, match=cause):
        Calibration.load(str(tmp_path / "file"))


def test_other_models_and_formats_are_refused_and_another_scheme_warns(caplog):
    alone, pair = opened(FILE), opened(FILE | {"U": FILE["K"]})
    pair.check_models(info("./big/", scheme="fp8"), None)
    assert "fitted with K in fp32, not fp8" in caplog.text
    for calibration, k, u, cause in [
        (alone, info("other"), None, "for big as K, not for other"),
        (alone, info("big", "cloze"), None, "chat format, not cloze"),
        (alone, info("big"), info("small"), "for big alone"),
        (pair, info("big"), info("small"), "for big as U, not for small"),
    ]:
        with pytest.raises(StartupError, match=cause):
            calibration.check_models(k, u)
