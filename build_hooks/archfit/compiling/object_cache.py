"""Finds a step's output by the content of everything it read, wherever that lies now."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from archfit.compiling.step import Step, dependencies_of
from archfit.compiling.store import Store
from archfit.support.files import digest_bytes, digest_of, write_atomically

# Raise it whenever an entry's header changes: other releases of archfit share the cache.
_ENTRY_LAYOUT = 1


class ObjectCache:
    def __init__(self, store: Store, build_dir: Path) -> None:
        self._store = store
        self._build_dir = build_dir
        self._digests: dict[str, str | None] = {}
        self._listings: dict[Path, dict[str, list[str]]] = {}

    def _digest(self, path: str) -> str | None:
        if path not in self._digests:
            try:
                with open(path, "rb") as file:
                    self._digests[path] = digest_bytes(file.read())[:32]
            except OSError:
                self._digests[path] = None
        return self._digests[path]

    def _listing(self, directory: Path) -> dict[str, list[str]]:
        if directory not in self._listings:
            by_name = self._listings[directory] = defaultdict(list)
            for folder, subfolders, names in os.walk(directory):
                subfolders[:] = [s for s in subfolders if _may_hold_headers(Path(folder, s))]
                for name in names:
                    by_name[name].append(os.path.join(folder, name))
        return self._listings[directory]

    def _namesakes(self, step: Step, dependencies: Iterable[str]) -> list[str]:
        """Project files named like a dependency: a new one may be found in its place."""
        names = set(map(os.path.basename, dependencies))
        listings = map(self._listing, step.header_dirs)
        paths = (path for listing in listings for name in names for path in listing.get(name, ()))
        return sorted(set(map(step.roots.hide, paths)))

    def _key(self, step: Step) -> str:
        return digest_of(
            _ENTRY_LAYOUT, step.identity, [self._digest(str(path)) for path in step.inputs]
        )

    def restore(self, step: Step) -> str | None:
        """Puts the output in place, and returns what the compiler printed; None on a miss."""
        if not step.cacheable:
            return None
        for path, header, payload in self._store.entries("objects", self._key(step)):
            read = header["read"]
            unchanged = all(self._digest(step.roots.reveal(p)) == d for p, d in read.items())
            if unchanged and header["namesakes"] == self._namesakes(
                step, [*read, *header["probed"]]
            ):
                write_atomically(self._build_dir / step.output, payload, header["mode"])
                self._store.mark_used(path)
                return str(header["printed"])
        return None

    def publish(self, step: Step, printed: str, started: float) -> None:
        if not step.cacheable:
            return
        dependencies = dependencies_of(step, self._build_dir)
        read = {step.roots.hide(path): self._digest(path) for path in dependencies}
        # A file that was edited during the build may not be what the compiler saw.
        if None in read.values() or any(os.stat(path).st_ctime > started for path in dependencies):
            return
        output = self._build_dir / step.output
        probed = sorted(
            _probed_headers(
                p for p in dependencies if p.startswith(tuple(map(str, step.header_dirs)))
            )
        )
        header = {
            "read": read,
            "probed": probed,
            "namesakes": self._namesakes(step, [*read, *probed]),
            "mode": output.stat().st_mode & 0o777,
            "printed": printed,
        }
        self._store.put(
            "objects",
            self._key(step),
            digest_of(read, header["namesakes"]),
            header,
            output.read_bytes(),
        )


def _probed_headers(paths: Iterable[str]) -> set[str]:
    """The names in these files' `__has_include`s. One that was absent is no dependency."""
    pattern = r"""__has_include\s*\(\s*["<]([^">]+)"""
    return {
        name for p in paths for name in re.findall(pattern, Path(p).read_text(errors="replace"))
    }


def _may_hold_headers(folder: Path) -> bool:
    is_environment = (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists()
    return not (folder.name.startswith(".") or folder.name == "build" or is_environment)
