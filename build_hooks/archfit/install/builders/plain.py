"""Builds a source tree by calling its own backend, as pip would."""

import math
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from archfit.install.build_environment import BuildEnvironment
from archfit.install.channel import Topics
from archfit.install.node import Node
from archfit.install.source_tree import SourceTree
from archfit.support.errors import ArchfitError
from archfit.support.processes import describe_exit
from archfit.support.secrets import masked

_LINES_SHOWN = 12


class Builder:
    """For an ordinary package. Subclasses build those that must fit the machine."""

    fits_the_machine = False  # then it is built in a copy
    sees_torch = False  # and the user's other packages
    shows_errors = False  # as they come, and not after a failure
    backend: str | None = None  # to call in place of the package's own

    def __init__(
        self, original: SourceTree, node: Node, editable: bool, config: Mapping[str, Any]
    ) -> None:
        """`config` is for its backend: its --config-settings."""
        self.original, self.node, self.editable, self.config = original, node, editable, config
        self.name = original.name
        self.variables_read: set[str] = set()
        self.folder = node.new_folder()
        self.logs = self.folder / "logs"  # kept if the build fails
        self.logs.mkdir()
        self.seconds = math.inf
        self.kind = "editable" if editable else "wheel"

    @cached_property
    def tree(self) -> SourceTree:
        if self.editable or not self.fits_the_machine:
            return self.original
        return self.original.copy_under(self.folder / "source")

    @cached_property
    def environment(self) -> BuildEnvironment:
        # Beside the copy, the headers of build requirements have the same path in every build.
        beside = self.folder if self.tree is self.original else self.tree.root.parent
        node = self.node
        borrows = self.sees_torch or not node.pip.options.is_isolated
        made = BuildEnvironment(beside / ".archfit-environment", node.user, node.pip, borrows)
        made.require(self.declared_requirements(), self.name)
        return made

    def declared_requirements(self) -> list[str]:
        return list(self.original.build_system.requires)

    def prepare(self) -> None:
        """Provides what the backend asks for, once it has seen the source."""
        wanted = self.call(f"get_requires_for_build_{self.kind}")
        self.environment.require(wanted or (), self.name)

    def variables(self) -> dict[str, str]:
        return dict(self.node.environ)

    def planned_machine(self) -> dict[str, Any] | None:
        return None

    def topics(self) -> Topics:
        return {}

    def metadata(self, directory: Path) -> str | None:
        """The name of the .dist-info folder; None if the backend can only build."""
        hook = f"prepare_metadata_for_build_{self.kind}"
        name: str | None = self.call(hook, directory)
        return name

    def build(self) -> Path:
        directory = self.node.new_folder()
        name = self.call(f"build_{self.kind}", directory)
        if name is None:
            raise ArchfitError(f"its backend has no build_{self.kind}", "install it without -e")
        return directory / str(name)

    def call(self, hook: str, *arguments: object) -> Any:
        system, results = self.original.build_system, []
        task = {
            "backend": self.backend or system.build_backend,
            "backend_path": [self.tree.root / folder for folder in system.backend_path],
            "hook": hook,
            "arguments": [*arguments, self.config or None],
            "plugins": self.environment.asked_for(),
            "machine": self.planned_machine(),
        }

        def done(result: object, variables: list[str]) -> None:
            results.append(result)
            self.variables_read.update(variables)

        topics = {**self.topics(), "task": lambda: task, "done": done}
        log = self.logs / "backend.log"
        with self._keeping_logs():
            status = self.environment.run_child(
                self.tree.root, self.variables(), topics, log, self.shows_errors, self.seconds
            )
            if not results:
                raise self._failure(status, log)
        return results[0]

    def _failure(self, status: int | None, log: Path) -> ArchfitError:
        if status is None:
            return ArchfitError(
                f"its setup.py did not finish within {self.seconds:g} s\n  full log: {log}",
                "see what it waits for, or allow more with --script-timeout",
            )
        printed = log.read_text(errors="replace").strip()
        last = [] if self.shows_errors else printed.splitlines()[-_LINES_SHOWN:]
        missing = re.search(r"ModuleNotFoundError: No module named '(\w+)", "\n".join(last))
        return ArchfitError(
            "\n  ".join([f"its build {describe_exit(status)}:", *last, f"full log: {log}"]),
            f"it needs {missing[1]} without saying so: install that first"
            if missing
            else "see above for what the package needs",
        )

    @contextmanager
    def _keeping_logs(self) -> Iterator[None]:
        try:
            yield
        except ArchfitError as error:
            if str(self.logs) not in error.problem:
                raise
            kept = tempfile.mkdtemp(prefix="archfit-logs-")
            for log in self.logs.rglob("*.log"):
                Path(kept, log.name).write_text(masked(log.read_text(errors="replace")))
            problem = re.sub(rf"{re.escape(str(self.logs))}\S*(?=/\w+\.log)", kept, error.problem)
            raise ArchfitError(problem, error.fix) from error


class AsIsBuilder(Builder):
    """For a package that needs the user's torch, but cannot be taken over."""

    sees_torch = True

    def variables(self) -> dict[str, str]:
        targets = ";".join(map(str, self.node.asked.value))
        return super().variables() | ({"TORCH_CUDA_ARCH_LIST": targets} if targets else {})
