"""Records the files that a stored build was made from, and checks that this node has the same.

The compilers and the linker report what they read, but only the linker reports where it found
nothing, so a new header that shadows an old one would go unnoticed. A node that has the compilers
therefore preprocesses each source again. For a node without them, the record lists every file that
an include could resolve to, and any change in that list rejects the build.
"""

import contextlib
import functools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

from archfit.compiling.cache.cached_link import identify_link
from archfit.compiling.cache.context import CannotKeyError
from archfit.compiling.cache.identity import Identity
from archfit.compiling.repairs.tracker import with_repairs
from archfit.compiling.runner import Runner
from archfit.compiling.step import Step
from archfit.compiling.view import BUILD, OUTSIDE, RENDERED
from archfit.planning.units import units_of
from archfit.store import includes
from archfit.store.recipe import SITE, portable_name
from archfit.store.stand_ins import is_stand_in
from archfit.support.files import digest_of

_SYSTEM = ("/usr/", "/lib/", "/lib64/", "/etc/", f"{OUTSIDE}/python/")
_FORCES_A_HEADER = re.compile(r"-(include|imacros)")
_TOOLKIT = f"{OUTSIDE}/toolkit/"


@functools.cache
def _hash_of(name: str) -> str:
    return digest_of(name)[:16]


def _hashes_of(names: Iterable[str]) -> list[str]:
    """Returns the hashes of the names and of their parent folders.

    Only hashes are stored, because any string in a directive counts as a name and may be a secret.
    """
    paths = set(map(PurePath, names))
    return sorted({_hash_of(str(prefix)) for path in paths for prefix in (path, *path.parents)})


class Inputs:
    """Describes the inputs of this node's build, or compares this node with a stored build's."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._plan = runner, runner.plan
        self._has_compiler = not is_stand_in(self._plan, self._plan.compiler.executable)
        toolkit = self._plan.toolkit
        self._has_toolkit = not (toolkit and is_stand_in(self._plan, toolkit.root))
        self._flags = repr((self._plan.project.config.extensions, self._plan.flags))
        self._preprocessed: dict[str, list[tuple[Step, str | None]]] = {}

    def _path(self, name: str) -> str:
        if name.startswith(SITE) and self._plan.environment.sites:
            return str(self._plan.environment.sites[0]) + name.removeprefix(SITE)
        return self._runner.view.path(name)

    def _names(self, paths: Iterable[str]) -> list[str]:
        return sorted({portable_name(self._plan, p) for p in paths if not p.startswith(BUILD)})

    @functools.cached_property
    def compilers(self) -> list[str]:
        """Hashes of the programs that the host compilers and the linker would run.

        The compiler drivers are asked, since PATH or a wrapper can change those programs.
        """
        plan, keys = self._plan, []
        with self._runner.context() as context:
            try:
                for compiler in (plan.compiler, plan.cuda_host_compiler):
                    identity = Identity(context)
                    identity.add_driver(compiler.command, ["-x", "c++", "-c", os.devnull])
                    keys.append(identity.key)
                link = Step("", "link", plan.compiler.command, ("-shared",), (), os.devnull)
                keys.append(identify_link(context, link).key)
            except CannotKeyError as reason:
                context.observed.doubts.append(str(reason))
        return keys

    def _header_names(self, headers: list[str], searched: list[str]) -> tuple[list[str], str]:
        """Returns every header name that was included or could have been.

        The second value is the first file that gives `__has_include` a computed name, or "". The
        files of the system, the toolkit and torch are not checked for that.
        """
        # gcc drops a search folder's leading "./" from the paths that it reports.
        starts = {re.sub(r"^(\./+)+", "", os.path.join(folder, "")) for folder in searched}
        names = {h.removeprefix(start) for start in starts for h in headers if h.startswith(start)}
        names = {name for name in names if not name.startswith(("/", OUTSIDE))}
        names.update(includes.header_names_in(re.sub(r"[\s'](-I|-D\w+)", " ", self._flags)))
        rendered = (f"{RENDERED}/{file.name}" for file in self._runner.rendered.iterdir())
        texts = {n: includes.directives_in(Path(self._path(n))) for n in (*headers, *rendered)}
        names.update(*map(includes.possible_names_in, texts.values()))
        has_include = includes.has_include_pattern(texts.values())
        own_files = (
            name
            for name in texts
            if name.startswith((SITE, RENDERED)) or not name.startswith((OUTSIDE, *_SYSTEM))
        )
        computing = (
            name for name in own_files if includes.computes_a_name(texts[name], has_include)
        )
        return sorted(names), next(computing, "")

    def _candidates(self, folders: Iterable[str], hashes: Iterable[str]) -> set[str]:
        """Returns the files that the hashed header names resolve to from any of these folders."""
        wanted, found = set(hashes), set()
        pending = [("/", "/"), *((folder, "") for folder in folders)]
        for folder, prefix in pending:
            with contextlib.suppress(OSError):
                for part in ("..", *os.listdir(self._path(folder))):
                    if _hash_of(prefix + part) in wanted:
                        name = os.path.join(folder, part)
                        pending.append((name, f"{prefix}{part}/"))
                        found.add(name)
        return {name for name in found if os.path.isfile(self._path(name))}

    def _duplicate_headers(
        self, candidates: list[str], headers: list[str]
    ) -> dict[str, str | None]:
        """Returns the hash of each non-empty header, and of each candidate with the same content.

        Of two equal headers with `#pragma once`, gcc reads one and does not report the other.
        """
        sizes = {name: os.path.getsize(self._path(name)) for name in {*candidates, *headers}}
        # Only files of a header's size are hashed, so that no large data file is read.
        header_sizes = {sizes[name] for name in headers} - {0}
        same_size = (name for name in sorted(sizes) if sizes[name] in header_sizes)
        digests = {name: self._runner.digests.of(self._path(name)) for name in same_size}
        contents = {digests.get(name) for name in headers}
        return {name: digest for name, digest in digests.items() if digest in contents}

    def describe(self) -> dict[str, Any]:
        """Returns the inputs of the build that has just run, to be stored with it."""
        observed, plan = self._runner.observed, self._plan
        compilers = self.compilers
        headers, searched = self._names(observed.headers), self._names(observed.search_folders)
        # gcc looks for the file of -include or -imacros in the working directory first.
        here = ["."] if _FORCES_A_HEADER.search(self._flags) else []
        folders = sorted({*here, *searched, *map(os.path.dirname, headers)})
        names, computing = self._header_names(headers, searched)
        hashes = _hashes_of(names)
        candidates = sorted(self._candidates(folders, hashes))
        files = {portable_name(plan, name): observed.files[name] for name in sorted(observed.files)}
        prefix = Path(plan.compiler.executable).resolve().parent.parent
        is_installation = any((prefix / "lib" / name).is_dir() for name in ("gcc", "clang"))
        return {
            "compilers": compilers,
            "system": [*_SYSTEM, *([f"{prefix}/"] if is_installation else [])],
            "programs": self._names(observed.programs),
            "files": self._duplicate_headers(candidates, headers) | files,
            "folders": folders,
            "names": hashes,
            "computing": computing,
            "texts": dict(sorted(observed.texts.items())),  # the steps finish in any order
            "candidates": candidates,
        }

    def _changes(self, stored: Mapping[str, Any]) -> Iterator[tuple[str, bool, bool]]:
        """Yields each file that differs, whether the build had it, and whether this node has it."""
        for name, there in stored["files"].items():
            if (here := self._runner.digests.of(self._path(name))) != there:
                yield name, bool(there), bool(here)
        before = set(stored["candidates"])
        for name in sorted(before ^ self._candidates(stored["folders"], stored["names"])):
            yield name, name in before, name not in before

    def _is_irrelevant(self, name: str, is_here: bool, stored: Mapping[str, Any]) -> bool:
        """Returns whether a difference in this file does not matter on this node.

        A node that does not compile needs neither the system's headers nor its programs, and the
        load check tests its shared libraries.
        """
        if name.startswith(_TOOLKIT):
            return not self._has_toolkit
        is_system_file = name.startswith(tuple(stored["system"]))
        is_needless = is_system_file and (not is_here or ".so" in os.path.basename(name))
        return not self._has_compiler and (is_needless or name in stored["programs"])

    def _preprocessed_sources(
        self, repairs: Mapping[str, list[str]]
    ) -> list[tuple[Step, str | None]]:
        """Returns each compile step with the hash of its preprocessed source on this node."""
        runner, units = self._runner, units_of(self._plan)
        if (key := repr(repairs)) not in self._preprocessed:
            runner.render(self._plan, units)
            plain = (runner.step_for(unit) for unit in units if unit.is_compiled)
            steps = [with_repairs(step, repairs.get(step.output, ())) for step in plain]
            runner.observe(steps)
            self._preprocessed[key] = [(s, runner.observed.texts.get(s.output)) for s in steps]
        return self._preprocessed[key]

    def difference(self, stored: Mapping[str, Any]) -> str | None:
        """Returns the first difference from a stored build, worded to follow "a stored build"."""
        if self._has_compiler and stored["compilers"] != self.compilers:
            return "was built with another compiler or linker"
        for name, was_there, is_here in self._changes(stored):
            if not self._is_irrelevant(name, is_here, stored):
                shown = self._runner.view.reveal(self._path(name) if SITE in name else name)
                if not is_here:
                    return f"was built with {shown}, which is absent here"
                return f"was built {'from another' if was_there else 'without'} {shown}"
        # A tuned build's sources cannot be compared: this plan does not know the winners yet.
        if self._has_compiler and self._has_toolkit and self._plan.settings.tune == "off":
            sources = self._preprocessed_sources(stored["repairs"])
            changed = (s for s, text in sources if text != stored["texts"].get(s.output))
            return next((f"preprocessed {s.label} differently" for s in changed), None)
        if computing := stored["computing"]:
            return f"cannot be checked here: {computing} gives __has_include a computed name"
        return None
