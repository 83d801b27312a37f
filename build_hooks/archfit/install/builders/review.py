"""Decides which of a setup.py's extensions archfit compiles, and for which GPUs."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from archfit.gpu.targets import Target, join, normalize_targets
from archfit.install.builders.extensions import CapturedExtension, selection_for
from archfit.install.builders.gencode import Selection
from archfit.planning.plan import Plan
from archfit.support.console import show_table
from archfit.support.errors import ArchfitError


class ExtensionReview:
    def __init__(self, name: str, plan: Plan, say_once: Callable[[str], None]) -> None:
        self.compiled: dict[str, Selection] = {}  # by extension name
        self.has_kernels = False
        self.runs_compilers = False  # whether the script must compile any extension itself
        self._name, self._plan, self.say_once = name, plan, say_once
        self._reviewed: list[dict[str, Any]] | None = None
        self._declared: list[str] = []

    def select(self, captured: CapturedExtension, arch_list: str) -> Selection:
        """Chooses an extension's architectures, and warns if they differ from the package's own."""
        selection = selection_for(captured, self._plan, arch_list)
        if selection.added:
            self.say_once(f"its flags name no code for {join(selection.added)}; building for it")
        if selection.unserved:
            self.say_once(
                f"warning: {captured.name} is written for {join(selection.targets)}, "
                f"and will not run on {join(selection.unserved)}"
            )
        return selection

    def _served(self, selections: Sequence[Selection]) -> tuple[Target, ...]:
        """Returns the architectures of the extensions that can run on at least one target.

        Raises if there are CUDA extensions and none of them can.
        """
        with_code, targets = [s for s in selections if s.codes], self._plan.targets
        useful = [selection for selection in with_code if selection.unserved != targets]
        compiled_for = normalize_targets(
            t for selection in useful or with_code for t in selection.targets
        )
        if with_code and not useful:
            raise ArchfitError(
                f"its kernels are written for {join(compiled_for)}, not for {join(targets)}",
                "build it for such a GPU with --archs, or leave it out",
            )
        return compiled_for

    def before_building(
        self,
        extensions: list[dict[str, Any]],
        skipped: list[str],
        arch_list: str,
        has_own_commands: bool,
    ) -> None:
        """Checks the declared extensions, and prints a table of them.

        This runs while pip is still resolving, so an error comes before any long build.
        """
        if self._reviewed == extensions:
            return
        self._reviewed = extensions
        captured = [CapturedExtension(**extension) for extension in extensions]
        ours = [extension for extension in captured if extension.for_torch and extension.sources]
        others = (extension for extension in captured if extension not in ours)
        self.runs_compilers = any(other.cuda_sources or not other.sources for other in others)
        self.has_kernels = any(extension.cuda_sources for extension in ours)
        self._declared = sorted(extension.name for extension in ours)
        # If the script writes its own commands, the architectures are not known until it does.
        selections = {e.name: self.select(e, arch_list) for e in ours if not has_own_commands}
        self._served(list(selections.values()))
        targets = {name: join(each.targets) or "host" for name, each in selections.items()}
        for command in skipped:
            self.say_once(f"skipping {command}.run, where packages download a prebuilt wheel")
        rows = [(e.name, str(len(e.sources)), targets.get(e.name, "set per source")) for e in ours]
        if rows:
            header = ("extension", "sources", "for")
            show_table(f"archfit: {self._name}", header, sorted(rows), sys.stderr)

    def require_nothing_declared(self) -> None:
        """Raises if the script declared torch extensions, after a build that compiled none."""
        if names := ", ".join(self._declared):
            raise ArchfitError(
                f"archfit cannot take it over: its build_ext never compiles {names}",
                "add --as-is with the name above, so that it builds itself against your torch",
            )

    def compiled_for(self) -> tuple[Target, ...]:
        return self._served(list(self.compiled.values()))
