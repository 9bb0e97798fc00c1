"""`decide`, and the types that a caller's type checker sees. The scripted worker prefers later options."""

import asyncio
import enum
import re
import subprocess
import sys
from pathlib import Path
from typing import Literal

import pytest
from duoscore.coordinator import Client, InvalidRequest
from pydantic import BaseModel, Field, create_model

ROOT = Path(__file__).parents[2]


class Team(enum.Enum):
    BILLING = "billing"
    TECH = "tech"


class Ticket(BaseModel):
    urgent: bool = Field(description="Is it urgent?", alias="isUrgent")
    team: Team
    stars: Literal[1, 2, 3]
    teams: list[Team]


@pytest.fixture(scope="module")
def duo(scripted):
    with Client(scripted.endpoint) as duo:
        yield duo


def test_a_models_fields_are_asked_and_come_back_as_an_instance(duo):
    decided = duo.decide("Hello", Ticket, opt="plain")
    assert decided.value == Ticket(isUrgent=False, team=Team.TECH, stars=3, teams=[])
    yes = (1 / 3 + 1 / 5) / 2
    assert decided.probabilities["urgent"] == pytest.approx({True: yes, False: 1 - yes})
    assert decided.probabilities["teams"] == pytest.approx(dict.fromkeys(Team, yes))
    assert (list(decided.probabilities["stars"]), decided.reply.optimization.name) == ([1, 2, 3], "plain")
    assert asyncio.run(duo.adecide("Hello", Ticket, kind="single_u")).value == decided.value


@pytest.mark.parametrize("kind", [str, int, list[str], list[bool], list, Team | None, Literal[1, "1"]])
def test_a_field_that_cannot_be_a_question_is_named(duo, kind):
    with pytest.raises(InvalidRequest, match=r"^Form\.note: "):
        duo.decide("Hello", create_model("Form", urgent=bool, note=kind))


def test_the_manuals_examples_pass_a_type_checker(tmp_path):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    more = "import enum\nclass Team(enum.Enum):\n    A = 'a'\nChoice(criteria=Team)\nChoice(criteria=['a'])\n"
    (tmp_path / "example.py").write_text("".join(examples) + more)
    (tmp_path / "duoscore").symlink_to(ROOT)
    command = [sys.executable, "-m", "pyright", "--pythonpath", sys.executable, "example.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_what_the_model_or_the_method_refuses_is_named(duo):
    with pytest.raises(InvalidRequest, match="takes a subclass of pydantic's BaseModel"):
        duo.decide("Hello", dict)
    with pytest.raises(InvalidRequest, match=r"^Form\.teams: it refuses the answer"):
        duo.decide("Hello", create_model("Form", teams=(list[Team], Field(min_length=1))))
    for option, value in (("kind", "explain"), ("temperature", 2)):
        with pytest.raises(InvalidRequest, match=f"^{option}: "):
            duo.decide("Hello", Ticket, **{option: value})
