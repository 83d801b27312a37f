"""Writes `[tool.archfit]` from a survey."""

import glob
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

from archfit.adopting.migrating.conditions import (
    GPUS,
    Condition,
    conditions_for,
    option_names,
    ranges_where,
)
from archfit.adopting.migrating.modules import Entry, Module
from archfit.adopting.migrating.runs import Run
from archfit.adopting.migrating.survey import Survey
from archfit.config.flags import header_folders
from archfit.config.project import is_cuda_library
from archfit.config.submodules import submodules_around
from archfit.config.validation import COMPILED_SUFFIXES
from archfit.gpu.targets import Target, tidy

Table = dict[str, Any]
Groups = dict[str, dict[str, list[Entry]]]  # by condition, as JSON, and then by key

_ALWAYS = json.dumps({})
_USUAL_FALLBACK = ["8.0+PTX"]
_FEWEST_FOR_A_GLOB = 4


def _as_keys(condition: Condition) -> Table:
    when = {key: value for key, value in condition.items() if key != GPUS}
    return {key: value for key, value in {"when": when, GPUS: condition.get(GPUS)}.items() if value}


def _needs_no_cuda_condition(entry: Entry) -> bool:
    """A build without CUDA leaves these out by itself."""
    is_library = entry.key == "libraries" and is_cuda_library(entry.words[0])
    is_kernel = entry.key == "sources" and entry.words[0].endswith(".cu")
    return is_library or is_kernel or entry.key == "nvcc-flags"


def _words(lists: Mapping[str, Sequence[Entry]]) -> Table:
    return {key: [w for entry in lists[key] for w in entry.words] for key in lists if lists[key]}


def _as_groups(groups: Groups) -> list[Table]:
    tables = ((json.loads(condition), _words(lists)) for condition, lists in groups.items())
    return [{**_as_keys(condition), **words} for condition, words in tables if words]


def _take_shared(of_extensions: Sequence[Groups]) -> Groups:
    """Removes from each what all of them start with."""
    shared: Groups = {}
    for condition, lists in of_extensions[0].items() if len(of_extensions) > 1 else ():
        for key in list(lists):
            all_lists = [groups.get(condition, {}).get(key, []) for groups in of_extensions]
            while all(entries and entries[0] == all_lists[0][0] for entries in all_lists):
                shared.setdefault(condition, {}).setdefault(key, []).append(all_lists[0][0])
                for entries in all_lists:
                    del entries[0]
    return shared


class TableWriter:
    def __init__(self, survey: Survey, root: Path, capabilities: frozenset[int]) -> None:
        """`capabilities` are those that the toolkit here can compile for."""
        self.notes: list[str] = []
        self._survey, self._root, self._capabilities = survey, root, capabilities
        self._switches = [axis for axis in survey.axes if axis.kind == "switch"]
        variables = (axis.variable for axis in self._switches)
        self._options = option_names(variables, survey.usual.metadata["name"] or "")
        runs = [survey.usual, *(run for axis in survey.axes for run in axis.runs.values())]
        self._forms: dict[str, list[Module]] = {}  # each extension in every run that has it
        for run in runs:
            for name, module in run.modules.items():
                self._forms.setdefault(name, []).append(module)
        for name, forms in list(self._forms.items()):
            others = [s for s in forms[0].sources if not s.endswith(COMPILED_SUFFIXES)]
            if others or not forms[0].sources:
                why = f"archfit cannot compile {others[0]}" if others else "another tool builds it"
                self.notes.append(f"the extension {name} is missing from the table: {why}")
                del self._forms[name]

    @property
    def modules(self) -> dict[str, Module]:
        return {name: forms[0] for name, forms in self._forms.items()}

    def _conditions(self, name: str, entry: Entry | None) -> list[Condition]:
        def presence(run: Run) -> bool | None:
            if entry is None:
                return name in run.modules
            return entry in run.modules[name].entries if name in run.modules else None

        found = conditions_for(presence, self._survey.usual, self._survey.axes, self._options)
        if entry and _needs_no_cuda_condition(entry):
            found = [{k: v for k, v in c.items() if (k, v) != ("cuda", True)} for c in found]
        return found

    def _one_condition(self, name: str, entry: Entry | None) -> Condition:
        """Of several switches that each bring it, the narrowest is its own."""

        def breadth(condition: Condition) -> int:
            axes = (a for a in self._switches if self._options[a.variable] in condition)
            return sum(len(axis.runs[not axis.default].modules) for axis in axes)

        first, *others = sorted(self._conditions(name, entry), key=breadth)
        if others:
            self.notes.append(
                f"{entry.words[0] if entry else name} is built when {json.dumps(first)}; "
                f"the script also built it when {' or '.join(map(json.dumps, others))}"
            )
        return first

    def _sources(self, name: str, entries: Sequence[Entry]) -> list[str | Table]:
        plain = {} if self._forms[name][0].for_torch else {"torch": False}
        keys = {e.words[0]: {**plain, **_as_keys(self._one_condition(name, e))} for e in entries}
        sources: dict[str, Table] = {}
        for path, own in keys.items():
            folder = glob.escape(os.path.dirname(path))
            pattern = os.path.join(folder, f"*{PurePath(path).suffix}")
            matches = glob.glob(pattern, root_dir=self._root)
            is_all = path in matches and all(keys.get(match) == own for match in matches)
            sources[pattern if is_all and len(matches) >= _FEWEST_FOR_A_GLOB else path] = own
        return [{"path": path, **own} if own else path for path, own in sources.items()]

    def _named_targets(self, name: str) -> tuple[Target, ...]:
        return tidy(code.as_target for form in self._forms[name] for code in form.codes)

    def _archs(self, name: str, ranges: list[str]) -> list[str]:
        """Code for `9.0a` or `12.0f` must be compiled as that, so those come first."""
        spelled = {code.source for form in self._forms[name] for code in form.codes}
        specific = [str(target) for target in sorted(spelled, reverse=True) if target.suffix]
        if not specific:
            return ranges
        plain = [target for target in spelled if not target.suffix]
        with_kernels = (f for f in self._forms[name] if any(s.endswith(".cu") for s in f.sources))
        if not all(form.codes for form in with_kernels):
            return [*specific, *(ranges or [">=5.0"])]
        return [*specific, *((ranges or [f">={min(plain)}"]) if plain else ())]

    def _extension(self, name: str) -> tuple[Table, Groups]:
        forms, condition = self._forms[name], self._one_condition(name, None)
        if all(form.links_cuda for form in forms):
            condition = {"cuda": True, **condition}
        condition[GPUS] = self._archs(name, condition.get(GPUS, []))
        entries = list(dict.fromkeys(entry for form in forms for entry in form.entries))
        groups: Groups = {_ALWAYS: {}}
        for entry in (entry for entry in entries if entry.key != "sources"):
            for found in self._conditions(name, entry):
                groups.setdefault(json.dumps(found), {}).setdefault(entry.key, []).append(entry)
        if any(GPUS in json.loads(found) for found in groups):
            self.notes.append(
                f"the flags of {name} depend on the GPU, and a build for several gets the groups "
                "of them all; device_config.h or a source's archs can tell them apart"
            )
        sources = self._sources(name, [entry for entry in entries if entry.key == "sources"])
        keys = {key: value for form in reversed(forms) for key, value in form.keys.items()}
        return {"name": name, **_as_keys(condition), "sources": sources, **keys}, groups

    def accepted(self, kind: str) -> str:
        """The one range of toolkits, torches or GPUs outside which the script stops."""
        for axis in (axis for axis in self._survey.axes if axis.kind == kind):
            ranges = ranges_where({value: not run.failed for value, run in axis.runs.items()})
            if len(ranges) == 1 and (kind != "gpu" or "<" not in ranges[0]):
                return ranges[0]
            refused = ", ".join(value for value, run in axis.runs.items() if run.failed)
            self.notes.append(f"the script stops for {kind} {refused}, and the table does not")
        return ""

    def _gpu_keys(self) -> Table:
        with_kernels = [n for n, m in self.modules.items() if any(".cu" in s for s in m.sources)]
        if not any(form.links_cuda for forms in self._forms.values() for form in forms):
            return {}
        named = tidy(target for name in with_kernels for target in self._named_targets(name))
        oldest = self.accepted("gpu").removeprefix(">=")
        if not oldest and named and all(self._forms[name][0].codes for name in with_kernels):
            oldest = str(min(named).plain)
        usual = self._survey.usual.modules.values()
        # An extension's archs turn these into its own `a` and `f` forms.
        here = tidy(replace(c.as_target, suffix="") for module in usual for c in module.codes)
        fallback = [str(target) for target in here if target.number in self._capabilities]
        is_newer = oldest and float(oldest) > float(_USUAL_FALLBACK[0].removesuffix("+PTX"))
        cannot_do_without = any(
            a.kind == "cuda" and a.runs[False].failed for a in self._survey.axes
        )
        return {
            "toolkit": self.accepted("toolkit"),
            "min-arch": oldest,
            "fallback-archs": fallback or ([f"{oldest}+PTX"] if is_newer else _USUAL_FALLBACK),
            "cuda": "on" if cannot_do_without else None,
        }

    def paths(self) -> Iterator[str]:
        """Every file and folder that an extension names."""
        for form in (form for forms in self._forms.values() for form in forms):
            for entry in form.entries:
                is_path = entry.key in ("sources", "include-dirs", "library-dirs")
                yield from entry.words if is_path else header_folders(entry.words)

    def keys(self) -> Table:
        """Those that follow from the extensions. An empty value is left out later."""
        made = [self._extension(name) for name in sorted(self._forms)]
        shared = _take_shared([groups for _, groups in made]) if made else {}
        extensions = []
        for table, groups in made:
            always = _words(groups.pop(_ALWAYS))
            extensions.append({**table, **always, "flags": _as_groups(groups)})
        folders = {f for path in set(self.paths()) for f in submodules_around(self._root / path)}
        stable = {module.stable_abi for module in self.modules.values() if module.for_torch}
        if len(stable) > 1:
            self.notes.append("only some extensions use torch's stable ABI, so the table has none")
        return {
            "torch-stable-abi": stable.pop() if len(stable) == 1 else None,
            **self._gpu_keys(),
            "submodules": sorted(os.path.relpath(folder, self._root) for folder in folders),
            "options": {
                self._options[axis.variable]: {"default": axis.default, "env": axis.variable}
                for axis in self._switches
            },
            "flags": _as_groups(shared),
            "extensions": extensions,
        }
