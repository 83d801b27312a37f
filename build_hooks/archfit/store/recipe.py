"""Computes a build's recipe: the sources, flags and targets by which the store looks it up.

A recipe holds no path of this machine, and holds flags only as hashes.
"""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from archfit.compiling.view import OUTSIDE, in_view
from archfit.config.declarations import Extension, Source
from archfit.config.flags import with_header_paths, without_threads
from archfit.gpu.targets import join
from archfit.planning.plan import Plan
from archfit.planning.source_files import source_files
from archfit.planning.units import units_of
from archfit.probes.compiler import FLAG_VARIABLES
from archfit.rendering.renderer import Renderer
from archfit.support.files import digest_bytes, digest_of

Part = TypeVar("Part", Extension, Source)

SITE = f"{OUTSIDE}/site"
_SHOWN = ("Python", "torch", "targets", "toolkit", "processor")  # other fields are hashed


def portable_name(plan: Plan, path: str) -> str:
    """Returns a name for the path that is the same on every node.

    That is its name in the compilers' view, or one under `SITE` for a file in site-packages.
    """
    name = in_view(plan, Path(path)) if path.startswith("/") else path
    for site in plan.environment.sites[:1]:
        if name.startswith("/") and Path(name).is_relative_to(site):
            return str(SITE / Path(name).relative_to(site))
    return name


def _portable(plan: Plan, extension: Extension) -> Extension:
    """Returns the extension with portable names for its sources and search folders.

    Paths that end up in the binary, such as those in a macro or an rpath, are left as they are.
    """
    name = functools.partial(portable_name, plan)

    def with_portable_flags(part: Part) -> Part:
        return replace(
            part,
            cxx_flags=tuple(with_header_paths(part.cxx_flags, name)),
            nvcc_flags=tuple(with_header_paths(without_threads(part.nvcc_flags), name)),
        )

    return replace(
        with_portable_flags(extension),
        sources=tuple(
            replace(with_portable_flags(s), path=name(s.path)) for s in extension.sources
        ),
        include_dirs=tuple(map(name, extension.include_dirs)),
        library_dirs=tuple(map(name, extension.library_dirs)),
        dlink_flags=tuple(
            f"-L{name(flag[2:])}" if flag[:2] == "-L" else flag for flag in extension.dlink_flags
        ),
    )


@functools.cache
def _archfit_digest() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*"))
    kept = (file for file in files if file.is_file() and file.suffix != ".pyc")
    return digest_of([digest_bytes(file.read_bytes()) for file in kept])


def _tuning_request(plan: Plan) -> list[object]:
    """Returns all that could decide a tuning run's winners, since they are not known yet."""
    settings, root = plan.settings, plan.project.root
    files = [*map(root.joinpath, source_files(plan.project)), *filter(None, [settings.tune_cases])]
    return [
        (settings.tune, settings.tune_budget, settings.tune_samples, settings.tune_seed),
        sorted({gpu.name for gpu in plan.gpus}),
        [digest_bytes(file.read_bytes()) for file in files],
    ]


def node_recipe_of(plan: Plan) -> dict[str, str]:
    """Returns the part of a recipe that depends on the node and not on the package."""
    return {
        "Python": plan.tools.python_abi,
        "torch": str(plan.torch or ""),
        "targets": join(plan.targets),
        "toolkit": plan.toolkit_version or "",
    }


def recipe_of(plan: Plan) -> dict[str, str]:
    config = plan.project.config
    facts: dict[str, object] = {
        **node_recipe_of(plan),
        "release of archfit": _archfit_digest(),
        **{f"value of {name}": plan.environ.get(name, "").strip() for name in FLAG_VARIABLES},
        "value of repairs": plan.settings.repairs,
        "value of lean-headers": plan.settings.lean_headers,
        "value of CXX": (plan.compiler.flags, plan.cuda_host_compiler.flags),
        **{f"value of the option {name}": value for name, value in plan.options.items()},
        **{f"set of sources or flags for {e.name}": _portable(plan, e) for e in config.extensions},
        "[tool.archfit] table": replace(config, extensions=()),
        "tuning": (plan.tuning, plan.settings.tune != "off" and _tuning_request(plan)),
    }
    facts["processor"] = plan.limits.cpu_model if "=native" in repr(facts) else ""
    facts["rendered source"] = Renderer(plan).texts(units_of(plan))
    return {k: str(v) if k in _SHOWN else digest_of(k, repr(v))[:32] for k, v in facts.items()}


def differences(stored: Mapping[str, str], here: Mapping[str, str]) -> Iterator[str]:
    """Yields each difference between two recipes, worded to follow "a stored build"."""
    for label, ours in here.items():
        if (theirs := stored.get(label, "")) != ours and label in _SHOWN:
            yield f"is for {label} {theirs or 'none'}, and this node has {ours or 'none'}"
        elif theirs != ours:
            yield f"was built with another {label}"
