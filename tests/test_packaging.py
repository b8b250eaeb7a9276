"""What the package declares. `make test-lowest` runs the tests on the lowest versions."""

import re
import tomllib
from collections import Counter
from importlib.metadata import version
from pathlib import Path

from packaging.requirements import Requirement

PYPROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))
DECLARED = {each.name: each.specifier for each in map(Requirement, PYPROJECT["project"]["dependencies"])}


def test_every_dependency_has_a_floor_and_is_tested_within_its_bounds():
    assert [name for name, bounds in DECLARED.items() if "0" in bounds or version(name) not in bounds] == []


def test_a_sqlglot_without_the_classes_of_our_conditions_is_not_allowed():
    assert "29.99" not in DECLARED["sqlglot"]


def test_no_two_classes_share_a_name():
    packages = (Path(__file__).parents[1] / name for name in ("data_contracts", "flows", "pipeline", "recause"))
    source = "".join(path.read_text(encoding="utf-8") for package in packages for path in package.rglob("*.py"))
    counts = Counter(re.findall(r"(?m)^class (\w+)", source))
    assert len(counts) > 100
    assert [name for name, count in counts.items() if count > 1] == []
