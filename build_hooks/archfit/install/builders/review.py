"""Judges the extensions that a setup.py declares: can they be taken over, and for which GPUs?"""

import sys
from collections.abc import Sequence
from typing import Any

from archfit.gpu.targets import Target, join, tidy
from archfit.install.builders.extensions import Captured, selection_for
from archfit.install.builders.gencode import Selection
from archfit.planning.plan import Plan
from archfit.support.console import say, show_table
from archfit.support.errors import ArchfitError


def cannot_take_over(reason: str) -> ArchfitError:
    return ArchfitError(
        f"archfit cannot take it over: {reason}",
        "add --as-is with the name above, so that it builds itself against your torch; "
        "its own instructions say what that needs",
    )


class Review:
    def __init__(self, name: str, plan: Plan, has_cuda_sources: bool) -> None:
        self.compiled: dict[str, Selection] = {}  # by extension
        self._name, self._plan, self._has_cuda_sources = name, plan, has_cuda_sources
        self._reviewed: list[dict[str, Any]] | None = None
        self._declared: list[str] = []
        self._said: set[str] = set()

    def say_once(self, notice: str) -> None:
        if notice not in self._said:
            self._said.add(notice)
            say(f"{self._name}: {notice}")

    def select(self, captured: Captured, arch_list: str) -> Selection:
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
        """What the useful extensions are compiled for. Raises if none serves any target."""
        with_code, targets = [s for s in selections if s.codes], self._plan.targets
        useful = [selection for selection in with_code if selection.unserved != targets]
        compiled_for = tidy(t for selection in useful or with_code for t in selection.targets)
        if with_code and not useful:
            raise ArchfitError(
                f"its kernels are written for {join(compiled_for)}, not for {join(targets)}",
                "build it for such a GPU with --archs, or leave it out",
            )
        return compiled_for

    def before_building(
        self, extensions: list[dict[str, Any]], skipped: list[str], arch_list: str
    ) -> None:
        """It runs while pip is still resolving, so a refusal comes before any long build."""
        if self._reviewed == extensions:
            return
        self._reviewed = extensions
        captured = [Captured(**extension) for extension in extensions]
        ours = [extension for extension in captured if extension.for_torch and extension.sources]
        for other in (extension for extension in captured if extension not in ours):
            if other.cuda_sources or not (other.sources or ours):
                how = "calls nvcc itself" if other.sources else "is built by CMake or another tool"
                raise cannot_take_over(f"its extension {other.name} {how}")
        self._declared = sorted(extension.name for extension in ours)
        selections = [self.select(extension, arch_list) for extension in ours]
        if not self._served(selections):
            self._warn_of_no_kernels()
        for command in skipped:
            self.say_once(f"skipping {command}.run, where packages download a prebuilt wheel")
        rows = [
            (extension.name, str(len(extension.sources)), join(selection.targets) or "host")
            for extension, selection in zip(ours, selections, strict=True)
        ]
        if rows:
            header = ("extension", "sources", "for")
            show_table(f"archfit: {self._name}", header, sorted(rows), sys.stderr)

    def after_building(self) -> tuple[Target, ...]:
        """What the package's kernels were compiled for."""
        if self._declared and not self.compiled:
            raise cannot_take_over(f"its build_ext never compiles {', '.join(self._declared)}")
        if not (compiled_for := self._served(list(self.compiled.values()))):
            self._warn_of_no_kernels()
        return compiled_for

    def _warn_of_no_kernels(self) -> None:
        if self._has_cuda_sources and self._plan.cuda:
            self.say_once("warning: it has CUDA sources, but its setup.py compiles none of them")
