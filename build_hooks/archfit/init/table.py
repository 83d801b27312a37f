"""Builds the `[tool.archfit]` table from a survey of setup.py."""

import functools
import glob
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any

from archfit.config.project import is_cuda_library
from archfit.config.submodules import submodules_containing
from archfit.config.validation import COMPILED_SUFFIXES
from archfit.gpu.targets import normalize_targets
from archfit.init.conditions import (
    GPUS,
    Condition,
    conditions_for,
    option_names,
    ranges_where,
)
from archfit.init.modules import Entry, Module
from archfit.init.order import ALWAYS, Groups, reordered_flags, take_shared
from archfit.init.runs import Run
from archfit.init.survey import Survey

Table = dict[str, Any]

_DEFAULT_FALLBACK = ["8.0+PTX"]
_MIN_FILES_FOR_GLOB = 4


def _as_keys(condition: Condition) -> Table:
    """Splits a condition into the `when` and `archs` keys."""
    when = {key: value for key, value in condition.items() if key != GPUS}
    return {key: value for key, value in {"when": when, GPUS: condition.get(GPUS)}.items() if value}


def _needs_no_cuda_condition(entry: Entry) -> bool:
    """Returns whether a build without CUDA already leaves this entry out."""
    is_library = entry.key == "libraries" and is_cuda_library(entry.words[0])
    is_kernel = entry.key == "sources" and entry.words[0].endswith(".cu")
    return is_library or is_kernel or entry.key == "nvcc-flags"


def _words(lists: Mapping[str, Sequence[Entry]]) -> Table:
    return {key: [w for entry in lists[key] for w in entry.words] for key in lists if lists[key]}


def _as_groups(groups: Groups) -> list[Table]:
    tables = ((json.loads(condition), _words(lists)) for condition, lists in groups.items())
    return [{**_as_keys(condition), **words} for condition, words in tables if words]


class TableWriter:
    """Converts a survey's extensions to table keys, and collects notes on what does not convert."""

    def __init__(self, survey: Survey, root: Path, capabilities: frozenset[int]) -> None:
        """`capabilities` are the compute capabilities that the installed toolkit supports."""
        self.notes: list[str] = []
        self._in_conditions: set[str] = set()
        self._survey, self._root, self._capabilities = survey, root, capabilities
        self._switches = [axis for axis in survey.axes if axis.kind == "switch"]
        variables = (axis.variable for axis in self._switches)
        self._options = option_names(variables, survey.baseline.metadata["name"] or "")
        runs = [survey.baseline, *(run for axis in survey.axes for run in axis.runs.values())]
        self.variants: dict[str, list[Module]] = {}  # by name, one for each run that has it
        for run in runs:
            for name, module in run.modules.items():
                self.variants.setdefault(name, []).append(module)
        for name, variants in list(self.variants.items()):
            others = [s for s in variants[0].sources if not s.endswith(COMPILED_SUFFIXES)]
            if others or not variants[0].sources:
                why = f"archfit cannot compile {others[0]}" if others else "another tool builds it"
                self.notes.append(f"the extension {name} was not converted: {why}")
                del self.variants[name]

    @property
    def modules(self) -> dict[str, Module]:
        return {name: variants[0] for name, variants in self.variants.items()}

    def _conditions(self, name: str, entry: Entry | None) -> list[Condition]:
        """Returns the conditions for an extension's entry, or for the extension itself if None."""

        def presence(run: Run) -> bool | None:
            if entry is None:
                return name in run.modules
            return entry in run.modules[name].entries if name in run.modules else None

        found = conditions_for(presence, self._survey.baseline, self._survey.axes, self._options)
        if entry and _needs_no_cuda_condition(entry):
            found = [{k: v for k, v in c.items() if (k, v) != ("cuda", True)} for c in found]
        self._in_conditions.update(*found)
        return found

    def _one_condition(self, name: str, entry: Entry | None) -> Condition:
        """Returns a single condition for an extension or source, and notes any that it drops.

        If several switches each turn the item on, it picks the one that builds the fewest
        extensions.
        """

        def breadth(condition: Condition) -> int:
            axes = (a for a in self._switches if self._options[a.variable] in condition)
            return sum(len(axis.runs[not axis.default].modules) for axis in axes)

        first, *others = sorted(self._conditions(name, entry), key=breadth)
        if others:
            self.notes.append(
                f"{entry.words[0] if entry else name} is built when {json.dumps(first)}; "
                f"setup.py also built it when {' or '.join(map(json.dumps, others))}"
            )
        return first

    def _sources(self, name: str, entries: Sequence[Entry], with_archs: bool) -> list[str | Table]:
        """Returns an extension's `sources`, with a glob where all its matches have equal keys."""

        def conditions(entry: Entry) -> Table:
            found = self._one_condition(name, entry)
            if with_archs and entry.words[0].endswith(".cu"):
                found = {**found, GPUS: self._archs(name, found.get(GPUS, []))}
            return _as_keys(found)

        plain = {} if self.variants[name][0].for_torch else {"torch": False}
        keys = {e.words[0]: {**plain, **conditions(e)} for e in entries}
        survey, sources = self._survey, dict[str, Table]()
        patterns = [os.path.relpath(pattern, survey.root) for pattern in survey.seen("globs")]
        # Expanding a glob also lists its folders, so those do not count as listed by setup.py.
        globbed = {
            Path(f) for p in survey.seen("globs") for f in glob.glob(str(p.parent), recursive=True)
        }
        listed = set(survey.seen("files")) - globbed

        @functools.cache
        def matches(pattern: str) -> list[str]:
            found = glob.glob(pattern, root_dir=self._root, recursive=True)
            return [path for path in found if (self._root / path).is_file()]

        for path, own in keys.items():
            scripts = [pattern for pattern in patterns if path in matches(pattern)]
            beside = os.path.join(glob.escape(os.path.dirname(path)), f"*{PurePath(path).suffix}")
            is_many = path in matches(beside) and len(matches(beside)) >= _MIN_FILES_FOR_GLOB
            tried = [*scripts, *([beside] if is_many else [])]
            kept = next((p for p in tried if all(keys.get(m) == own for m in matches(p))), path)
            sources[kept] = own
            if kept not in scripts and (scripts or (survey.root / path).parent in listed):
                where = scripts[0] if scripts else f"{PurePath(path).parent}/"
                note = f"setup.py looks for sources in {where}; add new ones to {name} by hand"
                self.notes += [note] if note not in self.notes else []
        return [{"path": path, **own} if own else path for path, own in sources.items()]

    @cached_property
    def _oldest_gpu(self) -> str:
        """The oldest GPU that setup.py accepts or compiles for, or "" if it sets no limit."""
        oldest = self.accepted("gpu").removeprefix(">=")
        with_kernels = [variants for variants in self.variants.values() if variants[0].has_kernels]
        if oldest or not with_kernels or not all(variants[0].codes for variants in with_kernels):
            return oldest
        codes = (
            code for variants in with_kernels for variant in variants for code in variant.codes
        )
        return str(min(code.target for code in codes).plain)

    def _archs(self, name: str, ranges: list[str]) -> list[str]:
        """Returns an extension's `archs`: `ranges`, adjusted to setup.py's -gencode flags.

        Targets such as `9.0a` and `12.0f` come first, because their code needs exactly that target.
        """
        spelled = {code.source for variant in self.variants[name] for code in variant.codes}
        specific = [str(target) for target in sorted(spelled, reverse=True) if target.suffix]
        plain = [target for target in spelled if not target.suffix]
        if not all(variant.codes for variant in self.variants[name] if variant.has_kernels):
            return [*specific, *(ranges or [">=5.0"])] if specific else ranges
        if not specific and (not plain or str(min(plain)) == self._oldest_gpu):
            return ranges
        return [*specific, *((ranges or [f">={min(plain)}"]) if plain else ())]

    def _single_keys(self, name: str) -> Table:
        """Returns the keys that cannot have a condition, as the first applicable run set them."""
        keys = {}
        for key in dict.fromkeys(key for variant in self.variants[name] for key in variant.keys):
            variants = (
                variant for variant in self.variants[name] if variant.has_kernels or key != "dlink"
            )
            keys[key], *others = dict.fromkeys(variant.keys.get(key) for variant in variants)
            if others:
                self.notes.append(f"{key} of {name} varies in setup.py, and is now a constant")
        return keys

    def _extension(self, name: str) -> tuple[Table, Groups]:
        """Returns an extension's table without its flags, and its flags grouped by condition."""
        variants, condition = self.variants[name], self._one_condition(name, None)
        if all(variant.links_cuda for variant in variants):
            condition = {"cuda": True, **condition}
        # `archs` on an extension makes it need CUDA. So an extension that also builds without CUDA
        # gets `archs` on its .cu sources instead.
        needs_cuda = bool(condition.get("cuda") or condition.get(GPUS))
        if needs_cuda:
            condition[GPUS] = self._archs(name, condition.get(GPUS, []))
        entries = list(dict.fromkeys(entry for variant in variants for entry in variant.entries))
        groups: Groups = {ALWAYS: {}}
        for entry in (entry for entry in entries if entry.key != "sources"):
            for found in self._conditions(name, entry):
                groups.setdefault(json.dumps(found), {}).setdefault(entry.key, []).append(entry)
        if any(GPUS in json.loads(found) for found in groups):
            self.notes.append(
                f"the flags of {name} depend on the GPU, and a build for several GPUs gets all of "
                "their flags; use device_config.h or a source's archs to tell the GPUs apart"
            )
        for first, second in reordered_flags(groups, variants):
            self.notes.append(f"in {name}, {first} now comes after {second}, and not before it")
        files = [entry for entry in entries if entry.key == "sources"]
        sources, keys = self._sources(name, files, not needs_cuda), self._single_keys(name)
        return {"name": name, **_as_keys(condition), "sources": sources, **keys}, groups

    def accepted(self, kind: str) -> str:
        """Returns the range of torch, toolkit or GPU versions for which setup.py runs.

        It returns "" if there is no limit, and also adds a note if one range cannot express the
        limit.
        """
        for axis in (axis for axis in self._survey.axes if axis.kind == kind):
            ranges = ranges_where({value: not run.failed for value, run in axis.runs.items()})
            if len(ranges) == 1 and (kind != "gpu" or "<" not in ranges[0]):
                return ranges[0]
            refused = ", ".join(value for value, run in axis.runs.items() if run.failed)
            self.notes.append(f"setup.py fails for {kind} {refused}, which the new build accepts")
        return ""

    def _default_gpus(self) -> list[str]:
        """Returns the targets that setup.py picks when it sees no GPU, or else the first run's."""
        runs = (run for run in (self._survey.without_gpu, self._survey.baseline) if run)
        listed = ([c for module in run.modules.values() for c in module.codes] for run in runs)
        in_archs = {
            c.source for variants in self.variants.values() for v in variants for c in v.codes
        }
        # The `a` or `f` suffix is dropped if an extension's `archs` has it and so restores it.
        targets = normalize_targets(
            replace(code.as_target, suffix="") if code.source in in_archs else code.as_target
            for code in next(filter(None, listed), ())
        )
        oldest = float(self._oldest_gpu or 0)
        known = (target for target in targets if target.number in self._capabilities)
        return [str(target) for target in known if float(str(target.plain)) >= oldest]

    def _gpu_keys(self) -> Table:
        if not any(
            variant.links_cuda for variants in self.variants.values() for variant in variants
        ):
            return {}
        oldest, fallback = self._oldest_gpu, self._default_gpus()
        is_newer = oldest and float(oldest) > float(_DEFAULT_FALLBACK[0].removesuffix("+PTX"))
        cannot_do_without = any(
            a.kind == "cuda" and a.runs[False].failed for a in self._survey.axes
        )
        return {
            "toolkit": self.accepted("toolkit"),
            "min-arch": oldest,
            "fallback-archs": fallback or ([f"{oldest}+PTX"] if is_newer else _DEFAULT_FALLBACK),
            "cuda": "on" if cannot_do_without else None,
        }

    def _used_options(self) -> Table:
        options = {}
        for axis in self._switches:
            if (name := self._options[axis.variable]) in self._in_conditions:
                options[name] = {"default": axis.default, "env": axis.variable}
            else:
                self.notes.append(
                    f"no option replaces ${axis.variable}: a condition cannot express its effect"
                )
        return options

    def paths(self) -> Iterator[str]:
        """Yields every file and folder that an extension names."""
        return (
            path
            for variants in self.variants.values()
            for variant in variants
            for path in variant.paths
        )

    def keys(self) -> Table:
        """Returns the keys that follow from the extensions. `add_missing` drops the empty ones."""
        converted = [self._extension(name) for name in sorted(self.variants)]
        shared = take_shared([groups for _, groups in converted])
        extensions = []
        for table, groups in converted:
            always = _words(groups.pop(ALWAYS))
            extensions.append({**table, **always, "flags": _as_groups(groups)})
        folders = {
            f for path in set(self.paths()) for f in submodules_containing(self._root / path)
        }
        stable = {module.stable_abi for module in self.modules.values() if module.for_torch}
        if len(stable) > 1:
            self.notes.append("the extensions differ in torch-stable-abi, so it is left unset")
        elif any(
            len({variant.stable_abi for variant in variants}) > 1
            for variants in self.variants.values()
        ):
            self.notes.append("torch-stable-abi varies in setup.py, and is now a constant")
        return {
            "torch-stable-abi": stable.pop() if len(stable) == 1 else None,
            **self._gpu_keys(),
            "submodules": sorted(os.path.relpath(folder, self._root) for folder in folders),
            "options": self._used_options(),
            "flags": _as_groups(shared),
            "extensions": extensions,
        }
