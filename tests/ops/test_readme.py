"""The README's first screen and its int8 snippets. The `install` fixture runs its first command."""

import os
import re
import shlex

import pytest

from support.readme import snippets
from support.shell import REPOSITORY


def test_the_test_command_is_the_one_that_ci_calls():
    (command,) = shlex.split(snippets("archfit", "sh")[0].splitlines()[1], comments=True)
    assert os.access(REPOSITORY / command, os.X_OK)
    assert f"\n{command} " in (REPOSITORY / ".ci" / "run").read_text()


def test_the_install_prints_lines_like_those_shown(install):
    def shape(line):
        """Returns the line without the values that differ between machines."""
        line = re.sub(r"^(targets|torch|toolkit)  .*", r"\1", line.strip())
        return " ".join(re.sub(r"\S*\d\S*", "N", line).split())

    shown = set(map(shape, snippets("archfit", "text")[0].splitlines()))
    assert shown - set(map(shape, install.printed.splitlines())) == set()


def test_the_int8_snippet(ao, capsys):
    exec(snippets("Use int8", "python")[0], names := {})
    assert ao.conversion_report(names["frozen"]).frozen
    assert ao.conversion_report(names["model"]).converted
    assert all(parameter.grad.any() for parameter in names["model"].parameters())
    assert "error" in capsys.readouterr().out


def test_the_transformers_snippet(ao):
    pytest.importorskip("transformers")
    if pytest.importorskip("huggingface_hub").is_offline_mode():
        pytest.skip("downloads a model")
    exec(snippets("Use int8", "python")[1], names := {})
    assert "model.layers.1.mlp.up_proj" in ao.conversion_report(names["model"]).frozen
