import pytest
from duoscore.protocol import migrate
from duoscore.protocol.answer_options import answer_options
from duoscore.protocol.calibration import Calibration
from duoscore.protocol.errors import InvalidRequest
from duoscore.protocol.requests import FIELDS, OPTIONS, QuestionRequest
from duoscore.protocol.requests.options import as_given, option
from services import request

FITTED = {"version": 1, "K": {"name": "k", "temperatures": {}}}


def recorded(**fields):
    return answer_options(QuestionRequest.model_validate(request(**fields)))


def test_each_field_with_an_underscore_is_declared_as_an_option_and_so_says_whether_it_changes_answers():
    assert OPTIONS.keys() == {name for name in FIELDS if name.startswith("_")}


def test_only_options_that_change_answers_are_recorded_and_only_if_they_are_not_the_default():
    assert recorded(_prompt_order="state-first", _system="", _opt="plain", _cache_salt="a", _ubatch=2) == {}
    changed = {"_prompt_order": "question-first", "_debias": True, "_read_twice": False}
    assert recorded(**changed) == changed
    assert recorded(_opt="sparse") == recorded(_opt=["graph", "sparse"]) == {"_opt": "sparse"}
    # Stored files hold this digest, so it may never change.
    assert recorded(_system="test") == {"_system": "sha256:9f86d081884c7d65"}


def test_a_later_option_is_recorded_by_its_mark_and_older_calibrations_take_it_as_its_default():
    class Later(QuestionRequest):
        later: bool = option("_later", True, "Added later.", record=as_given)

    old = Calibration.model_validate(FITTED | {"version": 3})
    old.check_options(answer_options(Later.model_construct()))
    with pytest.raises(InvalidRequest, match=r"_later \(the default, now false\)"):
        old.check_options(answer_options(Later.model_construct(later=False)))


@pytest.mark.parametrize("fields", [{"_debias": True}, {"_read_twice": False}, {"_opt": "sparse"}])
def test_only_a_calibration_of_the_first_release_leaves_its_options_unchecked(fields):
    old, new = (Calibration.model_validate(migrate.calibration(FITTED | more)) for more in ({}, {"unchecked": []}))
    old.check_options(recorded(**fields))
    with pytest.raises(InvalidRequest, match=next(iter(fields))):
        new.check_options(recorded(**fields))
    with pytest.raises(InvalidRequest, match="_system"):
        old.check_options(recorded(**fields, _system="Be strict."))
