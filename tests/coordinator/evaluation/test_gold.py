from contextlib import nullcontext

import pytest
from duoscore.coordinator.evaluation.gold import Numbering, labels
from duoscore.protocol.errors import StartupError
from duoscore.protocol.questions import Choice, Noul, Score

NOUL = Noul(instructions="Urgent?")
TEAM = Choice(criteria=dict.fromkeys(["billing", "tech_support", "No", "7", "-7"]))
REGION = Choice(criteria=dict.fromkeys(["NA", "Océanie"]))
TWINS = Choice(criteria=dict.fromkeys(["US", "us"]))
ANGER = Score(criteria=["calm", "Cross", "furious"])
STARS = Score(criteria=["1", "2", "3", "4", "5"])


@pytest.mark.parametrize(
    ("question", "index", "spellings"),
    [
        (NOUL, 0, [True, "true", "TRUE", " Yes ", "y", 1, 1.0, "1", "1.0", "1,0", "1.00E+00", "\uff11"]),
        (NOUL, 1, [False, "False", "no", "N", 0, 0.0, "0"]),
        (TEAM, 1, ["tech_support", "Tech Support", "tech-support "]),
        (TEAM, 2, ["no", False, "FALSE"]),
        (REGION, 0, ["NA", "na", 0, "0", "0,0"]),
        (REGION, 1, ["Océanie", "Oce\u0301anie", 1, 1.0, "1"]),
        (TEAM, 3, [7, 7.0, "7.0"]),
        (TEAM, 4, [-7]),
        (TWINS, 1, ["us"]),
        (ANGER, 1, [1, 1.0, "1", "cross"]),
        (STARS, 2, ["3", "3.0"]),
        (Score(criteria=[1, 2, 3]), 2, ["3"]),
        (Score(criteria=[0, 1, "2 or more"]), 2, [2, "2", "2 or more"]),
    ],
)
def test_gold_is_read_as_people_type_it(question, index, spellings):
    assert [labels({"q": each}, {"q": question}) for each in spellings] == [({"q": index}, [])] * len(spellings)


@pytest.mark.parametrize("gold", [None, "", {}, {"q": None}, {"q": " "}, {"q": float("nan")}])
def test_an_empty_cell_is_no_label(gold):
    assert labels(gold, {"q": NOUL}) == ({}, [])


@pytest.mark.parametrize("question", [NOUL, TEAM, ANGER])
def test_a_missing_value_as_r_pandas_or_excel_spells_it_is_no_label(question):
    assert [labels({"q": each}, {"q": question}) for each in ("NA", "n/a", "#N/A", "NaN", "NULL")] == [({}, [])] * 5


@pytest.mark.parametrize(
    ("question", "gold", "message"),
    [
        (NOUL, {"q": "maybe"}, 'gold.q: "maybe" is neither yes nor no'),
        (NOUL, {"q": 0.7}, "0.7 is neither"),
        (NOUL, {"other": True}, "gold: \"other\" is no question; write one of 'q'"),
        (TEAM, {"q": "biling"}, 'is no option; did you mean "billing"?'),
        (TEAM, {"q": 0}, "0 is no option"),
        (TEAM, {"q": ["billing", "No"]}, "is no option"),
        (REGION, {"q": 2}, "nor an index from 0 to 1; write one of"),
        (REGION, {"q": "0.5"}, "is no option"),
        (NOUL, {"q": "1,000"}, "is neither"),
        (TWINS, {"q": "Us"}, "is no option"),
        (ANGER, {"q": 3}, "an index from 0 to 2"),
        (ANGER, {"q": -1}, "is no level"),
        (ANGER, {"q": 1.5}, "is no level"),
        (ANGER, {"q": True}, "is no level"),
        (STARS, {"q": "0"}, "is no level"),
        (STARS, {"q": 3}, "could be a level or an index"),
        (Score(criteria=[1, 2, "more"]), {"q": 1}, "could be a level or an index"),
        (Score(criteria=[1, 2, "more"]), {"q": "0"}, "is no level"),
    ],
)
def test_a_gold_that_is_no_option_is_named(question, gold, message):
    found, (fault,) = labels(gold, {"q": question})
    assert not found and message in fault


def test_a_bare_label_needs_a_single_question():
    assert labels("yes", {"q": NOUL}) == labels({"Q": "yes"}, {"q": NOUL}) == ({"q": 0}, [])
    assert "must be an object" in labels("yes", {"q": NOUL, "r": NOUL})[1][0]


ABC = Choice(criteria=dict.fromkeys("abc"))


@pytest.mark.parametrize(
    ("question", "golds", "is_ambiguous"),
    [
        (ABC, ["1", "2"], True),
        (ABC, [1, 2.0, 3, "a"], True),
        (ABC, [2, 1, 0, 3], False),
        (ABC, ["a", "b", 7], False),
        (TEAM, [7, 1], False),
        (ANGER, ["1", "2", "3"], True),
        (ANGER, [1, 2], False),
        (STARS, ["1", "5"], False),
        (NOUL, [1, 1], False),
    ],
)
def test_positions_that_may_count_from_1_are_refused(question, golds, is_ambiguous):
    numbering = Numbering()
    for gold in golds:
        labels({"q": gold}, {"q": question}, numbering)
    with pytest.raises(StartupError, match="from 0 or from 1") if is_ambiguous else nullcontext():
        numbering.check()


TAGGED = dict.fromkeys(["v1.topics.billing", "v1.topics.late delivery", "v1.topics.node.js"], NOUL)


@pytest.mark.parametrize(
    ("applying", "spellings"),
    [
        (
            [0, 1],
            [
                ["billing", "late delivery"],
                "Billing, late_delivery",
                "late delivery|billing;",
                '["billing", "late delivery"]',
                "['billing' 'late delivery']",
            ],
        ),
        ([2], ["node.js", ["node.js"]]),
        ([], [[], "[]", "None"]),
    ],
)
def test_a_list_of_tags_labels_each_tags_noul(applying, spellings):
    expected = {id: int(index not in applying) for index, id in enumerate(TAGGED)}
    for gold in spellings:
        assert labels({"v1.Topics": gold}, TAGGED | {"q": NOUL}) == labels(gold, TAGGED) == (expected, [])


def test_an_unknown_tag_is_named_and_a_tag_may_have_a_label_of_its_own():
    found, (fault,) = labels({"v1.topics": "biling, node.js"}, TAGGED)
    assert not found and 'holds "biling", which is no tag; did you mean "billing"?' in fault
    assert labels({"v1.topics": "NA", "v1.topics.billing": "yes"}, TAGGED) == ({"v1.topics.billing": 0}, [])
