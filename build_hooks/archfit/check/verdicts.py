"""Decides whether a package, installed or in a wheel, fits this torch and these GPUs."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import Distribution
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from archfit.check.binaries import (
    device_targets,
    is_intact,
    links_to_torch,
    unresolved_dependencies,
    uses_torch_cxx_abi,
)
from archfit.check.first_import import jit_use_of_installed
from archfit.check.installed import (
    LIBRARY,
    files_in_use,
    files_of,
    listed_files,
    needed_by,
    record_of,
    requirements_of,
)
from archfit.check.receipts import receipt_of
from archfit.gpu.compatibility import reach_of_any
from archfit.gpu.targets import Target, join, normalize_targets, parse_targets
from archfit.probes.machine import Machine
from archfit.probes.torch import describe_recorded
from archfit.rendering.stable_rule import unmet_need
from archfit.support.versions import major_minor

_TORCH_LIBRARIES = ("libc10", "libtorch", "libcudart")
_TORCH_PACKAGES = ("nvidia-", "cuda-bindings", "triton", "pytorch-triton")
_MODULE = re.compile(r"\.(cpython-[\w-]+|abi3)\.so$")


@dataclass(frozen=True)
class Verdict:
    """Says whether a package fits. If `is_known` is false, `reason` is only a suspicion."""

    reason: str = ""  # why the package does not fit; empty if it does
    is_known: bool = True
    needs_another_release: bool = False
    is_uncompiled: bool = False  # the package would compile at its first import

    @property
    def is_misfit(self) -> bool:
        return self.is_known and bool(self.reason)


class FitChecker:
    def __init__(
        self,
        machine: Machine,
        gpus: Sequence[Target],
        installed: Mapping[str, Distribution],
        pending_libraries: Collection[str] = (),
    ) -> None:
        """`pending_libraries` are the file names of libraries that are about to be installed."""
        self._machine, self._gpus, self._installed, self._pending_libraries = (
            machine,
            gpus,
            installed,
            pending_libraries,
        )

    @cached_property
    def _needed_by_torch(self) -> set[str]:
        return {canonicalize_name(needed.name) for needed in needed_by(["torch"], self._installed)}

    def is_part_of_torch(self, name: str) -> bool:
        """Returns whether this package is torch, or one of the GPU libraries that torch requires.

        If torch is not installed yet, the package's name alone decides.
        """
        if not name.startswith(_TORCH_PACKAGES):
            return name == "torch"
        return "torch" not in self._installed or name in self._needed_by_torch

    @cached_property
    def _libraries_in_packages(self) -> set[str]:
        """Returns the file names of the driver and of the libraries in all the packages.

        These never count as missing: a package may load one before its extension, as torch does.
        """
        files = (file for other in self._installed.values() for file in files_of(other, LIBRARY))
        return {"libcuda.so.1", *self._pending_libraries, *(file.name for file in files)}

    def by_recorded_torch(self, record: Mapping[str, Any]) -> Verdict:
        """Checks the installed torch against the one in archfit's record of the build."""
        if not (torch := self._machine.torch):
            return Verdict()
        # In an older record, `stable_abi` can only come from the project's own `record` table.
        if isinstance(stable := record.get("stable_abi"), dict) and "needs_cuda_torch" in stable:

            def cuda_of_driver() -> int | None:
                version = self._machine.driver.version
                return major_minor(version)[0] if version else None

            needed = unmet_need(dict(record), torch.as_recorded, cuda_of_driver)
            return Verdict(f"needs {needed}; this torch is {torch}" if needed else "")
        if record["torch"] and record["torch"] != torch.as_recorded:
            built_for = describe_recorded(record["torch"])
            return Verdict(f"built for torch {built_for}; this is {torch}")
        return Verdict()

    def _by_required_torch(self, distribution: Distribution, binaries: list[Path]) -> Verdict:
        """Checks the installed torch against the requirements of a package that has no record."""
        torch, is_pinned = self._machine.torch, False
        assert torch, "without one, nothing is compared"
        for needed in (r for r in requirements_of(distribution) if r.name.lower() == "torch"):
            if not needed.specifier.contains(torch.version, prereleases=True):
                reason = f"needs torch{needed.specifier}; this is {torch.version}"
                return Verdict(reason, needs_another_release=True)
            is_pinned |= any(clause.operator.startswith("==") for clause in needed.specifier)
        if is_pinned or not any(map(uses_torch_cxx_abi, binaries)):
            return Verdict()
        return Verdict("nothing says which torch it was built for", is_known=False)

    def _by_loader(self, binary: Path, own: Collection[str], has_record: bool) -> Verdict:
        """Checks that the dynamic loader finds the binary's libraries and torch symbols.

        `own` holds the file names of the package's own libraries.
        """
        torch, user = self._machine.torch, self._machine.environment
        folders = [
            *(torch.library_dirs if torch else ()),
            *(torch.nvidia_library_dirs if torch else ()),
        ]
        folders.append(Path(user.prefix, "lib"))
        absent, symbol = unresolved_dependencies(
            binary, folders, user.variables, with_symbols=not has_record
        )
        for name in (
            name for name in absent if name not in own and name not in self._libraries_in_packages
        ):
            # A binary that archfit built passed the load check, so a missing library is a fault.
            # Any other package may need the library only for an optional feature.
            is_known = bool(torch) if name.startswith(_TORCH_LIBRARIES) else has_record
            return Verdict(f"needs {name}, which cannot be found", is_known)
        if symbol and torch and not absent:  # an absent library might have defined it
            return Verdict(f"needs {symbol:.60}, which torch {torch.version} lacks")
        return Verdict()

    def by_gpus(self, targets: Collection[Target], record: Mapping[str, Any]) -> Verdict:
        """Checks that code built for `targets` runs on each of the GPUs.

        If the binaries hold no device code, the record's `compiled_for` is used instead, because
        host code may have a target's limits compiled in.
        """
        targets = targets or parse_targets(" ".join(record.get("compiled_for", ())), "a record")
        if not (targets or (record.get("lacks_kernels") and "cuda" not in record["settings"])):
            return Verdict()
        torch = self._machine.torch
        cuda = (record.get("toolkit") or {}).get("version") or (torch.cuda if torch else None)
        reach = reach_of_any(targets, cuda)
        missed = normalize_targets(
            gpu for gpu in self._gpus if not (targets and gpu.number in reach)
        )
        built_for = join(normalize_targets(targets)) or "no GPU"
        return Verdict(f"built for {built_for}, not for {join(missed)}" if missed else "")

    def _by_first_import(self, distribution: Distribution) -> Verdict | None:
        """Checks whether a package with no torch or GPU binary would compile when imported."""
        modules = jit_use_of_installed(distribution, self._machine.environ).at_import
        if not (modules and self._machine.torch):
            return None
        if (receipt := receipt_of(distribution)) and receipt.asks_for_nothing:
            return Verdict()
        return Verdict(f"not compiled: importing {modules[0]} needs a compiler", is_uncompiled=True)

    def verdict_on(self, distribution: Distribution) -> Verdict | None:
        """Returns the worst verdict on a package, or None if it uses neither torch nor a GPU.

        torch and its own libraries also get None.
        """
        if self.is_part_of_torch(canonicalize_name(distribution.name)):
            return None
        user = self._machine.environment
        binaries = [file for file in files_in_use(distribution, user, LIBRARY) if _is_elf(file)]
        record = record_of(distribution, user) or {}
        for_torch = list(filter(links_to_torch, binaries))
        targets = {binary: device_targets(binary) for binary in binaries}
        for binary in (*for_torch, *(listed_files(distribution, r"\.so$") if record else ())):
            if not is_intact(binary):
                return Verdict(f"{binary.name} is missing or damaged")
        # A damaged module may not show whether it used torch or a GPU, so it is only a suspicion.
        own_modules = listed_files(distribution, rf"(\.{re.escape(user.abi)}|\.abi3)\.so$")
        damaged = (module.name for module in own_modules if not is_intact(module))
        unknown = next((Verdict(f"{n} is missing or damaged", False) for n in damaged), None)
        if not (record or for_torch or any(targets.values())):
            return unknown or self._by_first_import(distribution)
        verdicts = [unknown] if unknown else []
        if record.get("is_outdated"):
            record = {}
            verdicts += [] if binaries else [Verdict("its binaries are gone from its checkout")]
        if self._machine.torch is None and (record.get("torch") or for_torch):
            verdicts.append(Verdict("it needs torch, and none is installed", is_known=False))
        elif record:
            verdicts.append(self.by_recorded_torch(record))
        elif for_torch:
            verdicts.append(self._by_required_torch(distribution, for_torch))
        verdicts.append(self.by_gpus(set().union(*targets.values()), record))
        for binary in (binary for binary in binaries if targets[binary] and not record):
            # This is only a suspicion: the package may have a binary for each GPU generation.
            if reason := self.by_gpus(targets[binary], {}).reason:
                verdicts.append(Verdict(f"{binary.name} is {reason}", is_known=False))
        if not any(verdict.is_misfit for verdict in verdicts):
            # A package may hold a library for each CUDA, and choose among them as it runs.
            modules = (b for b in binaries if targets[b] and _MODULE.search(b.name))
            own = {binary.name for binary in binaries}
            loaded = binaries if record else dict.fromkeys([*for_torch, *modules])
            verdicts += (self._by_loader(binary, own, bool(record)) for binary in loaded)
        return max(verdicts, key=lambda verdict: (verdict.is_misfit, bool(verdict.reason)))


def _is_elf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(6) == b"\x7fELF\x02\x01"
