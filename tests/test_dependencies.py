"""pip keeps whatever version is installed already, however old, unless a dependency names its lowest."""

import tomllib
from importlib.metadata import version
from pathlib import Path

from packaging.requirements import Requirement

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
REQUIRED = {each.name: each for each in map(Requirement, PROJECT["dependencies"])}


def test_every_dependency_has_a_lowest_version_and_the_tested_one_meets_it():
    assert [name for name, each in REQUIRED.items() if ">=" not in str(each.specifier)] == []
    for name, each in REQUIRED.items():
        assert (each.marker and not each.marker.evaluate()) or version(name) in each.specifier, name


def test_the_numpy_of_reaxs_image_is_upgraded():
    assert "1.26.4" not in REQUIRED["numpy"].specifier
