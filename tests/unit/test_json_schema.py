"""The schema for editors accepts and refuses what archfit does."""

import json

import jsonschema
import pytest

from archfit.config.json_schema import pyproject_schema
from archfit.support.files import read_toml
from support.shell import REPOSITORY

PROJECTS = [REPOSITORY / "pyproject.toml", *REPOSITORY.glob("examples/*/pyproject.toml")]


def test_the_shipped_file_is_up_to_date():
    """Write it again with: archfit schema > docs/pyproject.schema.json"""
    shipped = json.loads((REPOSITORY / "docs" / "pyproject.schema.json").read_text())
    jsonschema.Draft7Validator.check_schema(shipped)
    assert shipped == pyproject_schema()


@pytest.mark.parametrize("path", PROJECTS, ids=lambda path: path.parent.name)
def test_real_projects_are_valid(path):
    document = read_toml(path)
    tunables = document["tool"]["archfit"].get("tunables", {})
    jsonschema.validate(document, pyproject_schema())
    tunables.update({k: read_toml(path.parent / v) for k, v in tunables.items() if type(v) is str})
    jsonschema.validate(document, pyproject_schema())


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("min-arch", "min_arch"),
        ('archs = ["9.0a"]', 'archs = "9.0a"'),
        ('archs = ["9.0a"]', 'arch = ["9.0a"]'),
        ('name = "demo._C"', ""),
        ("sources =", 'dlink = "yes"\nsources ='),
        ("sources =", "define-macros = { A = [1] }\nsources ="),
    ],
)
def test_mistakes_are_invalid(project, edit, old, new):
    jsonschema.validate(read_toml(project / "pyproject.toml"), pyproject_schema())
    edit(old, new)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(read_toml(project / "pyproject.toml"), pyproject_schema())
