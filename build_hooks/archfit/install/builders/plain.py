"""Builds a source tree by calling its own backend, as pip would."""

import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

from archfit.install.build_environment import BuildEnvironment
from archfit.install.channel import NO_LIMIT, Topics
from archfit.install.hook_process import Launch
from archfit.install.node import MissingModuleError, Node
from archfit.install.source_tree import SourceTree
from archfit.support.activity import phase
from archfit.support.console import display
from archfit.support.errors import ArchfitError
from archfit.support.processes import describe_exit
from archfit.support.secrets import masked

_LINES_SHOWN = 12
# A line that matches is the real error. The log's last lines would only say that a tool failed.
_CAUSE = re.compile(r"^CMake Error|\d\)?: (fatal )?error:|\bld: (?!warning)|^nvcc fatal")


class Builder:
    """Builds an ordinary package. Subclasses build those that depend on torch or the GPUs."""

    is_machine_specific = False  # if true, the build runs in a copy of the source
    sees_torch = False  # if true, the build can import torch and the user's other packages
    streams_stderr = False  # if true, stderr goes to the terminal and not to the log
    backend: str | None = None  # a backend to call in place of the package's own

    def __init__(
        self, original: SourceTree, node: Node, editable: bool, config: Mapping[str, Any]
    ) -> None:
        """`config` holds the --config-settings for the package's backend."""
        self.original, self.node, self.editable, self.config = original, node, editable, config
        self.name = original.name
        self.variables_read: set[str] = set()
        self.missing: list[ArchfitError] = []  # what a real build would lack, as found by a dry run
        self.folder = node.new_folder()
        self.logs = self.folder / "logs"  # kept if the build fails
        self.logs.mkdir()
        self._log = self.logs / "backend.log"
        self.time_limit = NO_LIMIT
        self.kind = "editable" if editable else "wheel"

    @cached_property
    def tree(self) -> SourceTree:
        """Returns the tree to build in: the original, or a copy of it."""
        if (self.editable and not self.node.pip.options.dry_run) or not self.is_machine_specific:
            return self.original
        return self.original.copy_under(self.folder / "source")

    @cached_property
    def environment(self) -> BuildEnvironment:
        # Beside the copy, the headers of build requirements have the same path in every build.
        beside = self.folder if self.tree is self.original else self.tree.root.parent
        node = self.node
        sees_user_packages = self.sees_torch or not node.pip.options.is_isolated
        made = BuildEnvironment(
            beside / ".archfit-environment", node.user, node.pip, sees_user_packages
        )
        made.require(self.declared_requirements(), self.name)
        return made

    def declared_requirements(self) -> list[str]:
        return list(self.original.build_system.requires)

    def prepare(self) -> None:
        """Installs the extra build requirements that the backend asks for."""
        wanted = self.call(f"get_requires_for_build_{self.kind}")
        self.environment.require(wanted or (), self.name)

    def variables(self) -> dict[str, str]:
        return dict(self.node.environ)

    def planned_machine(self) -> dict[str, Any] | None:
        """Returns the toolkit and GPUs that torch should report, or None to leave torch alone."""
        return None

    def topics(self) -> Topics:
        """Returns the handlers for the requests that the hook's process may send."""
        return {}

    def metadata(self, directory: Path) -> str | None:
        """Writes the .dist-info folder into `directory`, and returns its name.

        Returns None if the backend has no hook for that, so the wheel must be built instead.
        """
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
        """Calls a hook of the backend in a new process, and returns its result."""
        log = self._log
        with self.keeping_logs():
            while True:
                start = log.stat().st_size if log.exists() else 0
                status, results = self._run(hook, arguments)
                if results:
                    return results[0]
                printed = log.read_bytes()[start:].decode(errors="replace")
                if not self.recovers_from(printed):
                    raise self.failure(status, printed, log)

    def recovers_from(self, printed: str) -> bool:
        """Tries to repair a failed hook from its output. Returns whether to call it again."""
        return False

    def running(self) -> AbstractContextManager[Mapping[str, str]]:
        """Returns a context that is open while a hook runs, and yields extra variables for it."""
        return nullcontext({})

    def while_running(self, hook: str) -> None:
        """Lets a subclass start other work as soon as the hook's process has started."""

    def _run(self, hook: str, arguments: Sequence[object]) -> tuple[int | None, list[Any]]:
        system, results = self.original.build_system, []
        task = {
            "backend": self.backend or system.build_backend,
            "backend_path": [self.tree.root / folder for folder in system.backend_path],
            "hook": hook,
            "arguments": [*arguments, self.config or None],
            "plugins": self.environment.required_closure(),
            "machine": self.planned_machine(),
        }

        def done(result: object, variables: list[str]) -> None:
            results.append(result)
            self.variables_read.update(variables)

        topics = {**self.topics(), "task": lambda: task, "done": done}
        with (
            phase("running build scripts"),
            display(False) if self.streams_stderr else nullcontext(),
            self.running() as more,
        ):
            process = self.node.hooks.start(self.launch(more))
            self.while_running(hook)
            status = process.serve(topics, self.time_limit)
        return status, results

    def launch(self, more: Mapping[str, str]) -> Launch:
        variables = {**self.variables(), **more}
        return self.environment.launch(self.tree.root, variables, self._log, self.streams_stderr)

    def failure(self, status: int | None, printed: str, log: Path) -> ArchfitError:
        """Returns the error for a failed hook. A `status` of None means that it timed out."""
        if status is None:
            return ArchfitError(
                f"its setup.py did not finish within {self.time_limit.seconds:g} s\n"
                f"  full log: {log}",
                "see what it waits for, or allow more with --script-timeout",
            )
        lines = printed.strip().splitlines()
        cause = next((i for i, line in enumerate(lines) if _CAUSE.search(line)), -_LINES_SHOWN)
        last = [] if self.streams_stderr else lines[cause:][:_LINES_SHOWN]
        missing = re.search(r"ModuleNotFoundError: No module named '(\w+)", "\n".join(last))
        problem = "\n  ".join([f"its build {describe_exit(status)}:", *last, f"full log: {log}"])
        if missing:
            fix = f"it needs {missing[1]} without saying so: add its package to this command"
            return MissingModuleError(problem, fix, missing[1])
        return ArchfitError(problem, "see above for what the package needs")

    @contextmanager
    def keeping_logs(self) -> Iterator[None]:
        """Saves the logs if an error names them, since the scratch folder will be deleted.

        Secrets are masked in the copies, and the error is changed to name the copies.
        """
        try:
            yield
        except ArchfitError as error:
            if str(self.logs) not in error.problem:
                raise
            kept = tempfile.mkdtemp(prefix="archfit-logs-")
            for log in self.logs.rglob("*.log"):
                Path(kept, log.name).write_text(masked(log.read_text(errors="replace")))
            problem = re.sub(rf"{re.escape(str(self.logs))}\S*(?=/\w+\.log)", kept, error.problem)
            error.problem = problem  # The error is changed in place, to keep its class.
            raise
