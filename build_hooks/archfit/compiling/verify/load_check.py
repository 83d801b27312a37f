"""Checks that new binaries load in the user's interpreter, with the user's torch.

The check needs no GPU: loading runs no kernel and does not start the driver.
"""

import json
import os
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from archfit.compiling.verify import load_child
from archfit.compiling.verify.dependencies import library_defining
from archfit.compiling.verify.load_errors import SKIP_HINT, explain, missing_library
from archfit.config.declarations import Extension
from archfit.planning.plan import Plan
from archfit.probes.libraries import DRIVER
from archfit.support.errors import ArchfitError
from archfit.support.files import write_atomically
from archfit.support.processes import Lifeline, ProcessResult, describe_exit, run

_SECONDS = 600  # importing torch from a cluster's file system can take minutes
_DRIVER_FILE = "libcuda.so.1"


@dataclass(frozen=True)
class Binary:
    extension: Extension
    path: Path

    @property
    def uses_origin(self) -> bool:
        """Whether it mentions $ORIGIN, and so may find some libraries only once it is installed."""
        return b"$ORIGIN" in (data := self.path.read_bytes()) or b"${ORIGIN}" in data


def _link_flags(plan: Plan, extension: Extension) -> list[str]:
    return [*extension.link_flags, *plan.flags.link]


def _stand_ins(plan: Plan, binary: Binary) -> dict[str, str]:
    """Returns the libraries that the check may preload if the loader cannot find them.

    They are the driver's stub and libraries that the installed package may have, by file name.
    """
    extension, root = binary.extension, plan.project.root
    flags = _link_flags(plan, extension)
    folders = [*extension.library_dirs, *(flag[2:] for flag in flags if flag.startswith("-L"))]
    folders += [os.path.dirname(flag) for flag in flags if ".so" in flag and flag[0] != "-"]
    found: dict[str, str] = {}
    for folder in (root / name for name in reversed(folders)):
        if plan.toolkit and folder.resolve() in plan.toolkit.library_dirs:
            continue  # no package loads these, and a downloaded toolkit is temporary
        # A package may load such libraries itself before its extension, as torch does.
        is_in_site_packages = {"site-packages", "dist-packages"} & set(folder.resolve().parts)
        is_in_project = extension.has_complete_flags and folder.is_relative_to(root)
        if is_in_site_packages or is_in_project or binary.uses_origin:
            found |= {file.name: str(file) for file in folder.glob("*.so*")}
    if driver := plan.cuda_libraries.get(DRIVER):
        found[_DRIVER_FILE] = str(min(driver.directory.glob("libcuda.so*"), default=_DRIVER_FILE))
    return found


def _unproven(name: str, reason: str) -> str:
    return f"warning: cannot prove here that {name} loads: {reason}"


def _review_report(
    plan: Plan, binary: Binary, report: Mapping[str, Any], printed: str
) -> list[str]:
    """Returns the notices for one binary's load report, or raises if the binary is faulty."""
    name = binary.extension.name
    if "error" not in report:
        ending = describe_exit(report.get("status", 0))
        lines = [line for line in printed.splitlines() if line and not line.startswith("frame #")]
        cause = "\n  ".join([f"loading it {ending}", *lines[-4:]])
        if "ASan runtime does not come first" in printed:
            return [_unproven(name, "it needs AddressSanitizer's runtime in LD_PRELOAD")]
        if plan.cuda and not plan.gpus and "cuda" in printed.lower():
            return [_unproven(name, f"it seems to need a GPU as it loads; {cause}")]
        raise ArchfitError(
            f"{name} was built, but {cause}",
            f"correct the code that runs as it loads, such as a global's constructor; {SKIP_HINT}",
        )
    if error := report["error"]:
        if "undefined symbol" in error and any(
            "undefs" in flag or "ignore-all" in flag for flag in _link_flags(plan, binary.extension)
        ):
            return [_unproven(name, f"another module must supply {error.rpartition(' ')[2]}")]
        symbol = re.search(r"undefined symbol: ([^\s,]+)", error)
        if symbol and (supplier := library_defining(symbol[1], plan.dependency_files)):
            return [_unproven(name, f"its package must first load {supplier}, from a dependency")]
        library = missing_library(error)
        if library == _DRIVER_FILE or (library and binary.uses_origin):
            return [_unproven(name, f"it needs {library}, which must be there when it runs")]
        raise explain(plan, binary.extension, error, list(map(Path, report["loaded"])))
    return [
        f"{name} loads with the toolkit's stub of {library}; where it runs, it needs a driver"
        if library == _DRIVER_FILE
        else f"{name} loads once {library} is found; its package must load or hold that"
        for library in report["stand_ins"]
    ]


class Loader:
    """Runs load_child.py, which can be started early to import torch while the compilers run."""

    def __init__(self, plan: Plan, scratch: Path) -> None:
        self._listing = scratch / "load-check.json"  # the list is too long for a command line
        self._plan, self._lifeline, self._pool = plan, Lifeline(), ThreadPoolExecutor(1)
        self._child: Future[ProcessResult] | None = None

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *_: object) -> None:
        with self._lifeline:
            self._lifeline.cut()
            self._pool.shutdown()

    def start(self) -> None:
        plan = self._plan
        if self._child or not plan.settings.load_check:
            return
        self._listing.unlink(missing_ok=True)
        script = [load_child.__file__, str(self._listing), *(["torch"] if plan.torch else [])]
        # torch could autoload an installed copy of this package, whose operators would clash.
        variables = {**plan.environment.variables, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
        command = [str(plan.environment.python), "-W", "ignore", *script]
        self._child = self._pool.submit(run, command, variables, None, lifeline=self._lifeline)

    def _load(self, plan: Plan, binaries: Sequence[Binary]) -> ProcessResult:
        if self._child and self._child.done():  # it died while waiting, perhaps out of memory
            self._child = None
        self.start()
        assert self._child
        listed = [
            {"name": b.extension.name, "path": str(b.path), "stand_ins": _stand_ins(plan, b)}
            for b in binaries
        ]
        write_atomically(self._listing, json.dumps(listed).encode())
        if wait([self._child], _SECONDS).not_done:
            return ProcessResult(failure=f"gave no answer within {_SECONDS} s", status=1)
        return self._child.result()

    def check(self, plan: Plan, binaries: Sequence[Binary]) -> list[str]:
        """Loads the binaries, raises if one fails, and returns notices of what went unchecked."""
        names = ", ".join(binary.extension.name for binary in binaries)
        if not binaries:
            return []
        if not plan.settings.load_check:
            return [f"load-check is off, so nothing has proven that {names} loads"]
        done = self._load(plan, binaries)
        lines = (line.partition(load_child.MARK) for line in done.stdout.splitlines())
        reports = {r["name"]: r for r in (json.loads(text) for _, mark, text in lines if mark)}
        if not reports:
            last_line = done.stderr.strip().rpartition("\n")[2] or done.failure
            what = "import torch" if plan.torch else "load a library"
            return [_unproven(names, f"{plan.environment.python} cannot {what}: {last_line}")]
        return [
            notice
            for binary in binaries
            for notice in _review_report(
                plan, binary, reports.get(binary.extension.name, {}), done.stderr
            )
        ]


def check_loading(plan: Plan, binaries: Sequence[Binary], scratch: Path | None = None) -> list[str]:
    if not binaries:
        return []
    with Loader(plan, scratch or binaries[0].path.parent) as loader:
        return loader.check(plan, binaries)
