"""What the failures of one build have taught, and which steps each lesson applies to.

A step gets a repair if it failed for want of it, or if any step did and its own text shows the
repair's sign. So one failure spares the other sources theirs, a source that has no use for a
repair never sees it, and the result does not depend on which step ran first.
"""

import os
import re
import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from archfit.compiling.repairs.catalogue import Repair, catalogue, cures_for
from archfit.compiling.step import Outcome, Step
from archfit.compiling.view import OUTSIDE, REPAIRS_IN_VIEW, View
from archfit.config.flags import header_folders
from archfit.support.console import say

_INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">\n]+)', re.M)


def with_repairs(step: Step, names: Iterable[str]) -> Step:
    """A repair's headers come first, so that they can add to the real ones with #include_next."""
    repairs = [catalogue()[name] for name in sorted(names)]
    folders = (f"-I{REPAIRS_IN_VIEW}/{repair.name}" for repair in repairs if repair.has_headers)
    kept = (f for f in step.flags if not any(f in repair.dropped_flags for repair in repairs))
    added = (flag for repair in repairs for flag in repair.flags)
    flags = (*folders, *kept, *added)
    return replace(step, flags=flags, repairs=tuple(repair.name for repair in repairs))


def names_of(repairs: Mapping[str, Iterable[str]]) -> list[str]:
    """`repairs` are those of each step, by its output."""
    return sorted({name for names in repairs.values() for name in names})


class Lessons:
    def __init__(self, view: View, is_on: bool) -> None:
        self._view, self._is_on = view, is_on
        self._failed_for: dict[Repair, set[str]] = defaultdict(set)  # the outputs of those steps
        self._files: dict[str, tuple[str, list[str]]] = {}
        self._signs: dict[tuple[str, str], bool] = {}
        self._lock = threading.Lock()

    def can_cure(self, outcome: Outcome) -> bool:
        """Whether the failure calls for a repair that its step does not have yet."""
        cures = cures_for(outcome.step.kind, outcome.printed) if self._is_on else []
        return any(cure.name not in outcome.step.repairs for cure in cures)

    def learn(self, failure: Outcome) -> bool:
        """Returns whether the build has learned of a new repair."""
        step, known = failure.step, len(self._failed_for)
        with self._lock:
            for repair in cures_for(step.kind, failure.printed) if self._is_on else ():
                if repair not in self._failed_for:
                    say(f"repairing {step.label} with {repair.name}: {repair.cause}")
                self._failed_for[repair].add(step.output)
            return len(self._failed_for) > known

    def applied_to(self, step: Step) -> Step:
        """`step` has no repair yet."""
        with self._lock:
            lessons = [(r, step.output in outputs) for r, outputs in self._failed_for.items()]
        return with_repairs(
            step,
            (
                repair.name
                for repair, has_failed in lessons
                if step.kind in repair.kinds and (has_failed or self._shows_sign(step, repair))
            ),
        )

    def _read(self, name: str) -> tuple[str, list[str]]:
        if name not in self._files:
            text = Path(self._view.path(name)).read_text("latin-1")
            self._files[name] = text, _INCLUDE.findall(text)
        return self._files[name]

    def _shows_sign(self, step: Step, repair: Repair) -> bool:
        """Looks in the source and the package's own headers. A miss costs one failed compile."""
        if step.kind in ("link", "device link"):
            return False
        folders = [f for f in header_folders(step.flags) if not f.startswith((f"{OUTSIDE}/", "/"))]
        waiting = [name for name in step.inputs if os.path.isfile(self._view.path(name))]
        seen = set(waiting)
        for name in waiting:
            text, included = self._read(name)
            if (key := (name, repair.name)) not in self._signs:
                self._signs[key] = bool(repair.sign.search(text))
            if self._signs[key]:
                return True
            for header in included:
                places = (os.path.join(f, header) for f in (os.path.dirname(name), *folders))
                found = (p for p in places if os.path.isfile(self._view.path(p)))
                if (path := os.path.normpath(next(found, name))) not in seen:
                    seen.add(path)
                    waiting += [path] if os.path.isfile(self._view.path(path)) else []
        return False
