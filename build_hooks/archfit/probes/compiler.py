"""The host compiler, and the variables that change what compilers make."""

import shlex
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from archfit.support.errors import ArchfitError
from archfit.support.processes import run


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    version: str  # "gcc 12.2.0"

    @property
    def executable(self) -> str:
        """Without a launcher before it or flags after it, as nvcc wants it."""
        return self.command[_first_flag(self.command) - 1]

    @property
    def kind(self) -> str:
        return self.version.partition(" ")[0]


def _first_flag(words: Sequence[str]) -> int:
    return next((i for i, word in enumerate(words) if word.startswith(("-", "@"))), len(words))


@dataclass(frozen=True)
class AmbientFlags:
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


def probe_flags(environ: Mapping[str, str]) -> AmbientFlags:
    def words(*variables: str) -> tuple[str, ...]:
        return tuple(word for v in variables for word in split_words(environ.get(v, ""), v))

    return AmbientFlags(
        words("CPPFLAGS", "CFLAGS"),
        words("CPPFLAGS", "CXXFLAGS"),
        words("NVCC_PREPEND_FLAGS"),
        words("NVCC_APPEND_FLAGS"),
        words("LDFLAGS"),
    )


def probe_compiler(environ: Mapping[str, str], variable: str = "CXX") -> Compiler:
    def which(name: str) -> str | None:
        return shutil.which(name, path=environ.get("PATH"))

    named = environ.get(variable, "").strip()
    if named:
        words = (named,) if which(named) else split_words(named, variable)
    else:
        words = tuple(filter(which, ("g++", "c++", "clang++")))[:1]
    if not words:
        raise ArchfitError(
            "no C++ compiler was found on PATH", "install g++ (apt install g++), or set CXX"
        )
    programs = _first_flag(words)
    command = (*(which(word) or word for word in words[:programs]), *words[programs:])
    banner = run([*command, "--version"], {**environ, "LC_ALL": "C"})
    if banner.failure or not banner.stdout:
        raise ArchfitError(
            f"the C++ compiler {shlex.join(words)!r} {banner.failure or 'gives no version'}",
            f"set {variable} to a working g++ or clang++",
        )
    first_line = banner.stdout.splitlines()[0]
    kind = "clang" if "clang" in first_line else "gcc"
    number = run([*command, "-dumpfullversion", "-dumpversion"], environ).stdout.strip()
    return Compiler(command, f"{kind} {number}")
