"""Builds the pruner with run-time checks, and runs it on preprocessed texts."""

import functools
import subprocess
import tempfile
from pathlib import Path

from archfit.compiling import lean
from support.shell import run

SOURCE = Path(lean.__file__).with_name("pruner") / "main.cpp"


class RefusedError(Exception):
    pass


@functools.cache
def _program():
    folder = tempfile.TemporaryDirectory()  # functools.cache keeps it alive until the process ends
    checks = ["-fsanitize=undefined", "-fsanitize-undefined-trap-on-error", "-D_GLIBCXX_ASSERTIONS"]
    run("g++", "-std=c++17", "-Wall", "-Werror", *checks, SOURCE, "-o", f"{folder.name}/pruner")
    return f"{folder.name}/pruner", folder


def prune(texts, *options):
    """Returns the pruned texts. Headers in `torch/` count as torch's, and `std/` as a library."""
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{n}.ii") for n in range(len(texts))]
        for file, text in zip(files, texts, strict=True):
            file.write_text(text)
        command = [_program()[0], "--torch=torch/", "--library=std/", *options, *files]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
        if done.returncode == 1:
            raise RefusedError(done.stderr)
        done.check_returncode()
        return [file.read_text() for file in files]
