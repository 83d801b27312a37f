"""The commands that write a lock file. Their docstrings are their `--help` texts."""

import argparse
from dataclasses import replace
from pathlib import Path

from archfit.cli.projects import inputs_with_optional_project, reviewed_plan
from archfit.config.loading import is_project
from archfit.config.lock import Lock, read_lock
from archfit.config.lock_merging import merge_locks
from archfit.config.lock_writing import LOCK_FILE, require_lock_or_nothing, write_lock
from archfit.config.settings import PYPROJECT, Given
from archfit.planning.inputs import Inputs, gather_inputs, to_rewrite_lock
from archfit.planning.replay import lock_of
from archfit.planning.summary import show_plan
from archfit.support.console import say, show_table
from archfit.support.errors import ArchfitError


def _lock_in_pyproject(inputs: Inputs) -> Path | None:
    """Returns the lock file that pyproject.toml names, unless another setting overrides it."""
    return inputs.settings.lock if inputs.settings.origin("lock") == PYPROJECT else None


def _inputs_and_output(args: argparse.Namespace, given: Given) -> tuple[Inputs, Path]:
    """Returns the inputs and the output path for a command that writes a lock."""
    inputs = gather_inputs(args.project, given, with_lock=False)
    out = args.out or _lock_in_pyproject(inputs) or args.project / LOCK_FILE
    require_lock_or_nothing(out, args.force)  # fail before an hour of tuning, not after it
    return to_rewrite_lock(inputs, out, args.force), out


def tune(args: argparse.Namespace, given: Given) -> None:
    """time a project's kernel variants on the GPU, and save the fastest in a lock file"""
    from archfit.tuner.api import tune_project

    inputs, out = _inputs_and_output(args, given)
    report = tune_project(inputs, args.ray)
    show_table("archfit tune", *report.table(everything=args.all))
    say(report.summary())
    report.write_lock(out, args.force)


def lock(args: argparse.Namespace, given: Given) -> None:
    """write, merge or update a lock file, which pins a build's GPUs, torch and toolkit"""
    if not args.merge and (args.no_project or (args.update and not is_project(args.project))):
        old = (
            (inputs_with_optional_project(args, given).settings.lock or Path(LOCK_FILE))
            if args.update
            else None
        )
        out = args.out or old or Path(LOCK_FILE)
        write_lock(out, _lock_of_machine(given, old), args.force)
    elif args.merge:
        out = (
            args.out
            or _lock_in_pyproject(inputs_with_optional_project(args, given))
            or args.project / LOCK_FILE
        )
        write_lock(out, merge_locks(args.merge), args.force)
    else:
        if args.update:
            inputs = gather_inputs(args.project, given, with_lock=False)
            path = inputs.settings.lock or args.project / LOCK_FILE
            inputs = replace(
                gather_inputs(inputs.project, {**given, "lock": path}), rewrites_lock=True
            )
            out = args.out or path
        else:
            inputs, out = _inputs_and_output(args, given)
        build_plan = reviewed_plan(inputs, enforce_lock=not args.update)
        build_plan.require_installed()
        show_plan(build_plan)
        write_lock(
            out, lock_of(build_plan), args.force, [stale.table for stale in build_plan.stale]
        )
    say(f"wrote {out}")


def _lock_of_machine(given: Given, updated: Path | None) -> Lock:
    """Returns a lock that belongs to no project, keeping the targets of the lock being updated."""
    from archfit.install.node import open_node

    kept = {}
    if updated:
        old = read_lock(updated)
        if old.options or old.tuning or old.cutlass:
            raise ArchfitError(f"{updated} belongs to a project", "name its folder with --project")
        kept = {"archs": ",".join(old.targets)} if old.targets else {"cuda": "off"}
    with open_node({**kept, **given}, with_lock=False) as node:
        return lock_of(node.plan(has_cuda_sources=True))
