"""Tracks the repairs that a build's failures have called for, and decides which steps get each.

A step gets a repair if it failed without it, or if any step did and this step's sources match the
repair's `sign` pattern. So one failure saves the other sources from failing too, and the result
does not depend on which step ran first.

A match is only a guess. It is ignored if the source defines or tests the repair's names itself, or
once the source has failed for a reason that no further repair explains.
"""

import os
import re
import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from archfit.compiling.repairs.catalogue import Repair, catalogue, repairs_for
from archfit.compiling.step import Outcome, Step
from archfit.compiling.view import OUTSIDE, REPAIRS_IN_VIEW, View
from archfit.config.flags import header_folders
from archfit.support.console import say

_INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">\n]+)', re.M)
_DEFINED_OR_TESTED = re.compile(r"(?:#\s*(?:define|undef|ifn?def)|\bdefined)[\s(]+(\w+)")


def with_repairs(step: Step, names: Iterable[str]) -> Step:
    """Returns the step with the named repairs' flags and include folders.

    The folders come first, so that a repair's headers can extend the real ones with #include_next.
    """
    repairs = [catalogue()[name] for name in sorted(names)]
    folders = (f"-I{REPAIRS_IN_VIEW}/{repair.name}" for repair in repairs if repair.has_headers)
    kept = (f for f in step.flags if not any(f in repair.dropped_flags for repair in repairs))
    added = (flag for repair in repairs for flag in repair.flags)
    flags = (*folders, *kept, *added)
    return replace(step, flags=flags, repairs=tuple(repair.name for repair in repairs))


def repair_names(repairs: Mapping[str, Iterable[str]]) -> list[str]:
    """Returns the sorted names of all repairs, given those of each step by its output."""
    return sorted({name for names in repairs.values() for name in names})


class RepairTracker:
    def __init__(self, view: View, is_on: bool) -> None:
        self._view, self._is_on = view, is_on
        self._failed_without: dict[Repair, set[str]] = defaultdict(set)  # the failed steps' outputs
        self._guessed_wrong: set[str] = set()  # the outputs of steps that get no repair by guess
        self._files: dict[str, tuple[str, list[str]]] = {}
        self._signs: dict[tuple[str, str], tuple[bool, bool]] = {}
        self._lock = threading.Lock()

    def can_repair(self, outcome: Outcome) -> bool:
        """Returns whether the failure calls for a repair that its step does not have yet."""
        cures = repairs_for(outcome.step.kind, outcome.printed) if self._is_on else []
        return any(cure.name not in outcome.step.repairs for cure in cures)

    def learn(self, failure: Outcome) -> bool:
        """Records the repairs that a failure calls for. Returns whether any is new to the build."""
        step, known = failure.step, len(self._failed_without)
        with self._lock:
            if not self.can_repair(failure):
                self._guessed_wrong.add(step.output)
            for repair in repairs_for(step.kind, failure.printed) if self._is_on else ():
                if repair not in self._failed_without:
                    say(f"repairing {step.label} with {repair.name}: {repair.cause}")
                self._failed_without[repair].add(step.output)
            return len(self._failed_without) > known

    def applied_to(self, step: Step) -> Step:
        """Returns the step with all repairs that apply to it so far. `step` must have none yet."""
        with self._lock:
            known = [(r, step.output in outputs) for r, outputs in self._failed_without.items()]
        return with_repairs(
            step,
            (
                repair.name
                for repair, has_failed in known
                if step.kind in repair.kinds and (has_failed or self._seems_to_need(step, repair))
            ),
        )

    def _read(self, name: str) -> tuple[str, list[str]]:
        """Returns a file's text and the names that it includes."""
        if name not in self._files:
            text = Path(self._view.path(name)).read_text("latin-1")
            self._files[name] = text, _INCLUDE.findall(text)
        return self._files[name]

    def own_files(self, step: Step) -> list[str]:
        """Returns the source and the package's headers, as far as plain #includes show them."""
        folders = [f for f in header_folders(step.flags) if not f.startswith((f"{OUTSIDE}/", "/"))]
        files = [name for name in step.inputs if os.path.isfile(self._view.path(name))]
        for name in files:
            for header in self._read(name)[1]:
                places = (os.path.join(f, header) for f in (os.path.dirname(name), *folders))
                found = (
                    p for p in map(os.path.normpath, places) if os.path.isfile(self._view.path(p))
                )
                files += [path] if (path := next(found, name)) not in files else []
        return files

    def _seems_to_need(self, step: Step, repair: Repair) -> bool:
        """Guesses from a step's own files whether it needs the repair.

        Missing a need is harmless: it costs one failed compile.
        """
        if step.kind.endswith("link") or step.output in self._guessed_wrong:
            return False
        files = self.own_files(step)
        for name in (name for name in files if (name, repair.name) not in self._signs):
            text = self._read(name)[0]
            own = set(repair.names).intersection(_DEFINED_OR_TESTED.findall(text))
            self._signs[name, repair.name] = bool(repair.sign.search(text)), bool(own)
        signs = [self._signs[name, repair.name] for name in files]
        return any(shown for shown, _ in signs) and not any(own for _, own in signs)
