"""What the user asked for. pip reads it too; this takes only the names and the index options."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from archfit.support.files import read_text

_INDEX_OPTIONS = ("-i", "--index-url", "--extra-index-url", "-f", "--find-links", "--trusted-host")
_OPTION = re.compile(r"(--[\w-]+|-\w)[=\s]*(.*)")


@dataclass(frozen=True)
class Request:
    requirements: Sequence[str] = ()
    files: Sequence[Path] = ()
    index_options: Sequence[str] = ()  # for every call of pip
    pip_options: Sequence[str] = ()  # for the call that does what was asked

    @property
    def arguments(self) -> list[str]:
        files = (f"--requirement={file}" for file in self.files)
        return [*self.pip_options, *files, "--", *self.requirements]

    def named(self) -> list[Requirement]:
        """Those with a name, which a bare path or URL lacks."""
        found = []
        for line in (*self.requirements, *(line for line, _ in self._lines())):
            with contextlib.suppress(InvalidRequirement):
                found.append(Requirement(line.partition(" --")[0]))
        return found

    def all_index_options(self) -> list[str]:
        """With those of the files, so that build requirements come from the same places."""
        options = list(self.index_options)
        for line, folder in self._lines():
            if line == "--no-index":
                options.append(line)
            elif (match := _OPTION.fullmatch(line)) and match[1] in _INDEX_OPTIONS:
                value = match[2].strip("\"'")
                options += [match[1], str(folder / value) if (folder / value).exists() else value]
        return options

    def _lines(self) -> Iterator[tuple[str, Path]]:
        """Each with its file's folder. What is no regular file is left to pip alone."""
        waiting, seen = list(self.files), set()
        while waiting:
            file = waiting.pop(0).resolve()
            if file in seen or not file.is_file():
                continue
            seen.add(file)
            for line in read_text(file, "latin-1").replace("\\\n", "").splitlines():
                line = re.sub(r"(^|\s)#.*", "", line).strip()
                if (match := _OPTION.fullmatch(line)) and match[1] in ("-r", "--requirement"):
                    waiting.append(file.parent / match[2])
                yield line, file.parent
