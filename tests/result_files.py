"""Results as `duoscore score` writes them."""

import io
import json
from pathlib import Path

from duoscore.coordinator.tables.result_tables import ResultTable


def read_results(path):
    return [json.loads(result) for result in Path(path).read_bytes().splitlines()]


def write_table(json_lines, path):
    table = ResultTable(io.BytesIO())
    for result in read_results(json_lines):
        table.add(result)
    with path.open("wb") as file:
        table.write(file, path.suffix, {})
