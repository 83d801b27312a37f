"""What the user asked for. pip reads it too; this takes only the names and the index options."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import Distribution
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from archfit.adopting.records import installed_from
from archfit.support.files import read_text

_INDEX_OPTIONS = ("-i", "--index-url", "--extra-index-url", "-f", "--find-links", "--trusted-host")
_OPTION = re.compile(r"(--[\w-]+|-\w)[=\s]*(.*)")
_HASH = re.compile(r"\s+--hash[=\s]+\S+")
_URL = re.compile(r"[\w+]+://")
_WHEEL = re.compile(
    r"(?![\w.-]+(\[.*\])?\s*@)"  # NAME @ URL has its name already
    r"(?P<place>(.*/)?(?P<name>[\w.]+)-[^/]+?\.whl([?#][^\s;]*)?)(?P<extras>\[.*\])?"
    r"\s*(?P<marker>;.*)?"
)


def _with_name_of_wheel(text: str) -> str:
    """A wheel's path or URL as NAME @ URL."""
    if not (wheel := _WHEEL.fullmatch(text)):
        return text
    place = wheel["place"]
    url = place if _URL.match(place) else Path(place).absolute().as_uri()
    return f"{wheel['name']}{wheel['extras'] or ''} @ {url} {wheel['marker'] or ''}".strip()


@dataclass(frozen=True)
class Named:
    requirement: Requirement
    text: str  # for pip
    options: str  # those after it in a requirements file, such as --config-settings

    @property
    def name(self) -> str:
        return canonicalize_name(self.requirement.name)

    @property
    def line(self) -> str:
        return f"{self.text} {self.options}"


@dataclass(frozen=True)
class Request:
    requirements: Sequence[str] = ()
    files: Sequence[Path] = ()
    index_options: Sequence[str] = ()  # for every call of pip
    pip_options: Sequence[str] = ()  # for the call that does what was asked
    as_is: Sequence[str] = ()  # packages to leave to their own backend

    @property
    def arguments(self) -> list[str]:
        files = (f"--requirement={file}" for file in self.files)
        return [*self.pip_options, *files, "--", *self.requirements]

    def named(self, installed: Mapping[str, Distribution]) -> list[Named]:
        """Those that apply and whose name is known. A URL has that of what it installed before."""
        found = []
        for line in (*self.requirements, *(line for line, _ in self._lines())):
            text, *options = re.split(r"\s+(?=--|-C)", _HASH.sub("", line), maxsplit=1)
            text = _with_name_of_wheel(text)
            name = installed_from(text, installed) if _URL.match(text) else None
            with contextlib.suppress(InvalidRequirement):
                requirement = Requirement(f"{name} @ {text}" if name else text)
                if requirement.marker is None or requirement.marker.evaluate():
                    found.append(Named(requirement, text, "".join(options)))
        return found

    def refuses_wheel_of(self, name: str) -> bool:
        prefix = "--no-binary="
        lists = (o.removeprefix(prefix) for o in self.index_options if o.startswith(prefix))
        return not {name, ":all:"}.isdisjoint(map(canonicalize_name, ",".join(lists).split(",")))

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
