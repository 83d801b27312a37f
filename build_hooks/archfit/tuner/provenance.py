"""Hashes the winners' sources for a lock, to tell later whether they have changed.

A lock outlives its toolkit and host compiler, so it cannot hold the hash of a binary. It holds the
hashes of what the preprocessor read for the winners on their target, except the toolchain's
headers.
"""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path, PurePath

from archfit.compiling.cache.snapshot import search_folders
from archfit.compiling.runner import Runner
from archfit.compiling.view import OUTSIDE, RENDERED, SHARED_TORCH_HEADERS
from archfit.config.declarations import Tunable
from archfit.config.flags import response_files, with_header_paths
from archfit.config.lock import Choice, TuningTable, Verified
from archfit.gpu.targets import normalize_targets
from archfit.planning.candidates import TunableOnTarget, in_groups
from archfit.planning.source_files import tunable_source
from archfit.planning.units import Unit, candidate_unit, rendered_headers
from archfit.rendering.renderer import DEVICE_CONFIG, Renderer
from archfit.support.files import digest_of, digest_source

_HASH_LENGTH = 32
# These folders may belong to a conda environment, and then hold other packages' headers too.
_SHARED_FOLDERS = (f"{OUTSIDE}/toolkit/", f"{OUTSIDE}/{SHARED_TORCH_HEADERS}/")
_SEARCH_VARIABLES = ("CPATH", "CPLUS_INCLUDE_PATH", "C_INCLUDE_PATH")


def required_checks(tunable: Tunable) -> Verified:
    """Returns what a winner must pass: the checks, and a hash of the functions and tolerances."""
    criteria = (tunable.inputs, tunable.reference, tunable.bind, tunable.rtol, tunable.atol)
    return Verified(digest_of(*criteria)[:_HASH_LENGTH], tunable.checks)


def _toolchain_folders(runner: Runner) -> list[Path]:
    plan = runner.plan
    folders = [plan.toolkit.include] if plan.toolkit and plan.toolkit.include else []
    if shared := plan.torch and plan.torch.shared_include:
        folders += [shared / name for name in ("ATen", "c10", "torch", "pybind11")]
    with runner.context() as context:
        for compiler in {plan.compiler, plan.cuda_host_compiler}:
            # Flags such as --sysroot are kept, but the user's own include folders are not.
            command = with_header_paths([*compiler.command, *plan.flags.cxx], lambda _: os.devnull)
            command += ["-x", "c++", "-E", "-v", os.devnull]
            printed = context.run(command, dict.fromkeys(_SEARCH_VARIABLES, "")).stderr
            folders += map(Path, search_folders(printed))
    return [folder.resolve() for folder in folders]


def _file_hashes(runner: Runner, names: Iterable[str]) -> dict[str, str]:
    """Returns the hashes of those files that are not the toolchain's, by name.

    A file outside the project is listed by its base name, since a lock holds no machine's paths.
    """
    toolchain = _toolchain_folders(runner)
    digests: dict[str, set[str]] = {}
    for name in names:
        path = runner.real_path(name)
        is_outside = os.path.isabs(name) or name.startswith(_SHARED_FOLDERS)
        if is_outside:
            spellings = (path.resolve(), Path(os.path.normpath(path)))
            is_toolchains = any(p.is_relative_to(folder) for p in spellings for folder in toolchain)
        else:
            is_toolchains = name.startswith(f"{OUTSIDE}/")
        if not is_toolchains and os.path.isfile(path):
            shown = path.name if is_outside else os.path.normpath(name)
            digests.setdefault(shown, set()).add(digest_source(path))
    return {name: digest_of(*sorted(found))[:_HASH_LENGTH] for name, found in digests.items()}


def table_for(
    runner: Runner, on_target: TunableOnTarget, device: str, choices: Sequence[Choice]
) -> TuningTable:
    """Returns a lock's table for these choices, with the hashes of the current sources."""
    table, tunable = TuningTable(device, "", tuple(choices)), on_target.tunable
    # The target is hashed as if it were built alone, so that merging locks or picking some of their
    # targets changes nothing.
    alone = replace(
        on_target, targets=normalize_targets(replace(t, ptx=False) for t in on_target.targets)
    )
    plan = replace(
        runner.plan,
        targets=alone.targets or runner.plan.targets,
        tuning={alone.name: {alone.key: table}},
    )
    extension, source = tunable_source(plan.project, alone.name)

    def units(group: int) -> list[Unit]:
        groups = in_groups(map(alone.candidate, table.winners), group)
        return [candidate_unit(extension, source, alone, members) for members in groups]

    headers, grouped = rendered_headers(plan), units(tunable.group)
    runner.render(plan, [*headers, *grouped])
    read = runner.headers_read(list(map(runner.step_for, grouped)))

    rendered = {PurePath(name).name for name in read if name.startswith(RENDERED)}
    texts = Renderer(plan).texts([*(h for h in headers if h.name in rendered), *units(1)])
    # archfit's part of the header changes between releases, which must not make a lock stale.
    added = Renderer(replace(plan, targets=alone.targets)).added_to_device_config()
    texts[DEVICE_CONFIG] = "\n".join(added) if DEVICE_CONFIG in rendered else ""
    flags = extension.nvcc_flags if tunable.on_gpu else extension.cxx_flags
    macros = (*extension.define_macros, *(extension.cuda_macros if plan.cuda else ()))
    return replace(
        table,
        source=digest_of(sorted(texts.values()), flags, macros, extension.openmp)[:_HASH_LENGTH],
        files=_file_hashes(runner, {*read, *response_files(flags)}),
    )


def what_changed(locked: TuningTable, now: TuningTable) -> str | None:
    """Returns a phrase that says which sources differ between two tables, or None."""
    before, after = locked.files or {}, now.files or {}
    # Files are compared by base name and content, since a library's headers may be inside the
    # project on one machine and outside it on another.
    old, new = ({(PurePath(n).name, d): n for n, d in files.items()} for files in (before, after))
    changed = sorted({(old | new)[file] for file in old.keys() ^ new.keys()})
    if not changed and locked.source == now.source:
        return None
    more = f" and {len(changed) - 3} more" if len(changed) > 3 else ""
    return f"{', '.join(changed[:3]) + more or 'its template or flags'} changed"
