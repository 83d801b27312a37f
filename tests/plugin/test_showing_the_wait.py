"""What an install shows on a terminal, and in a log."""

import contextlib
import os
import pty
import re
import subprocess
import sys

import pytest

from support.builds import script
from support.packages import Node, pure_wheel, quick_package, valued_package
from support.shell import PLUGIN


def screen_of(written):
    """The lines that a terminal is left with. It knows the few codes that the display uses."""
    lines, row = [""], 0
    for piece in re.findall(r"\x1b\[[\d;?]*\w|\n|[^\x1b\r\n]+", written):
        if piece == "\n":
            row += 1
            lines += [""] * (row == len(lines))
        elif piece == "\x1b[1A":
            row -= 1
        elif piece == "\x1b[2K":
            lines[row] = ""
        elif not piece.startswith("\x1b"):
            lines[row] += piece
    return "\n".join(lines).strip()


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path / "node", tmp_path / "index")


def test_a_terminal_shows_what_is_running_and_keeps_only_the_messages(node, tmp_path):
    """The compiler waits until the display has named its source."""
    # No other test has this value, so the cache does not have the object.
    package = valued_package(tmp_path / "pkg", keys="define_macros=[('VALUE', 2627)]")
    wait = f'until [ -e {tmp_path}/seen ]; do sleep 0.05; done; exec "$@"'
    arguments = ("--launcher", script(tmp_path / "wait", wait))
    arguments += ("--python", node.python, package, quick_package(tmp_path / "other"))
    environ = {**os.environ, **node.variables, "PYTHONPATH": str(PLUGIN), "TERM": "xterm"}
    ours, theirs = pty.openpty()
    command = ["timeout", "120", sys.executable, "-m", "archfit", "install", *arguments]
    with subprocess.Popen(command, env=environ, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        written, during = b"", ""
        with open(ours, "rb", 0) as terminal, contextlib.suppress(OSError):  # how a terminal ends
            while piece := terminal.read(1 << 16):
                written += piece
                if not during and re.search(rb"\d:\d\d  m\.cpp", written):
                    during = screen_of(written.decode(errors="replace"))
                    (tmp_path / "seen").touch()
    assert process.returncode == 0, written
    assert re.search(
        r"building pkg\n(.*\n)?\d:\d\d +compiling\n.* 0/1 compiled *\n.* m.cpp", during
    )
    after = screen_of(written.decode())
    assert "Successfully installed" in after and "archfit: built pkg._C in" in after
    assert "compiled" not in after and "building pkg" not in after
    assert re.search(r"its time: .*s compiling.*\narchfit: longest: [\d.]+ s m.cpp\n", after)
    assert re.search(r"s in all: .*s running build scripts", after.splitlines()[-1])


def test_installed_dependencies_share_one_line(node, tmp_path):
    pure_wheel(tmp_path / "index", "top", requires=["jinja2", "packaging"])
    printed = node.archfit("install", "top", "packaging")
    assert re.findall(r"Requirement already satisfied: (\w+)", printed) == ["packaging"]
    assert "Requirements already satisfied: 2 (" in printed and "\x1b" not in printed
    assert "Requirement already satisfied: jinja2" in node.archfit("install", "top", "-v")
