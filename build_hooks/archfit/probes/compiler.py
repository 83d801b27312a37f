"""Finds the host compilers, and reads the environment variables that change their output."""

import os
import re
import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from archfit.config.flags import split_host_compiler
from archfit.config.project import Project, uses_cuda
from archfit.support.errors import ArchfitError
from archfit.support.processes import run

LAST_NVCC_FLAGS = "NVCC_APPEND_FLAGS"
NVCC_VARIABLES = ("NVCC_PREPEND_FLAGS", LAST_NVCC_FLAGS)
COMPILER_VARIABLES = ("CXX", "CC", "CUDAHOSTCXX", "NVCC_CCBIN")
FLAG_VARIABLES = (
    *("CPPFLAGS", "CFLAGS", "CXXFLAGS", "LDFLAGS", *NVCC_VARIABLES),
    *("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "LD_RUN_PATH"),
)
GLIBC_QUESTION = ("-x", "c++", "-E", "-dM", "-include", "features.h", os.devnull)


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    version: str  # "gcc 12.2.0"
    origin: str = field(default="PATH", compare=False)  # the variable or key that chose it

    @property
    def executable(self) -> str:
        """The compiler's program without a launcher before it or flags after it, for -ccbin."""
        return self.command[_first_flag(self.command) - 1]

    @property
    def flags(self) -> tuple[str, ...]:
        return self.command[_first_flag(self.command) :]

    @property
    def kind(self) -> str:
        return self.version.partition(" ")[0]

    @property
    def major(self) -> int | None:
        number = re.search(r" (\d+)", self.version)
        return int(number[1]) if number else None

    def __str__(self) -> str:
        return f"{self.version} ({self.executable}, from {self.origin})"


def _first_flag(words: Sequence[str]) -> int:
    return next((i for i, word in enumerate(words) if word.startswith(("-", "@"))), len(words))


@dataclass(frozen=True)
class EnvironmentFlags:
    """The flags from environment variables such as CXXFLAGS and NVCC_APPEND_FLAGS."""

    c: tuple[str, ...] = ()
    cxx: tuple[str, ...] = ()
    nvcc_first: tuple[str, ...] = ()
    nvcc_last: tuple[str, ...] = ()
    link: tuple[str, ...] = ()


def split_words(text: str, where: str) -> tuple[str, ...]:
    try:
        return tuple(shlex.split(text))
    except ValueError as error:
        raise ArchfitError(f"{where} is {text!r}: {error}", "balance its quotes") from error


def _words_of(environ: Mapping[str, str], *variables: str) -> tuple[str, ...]:
    return tuple(word for v in variables for word in split_words(environ.get(v, ""), v))


def probe_flags(environ: Mapping[str, str]) -> EnvironmentFlags:
    """Returns the environment's flags, without nvcc's -ccbin, which `named_for_nvcc` reads."""
    return EnvironmentFlags(
        _words_of(environ, "CPPFLAGS", "CFLAGS"),
        _words_of(environ, "CPPFLAGS", "CXXFLAGS"),
        split_host_compiler(_words_of(environ, "NVCC_PREPEND_FLAGS"))[1],
        split_host_compiler(_words_of(environ, LAST_NVCC_FLAGS))[1],
        _words_of(environ, "LDFLAGS"),
    )


def _names_for_nvcc(environ: Mapping[str, str], project: Project) -> Iterator[tuple[str, str]]:
    """Yields each place that can name nvcc's host compiler and its value, by precedence."""

    def in_flags(variable: str) -> tuple[str, str]:
        return variable, split_host_compiler(_words_of(environ, variable))[0]

    yield in_flags(LAST_NVCC_FLAGS)
    # If the extensions name different compilers, each -ccbin applies only to its own extension.
    with_cuda = filter(uses_cuda, project.config.extensions)
    if len(named := {split_host_compiler(e.nvcc_flags)[0] for e in with_cuda}) == 1:
        name = named.pop()
        yield "nvcc-flags", str(project.root / name) if "/" in name else name
    yield "CUDAHOSTCXX", environ.get("CUDAHOSTCXX", "")
    yield in_flags("NVCC_PREPEND_FLAGS")
    for variable in ("NVCC_CCBIN", "CXX", "CC"):
        yield variable, environ.get(variable, "")


def named_for_nvcc(environ: Mapping[str, str], project: Project) -> tuple[str, str] | None:
    """Returns the variable or key that names nvcc's host compiler, and its value."""
    return next(((k, v) for k, v in _names_for_nvcc(environ, project) if v.strip()), None)


def probe_compiler(
    environ: Mapping[str, str], origin: str = "CXX", named: str | None = None
) -> Compiler:
    """Returns the compiler given by `named`, else by the variable `origin`, else by PATH."""

    def which(name: str) -> str | None:
        return shutil.which(name, path=environ.get("PATH"))

    named = (named or environ.get(origin, "")).strip()
    if "/" in named and os.path.isdir(named):  # nvcc also takes the compiler's directory
        named = os.path.join(named, "gcc")
    if named:
        words = (named,) if which(named) else split_words(named, origin)
    else:
        words, origin = tuple(filter(which, ("g++", "c++", "clang++")))[:1], "PATH"
    if not words:
        raise ArchfitError(
            "no C++ compiler was found on PATH", "install g++ (apt install g++), or set CXX"
        )
    programs = _first_flag(words)
    command = (*(which(word) or word for word in words[:programs]), *words[programs:])
    banner = run([*command, "--version"], {**environ, "LC_ALL": "C"})
    if banner.failure or not banner.stdout:
        raise ArchfitError(
            f"the C++ compiler {shlex.join(words)!r}, from {origin}, "
            f"{banner.failure or 'gives no version'}",
            f"set {'CXX' if origin == 'PATH' else origin} to a working g++ or clang++",
        )
    first_line = banner.stdout.splitlines()[0]
    kind = "clang" if "clang" in first_line else "gcc"
    number = run([*command, "-dumpfullversion", "-dumpversion"], environ).stdout.strip()
    return Compiler(command, f"{kind} {number}", origin)


def probe_glibc(compiler: Compiler, environ: Mapping[str, str]) -> tuple[int, int] | None:
    """Returns the version of the glibc headers that a compiler reads. conda's has its own."""
    macros = run([*compiler.command, *GLIBC_QUESTION], environ).stdout
    found = dict(re.findall(r"^#define __GLIBC(|_MINOR)__ (\d+)$", macros, re.M))
    return (int(found[""]), int(found["_MINOR"])) if len(found) == 2 else None
