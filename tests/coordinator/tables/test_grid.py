import pytest
from duoscore.protocol.errors import StartupError
from hypothesis import given
from hypothesis import strategies as st
from saved_as import CELLS, requests, table, workbook
from services import QUESTIONS

ASKED = dict.fromkeys(["refund", "urgent"], QUESTIONS["urgent"])


def test_a_row_that_holds_the_names_of_the_state_and_a_question_is_a_row(read):
    rows = [[n, "text", "refund", "Money back"] if n == 40 else [n, "mail", "other", "Hello"] for n in range(1, 46)]
    got = requests(read(table([["ticket", "channel", "topic", "text"], *rows]), questions=ASKED, state=["text"]))
    assert [asked["state"] for asked in got] == [row[3] for row in rows]


def test_a_questions_id_in_a_cell_puts_no_doubt_on_the_header(read):
    got = read(b"ticket,topic,message\n1,other,Hello\n2,refund,Money back\n3,other,Bye", questions=ASKED)
    assert [asked["state"]["ticket"] for asked in requests(got)] == ["1", "2", "3"]


CELL = st.sampled_from(["text", "refund", "urgent", "gold", "id", "Hello, you", "7", "2024-03-01"])
ROWS = st.lists(st.just([]) | st.lists(CELL, min_size=3, max_size=3), min_size=1, max_size=8).filter(any)


@given(st.sampled_from(["ticket,topic,text", "id,topic,text", "ticket,,text", "ticket,2024,text"]), ROWS)
def test_no_row_displaces_a_header_that_names_the_state(read, header, rows):
    rows = [row for row in rows if set(row) != set(header.split(","))]
    got = read(table([header.split(","), ["T", "a", "b"], *rows]), questions=ASKED, state=["text"])
    assert [asked["state"] for asked in requests(got)] == ["b", *(row[2] for row in rows if row)]


@given(st.lists(st.lists(CELL.filter("id".__ne__), min_size=3, max_size=3), min_size=1, max_size=8))
def test_no_row_displaces_a_header_that_names_nothing_known(read, rows):
    got = requests(read(table([["ticket", "topic", "message"], *rows]), questions=ASKED))
    assert [list(asked["state"].values()) for asked in got] == rows


@pytest.mark.parametrize("first", ["1", "-0.5", "$12.50", "2024-03-01T10:00:00Z", "3/1/2024 9:05 AM", "Mar 1, 2024"])
@pytest.mark.parametrize("save", [table, lambda rows: workbook(Sheet=rows)])
def test_a_table_that_begins_with_data_is_refused(read, save, first):
    with pytest.raises(StartupError, match=r"line 1 .*--no-header"):
        read(save([[first, "refund", "Money back"], [first, "other", "Hello"]]), questions=ASKED)


def test_a_header_may_hold_numbers_if_it_also_holds_a_known_name(read):
    assert requests(read(b"id,2024\n1,5"))[0]["state"] == "5"
    assert requests(read(b"0,1\n7,Hello", state=["1"]))[0]["state"] == "Hello"


@pytest.mark.parametrize(
    ("content", "state", "warned"),
    [
        (b"Hello,mail\nBye,chat", (), True),
        (b"What they wrote\nBye", (), True),
        (b"Hello,NA\nBye,5", (), True),
        (b"text,via\nBye,chat", ["text"], False),
        (b"id,text\na,Bye", (), False),
        (b"text,team\nBye,tech", (), False),
        (b"ticket,text\n1,Bye", (), False),
    ],
)
def test_a_header_that_could_be_a_row_gets_a_warning(read, notes, content, state, warned):
    assert len(read(content, state=state)) == 1 and any("--no-header" in note for note in notes) == warned


@pytest.mark.parametrize("save", [table, lambda rows: workbook(Sheet=rows)])
def test_without_a_header_every_row_is_read(read, save):
    content = save([["1", "Hello", "tech"], ["1", "Hello", "tech"], ["2", "Bye", ""]])
    assert [asked["state"] for asked in requests(read(content, columns=[], state=["2"]))] == ["Hello", "Hello", "Bye"]
    first, _, _ = requests(read(content, columns=["id", "text", "team"]))
    assert first == {"id": "1", "state": "Hello", "gold": {"team": "tech"}, "questions": QUESTIONS}


def test_one_named_column_has_no_separator(read):
    assert [asked["state"] for asked in requests(read(b"Hi, you\nBye, you", columns=["text"]))] == [
        "Hi, you",
        "Bye, you",
    ]


@pytest.mark.parametrize(
    "title", [b"Tickets\n\n", b"Tickets,,,\n", b"Tickets\nBy:,Ann\n\n", b"Exported,2024-03-01,by,Ann\n\n"]
)
def test_a_title_above_a_header_of_unknown_names_is_skipped_or_doubted(read, title):
    content = title + b"from,via,subject,text\nAnn,mail,Late,Hello\nBo,chat,Lost,Bye"
    assert len(read(content, state=["text"])) == 2
    if title.startswith(b"Exported"):
        with pytest.raises(StartupError, match="either line 1, or line 3"):
            read(content)
    else:
        assert [asked["state"]["from"] for asked in requests(read(content))] == ["Ann", "Bo"]


@pytest.mark.parametrize(
    "lines", [["Hello, it is late", "Hi, charged twice", "Order late, 5"], ["Hello, refund", "Hi, charged twice"]]
)
def test_a_sentence_with_a_comma_does_not_displace_a_header_of_one_name(read, lines):
    content = "\n".join(["text", *lines]).encode()
    with pytest.raises(StartupError, match="either line 1, or line 2"):
        read(content, questions=ASKED)
    assert [asked["state"] for asked in requests(read(content, questions=ASKED, state=["text"]))] == lines


def test_an_unnamed_last_column_does_not_make_the_header_a_title(read):
    with pytest.raises(StartupError, match="line 1: column 2 has no name"):
        read(b"text,\nHello,mail\nBye,chat")


def test_text_in_a_column_without_a_name_is_not_left_out_silently(read, notes):
    *fine, cut = read(b"id,text,\n" + b"1,Hello,\n" * 60 + b"2,Hello, I want my money back")
    assert not any(row.error for row in fine) and "column 3 has text in this row, but no name" in str(cut.error)
    read(b",id,text\n0,a,Hello\n1,b,Bye")
    assert not any("Warning" in note for note in notes)
    with pytest.raises(StartupError, match="column 1 has no name; name it, or pass --state"):
        read(b",id,via\nHello,a,mail\nBye,b,chat")
    late = b",text\n" + b"1,Hello\n" * 60 + b"Hello,I want my money back"
    assert "column 1 has text" in str(read(late)[-1].error) and not read(late, guarded=False)[-1].error


@pytest.mark.parametrize("first", ["I want my money back", "mail,Where is my parcel?", "我想要退款因为包裹一直没有到"])
@pytest.mark.parametrize("save", [table, lambda rows: workbook(Sheet=rows)])
def test_a_first_row_that_reads_like_a_text_is_not_taken_for_the_header(read, save, first):
    cells = first.split(",")
    content = save([cells, ["Bye"] * len(cells)])
    with pytest.raises(StartupError, match=r"line 1 reads like a row.*--no-header.*--state"):
        read(content)
    assert [len(read(content, **how)) for how in ({"columns": []}, {"state": cells}, {"guarded": False})] == [2, 1, 1]


def test_every_skipped_line_is_named(read, notes):
    assert len(read(table([["Tickets"], ["By:", "Ann"], [], CELLS[0], CELLS[2], CELLS[0], CELLS[3]]))) == 2
    assert "title: lines 1, 2." in notes[0] and "Skipped line 6, which repeats the header." in notes
