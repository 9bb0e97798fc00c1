"""`score_table`, through a service with a short queue."""

import asyncio
import datetime
import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from duoscore.coordinator import Choice, Client, InvalidRequest
from duoscore.protocol.link.frames import DESCRIBE
from services import QUESTIONS

WHEN = datetime.datetime(2026, 1, 2, 3, 4, 5)
COLUMNS = {"id": [7, 8, 9], "text": ["Hello", None, "Help"], "when": [WHEN, None, None], "score": [1.5, None, None]}


@pytest.fixture
def duo(scripted, monkeypatch):
    with Client(scripted.endpoint) as client:
        client.sent, submit = {}, client.submit

        def recording(line):
            if line != DESCRIBE:
                client.sent[line] = json.loads(line)
            return submit(line)

        monkeypatch.setattr(client, "submit", recording)
        yield client


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])
def test_each_library_gives_the_same_states_and_gets_its_own_type_back(duo, make, caplog):
    table = make(COLUMNS)
    scored = duo.score_table(table, QUESTIONS, keep="when", debias=True)
    assert type(scored) is type(table)
    assert [(sent["state"], sent["_debias"]) for sent in duo.sent.values()] == [
        ({"text": "Hello", "when": "2026-01-02 03:04:05", "score": 1.5}, True),
        ({"text": "Help", "when": None, "score": None}, True),
    ]
    cells = pa.table(scored).to_pydict()
    assert list(cells)[:3] == ["id", "when", "urgent"]
    assert (cells["id"], cells["when"], cells["team"]) == ([7, 8, 9], COLUMNS["when"], ["tech", None, "tech"])
    assert "the state is empty" in cells["error"][1] and "1 of 3 rows failed" in caplog.text


def test_pandas_keeps_its_index_and_numpy_values_become_json(duo):
    mixed = [np.int64(3), np.array([1.5, np.nan]), {"at": pd.Timestamp(WHEN), "ok": np.True_}, pd.NA, pd.NaT, "x"]
    table = pd.DataFrame({"mixed": mixed, 0: pd.Categorical(list("abcabc")), "unused": object()}, index=list("zzyxwv"))
    scored = duo.score_table(table, QUESTIONS, state=["mixed", 0], keep=[0, "unused"])
    assert [sent["state"]["mixed"] for sent in duo.sent.values()] == [
        *(3, [1.5, None], {"at": "2026-01-02 03:04:05", "ok": True}, None, None, "x")
    ]
    assert scored.index.equals(table.index) and scored["0"].equals(table[0]) and scored["error"].isna().all()


def test_a_column_may_be_named_by_a_number_and_be_of_a_type_that_arrow_lacks(duo):
    table = pd.DataFrame({0: pd.arrays.SparseArray(["a", "b"]), 1: [1j, 2j]})
    assert duo.score_table(table, QUESTIONS, state=0)["error"].isna().all()
    assert [sent["state"] for sent in duo.sent.values()] == ["a", "b"]
    assert len(duo.score_table(table, QUESTIONS, state=1)) == 2


def test_pairs_are_filled_and_swapped_and_a_full_queue_is_waited_for(duo):
    table = pl.DataFrame({"prompt": list(map(str, range(40))), "a": ["good", "bad"] * 20, "b": ["bad", "good"] * 20})
    questions = {"best": Choice(instructions="Which?", criteria={"a": "{{a}}", "b": "{{b}}"})}
    scored = asyncio.run(duo.ascore_table(table, questions, fill=True, swap="a,b"))
    assert scored["best"].to_list() == ["a", "b"] * 20 and not scored["best.order_decided"].any()


def test_options_in_a_list_are_swapped_as_those_in_an_object_are(duo):
    def scored(criteria):
        questions = {"best": {"type": "choice", "instructions": "Which?", "criteria": criteria}}
        return duo.score_table(pd.DataFrame({"a": ["good"], "b": ["bad"]}), questions, swap="a=first,b=second")

    pd.testing.assert_frame_equal(scored(["first", "second"]), scored({"first": None, "second": None}))


@pytest.mark.parametrize(
    ("table", "options", "cause"),
    [
        (COLUMNS, {}, "not a dict"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), {}, "'a' twice"),
        (pd.DataFrame({"text": []}), {}, "no rows"),
        (pa.table(COLUMNS), {"state": "body"}, "no column 'body'.*'text'"),
        (pa.table(COLUMNS), {"keep": "body"}, "no column 'body'"),
        (pa.table(COLUMNS), {"kind": "generate"}, "other kinds have their own methods"),
        (pa.table(COLUMNS), {"prompt_order": "any"}, "_prompt_order"),
    ],
)
def test_what_is_wrong_with_the_whole_table_raises_before_any_row_is_sent(duo, table, options, cause):
    with pytest.raises(InvalidRequest, match=cause):
        duo.score_table(table, QUESTIONS, **options)
    assert not duo.sent
