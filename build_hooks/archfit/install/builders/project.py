"""Builds an archfit project by its own backend, which may be another release of archfit."""

import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from archfit.config.settings import FIELDS, variable_of
from archfit.install.build_environment import parse_requirement
from archfit.install.builders.plain import Builder
from archfit.install.node import Node
from archfit.install.source_tree import SourceTree
from archfit.planning.choose_toolkit import WHEELS_ONLY
from archfit.support.console import say

_NOT_PASSED_ON = ("python", "script-timeout")
_TOOLKIT_WHEELS = ("cuda-toolkit", "nvidia-cuda-nvcc")


class ProjectBuilder(Builder):
    is_machine_specific = sees_torch = True
    streams_stderr = True  # The project's archfit prints its plan and progress to stderr.

    def __init__(
        self,
        original: SourceTree,
        node: Node,
        editable: bool,
        config: Mapping[str, Any],
        options: Mapping[str, str],
    ) -> None:
        config = {key: value for key, value in config.items() if key not in options}
        super().__init__(original, node, editable, config)
        self._table: dict[str, Any] = original.pyproject["tool"]["archfit"]
        self.options = {k: v for k, v in options.items() if k in self._table.get("options", ())}
        self._toolkit: Path | None = None

    @cached_property
    def _owns_lock(self) -> bool:
        """Returns whether the lock was written for this project, so that all of it applies.

        Another project's lock fixes only the targets, torch and the toolkit.
        """
        lock = self.node.lock
        if lock is None:
            return False
        if not (lock.options or lock.tuning):
            # With no torch installed, only the project's own build can fetch the lock's.
            return not self.node.machine.torch or bool(lock.cutlass and "cutlass" in self._table)
        names = {*self._table.get("options", ()), *self._table.get("tunables", ())}
        return bool(names & {*lock.options, *lock.tuning})

    def _explicit_settings(self) -> dict[str, str]:
        """Returns the settings that were given as flags or as ARCHFIT_ variables.

        Their paths are absolute. Other variables, such as CUDA_HOME, reach the backend unchanged.
        """
        settings = self.node.settings
        given = {
            key: str(getattr(settings, field.name))
            for key, field in FIELDS.items()
            if settings.origin(key) in (key, variable_of(key)) and key not in _NOT_PASSED_ON
        }
        if given.get("cuda-home", WHEELS_ONLY) != WHEELS_ONLY:
            given["cuda-home"] = os.path.abspath(os.path.expanduser(given["cuda-home"]))
        return given

    def variables(self) -> dict[str, str]:
        """Adds the settings as variables, which `archfit.setup` reads under any backend."""
        given = {"build-dir": str(self.logs), **self._explicit_settings(), **self.options}
        if self.node.lock and not self._owns_lock:
            del given["lock"]
            targets = ",".join(map(str, self.node.asked_targets.value))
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
        # With no torch installed, the toolkit's wheels are resolved together with the new torch.
        if wheels and node.machine.torch:
            self._toolkit = node.fetch_toolkit(wheels)
            wanted = [text for text in wanted if text not in wheels]
        self.environment.require(wanted, self.name)
