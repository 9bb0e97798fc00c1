import io
import json
from concurrent.futures import Future

import pytest
from duoscore.protocol.errors import WorkerLost
from duoscore.protocol.link.frames import FrameReader, error_of, frame, refusal
from duoscore.protocol.link.lines import read_lines
from duoscore.protocol.read_ahead import read_ahead
from duoscore.protocol.settings import Limits
from hypothesis import given, settings
from hypothesis import strategies as st

quick = settings(derandomize=True, deadline=None, max_examples=100, database=None)
noise = st.lists(
    st.sampled_from([b"\n", b"\r", b"{", b'"id":', b"}", b"[", b"1", b'"\\ud800"']) | st.binary(max_size=4)
)


@quick
@given(st.lists(st.tuples(st.integers(0, 2**64 - 1), st.binary())), st.integers(1, 64))
def test_frames_survive_any_cutting_of_the_stream(messages, size):
    stream, reader = b"".join(frame(*message) for message in messages), FrameReader()
    assert [m for start in range(0, len(stream), size) for m in reader.feed(stream[start : start + size])] == messages


@quick
@given(st.binary() | st.lists(st.sampled_from([b"\0" * 7, b"\1", b"\0", b"\xff"])).map(b"".join))
def test_any_bytes_give_only_frames_that_they_hold(stream):
    assert stream.startswith(b"".join(frame(*message) for message in FrameReader().feed(stream)))


@quick
@given(noise.map(b"".join))
def test_any_line_can_be_refused_with_one_line_of_json(stream):
    limits = Limits(max_line_bytes=30)
    lines = list(read_lines(io.BytesIO(stream), limits.max_line_bytes))
    rows = list(read_ahead(lines, lambda line: refusal(WorkerLost("gone"), line, limits)))
    assert [row[:2] for row in rows] == lines
    for _, _, reply in rows:
        assert b"\n" not in reply and json.loads(reply)["error"] == "gone"
        assert isinstance(error_of(reply), WorkerLost)


def test_an_error_in_reading_comes_after_the_lines_before_it():
    def lines():
        yield 1, b"a"
        raise OSError("the disk failed")

    rows = read_ahead(lines(), bytes.upper, until=Future())
    assert next(rows) == (1, b"a", b"A")
    with pytest.raises(OSError, match="the disk failed"):
        next(rows)
