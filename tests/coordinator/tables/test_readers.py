import bz2
import codecs
import csv
import datetime
import decimal
import gzip
import io
import json
import lzma
import tracemalloc

import pyarrow as pa
import pytest
from duoscore.coordinator.commands.request_options import RequestOptions
from duoscore.coordinator.tables import Source, columns, json_rows
from duoscore.protocol.errors import StartupError, TooLarge
from duoscore.protocol.requests import validate
from duoscore.protocol.settings import Limits
from hypothesis import given
from hypothesis import strategies as st
from result_files import write_table
from saved_as import CELLS, EXAMPLES, RECORDS, parquet, requests, table, workbook
from services import QUESTIONS, line, request

TWO = [request(1), request(2)]

SAVED = {
    "clean.csv": table(),
    "bom-crlf.csv": codecs.BOM_UTF8 + table(ending="\r\n"),
    "cr.csv": table(ending="\r", quoting=csv.QUOTE_ALL),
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
    "objects.json": "\n".join(json.dumps(row, indent=2) for row in RECORDS).encode(),
    "table.csv.gz": gzip.compress(table(CELLS[:2]), mtime=0) + gzip.compress(table(CELLS[2:]), mtime=0),
    "table.TSV.BZ2": bz2.compress(table(separator="\t")),
    "array.json.zst": pa.compress(json.dumps(RECORDS).encode(), "zstd", asbytes=True),
    "plain.parquet.gz": parquet(RECORDS),
    "book.xlsx": workbook(Tickets=CELLS),
    "title.xlsx": workbook(Tickets=[[], ["", "Tickets"], [], *(["", *row] for row in CELLS)]),
    "later-sheet.xlsx": workbook(Empty=[], About=[["Exported today"]], Tickets=CELLS),
}


@pytest.mark.parametrize("name", SAVED)
@pytest.mark.parametrize("state", [(), ("subject", "text")])
def test_a_file_as_people_save_it_gives_the_clean_files_requests(read, name, state):
    assert requests(read(SAVED[name], name, state=state)) == [
        {"id": row["id"], "state": {"subject": row["subject"], "text": row["text"]}, "questions": QUESTIONS}
        | ({"gold": {"team": row["team"]}} if row["team"] else {})
        for row in RECORDS
    ]


def test_a_rows_fields_are_its_line(read):
    rows = read(table(), options=RequestOptions({"_debias": True}))
    rows += read(
        line(1, cache_salt="a"), "in.jsonl", None, options=RequestOptions({"_cache_salt": "b", "_prior": False})
    )
    assert [row.fields for row in rows] == requests(rows)
    assert [row.state_columns for row in rows] == [("subject", "text")] * 3 + [()]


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


def test_a_row_with_images_is_not_answered_without_them(read):
    (whole,) = requests(read(line(images=["AAAA"]), "in.jsonl"))
    assert validate(whole, Limits()).images
    (row,) = read(parquet([{"text": "a", "image": {"bytes": b"\x89PNG"}}]), "in.parquet")
    assert "'image' holds bytes that are not text" in str(row.error)


def test_parquets_types_become_json(read):
    row = {"day": datetime.date(2024, 2, 1), "sum": decimal.Decimal("1.10"), "gap": float("nan"), "tags": [{"n": 1}]}
    (got,) = requests(read(parquet([row | {"__index_level_0__": 5}]), "in.parquet"))
    assert got["state"] == {"day": "2024-02-01", "sum": "1.10", "gap": None, "tags": [{"n": 1}]}


def test_a_bad_row_has_its_line_and_costs_no_other(read):
    rows = [b"id,text", b'1,"two\nlines"', b'2,"never closed', b"3,fine", b"4,one,too many", b"5,caf\xe9", b"6,", b"7"]
    rows += [b"8," + b"x" * 5000, b'9,"fine"']
    got = read(b"\n".join(rows), limits=Limits(max_line_bytes=1000))
    causes = {
        2: None,
        4: "quote",
        5: None,
        6: "in quotes",
        7: "--encoding",
        8: "empty",
        9: "2 cells",
        10: "limit",
        11: None,
    }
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


@pytest.mark.parametrize("title", ["", "Tickets\n", "Tickets, March\n\n"])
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
        ("a.csv", b"Team,Support\n\nid,text\n1,hello", {}, "either line 1.*or line 3"),
        ("a.csv", b"a,,c\n1,2,3", {}, "column 2 has no name"),
        ("a.json", b"// rows\n[\n{}]", {}, "above its JSON array"),
        ("a.csv", b"id,text\n", {}, "no rows"),
        ("a.csv", table().decode().encode("utf-16"), {}, "--encoding"),
        ("a.csv", "Größe,text\n1,a".encode("cp1252"), {}, "line 1.*--encoding"),
        ("a.csv", table(), {"encoding": "hex"}, "'hex' is not a text encoding"),
        ("a.csv", table(), {"encoding": "utf-16"}, r"not in utf-16 \(--encoding\)"),
        ("a.csv", codecs.BOM_UTF8 + table(), {"encoding": "cp1252"}, "mark of UTF-8, so leave out --encoding"),
        ("a.csv.gz", gzip.compress(table(), mtime=0)[:-9], {}, "cannot read.*Truncated"),
        ("a.gz", gzip.compress(parquet(RECORDS), mtime=0), {}, "Parquet.*plain file"),
        ("a.xlsx", workbook(A=CELLS)[:-99], {}, "as a workbook"),
        ("a.xlsx", workbook(A=CELLS, B=CELLS), {}, "sheets 'A', 'B'.*--sheet"),
        ("a.xlsx", workbook(A=CELLS), {"sheet": "B"}, "no sheet 'B'.*'A'"),
        ("a.xlsx", workbook(A=[]), {}, "no rows"),
        ("a.xlsx", workbook(A=[*CELLS, *[[]] * 4995, [""] * 16383 + ["x"]]), {}, "stray cell"),
        ("a.json", b"```json\n[{}]\n```", {}, "Markdown code fence"),
        ("a.csv", b"```\r\nid,text\r\n1,a\r\n```", {}, "Markdown code fence"),
        ("a.parquet", parquet(RECORDS)[:-9], {}, "as Parquet"),
        ("a.json", json.dumps(TWO).encode()[:-9], {}, "inside item 2.*cut short"),
        ("a.json", json.dumps(TWO).encode() + line(), {}, "after its array"),
        ("a.json", json.dumps(TWO[0], indent=2).encode()[:-9], {}, "inside item 1.*cut short"),
        ("a.jsonl", b"", {"questions": None}, "no requests"),
        ("a.jsonl", line().decode().encode("utf-32"), {}, "--encoding"),
        ("a.jsonl.xz", lzma.compress(line()), {}, "unpack it"),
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


def test_stray_quotes_are_refused_in_linear_time(read, monkeypatch):
    taken, reader = [], csv.reader
    monkeypatch.setattr(csv, "reader", lambda lines, **how: reader((taken.append(1) or x for x in lines), **how))
    rows = read(b"id,size,text\n" + b'1,27","Great monitor\n' * 4000 + b"2,24,Fine")
    assert [row.number for row in rows if row.error] == list(range(2, 4002)) and not rows[-1].error
    assert len(taken) < 4 * 4000


def test_label_columns_are_found_in_linear_time(read, monkeypatch):
    names, calls, folded = [f"Q{number}" for number in range(400)], [], columns.folded
    monkeypatch.setattr(columns, "folded", lambda name: calls.append(1) or folded(name))
    questions = dict.fromkeys(map(str.lower, names), QUESTIONS["urgent"])
    (row,) = read(table([["text", *names], ["hello", *["yes"] * 400]]), questions=questions)
    assert row.gold == dict.fromkeys(questions, "yes") and len(calls) < 20 * 400


@pytest.mark.parametrize("ending", ["\r\n", "\r", "\n"])
def test_a_quoted_line_end_is_kept(read, ending):
    rows = read(table([["id", "text"], [1, f"a{ending}b"], [2, "c"]], ending="\r\n"))
    assert [(row.number, json.loads(row.line)["state"]) for row in rows] == [(2, f"a{ending}b"), (4, "c")]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-32-be", "utf-8"])
@pytest.mark.parametrize("name", ["clean.csv", "tabs.tsv", "lines.jsonl"])
def test_a_named_encoding_gives_the_clean_files_requests(read, name, encoding):
    text = SAVED[name].decode().replace("\\u00f6\\u00df", "öß")
    assert requests(read(text.encode(encoding), name, encoding=encoding)) == requests(read(table()))


def test_a_row_in_another_encoding_names_the_option(read):
    _, wrong = read('{"text": "a"}\n{"text": "é"}'.encode("cp1252"), "in.jsonl")
    undefined, fine = read(b"text\n\x81\n\xe9", encoding="cp1252")
    assert "--encoding" in str(wrong.error) and "--encoding" in str(undefined.error)
    assert requests([fine])[0]["state"] == "é"


def test_a_workbooks_cells_are_the_text_of_its_csv(read):
    book = workbook(A=CELLS, B=[[], ["id", "sum", "paid", "anger"], [], [7, 0.1 + 0.2, True, 2]])
    (row,) = read(book, "in.xlsx", sheet="b", state=["sum", "paid"])
    assert row.number == 4 and requests([row]) == requests(
        read(b"id,sum,paid,anger\n7,0.3,TRUE,2", state=["sum", "paid"])
    )


def test_a_stray_cell_spoils_only_its_sheet_and_only_if_it_is_very_far(read):
    book = workbook(
        A=[["id", "text"], [1, "a"], *[[]] * 300, [""] * 300 + ["x"]], B=[[1], *[[]] * 5000, [""] * 16383 + [1]]
    )
    first, stray = read(book, "in.xlsx", sheet="A")
    assert requests([first])[0]["state"] == "a" and "column 301 has text" in str(stray.error)


def test_a_folder_of_shards_is_one_table(tmp_path):
    folder = tmp_path / "shards"
    files = {
        "team=billing/part-0.parquet": parquet([{"id": 1, "text": "a"}, {"id": 2, "text": "b"}]),
        "team=tech/part-0.parquet": parquet([{"id": 3, "text": "c", "refund": "yes"}]),
        "_SUCCESS": b"",
        "README.md": b"Tickets",
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    source = Source(folder, EXAMPLES / "questions.yaml")
    assert [(row.number, json.loads(row.line)["state"], row.gold) for row in source.rows(Limits())] == [
        (1, "a", {"team": "billing"}),
        (2, "b", {"team": "billing"}),
        (3, "c", {"team": "tech", "refund": "yes"}),
    ]
    before = source.digest()
    (folder / "team=tech/part-1.parquet").write_bytes(b"cut short")
    assert source.is_file and source.digest() != before
    with pytest.raises(StartupError, match=r"part-1\.parquet cannot be read as Parquet"):
        source.rows(Limits())


def test_parquet_times_are_read_to_the_microsecond_and_an_unused_column_may_hold_anything(read):
    at = pa.array([1_700_000_000_123_456_789], pa.timestamp("ns"))
    times = {"at": at, "log": pa.ListArray.from_arrays([0, 1], pa.StructArray.from_arrays([at], ["at"]))}
    times |= {"took": pa.array([1001], pa.duration("ns")), "time": pa.array([1001], pa.time64("ns"))}
    content = parquet(pa.table(times | {"far": pa.array([2**62], pa.timestamp("us"))}))
    text = "2023-11-14 22:13:20.123456"
    assert requests(read(content, "in.parquet", state=list(times)))[0]["state"] == {
        "at": text,
        "log": [{"at": text}],
        "took": "0:00:00.000001",
        "time": "00:00:00.000001",
    }
    assert "'far' cannot be read" in str(read(content, "in.parquet")[0].error)


def test_nan_is_an_empty_cell_and_an_unused_field_may_hold_anything(read):
    nan, unused = float("nan"), {"scores": [float("inf")], "cut": "\ud83d"}
    row = {"text": "a", "team": nan, "gold": {"urgent": nan, "anger": 1}, **unused}
    (got,) = requests(read(json.dumps(row).encode(), "in.jsonl", state=["text"]))
    assert got == {"state": "a", "gold": {"anger": 1}, "questions": QUESTIONS}
    assert requests(read(b'[{"a": "x", "b": NaN}]', "in.json"))[0]["state"] == {"a": "x", "b": None}
    whole, bad = read(line(1, price=nan) + b"\n" + line(2, state={"price": nan}), "in.jsonl", questions=None)
    assert requests([whole]) == [request(1, price=None)] and "state.price: NaN" in str(bad.error)


def test_an_empty_cell_does_not_cost_a_request_its_assets_or_its_salt(read):
    own = {"assets": {"<image:0>": {"type": "image", "data_base64": "AAAA"}}, "cache_salt": "a"}
    rows = read(line(1, price=float("nan"), **own), "in.jsonl", questions=None)
    assert requests(rows) == [request(1, price=None, **own)]


def test_a_column_cache_salt_is_the_rows_salt_and_wins_over_the_flag(read):
    for content, name in (
        (b"text,Cache_Salt\na,7", "in.csv"),
        (b"text,Cache Salt\na,7", "in.csv"),
        (b"text,_cache-salt\na,7", "in.csv"),
        (parquet([{"text": "a", "cache_salt": 7}]), "a.parquet"),
    ):
        (row,) = requests(read(content, name, options=RequestOptions({"_cache_salt": "all"})))
        assert (row["state"], validate(row, Limits()).cache_salt) == ("a", "7")


def test_option_columns_have_their_options_types(read):
    rows = requests(read(b"text,_Debias,_ubatch,_threshold,_opt\na,TRUE,8,0.5,best\nb,false,,,\nc,perhaps,,,"))
    assert [{name: row[name] for name in row if name[0] == "_"} for row in rows] == [
        {"_debias": True, "_ubatch": 8, "_threshold": 0.5, "_opt": "best"},
        {"_debias": False},
        {"_debias": "perhaps"},
    ]


def test_one_pretty_printed_request_is_read(read):
    assert requests(read(json.dumps(TWO[0], indent=2).encode(), "in.json", questions=None)) == TWO[:1]


COLUMNS = {name: [row[name] for row in RECORDS] for name in CELLS[0]}
WRAPPED = {
    "rows": {"data": RECORDS},
    "a page": {"id": "export", "count": 3, "result": {"items": RECORDS}},
    "a search": {"response": {"hits": {"hits": RECORDS}}},
    "texts": {"texts": ["a", "b"]},
    "columns": COLUMNS,
    "pandas' columns": {name: dict(enumerate(cells)) for name, cells in COLUMNS.items()},
    "pandas' only column": {"text": {0: "a", 1: "b"}},
    "pandas' index": dict(enumerate(RECORDS)),
    "pandas' split": {"columns": CELLS[0], "data": CELLS[1:]},
}


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("layout", WRAPPED)
def test_a_table_inside_one_object_is_not_taken_for_one_state(read, layout, indent):
    with pytest.raises(StartupError, match=r"single object.*array"):
        read(json.dumps(WRAPPED[layout], indent=indent).encode(), "in.json")


@pytest.mark.parametrize(("layout", "field"), [("rows", "data"), ("a page", "result"), ("a search", "response")])
@pytest.mark.parametrize("joined", ["{0}\n{0}", "[{0},{0}]"])
def test_pages_of_a_table_are_refused_until_the_state_is_named(read, layout, field, joined):
    pages = joined.format(json.dumps(WRAPPED[layout])).encode()
    assert len(read(pages, "in.json", state=[field])) == len(read(pages, "in.json", guarded=False)) == 2
    with pytest.raises(StartupError, match=f"all of its '{field}' would go into one state.*--state"):
        read(pages, "in.json")


CHAT = [{"role": "user", "content": "Hello"}]


@pytest.mark.parametrize(
    ("rows", "state"),
    [
        ([{"messages": CHAT}], CHAT),
        ([{"ticket": {"text": "a"}}], {"text": "a"}),
        ([{"text": "a", "tags": ["b"]}], {"text": "a", "tags": ["b"]}),
        ([{"items": RECORDS, "team": "tech"}], RECORDS),
    ],
)
def test_a_row_may_hold_lists_and_objects(read, rows, state):
    got = requests(read("\n".join(map(json.dumps, rows)).encode(), "in.jsonl"))
    assert [asked["state"] for asked in got] == [state] * len(rows)


TICKETS = list(csv.reader(io.StringIO((EXAMPLES / "tickets.csv").read_text("utf-8"))))


@pytest.mark.parametrize(
    ("name", "content", "encoding"),
    [
        ("utf-8.csv", codecs.BOM_UTF8 + table(TICKETS, ending="\r\n"), None),
        ("german.csv", table(TICKETS, ";", "\r\n").decode().encode("cp1252"), "cp1252"),
        ("unicode.txt", table(TICKETS, "\t", "\r\n").decode().encode("utf-16"), "utf-16"),
        ("book.xlsx", workbook(Tickets=[TICKETS[0], *([*row[:-1], int(row[-1])] for row in TICKETS[1:])]), None),
    ],
    ids=range(4),
)
def test_the_example_as_excel_and_notepad_save_it_gives_the_same_requests(tmp_path, name, content, encoding):
    (tmp_path / name).write_bytes(content)
    questions = (EXAMPLES / "questions.yaml").read_bytes()
    (tmp_path / "questions.yaml").write_bytes(codecs.BOM_UTF8 + questions.replace(b"\n", b"\r\n"))
    saved = Source(tmp_path / name, tmp_path / "questions.yaml", encoding=encoding)
    clean = Source(EXAMPLES / "tickets.csv", EXAMPLES / "questions.yaml")
    assert requests(list(saved.rows(Limits()))) == requests(list(clean.rows(Limits())))


def test_the_example_is_fully_labelled():
    rows = list(Source(EXAMPLES / "tickets.csv", EXAMPLES / "questions.yaml").rows(Limits()))
    assert len(rows) == 12 and all(row.gold.keys() == {"team", "refund", "anger"} for row in rows)
