import codecs
import csv
import datetime
import decimal
import gzip
import io
import json
import tracemalloc
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from duoscore.coordinator.files import Source, json_rows
from duoscore.coordinator.files.tables import write_table
from duoscore.protocol.errors import StartupError, TooLarge
from duoscore.protocol.settings import Limits
from hypothesis import given
from hypothesis import strategies as st
from services import BIG_NUMBER, QUESTIONS, line, request

EXAMPLES = Path(__file__).parents[3] / "examples"
TWO = [request(1), request(2)]
CELLS = [
    ["id", "subject", "text", "team"],
    ["007", "Größe, again", 'He said "no";\nthen left', "tech"],
    [str(BIG_NUMBER), "00420", "NA", ""],
    ["3", "1e5", "a, b, c", "billing"],
]
RECORDS = [dict(zip(CELLS[0], row, strict=True)) for row in CELLS[1:]]


def table(rows=CELLS, separator=",", **dialect):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n", **dialect).writerows(rows)
    return text.getvalue().encode()


def parquet(columns):
    data = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(columns), data)
    return data.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(content, name="in.csv", questions=QUESTIONS, limits=None, **options):
        (tmp_path / name).write_bytes(content)
        asked = questions and tmp_path / "questions.json"
        if asked:
            asked.write_text(json.dumps(questions))
        return list(Source(tmp_path / name, asked, **options).rows(limits or Limits()))

    return read


def requests(rows):
    assert not [row.error for row in rows if row.error]
    return [json.loads(row.line) for row in rows]


SAVED = {
    "clean.csv": table(),
    "bom-crlf.csv": codecs.BOM_UTF8 + table().replace(b"\n", b"\r\n"),
    "cr.csv": table().replace(b"\n", b"\r"),
    "semicolons.CSV": table(separator=";"),
    "declared.csv": b"sep=;\n" + table(separator=";"),
    "pipes.txt": table(separator="|"),
    "tabs.tsv": table(separator="\t", quoting=csv.QUOTE_ALL),
    "empty-rows.csv": table([[], CELLS[0], [""] * 4, *CELLS[1:], []]),
    "title.csv": b"Tickets, December\n\n" + table(),
    "padded-title.csv": table([["Tickets", "", "", ""], ["Exported:", "today", "", ""], *CELLS], ";"),
    "wide-title.csv": table([["Exported", "2024-03-01", "by", "Ann"], [], *CELLS]),
    "wide-titles.csv": table([["Exported", "2024-03-01", "by", "Ann"], ["Team", "all", "Year", "2024"], [], *CELLS]),
    "close-title.csv": table([["Exported", "2024-03-01", "by", "Ann"], *CELLS]),
    "double-spaced.csv": table([each for row in CELLS for each in (row, [])]),
    "joined-boms.csv": b"".join(codecs.BOM_UTF8 + table([CELLS[0], row], quoting=csv.QUOTE_ALL) for row in CELLS[1:]),
    "joined-reordered.csv": table(CELLS[:2]) + table([row[::-1] for row in [CELLS[0], *CELLS[2:]]]),
    "grouped.csv": table([["Ticket", "", "", "Labels"], *CELLS]),
    "case.csv": table([[" ID", "Subject ", "TEXT", "Team"], *CELLS[1:]]),
    "prefixed.csv": table([["id", "subject", "text", "Gold_team"], *CELLS[1:]]),
    "joined.csv": table(CELLS[:2]) + table([CELLS[0], *CELLS[2:]]),
    "index.csv": table([[index or "", *row] for index, row in enumerate(CELLS)]),
    "lines.jsonl": "\n".join(map(json.dumps, RECORDS)).encode(),
    "array.json": codecs.BOM_UTF8 + json.dumps(RECORDS, indent=2).encode().replace(b"\n", b"\r\n"),
    "table.parquet": parquet(RECORDS),
}


@pytest.mark.parametrize("name", SAVED)
@pytest.mark.parametrize("state", [(), ("subject", "text")])
def test_a_file_as_people_save_it_gives_the_clean_files_requests(read, name, state):
    assert requests(read(SAVED[name], name, state=state)) == [
        {"id": row["id"], "state": {"subject": row["subject"], "text": row["text"]}, "questions": QUESTIONS}
        | ({"gold": {"team": row["team"]}} if row["team"] else {})
        for row in RECORDS
    ]


def test_labels_never_reach_the_default_state(read):
    content = b"text,URGENT,gold.team,gold.other,gold_more,Gold Last,Team\nhello,Yes,tech,x,y,z,billing"
    assert requests(read(content))[0]["state"] == "hello"
    assert read(content)[0].gold == {"urgent": "Yes", "team": "tech"}
    assert read(content, state=["urgent"])[0].gold == {"team": "tech"}
    assert read(b"text,Gold\nhello,no", questions={"a": QUESTIONS["urgent"]})[0].gold == {"a": "no"}


def test_json_rows_keep_their_options_and_a_field_called_state_is_not_always_the_state(read):
    rows = [
        request(1, _kind="single_k", source="web"),
        {"city": "Reno", "state": "NV"},
        {"state": ["a"], "gold": {"team": 1}},
    ]
    first, second, third = requests(read("\n".join(map(json.dumps, rows)).encode(), "in.jsonl"))
    assert first == request(1, _kind="single_k") and second["state"] == rows[1]
    assert (third["state"], third["gold"]) == (["a"], {"team": 1})


def test_parquets_types_become_json(read):
    row = {"day": datetime.date(2024, 2, 1), "sum": decimal.Decimal("1.10"), "gap": float("nan"), "tags": [{"n": 1}]}
    (got,) = requests(read(parquet([row | {"__index_level_0__": 5}]), "in.parquet"))
    assert got["state"] == {"day": "2024-02-01", "sum": "1.10", "gap": None, "tags": [{"n": 1}]}


def test_a_bad_row_has_its_line_and_costs_no_other(read):
    rows = [b"id,text", b'1,"two\nlines"', b'2,"never closed', b"3,fine", b"4,one,too many", b"5,caf\xe9", b"6,", b"7"]
    rows += [b"8," + b"x" * 5000, b'9,"fine"']
    got = read(b"\n".join(rows), limits=Limits(max_line_bytes=1000))
    causes = {2: None, 4: "quote", 5: None, 6: "in quotes", 7: "UTF-8", 8: "empty", 9: "2 cells", 10: "limit", 11: None}
    assert [row.number for row in got] == list(causes)
    assert all(
        cause in str(row.error) if cause else not row.error for row, cause in zip(got, causes.values(), strict=True)
    )


def test_tsv_may_hold_bare_quotes(read):
    got = requests(read(b'id\ttext\n1\t"Great" he said\n2\t"unclosed\n3\ta 5" disk', "in.tsv"))
    assert [asked["state"] for asked in got] == ['"Great" he said', '"unclosed', 'a 5" disk']


def test_two_bare_quotes_in_tsv_do_not_join_their_rows(read):
    texts = ['"Never again', "fine", 'my screen is 15"', "ok"]
    content = "id\ttext\n" + "".join(f"{n}\t{text}\n" for n, text in enumerate(texts))
    assert [asked["state"] for asked in requests(read(content.encode(), "in.tsv"))] == texts
    quoted = [["id", "text"], ["1", "two\nlines"], ["2", "Error\n\tat main"]]
    assert [asked["state"] for asked in requests(read(table(quoted, "\t"), "in.tsv"))] == [row[1] for row in quoted[1:]]


@pytest.mark.parametrize("title", ["", "Tickets, March\n\n"])
@pytest.mark.parametrize("sign", "|;,")
def test_a_single_column_has_no_separator(read, title, sign):
    texts = [f"user: hi {sign} agent: hello", f"a{sign}b"]
    got = requests(read("\n".join([f"{title}text", *texts, '"two\nlines"']).encode(), state=["text"]))
    assert [asked["state"] for asked in got] == [*texts, "two\nlines"]


def test_a_label_column_means_the_same_in_every_format(read):
    row = {"text": "a", "anger": 2}
    files = {"in.csv": b"text,anger\na,2", "in.jsonl": json.dumps(row).encode(), "in.parquet": parquet([row])}
    rows = [read(content, name)[0] for name, content in files.items()]
    assert [row.gold for row in rows] == [{"anger": "2"}] * 3 and len({row.state_digest for row in rows}) == 1


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
@pytest.mark.parametrize("questions", [None, QUESTIONS])
def test_a_table_of_results_is_not_taken_for_input(read, tmp_path, name, questions):
    duo = {"answers": {"urgent": {"type": "noul", "noul": 0.5}}}
    result = {"status": "ok", "id": 1, "Duo": duo, "gold": {"urgent": "no"}, "line": 1}
    (journal := tmp_path / "journal").write_text(json.dumps(result))
    write_table(journal, tmp_path / name)
    with pytest.raises(StartupError, match=r"table of results.*JSON lines"):
        read((tmp_path / name).read_bytes(), name, questions)
    assert requests(read(b"line,text,error\n1,a,b"))


def test_a_bad_item_of_an_array_costs_no_other(read):
    content = b'[{"a": 1}, 7, {"a": nope}, {"a": "%s"}, {"a": 1, "a": 2}, {"a": 2},]' % (b"x" * 200_000)
    got = read(content, "in.json", limits=Limits(max_line_bytes=1000))
    assert [bool(row.error) for row in got] == [False, True, True, True, True, False]
    assert isinstance(got[3].error, TooLarge)


TEXT = st.text('[]{},"\\ é\n')
VALUES = st.recursive(TEXT | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=5)


@given(st.lists(VALUES, max_size=4), st.integers(1, 9), st.sampled_from([None, 1]))
def test_an_array_is_cut_alike_wherever_its_chunks_end(items, chunk, indent):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "_CHUNK_BYTES", chunk)
        stream = io.BytesIO(json.dumps(items, indent=indent, ensure_ascii=False).encode() + b"\n")
        assert [json.loads(item) for _, item in json_rows.array_items(stream, "file", Limits())] == items


@pytest.mark.parametrize(
    ("name", "content", "options", "cause"),
    [
        ("a.csv", table(), {"state": ["txt"]}, "no column 'txt'.*'id', 'subject', 'text', 'team'"),
        ("a.parquet", parquet(RECORDS), {"state": ["txt"]}, "no column 'txt'.*'id', 'subject'"),
        ("a.csv", table(), {"questions": None}, "needs --questions"),
        ("a.csv", b"a,a\n1,2", {}, "'a' twice"),
        ("a.csv", b"Text,TEXT\n1,2", {"state": ["text"]}, "could be any"),
        ("a.csv", b"id,team\n1,tech", {}, "all ids or labels"),
        ("a.csv", b"text\nHello, you\nBye, you", {}, "either line 1.*or line 2"),
        ("a.csv", b"text\n\nHello, you\nBye, you", {}, "either line 1.*or line 3"),
        ("a.csv", b"Tickets March\n\ntext\nhello\nbye", {}, "either line 1.*or line 3"),
        ("a.csv", b"Exported,today\nid,text\n1,hello", {}, "either line 1.*or line 2"),
        ("a.csv", b"a,,c\n1,2,3", {}, "column 2 has no name"),
        ("a.json", b"// rows\n[\n{}]", {}, "above its JSON array"),
        ("a.csv", b"id,text\n", {}, "no rows"),
        ("a.csv", table().decode().encode("utf-16"), {}, "UTF-16"),
        ("a.parquet", parquet(RECORDS)[:-9], {}, "as Parquet"),
        ("a.json", json.dumps(TWO).encode()[:-9], {}, "inside item 2.*cut short"),
        ("a.json", json.dumps(TWO).encode() + line(), {}, "after its array"),
        ("a.json", json.dumps(TWO[0], indent=2).encode(), {}, "several lines"),
        ("a.jsonl", b"", {"questions": None}, "no requests"),
        ("a.jsonl", line().decode().encode("utf-32"), {}, "UTF-32"),
        ("a.jsonl.gz", gzip.compress(line(), mtime=0), {}, "compressed"),
        ("a.jsonl", line() + b"\r" + line(), {}, "carriage return"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_gets_one_message_with_the_cause(read, name, content, options, cause):
    with pytest.raises(StartupError, match=cause):
        read(content, name, **options)


@pytest.mark.parametrize("first", [b"[1, 2]", b'{"state": "cut sh', b"title"])
def test_a_bad_first_line_is_only_a_bad_row(read, first):
    rows = read(first + b"\n" + line(), "requests", questions=None)
    assert [(row.number, row.line, bool(row.error)) for row in rows] == [(1, first, True), (2, line(), False)]


@pytest.mark.parametrize("name", ["in.csv", "in.json", "in.jsonl"])
def test_a_file_is_never_held_whole(tmp_path, name):
    text, path, limits = "x" * 10_000, tmp_path / name, Limits(max_line_bytes=10**5)
    joint = {"in.csv": "\n", "in.json": ",", "in.jsonl": "\n"}[name]
    rows = joint.join([text if name == "in.csv" else json.dumps({"text": text})] * 1000)
    path.write_text({"in.csv": f"text\n{rows}", "in.json": f"[{rows}]", "in.jsonl": rows}[name])
    tracemalloc.start()
    try:
        assert sum(not row.error for row in Source(path, EXAMPLES / "questions.yaml").rows(limits)) == 1000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 3
    finally:
        tracemalloc.stop()


def asked(tmp_path, text, name="questions.yaml"):
    (tmp_path / name).write_text(text)
    return Source(Path(), tmp_path / name).asked(Limits(max_line_bytes=10_000))


def test_yaml_keeps_names_as_they_were_typed(tmp_path):
    text = """\ufeff
no: {type: choice, instructions: yes, criteria: {NO: Norway, 010: , 1.10: ~, null: off, 2024-01-02: 12:30}}
2: {type: Noul, criteria: {yes: Good, False: Bad}}
"""
    options = {"NO": "Norway", "010": None, "1.10": None, "null": "off", "2024-01-02": "12:30"}
    assert asked(tmp_path, text) == {
        "no": {"type": "choice", "instructions": "yes", "criteria": options},
        "2": {"type": "noul", "criteria": {"true": "Good", "false": "Bad"}},
    }
    assert asked(tmp_path, line().decode(), "request.json") == QUESTIONS


ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("q.yaml", "a:\n  type: noul\n  instructions: Is it: so?", "line 3.*quotes"),
        ("q.yaml", "a: {type: noul}\na: {type: noul}", "line 2.*'a' appears twice"),
        ("q.yaml", "a: {type: choice, criteria: [x, y]}", "questions.a.criteria"),
        ("q.yaml", "- Is it so?", "by their ids, not a list"),
        ("q.yaml", "a: !!python/name:os.getcwd", "line 1"),
        ("q.yaml", ALIASES, "--max-line-bytes"),
        ("q.yaml", "- " * 2000, "--max-depth"),
        ("q.json", '{"a": {"type": "noul",\n}}', "line [12] column"),
    ],
    ids=range(8),
)
def test_wrong_questions_are_named(tmp_path, name, text, cause):
    with pytest.raises(StartupError, match=cause):
        asked(tmp_path, text, name)


def test_the_example_is_fully_labelled():
    rows = list(Source(EXAMPLES / "tickets.csv", EXAMPLES / "questions.yaml").rows(Limits()))
    assert len(rows) == 12 and all(row.gold.keys() == {"team", "refund", "anger"} for row in rows)
