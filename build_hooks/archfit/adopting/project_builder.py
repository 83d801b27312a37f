"""Builds an archfit project by its own backend, which may be another release of archfit."""

import json
import os
import zipfile
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from archfit.adopting.build_environment import parse_requirement
from archfit.adopting.fitting_builder import FittingBuilder, Made
from archfit.adopting.node import Node
from archfit.adopting.records import build_of
from archfit.adopting.source_tree import SourceTree
from archfit.config.declarations import Extension
from archfit.config.lock import lock_text
from archfit.config.project import Project
from archfit.config.settings import FIELDS, variable_of
from archfit.gpu.targets import parse_targets
from archfit.planning.choose_toolkit import WHEELS_ONLY
from archfit.planning.source_files import included_files
from archfit.rendering.record import RECORD_FILE
from archfit.support.console import say
from archfit.support.files import digest_bytes, digest_of

_FOR_THIS_COMMAND = ("python", "wheel-store", "script-timeout")
_SHAPING = ("tune", "local-version", "cutlass-dir", "tune-budget", "tune-samples", "tune-seed")
_TOOLKIT_WHEELS = ("cuda-toolkit", "nvidia-cuda-nvcc")


class ProjectBuilder(FittingBuilder):
    shows_errors = True  # its plan and progress go there

    def __init__(
        self,
        original: SourceTree,
        node: Node,
        editable: bool,
        config: Mapping[str, Any],
        options: Mapping[str, str],
    ) -> None:
        super().__init__(original, node, editable, config)
        self._table: dict[str, Any] = original.pyproject["tool"]["archfit"]
        self.options = {k: v for k, v in options.items() if k in self._table.get("options", ())}
        self._toolkit: Path | None = None

    @cached_property
    def _owns_lock(self) -> bool:
        """Another project's lock fixes only the targets, torch and the toolkit."""
        lock = self.node.lock
        if lock is None:
            return False
        if not (lock.options or lock.tuning):
            # With no torch installed, only the project's own build can fetch the lock's.
            return not self.node.machine.torch or bool(lock.cutlass and "cutlass" in self._table)
        names = {*self._table.get("options", ()), *self._table.get("tunables", ())}
        return bool(names & {*lock.options, *lock.tuning})

    def _given(self) -> dict[str, str]:
        """Paths are absolute by now. Variables such as CUDA_HOME reach the backend as they are."""
        settings = self.node.settings
        given = {
            key: str(getattr(settings, field.name))
            for key, field in FIELDS.items()
            if settings.origin(key) in (key, variable_of(key)) and key not in _FOR_THIS_COMMAND
        }
        if given.get("cuda-home", WHEELS_ONLY) != WHEELS_ONLY:
            given["cuda-home"] = os.path.abspath(os.path.expanduser(given["cuda-home"]))
        return given

    def shaping_settings(self) -> dict[str, str]:
        settings, lock, environ = self.node.settings, self.node.lock, self.node.environ
        shaping = {key: str(getattr(settings, FIELDS[key].name)) for key in _SHAPING}
        for name, option in self._table.get("options", {}).items():
            own_variable = option.get("env", "") if isinstance(option, dict) else ""
            values = map(environ.get, (variable_of(name), own_variable))
            shaping[name] = self.options.get(name) or next(filter(None, values), "")
        shaping["lock"] = digest_of(lock_text(lock))[:12] if lock and self._owns_lock else ""
        if settings.tune != "off":
            cases = settings.tune_cases
            shaping["tune-cases"] = digest_bytes(cases.read_bytes())[:12] if cases else ""
            shaping["GPU"] = ", ".join(sorted({gpu.name for gpu in self.node.machine.driver.gpus}))
        return shaping

    def variables(self) -> dict[str, str]:
        """Settings go as variables, which `archfit.setup` reads under any backend."""
        given = {"build-dir": str(self.logs), **self._given(), **self.options}
        if self.node.lock and not self._owns_lock:
            del given["lock"]
            targets = ",".join(map(str, self.node.asked.value))
            given |= {"archs": targets} if targets else {"cuda": "off"}
        given |= {"cuda-home": str(self._toolkit)} if self._toolkit else {}
        cleared = {variable_of(key): "" for key in FIELDS}
        return super().variables() | cleared | {variable_of(k): v for k, v in given.items()}

    def prepare(self) -> None:
        node = self.node
        if node.lock and not self._owns_lock:
            say(f"{self.name}: the lock fixes only its targets, torch and toolkit")
            toolkit = node.plan(has_cuda_sources=True).toolkit
            self._toolkit = toolkit.root if toolkit else None
        wanted = self.call(f"get_requires_for_build_{self.kind}")
        wheels = [text for text in wanted if parse_requirement(text).name in _TOOLKIT_WHEELS]
        if wheels and node.machine.torch:  # else they are resolved together with the new torch
            self._toolkit = node.fetch_toolkit(wheels)
            wanted = [text for text in wanted if text not in wheels]
        self.environment.require(wanted, self.name)

    def build(self) -> Path:
        wheel, asked = super().build(), self.node.asked.value
        self.made = Made(asked, asked, sources=self._sources())
        self.made.flags = [
            str(flag)
            for extension in self._table.get("extensions", ())
            for key in ("cxx-flags", "nvcc-flags")
            for flag in extension.get(key, ())
        ]
        with zipfile.ZipFile(wheel) as archive:
            records = [name for name in archive.namelist() if Path(name).name == RECORD_FILE]
            build = build_of(archive.read(records[0])) if records else None
        if build:
            self.made.targets = parse_targets(" ".join(build["targets"]), RECORD_FILE)
            self.made.compiled_for = parse_targets(" ".join(build["compiled_for"]), RECORD_FILE)
            self.made.toolchain["compiler"] = build["compiler"]
            self.made.toolchain |= {"toolkit": build["toolkit"]["version"]} if build["cuda"] else {}
        return wheel

    def _sources(self) -> set[Path]:
        """From the commands that it ran, since its extensions may be declared in a script."""
        project, found = Project(self.tree.root), set()
        builds = self.node.settings.build_dir or self.logs
        for listing in builds.glob("archfit/*/compile_commands.json"):
            for entry in json.loads(listing.read_bytes()):
                folders = [word[2:] for word in entry["arguments"] if word.startswith("-I")]
                outside = (d for d in folders if not Path(d, "cuda_runtime.h").exists())
                extension = Extension("", (), include_dirs=tuple(outside))
                found |= included_files(project, extension, [entry["file"]])
        return {file for file in found if not file.is_relative_to(builds)}
