"""Parquet cells reach the prompt as they were written."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
from duoscore.coordinator.tables import Source
from duoscore.protocol.settings import Limits
from services import QUESTIONS


def states(path):
    (questions := path.parent / "questions.json").write_text(json.dumps(QUESTIONS))
    return [json.loads(row.line)["state"] for row in Source(path, questions).rows(Limits())]


def test_a_partitions_name_keeps_its_leading_zeros(tmp_path):
    table = pa.table({"text": ["a", "b"], "zip": ["007", "120"]})
    pq.write_to_dataset(table, tmp_path / "shards", partition_cols=["zip"])
    assert [str(state["zip"]) for state in states(tmp_path / "shards")] == ["007", "120"]


def test_a_float32_has_its_own_digits(tmp_path):
    prices = pa.array([0.1, 19.99, 3e-20], pa.float32())
    pq.write_table(pa.table({"text": ["a", "b", "c"], "price": prices}), tmp_path / "in.parquet")
    assert [state["price"] for state in states(tmp_path / "in.parquet")] == [0.1, 19.99, 3e-20]
