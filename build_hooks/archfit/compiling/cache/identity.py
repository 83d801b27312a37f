"""What a command really runs: every program with its arguments, as its own driver reports them.

Versions and file names prove nothing, since a wrapper, a variable or a response file can change
the rest. So programs, their shared libraries and the files named in arguments count by content.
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
from archfit.support.processes import Finished

# Raise it when keys or entries change their meaning: other releases of archfit share the cache.
_KEY_LAYOUT = 2
_TEMPORARY_NAME = r"/(cc\w{6}|\w+-[0-9a-f]{6})(\.\w+)?$"  # gcc's, clang's
# With these a compiler reads files that nothing lists, or writes more than its output.
_UNKEYABLE = re.compile(
    r"-f(profile-(\w+-)?(use|generate|arcs)|auto-profile|branch-probabilities|modules)"
    r"|-f(test-coverage|dump-|opt-info.*=|stack-usage|time-trace)"
    r"|-gsplit-dwarf|--?save-temps|-Map\b|--?(src|source)-in-ptx|--?fdevice-time-trace"
)


class Identity:
    """Collects everything but the preprocessed input that decides a step's output."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.words: list[str] = []  # of every program, also from wrappers and response files
        self._files: dict[str, str | None] = {}
        self._programs: dict[str, str | None] = {}
        self._watches: list[Watch] = []

    @property
    def key(self) -> str:
        # Where a program lies does not matter, as pip fetches nvcc to a new place each time.
        programs = sorted(map(str, self._programs.values()))
        return digest_of(_KEY_LAYOUT, self.words, self._files, programs)

    def require_unchanged(self) -> None:
        """For after the step has run."""
        if any(watch.was_written() for watch in self._watches):
            raise CannotKeyError("a tool, or a file named in its flags, changed while it ran")

    def _hash(self, names: Iterable[str], into: dict[str, str | None]) -> None:
        new = [name for name in dict.fromkeys(names) if name not in into]
        self._watches.append(Watch(map(self._context.view.path, new)))
        digests = {name: self._context.digest(name) for name in new}
        into |= digests
        self._context.observed.add(digests)

    def add_words(self, words: Sequence[str], ignoring: Iterable[str] = ()) -> None:
        """Arguments, and the content of each file that they name, except those to ignore."""
        if flag := next(filter(_UNKEYABLE.match, words), None):
            raise CannotKeyError(f"{flag} makes it read or write files that the cache cannot see")
        self.words += words
        names = possible_files(words) - {*ignoring, *self._files}
        path = self._context.view.path
        files = sorted(name for name in names if os.path.isfile(path(name)))
        self._hash(files, self._files)
        for name in files:
            if any(f"@{name}" in word for word in words):  # a response file may name more
                with open(path(name), errors="surrogateescape") as file:
                    self.add_words(file.read().split(), ignoring)

    def add_program(self, name: str, variables: Mapping[str, str] | None = None) -> None:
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
        """Asks gcc or clang what it would run for these arguments."""
        self.add_program(tool[0])
        self.add_words(tool[1:])
        command = (*tool, *arguments, "-###")
        answer = _ask(self._context, (self.key, command), command)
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


def _ask(
    context: Context,
    question: object,
    command: Sequence[str],
    variables: Mapping[str, str] | None = None,
) -> Finished:
    if question not in context.answers:
        context.answers[question] = context.run(command, variables)
    return context.answers[question]


def shared_libraries(
    context: Context, path: str, variables: Mapping[str, str] | None = None
) -> list[str]:
    """What the loader would load with this program or library; nothing for a script."""
    question = stamp_of(path), (variables or {}).get("LD_LIBRARY_PATH")
    answer = _ask(context, question, ["ldd", path], variables)
    return re.findall(r" => (.+) \(0x", answer.stdout)
