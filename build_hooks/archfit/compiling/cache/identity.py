"""Builds the part of a cache key that identifies a command's programs and arguments.

The compiler's driver reports each program that it would run, with its arguments. Versions and file
names are not enough, since a wrapper, a variable or a response file can change what runs. So the
key hashes the content of the programs, their shared libraries and the files that arguments name.
"""

import os
import re
import shlex
import shutil
from collections.abc import Iterable, Mapping, Sequence

from archfit.compiling.cache.context import CannotKeyError, Context
from archfit.compiling.cache.file_digests import Watch, stamp_of
from archfit.config.flags import possible_files
from archfit.support.files import digest_of
from archfit.support.processes import ProcessResult

# Increase this when keys or entries change their meaning: other releases share the cache.
_KEY_LAYOUT = 2
_TEMPORARY_NAME = r"/(cc\w{6}|\w+-[0-9a-f]{6})(\.\w+)?$"  # gcc's, clang's
# With these flags a compiler reads files that it does not report, or writes extra outputs.
_UNKEYABLE = re.compile(
    r"-f(profile-(\w+-)?(use|generate|arcs)|auto-profile|branch-probabilities|modules)"
    r"|-f(test-coverage|dump-|opt-info.*=|stack-usage|time-trace)"
    r"|-gsplit-dwarf|--?save-temps|-Map\b|--?(src|source)-in-ptx|--?fdevice-time-trace"
)


class Identity:
    """Collects everything that determines a step's output, except its preprocessed input."""

    def __init__(self, context: Context) -> None:
        self._context = context
        # The arguments of every program, including those from wrappers and response files.
        self.words: list[str] = []
        self._files: dict[str, str | None] = {}
        self._programs: dict[str, str | None] = {}
        self._watches: list[Watch] = []

    @property
    def key(self) -> str:
        # Programs' paths are left out of the key, because pip installs nvcc in a new place each
        # time.
        programs = sorted(map(str, self._programs.values()))
        return digest_of(_KEY_LAYOUT, self.words, self._files, programs)

    def require_unchanged(self) -> None:
        """Raises if a hashed file has changed since. Call it after the step has run."""
        if any(watch.was_written() for watch in self._watches):
            raise CannotKeyError("a tool, or a file named in its flags, changed while it ran")

    def _hash(self, names: Iterable[str], into: dict[str, str | None]) -> None:
        new = [name for name in dict.fromkeys(names) if name not in into]
        self._watches.append(Watch(map(self._context.view.path, new)))
        digests = {name: self._context.digest(name) for name in new}
        into |= digests
        self._context.observed.add(digests)

    def add_words(self, words: Sequence[str], ignoring: Iterable[str] = ()) -> None:
        """Adds arguments, and the content of the files that they name, except for `ignoring`."""
        if flag := next(filter(_UNKEYABLE.match, words), None):
            raise CannotKeyError(f"{flag} makes it read or write files that the cache cannot see")
        self.words += words
        names = possible_files(words) - {*ignoring, *self._files}
        path = self._context.view.path
        files = sorted(name for name in names if os.path.isfile(path(name)))
        self._hash(files, self._files)
        for name in files:
            if any(f"@{name}" in word for word in words):  # a response file holds more arguments
                with open(path(name), errors="surrogateescape") as file:
                    self.add_words(file.read().split(), ignoring)

    def add_program(self, name: str, variables: Mapping[str, str] | None = None) -> None:
        """Adds the content of a program and of its shared libraries."""
        context = self._context
        search = {**context.environ, **(variables or {})}.get("PATH", os.defpath)
        folders = os.pathsep.join(map(context.view.path, search.split(os.pathsep)))
        path = shutil.which(context.view.path(name) if "/" in name else name, path=folders)
        if path is None or context.digests.of(path) is None:
            raise CannotKeyError(f"the program {name} cannot be read")
        names = [
            path.removeprefix(context.view.path("")),
            *shared_libraries(context, path, variables),
        ]
        self._hash(names, self._programs)
        context.observed.programs.update(names)

    def add_driver(self, tool: Sequence[str], arguments: Sequence[str]) -> None:
        """Adds the programs and arguments that gcc or clang would run for these arguments."""
        self.add_program(tool[0])
        self.add_words(tool[1:])
        command = (*tool, *arguments, "-###")
        answer = _query(self._context, (self.key, command), command)
        lines = [line for line in answer.stderr.splitlines() if re.match(r' [\w"/.]', line)]
        if answer.failure or not lines:
            raise CannotKeyError(f"{tool[0]} -### does not say what it would run")
        temporary = re.compile(re.escape(self._context.environ["TMPDIR"]) + _TEMPORARY_NAME)
        for program, *words in map(split_command, lines):
            self.add_program(program)
            self.add_words([temporary.sub("", word) for word in words if word != "|"])


def split_command(line: str) -> list[str]:
    try:
        return shlex.split(line)
    except ValueError as error:
        raise CannotKeyError(f"cannot read the command {line!r:.80}") from error


def _query(
    context: Context,
    query_key: object,
    command: Sequence[str],
    variables: Mapping[str, str] | None = None,
) -> ProcessResult:
    """Runs a command, or returns the result memoized under the key `query_key`."""
    if query_key not in context.query_results:
        context.query_results[query_key] = context.run(command, variables)
    return context.query_results[query_key]


def shared_libraries(
    context: Context, path: str, variables: Mapping[str, str] | None = None
) -> list[str]:
    """Returns the shared libraries that ldd lists for a program or library; a script has none."""
    query_key = stamp_of(path), (variables or {}).get("LD_LIBRARY_PATH")
    answer = _query(context, query_key, ["ldd", path], variables)
    return re.findall(r" => (.+) \(0x", answer.stdout)
