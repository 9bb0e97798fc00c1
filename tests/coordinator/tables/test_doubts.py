"""A column that was probably not meant as it would be read is refused."""

import json

import pytest
from duoscore.protocol.errors import StartupError
from saved_as import parquet, requests, table


@pytest.mark.parametrize("state", [[], ["text"]])
@pytest.mark.parametrize(
    ("column", "option"), [("_debais", "_debias"), ("_cache_slat", "_cache_salt"), ("Prompt Order", "_prompt_order")]
)
def test_a_column_that_misspells_an_option_is_refused_unless_it_is_named_as_data(read, state, column, option):
    content = f"text,{column}\na,b".encode()
    with pytest.raises(StartupError, match=f"'{column}' sets no option.*'{option}'"):
        read(content, state=state)
    assert requests(read(content, state=state, keep=[column])) and requests(read(content, state=[column]))


def test_ordinary_columns_are_not_taken_for_options(read):
    names = ["text", "_id", "_index", "_score", "_source", "system", "prior", "kind", "cache_size", "os_system"]
    assert requests(read(table([names, ["a"] * len(names)]), state=["text"]))


def test_a_later_json_row_with_a_doubtful_column_is_an_error_row(read):
    rows = read(b'{"text":"a"}\n{"id":2,"text":"a","_debais":1}\n{"text":"a","label":1}\n{"text":"a"}', "in.jsonl")
    assert [bool(row.error) for row in rows] == [False, True, True, False] and json.loads(rows[1].line) == {"id": 2}


SAVERS = {
    "in.csv": lambda rows: table([list(rows[0]), *(row.values() for row in rows)]),
    "in.json": lambda rows: json.dumps(rows).encode(),
    "in.parquet": parquet,
}


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize(
    ("column", "cells"),
    [
        ("Label", ["x", "y"]),
        ("answer", ["x", "y"]),
        ("label_text", ["x", "y"]),
        ("category", [None, "Billing", "tech"]),
        ("mood", ["calm", "NA", "furious"]),
        ("spam", [True, False]),
        ("spam", ["no", "no"]),
        ("spam", [0.0, 0.0, 1.0]),
    ],
)
def test_a_column_that_looks_like_labels_is_refused_until_the_state_is_named(read, name, column, cells):
    content = SAVERS[name]([{"id": "a", "text": "Hello", column: cell} for cell in cells])
    with pytest.raises(StartupError, match=f"'{column}'.*would read it.*--state.*'text'"):
        read(content, name, limit=1)
    assert requests(read(content, name, state=["text"]))[0]["state"] == "Hello"
    for how in ({"state": ["text", column]}, {"guarded": False}):
        assert len(requests(read(content, name, **how))[0]["state"]) == 2


@pytest.mark.parametrize("cells", [["billing", "sales"], ["1", "1"], ["0", "1", "2"], ["", ""]])
def test_a_column_with_other_values_is_part_of_the_state(read, cells):
    got = requests(read(table([["id", "text", "other"], *(["a", "Hello", cell] for cell in cells)])))
    assert [asked["state"]["other"] for asked in got] == cells


def test_a_column_of_tags_looks_like_labels_too(read):
    questions = {"topics": {"type": "tags", "criteria": ["billing", "late"]}}
    with pytest.raises(StartupError, match="'about' begins with nothing but answers to 'topics'"):
        read(b"id,text,about\n1,Hello,billing|late\n2,Bye,late", questions=questions)


def test_the_only_column_is_the_state_whatever_it_is_called(read):
    assert requests(read(b"id,answer\n1,yes"))[0]["state"] == "yes"
