"""Writes stubs of a stored build's compiler and toolkit, for a node that lacks them.

Setup scripts and probes ask these tools for their versions. A stand-in prints what the real tool
printed, and fails on any other command.
"""

import os
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from archfit.planning.plan import Plan
from archfit.probes.compiler import COMPILER_VARIABLES, GLIBC_QUESTION, Compiler, split_words
from archfit.support.files import write_atomically
from archfit.support.processes import run
from archfit.support.versions import major_minor

# This variable names the stand-ins' folder. If it is set, the build must come from the store.
STAND_INS = "_ARCHFIT_STAND_INS"
_COMPILER_QUERIES = ("--version", "-v", "-dumpfullversion -dumpversion", "-dumpversion")
_NVCC_QUERIES = ("--version", "-V", "--list-gpu-code", "--list-gpu-arch", "-code-ls", "-arch-ls")
_ASKED_FOR_MORE = "asked-for-more"


def is_stand_in(plan: Plan, path: str | Path) -> bool:
    return STAND_INS in plan.environ and Path(path).is_relative_to(plan.environ[STAND_INS])


def describe_toolchain(plan: Plan) -> dict[str, Any]:
    """Records what the compiler and nvcc print about themselves, and the toolkit's layout."""

    def answers(tool: str | Path, questions: Iterable[str]) -> dict[str, list[str]]:
        done = {q: run([tool, *q.split()], {**plan.environ, "LC_ALL": "C"}) for q in questions}
        return {q: [d.stdout, d.stderr] for q, d in done.items() if not d.failure}

    toolchain: dict[str, Any] = {"compiler": answers(plan.compiler.executable, _COMPILER_QUERIES)}
    if toolkit := plan.toolkit:
        folders = {name: (toolkit.root / name).resolve() for name in ("include", "lib", "lib64")}
        toolchain["nvcc"] = answers(toolkit.nvcc, _NVCC_QUERIES)
        toolchain["folders"] = {
            name: str(real.relative_to(toolkit.root)) if real.is_relative_to(toolkit.root) else name
            for name, real in folders.items()
            if real.is_dir()
        }
    return toolchain


def _write_tool(path: Path, answers: Mapping[str, list[str]], folder: Path) -> None:
    cases = (
        f"{shlex.quote(' ' + question)}) printf %s {shlex.quote(out)}; "
        f"printf %s {shlex.quote(errors)} >&2 ;;\n"
        for question, (out, errors) in answers.items()
    )
    # Each case matches only the last arguments, since the flags of CXX="g++ -m64" come first.
    script = (
        f'#!/bin/sh\ncase " $*" in\n{"".join(f"*{case}" for case in cases)}'
        f"*) echo {path.name} > {shlex.quote(str(folder / _ASKED_FOR_MORE))}; exit 1 ;;\nesac\n"
    )
    write_atomically(path, os.fsencode(script), 0o755)


def place_compiler(
    toolchain: Mapping[str, Any], folder: Path, environ: Mapping[str, str]
) -> dict[str, str]:
    """Writes the stand-in compilers, and returns the environment variables that select them."""
    answers = {**toolchain["compiler"], " ".join(GLIBC_QUESTION): ["", ""]}
    for name in ("g++", "c++", "gcc", "cc"):
        _write_tool(folder / "bin" / name, answers, folder)
    variables = {"PATH": os.pathsep.join([str(folder / "bin"), environ.get("PATH", os.defpath)])}
    for name in filter(environ.get, COMPILER_VARIABLES):
        flags = Compiler(split_words(environ[name], name), "").flags
        variables[name] = shlex.join([str(folder / "bin" / "g++"), *flags])
    return variables


def place_toolkit(toolchain: Mapping[str, Any], version: str, folder: Path) -> Path:
    """Writes a stand-in toolkit with the real one's folder layout, and returns its root."""
    root, (major, minor) = folder / "toolkit", major_minor(version)
    answers = {**toolchain["nvcc"], f"--dryrun -E -x cu {os.devnull}": ["", ""]}
    _write_tool(root / "bin" / "nvcc", answers, folder)
    for real in toolchain["folders"].values():
        (root / real).mkdir(parents=True, exist_ok=True)
    for name, real in toolchain["folders"].items():
        if name != real:
            (root / name).symlink_to(real)
    for header, macro in (("cuda_runtime_api.h", "CUDART_VERSION"), ("cuda.h", "CUDA_VERSION")):
        text = f"#define {macro} {major * 1000 + minor * 10}\n"
        write_atomically(root / "include" / header, text.encode())
    return root


def misused_stand_in(environ: Mapping[str, str]) -> str | None:
    """Returns the name of a stand-in that got a command which it cannot answer, if any did.

    The build then needs the real tool, so its result must be discarded even if it succeeded.
    """
    note = Path(environ.get(STAND_INS, os.devnull), _ASKED_FOR_MORE)
    return note.read_text().strip() if note.is_file() else None
