"""`--image`: which cells become a request's images."""

import base64
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from duoscore.protocol.errors import StartupError
from duoscore.protocol.settings import Limits
from saved_as import parquet

FILE = b"\x89PNG\r\n"
SENT = base64.b64encode(FILE).decode()
# Enough of a file to be known as an image.
PNG = base64.b64encode(FILE + b"\x1a\n\0").decode()


def content(row):
    return {name: value for name, value in json.loads(row.line).items() if name in ("state", "images")}


def test_paths_start_at_the_tables_folder_and_are_text_without_the_flag(read, tmp_path, notes):
    (tmp_path / "a.png").write_bytes(FILE)
    table = b"text,photo\none,a.png\n,a.png\nthree,\n"
    assert [content(row) for row in read(table, images=["Photo"])] == [
        {"state": "one", "images": [SENT]},
        {"state": "", "images": [SENT]},
        {"state": "three", "images": []},
    ]
    assert notes == ["State: 'text'. Images: 'photo'."]
    assert content(read(table)[0]) == {"state": {"text": "one", "photo": "a.png"}}


def test_parquet_holds_bytes_lists_and_the_records_of_a_data_set(read):
    cells = {"a": FILE, "b": [FILE, FILE], "c": {"bytes": FILE, "path": "elsewhere.png"}, "urgent": True}
    pq.write_table(pa.Table.from_pylist([cells, cells | {"a": b"other"}]), file := io.BytesIO())
    first, second = read(file.getvalue(), "in.parquet", images=["a", "b", "c"])
    assert content(first) == {"state": "", "images": [SENT] * 4}
    # An evaluation groups the rows that have one state.
    assert first.state_digest != second.state_digest


@pytest.mark.parametrize("state", [[], ["state"]])
@pytest.mark.parametrize("name", ["in.jsonl", "in.parquet"])
def test_a_request_keeps_its_images_when_it_is_asked_other_questions(read, name, state):
    assets = [{"assets": {placeholder: {"data_base64": PNG}}} for placeholder in ("<a>", "<b>")]
    sent = [{"state": "<a> <b>"} | own for own in ({"images": [PNG]}, *assets)]
    lines = "\n".join(map(json.dumps, sent)).encode()
    content = lines if name == "in.jsonl" else parquet([{"images": None, "assets": None} | row for row in sent])
    asked = [json.loads(row.line) for row in read(content, name, state=state)]
    assert [{name: x for name, x in row.items() if name != "questions"} for row in asked] == sent


def test_a_cell_may_hold_base64(read):
    assert content(*read(f"photo\n{PNG}".encode(), images=["photo"])) == {"state": "", "images": [PNG]}


def test_a_cell_that_gives_no_image_fails_its_row_alone(read, tmp_path):
    (tmp_path / "a.png").write_bytes(FILE)
    (tmp_path / "big.png").write_bytes(FILE * 2)
    cells = ["b.png", ".", "https://example.invalid/a.png", "big.png", 5, None, "a.png"]
    lines = "\n".join(json.dumps({"photo": cell}) for cell in cells).encode()
    rows = read(lines, "in.jsonl", limits=Limits(max_image_bytes=len(FILE)), images=["photo"])
    causes = ["no file", "no file", "fetches no URL", "--max-image-bytes", "an image is", "nothing in 'photo'", "None"]
    assert [cause for cause, row in zip(causes, rows, strict=True) if cause not in str(row.error)] == []


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"images": ["picture"]}, r"no column 'picture' \(--image\)"),
        ({"images": ["photo"], "state": ["photo"]}, "cannot be text too"),
        ({"images": ["photo"], "questions": None}, "--image needs --questions"),
    ],
)
def test_a_wrong_flag_stops_the_run(read, options, cause):
    with pytest.raises(StartupError, match=cause):
        read(b"text,photo\none,a.png\n", **options)
