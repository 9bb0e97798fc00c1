"""Parquet cells reach the prompt as they were written."""

import json
from decimal import Decimal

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


def test_nested_floats_decimals_and_maps_are_as_they_were_written(tmp_path):
    single = pa.float32()
    columns = {
        "sum": pa.array([Decimal(0)], pa.decimal128(38, 18)),
        "list": pa.array([[0.1, None]], pa.list_(single)),
        "vector": pa.array([[0.1]], pa.list_(single, 1)),
        "box": pa.array([{"at": [0.3], "name": "0.10"}], pa.struct({"at": pa.list_(single), "name": pa.string()})),
        "map": pa.array([[("a", 0.7)]], pa.map_(pa.string(), single)),
        "maps": pa.array([[[(1, "x")]]], pa.list_(pa.map_(pa.int8(), pa.string()))),
    }
    pq.write_table(pa.table(columns), tmp_path / "in.parquet")
    assert states(tmp_path / "in.parquet") == [
        {
            "sum": "0.000000000000000000",
            "list": [0.1, None],
            "vector": [0.1],
            "box": {"at": [0.3], "name": "0.10"},
            "map": {"a": 0.7},
            "maps": [{"1": "x"}],
        }
    ]
