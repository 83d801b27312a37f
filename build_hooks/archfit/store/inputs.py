"""The files that a stored build was made from, and whether this node has the same.

The compilers and the linker report what they read, but only the linker reports where it looked in
vain. So this lists every file that could answer an include, and a new one counts. Before it takes
a whole build, a node that has the compilers also preprocesses each source again.
"""

import contextlib
import functools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from archfit.compiling.cache.cached_link import identify_link
from archfit.compiling.cache.context import CannotKeyError
from archfit.compiling.cache.identity import Identity
from archfit.compiling.cache.observed import Observed
from archfit.compiling.repairs.lessons import with_repairs
from archfit.compiling.runner import Runner
from archfit.compiling.step import Step
from archfit.compiling.view import BUILD, OUTSIDE, RENDERED
from archfit.planning.units import units_of
from archfit.store import includes
from archfit.store.recipe import SITE, portable_name
from archfit.store.stand_ins import is_stand_in

_SYSTEM = ("/usr/", "/lib/", "/lib64/", "/etc/", f"{OUTSIDE}/python/")
_TOOLKIT = f"{OUTSIDE}/toolkit/"


def _names_in(directives: str, askers: str | None) -> tuple[list[str], bool]:
    """Returns those of files, and whether it computes one. `askers` is for the user's files."""
    if askers is None:
        return includes.possible_names_in(directives), False
    names = includes.possible_names_in(includes.without_strings(directives, askers))
    return names, includes.computes_a_name(directives, askers)


class Inputs:
    def __init__(self, runner: Runner) -> None:
        self._runner, self._plan = runner, runner.plan
        self._has_compiler = not is_stand_in(self._plan, self._plan.compiler.executable)
        toolkit = self._plan.toolkit
        self._has_toolkit = not (toolkit and is_stand_in(self._plan, toolkit.root))
        self._preprocessed: dict[str, list[tuple[Step, str | None]]] = {}
        # These are asked about thousands of headers, again for each source that nodes divide.
        self._portable = functools.cache(functools.partial(portable_name, self._plan))
        self._directives = functools.cache(
            lambda name, digest: includes.directives_in(Path(self._path(name)))
        )
        self._names_in = functools.cache(_names_in)
        # What others built is judged by each file as this build first found it.
        self._digest_at_first = functools.cache(lambda name: runner.digests.of(self._path(name)))
        self._was_file_at_first = functools.cache(self._is_file)

    def _path(self, name: str) -> str:
        if name.startswith(SITE) and self._plan.environment.sites:
            return str(self._plan.environment.sites[0]) + name.removeprefix(SITE)
        return self._runner.view.path(name)

    def _is_file(self, name: str) -> bool:
        return os.path.isfile(self._path(name))

    def _names(self, paths: Iterable[str]) -> list[str]:
        return sorted({self._portable(path) for path in paths if not path.startswith(BUILD)})

    @functools.cached_property
    def compilers(self) -> list[str]:
        """What the drivers would run now, since PATH or a wrapper can change that."""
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

    def _header_names(
        self, headers: list[str], searched: list[str], digests: Mapping[str, str | None]
    ) -> tuple[list[str], str]:
        """Returns all that were included or could have been asked for, and a file that asks for
        a name which only a preprocessor can tell.
        """
        names = {h[len(f) :].lstrip("/") for f in searched for h in headers if h.startswith(f)}
        flags = repr((self._plan.project.config.extensions, self._plan.flags))
        names.update(includes.header_names_in(re.sub(r"[\s'](-I|-D\w+)", " ", flags)))
        rendered = (f"{RENDERED}/{file.name}" for file in self._runner.rendered.iterdir())
        texts = {name: self._directives(name, digests.get(name)) for name in headers}
        texts |= {name: includes.directives_in(Path(self._path(name))) for name in rendered}
        askers, computing = includes.askers_in(texts.values()), ""
        for name, text in texts.items():
            is_own = name.startswith((SITE, RENDERED)) or not name.startswith((OUTSIDE, *_SYSTEM))
            found, computes = self._names_in(text, askers if is_own else None)
            names.update(found)
            computing = computing or (name if computes else "")
        return sorted(names), computing

    def _places(self, folders: Iterable[str], names: Iterable[str]) -> set[str]:
        """Where those names may reach a file from those folders."""
        by_first_part = defaultdict(list)
        for name in names:
            by_first_part[name.partition("/")[0]].append(name)
        paths = list(by_first_part[""])  # the absolute ones
        for folder in folders:
            with contextlib.suppress(OSError):
                parts = by_first_part.keys() & {".", "..", *os.listdir(self._path(folder))}
                start = os.path.join(folder, "")
                paths += [start + name for part in parts for name in by_first_part[part]]
        return set(paths)

    def describe(self, observed: Observed) -> dict[str, Any]:
        """For a build, or one of its steps, that has just run."""
        plan, compilers = self._plan, self.compilers
        files = {self._portable(name): observed.files[name] for name in sorted(observed.files)}
        headers, searched = self._names(observed.headers), self._names(observed.search_folders)
        folders = sorted({*searched, *map(os.path.dirname, headers)})
        names, computing = self._header_names(headers, searched, files)
        prefix = Path(plan.compiler.executable).resolve().parent.parent
        is_installation = any((prefix / "lib" / name).is_dir() for name in ("gcc", "clang"))
        return {
            "compilers": compilers,
            "system": [*_SYSTEM, *([f"{prefix}/"] if is_installation else [])],
            "programs": self._names(observed.programs),
            "files": files,
            "folders": folders,
            "names": names,
            "computing": computing,
            "texts": dict(sorted(observed.texts.items())),  # the steps finish in any order
            "candidates": sorted(filter(self._is_file, self._places(folders, names))),
        }

    def _changes(self, stored: Mapping[str, Any]) -> Iterator[tuple[str, bool, bool]]:
        """Each file that differs, whether it was there for the build, and whether it is here."""
        for name, there in stored["files"].items():
            if (here := self._digest_at_first(name)) != there:
                yield name, bool(there), bool(here)
        before, places = set(stored["candidates"]), self._places(stored["folders"], stored["names"])
        for name in sorted(before ^ set(filter(self._was_file_at_first, places))):
            yield name, name in before, name not in before

    def _is_excused(self, name: str, is_here: bool, stored: Mapping[str, Any]) -> bool:
        """A node that does not compile has no use for the system's headers and programs, and the
        load check judges its shared libraries.
        """
        if name.startswith(_TOOLKIT):
            return not self._has_toolkit
        is_of_system = name.startswith(tuple(stored["system"]))
        is_needless = is_of_system and (not is_here or ".so" in os.path.basename(name))
        return not self._has_compiler and (is_needless or name in stored["programs"])

    def _sources(self, repairs: Mapping[str, list[str]]) -> list[tuple[Step, str | None]]:
        """Each with the hash of what the preprocessor makes of it on this node."""
        runner, units = self._runner, units_of(self._plan)
        if (key := repr(repairs)) not in self._preprocessed:
            runner.render(self._plan, units)
            plain = (runner.step_for(unit) for unit in units if unit.is_compiled)
            steps = [with_repairs(step, repairs.get(step.output, ())) for step in plain]
            runner.observe(steps)
            self._preprocessed[key] = [(s, runner.observed.texts.get(s.output)) for s in steps]
        return self._preprocessed[key]

    def are_the_same_files(self, stored: Mapping[str, Any]) -> bool:
        """Whether that is sure with no preprocessor."""
        return not (stored["computing"] or any(self._changes(stored)))

    def difference(self, stored: Mapping[str, Any]) -> str | None:
        """The first one found. It completes "a stored build ..."."""
        if self._has_compiler and stored["compilers"] != self.compilers:
            return "was built with another compiler or linker"
        for name, was_there, is_here in self._changes(stored):
            if not self._is_excused(name, is_here, stored):
                shown = self._runner.view.reveal(self._path(name) if SITE in name else name)
                if not is_here:
                    return f"was built with {shown}, which is absent here"
                return f"was built {'from another' if was_there else 'without'} {shown}"
        # A tuned build has other sources than this plan, which does not know the winners yet.
        if self._has_compiler and self._has_toolkit and self._plan.settings.tune == "off":
            sources = self._sources(stored["repairs"])
            changed = (s for s, text in sources if text != stored["texts"].get(s.output))
            return next((f"had another preprocessed text of {s.label}" for s in changed), None)
        if computing := stored["computing"]:
            return f"cannot be checked here: {computing} gives __has_include a computed name"
        return None
