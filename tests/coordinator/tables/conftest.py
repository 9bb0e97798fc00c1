import json

import pytest
from duoscore.coordinator.tables import Source
from duoscore.protocol.settings import Limits
from services import QUESTIONS


@pytest.fixture
def notes():
    """What `read` would have said on stderr."""
    return []


@pytest.fixture
def read(tmp_path, notes):
    def read(content, name="in.csv", questions=QUESTIONS, limits=None, **options):
        (tmp_path / name).write_bytes(content)
        asked = questions and tmp_path / "questions.json"
        if asked:
            asked.write_text(json.dumps(questions))
        return list(Source(tmp_path / name, asked, **options).rows(limits or Limits(), notes.append))

    return read
