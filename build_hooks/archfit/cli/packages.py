"""The commands that install and check other people's packages, and manage the wheel store.

The commands' docstrings are their `--help` texts.
"""

import argparse
import datetime
import math
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from packaging.utils import canonicalize_name

from archfit.config.project import Project
from archfit.config.settings import FIELDS, Given, resolve_settings
from archfit.gpu.targets import normalize_targets
from archfit.support.console import say, show_table
from archfit.support.errors import ArchfitError
from archfit.support.secrets import watch_for

if TYPE_CHECKING:
    from archfit.install.commands import Request

# Matches the `-C` keys that are meant for another build backend, such as --build-option,
# cmake.args and setuptools' editable-mode.
_FOR_A_BACKEND = re.compile(r"-.*|.*\..*|editable[-_]mode|verbose|quiet")
_DAY = 86_400


def _request(args: argparse.Namespace, given: Given) -> tuple["Request", dict[str, Any]]:
    """Returns the install request, and the `-C` values whose keys are not archfit's settings."""
    from archfit.install.changes import parse_changes
    from archfit.install.commands import Request

    given, config, for_pip = dict(given), dict[str, list[str]](), []
    for pair in args.config_settings:
        key, has_value, value = pair.partition("=")
        if not has_value:
            raise ArchfitError(f"cannot use -C {key}", "write it as -C KEY=VALUE")
        watch_for(key, value)
        if not _FOR_A_BACKEND.fullmatch(key):
            given[key] = value
        if key not in FIELDS:
            config.setdefault(key, []).append(value)
            for_pip.append(f"--config-settings={pair}")
    request = Request(
        [*for_pip, *args.for_pip],
        given,
        args.as_is,
        getattr(args, "reinstall", False),
        changes=parse_changes(args.patch, args.env),
        uses_sources=not args.no_sources,
    )
    return request, {key: values if values[1:] else values[0] for key, values in config.items()}


def _require_arguments(args: argparse.Namespace) -> None:
    if not args.for_pip:
        raise ArchfitError("no requirement is named", "name a package, a path, a URL or -r FILE")


def install(args: argparse.Namespace, given: Given) -> None:
    """install packages with pip, compiling their CUDA extensions for this machine"""
    from archfit.install.changes import require_known
    from archfit.install.commands import rebuild, run_pip

    request, config = _request(args, given)
    rebuilt = set(map(canonicalize_name, args.rebuild))
    require_known(request.changes, rebuilt or request.changes)
    for name in args.rebuild:
        rebuild(name, replace(request, arguments=args.for_pip, config=config))
    if not args.rebuild:
        _require_arguments(args)
        run_pip("install", request)


def wheel(args: argparse.Namespace, given: Given) -> None:
    """build packages as `archfit install` does, but save the wheels and install nothing"""
    from archfit.install.commands import run_pip

    _require_arguments(args)
    args.for_pip.insert(0, "--no-deps")
    run_pip("wheel", _request(args, given)[0])


def check(args: argparse.Namespace, given: Given) -> int:
    """list the installed extensions that were built for another torch or other GPUs"""
    from archfit.check.report import check as report
    from archfit.install.node import open_node

    with open_node(given) as node:
        has_named_gpus = given.get("archs") or given.get("lock")
        visible = (
            ()
            if has_named_gpus
            else normalize_targets(gpu.target for gpu in node.machine.driver.gpus)
        )
        return 0 if report(node.machine, visible or node.asked_gpus) else 1


def store(args: argparse.Namespace, given: Given) -> int:
    """list or prune the wheel store, a directory of builds that machines share"""
    from archfit.store.entries import all_entries, prune

    root = resolve_settings(Project(Path.cwd()), given, os.environ, Path.cwd()).wheel_store
    if root is None or not root.is_dir():
        problem = f"there is no store in {root}" if root else "no store is named"
        raise ArchfitError(problem, "name it with --wheel-store or ARCHFIT_WHEEL_STORE")
    if args.action == "prune":
        if not (args.older_than is not None and 0 <= args.older_than < math.inf):
            raise ArchfitError(
                "prune needs an age of 0 days or more",
                "add --older-than DAYS; 0 removes every build",
            )
        freed, failures = prune(root, args.older_than * _DAY)
        for error in failures:
            say(f"cannot remove {error.filename}: {error.strerror}")
        say(f"freed {freed / 1e6:.1f} MB in {root}")
        return 1 if failures else 0
    rows = []
    for path, entry in all_entries(root):
        status, keys = path.stat(), ("targets", "toolkit", "torch", "Python")
        facts = [entry.recipe[key] for key in keys] if entry else ["damaged", "", "", ""]
        used = datetime.date.fromtimestamp(status.st_mtime)
        rows.append((path.parent.name, *facts, f"{status.st_size / 1e6:.1f}", str(used)))
    header = ("package", "targets", "toolkit", "torch", "Python", "MB", "last used")
    show_table(str(root), header, rows)
    return 0
